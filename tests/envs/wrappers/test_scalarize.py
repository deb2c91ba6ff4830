import gymnasium as gym
import numpy as np
import pytest
from counters import BLOCKS, Alone, Counter, make

import envfactory
from envfactory import ConfigError, DataError

WEIGHTS = "wrappers.scalarize.weights=[2,0.5]"


class Objectives(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.float32([1, 4 * self.time]), *rest


def test_the_reward_is_the_weighted_sum_for_one_agent_and_for_many():
    single, parallel = make(Objectives, WEIGHTS), make(Alone, WEIGHTS, env_kwargs={"creator": Objectives})
    single.reset(), parallel.reset()
    for _, reward, _, _, info in (single.step(0), [part["it"] for part in parallel.step({"it": 0})]):
        assert (reward, info) == (4, {"reward_0": 1, "reward_1": 4})


def test_a_skip_beneath_it_sums_each_part():
    env = make(Objectives, "wrappers.frame_skip.skip=2", WEIGHTS, num_envs=2)
    env.reset()
    _, rewards, _, _, info = env.step(np.zeros(2, int))
    assert rewards.tolist() == [10, 10] and info["reward_1"].tolist() == [12, 12]


@pytest.mark.parametrize(
    ("overrides", "kind", "message"),
    [
        ([], DataError, r"wrappers\.scalarize\.weights=\[1,1\]"),
        (["wrappers.scalarize.weights=[1,2,3]"], ConfigError, "weights has length 3, but the reward has length 2"),
        (["wrappers.scalarize.weights=[]"], ConfigError, "a weight for each part"),
    ],
)
def test_missing_or_unfit_weights_are_named(overrides, kind, message):
    with pytest.raises(kind, match=message):
        env = make(Objectives, *overrides)
        env.reset(), env.step(0)


class Safe(Counter):
    """A stand-in that answers as Safety-Gymnasium does."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward, 7.0, *rest


@pytest.mark.parametrize("layout", [{}, BLOCKS], ids=["one", "async"])
@pytest.mark.parametrize("limit", [None, 9])
def test_six_values_are_named(layout, limit, monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Safe-v0", gym.envs.registration.EnvSpec("Safe-v0", Safe, max_episode_steps=limit)
    )
    env = envfactory.make({"env": "Safe-v0", **layout})
    env.reset()
    with pytest.raises(DataError, match=r"Goal1Gymnasium-v0.*SafetyGymnasium2Gymnasium"):
        env.step(np.zeros(4, int) if layout else 0)
    env.close()


@pytest.mark.trial
@pytest.mark.parametrize(
    ("name", "weights"),
    [("deep-sea-treasure-v0", [1, 0.5]), ("mo-mountaincar-v0", [1, 2, 3]), ("mo-hopper-v5", [1, 0.5, 0.1])],
)
@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_it_pays_what_mo_gymnasiums_own_wrapper_does(name, weights):
    mo = pytest.importorskip("mo_gymnasium")
    theirs = mo.wrappers.LinearReward(mo.make(name), np.array(weights))
    ours = envfactory.make(f"env={name}", f"wrappers.scalarize.weights={weights}")
    theirs.reset(seed=0), ours.reset(seed=0), ours.action_space.seed(0)
    for _ in range(200):
        action = ours.action_space.sample()
        (_, expected, *flags, parts), (_, reward, _, _, info) = theirs.step(action), ours.step(action)
        assert reward == pytest.approx(expected)
        assert [info[f"reward_{part}"] for part in range(len(weights))] == parts["vector_reward"].tolist()
        if any(flags):
            theirs.reset(), ours.reset()
    with pytest.raises(ConfigError, match=r"wrappers\.scalarize: weights has length 1"):
        envfactory.make(f"env={name}", "wrappers.scalarize.weights=1")
