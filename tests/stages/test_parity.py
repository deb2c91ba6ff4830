"""The same numbers as Gymnasium, OpenCV and Stable-Baselines3, away from the cases where those go wrong."""

import cv2
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.atari_wrappers import AtariWrapper

import envfactory
from envfactory import Pipeline
from envfactory.config.presets import options
from envfactory.envs.accelerated import SIMULATORS


def assert_in_step(ours, theirs, steps, atol, scale=1):
    """Until the first episode ends."""
    np.testing.assert_allclose(ours.reset(seed=1)[0], theirs.reset(seed=1)[0], atol=atol)
    ours.action_space.seed(0)
    for _ in range(steps):
        action = ours.action_space.sample() * scale
        one, other = ours.step(action), theirs.step(action)
        np.testing.assert_allclose(np.float64(one[0]), other[0], atol=atol)
        assert one[1:4] == (pytest.approx(other[1], abs=1e-4), *other[2:4])
        if any(one[2:4]):
            return


@pytest.mark.parametrize(
    ("override", "wrap"),
    [
        ("connectors.frame_stack={}", lambda env: wrappers.FrameStackObservation(env, 4)),
        ("connectors.frame_stack.padding=zero", lambda e: wrappers.FrameStackObservation(e, 4, padding_type="zero")),
        ("connectors.delay.steps=3", lambda env: wrappers.DelayObservation(env, 3)),
        ("connectors.time_aware.normalize=true", lambda env: wrappers.TimeAwareObservation(env, normalize_time=True)),
        ("connectors.rescale={}", lambda env: wrappers.RescaleObservation(env, np.float32(0), np.float32(1))),
        ("filters.mean_std={prior_count:1e-4,clip:null}", wrappers.NormalizeObservation),
        ("rewards.normalize.clip=null", wrappers.NormalizeReward),
        ("rewards.clip={low:-3,high:-1}", lambda env: wrappers.ClipReward(env, -3, -1)),
        ("actions.unsquash={}", lambda env: wrappers.RescaleAction(env, np.float32(-1), np.float32(1))),
        ("wrappers.time_limit.steps=7", lambda env: wrappers.TimeLimit(env, 7)),
        ("wrappers.max_and_skip={}", wrappers.MaxAndSkipObservation),
    ],
)
def test_stage_matches_gymnasiums_wrapper(override, wrap):
    assert_in_step(envfactory.make("env=Pendulum-v1", override), wrap(gym.make("Pendulum-v1")), 40, atol=2e-3)


def test_mujoco_is_cleanrls_recipe():
    env = wrappers.NormalizeObservation(wrappers.ClipAction(wrappers.FlattenObservation(gym.make("HalfCheetah-v5"))))
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    env = wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -10, 10))
    assert_in_step(envfactory.make("mujoco"), env, 200, atol=1e-4, scale=2)


def test_atari_gives_sb3s_frames():
    ours = envfactory.make("atari", "wrappers.noop_reset.max_noops=0", "~connectors.frame_stack")
    theirs = AtariWrapper(gym.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0), noop_max=0)
    flat = spaces.Box(0, 255, (84, 84), np.uint8)
    assert_in_step(ours, wrappers.TransformObservation(theirs, np.squeeze, flat), 500, atol=1)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(
    ("old", "new"), [((210, 160), (84, 84)), ((96, 96), (48, 48)), ((7, 7), (16, 20)), ((20, 9), (10, 12))]
)
def test_images_as_opencv_does_them(old, new, dtype):
    space = spaces.Box(0, 255, (*old, 3), dtype, seed=0)
    image, exact = space.sample(), dtype == np.uint8

    def ours(stages):
        return Pipeline.from_config({"connectors": stages}, space, spaces.Discrete(2)).reset(image).astype(float)

    np.testing.assert_allclose(ours(["grayscale"]), cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), atol=0 if exact else 1e-3)
    resized = cv2.resize(image, new[::-1], interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(ours({"resize": {"shape": new}}), resized, atol=1 if exact else 1e-2)


MANY_AGENTS = "board_game", "foraging", "mpe", "pistonball", "tag_entities"
DM_CONTROL = "dmc", "dmc_pixels", "drq", "tdmpc"
SINGLE_AGENT = [name for name in options("experiment") if name not in (*MANY_AGENTS, *DM_CONTROL, *SIMULATORS)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("experiment", SINGLE_AGENT)
def test_experiment_passes_gymnasiums_checker(experiment):
    env = envfactory.make(experiment, "num_envs=null", "backend=sync")
    env.reset()
    env.step(env.action_space.sample())
    env.pipeline.freeze()
    assert check_env(env, skip_render_check=True) is None
