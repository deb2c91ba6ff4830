import csv
import json
import re
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import filelock
import pytest
from fakes import fake_sweep, undrawn  # noqa: F401
from tools import ENVFACTORY, ROOT, run_with_local_ray, wait_until

from envfactory import ConfigError
from envfactory.config.compose import Request
from envfactory.files import new_directory
from envfactory.lab.runs.directory import write_result
from envfactory.lab.sweeps import launch
from envfactory.lab.sweeps.directory import claim
from envfactory.lab.sweeps.preflight import check_sweep

SMALL = (
    "cartpole_no_velocity",
    "steps=6000",
    "evaluation={episodes:4,times:2}",
    "connectors.frame_stack.size=1,4",
    "seed=0,1",
)


def rows(directory):
    with Path(directory, "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def returns(directory):
    return [
        (row["connectors.frame_stack.size"], row["seed"], row["status"], row["mean_return"]) for row in rows(directory)
    ]


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serial")
    subprocess.run([*ENVFACTORY, "sweep", *SMALL, f"hydra.sweep.dir={directory}"], check=True, capture_output=True)
    return directory


def test_a_sweep_has_a_row_and_a_result_for_each_job(serial):
    assert [row[:3] for row in returns(serial)] == [(size, seed, "ok") for size in "14" for seed in "01"]
    results = [json.loads((serial / row["job"] / "result.json").read_text()) for row in rows(serial)]
    assert [result["mean_return"] for result in results] == [float(row["mean_return"]) for row in rows(serial)]


def test_joblib_gives_the_same_returns(serial):
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    subprocess.run([*ENVFACTORY, "sweep", *SMALL, *launcher, "hydra.sweep.dir=out"], check=True, capture_output=True)
    assert returns("out") == returns(serial)


@pytest.mark.trial
def test_ray_gives_the_same_returns(serial, tmp_path):
    launcher = "hydra/launcher=ray", "+hydra.launcher.ray.init={num_cpus:2,include_dashboard:false}"
    run_with_local_ray([*ENVFACTORY, "sweep", *SMALL, *launcher, "hydra.sweep.dir=out"], tmp_path / "home")
    assert returns("out") == returns(serial)


def test_a_sweep_that_was_interrupted_and_then_killed_resumes(serial, cli):
    def stop_in(job, command, how):
        with subprocess.Popen([*ENVFACTORY, "sweep", *command], stderr=subprocess.PIPE, text=True) as sweep:
            wait_until(Path(f"out/{job}/job.log").exists)
            sweep.send_signal(how)
            return sweep.stderr.read()

    assert "--resume" in stop_in(1, [*SMALL, "hydra.sweep.dir=out"], signal.SIGINT)
    assert len(cli("report", "out", "--json").json["without_result"]) == 3
    stop_in(2, ["--resume", "out"], signal.SIGKILL)
    finished = [Path(f"out/{job}/result.json").read_bytes() for job in (0, 1)]
    assert "2 of them finished" in cli("sweep", *SMALL, "hydra.sweep.dir=out").err
    assert [Path(f"out/{job}/result.json").read_bytes() for job in (0, 1)] == finished  # with their timings
    assert returns("out") == returns(serial)


def test_two_sweeps_never_share_a_directory(serial, cli, tmp_path):
    assert "another sweep" in cli("sweep", *SMALL, "filters=none", f"hydra.sweep.dir={serial}").err
    with filelock.FileLock(serial / ".lock"):
        assert "is running" in cli("sweep", "--resume", serial).err
    assert [new_directory(tmp_path / "12-00-00").name for _ in range(2)] == ["12-00-00", "12-00-00-2"]


def test_a_job_that_raises_or_dies_is_a_row_and_the_rest_go_on(cli):
    done = cli("sweep", "env=tapes:Faulty", "env_kwargs.fault=raise,exit,none", "steps=9", "hydra.sweep.dir=out")
    assert done.status == 1
    assert [(row["status"], row["error"][:41]) for row in rows("out")] == [
        ("failed", "RuntimeError: the gearbox fell out"),
        ("failed", "the job's process ended with exit code 7."),
        ("ok", ""),
    ]


def test_the_files_of_a_job_on_another_disk_come_back(cli, monkeypatch, tmp_path):
    task, node = launch._task, tmp_path / "node"
    monkeypatch.setattr(launch, "_task", lambda directory, *rest: task(node, *rest))
    write_result(node / "0", json.loads((ROOT / "tests/fixtures/version_1/sweep/0/result.json").read_text()))
    arguments = "env=CartPole-v1", "filters=mean_std", "learner=ars", "steps=600", "record=true", "hydra.sweep.dir=out"
    [variant] = cli("sweep", *arguments, "--json").json["variants"]
    shutil.rmtree(node)
    assert [cli("evaluate", "out/0", "--json").json["mean_return"]] == variant["returns"]
    assert cli("report", "out/0", "--json").json["variants"][0]["returns"] == variant["returns"]
    assert Path("out/0/job.log").exists() and rows("out")[0]["seed"] == "0"


def test_a_job_under_way_is_called_running(cli):
    fake_sweep({"1": [1.0, 2.0, 3.0]})
    for job in "01":
        write_result(Path("out", job), {"status": "unfinished"})
    with filelock.FileLock("out/1/.lock"):
        listed = cli("report", "out", "--json").json["without_result"]
    assert [job["status"] for job in listed] == ["unfinished", "running"]


def test_the_same_sweep_from_an_earlier_release_is_resumed():
    sweep = checked("env=CartPole-v1", "connectors.delay.steps=1").sweep
    earlier = re.sub(r" +padding: zero\n", "", sweep.jobs[0].config).replace("workers: auto", "workers: null")
    assert earlier != sweep.jobs[0].config
    claim(replace(sweep, jobs=[replace(sweep.jobs[0], config=earlier)]), Path("out"), timed=False)
    assert claim(sweep, Path("out"), timed=False) == Path("out")


def checked(*arguments):
    return check_sweep(Request.of(*arguments))


def swept(*arguments):
    return [(*job.swept.values(), job.seed) for job in checked(*arguments).sweep.jobs]


def test_hydras_grammar():
    assert swept("env=CartPole-v1", "seed=range(1,3)", "rewards=glob(*,exclude=n*)") == [
        (name, seed) for seed in (1, 2) for name in ("clip", "sign")
    ]
    orders = checked("env=CartPole-v1", "connectors.order=[],[frame_stack,flatten]", "connectors.frame_stack.size=2")
    assert [job.stacks for job in orders.sweep.jobs] == [{}, {"connectors": ["frame_stack size=2", "flatten"]}]


def test_a_file_declares_a_sweep_and_the_command_line_narrows_it():
    assert swept("hopper_normalization", "seed=7") == [("none", 7), ("mean_std", 7)]
    assert swept("cartpole_no_velocity", "connectors=none,flat", "seed=7") == [("none", 7), ("flat", 7)]


def test_a_sweep_over_a_users_files_pairs_their_values():
    Path("mine/rewards").mkdir(parents=True)
    Path("mine/rewards/halved.yaml").write_text("scale: {factor: 0.5}")
    Path("mine/a.yaml").write_text("env: CartPole-v1\nconnectors: {frame_stack: {size: 2}}")
    Path("mine/b.yml").write_text("env: Acrobot-v1\nhydra: {sweeper: {params: {seed: '1,2'}}}")
    found = checked("experiment=mine/a.yaml,mine/b.yml", "rewards=none,halved", "connectors.flatten={}")
    assert [(job.env, job.stacks["connectors"][0], "rewards" in job.stacks) for job in found.sweep.jobs] == [
        (*paired, halved)
        for paired in [("CartPole-v1", "frame_stack size=2"), ("Acrobot-v1", "flatten")]
        for halved in (False, True)
    ]
    assert found.notes == ["experiment=mine/b.yml has a hydra section, which is not used when experiments are swept."]


def test_variants_that_come_out_the_same_are_named_and_run_once():
    found = checked("env=CartPole-v1", "connectors.frame_stack.enabled=true,false", "connectors.frame_stack.size=2,8")
    assert len(found.sweep.jobs) == 3
    assert "enabled=false connectors.frame_stack.size=8 comes out the same as" in found.notes[0]


def test_doubts_are_raised_before_any_job():
    [(advice, variants)] = checked("env=Pendulum-v1", "actions.order=[clip,unsquash],[unsquash]").warnings.items()
    assert (advice.name, variants) == ("clip_before_unsquash", ["actions.order=[clip,unsquash]"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["connectors.frame_stack=false,true", "connectors.frame_stack.size=2,8"], "enabled=false"),
        (["connectors=stacked,none", "connectors.frame_stack.size=8"], "would add frame_stack to connectors=none"),
        (["connectors=flat,atari,image"], "(?s)With connectors=atari.*With connectors=image"),
        (["learner=ars", "learner.top=1,99"], "With learner.top=99"),
        (["seed=interval(0,1)"], "not a list of values"),
        (["seed=range(0,5,0)"], "range"),
        (["rewards=glob(z*)"], "no values"),
        (["seed=0,1", "seed=2"], "set again"),
    ],
)
def test_mistakes_stop_it_before_any_job(overrides, message):
    with pytest.raises(ConfigError, match=message):
        checked("env=CartPole-v1", *overrides)
