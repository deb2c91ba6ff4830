"""`to_sb3` against SB3's own `DummyVecEnv`, and its action masks."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3 import A2C
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from trainer_envs import Bonus, Counter

import envfactory

LAYOUTS = pytest.mark.parametrize(
    "layout",
    [
        "num_envs=null",
        "num_envs=3",
        "num_envs=3 autoreset=same_step",
        "num_envs=3 autoreset=disabled",
        "num_envs=3 backend=async workers=2 autoreset=same_step",
    ],
)


class Theirs(DummyVecEnv):
    def set_attr(self, attr_name, value, indices=None):
        """SB3's own sets it on the outermost wrapper, where it has no effect."""
        self.env_method("set_wrapper_attr", attr_name, value, indices=indices)


def interview(env):
    """Every answer that a VecEnv gives."""
    last, actions = env.num_envs - 1, np.random.default_rng(0).integers(3, size=(12, env.num_envs))
    yield env.observation_space, env.action_space, env.render_mode, env.metadata["render_fps"]
    yield [env.has_attr(name) for name in ("promote", "level", "bonus", "action_masks", "nothing")]
    yield [env.env_is_wrapped(wrapper) for wrapper in (Monitor, Bonus, gym.wrappers.ClipAction)]
    yield env.env_is_wrapped(Bonus, last), [callable(method) for method in env.get_attr("promote")]
    for call in (env.get_attr, env.env_method):
        with pytest.raises(AttributeError):
            call("nothing")
    env.set_attr("bonus", 0.5, indices=[last])
    yield env.env_method("promote", indices=-1, by=2), env.env_method("promote")
    yield env.get_attr("level"), env.get_attr("bonus", [last, 0]), env.get_attr("observation_space")
    env.seed(5)
    for options in ([{"start": 10 * index} for index in range(last)] + [{}], {"start": 3}, None):
        env.set_options(options)
        yield env.reset(), list(env.reset_infos)
    for action in actions:
        *outcome, infos = env.step(action)
        for info in infos:
            info.get("episode", {}).pop("t", None)
        yield outcome, [part.dtype for part in outcome], infos, list(env.reset_infos), env.render()


@LAYOUTS
def test_it_answers_as_a_dummy_vec_env_does(layout):
    config = (
        "env=trainer_envs:Counter",
        "env_kwargs.render_mode=rgb_array",
        "wrappers.bonus._target_=trainer_envs.Bonus",
    )
    with contextlib.closing(envfactory.to_sb3(envfactory.make(*config, *layout.split()))) as ours:
        theirs = Theirs([lambda: Monitor(Bonus(Counter("rgb_array")))] * ours.num_envs)
        for answer, expected in zip(interview(ours), interview(theirs), strict=True):
            np.testing.assert_equal(answer, expected)


def test_a_simulator_that_would_reset_every_env_when_one_ends_is_refused():
    with pytest.raises(envfactory.ConfigError, match=r"CartPoleVectorEnv.*make and num_envs"):
        envfactory.to_sb3(envfactory.wrap(gym.make_vec("CartPole-v1", 3, "vector_entry_point")))


@pytest.mark.parametrize(("count", "mode"), [(3, "sync"), (1, "vector_entry_point")])
def test_a_wrapped_vector_env_restarts_only_the_envs_that_ended(count, mode):
    env = envfactory.to_sb3(envfactory.wrap(gym.make_vec("CartPole-v1", count, mode), "seed=0"))
    before, ends = env.reset(), 0
    for _ in range(30):
        shown, _, done, infos = env.step(np.arange(count) % 2)
        after = np.array([info.get("terminal_observation", row) for row, info in zip(shown, infos, strict=True)])
        np.testing.assert_allclose(after[:, 0], before[:, 0] + 0.02 * before[:, 1], atol=1e-6)  # the cart rolls on
        before, ends = shown, ends + done.sum()
    assert ends >= 2 * count


def test_a_native_backend_is_one_simulator():
    env = envfactory.to_sb3(envfactory.make("env=ALE/Pong-v5", "num_envs=2", "backend=native", "autoreset=same_step"))
    assert env.has_attr("close") and not env.has_attr("action_masks")
    assert all(map(callable, env.get_attr("close")))
    with pytest.raises(envfactory.ConfigError, match="backend=sync"):
        env.env_method("close", indices=[0])


