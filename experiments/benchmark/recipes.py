"""What recorded data, the sim2real stack, `shift`, `record` and a large report cost.

python -m experiments.benchmark.recipes
"""

import gc
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import envfactory
from envfactory.envs.adapters import adapter_of
from envfactory.envs.records import record
from envfactory.pipeline import step
from envfactory.pipeline.lineup import Lineup
from envfactory.pipeline.runner import Runner
from experiments.benchmark import cases
from experiments.benchmark.timing import Comparison, compare, seconds_each

ENVS, WIDTH = 1024, 11
NOISE = np.array(envfactory.load_config("sim2real").connectors.noise.std)


def sim2real():
    """Only the observation stack, as every env runs it."""
    space = gym.spaces.Box(-np.inf, np.inf, (WIDTH,), np.float64)
    plan = envfactory.Pipeline.from_config(envfactory.load_config("sim2real"), space, gym.spaces.Box(-1, 1, (3,)))._plan
    runner = Runner(Lineup(plan, {group: group.agents for group in plan.groups}, ENVS))
    raw = np.random.default_rng(0).normal(size=(ENVS, WIDTH))
    return lambda: runner.run(step.show, (raw,))


def sim2real_in_numpy():
    random = np.random.default_rng(0)
    raw, ring, lags = random.normal(size=(ENVS, WIDTH)), np.zeros((4, ENVS, WIDTH)), random.integers(4, size=ENVS)
    rows, clock, count, mean, variance = np.arange(ENVS), 0, 0, np.zeros(WIDTH), np.ones(WIDTH)

    def step():
        nonlocal clock, count, mean, variance
        clock += 1
        ring[clock % 4] = raw + NOISE * random.standard_normal(raw.shape, np.float32)
        late = ring[(clock - lags) % 4, rows]
        gap, share = late.mean(axis=0) - mean, ENVS / (count + ENVS)
        variance = (1 - share) * variance + share * late.var(axis=0) + gap**2 * share * (1 - share)
        mean, count = mean + gap * share, count + ENVS
        return np.clip((late - mean) / np.sqrt(variance + 1e-8), -10, 10).astype(np.float32)

    return step


OVERHEAD = [
    cases.Case(f"sim2real's observation stack, {ENVS:,} envs", "the same in NumPy", sim2real, sim2real_in_numpy, ENVS)
]


def d4rl(rows):
    """Shaped as HalfCheetah's, in episodes of 1,000 steps."""
    seen = np.random.default_rng(0).standard_normal((rows + 1, 17), np.float32)
    data = {"observations": seen[:-1].copy(), "next_observations": seen[1:].copy()}
    data |= {"actions": np.zeros((rows, 6), np.float32), "rewards": np.ones(rows, np.float32)}
    return data | {"terminals": np.zeros(rows, bool), "timeouts": np.arange(rows) % 1000 == 999}


def fitted(data, *stages):
    pipeline = envfactory.make("env=Idle-v0", "filters=mean_std", *stages).pipeline
    pipeline.fit(data)
    pipeline.transform(d4rl(20_000))  # so that compiling is not counted
    return pipeline


