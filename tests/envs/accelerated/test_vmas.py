"""The real VMAS."""

import numpy as np
import pytest
import torch

import envfactory
from envfactory import ConfigError

pytestmark = pytest.mark.trial

BALANCE = "env=vmas/balance", "num_envs=3", "env_kwargs.n_agents=2"
PUSHES = {"agent_0": torch.tensor([[1.0, 1], [0, 0], [-1, 1]]), "agent_1": torch.tensor([[1.0, -1], [0, 0], [0, 1]])}


def played(env, steps, between=lambda: None):
    found = [env.reset(seed=1)[0]]
    return found + [(between(), env.step(PUSHES))[1] for _ in range(steps)]


def test_it_gives_its_own_numbers_across_ends_of_some_games():
    import vmas

    first, *steps = played(envfactory.make(*BALANCE, "env_kwargs.max_steps=40"), 45)
    own = vmas.make_env("balance", 3, n_agents=2, max_steps=40, dict_spaces=True, terminated_truncated=True)
    torch.testing.assert_close(first, own.reset(seed=1))
    ends = []
    for seen, rewards, terminated, truncated, info in steps:
        expected, paid, ended, cut, _ = own.step(PUSHES)
        torch.testing.assert_close((info.get("final_obs", seen), rewards), (expected, paid))
        assert terminated["agent_1"].equal(ended) and truncated["agent_1"].equal(cut)
        for index in (ended | cut).nonzero()[:, 0].tolist():
            expected = own.reset_at(index)
            ends.append(bool(ended[index]))
        torch.testing.assert_close(seen, expected)
    assert set(ends) == {True, False}


def test_stages_give_the_numbers_of_numpy():
    limit = "wrappers.time_limit.steps=3"
    env = envfactory.make(*BALANCE, limit, "filters=mean_std", "rewards.scale.factor=2")
    (first, *raw), (_, *steps) = played(envfactory.make(*BALANCE, limit), 4), played(env, 4)
    samples = [*first.values()]
    for (seen, rewards, *_, info), (shown, paid, *_) in zip(raw, steps, strict=True):
        samples += [*info.get("final_obs", {}).values(), *seen.values()]
        so_far = np.concatenate(samples, dtype=float)
        expected = (seen["agent_1"].numpy() - so_far.mean(0)) / np.sqrt(so_far.var(0) + 1e-8)
        np.testing.assert_allclose(shown["agent_1"], expected, atol=1e-4)
        torch.testing.assert_close(paid["agent_1"], 2 * rewards["agent_1"])
    torch.testing.assert_close(env.state(), torch.cat([*seen.values()], dim=1))


def test_evaluation_leaves_the_random_stream_of_training_alone():
    env = envfactory.make(*BALANCE, "wrappers.time_limit.steps=1")
    evaluation = envfactory.make_eval(env)
    torch.testing.assert_close(played(env, 2)[-1][0], played(env, 2, lambda: evaluation.reset(seed=5))[-1][0])


def test_discrete_actions_and_a_skip():
    env = envfactory.make(*BALANCE, "env_kwargs.continuous_actions=false", "wrappers.frame_skip.skip=3", "seed=0")
    env.reset()
    assert env.step(env.action_space.sample())[0]["agent_0"].shape == (3, 16)
    assert env.unwrapped.simulator.env.steps.tolist() == [3] * 3


@pytest.mark.parametrize(
    ("override", "message"),
    [("env=vmas/balanse", "mean balance"), ("env_kwargs.package_mas=1", "package_mass"), ("device=gpu", "can't use")],
)
def test_a_misspelling_is_named(override, message):
    with pytest.raises(ConfigError, match=message):
        envfactory.make("vmas", override)
