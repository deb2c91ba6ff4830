"""What is played. Each scenario gives the answers of a run, in order.

Three things that 0.1.0 got wrong stay out: a random action delay under `next_step`, where a filler step used up a draw;
a reward given to `f.observe` where `first` is true; and a checkpoint that is taken while a reset is pending.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import tree

import envfactory
from golden import players
from golden.scripted import FORCE, PAIR, BatchedGames, Crowd

MODES = ("next_step", "same_step", "disabled")
RICH = {
    "connectors": {
        "noise": {"std": 0.25, "uniform": 0.125},
        "delay": {"steps": 0, "max_steps": 2},
        "trend": {"_target_": "golden.scripted.Trend"},
        "previous": {},
    },
    "filters": {"mean_std": {"clip": 2.5}, "frame_stack": {"size": 2}},
    "rewards": {"add_info": {"weights": {"cost": -0.5}}, "normalize": {"gamma": 0.9}},
    "actions": {"unsquash": {}, "smooth": {"rate": 0.5}, "delay": {"steps": 0, "max_steps": 2}},
}
PLAIN = {"filters": {"mean_std": {}}, "rewards": {"normalize": {}}, "actions": {"clip": {}}}
IMAGES = {
    "env_kwargs": {"scene": True},
    "connectors": {
        "grayscale": {"keys": ["image"]},
        "resize": {"keys": ["image"], "shape": [2, 2]},
        "frame_stack": {"size": 2, "dilation": 2, "padding": "zero"},
        "time_aware": {"flatten": False},
    },
    "filters": {"mean_std": {"keys": ["speed"]}},
    "rewards": {"sign": {}},
}
REVERSIBLE = RICH | {
    "connectors": {"delay": {"steps": 1}, "trend": RICH["connectors"]["trend"], "previous": {}, "time_aware": {}},
    "actions": {"unsquash": {}},
}
STATE = {"state_filters": {"mean_std": {}, "frame_stack": {"size": 2}}}
TEAM = {
    "connectors": {"time_aware": {}},
    "filters": {"mean_std": {"shared": False, "agents": ["red_*"]}, "pad": {}, "agent_id": {}},
    "rewards": {"team": {}, "normalize": {}},
    "actions": {"pad": {}, "clip": {}},
}
LIVES, RAW = "env_kwargs={lives:true,longest:12}", "raw_info=true"


def make(simulator, stacks, *overrides):
    return envfactory.make({"env": f"golden.scripted:{simulator}", "seed": 7} | stacks, *overrides)


def wrap(library, mode, stacks, *overrides, **simulator):
    return envfactory.wrap(BatchedGames(library, mode, **simulator), {"seed": 7} | stacks, *overrides)


def by_hand(stacks):
    return envfactory.Pipeline.from_config({"seed": 7} | stacks, PAIR, FORCE)


def rich(mode):
    return RICH | {"actions": RICH["actions"] | {"delay": {"steps": 1}}} if mode == "next_step" else RICH


@dataclass
class Run:
    """An env that is reset and then played. With no `seed`, the reset draws one from the config's."""

    make: Callable
    player: Callable
    seed: int | None = 3
    steps: int = 32

    def __call__(self):
        with closing(self.make()) as env:
            yield {"reset": env.reset(seed=self.seed)}
            yield from self.play(env, env.pipeline, 0)

    def play(self, env, pipeline, start):
        for step in range(start, self.steps):
            yield self.player(env, step)
        yield {"statistics": pipeline.statistics()}


class RunByHand(Run):
    def __call__(self):
        pipeline = self.make()
        yield {"reset": pipeline.reset([1, -2], seed=self.seed)}
        yield from self.play(pipeline, pipeline, 0)


def frozen_and_followed():
    """Also `buffer`, and `sync` with a second env."""
    env, other = (make("Game", RICH, "num_envs=3", "autoreset=same_step") for _ in range(2))
    evaluation, memory = envfactory.make_eval(env), env.pipeline.buffer(np.zeros(1))
    yield {"resets": [env.reset(seed=1), other.reset(seed=11), evaluation.reset(seed=21)]}
    sync = partial(envfactory.sync, [env.pipeline, other.pipeline])
    events = {3: env.pipeline.freeze, 6: env.pipeline.unfreeze, 8: sync, 11: sync}
    for step in range(14):
        memory += 1
        if step in events:
            events[step]()
        yield {"steps": [players.vector(one, step) for one in (env, other, evaluation)], "buffer": memory}
    yield {"statistics": [one.pipeline.statistics() for one in (env, other)]}


def recorded_data():
    pipeline = by_hand(REVERSIBLE)
    episodes = [players.episode(length, number) for number, length in enumerate([5, 1, 8, 3])]
    flat = players.end_to_end(episodes)
    for data in (episodes[:3], flat):
        pipeline.fit(data)
        yield {"statistics": pipeline.statistics()}
    yield {"episodes": list(pipeline.transform(episodes)), "flat": pipeline.transform(flat)}
    before, piece = (tree.map_structure(lambda x, part=part: x[part], flat) for part in (slice(6, 10), slice(10, 16)))
    yield {"piece": pipeline.transform(piece, before=before)}


