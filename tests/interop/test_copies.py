"""Many of our single envs inside another library's vector env."""

import contextlib
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from tools import assert_same

import envfactory

PENDULUM = "env=Pendulum-v1", "seed=77"
NORMALIZED = *PENDULUM, "filters=mean_std"


def count(env):
    return env.pipeline.statistics()["filters.mean_std"]["count"]


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "same_seed")
        yield


@pytest.mark.parametrize("vector", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_copies_are_the_envs_of_our_own_vector_env(vector):
    config = *PENDULUM, "per_env=[{env_kwargs:{g:1}},{env_kwargs:{g:20}}]", "connectors.noise.std=0.1", "num_envs=3"
    seen = []
    for make in (lambda: vector(envfactory.copies(3, *config)), lambda: envfactory.make(*config)):
        with no_warning(), contextlib.closing(make()) as envs:
            seen.append([envs.reset()[0], envs.step(np.ones((3, 1), np.float32))[0]])
    assert_same(*seen)


def test_copies_share_statistics_also_when_pickled_one_by_one():
    envs = [pickle.loads(pickle.dumps(make))() for make in envfactory.copies(3, *NORMALIZED)]
    stranger = envfactory.copies(1, *NORMALIZED)[0]()
    for env in envs:
        env.reset()
    assert [count(env) for env in (*envs, stranger)] == [3, 3, 3, 0]


def test_a_copy_that_is_made_again_finds_the_statistics():
    [make] = envfactory.copies(1, *NORMALIZED)
    with make() as env:
        env.reset()
    del env
    assert count(make()) == 1


@pytest.mark.parametrize("number", [0, 1.5, "env=Pendulum-v1"])
def test_the_number_of_copies_is_checked(number):
    with pytest.raises(envfactory.ConfigError, match="number of copies"):
        envfactory.copies(number, *PENDULUM)


@pytest.mark.parametrize("config", [PENDULUM, (*PENDULUM, "num_envs=2"), ("env=tapes:ParallelTapes", "seed=77")])
def test_replaying_an_open_envs_starts_is_not_silent(config):
    first, second = envfactory.make(*config), envfactory.make(*config)
    with no_warning():
        first.reset()
    with pytest.warns(UserWarning, match=r"same_seed.*envfactory\.copies"):
        second.reset()


@pytest.mark.parametrize("change", ["seed=78", "seed=null", "env=CartPole-v1", "silence=[same_seed]"])
def test_other_starts_are_no_replay(change):
    with no_warning(), envfactory.make(*PENDULUM) as first, envfactory.make(*PENDULUM, change) as second:
        first.reset()
        second.reset()


def test_envs_that_are_gone_or_seeded_by_hand_are_no_replay():
    with no_warning():
        with envfactory.make(*PENDULUM) as closed:
            expected = closed.reset()[0]
        dropped = envfactory.make(*PENDULUM)
        dropped.reset()
        dropped.itself = dropped
        del dropped
        env = envfactory.make(*PENDULUM)
        assert_same(env.reset()[0], expected)
        envfactory.make(*PENDULUM).reset(seed=1)
        envfactory.make_eval(env).reset()


@pytest.mark.parametrize("vector", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_envs_that_were_given_no_seed_start_apart(vector):
    with no_warning(), contextlib.closing(vector([lambda: envfactory.make("env=Pendulum-v1")] * 3)) as envs:
        assert len(set(envs.reset()[0][:, 0])) == 3
