from collections import OrderedDict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from minigrid.wrappers import FlatObsWrapper
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

import envfactory

ZOO = """
default: &base
  policy: MlpPolicy
  n_timesteps: !!float 1e5

atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper:
        noop_max: 0
  frame_stack: 4

Pendulum-v1: &normalised
  <<: *base
  n_envs: 2
  gamma: 0.9
  normalize: true
  frame_stack: 3
  env_kwargs: {g: 5.0}

MiniGrid-Empty-Random-5x5-v0:
  <<: *base
  env_wrapper: minigrid.wrappers.FlatObsWrapper
  normalize: "dict(norm_obs=True, norm_reward=False, clip_obs=5)"
"""


@pytest.fixture
def translate(cli):
    def run(text, env_id, *flags):
        Path("zoo.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        done = cli("import", "zoo", "zoo.yml", env_id, *flags)
        Path("imported.yaml").write_text(done.out)
        return done

    return run


def assert_same_steps(ours, theirs, steps, atol):
    ours = envfactory.to_sb3(ours)
    for env in (ours, theirs):
        env.seed(3)
    np.testing.assert_allclose(np.float64(ours.reset()), theirs.reset(), atol=atol)
    ours.action_space.seed(0)
    episodes = 0
    for _ in range(steps):
        actions = np.array([ours.action_space.sample() for _ in range(ours.num_envs)])
        one, other = ours.step(actions), theirs.step(actions)
        np.testing.assert_allclose(np.float64(one[0]), other[0], atol=atol)
        np.testing.assert_allclose(one[1], other[1], rtol=1e-5)
        assert one[2].tolist() == other[2].tolist()
        episodes += one[2].sum()
    assert episodes


def with_the_same_statistics(venv, **settings):
    """Ours after some steps, frozen, and a VecNormalize that holds its statistics."""
    ours = envfactory.make("imported.yaml")
    ours.reset()
    for _ in range(50):
        ours.step(ours.action_space.sample())
    ours.pipeline.freeze()
    theirs, statistics = VecNormalize(venv, training=False, **settings), ours.pipeline.statistics()
    for held, path in ((theirs.obs_rms, "filters.mean_std"), (theirs.ret_rms, "rewards.normalize")):
        vars(held).update(statistics.get(path, {}))
    return ours, theirs


def test_normalize_then_stack_as_sb3_does(translate):
    config = translate(ZOO, "Pendulum-v1", "--json").json["config"]
    assert (config["num_envs"], config["rewards"]["normalize"]["gamma"]) == (2, 0.9)
    translate(ZOO, "Pendulum-v1")
    ours, theirs = with_the_same_statistics(DummyVecEnv([lambda: gym.make("Pendulum-v1", g=5.0)] * 2))
    assert_same_steps(ours, VecFrameStack(theirs, 3), 210, atol=1e-5)


def test_minigrid_as_sb3_does(translate):
    translate(ZOO, env_id := "MiniGrid-Empty-Random-5x5-v0")
    venv = DummyVecEnv([lambda: FlatObsWrapper(gym.make(env_id))])
    assert_same_steps(*with_the_same_statistics(venv, norm_reward=False, clip_obs=5), 110, atol=1e-5)


def test_atari_as_sb3_does(translate):
    translate(ZOO, env_id := "BreakoutNoFrameskip-v4")
    ours, venv = envfactory.make("imported.yaml"), DummyVecEnv([lambda: AtariWrapper(gym.make(env_id), noop_max=0)])
    assert_same_steps(ours, VecTransposeImage(VecFrameStack(venv, 4)), 300, atol=1)


def test_the_fallbacks_and_what_is_left_out(translate):
    assert "policy, n_timesteps" in translate(ZOO, "Acrobot-v1").err
    assert envfactory.make("imported.yaml").reset()[0].shape == (1, 6)
    assert "would do so twice" in translate(ZOO, "ALE/Pong-v5").err
    assert envfactory.make("imported.yaml").single_observation_space.shape == (4, 84, 84)


def test_the_zoos_ids_without_velocity(translate):
    translate(ZOO, "CartPoleNoVel-v1")
    assert (envfactory.make("imported.yaml").reset()[0][0] == 0).tolist() == [False, True, False, True]


def test_what_comes_before_a_wrapper_stays_a_wrapper(translate):
    def imported(*wrappers):
        return translate(f"default:\n  env_wrapper: [{', '.join(wrappers)}]", "Pendulum-v1", "--json").json["config"]

    time, unknown = "sb3_contrib.common.wrappers.TimeFeatureWrapper", "{mine.Noise: {level: 2}}"
    assert imported(unknown, time)["connectors"]["time_aware"] == {
        "normalize": True,
        "remaining": True,
        "max_steps": 200,
    }
    assert imported(time, unknown)["wrappers"] == {
        "TimeFeatureWrapper": {"_target_": time},
        "Noise": {"_target_": "mine.Noise", "level": 2},
    }


@pytest.mark.parametrize(
    ("entry", "limited"),
    [
        ("env_wrapper: [{gym.wrappers.TimeLimit: {max_episode_steps: 20}}, utils.wrappers.TimeFeatureWrapper]", 20),
        ("env_wrapper: rl_zoo3.wrappers.TimeFeatureWrapper, env_kwargs: {max_episode_steps: 30}", 30),
    ],
)
def test_the_time_feature_counts_to_the_nearest_limit(translate, entry, limited):
    translate(f"default: {{{entry}}}", "Pendulum-v1")
    theirs = DummyVecEnv([lambda: TimeFeatureWrapper(gym.wrappers.TimeLimit(gym.make("Pendulum-v1"), limited))])
    assert_same_steps(envfactory.make("imported.yaml"), theirs, 40, atol=1e-6)


OLD_PATHS = """
default:
  env_wrapper:
    - gym_minigrid.wrappers.ImgObsWrapper
    - gym.wrappers.resize_observation.ResizeObservation: {shape: 6}
    - gym.wrappers.gray_scale_observation.GrayScaleObservation: {keep_dim: true}
"""


@pytest.mark.parametrize(
    ("more", "shape"), [("", (1, 6, 6)), ("{gym.wrappers.FrameStack: {num_stack: 2}}", (2, 6, 6, 1))]
)
def test_wrappers_by_their_old_paths(translate, more, shape):
    translate(OLD_PATHS + (more and f"    - {more}"), "MiniGrid-Empty-5x5-v0")
    assert envfactory.make("imported.yaml").reset()[0].shape == (1, *shape)


def test_ram_is_no_screen(translate):
    for text, env_id in [("{env_kwargs: {obs_type: ram}, ", "ALE/Pong-v5"), ("{", "Pong-ramNoFrameskip-v4")]:
        translate(f"atari: {text}frame_stack: 2}}", env_id)
        assert envfactory.make("imported.yaml").reset()[0].shape == (1, 256)
    assert "an entry of its own" in translate(ZOO, "Pong-ram-v4").err


def test_what_the_zoo_saves_beside_an_agent(translate):
    entry = {"gamma": 0.9, "n_envs": 2, "normalize": True, "frame_stack": 3, "policy_kwargs": {"act": FlatObsWrapper}}
    expected = translate(ZOO, "Pendulum-v1", "--json").json["config"]
    Path("args.yml").write_text(yaml.dump(OrderedDict(algo="ppo", env_kwargs={"g": 5.0})))
    assert translate(yaml.dump(OrderedDict(entry)), "Pendulum-v1", "--json").json["config"] == expected


def test_nothing_in_the_file_is_run_or_imported(translate):
    Path("trap.py").write_text("open('sprung', 'w')")
    assert translate("default: {env_wrapper: trap.Wrapper}", "CartPole-v1").status == 0
    assert translate("""default: {normalize: "dict(norm_obs=open('sprung', 'w'))"}""", "CartPole-v1").status == 2
    assert translate("policy: !!python/object/apply:builtins.open [sprung, w]", "CartPole-v1").status == 0
    assert not Path("sprung").exists()


def test_text_in_the_file_stays_text(translate):
    translate('default: {"a\\nseed: 9": 1, env_kwargs: {name: "${oc.env:HOME}", code: "1e3"}}', "CartPole-v1")
    config = envfactory.load_config("imported.yaml")
    assert (config.seed, dict(config.env_kwargs)) == (None, {"name": "${oc.env:HOME}", "code": "1e3"})


@pytest.mark.parametrize(
    "form",
    [
        ZOO.encode("utf-8-sig"),
        ZOO.replace("\n", "\r\n"),
        ZOO.replace("normalize: true", 'Normalize: "True"').replace("n_envs: 2", 'N_ENVS: "2"'),
        ZOO.replace("gamma: 0.9", 'gamma: "0.9"\n  env_wrapper:').replace("Pendulum-v1", "pendulum-V1"),
    ],
    ids=["byte-order mark", "windows", "case and quotes", "empty value"],
)
def test_the_form_of_the_file_changes_nothing(translate, form):
    assert (
        translate(form, "Pendulum-v1", "--json").json["config"]
        == translate(ZOO, "Pendulum-v1", "--json").json["config"]
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{vec_env_wrapper: my.VecThing}", "my.VecThing"),
        ("{normalise: true}", "Did you mean normalize"),
        ("{normalize: }", "normalize is empty"),
        ("{normalize: {norm_ob: false}}", "norm_obs"),
        ("{n_envs: many}", "whole number"),
        ("{env_wrapper: [{a.B: 3}]}", "env_wrapper has the entry"),
        ("{env_wrapper: [{rl_zoo3.wrappers.FrameSkip: {skips: 2}}]}", "Did you mean skip"),
        ("{env_wrapper: [{rl_zoo3.wrappers.FrameSkip: {skip: 0}}]}", "at least 1"),
        ("{env_wrapper: gym.wrappers.PixelObservationWrapper}", "not among Gymnasium's wrappers"),
        ("{env_kwargs: {g: !!python/name:math.pi ''}}", "!!python/name:math.pi"),
        ("!!python/object/apply:collections.OrderedDict [[1]]", "keys and values"),
        ("", "empty"),
    ],
)
def test_refusals(translate, entry, message):
    done = translate(f"CartPole-v1: {entry}", "CartPole-v1")
    assert (done.status, done.out, message in done.err) == (2, "", True), done.err
