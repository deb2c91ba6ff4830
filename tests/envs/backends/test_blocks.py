"""Workers that hold several envs each."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import time
import warnings

import gymnasium as gym
import numpy as np
import psutil
import pytest
from counters import BLOCKS, SYNC, Counter, make
from gymnasium import spaces
from test_workers import gone
from tools import assert_same, wait_until

import envfactory
from envfactory import ConfigError, WorkerError

STILL = np.zeros(4, int)


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_results_do_not_depend_on_workers(mode):
    def rollout(*overrides):
        env = envfactory.make("mujoco", "env=Hopper-v5", "seed=0", "num_envs=5", f"autoreset={mode}", *overrides)
        seen = [env.reset(), *(env.step(np.ones((5, 3))) for _ in range(30))]
        env.close()
        assert any("episode" in step[-1] for step in seen)
        return [(*step, info | {"final_obs": [*info.get("final_obs", ())]}) for *step, info in seen]

    expected = rollout()
    for workers in (1, 3, "auto"):
        assert_same(rollout("backend=async", f"workers={workers}"), expected)


def pids_of(env):
    pids = env.get_attr("pid")
    env.close()
    return pids


def test_workers_take_neighbouring_envs_in_even_shares():
    pids = pids_of(make(Counter, num_envs=8, backend="async", workers=3))
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [2, 3, 3]
    assert len(set(pids_of(make(Counter, num_envs=2, backend="async", workers=9)))) == 2


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux has CPU affinity")
def test_the_default_and_the_warning_go_by_the_cores_that_may_be_used(cli):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with warnings.catch_warnings(action="error"):
            assert len(set(pids_of(make(Counter, num_envs=3, backend="async")))) == 1
            make(Counter, num_envs=2, backend="async", workers=None).close()
            make(Counter, num_envs=3, backend="async", workers=None, silence=["too_many_workers"]).close()
        with pytest.warns(UserWarning, match="3 processes on 1 usable core.*workers=auto"):
            make(Counter, num_envs=3, backend="async", workers=None).close()
        words = "explain", "env=CartPole-v1", "num_envs=3", "backend=async", "--json"
        assert cli(*words).json["warnings"] == []
        [advice] = cli(*words, "workers=3").json["warnings"]
        assert (advice["name"], advice["fix"]) == ("too_many_workers", ["workers=auto"])
    finally:
        os.sched_setaffinity(0, cores)


def test_the_limit_is_on_processes_and_not_on_envs():
    with pytest.raises(ConfigError, match=r"513 processes.*workers=auto"):
        make(Counter, num_envs=513, backend="async", workers=None)
    assert len(pids_of(make(Counter, num_envs=513, backend="async", workers=2))) == 513


@pytest.mark.parametrize("fault", ["none", "raise"])
def test_a_closed_env_keeps_no_descriptors(fault):
    def closed():
        env = doomed(fault)
        with contextlib.suppress(WorkerError):
            env.step(STILL)
        env.close()
        return env

    kept = [closed()]  # multiprocessing opens a heap with the first, and keeps it
    gc.collect()
    before = psutil.Process().num_fds()
    kept += [closed() for _ in range(3)]
    assert psutil.Process().num_fds() == before


def test_an_idle_worker_sleeps():
    env = make(Counter, **BLOCKS)
    env.reset()
    worker = psutil.Process(env.get_attr("pid")[0])
    wait_until(lambda: worker.status() == psutil.STATUS_SLEEPING)
    before = worker.num_ctx_switches(), worker.cpu_times()
    time.sleep(0.3)
    assert (worker.num_ctx_switches(), worker.cpu_times()) == before
    env.close()


class Doomed(Counter):
    """Env 2, which in `BLOCKS` shares a worker with env 3, goes wrong in its second step."""

    def __init__(self, fault, start):
        super().__init__(start)
        self.fault = fault if start == 2 else "none"

    def step(self, action):
        if self.time == 1:
            FAULTS[self.fault]()
        return super().step(action)


def stick_in_c():
    print("stuck", flush=True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.PyDLL(None).sleep(600)  # with the interpreter's lock held


FAULTS = {
    "none": lambda: None,
    "raise": lambda: 1 / 0,
    "exit": lambda: os._exit(7),
    "crash": lambda: (signal.signal(signal.SIGSEGV, signal.SIG_DFL), ctypes.string_at(0)),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": stick_in_c,
    "interrupt": lambda: (os.kill(os.getppid(), signal.SIGINT), time.sleep(0.2)),
}


def doomed(fault, **more):
    env = make(Doomed, env_kwargs={"fault": fault}, env_index_kwarg="start", **BLOCKS, **more)
    env.reset()
    env.step(STILL)
    return env


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)env 2 raised.*ZeroDivisionError"),
        ("exit", "env 2 died with exit code 7"),
        ("crash", r"env 2 died with exit code -11 \(Segmentation"),
        ("kill", "env 2 died with exit code -9"),
        ("hang", r"env 2 gave no answer in 1 s.*start_method=spawn"),
    ],
)
def test_a_failure_names_the_env_among_its_workers(fault, message):
    env = doomed(fault, start_method="fork")
    pids = env.get_attr("pid")
    env.unwrapped.timeout = 1 if fault == "hang" else 60
    for _ in range(2):
        with pytest.raises(WorkerError, match=message) as caught:
            env.step(STILL)
    assert caught.value.index == 2
    assert all(map(gone, pids))
    env.close()


def test_reset_works_after_ctrl_c_in_a_step():
    env = doomed("interrupt")
    with pytest.raises(KeyboardInterrupt):
        env.step(STILL)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(STILL)
    assert env.reset()[0].ravel().tolist() == [0, 1, 2, 3]
    assert env.step(STILL)[0].ravel().tolist() == [1, 2, 3, 4]
    env.close()


STUCK = "import test_blocks as t; env = t.doomed('hang'); print(*env.get_attr('pid'), flush=True); env.step(t.STILL)"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a thread ends the worker, and needs the lock")
def test_a_worker_stuck_in_c_does_not_outlive_its_parent(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # so that its envs are numbered from 0
    with subprocess.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE, text=True) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        assert (len(pids), parent.stdout.readline()) == (4, "stuck\n")
        parent.kill()
    wait_until(lambda: all(map(gone, pids)), 20)


class Told(Counter):
    action_space = spaces.Text(10**7)


def test_the_time_out_covers_sending():
    env = make(Told, **BLOCKS)
    env.reset()
    os.kill(env.get_attr("pid")[3], signal.SIGSTOP)
    env.unwrapped.timeout = 1
    with pytest.raises(WorkerError, match="env 2 gave no answer in 1 s"):
        env.step([letter * 10**6 for letter in "abcd"])  # too much for the socket to hold


class Employer(Counter):
    def look(self):
        helper = multiprocessing.Process(target=sys.exit, args=(5,))
        helper.start()
        helper.join()
        return [helper.exitcode]


def test_an_env_in_a_worker_may_start_processes():
    env = make(Employer, **BLOCKS)
    assert env.reset()[0].ravel().tolist() == [5] * 4
    env.close()


class Gambler(Counter):
    observation_space = spaces.Box(0, 1, (3,), np.float64)

    def look(self):
        import torch

        return [np.random.random(), random.random(), torch.rand((), dtype=torch.float64).item()]


def test_workers_have_global_streams_of_their_own_which_follow_the_seed():
    pytest.importorskip("torch").manual_seed(0)

    def draws(seed):
        env = make(Gambler, seed=seed, **BLOCKS)
        drawn = np.array([env.reset()[0], env.step(STILL)[0]])
        env.close()
        return drawn

    assert_same(draws(0), draws(0))
    everything = np.array([draws(0), draws(1), draws(None), draws(None)])
    assert len(np.unique(everything)) == everything.size


def test_a_sync_env_goes_on_from_a_pickle():
    env = make(Counter, connectors={"frame_stack": {"size": 2}}, env_index_kwarg="start", **SYNC)
    env.reset()
    env.step(STILL)
    copy = pickle.loads(pickle.dumps(env))
    for _ in range(4):
        assert_same(copy.step(STILL), env.step(STILL))
    env.close()


@pytest.mark.parametrize("layout", [SYNC, BLOCKS], ids=["sync", "async"])
def test_gymnasiums_attributes_are_there(layout):
    env = make(Counter, **layout)
    env.reset(seed=3)
    env.set_attr("start", [5, 6, 7, 8])
    core = env.unwrapped
    assert [look.item() for look in env.call("look")] == [5, 6, 7, 8]
    assert (core.np_random_seed, len(core.env_fns), core.single_action_space) == ((3, 4, 5, 6), 4, Counter.action_space)
    if layout is SYNC:
        assert [one.start for one in core.envs] == [5, 6, 7, 8]
    else:
        core.step_async(STILL)
        assert core.step_wait()[0].ravel().tolist() == [6, 7, 8, 9]
        assert [process.is_alive() for process in core.processes] == [True, True]
    env.close()


def test_an_env_in_a_worker_may_use_every_core_that_we_may():
    env = envfactory.make("env=CartPole-v1", "num_envs=4", "backend=async")
    env.reset()
    assert env.unwrapped.apply(lambda _: os.sched_getaffinity(0)) == [os.sched_getaffinity(0)] * 4
    env.close()
