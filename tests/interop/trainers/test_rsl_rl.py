"""The real rsl_rl. tests/mujoco311 has it on mjlab and ManiSkill, in the version that mjlab pins."""

import io

import gymnasium as gym
import pytest
import torch
from batched_envs import BatchedTapes
from isaac_lab import ManagerBased, made
from rsl_rl import runners
from rsl_rl_settings import on_policy
from tools import assert_same

import envfactory
from envfactory import ConfigError

pytestmark = pytest.mark.trial
IDLE = torch.zeros(3, 1)
PENDULUM = {"env": "Pendulum-v1", "num_envs": 3, "autoreset": "same_step", "wrappers": {"time_limit": {"steps": 5}}}


def on_ages(*config, **settings):
    return envfactory.to_rsl_rl(envfactory.wrap(made(ManagerBased, **settings), *config))


def runner_on(env):
    return runners.OnPolicyRunner(env, on_policy("policy"), "logs")


def test_a_step_has_processed_groups_the_simulators_log_and_raw_returns():
    env = on_ages("connectors.scale.factor=10", "rewards.scale.factor=2")
    seen, rewards, done, extras = [env.step(IDLE) for _ in range(3)][-1]
    assert seen is env.get_observations() and seen["critic"].tolist() == [[-10], [0], [0]]
    assert rewards.tolist() == [2] * 3 and done.tolist() == [0, 1, 1] and "episode" not in extras
    assert extras["time_outs"].tolist() == [False, False, True]  # env 1 fell in its last step
    assert extras["final_obs"]["policy"][1:].tolist() == [[30], [30]]
    assert extras["log"]["Episode_Termination/any"] == 2 and extras["log"]["raw_return"].tolist() == [3, 3]
    assert "time_outs" not in on_ages(is_finite_horizon=True).step(IDLE)[3]


@pytest.mark.parametrize("mode", ["same_step", "disabled"])
def test_our_own_vector_env(mode):
    env = envfactory.to_rsl_rl(envfactory.make(PENDULUM, "seed=0", f"autoreset={mode}"))
    same = envfactory.make(PENDULUM, "seed=0")
    same.reset()
    for _ in range(5):
        (seen, rewards, _, extras), (expected, paid, *_, info) = env.step(IDLE), same.step(IDLE.numpy())
        assert_same((seen["policy"].numpy(), rewards.numpy()), (expected, paid.astype("float32")))
    assert_same(list(extras["final_obs"]["policy"].numpy()), list(info["final_obs"]))
    assert extras["time_outs"].all() and extras["log"]["raw_return"].tolist() == pytest.approx(info["episode"]["r"])


def test_a_checkpoint_has_the_statistics():
    env = on_ages("filters=mean_std", "rewards=normalize")
    runner_on(env).learn(2, init_at_random_ep_len=True)
    resumed = on_ages("filters=mean_std", "rewards=normalize")
    infos = runner_on(resumed).load("logs/model_1.pt")
    assert_same(resumed.pipeline.statistics(), env.pipeline.statistics())
    assert resumed.get_observations()["policy"].lt(0).all()  # an age of 0 is below the loaded mean
    assert envfactory.Pipeline.load(io.BytesIO(infos["envfactory_pipeline"])).statistics().keys()

    playing = envfactory.make_eval(on_ages("filters=mean_std", "rewards=normalize").env, around=made(ManagerBased))
    runner_on(envfactory.to_rsl_rl(playing)).load("logs/model_1.pt")
    assert_same(playing.pipeline.statistics()["filters.mean_std"], env.pipeline.statistics()["filters.mean_std"])
    with pytest.raises(ConfigError, match=r"model_1.pt.*another pipeline"):
        runner_on(on_ages()).load("logs/model_1.pt")


def test_a_checkpoint_without_them_is_refused():
    runner = runner_on(on_ages())
    runner.logger.init_logging_writer()
    runners.OnPolicyRunner.save(runner, "theirs.pt")
    runner.load("theirs.pt")
    with pytest.raises(ConfigError, match=r"lacks the statistics of filters\.mean_std"):
        runner_on(on_ages("filters=mean_std")).load("theirs.pt")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: envfactory.to_rsl_rl(envfactory.make("env=Pendulum-v1")), "Set num_envs"),
        (lambda: envfactory.to_rsl_rl(envfactory.make(PENDULUM, "env=CartPole-v1")), "vector of floats"),
        (lambda: envfactory.to_rsl_rl(envfactory.make(PENDULUM, "autoreset=next_step")), "Set autoreset=same_step"),
        (lambda: envfactory.to_rsl_rl(gym.vector.VectorWrapper(envfactory.make(PENDULUM))), "in a VectorWrapper"),
        (lambda: runner_on(envfactory.to_rsl_rl(envfactory.make(PENDULUM))).learn(1, True), "init_at_random_ep_len"),
        (lambda: runners.OffPolicyRunner(on_ages("filters=mean_std"), {}), "would go stale"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ConfigError, match=message):
        attempt()


def test_metrics_are_logged():
    env = envfactory.to_rsl_rl(envfactory.wrap(BatchedTapes(mode="same_step"), "metrics.cost=max"))
    ends = [(done, extras) for *_, done, extras in (env.step(torch.zeros(3, 2)) for _ in range(9)) if done.any()]
    assert ends and all(extras["log"]["cost"].tolist() == done.nonzero()[:, 0].tolist() for done, extras in ends)
