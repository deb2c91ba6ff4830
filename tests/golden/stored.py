"""What is done with the files in `tests/fixtures/release_0.1.0`. Each use gives its answers, in order."""

from contextlib import closing
from functools import partial

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from envfactory import Pipeline
from golden import players
from golden.answers import HERE
from golden.scenarios import PLAIN, RICH, STATE, TEAM, Run, RunByHand, make
from golden.scripted import value

FILES = HERE.parent / "fixtures" / "release_0.1.0"
SPECS = ("lost_statistics", "silenced", "evaluation", "vector")
# With no stage of a user's, which would need `trust`, and no random stage that runs in evaluation.
DEPLOYED = RICH | {
    "connectors": {"noise": {"std": 0.25}, "delay": {"steps": 1}, "previous": {}},
    "rewards": PLAIN["rewards"],
    "actions": RICH["actions"] | {"delay": {"steps": 1}},
}


def agents():
    pipeline = Pipeline.load(FILES / "agents.safetensors")
    yield {"statistics": pipeline.statistics()}
    for name in ("red_0", "red_1", "blue_0", "state"):
        yield {name: pipeline[name].reset(value(pipeline[name].raw_observation_space, name))}


def from_spec(name):
    spec = EnvSpec.from_json((FILES / "specs" / f"{name}.json").read_text())
    env, player = (gym.make_vec(spec), players.vector) if name == "vector" else (gym.make(spec), players.single)
    with closing(env):
        yield {"reset": env.reset(seed=3)}
        for step in range(6):
            yield player(env, step)


USES = {
    "stored_pipeline": RunByHand(partial(Pipeline.load, FILES / "pipeline.safetensors"), players.by_hand, steps=8),
    "stored_pipeline_restored": Run(
        partial(make, "Game", DEPLOYED | {"restore": str(FILES / "pipeline.safetensors")}), players.single, steps=8
    ),
    "stored_agents": agents,
    "stored_agents_restored": Run(
        partial(make, "Crowd", TEAM | STATE | {"restore": str(FILES / "agents.safetensors")}), players.parallel, steps=4
    ),
    **{f"stored_spec_{name}": partial(from_spec, name) for name in SPECS},
}
