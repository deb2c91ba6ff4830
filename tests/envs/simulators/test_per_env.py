"""`per_env`, `reset_options` and `env_index_kwarg`, from `make` to a run's score."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from counters import BLOCKS, SYNC, Alone, Counter, make

import envfactory
from envfactory import ConfigError

BACKENDS = pytest.mark.parametrize("backend", [SYNC, BLOCKS], ids=["sync", "async"])
STILL = np.zeros(4, int)
TASKS = [{"env_kwargs": {"start": 10}}, {"env_kwargs": {"length": 1}, "reset_options": {"offset": 500}}, {}]


@BACKENDS
@pytest.mark.parametrize(("mode", "then"), [("next_step", [111, 501, 101, 111]), ("same_step", [111, 500, 101, 111])])
def test_envs_take_the_entries_in_turn_and_at_every_reset(backend, mode, then):
    env = make(Counter, per_env=TASKS, reset_options={"offset": 100}, autoreset=mode, **backend)
    assert env.reset()[0].ravel().tolist() == [110, 500, 100, 110]
    assert env.step(STILL)[0].ravel().tolist() == then
    assert env.step(STILL)[0].ravel().tolist() == [112, 500, 102, 112]
    assert env.reset(options={"offset": 7})[0].ravel().tolist() == [17, 7, 7, 17]
    env.close()


@BACKENDS
def test_parallel_envs_take_them_too(backend):
    env = make(Alone, per_env=TASKS, **backend)
    assert env.reset()[0]["it"].ravel().tolist() == [10, 500, 0, 10]
    env.close()


def test_one_env_takes_the_first_entry():
    assert make(Counter, per_env=TASKS, reset_options={"offset": 100}).reset()[0] == 110


def test_the_declared_space_and_limit_hold_for_every_entry():
    entries = "per_env=[{env:CartPole-v0},{env:CartPole-v1}]"
    env = envfactory.make(entries, "num_envs=2", "connectors.time_aware={}")
    assert env.spec.max_episode_steps == 500


@pytest.mark.parametrize(
    ("per_env", "named"),
    [
        ([{}, {"env": "Pendulum-v1"}], r"per_env\.1: the observation space is float32\[3\]"),
        ([{}, {"env_kwargs": {"sutton": 1}}], r"per_env\.1: .*sutton"),
        ([{"kwargs": {}}], r"per_env\.0\.kwargs.*env_kwargs"),
        ({"env": "CartPole-v0"}, "list of entries"),
    ],
)
def test_entries_that_do_not_fit_are_refused(per_env, named):
    with pytest.raises(ConfigError, match=named):
        envfactory.make({"env": "CartPole-v1", "num_envs": 2, "per_env": per_env})


class Port(Counter):
    """Fails if another open env, in any process, has its number."""

    def __init__(self, start=0, length=3):
        super().__init__(start, length)
        self.file = Path(f"port {start}").absolute()
        self.file.touch(exist_ok=False)

    def close(self):
        self.file.unlink(missing_ok=True)


@BACKENDS
def test_no_two_open_envs_have_the_same_number(backend):
    config = {"env_index_kwarg": "start", "per_env": [{}, {"env_kwargs": {"length": 2}}]} | backend
    training = make(Port, **config)
    evaluation = envfactory.make_eval(training, "num_envs=2")
    assert training.get_attr("start") + evaluation.get_attr("start") == tuple(range(6))
    training.close()
    again = make(Port, **config)
    assert again.get_attr("start") == (0, 1, 2, 3)
    again.close()
    evaluation.close()
    assert not list(Path().glob("port *"))


JOB = """
import multiprocessing, sys, counters
env = counters.make(counters.Counter, env_index_kwarg="start", **counters.SYNC)
child = multiprocessing.get_context("fork").Process(target=env.close)  # which frees nothing of its parent's
child.start(), child.join()
print(*env.get_attr("start"), flush=True)
sys.stdin.read()
"""


def test_parallel_jobs_get_other_numbers_and_a_killed_one_frees_its_own(tmp_path):
    with contextlib.ExitStack() as jobs:

        def start():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            own = os.environ | {"TMPDIR": str(tmp_path)}
            return jobs.enter_context(subprocess.Popen([sys.executable, "-c", JOB], env=own, **pipes))

        def numbers(job):
            return [*map(int, job.stdout.readline().split())]

        first, second = start(), start()
        freed = numbers(first)
        assert sorted(freed + numbers(second)) == [*range(8)]
        first.kill()
        first.wait()
        assert numbers(start()) == freed


def test_a_dropped_env_frees_its_numbers():
    env = make(Counter, env_index_kwarg="start", **SYNC)
    env.itself = env
    del env
    assert make(Counter, env_index_kwarg="start", **SYNC).get_attr("start") == (0, 1, 2, 3)


LENGTHS = "env=counters:Counter", "per_env=[{env_kwargs:{length:2}},{reset_options:{offset:1}},{env_kwargs:{length:7}}]"


def test_explain_shows_each_entry_over_the_configs_own_values(cli):
    words = "explain", *LENGTHS, "env_kwargs.start=5", "num_envs=2"
    assert cli(*words, "--json").json["per_env"] == [
        {"env": "counters:Counter", "env_kwargs": {"start": 5, "length": 2}, "reset_options": {}, "envs": 1},
        {"env": "counters:Counter", "env_kwargs": {"start": 5}, "reset_options": {"offset": 1}, "envs": 1},
        {"env": "counters:Counter", "env_kwargs": {"start": 5, "length": 7}, "reset_options": {}, "envs": 0},
    ]
    shown = " ".join(cli(*words).out.split())
    assert "per_env.1 counters:Counter start=5 reset_options.offset=1 1 env" in shown
    assert "length=7 no env, so it is scored but not trained on" in shown


@pytest.mark.parametrize("num_envs", ["null", 2, 4, 30])
def test_a_run_scores_each_entry_on_as_many_episodes(cli, num_envs):
    words = "run", *LENGTHS, f"num_envs={num_envs}", "steps=10", "evaluation={episodes:4,times:1}"
    result = cli(*words, "--json").json
    assert result["returns_by_entry"] == {"per_env.0": 2, "per_env.1": 3, "per_env.2": 7}
    assert (result["returns"], result["mean_return"]) == ([2, 3, 7] * 2, 4)
    assert "by entry: per_env.0 2" in cli("evaluate", result["directory"]).out