def recorded_agents():
    pipeline, crowd = make("Crowd", TEAM).pipeline, Crowd()
    game = {
        agent: players.episode(6, agent, space=crowd.observation_space(agent), actions=crowd.action_space(agent))
        for agent in crowd.possible_agents
    }
    pipeline.fit([game])
    yield {"statistics": pipeline.statistics(), "game": pipeline.transform(game)}


def replay_buffer():
    pipeline, episode = by_hand(PLAIN), players.episode(6, "stored")
    pipeline.fit([players.episode(9, "learnt")])
    yield {"batch": pipeline.normalize(episode["observations"][1:].reshape(2, 3, 2), episode["rewards"].reshape(2, 3))}
    yield {"one": pipeline.normalize(episode["observations"][0]), "statistics": pipeline.statistics()}


def functional(library, learn=True):
    pipeline = by_hand(RICH)
    if not learn:
        pipeline.reset([1, -2])
        for step in range(9):
            players.by_hand(pipeline, step)
    return players.functional(pipeline, library, learn)


def _in_mode(mode):
    three, two = ("num_envs=3", f"autoreset={mode}"), ("num_envs=2", f"autoreset={mode}")
    workers = "backend=async", "workers=2"
    runs = {
        "vector": Run(partial(make, "Game", rich(mode), *three, RAW), players.vector),
        "vector_plain": Run(partial(make, "Game", PLAIN, *three), players.vector, seed=None),
        "vector_of_one": Run(partial(make, "Game", PLAIN, "num_envs=1", three[1], LIVES), players.vector),
        "vector_lives": Run(partial(make, "Game", rich(mode), *three, LIVES), players.vector),
        "vector_images_in_workers": Run(partial(make, "Game", IMAGES, *three, *workers), players.vector, steps=16),
        "parallel_vector": Run(partial(make, "Crowd", RICH | STATE, *two, RAW), players.parallel_vector, steps=26),
        "parallel_vector_team": Run(partial(make, "Crowd", TEAM, *two), players.parallel_vector, seed=None, steps=16),
    }
    for library in ("numpy", "torch"):
        simulator = partial(wrap, library, mode, rich(mode), RAW, lives=True)
        runs[f"batched_{library}"] = Run(simulator, partial(players.vector, library=library, partly=library == "numpy"))
    return {f"{name}_{mode}": run for name, run in runs.items()}


SCENARIOS = {
    "single": Run(partial(make, "Game", RICH, RAW), players.single),
    "single_bare": Run(partial(make, "Game", {}), players.single, steps=12),
    "single_plain": Run(partial(make, "Game", PLAIN), players.single, seed=None),
    "single_lives": Run(partial(make, "Game", RICH, LIVES), players.single, seed=None, steps=48),
    "single_images": Run(partial(make, "Game", IMAGES), players.single),
    "single_wrapped": Run(
        partial(make, "Game", PLAIN, "env_kwargs.longest=20", "wrappers={frame_skip:{skip:2},time_limit:{steps:5}}"),
        players.single,
    ),
    **{name: run for mode in MODES for name, run in _in_mode(mode).items()},
    "batched_without_finals": Run(partial(wrap, "numpy", "same_step", RICH, finals=False), players.vector),
    "frozen_and_followed": frozen_and_followed,
    "parallel": Run(partial(make, "Crowd", RICH | STATE, RAW), players.parallel),
    "parallel_team": Run(partial(make, "Crowd", TEAM), players.parallel, seed=None),
    "turn_based": Run(partial(make, "Table", RICH | STATE, RAW), players.turn_based, steps=48),
    "turn_based_bare": Run(partial(make, "Table", {}), players.turn_based, seed=None),
    "by_hand": RunByHand(partial(by_hand, RICH), players.by_hand, seed=None),
    "by_hand_plain": RunByHand(partial(by_hand, PLAIN), players.by_hand),
    "recorded_data": recorded_data,
    "recorded_agents": recorded_agents,
    "replay_buffer": replay_buffer,
    "functional_frozen": partial(functional, "numpy", learn=False),
    **{f"functional_{library}": partial(functional, library) for library in ("numpy", "torch", "jax")},
}

# After how many steps of a scenario its `state_dict` was stored.
CHECKPOINTS = {
    "single": 12,
    "single_lives": 16,
    "vector_next_step": 11,
    "vector_same_step": 12,
    "vector_lives_disabled": 12,
    "parallel": 16,
    "parallel_vector_next_step": 15,
    "parallel_vector_same_step": 14,
    "by_hand": 14,
}


def played(name, steps):
    """A scenario's env, or its pipeline if it has none, after that many steps."""
    run = SCENARIOS[name]
    env = run.make()
    env.reset(*([[1, -2]] if isinstance(run, RunByHand) else []), seed=run.seed)
    for step in range(steps):
        run.player(env, step)
    return env
