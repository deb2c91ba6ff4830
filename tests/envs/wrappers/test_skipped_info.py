"""Under a skip, `add_info` pays what it would pay frame by frame."""

import gymnasium as gym
import numpy as np
import pytest
from counters import Alone, Counter, make
from tapes import Latecomer

import envfactory
from envfactory import ConfigError, DataError

COST = "rewards.add_info.weights={cost:-1}"
SKIPS = [
    {"frame_skip": {"skip": 4}},
    {"max_and_skip": {"skip": 4}},
    {"frame_skip": {"skip": 2}, "again": {"type": "frame_skip", "skip": 2}},
    {"theirs": {"_target_": "gymnasium.wrappers.RepeatAction", "num_repeats": 4}},
    {"theirs": {"_target_": f"{__name__}:Summing"}},
]


class Costly(Counter):
    """Frame t costs t, if it is a multiple of `every`."""

    def __init__(self, every=1):
        super().__init__(length=6)
        self.every = every

    def step(self, action):
        return *super().step(action)[:4], {"time": self.time} | ({} if self.time % self.every else {"cost": self.time})


class Summing(gym.Wrapper):
    """A skip of 4 that sums the cost by itself."""

    def step(self, action):
        steps = [self.env.step(action) for _ in range(min(4, self.env.length - self.env.time))]
        return steps[-1][0], len(steps), *steps[-1][2:4], steps[-1][4] | {"cost": sum(one[4]["cost"] for one in steps)}


@pytest.mark.parametrize("wrappers", SKIPS)
def test_the_keys_are_summed_and_no_others(wrappers):
    env = make(Costly, COST, wrappers=wrappers)
    for _ in range(2):
        env.reset()
        steps = [env.step(0) for _ in range(2)]
        assert [step[1] for step in steps] == [4 - 10, 2 - 11]
        assert [(step[4]["cost"], step[4]["time"]) for step in steps] == [(10, 4), (11, 6)]


@pytest.mark.parametrize("backend", ["sync", "async"])
def test_in_a_vector_env(backend):
    env = make(Costly, COST, wrappers=SKIPS[0], num_envs=2, backend=backend, autoreset="same_step")
    env.reset()
    assert [env.step(np.zeros(2, int))[1][1] for _ in range(3)] == [-6, -9, -6]
    env.close()


def test_for_each_agent():
    env = make(Alone, COST, wrappers=SKIPS[0], env_kwargs={"creator": Costly})
    env.reset()
    assert [env.step({"it": 0})[1]["it"] for _ in range(2)] == [-6, -9]


def test_only_the_frames_in_which_an_agent_acted_count():
    env = make(Latecomer, COST, "rewards.add_info.default=1", wrappers=SKIPS[0])
    env.reset()
    assert [env.step(dict.fromkeys(env.agents, 0))[1] for _ in range(2)] == [{"early": 0, "late": 0}] * 2


@pytest.mark.parametrize(("default", "expected"), [(0, [4 - 3, 2 - 6]), (1, [4 - 6, 2 - 7])])
def test_each_frame_that_lacks_the_key_gets_the_default(default, expected):
    env = make(Costly, COST, f"rewards.add_info.default={default}", wrappers=SKIPS[0], env_kwargs={"every": 3})
    env.reset()
    assert [env.step(0)[1] for _ in range(2)] == expected


def test_with_no_default_every_frame_needs_the_key():
    env = make(Costly, COST, wrappers=SKIPS[0], env_kwargs={"every": 2})
    env.reset()
    with pytest.raises(DataError, match="no number under cost"):
        env.step(0)


def test_evaluation_sees_the_envs_own_info():
    env = envfactory.make_eval(make(Costly, COST, wrappers=SKIPS[0]))
    env.reset()
    assert env.step(0)[4]["cost"] == 4


def test_an_attribute_is_set_on_the_simulator_beneath():
    env = make(Costly, COST, wrappers=SKIPS[0], num_envs=1)
    env.set_attr("length", 9)
    assert env.unwrapped.envs[0].unwrapped.length == 9


def test_refusals():
    with pytest.raises(ConfigError, match="same default"):
        make(Costly, COST, "rewards.more={type:add_info,weights:{cost:1},default:0}", wrappers=SKIPS[0])
    with pytest.raises(ConfigError, match="last frame only"):
        envfactory.make("atari", "num_envs=1", "backend=native", "rewards.add_info.weights={lives:1}")
