"""What each stage adds to a step of one env, and how long large pipelines take to start.

python -m experiments.benchmark.stages
"""

import time
from functools import partial

import numpy as np
from gymnasium import spaces

import envfactory
from envfactory.stages import registry
from experiments.benchmark import cases
from experiments.benchmark.idle_envs import NESTED, Idle, IdleAgents
from experiments.benchmark.timing import compare

STACKS = {"observation": "connectors", "reward": "rewards", "action": "actions"}
PARAMETERS = {
    "connectors.cast": {"dtype": "float32"},
    "connectors.clip": {"low": -1, "high": 1},
    "connectors.crop": {"shape": [2, 2]},
    "connectors.delay": {"steps": 1, "max_steps": 3},
    "connectors.noise": {"std": 0.1},
    "connectors.reshape": {"shape": [17, 1]},
    "connectors.resize": {"shape": [2, 2]},
    "connectors.scale": {"factor": 2},
    "connectors.select": {"drop": ["mode"]},
    "connectors.take": {"indices": [3, 1]},
    "connectors.transpose": {"axes": [2, 0, 1]},
    "connectors.zero": {"indices": [3, 1]},
    "rewards.add_info": {"weights": {"cost": 1}, "default": 0},
    "rewards.clip": {"limit": 1},
    "rewards.scale": {"factor": 2},
    "actions.clip": {"low": -0.5, "high": 0.5},
    "actions.delay": {"steps": 1, "max_steps": 3},
    "actions.discretize": {"bins": 5},
    "actions.scale": {"factor": 2},
    "actions.smooth": {"rate": 0.5},
    "actions.take": {"indices": [5, 4, 3, 2, 1, 0]},
}
IMAGE = spaces.Box(0, 255, (2, 3, 3), np.uint8)
SPACES = dict.fromkeys(("crop", "grayscale", "rescale", "resize", "shift", "transpose"), IMAGE) | {"select": NESTED}
FOR_AGENTS = "agent_id", "pad", "team"


class RunningMax(envfactory.Stage):
    """The manual's."""

    pure = True

    def initial_statistics(self):
        return {"largest": np.zeros(17)}

    def update(self, values, state, statistics, rows):
        sizes = rows.where(rows.present, rows.xp.abs(values), rows.xp.zeros_like(values))
        return {"largest": rows.xp.maximum(statistics["largest"], rows.xp.max(sizes, axis=0))}

    def merge(self, one, other):
        return {"largest": np.maximum(one["largest"], other["largest"])}

    def forward(self, values, state, statistics, rows):
        return values / (statistics["largest"] + 1e-8), state


class RunningMaxInPython(RunningMax):
    pure = False


def stepping(name, config):
    if name in FOR_AGENTS:
        return cases.parallel(envfactory.wrap(IdleAgents(), config))
    env = envfactory.wrap(Idle(SPACES.get(name)), config)
    if name == "standardize" and config:
        env.pipeline.fit({"observations": np.zeros((6, 17)), "actions": np.eye(6)})
    return cases.single(env)


def configs():
    """For each row, its stage's name and its config."""
    for family, stack in STACKS.items():
        for name in sorted(registry()[family]):
            yield f"`{stack}.{name}`", name, {stack: {name: PARAMETERS.get(f"{stack}.{name}", {})}}
    for label, stage in {"`pure`": RunningMax, "not `pure`": RunningMaxInPython}.items():
        target = f"experiments.benchmark.stages.{stage.__name__}"
        yield f"The manual's `RunningMax`, {label}", None, {"filters": {"mine": {"_target_": target}}}
    sim2real = envfactory.load_config("sim2real", "connectors.noise.std=0.1")
    yield "All of `sim2real`'s stages", None, {stack: sim2real[stack] for stack in ("connectors", "filters", "actions")}


def stage_rows():
    found = [(label, compare(stepping(name, config), stepping(name, {}), 0.01)) for label, name, config in configs()]
    return [[label, f"{one.ours * 1e6:.1f}", f"**{1 / one.ratio:.2f}**"] for label, one in found]


def start_rows():
    unshared = "filters.mean_std.shared=false", "rewards.normalize.shared=false", "actions=clip"
    wide = spaces.Dict({f"entry_{number}": spaces.Box(-1, 1, (1 + number % 7,)) for number in range(200)})
    stacked = "connectors.noise.std=0.1", "connectors.frame_stack={}", "filters=mean_std"
    starts = {
        "1,000 agents, each with its own `mean_std` and `normalize`": (
            cases.parallel,
            partial(IdleAgents, 1000),
            unshared,
        ),
        "A Dict of 200 entries, with `noise`, `frame_stack` and `mean_std`": (
            cases.single,
            partial(Idle, wide),
            stacked,
        ),
    }
    rows = []
    for label, (drive, make, stacks) in starts.items():
        env, started = make(), time.process_time()
        drive(envfactory.wrap(env, *stacks))()
        rows.append([label, f"{time.process_time() - started:.1f}"])
    return rows


def tables():
    return {
        "stages": (["Stage", "µs", "Over a step with no stages"], stage_rows()),
        "large-starts": (["`wrap`, a reset and a first step", "CPU seconds"], start_rows()),
    }


if __name__ == "__main__":
    for header, rows in tables().values():
        print(*map(" | ".join, [header, *rows]), sep="\n", end="\n\n")
