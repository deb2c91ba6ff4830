import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import envfactory
from envfactory.config.compose import Request
from envfactory.sweeps.grid import expand


@pytest.fixture
def translate(cli):
    def run(config, name="rllib.json"):
        Path(name).write_text(config if isinstance(config, str) else json.dumps(config, indent="\t"))
        done = cli("import", "rllib", name)
        Path("imported.yaml").write_text(done.out)
        return done

    return run


def stacks(*names):
    config = envfactory.load_config("imported.yaml")
    return [list(config[name]) for name in names]


@pytest.mark.parametrize(
    ("flag", "expected"), [(True, [-1, 1]), (-2.0, [-2, 0.5]), (False, [-5, 0.5]), (None, [-5, 0.5])]
)
def test_clip_rewards(translate, flag, expected):
    translate({"env": "Pendulum-v1", "clip_rewards": flag})
    pipeline = envfactory.make("imported.yaml").pipeline
    pipeline.reset([0, 0, 0])
    assert [pipeline.step([0, 0, 0], reward)[1] for reward in (-5, 0.5)] == expected


@pytest.mark.parametrize("name", ["MeanStdFilter", "ConcurrentMeanStdFilter"])
def test_a_mean_std_filter_follows_flatten_and_does_not_clip(translate, name):
    assert "sample deviation" in translate({"env": "Pendulum-v1", "observation_filter": name}).err
    assert stacks("connectors", "filters") == [["flatten"], ["mean_std"]]
    assert envfactory.load_config("imported.yaml").filters.mean_std.clip is None


def test_an_unknown_filter_is_refused(translate):
    done = translate({"env": "Pendulum-v1", "observation_filter": "MedianFilter"})
    assert (done.status, "MedianFilter" in done.err, "MeanStdFilter" in done.err) == (2, True, True)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, [["flatten"], ["unsquash"]]),
        ({"clip_actions": True, "_disable_preprocessor_api": True}, [[], ["unsquash", "clip"]]),
        ({"normalize_actions": False, "preprocessor_pref": None}, [[], []]),
    ],
)
def test_flatten_and_actions(translate, flags, expected):
    translate({"env": "Pendulum-v1"} | flags)
    assert stacks("connectors", "actions") == expected


TUNED = """
atari-ppo:
  env:
    grid_search: ["ale_py:ALE/Breakout-v5", "ale_py:ALE/Pong-v5"]
  run: PPO
  config:
    env_config: {frameskip: 1, repeat_action_probability: 0.0}
    clip_rewards: false
    num_env_runners: 3
    num_envs_per_env_runner: 2
    lr: 0.001
    env_to_module_connector: my.connectors
    model: {dim: 42, vf_share_layers: true}
"""


def test_a_tuned_atari_example_gives_rllibs_frames(translate):
    from ray.rllib.env.wrappers.atari_wrappers import wrap_deepmind  # slow, so not in every worker

    notes = translate(TUNED, "tuned.yaml").err
    assert "NOT translated, since it is code: env_to_module_connector" in notes and "lr, model.vf_share_layers" in notes
    assert (envfactory.load_config("imported.yaml").num_envs, stacks("rewards")) == (6, [["sign"]])
    assert len(expand(Request.of("imported.yaml")).points) == 2

    ours = envfactory.make("imported.yaml", "num_envs=null")
    theirs = wrap_deepmind(
        gym.make("ALE/Breakout-v5", frameskip=1, repeat_action_probability=0.0), 42, noframeskip=True
    )
    np.testing.assert_allclose(np.int16(ours.reset(seed=0)[0]), theirs.reset(seed=0)[0], atol=1)
    for _ in range(15):
        np.testing.assert_allclose(np.int16(ours.step(2)[0]), theirs.step(2)[0], atol=1)


def test_a_whole_config_as_rllib_dumps_it(translate):
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment("Pendulum-v1", clip_rewards=2.0)
    config.env_runners(observation_filter="MeanStdFilter", num_env_runners=3, env_to_module_connector=print)
    done = translate(json.dumps(config.to_dict(), default=str))
    assert "NOT translated, since it is code: _env_to_module_connector." in done.err
    assert stacks("connectors", "filters", "rewards", "actions") == [["flatten"], ["mean_std"], ["clip"], ["unsquash"]]
    assert envfactory.load_config("imported.yaml").num_envs == 3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"lr": 1}, "names no env"),
        ({"a": {"env": "A-v0"}, "b": {"env": "B-v0"}}, "several experiments"),
        ({"env": "Pendulum-v1", "clip_rewards": {"grid_search": [True, False]}}, "clip_rewards"),
        ({"env": "Pendulum-v1", "clip_reward": True}, "Did you mean clip_rewards"),
    ],
)
def test_refusals(translate, config, message):
    done = translate(config)
    assert (done.status, message in done.err) == (2, True), done.err
