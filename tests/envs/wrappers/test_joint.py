import gymnasium as gym
import numpy as np
import pettingzoo.test
import pytest
from gymnasium import spaces
from tapes import Listed
from tools import assert_same

import envfactory
from envfactory import ConfigError, DataError

SPLIT = {"split_observations": {"own": ["agents"], "pairwise": ["seen_mask"]}}
TWO = spaces.Discrete(2)


def joint(wrappers, **env_kwargs):
    return envfactory.make({"env": "custom:Joint", "env_kwargs": env_kwargs, "wrappers": wrappers})


def test_each_agent_sees_the_others_in_turn_and_bounds_follow():
    env = joint(SPLIT)
    seen = env.reset()[0]
    assert seen["agents"][:, :, 0].tolist() == [[20, 10], [0, 20], [10, 0]]
    assert seen["agents_self"][:, 0].tolist() == [0, 10, 20]
    assert seen["seen_mask"].tolist() == [[2, 1], [3, 5], [7, 6]]
    assert seen["boxes"].shape == (3, 1, 2)
    for key, value in seen.items():
        np.testing.assert_array_equal(env.observation_space[key].low, value - 1)


def test_select_keys_joins_own_then_others():
    env = joint(SPLIT | {"select_keys": {"own": ["agents"], "other": ["seen_mask", "boxes"], "flatten": True}})
    assert env.reset()[0]["observation_self"][1].tolist() == [10, 11, 7, 8, 3, 5]


@pytest.mark.parametrize(("reward", "expected"), [(2.0, [2, 2, 2]), ([1, 2, 3], [1, 2, 3])])
def test_to_agents_takes_actions_and_rewards_apart(reward, expected):
    env = joint(SPLIT | {"split_actions": {}, "to_agents": {}}, reward=reward)
    assert env.reset()[0]["agent_2"]["agents_self"].tolist() == [20, 21]
    assert env.action_space("agent_1")["action_movement"].low.tolist() == [-3, -4]
    rewards = env.step({agent: {"action_movement": [place, -place]} for place, agent in enumerate(env.agents)})[1]
    assert list(rewards.values()) == expected
    assert env.unwrapped.env.unwrapped.last_action.tolist() == [0, 0, 1, -1, 2, -2]


def test_n_actors_stands_in_for_n_agents():
    assert len(joint({"split_actions": {}}, metadata={"n_actors": 2}).action_space["action_movement"]) == 2


@pytest.mark.parametrize(
    ("env_kwargs", "message"),
    [({"metadata": {"fps": 1}}, "n_agents is null.*fps"), ({"action_size": 7}, "size 7 does not divide among 3")],
)
def test_refusals_give_the_values(env_kwargs, message):
    with pytest.raises(ConfigError, match=message):
        joint({"split_actions": {}}, **env_kwargs)


def test_tag_entities_is_a_parallel_env():
    env = envfactory.make("tag_entities")
    pettingzoo.test.parallel_api_test(env, 30)
    seen = env.reset()[0]["agent_3"]
    assert {key: value.shape for key, value in seen.items()} == {
        "agents": (3, 4),
        "in_range_mask": (3,),
        "landmarks": (2, 2),
        "observation_self": (4,),
    }


class TupleOfAgents(Listed):
    """The second agent sees a category, and has more moves."""

    def __init__(self):
        seen = spaces.Tuple([spaces.Box(0, 9, (1,)), spaces.Discrete(5)])
        moves = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])
        super().__init__([([0], 1), ([2], 3)], [[1, 2]], seen, moves)


def test_to_agents_takes_a_tuple_of_unlike_agents():
    env = envfactory.make("env=test_joint:TupleOfAgents", "wrappers.to_agents={}")
    env.reset()
    seen, rewards, *_ = env.step({"agent_1": 2, "agent_0": 1})
    assert (seen, rewards) == ({"agent_0": [2], "agent_1": 3}, {"agent_0": 1, "agent_1": 2})
    assert env.unwrapped.env.received == [(1, 2)]
    with pytest.raises(ConfigError, match="n_agents is 3, but the observation has 2"):
        envfactory.make("env=test_joint:TupleOfAgents", "wrappers.to_agents.n_agents=3")


