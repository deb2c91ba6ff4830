"""`to_rllib`. What needs a Ray cluster is in rllib_trials.py."""

import re
import sys

import pytest
from tools import ROOT, run_with_local_ray

import envfactory

pytestmark = pytest.mark.trial


def test_rllib_trains_evaluates_and_restores(tmp_path):
    trials = [
        "one_agent",
        "many_agents",
        "turns",
        "a_teams_metrics",
        "agents_that_left_in_an_earlier_sample",
        "replay_with_frozen_statistics",
    ]
    printed = run_with_local_ray([sys.executable, ROOT / "tests/helpers/rllib_trials.py", *trials], tmp_path / "home")
    assert all(f"{name} passed" in printed for name in trials)


def test_the_manuals_recipe(tmp_path):
    [recipe] = re.findall(r"(?ms)^# with_rllib.py\n(.*?)^```", (ROOT / "docs/trainers.md").read_text())
    start = "import ray; ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 * 2**20)\n"
    assert "raw return: -" in run_with_local_ray([sys.executable, "-c", start + recipe], tmp_path / "home")
    assert envfactory.Pipeline.load("pipeline.safetensors").statistics()["filters.mean_std"]["count"] > 400


@pytest.mark.parametrize("game", ["Battle", "battle_in_turns"])
def test_a_games_metrics_are_its_teams(game):
    from envfactory.interop.trainers.rllib.agents import Agents

    env = Agents(envfactory.make(f"env=scored:{game}", "metrics={won:last,cost:sum}"), "episode")
    for _ in range(2):
        seen, over = env.reset()[0], {}
        while not over.get("__all__"):
            seen, _, over, _, infos = env.step({agent: 0 for agent in seen if not over.get(agent)})
        assert (infos["ally_1"]["game_metrics"], infos["ally_1"]["game_return"]) == ({"won": 1, "cost": 16}, 21)


def test_refusals():
    from ray.rllib.algorithms.ppo import PPOConfig

    old_stack = PPOConfig().api_stack(enable_env_runner_and_connector_v2=False, enable_rl_module_and_learner=False)
    for given, message in [
        ("mujoco", "RLlib's config first"),
        (old_stack, "new API stack"),
        (envfactory.to_rllib(PPOConfig(), "env=CartPole-v1"), "already"),
        (PPOConfig().multi_agent(policies={"one", "other"}), "has one agent"),
    ]:
        with pytest.raises(envfactory.ConfigError, match=message):
            envfactory.to_rllib(given, "env=CartPole-v1")
    with pytest.raises(envfactory.ConfigError, match="has ended its episode"):
        envfactory.to_rllib(PPOConfig(), "env=scored:Battle", "rewards.team.absent=true")


@pytest.mark.parametrize("stage", ["filters.mean_std", "rewards.normalize"])
def test_a_replay_buffer_is_refused_while_statistics_change(stage):
    from ray.rllib.algorithms import APPOConfig, DQNConfig, IMPALAConfig, SACConfig

    for off_policy in (DQNConfig, SACConfig):
        with pytest.raises(envfactory.ConfigError, match=f"replay buffer.*{stage}.*frozen=true"):
            envfactory.to_rllib(off_policy(), "env=CartPole-v1", f"{stage}={{}}")
        assert envfactory.to_rllib(off_policy(), "env=CartPole-v1", "rewards.scale.factor=2").env
    for on_policy in (APPOConfig, IMPALAConfig):
        assert envfactory.to_rllib(on_policy(), "env=CartPole-v1", f"{stage}={{}}").env


def test_a_doubtful_stack_is_warned_of():
    from ray.rllib.algorithms.ppo import PPOConfig

    with pytest.warns(UserWarning, match="normalized_categories"):
        envfactory.to_rllib(PPOConfig(), "env=FrozenLake-v1", "connectors.flatten={}", "filters=mean_std")
