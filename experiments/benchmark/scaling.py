"""How time and memory grow, and how long the command takes to start."""

import statistics
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import psutil

import envfactory
from experiments.benchmark import cases
from experiments.benchmark.timing import calls_in, seconds_each

STACKED = ("mujoco", *cases.IDLE, "connectors.frame_stack.size=4")


def per_env(count, seconds):
    """Nanoseconds and bytes."""
    env = envfactory.make(*STACKED, f"num_envs={count}")
    step = cases.vector(env)
    calls = calls_in(step, seconds)
    nanoseconds = statistics.median(seconds_each(step, calls) for _ in range(9)) / count * 1e9
    tracemalloc.start()
    cases.vector(envfactory.make(*STACKED, f"num_envs={count}"))()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return nanoseconds, peak / count


def resident_growth(steps):
    """In KiB, after a warm-up."""
    step = cases.single(envfactory.make("mujoco", "env=Idle-v0", "connectors.frame_stack.size=4"))
    seconds_each(step, 20_000)
    before = psutil.Process().memory_info().rss
    seconds_each(step, steps)
    return (psutil.Process().memory_info().rss - before) / 1024


def transform_nanoseconds(steps):
    """For each step, in episodes of 1,000."""
    pipeline, flags = envfactory.make("mujoco", "env=Idle-v0", "connectors.frame_stack.size=4").pipeline, np.zeros(1000)
    episode = {"observations": np.random.default_rng(0).normal(size=(1001, 17)), "actions": np.zeros((1000, 6))}
    episode |= {"rewards": np.ones(1000), "terminations": flags, "truncations": flags}
    pipeline.fit([episode])
    pipeline.transform(episode)
    started = time.process_time()
    for _ in pipeline.transform(episode for _ in range(steps // 1000)):
        pass
    return (time.process_time() - started) / steps * 1e9


def start_up(rounds):
    """Median wall seconds, by command."""
    commands = {
        'python -c "import gymnasium, hydra"': ["-c", "import gymnasium, hydra"],
        "envfactory --help": ["-m", "envfactory", "--help"],
        "envfactory list": ["-m", "envfactory", "list"],
        "`make` and a first step": [
            "-c",
            "import envfactory; env = envfactory.make('mujoco', 'env=Pendulum-v1'); env.reset(); env.step([0])",
        ],
    }
    times = {name: [] for name in commands}
    for _ in range(rounds):
        for name, arguments in commands.items():
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(found) for name, found in times.items()}
