"""Envs that start their next episode by themselves, with no call of `reset`."""

import gymnasium as gym
import pytest
from counters import Counter

import envfactory

STACK = "connectors.frame_stack={size:2,axis:0}"


def frames(env, steps):
    env.reset()
    return [env.step(0)[0].tolist() for _ in range(steps)]


def test_gymnasiums_autoreset_starts_stages_wrappers_and_totals_anew():
    env = envfactory.wrap(
        gym.wrappers.Autoreset(Counter()), STACK, "wrappers.time_limit.steps=4", "rewards.scale.offset=1"
    )
    env.reset()
    seen, paid, _, truncated, infos = zip(*(env.step(0) for _ in range(7)), strict=True)
    assert [one.tolist() for one in seen] == [[0, 1], [1, 2], [2, 3], [0, 0], [0, 1], [1, 2], [2, 3]]
    assert paid == (2, 2, 2, 0, 2, 2, 2) and not any(truncated)
    assert infos[2]["episode"] == infos[6]["episode"] == {"r": 3, "l": 3}


class ResetsLate(Counter):
    """As dm_control's envs do."""

    def step(self, action):
        return (self.reset()[0], 0.0, False, False, {}) if self.time == self.length else super().step(action)


def test_an_env_that_resets_in_its_next_step_without_saying_so():
    assert frames(envfactory.wrap(ResetsLate(), STACK), 5) == [[0, 1], [1, 2], [2, 3], [0, 0], [0, 1]]


class ResetsAtOnce(Counter):
    def __init__(self, key):
        super().__init__()
        self.key = key

    def step(self, action):
        seen, reward, over, _, _ = super().step(action)
        return (self.reset()[0], reward, True, False, {self.key: seen}) if over else (seen, reward, False, False, {})


@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_an_env_that_resets_in_its_last_step(key):
    env = envfactory.wrap(ResetsAtOnce(key), STACK)
    assert frames(env, 5) == [[0, 1], [1, 2], [0, 0], [0, 1], [1, 2]]
    info = env.step(0)[4]
    assert info[key].tolist() == [2, 3] and info["episode"] == {"r": 3, "l": 3}


class RepeatsItsLast(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"terminal_observation": self.look()}


def test_a_copy_of_the_last_observation_is_no_sign_of_a_reset():
    assert frames(envfactory.wrap(RepeatsItsLast(), STACK), 3)[-1] == [2, 3]
