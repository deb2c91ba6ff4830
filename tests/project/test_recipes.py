"""The experiments that follow a published recipe, against its formulas on the bare simulator."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from tools import python, without_a_screen

import envfactory

pytestmark = [pytest.mark.trial, pytest.mark.filterwarnings("ignore")]


def actions(steps, size):
    return np.random.default_rng(0).uniform(-1.2, 1.2, (steps, size)).astype(np.float32)


def standardised(seen):
    """The last, by all so far."""
    return (seen[-1] - np.mean(seen, axis=0)) / (np.std(seen, axis=0) + 0.01)


@pytest.mark.parametrize(
    ("domain", "task", "overrides"),
    [("walker", "walk", []), ("reacher", "easy", ["connectors.flatten.key_order=[position,to_target,velocity]"])],
)
def test_tdmpc(domain, task, overrides):
    env = envfactory.make("tdmpc", f"env=dm_control/{domain}-{task}-v0", *overrides)
    bare = sys.modules["dm_control"].suite.load(domain, task, {"random": 3})

    def joined(step):
        return np.concatenate([np.ravel(entry) for entry in step.observation.values()], dtype=np.float32)

    np.testing.assert_array_equal(env.reset(seed=3)[0], joined(bare.reset()), strict=True)
    for action in actions(10, *env.action_space.shape):
        (seen, reward, *_), steps = env.step(action), [bare.step(action.clip(-1, 1)) for _ in range(2)]
        np.testing.assert_allclose(seen, joined(steps[1]), atol=1e-4)
        assert reward == pytest.approx(steps[0].reward + steps[1].reward)
    assert env.spec.max_episode_steps == 500


DRQ = """
import envfactory, numpy as np, sys

config = envfactory.load_config("drq")
env = envfactory.make(config, "filters.shift.enabled=false")
augment = envfactory.Pipeline.from_config({"filters": config.filters}, env.observation_space, env.action_space)

bare = sys.modules["dm_control"].suite.load("walker", "walk", {"random": 3})
bare.reset()
frames, stacks = [bare.physics.render(84, 84, 0)] * 3, [env.reset(seed=3)[0]]
for action in np.float32([[1] * 6, [-0.5] * 6, [0.25] * 6]):
    stacks.append(env.step(action)[0])
    bare.step(action), bare.step(action)
    frames.append(bare.physics.render(84, 84, 0))
for time, stack in enumerate(stacks):
    np.testing.assert_array_equal(stack, np.concatenate(frames[time : time + 3], axis=2).transpose(2, 0, 1))

batch, offsets = np.stack(stacks * 16), []
for _ in range(2):
    for stack, seen in zip(batch, augment.normalize(batch, training=True), strict=True):
        padded = np.pad(stack, [(0, 0), (4, 4), (4, 4)], "edge")
        [offset] = [(y, x) for y, x in np.ndindex(9, 9) if (padded[:, y : y + 84, x : x + 84] == seen).all()]
        offsets.append(offset)
assert offsets[:64] != offsets[64:] and all(set(axis) == set(range(9)) for axis in zip(*offsets))
assert (augment.normalize(batch) == batch).all()
print("equal")
"""


def test_drq():
    assert "equal" in python(DRQ, env=without_a_screen())


def test_fast_td3():
    env, bare = envfactory.make("fast_td3"), gym.make("Humanoid-v5")
    raw, returns, floored = [], [], set()
    for seed in range(4):
        raw.append(bare.reset(seed=seed)[0].astype(np.float32).astype(float))
        np.testing.assert_allclose(env.reset(seed=seed)[0], standardised(raw), rtol=1e-5, atol=1e-5)
        discounted = 0.0
        for action in actions(60, 17):
            seen, paid, terminated, *_ = env.step(action)
            np.testing.assert_allclose(sent := env.unwrapped.data.ctrl, 0.4 * action.clip(-1, 1), atol=1e-6)
            observation, reward, *_ = bare.step(np.float32(sent))
            raw.append(observation.astype(np.float32).astype(float))
            returns.append(discounted := 0.99 * discounted + reward)
            deviation, floor = np.std(returns) + 1e-8, np.abs(returns).max() / 10
            floored.add(floor > deviation)
            np.testing.assert_allclose(seen, standardised(raw), rtol=1e-5, atol=1e-5)
            assert paid == pytest.approx(reward / max(deviation, floor))
            if terminated:
                break
    assert floored == {True, False}


SENSED = np.r_[1:13, 16:27]


def walk(env, seed, steps):
    """What the env shows, what a bare Ant gives when each joint gets its own action, and the action before."""
    bare = gym.make("Ant-v5", include_cfrc_ext_in_observation=False)
    joints = bare.unwrapped.model.actuator_trnid[:, 0] - 1  # the first joint is the torso's
    yield env.reset(seed=seed)[0], bare.reset(seed=seed)[0], np.zeros(8)
    for action in actions(steps, 8):
        yield env.step(action)[0], bare.step(action.clip(-1, 1)[joints])[0], action


def test_legged_without_its_disturbances():
    env = envfactory.make("legged", "connectors.noise.enabled=false", "connectors.delay.enabled=false")
    raw = {"actor": [], "critic": []}
    for seed in range(2):
        frames = []
        for seen, state, action in walk(env, seed, 8):
            frames += [np.r_[state[SENSED], action]] * (1 if frames else 3)
            for view, values in {"actor": np.concatenate(frames[-3:]), "critic": np.r_[state, action]}.items():
                raw[view].append(values.astype(np.float32).astype(float))
                np.testing.assert_allclose(seen[view], standardised(raw[view]), atol=1e-5)


def test_legged_disturbs_only_its_actor_and_only_in_training():
    env, reach = envfactory.make("legged", "filters=none"), np.repeat([0.02, 0.01, 0.2, 0.5], [4, 8, 3, 8])
    lags, errors = set(), []
    for seed in range(6):
        seen, states, last = zip(*walk(env, seed, 8), strict=True)
        np.testing.assert_array_equal([one["critic"] for one in seen], np.float32(np.c_[states, last]))
        newest = np.array([one["actor"][-31:-8] for one in seen])
        gaps = [(newest - np.array(states)[(np.arange(9) - lag).clip(0)][:, SENSED]) / reach for lag in range(3)]
        [lag] = [lag for lag in range(3) if np.abs(gaps[lag]).max() < 1.001]
        lags.add(lag), errors.extend(gaps[lag])
    assert lags == {0, 1}
    np.testing.assert_allclose(np.std(errors, axis=0), 3**-0.5, rtol=0.3)
    for seen, state, action in walk(envfactory.make_eval(env), 0, 3):
        np.testing.assert_array_equal(seen["actor"][-31:], np.float32(np.r_[state[SENSED], action]))
