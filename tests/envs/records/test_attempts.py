"""A report ranks only the recorded jobs that ended well."""

import contextlib
import gc
import subprocess
import sys
from pathlib import Path

import pytest
from fakes import undrawn  # noqa: F401
from tools import wait_until

import envfactory
from envfactory.lab.reports.from_multirun import recorded_jobs

PLAY = """\
import os, signal, sys, gymnasium, envfactory

def play(config, ending, workers=False):
    if workers:
        env = gymnasium.vector.AsyncVectorEnv(envfactory.copies(2, config))
    else:
        env = envfactory.make(config, "num_envs=2")
    env.reset()
    for _ in range(30):
        env.step([0, 0])
    if "close" in ending:
        env.close()
    if "kill" in ending:
        os.kill(os.getpid(), signal.SIGKILL)
    if "exit" in ending:
        sys.exit(1)
    if "raise" in ending:
        raise ValueError("the loss is NaN")
"""
APP = f"""\
{PLAY}
import hydra

@hydra.main(config_path=None, version_base="1.3")
def main(cfg):
    play({{"env": "CartPole-v1", "record": True}}, cfg.ending, cfg.get("workers", False))

if __name__ == "__main__":
    main()
"""
RAISED = "failed", "ValueError: the loss is NaN"


def outcomes():
    return {job.name: (job.outcome.status, job.outcome.error) for job in recorded_jobs(Path("out")).jobs}


def played(folder="out"):
    env = envfactory.make("env=CartPole-v1", f"record={folder}")
    env.reset()
    while not env.step(0)[2]:
        pass
    return env


def run(code, *arguments):
    Path("train.py").write_text(code)
    subprocess.run([sys.executable, "train.py", *arguments], capture_output=True)


def test_a_job_is_running_until_its_last_env_is_closed(cli):
    one, other = played(), played()
    one.close()
    report = cli("report", "out", "--json").json
    assert (report["variants"], report["without_result"][0]["status"]) == ([], "running")
    other.close()
    assert outcomes() == {".": ("ok", None)}


def test_an_error_that_closes_the_env_stands_until_the_job_trains_again():
    with pytest.raises(ValueError, match="NaN"), contextlib.closing(played()):
        raise ValueError("the loss is NaN")
    envfactory.make("env=CartPole-v1", "record=out").close()  # as a trainer does to read the spaces
    assert outcomes() == {".": RAISED}
    played().close()
    assert outcomes() == {".": ("ok", None)}


def test_an_env_that_is_dropped_has_ended(monkeypatch):
    monkeypatch.setattr("envfactory.envs.records.record.FLUSH_SECONDS", 0.01)
    played()
    wait_until(lambda: gc.collect() is not None and outcomes() == {".": ("ok", None)})


@pytest.mark.parametrize("more", [[], pytest.param(["hydra/launcher=joblib"], marks=pytest.mark.trial)])
def test_in_a_multirun_only_the_jobs_that_raised_are_left_out(more):
    run(APP, "-m", "+ending=raise,return,close,close_raise", "hydra.sweep.dir=out", *more)
    assert outcomes() == {0: RAISED, 1: ("ok", None), 2: ("ok", None), 3: RAISED}


@pytest.mark.trial
def test_a_multirun_speaks_for_the_workers_of_its_jobs():
    run(APP, "-m", "+ending=close,close_raise,raise,exit", "+workers=true", "hydra.sweep.dir=out")
    assert [status for status, _ in outcomes().values()] == ["ok", "failed", "failed", "failed"]


@pytest.mark.trial
@pytest.mark.parametrize("workers", [False, True])
@pytest.mark.parametrize("ending", ["raise", "close_raise", "kill"])
def test_in_a_plain_script_the_last_job_takes_the_blame(ending, workers):
    job = "play({{'env': 'CartPole-v1', 'record': 'out/{}'}}, '{}', {})\n"
    run(PLAY + "if __name__ == '__main__':\n " + job.format(0, "close", workers) + " " + job.format(1, ending, workers))
    wait_until(lambda: outcomes()[1][0] != "running")
    assert [status for status, _ in outcomes().values()] == ["ok", "failed"]
    played("out/1").close()
    assert outcomes()[1] == ("ok", None)


@pytest.mark.trial
def test_a_plain_script_that_never_closes_is_fine():
    run(PLAY + "play({'env': 'CartPole-v1', 'record': 'out'}, 'return')")
    assert outcomes() == {".": ("ok", None)}
