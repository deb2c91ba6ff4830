"""Runs and sweeps when an env, a file or another process goes wrong."""

import ctypes
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import gymnasium as gym
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tools import ENVFACTORY, ROOT, assert_same, wait_until

from envfactory import Pipeline, load_config
from envfactory.config.load import read_config
from envfactory.config.yaml_file import as_yaml, escaped

QUICK = "steps=20", "evaluation={episodes:1,times:1}"


def faulty(fault):
    def on_reward(reward):
        if fault == "pipe":
            raise BrokenPipeError("the simulator has gone")
        if fault == "quit":
            sys.exit(0)
        if fault == "hang":
            Path("stuck.pid").write_text(str(os.getpid()))
            ctypes.PyDLL(None).sleep(120)  # C code that keeps the interpreter's lock
        return reward

    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), on_reward)


def with_fault(fault):
    return "env=test_faults:faulty", f"env_kwargs.fault={fault}", *QUICK


def result(directory):
    return json.loads(Path(directory, "result.json").read_text())


def test_an_env_that_breaks_its_pipe_or_exits_fails_the_run(cli):
    done = cli("run", *with_fault("pipe"), "hydra.run.dir=pipe")
    assert (done.status, done.err) == (1, "error: BrokenPipeError: the simulator has gone\n")
    with pytest.raises(RuntimeError, match=r"sys\.exit\(0\)"):
        cli("run", *with_fault("quit"), "hydra.run.dir=quit")
    assert result("pipe")["status"] == result("quit")["status"] == "failed"


def test_a_second_run_leaves_a_running_one_alone(cli):
    cli("run", "env=CartPole-v1", *QUICK, "hydra.run.dir=out")
    with filelock.FileLock("out/.lock"):
        done = cli("run", "env=CartPole-v1", *QUICK, "seed=1", "hydra.run.dir=out")
    assert (done.status, "is running" in done.err, result("out")["seed"]) == (2, True, 0)


def test_a_run_that_restores_from_its_own_directory_can_be_repeated(cli):
    words = "run", "env=CartPole-v1", "filters=mean_std", *QUICK, "hydra.run.dir=out"
    cli(*words)
    for _ in range(2):
        cli(*words, "restore=out/pipeline.safetensors")
    for run in ("out/earlier-2", "out"):
        again = cli("run", f"{run}/config.yaml", "--json").json["directory"]
        assert_same(*(Pipeline.load(f"{one}/pipeline.safetensors").statistics() for one in (again, run)))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1.e-_:# \n\t\u00a0\u0085\u2028é${}\\'\""),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "1", "no", 2]), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(VALUES)
def test_a_job_reads_the_values_that_the_sweep_wrote(value):
    Path("job.yaml").write_text(as_yaml(escaped({"env_kwargs": {"value": value}})), encoding="utf-8")
    assert repr(read_config("job.yaml").env_kwargs["value"]) == repr(value)


def test_nan_reaches_a_job_as_a_number(cli):
    Path("job.yaml").write_text(cli("run", "--cfg", "env_kwargs.fill=nan").out)
    assert math.isnan(load_config("job.yaml").env_kwargs.fill)


def damage(**changes):
    return lambda text: json.dumps({key: one for key, one in (json.loads(text) | changes).items() if one is not None})


@pytest.fixture
def old_sweep():
    return shutil.copytree(ROOT / "tests/fixtures/version_1/sweep", Path("old"))


def test_a_damaged_result_reads_as_a_failure(cli, old_sweep):
    path = old_sweep / "0/result.json"
    whole = path.read_text()
    changes = [{"mean_return": None}, {"status": None}, {"curve": [{}]}, {"mean_return": "9"}, {"warnings": [1]}]
    for spoil in [*(damage(**change) for change in changes), lambda text: "[]", lambda text: text[:90]]:
        path.write_text(spoil(whole))
        assert "damaged" in cli("evaluate", path.parent).err


@pytest.mark.trial
def test_a_damaged_result_is_one_failed_job_and_is_run_again(cli, old_sweep):
    path = old_sweep / "0/result.json"
    whole = path.read_text()
    path.write_text(damage(mean_return=None)(whole))
    [missing] = cli("report", old_sweep, "--json").json["without_result"]
    assert (missing["job"], "damaged" in missing["error"]) == (0, True)
    assert cli("sweep", "--resume", old_sweep, "--json").json["without_result"] == []
    assert result(path.parent)["returns"] == json.loads(whole)["returns"]


def test_a_later_releases_result_is_not_run_over(cli, old_sweep):
    path = old_sweep / "0/result.json"
    path.write_text(newer := damage(version=99)(path.read_text()))
    assert "Upgrade" in cli("sweep", "--resume", old_sweep).err and path.read_text() == newer


@pytest.mark.trial
def test_a_sweep_resumes_from_another_folder(tmp_path):
    for folder, module in (("first", "mine"), ("first/lib", "helper"), ("second", "mine")):
        Path(folder).mkdir()
        Path(folder, f"{module}.py").write_text("")
    Path("first/id.txt").write_text("CartPole-v1")
    Path("first/mine.py").write_text("import gymnasium, helper\nmake = lambda: gymnasium.make(open('id.txt').read())")
    with_lib = os.environ | {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], "lib"])}
    start = [*ENVFACTORY, "sweep", "env=mine:make", *QUICK, "hydra.sweep.dir=../out"]
    subprocess.run(start, cwd="first", env=with_lib, check=True)
    Path("out/0/result.json").unlink()
    subprocess.run([*ENVFACTORY, "sweep", "--resume", "../out"], cwd="second", check=True)
    assert result("out/0")["status"] == "ok"


@pytest.mark.trial
def test_a_stored_sweep_resumes_where_its_folders_are_gone(cli):
    moved = shutil.copytree(ROOT / "tests/fixtures/version_2/sweep", Path("moved"))
    assert cli("sweep", "--resume", moved, "--json").json["without_result"] == []


def stuck_process():
    wait_until(lambda: Path("stuck.pid").exists() and Path("stuck.pid").read_text())
    return psutil.Process(int(Path("stuck.pid").read_text()))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.trial
@pytest.mark.parametrize(
    ("stop", "overrides"), [(signal.SIGINT, []), (signal.SIGKILL, ["num_envs=1", "backend=async"])], ids=["int", "kill"]
)
def test_a_job_stuck_in_c_ends_with_its_sweep(stop, overrides):
    with subprocess.Popen([*ENVFACTORY, "sweep", *with_fault("hang"), *overrides]) as sweep:
        stuck = stuck_process()
        sweep.send_signal(stop)
    wait_until(lambda: has_ended(stuck), seconds=20)


@pytest.mark.trial
def test_a_job_past_its_time_limit_fails_and_the_limit_is_kept_for_resuming(cli):
    for words in ([*with_fault("hang"), "--job-timeout", "0.1", "hydra.sweep.dir=out"], ["--resume", "out"]):
        assert cli("sweep", *words).status == 1
        assert "--job-timeout 0.1" in result("out/0")["error"]
