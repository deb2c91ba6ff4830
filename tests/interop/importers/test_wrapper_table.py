"""The table has every wrapper of the other libraries, and its lines give what those wrappers give."""

import inspect
from pathlib import Path

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import supersuit
import tree
from gymnasium import wrappers
from sb3_contrib.common import wrappers as contrib_wrappers
from stable_baselines3.common import atari_wrappers, monitor, vec_env
from wrapper_table import TABLE, config_of

import envfactory


def classes(module, *bases):
    return {name for name, cls in inspect.getmembers(module, inspect.isclass) if issubclass(cls, bases)} - {
        base.__name__ for base in (*bases, vec_env.VecEnvWrapper)
    }


def test_every_wrapper_has_a_row():
    sb3 = atari_wrappers, contrib_wrappers, monitor, vec_env
    assert {library: set(rows) for library, rows in TABLE.items()} == {
        "Gymnasium": {*wrappers.__all__, *wrappers.vector.__all__} - {"vector"},
        "Stable-Baselines3": {name for module in sb3 for name in classes(module, gym.Wrapper, vec_env.VecEnv)},
        "SuperSuit": {name for name in vars(supersuit) if name[-3:-1] == "_v"},
    }


def test_every_row_has_lines_that_read_or_else_a_reason():
    rows = [row for rows in TABLE.values() for row in rows.values()]
    assert all(lines or notes for lines, notes in rows)
    for text in {"\n".join(lines) for lines, _ in rows if lines}:
        Path("row.yaml").write_text(f"env: CartPole-v1\n{text}\n")
        assert envfactory.load_config("row.yaml") != envfactory.load_config("env=CartPole-v1"), text


def assert_close(ours, theirs, atol):
    tree.map_structure(
        lambda one, other: np.testing.assert_allclose(np.float64(one), other, atol=atol),
        ours,
        theirs,
        check_types=False,
    )


GYMNASIUM = {
    "AddRenderObservation": ("CartPole-v1", lambda env: wrappers.AddRenderObservation(env, render_only=False)),
    "DtypeObservation": ("Pendulum-v1", lambda env: wrappers.DtypeObservation(env, np.float64)),
    "FilterObservation": (
        "minigrid:MiniGrid-Empty-5x5-v0",
        lambda e: wrappers.FilterObservation(e, ["image", "direction"]),
    ),
    "FlattenObservation": ("Blackjack-v1", wrappers.FlattenObservation),
    "RepeatAction": ("Pendulum-v1", lambda env: wrappers.RepeatAction(env, 4)),
    "ReshapeObservation": ("Pendulum-v1", lambda env: wrappers.ReshapeObservation(env, (3, 1))),
    "TransformAction": ("Pendulum-v1", lambda env: wrappers.TransformAction(env, lambda a: a * 0.5, None)),
    "TransformObservation": ("Pendulum-v1", lambda env: wrappers.TransformObservation(env, lambda x: 2 * x + 1, None)),
    "TransformReward": ("Pendulum-v1", lambda env: wrappers.TransformReward(env, lambda r: r * 0.1)),
}


def assert_single_in_step(ours, theirs, atol=1e-5):
    assert_close(ours.reset(seed=1)[0], theirs.reset(seed=1)[0], atol)
    ours.action_space.seed(0)
    for _ in range(6):
        action = ours.action_space.sample()
        step = ours.step(action)[:4]
        assert_close(step, theirs.step(action)[:4], atol)
        if any(step[2:]):
            return


@pytest.mark.parametrize("name", GYMNASIUM)
def test_line_matches_gymnasium(name):
    env_id, wrap = GYMNASIUM[name]
    ours = envfactory.make({"env": env_id} | config_of("Gymnasium", name))
    assert_single_in_step(ours, wrap(gym.make(env_id, render_mode="rgb_array")))


def test_resized_pixels_match_gymnasium():
    theirs = wrappers.AddRenderObservation(gym.make("CartPole-v1", render_mode="rgb_array"))
    ours = envfactory.make("env=CartPole-v1", "wrappers.pixels.shape=[84,84]")
    assert_single_in_step(ours, wrappers.ResizeObservation(theirs, (84, 84)), atol=1)


def test_discretize_matches_gymnasium_once_its_middles_are_our_bounds():
    """Five bins over [-2.5, 2.5] have their middles at -2, -1, 0, 1 and 2."""
    widened = wrappers.TransformAction(gym.make("Pendulum-v1"), np.asarray, gym.spaces.Box(-2.5, 2.5, (1,)))
    ours = envfactory.make({"env": "Pendulum-v1"} | config_of("Gymnasium", "DiscretizeAction"))
    assert_single_in_step(ours, wrappers.DiscretizeAction(widened, 5, multidiscrete=True))


SPREAD, TALK = "mpe/simple_spread-v4", "mpe/simple_speaker_listener-v4"
SUPERSUIT = {
    "agent_indicator_v0": (SPREAD, supersuit.agent_indicator_v0),
    "clip_actions_v0": (SPREAD, supersuit.clip_actions_v0),
    "clip_reward_v0": (SPREAD, supersuit.clip_reward_v0),
    "delay_observations_v0": (SPREAD, lambda env: supersuit.delay_observations_v0(env, 2)),
    "dtype_v0": (SPREAD, lambda env: supersuit.dtype_v0(env, np.float64)),
    "flatten_v0": (SPREAD, supersuit.flatten_v0),
    "frame_skip_v0": (SPREAD, lambda env: supersuit.frame_skip_v0(env, 4)),
    "frame_stack_v1": (SPREAD, supersuit.frame_stack_v1),
    "frame_stack_v2": (SPREAD, supersuit.frame_stack_v2),
    "max_observation_v0": (SPREAD, lambda env: supersuit.frame_skip_v0(supersuit.max_observation_v0(env, 2), 4)),
    "pad_action_space_v0": (TALK, supersuit.pad_action_space_v0),
    "pad_observations_v0": (TALK, supersuit.pad_observations_v0),
    "reshape_v0": (SPREAD, lambda env: supersuit.reshape_v0(env, (2, 9))),
    "scale_actions_v0": (SPREAD, lambda env: supersuit.scale_actions_v0(env, 0.5)),
}


@pytest.mark.parametrize("name", SUPERSUIT)
def test_line_matches_supersuit(name):
    env_id, wrap = SUPERSUIT[name]
    arguments = {"continuous_actions": True}
    ours = envfactory.make({"env": env_id, "env_kwargs": arguments} | config_of("SuperSuit", name))
    theirs = wrap(pettingzoo.parallel_registry[env_id].make(**arguments))
    assert_close(ours.reset(seed=1)[0], theirs.reset(seed=1)[0], 1e-6)
    random = np.random.default_rng(0)
    for _ in range(5):
        actions = {agent: random.random(ours.action_space(agent).shape, np.float32) for agent in ours.agents}
        assert_close(ours.step(actions)[:4], theirs.step(actions)[:4], 1e-6)


def test_padded_discrete_moves_match_supersuit():
    ours = envfactory.make({"env": TALK} | config_of("SuperSuit", "pad_action_space_v0"))
    theirs = supersuit.pad_action_space_v0(pettingzoo.parallel_registry[TALK].make())
    assert_close(ours.reset(seed=1)[0], theirs.reset(seed=1)[0], 0)
    for move in reversed(range(5)):  # the speaker has 3
        actions = dict.fromkeys(ours.agents, move)
        assert_close(ours.step(actions)[:4], theirs.step(actions)[:4], 1e-6)
