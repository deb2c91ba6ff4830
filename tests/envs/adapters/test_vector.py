import gymnasium as gym
import numpy as np
import pytest
from tools import assert_same

import envfactory
from envfactory import ConfigError, DataError

STILL = np.zeros((2, 2))


def test_a_partial_reset_leaves_the_other_envs_alone():
    env = envfactory.make("env=tapes:Tape", "env_kwargs.lengths=[3]", "num_envs=2", "connectors=stacked")
    env.reset(seed=0)
    before, first, *_ = env.step(STILL)
    after, _ = env.reset(options={"reset_mask": np.array([True, False])})
    assert_same(after[1], before[1])
    assert (after[0] == after[0][0]).all()
    second, third = env.step(STILL), env.step(STILL)
    assert third[4]["_episode"].tolist() == [False, True]
    assert third[4]["episode"]["r"][1] == first[1] + second[1][1] + third[1][1]


def test_stepping_an_ended_env_without_autoreset_is_refused():
    env = envfactory.make("env=tapes:Tape", "env_kwargs.lengths=[1]", "num_envs=2", "autoreset=disabled")
    with pytest.raises(gym.error.ResetNeeded):
        env.step(STILL)
    env.reset()
    env.step(STILL)
    with pytest.raises(gym.error.ResetNeeded, match="reset_mask"):
        env.step(STILL)


def test_same_step_reports_the_episode_in_final_info_too():
    env = envfactory.make("env=tapes:Tape", "env_kwargs.lengths=[1]", "num_envs=2", "autoreset=same_step")
    env.reset()
    _, rewards, _, _, info = env.step(STILL)
    assert_same(info["final_info"]["episode"]["r"], rewards)


def first_observations(*overrides):
    return envfactory.make("env=CartPole-v1", "num_envs=3", *overrides).reset()[0]


def test_seeding():
    assert_same(first_observations("seed=1"), first_observations("seed=1"))
    assert not np.isin(first_observations("seed=1"), first_observations("seed=2")).any()
    assert (first_observations() != first_observations()).any()
    seeded = envfactory.make("env=CartPole-v1", "num_envs=3").reset(seed=5)[0]
    assert_same(seeded[2], gym.make("CartPole-v1").reset(seed=7)[0])


@pytest.mark.parametrize("backend", ["sync", "async", "native"])
def test_it_works_as_any_vector_env(backend):
    env = envfactory.make("env=CartPole-v1", "num_envs=2", f"backend={backend}", "env_kwargs.render_mode=rgb_array")
    env.reset()
    env.set_attr("gravity", 3.0)
    assert env.get_attr("gravity") == (3.0, 3.0)
    assert [frame.shape for frame in env.render()] == [(400, 600, 3)] * 2
    assert isinstance(env, gym.vector.VectorEnv) and isinstance(env.unwrapped, gym.vector.VectorEnv)
    assert env.observation_space.contains(env.step([0, 1])[0])
    with pytest.raises(AttributeError):
        env.get_attr("no_such_thing")
    env.close()


def test_actions_for_another_number_of_envs_are_refused():
    env = envfactory.make("env=CartPole-v1", "num_envs=3")
    env.reset()
    with pytest.raises(DataError, match=r"shape \(2,\)"):
        env.step([0, 1])


def test_native_cartpole_takes_a_time_limit_and_refuses_the_rest():
    native = "env=CartPole-v1", "num_envs=2", "backend=native"
    env = envfactory.make(*native, "wrappers.time_limit.steps=2")
    env.reset()
    assert [env.step([0, 1])[3].tolist() for _ in range(3)] == [[False] * 2, [True] * 2, [False] * 2]
    for override, named in [("wrappers=skip", "wrappers.frame_skip"), ("autoreset=same_step", "autoreset")]:
        with pytest.raises(ConfigError, match=named):
            envfactory.make(*native, override)