@LAYOUTS
def test_an_episode_that_terminates_at_its_time_limit_is_not_bootstrapped(layout):
    with contextlib.closing(envfactory.to_sb3(envfactory.make("env=trainer_envs:Counter", *layout.split()))) as env:
        env.reset()
        steps = [env.step(np.zeros(env.num_envs, int)) for _ in range(9)]
    cut = [infos[0]["TimeLimit.truncated"] for _, _, done, infos in steps if done[0]]
    assert cut[:3] == [False, False, True]  # terminated; both at once; truncated


@pytest.mark.parametrize("layout", ["num_envs=null", "num_envs=2", "num_envs=2 autoreset=same_step"])
def test_an_envs_own_episode_entry_is_kept_from_the_logger(layout):
    env = envfactory.to_sb3(envfactory.make("env=trainer_envs:Counter", "env_kwargs.own_episode=true", *layout.split()))
    model = A2C("MlpPolicy", env, seed=0).learn(20, log_interval=1)
    assert {episode["l"] for episode in model.ep_info_buffer} <= {1, 2, 3} and model.ep_info_buffer
    assert any("env_episode" in env.step(np.zeros(env.num_envs, int))[3][0] for _ in range(20))


@LAYOUTS
@pytest.mark.parametrize("where", ["observation", "info", "method"])
def test_masks_are_those_of_the_observations_shown(layout, where):
    ours = envfactory.make("env=trainer_envs:OneLegalMove", f"env_kwargs.where={where}", *layout.split())
    with contextlib.closing(envfactory.to_sb3(ours)) as env:
        assert is_masking_supported(env)
        env.reset()
        assert sum(env.step(get_action_masks(env).argmax(axis=1))[2].sum() for _ in range(20))


@pytest.mark.parametrize("layout", ["num_envs=null", "num_envs=2", "num_envs=2 autoreset=same_step"])
def test_with_pad_on_both_sides_agents_whose_actions_differ_make_only_their_own_moves(layout):
    config = "env=mpe/simple_speaker_listener-v4", "env_kwargs.max_cycles=3", "connectors.pad={}", *layout.split()
    with pytest.raises(envfactory.ConfigError, match=r"actions\.pad"):
        envfactory.to_sb3(envfactory.make(*config))
    env = envfactory.to_sb3(envfactory.make(*config, "actions.pad={}", "filters=mean_std"))
    buffer = MaskablePPO("MlpPolicy", env, n_steps=32, n_epochs=1, seed=0).learn(1).rollout_buffer
    speakers, listeners = np.split(buffer.actions, 2)  # training has laid the steps out by row
    assert (set(speakers.ravel()), set(listeners.ravel())) == ({0, 1, 2}, {0, 1, 2, 3, 4})


@pytest.mark.parametrize("key", ["game", "null"])
@pytest.mark.parametrize("layout", ["num_envs=null", "num_envs=2", "num_envs=2 autoreset=same_step"])
def test_evaluation_ends_wherever_episodes_are_reported(layout, key):
    config = "env=trainer_envs:Logged", "rewards=sign", f"episode_key={key}", *layout.split()
    env = envfactory.to_sb3(envfactory.make(*config))
    assert evaluate_policy(A2C("MlpPolicy", env), env, 2, warn=False)[0] == (70 if key == "game" else 7)


def test_metrics_reach_sb3_through_a_skip():
    config = "env=trainer_envs:Logged", "num_envs=2", "metrics.time=sum", "wrappers.frame_skip.skip=2"
    model = A2C("MlpPolicy", envfactory.to_sb3(envfactory.make(*config))).learn(10)
    assert [episode["time"] for episode in model.ep_info_buffer] == [28, 28]


def test_paying_the_absent_is_refused():
    with pytest.raises(envfactory.ConfigError, match="absent pays"):
        envfactory.to_sb3(envfactory.make("env=tapes:ParallelTapes", "rewards.team.absent=true"))


def test_stacked_agents_are_refused():
    env = envfactory.make("env=mpe/simple_spread-v4", "num_envs=2", "agent_layout=stacked")
    with pytest.raises(envfactory.ConfigError, match="Remove agent_layout"):
        envfactory.to_sb3(env)