@pytest.mark.trial
@pytest.mark.parametrize("name", ["Foraging-5x5-3p-2f-v3", "rware-tiny-2ag-v2"])
def test_lbforaging_and_rware_are_pointed_to_to_agents(name):
    with pytest.raises(ConfigError, match=r"wrappers\.to_agents=\{\}"):
        envfactory.make(f"env={name}")
    env, theirs = envfactory.make(f"env={name}", "wrappers.to_agents={}"), gym.make(name, disable_env_checker=True)
    assert_same(tuple(env.reset(seed=1)[0].values()), theirs.reset(seed=1)[0])
    for moves in np.random.default_rng(0).integers(5, size=(40, len(env.agents))):
        (seen, rewards, *_), expected = env.step(dict(zip(env.agents, moves, strict=True))), theirs.step(moves)
        assert_same(tuple(seen.values()), expected[0])
        assert list(rewards.values()) == expected[1]
    pettingzoo.test.parallel_api_test(env, 60)


class Flagged(gym.Env):
    """Agent i ends after `lengths[i]` steps, and may play only its move i. Each frame costs 1."""

    observation_space = spaces.Tuple([spaces.Discrete(99)] * 3)
    action_space = spaces.Tuple([spaces.Discrete(3, start=4)] * 3)

    def __init__(self, lengths=(2, 4, 4), flags=list, mask=None):
        self.lengths, self.flags, self.mask = lengths, flags, np.eye(3, dtype=np.int8) if mask is None else mask

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return (0, 0, 0), {"action_mask": self.mask}

    def step(self, action):
        self.time, self.action = self.time + 1, action
        ended = self.flags([self.time >= length for length in self.lengths])
        return (self.time,) * 3, [1.0] * 3, ended, self.flags([False] * 3), {"action_mask": self.mask}


def flagged(*overrides, **env_kwargs):
    config = {"env": f"{__name__}:Flagged", "env_kwargs": env_kwargs, "wrappers": {"to_agents": {}}}
    return envfactory.make(config, *overrides)


@pytest.mark.parametrize("flags", [list, tuple, np.array])
@pytest.mark.parametrize("skip", [1, 2])
def test_each_agent_leaves_at_its_own_flag(flags, skip):
    env = flagged(f"wrappers.frame_skip={{skip:{skip},before:to_agents}}", flags=flags)
    env.reset()
    reports = {}
    while env.agents:
        infos = env.step(dict.fromkeys(env.agents, 6))[4]
        reports |= {agent: info["episode"] for agent, info in infos.items() if "episode" in info}
    assert list(reports.values()) == [{"r": frames, "l": frames // skip} for frames in (2, 4, 4)]
    assert env.unwrapped.env.unwrapped.action == (4, 6, 6)


def test_agents_with_flags_of_their_own_pass_pettingzoos_test():
    pettingzoo.test.parallel_api_test(flagged(), 10)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (None, [0, 1, 0]),
        ([[1], [1, 0], [1, 1, 1]], [1, 0]),
        ([1, 0, 1], [1, 0, 1]),
        ({f"agent_{place}": [place] * 3 for place in range(3)}, [1, 1, 1]),
    ],
)
def test_a_mask_in_info_is_dealt_out(mask, expected):
    env = flagged(mask=mask)
    for infos in (env.reset()[1], env.step(dict.fromkeys(env.agents, 4))[4]):
        assert list(infos["agent_1"]["action_mask"]) == expected


@pytest.mark.parametrize(
    ("env_kwargs", "message"),
    [({"lengths": [2, 2]}, "as terminated; it must give one value, or 3"), ({"mask": [[1], [1]]}, "has 2 rows")],
)
def test_what_does_not_divide_among_the_agents_is_refused(env_kwargs, message):
    env = flagged(**env_kwargs)
    with pytest.raises(DataError, match=message):
        env.reset(), env.step(dict.fromkeys(env.agents, 4))


class Masked(Listed):
    metadata = {"n_agents": 2}

    def __init__(self):
        space = spaces.Dict(place=spaces.Box(0, 9, (2, 1)), action_mask=spaces.MultiBinary((2, 2)))
        super().__init__([{"place": [[1], [2]], "action_mask": np.eye(2)}], [1], space, spaces.Tuple([TWO] * 2))


@pytest.mark.parametrize("more", [{}, {"flatten": True}, {"flatten": True, "other": ["action_mask"]}])
def test_select_keys_keeps_the_action_mask(more):
    wrappers = {"split_observations": {"own": ["place"]}, "select_keys": {"own": ["place"], **more}, "to_agents": {}}
    config = {"env": f"{__name__}:Masked", "wrappers": wrappers}
    assert envfactory.make(config).reset()[0]["agent_1"]["action_mask"].tolist() == [0, 1]
    with pytest.raises(ConfigError, match="own row of action_mask"):
        envfactory.make(config, "wrappers.split_observations.own=[place,action_mask]")
