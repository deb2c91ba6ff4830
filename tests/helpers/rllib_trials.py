"""Run by test_rllib.py, inside a network that has only the loopback."""

import os
import sys

import numpy as np
import pytest
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from tools import assert_same

import envfactory


def small_ppo(runners, **evaluation):
    return (
        PPOConfig()
        .env_runners(num_env_runners=runners, num_envs_per_env_runner=2, num_cpus_per_env_runner=0)
        .training(train_batch_size_per_learner=80, minibatch_size=40, num_epochs=1)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[4]))
        .evaluation(evaluation_interval=1, evaluation_duration=2, **evaluation)
    )


def everywhere(group):
    return group.foreach_env_runner(lambda runner: runner.pipeline.statistics())


def assert_all_equal(statistics, count):
    assert len(statistics) == count
    for one in statistics:
        assert_same(one, statistics[0])


def assert_raw_return_is_rllibs(result):
    """For a config with no reward stages."""
    for metrics in (result["env_runners"], result["evaluation"]["env_runners"]):
        assert metrics["raw_return_mean"] == pytest.approx(metrics["episode_return_mean"])


def one_agent():
    config = "env=trainer_envs:Logged", "filters=mean_std", "rewards=normalize", "metrics.time=max"
    algorithm = envfactory.to_rllib(small_ppo(runners=2), *config).build_algo()
    for _ in range(2):
        result = algorithm.train()
    statistics = everywhere(algorithm.env_runner_group)
    assert_all_equal(statistics + everywhere(algorithm.eval_env_runner_group), 3 + 1)

    logs = algorithm.env_runner_group.foreach_env_runner(
        lambda runner: runner.env.unwrapped.get_attr("shown"), local_env_runner=False
    )
    assert len({log[0] for runner in logs for log in runner}) == 4  # each env has starts of its own
    shown, held = np.concatenate([log for runner in logs for log in runner]), statistics[0]["filters.mean_std"]
    assert held["count"] == len(shown) > 160
    np.testing.assert_allclose([*held["mean"], *held["var"]], [shown.mean(), shown.var()], rtol=1e-5)
    assert result["env_runners"]["raw_return_mean"] == 70 != result["env_runners"]["episode_return_mean"]
    assert result["evaluation"]["env_runners"]["episode_return_mean"] == 70 and result["env_runners"]["time_mean"] == 7

    checkpoint = algorithm.save_to_path(os.path.abspath("checkpoint"))
    algorithm.stop()
    restored = Algorithm.from_checkpoint(checkpoint)
    assert_all_equal(statistics[:1] + everywhere(restored.env_runner_group), 1 + 3)
    restored.train()
    assert restored.env_runner.pipeline.statistics()["filters.mean_std"]["count"] > held["count"] + 80
    restored.stop()


def many_agents():
    config = "env=tapes:ParallelTapes", "filters=mean_std", "filters.mean_std.agents=[red_*]"
    algorithm = envfactory.to_rllib(small_ppo(runners=0, evaluation_num_env_runners=1), *config).build_algo()
    result = algorithm.train()
    assert {"red", "blue"} <= set(result["learners"])
    assert_raw_return_is_rllibs(result)
    statistics = everywhere(algorithm.env_runner_group)
    assert_all_equal(statistics + everywhere(algorithm.eval_env_runner_group), 1 + 2)
    assert statistics[0]["red/filters.mean_std"]["count"] > 80
    checkpoint = algorithm.save_to_path(os.path.abspath("agents"))
    algorithm.stop()
    restored = Algorithm.from_checkpoint(checkpoint)
    assert_same(restored.env_runner.pipeline.statistics(), statistics[0])
    restored.stop()


def turns():
    algorithm = envfactory.to_rllib(small_ppo(runners=0), "env=tapes:TurnTapes", "filters=mean_std").build_algo()
    result = algorithm.train()
    assert result["env_runners"]["num_episodes"] > 2
    assert_raw_return_is_rllibs(result)
    algorithm.stop()


def a_teams_metrics():
    config = "env=scored:Battle", "metrics={won:last,cost:sum}"
    runner = envfactory.to_rllib(small_ppo(runners=0), *config).build_algo().env_runner
    runner.sample(num_timesteps=12)
    metrics = runner.get_metrics()
    assert [metrics[name].peek() for name in ("won_mean", "cost_mean")] == [1, 16]


def agents_that_left_in_an_earlier_sample():
    runner = envfactory.to_rllib(small_ppo(runners=0), "env=tapes:ParallelTapes").build_algo().env_runner
    for _ in range(20):
        runner.sample(num_timesteps=2)
    metrics = runner.get_metrics()
    assert metrics["raw_return_mean"].peek() == pytest.approx(metrics["episode_return_mean"].peek())


def replay_with_frozen_statistics():
    config = "env=trainer_envs:Logged", "rewards=normalize"
    pipeline = envfactory.make(*config).pipeline
    pipeline.set_statistics({"rewards.normalize": {"count": 9, "mean": 0, "var": 25}})
    pipeline.save("fixed.safetensors")
    dqn = DQNConfig().training(num_steps_sampled_before_learning_starts=8, train_batch_size_per_learner=4)
    dqn.reporting(min_sample_timesteps_per_iteration=20, min_time_s_per_iteration=0)
    algorithm = envfactory.to_rllib(dqn, *config, "restore=fixed.safetensors", "frozen=true").build_algo()
    algorithm.train(), algorithm.train()
    rewards = [reward for episode in algorithm.local_replay_buffer.episodes for reward in episode.get_rewards()]
    assert len(rewards) >= 40
    np.testing.assert_allclose(rewards, 2)
    algorithm.stop()


if __name__ == "__main__":
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 * 2**20, log_to_driver=False)
    for name in sys.argv[1:]:
        globals()[name]()
        print(name, "passed")
    ray.shutdown()
