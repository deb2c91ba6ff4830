import itertools
import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import envfactory
from envfactory.config.compose import Request
from envfactory.config.load import read_config
from envfactory.interop.importers.rllib import _DEFAULTS
from envfactory.lab.sweeps.grid import expand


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


def grid(*values):
    return {"grid_search": list(values)}


def meaning(*overrides):
    return json.dumps(read_config("imported.yaml", *overrides).as_mapping())


@pytest.mark.parametrize(
    "axes",
    [
        {"num_workers": [1, 2], "num_envs_per_worker": [2, 4], "seed": [1, 2]},
        {"observation_filter": ["NoFilter", "MeanStdFilter"], "horizon": [None, 50, 60]},
        {"clip_rewards": [2.0, True, False, 1e-5]},
        {"normalize_actions": [False, True], "clip_actions": [True, False]},
        {"env_config": [{"g": 1.0, "name": "it's, \\"}, {"g": 2.0, "name": "${2}"}], "run": ["PPO", "ARS"]},
    ],
    ids=",".join,
)
def test_a_grid_sweeps_over_what_its_points_import_as(translate, axes):
    expected = set()
    for values in itertools.product(*axes.values()):
        translate({"env": "Pendulum-v1"} | dict(zip(axes, values, strict=True)))
        expected.add(meaning())
    done = translate({"env": "Pendulum-v1", "lr": grid(1, 2)} | {key: grid(*values) for key, values in axes.items()})
    assert "NOT translated" not in done.err
    assert {meaning(*point) for point in expand(Request.of("imported.yaml")).points} == expected


def test_a_grid_that_no_sweep_can_say_is_named(translate):
    done = translate({"env": "ALE/Pong-v5", "env_config": {"frameskip": grid(1, 4)}, "model": {"dim": grid(42, 84)}})
    assert "NOT translated: how wrappers changes" in done.err
    assert expand(Request.of("imported.yaml")).swept == ["env_kwargs.frameskip", "connectors.resize.shape"]


@pytest.mark.parametrize(
    ("written", "num_envs", "filters"),
    [
        ({"run": "ES"}, 10, ["mean_std"]),
        ({"run": "ARS", "observation_filter": "NoFilter", "num_workers": 0}, 1, []),
        ({"run": "APPO", "num_envs_per_worker": 3}, 6, []),
        ({"run": "SAC"}, None, []),
    ],
)
def test_each_algorithms_own_defaults(translate, written, num_envs, filters):
    assert "not known" not in translate({"env": "Pendulum-v1"} | written).err
    assert (envfactory.load_config("imported.yaml").num_envs, stacks("filters")) == (num_envs, [filters])


def test_the_runners_by_default_are_rllibs():
    from ray.tune.registry import get_trainable_cls

    for name in _DEFAULTS.keys() - {"ES", "ARS"}:  # which RLlib no longer has
        config = get_trainable_cls(name.replace("DREAMERV", "DreamerV")).get_default_config()
        assert (config.num_env_runners or None, config.observation_filter) == _DEFAULTS[name]


def test_a_class_gets_env_config_as_one_argument(translate, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("corridor.py").write_text(
        "from gymnasium.envs.classic_control import PendulumEnv\n"
        "def Corridor(config): return PendulumEnv(g=config['g'])"
    )
    assert "argument config" in translate({"env": "corridor.Corridor", "env_config": {"g": 2.5}}).err
    assert "corridor" not in sys.modules
    assert envfactory.make("imported.yaml").unwrapped.g == 2.5


@pytest.mark.parametrize("game", [{"env": "ALE/Pong-v5", "env_config": {"obs_type": "ram"}}, {"env": "Pong-ram-v4"}])
def test_ram_is_no_screen(translate, game):
    translate(game)
    assert stacks("wrappers", "connectors", "rewards") == [[], ["flatten"], []]
    assert envfactory.make("imported.yaml").reset()[0].shape == (128,)


@pytest.mark.parametrize("env_id", ["PongNoFrameskip-v4", "PongDeterministic-v4", "ALE/Pong-v5"])
def test_a_step_is_four_frames_whatever_the_id(translate, env_id):
    translate({"env": env_id})
    env = envfactory.make("imported.yaml")
    before = env.reset()[1]["episode_frame_number"]
    assert env.step(0)[4]["episode_frame_number"] - before == 4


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
        ({"env": "Pendulum-v1", "clip_rewards": {"grid_search": [True, "often"]}}, "clip_rewards"),
        ({"env": "Pendulum-v1", "model": {"dim": {"grid_search": []}}}, "model.dim.grid_search"),
        ({"env": "Pendulum-v1", "env_config": dict.fromkeys("abcdef", grid(*range(9)))}, "limit of 10,000"),
        ({"env": "Pendulum-v1", "clip_reward": True}, "Did you mean clip_rewards"),
    ],
)
def test_refusals(translate, config, message):
    done = translate(config)
    assert (done.status, message in done.err) == (2, True), done.err