def transform_costs(rows, *stages):
    """Nanoseconds, and peak bytes beyond the input, for each row."""
    pipeline = fitted(data := d4rl(rows), *stages)
    seconds = min(seconds_each(lambda: pipeline.transform(data), 1) for _ in range(3))
    tracemalloc.start()
    pipeline.transform(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds / rows * 1e9, peak / rows


def in_rounds(ours, theirs, rounds):
    pairs = [(seconds_each(ours, 1), seconds_each(theirs, 1)) for _ in range(rounds)]
    return Comparison(*np.median(pairs, axis=0), [other / own for own, other in pairs])


def standardising(rows):
    pipeline = fitted(data := d4rl(rows))
    mean, deviation = data["observations"].mean(axis=0), data["observations"].std(axis=0)
    both = data["observations"], data["next_observations"]
    return in_rounds(lambda: pipeline.transform(data), lambda: [(one - mean) / deviation for one in both], 9)


def recording_share(drive, *layout, seconds=4):
    """Of random CartPole's CPU time. What `record` adds is too little to find as the gap between two timings.

    So the env runs while its recorder's calls are noted, and then only those calls are timed, with the writing.
    """
    with tempfile.TemporaryDirectory() as folder:
        env = envfactory.make("env=CartPole-v1", f"record={folder}", *layout)
        recorder, calls = adapter_of(env)._recorder, []
        name = "add_batch" if layout else "add"
        add = getattr(recorder, name)
        setattr(recorder, name, lambda *arguments: calls.append(arguments))
        step, started = drive(env), time.process_time()
        while time.process_time() < started + seconds:
            seconds_each(step, 100)
        gc.collect()  # or a full collection may fall into this one short timing
        return seconds_each(lambda: ([add(*one) for one in calls], recorder.flush()), 1) / seconds


def report_costs(jobs):
    """CPU seconds and peak megabytes of the command, on jobs of 10,000 episodes with 10 seeds for each variant."""
    with tempfile.TemporaryDirectory() as folder:
        envfactory.make("env=CartPole-v1", f"record={folder}/0").close()
        about, random = json.loads(Path(folder, "0", record.MANIFEST).read_text()), np.random.default_rng(0)
        for job in range(jobs):
            (episodes := Path(folder, str(job), record.EPISODES)).mkdir(parents=True)
            overrides = [f"rate={job // 100}", f"size={job // 10 % 10}", f"seed={job % 10}"]
            (episodes.parent / record.MANIFEST).write_text(json.dumps(about | {"overrides": overrides}))
            returns = enumerate(random.normal(job // 10, 100, 10_000).tolist(), time.time_ns() // 1000)
            lines = [",".join(record.COLUMNS), *(f"{moment},0,{earned},200" for moment, earned in returns), ""]
            (episodes / f"{record.TRAINING}-0.csv").write_text("\n".join(lines))
        done = subprocess.run([sys.executable, "-c", MEASURED_REPORT, folder], check=True, capture_output=True)
    return json.loads(done.stdout.splitlines()[-1])


MEASURED_REPORT = """
import re, sys, time, envfactory.cli
assert not envfactory.cli.main(["report", sys.argv[1]])
print([time.process_time(), int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024])
"""


def shifting(count=256, channels=9, size=84, pad=4):
    """The peer's floats, their padding and its grid are made beforehand, and are not timed."""
    frames = torch.randint(256, (count, channels, size, size), dtype=torch.uint8)
    stacks = gym.spaces.Box(0, 255, (channels, size, size), np.uint8)
    pipeline = envfactory.Pipeline.from_config({"filters": {"shift": {"pad": pad}}}, stacks, gym.spaces.Discrete(2))
    padded = torch.nn.functional.pad(frames.float(), [pad] * 4, "replicate")
    places = torch.cartesian_prod(torch.arange(size), torch.arange(size)).flip(1).reshape(size, size, 2)
    grid = (2 * (places + torch.randint(2 * pad + 1, (count, 1, 1, 2))) + 1) / (size + 2 * pad) - 1
    (ours := partial(pipeline.normalize, frames, training=True))()  # compiles
    return in_rounds(ours, partial(torch.nn.functional.grid_sample, padded, grid, align_corners=False), 9)


def measured_once():
    """Rows for the table of comparisons, of calls that are too slow for many rounds."""
    work = "`transform` of a million D4RL rows with next_observations, mean_std"
    shifted = "`shift` of 256 stacks of 9 by 84 by 84, through `normalize`"
    return [
        (cases.Case(work, "NumPy's (x - mean) / std", None, None), standardising(1_000_000)),
        (cases.Case(shifted, "torch's `grid_sample`", None, None), shifting()),
    ]


def scaling_rows():
    def rows(names, smaller, larger):
        return [[name, f"{one:,.0f}", f"{other:,.0f}"] for name, one, other in zip(names, smaller, larger, strict=True)]

    stacked, reported = (
        "per D4RL row with a stack of 4, for 100,000 and 1,000,000",
        "of `report`, for 100 and 1,000 jobs",
    )
    shares = recording_share(cases.single), recording_share(cases.vector, "num_envs=64")
    return [
        *rows(
            [f"Nanoseconds {stacked}", f"Peak bytes {stacked}"],
            *(transform_costs(count, "connectors.frame_stack.size=4") for count in (100_000, 1_000_000)),
        ),
        *rows([f"Seconds {reported} of 10,000 episodes", f"Peak MiB {reported}"], *map(report_costs, (100, 1000))),
        ["What `record` adds to a step of CartPole, with 1 and 64 envs", *(f"{one:.1%}" for one in shares)],
    ]


if __name__ == "__main__":
    for case, found in [(one, compare(one.make_ours(), one.make_theirs(), 0.05)) for one in OVERHEAD] + measured_once():
        print(f"{case.work}: {found.ours * 1e6:,.0f} µs, {found.ratio:.2f} times as fast as {case.peer}")
    print(*(" | ".join(row) for row in scaling_rows()), sep="\n")
