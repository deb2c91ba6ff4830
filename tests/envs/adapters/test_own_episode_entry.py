"""An env's own entry under `episode` is never overwritten, and our report is never lost."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tapes import ParallelTapes, Tape, TurnTapes
from test_batched_words import IDLE, Ages

import envfactory

OWN = {"joinable": {"won": 1}, "report": {"r": -5, "l": 40}, "number": 8}
ENTRIES = pytest.mark.parametrize("kind", OWN)


class Telling(Tape):
    def __init__(self, kind):
        super().__init__(lengths=[1])
        self.kind = kind

    def step(self, action):
        return *super().step(action)[:4], {"episode": OWN[self.kind]}


class TellingAgents(ParallelTapes):
    def __init__(self, kind):
        super().__init__(lengths=[1])
        self.kind = kind

    def step(self, actions):
        return *super().step(actions)[:4], {agent: {"episode": OWN[self.kind]} for agent in actions}


def assert_has_both(info, kind):
    own = OWN[kind]
    for theirs, found in [(own, info["episode"])] if kind == "number" else [(own[k], info["episode"][k]) for k in own]:
        assert (np.asarray(found) == theirs).all()
    assert (np.asarray(info["episode" if kind == "joinable" else "envfactory_episode"]["l"]) == 1).all()


@ENTRIES
@pytest.mark.parametrize("layout", ["num_envs=null", "num_envs=2", "num_envs=2 autoreset=same_step"])
@pytest.mark.parametrize("creator", ["Telling", "TellingAgents"])
def test_in_an_env_that_we_make(creator, layout, kind):
    env = envfactory.make(f"env={__name__}:{creator}", f"env_kwargs.kind={kind}", *layout.split())
    env.reset()
    space = env.action_space
    info = env.step({agent: space(agent).sample() for agent in env.agents} if callable(space) else space.sample())[4]
    info = info.get("final_info", info)
    assert_has_both(info if creator == "Telling" else info[env.possible_agents[0]], kind)


@ENTRIES
def test_in_turns(kind):
    class Turns(TurnTapes):
        def step(self, action):
            super().step(action)
            self.infos = {agent: {"episode": OWN[kind]} for agent in self.agents}

    env = envfactory.wrap(Turns(lengths=[1]))
    env.reset()
    while not any(env.last()[2:4]):
        env.step(env.action_space(env.agent_selection).sample())
    assert_has_both(env.last()[4], kind)


@ENTRIES
def test_in_a_batched_simulator(kind):
    class Batch(Ages):
        def step(self, actions):
            *results, info = super().step(actions)
            self.info["final_info"]["episode"] = self.info["episode"] = OWN[kind]
            return *results, info

    env = envfactory.wrap(simulator := Batch((1, 1, 1)))
    env.reset()
    info = env.step(IDLE)[4]
    assert_has_both(info, kind), assert_has_both(info["final_info"], kind)
    assert simulator.info["episode"] == OWN[kind] and "_r" not in str(OWN)


def test_beside_gymnasiums_recorder_on_tensors():
    recorded = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("Pendulum-v1", 3, max_episode_steps=1))
    env = envfactory.wrap(gym.wrappers.vector.NumpyToTorch(recorded))
    env.reset()
    info = env.step(torch.zeros(3, 1))[4]
    assert "t" in info["episode"] and info["_envfactory_episode"].all()
    torch.testing.assert_close(info["envfactory_episode"]["r"], info["episode"]["r"])
