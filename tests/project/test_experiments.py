"""The experiments and multi-agent envs that need a real, slow simulator."""

import re
import runpy
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pettingzoo.test
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from tools import ROOT, python, without_a_screen

import envfactory

pytestmark = [pytest.mark.trial, pytest.mark.filterwarnings("ignore")]
BRIEFLY = "steps=20", "evaluation={episodes:1,times:1,max_steps:5}"


def test_dmc_is_dm_control_with_each_action_repeated():
    env = envfactory.make("dmc", "filters=none")
    theirs = sys.modules["dm_control"].suite.load("walker", "walk", {"random": 3})
    env.reset(seed=3)
    theirs.reset()
    for action in np.random.default_rng(0).uniform(-1, 1, (5, 6)).astype(np.float32):
        (seen, reward, *_), expected = env.step(action), [theirs.step(action), theirs.step(action)]
        np.testing.assert_allclose(seen[-9:], expected[1].observation["velocity"], atol=1e-4)
        assert reward == pytest.approx(expected[0].reward + expected[1].reward)
    assert env.spec.max_episode_steps == 500
    check_env(env, skip_render_check=True)


WITHOUT_A_SCREEN = """
import envfactory, numpy as np
from gymnasium.utils.env_checker import check_env

env = envfactory.make("dmc_pixels", "seed=0")
first, second = env.reset()[0], env.step(np.ones(6))[0]
assert first.shape == (9, 84, 84) and first.dtype == np.uint8 and first.std() > 10
assert (second[:6] == first[:6]).all() and (second[6:] != first[6:]).any()
assert (second[6:] == env.render().transpose(2, 0, 1)).all()
check_env(env, skip_render_check=True)

hopper = envfactory.make("env=Hopper-v5", "wrappers.pixels.shape=[32,32]", "env_kwargs={width:64,height:64}")
assert hopper.reset()[0].std() > 10
hopper.close()
print("rendered")
"""


def test_pixels_render_without_a_screen():
    assert "rendered" in python(WITHOUT_A_SCREEN, env=without_a_screen())


def test_pistonball():
    env = envfactory.make("pistonball", "env_kwargs={n_pistons:5,max_cycles:10}")
    assert env.observation_space("piston_0") == spaces.Box(0, 255, (3, 84, 84), np.uint8)
    pettingzoo.test.parallel_api_test(env, 12)


def test_foraging_pays_the_team_and_reports_each_agents_own_return():
    env, paid, own = envfactory.make("foraging", "env=Foraging-5x5-2p-1f-v3"), [], []
    pettingzoo.test.parallel_api_test(envfactory.make("foraging"), 60)
    for seed in range(20):
        env.reset(seed=seed)
        moves = np.random.default_rng(seed)
        while env.agents:
            _, rewards, _, _, infos = env.step({agent: moves.integers(6) for agent in env.agents})
            paid.append(list(rewards.values()))
        own.append([info["episode"]["r"] for info in infos.values()])
    assert np.ptp(own, axis=1).any() and np.sum(paid, axis=0).tolist() == pytest.approx([np.sum(own)] * 2)


def test_sim2real_is_plain_hopper_in_evaluation():
    env = envfactory.make("sim2real", "filters=none")
    plain, masses = gym.make("Hopper-v5").reset(seed=0)[0], env.unwrapped.model.body_mass.copy()
    assert (env.reset(seed=0)[0] != plain).all() and (env.unwrapped.model.body_mass != masses)[1:].all()
    np.testing.assert_array_equal(envfactory.make_eval(env).reset(seed=0)[0], plain)


@pytest.mark.parametrize("experiment", ["dmc", "foraging", "pistonball", "self_play", "sim2real"])
def test_experiment_runs(experiment, cli):
    assert cli("run", experiment, *BRIEFLY, "--json").json["status"] == "ok"


def test_the_self_play_example(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["self_play.py", "num_envs=1", "steps=1", "evaluation.episodes=4"])
    runpy.run_path(str(ROOT / "experiments/examples/self_play.py"))
    assert sum(map(int, re.findall(r"(\d+) (?:won|drawn|lost)", capsys.readouterr().out))) == 8


@pytest.mark.parametrize("game", ["pong-v3", "warlords-v3"])
def test_pettingzoos_atari_games(game):
    env = envfactory.make(f"env=atari/{game}", "wrappers=max_and_skip", "connectors=atari", "env_kwargs.max_cycles=10")
    env.reset()
    steps = [env.step(dict.fromkeys(env.agents, 0)) for _ in range(3)]
    seen, _, _, truncations, infos = steps[-1]
    assert seen["first_0"].shape == (4, 84, 84) and all(truncations.values())
    assert infos["first_0"]["episode"]["l"] == 3 and env.unwrapped.frame == 10
    assert not env.agents
    pettingzoo.test.parallel_api_test(env, 5)


@pytest.mark.parametrize("layout", [[], ["num_envs=2", "autoreset=same_step"]], ids=["one", "vector"])
def test_multiwalkers_state_is_filtered_to_the_end(layout):
    env = envfactory.make("env=sisl/multiwalker-v10", "state_filters=mean_std", "env_kwargs.max_cycles=4", *layout)
    env.reset()
    for _ in range(4):
        env.step(env.action_space.sample() if layout else {one: env.action_space(one).sample() for one in env.agents})
    assert np.isfinite(env.state()).all()
    assert env.pipeline.statistics()["state_filters.mean_std"]["count"] >= 4


def test_mamujocos_state_is_filtered_though_it_declares_no_space():
    creator = "gymnasium_robotics.envs.multiagent_mujoco.mamujoco_v1:parallel_env"
    arguments = {"scenario": "HalfCheetah", "agent_conf": "2x3"}
    env = envfactory.make({"env": creator, "env_kwargs": arguments}, "state_filters=mean_std")
    env.reset()
    env.step({agent: env.action_space(agent).sample() for agent in env.agents})
    assert env.state_space.shape == (17,) and env.state_space.contains(env.state())
    assert env.pipeline.statistics()["state_filters.mean_std"]["count"] == 2


def test_a_video_of_a_real_parallel_env_in_a_vector_env():
    envs = envfactory.make("mpe", "num_envs=2", "env_kwargs.max_cycles=3", "wrappers.record_video={}")
    envs.reset()
    for _ in range(3):
        envs.step(envs.action_space.sample())
    envs.close()
    assert [path.stat().st_size > 1000 for path in Path("videos").iterdir()] == [True]
