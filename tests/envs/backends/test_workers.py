"""The `async` backend when a worker raises, dies or hangs."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from tools import wait_until

import envfactory
from envfactory import Pipeline, WorkerError

STILL = np.zeros((2, 2))


def faulty(fault, start_method):
    config = {"env": "tapes:Faulty", "env_kwargs": {"fault": fault, "victim": 1}, "filters": ["mean_std"]}
    env = envfactory.make(config, "num_envs=2", "backend=async", "workers=2", f"start_method={start_method}")
    env.reset(seed=0)
    return env


def gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)env 1 raised.*tapes\.py.*the gearbox fell out"),
        ("exit", "env 1 died with exit code 7"),
        ("kill", "env 1 died with exit code -9"),
        ("hang", "env 1 gave no answer in 1 s"),
    ],
)
def test_a_failure_is_named_and_leaves_nothing_behind(fault, message, start_method):
    env = faulty(fault, start_method)
    pids = env.get_attr("pid")
    env.step(STILL)
    env.step(STILL)
    env.unwrapped.timeout = 1 if fault == "hang" else 60
    if fault == "kill":
        os.kill(pids[1], signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(WorkerError, match=message) as raised:
            env.step(STILL)
    assert raised.value.index == 1
    env.pipeline.save("after.safetensors")
    env.close()
    assert Pipeline.load("after.safetensors").statistics()["filters.mean_std"]["count"] == 6
    assert all(map(gone, pids))


def test_the_time_out_comes_from_the_config():
    workers = "num_envs=2", "backend=async", "start_method=fork"  # any other start can take those 2 s itself
    env = envfactory.make("env=tapes:Faulty", "env_kwargs.fault=hang", *workers, "worker_timeout=2")
    env.reset()
    with pytest.raises(WorkerError, match=r"in 2 s.*worker_timeout"):
        [env.step(STILL) for _ in range(3)]
    env.close()


HANGING = """
import sys, test_workers
env = test_workers.faulty("hang", sys.argv[1])
print(*env.get_attr("pid"), flush=True)
while True:
    env.step(test_workers.STILL)
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.parametrize("ending", ["ctrl-c", "kill"])
def test_workers_do_not_outlive_their_parent(ending, start_method):
    command = [sys.executable, "-c", HANGING, start_method]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        os.killpg(parent.pid, signal.SIGINT) if ending == "ctrl-c" else parent.kill()
        wait_until(lambda: all(map(gone, [parent.pid, *pids])), 20)
        assert len(pids) == 2
        assert parent.stderr.read().count(b"KeyboardInterrupt") <= 1
