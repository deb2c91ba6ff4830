import numpy as np
import pytest
from counters import Counter, make
from gymnasium import spaces
from tapes import AGENTS, FORCE, listed

import envfactory
from envfactory import ConfigError


@pytest.mark.parametrize("layout", [{}, {"num_envs": 2}])
def test_a_chunk_is_its_actions_one_by_one(layout):
    config = {"env": "Pendulum-v1", "actions": {"unsquash": {}}, "wrappers": {"time_limit": {"steps": 7}}, **layout}
    plain, chunked = envfactory.make(config), envfactory.make(config, "wrappers.chunk.size=3")
    assert chunked.pipeline.action_space == spaces.Box(-1, 1, (3, 1)) and chunked.spec.max_episode_steps == 3
    plain.reset(seed=0), chunked.reset(seed=0), chunked.action_space.seed(0)
    for length in (3, 3, 1):
        chunk = chunked.action_space.sample()
        steps = [plain.step(chunk[..., place, :]) for place in range(length)]
        observation, reward, _, truncated, _ = chunked.step(chunk)
        np.testing.assert_array_equal(observation, steps[-1][0])
        np.testing.assert_allclose(reward, sum(step[1] for step in steps))
        assert np.all(truncated) == (length == 1)


def test_each_leaf_of_a_nested_action_is_chunked():
    actions = spaces.Dict([("gear", spaces.Discrete(3, start=-1)), ("force", FORCE)])
    env = envfactory.make(listed([[0]] * 4, actions=actions), "wrappers.chunk.size=2")
    assert list(env.action_space) == ["gear", "force"]
    assert env.action_space["gear"] == spaces.MultiDiscrete([3, 3], start=[-1, -1])
    env.reset()
    env.step({"gear": [1, -1], "force": [[0, 0], [1, 0]]})
    assert [(one["gear"], one["force"].tolist()) for one in env.unwrapped.received] == [(1, [0, 0]), (-1, [1, 0])]
    assert all(one in actions for one in env.unwrapped.received)


def test_each_agent_plays_its_own_chunk_until_it_leaves():
    env = envfactory.make("env=tapes:ParallelTapes", "wrappers.chunk.size=3")
    env.reset()
    sent = {agent: [] for agent in AGENTS}
    while env.agents:
        chunks = {agent: env.action_space(agent).sample() for agent in env.agents}
        env.step(chunks)
        for agent, chunk in chunks.items():
            sent[agent] += list(chunk)
    for agent, player in env.unwrapped.players.items():
        np.testing.assert_array_equal(player.received[player.number], sent[agent][: player.episode.length])


class Costly(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"cost": 10 * action}


def test_info_is_summed_over_a_chunk():
    env = make(Costly, "wrappers.chunk.size=3", "rewards.add_info.weights={cost:-1}")
    env.reset()
    assert env.step([1, 1, 0])[1] == 3 - 20


def test_what_a_chunk_refuses():
    with pytest.raises(ConfigError, match=r"actions\.smooth: under wrappers\.chunk"):
        envfactory.make("env=Pendulum-v1", "wrappers.chunk.size=2", "actions.smooth.rate=0.5")
    with pytest.raises(ConfigError, match="needs actions that are arrays"):
        envfactory.make(listed([[0]] * 2, actions=spaces.Text(3)), "wrappers.chunk.size=2")
