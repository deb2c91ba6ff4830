"""Who closes the simulators when a config is refused."""

import gc

import gymnasium as gym
import pytest
from counters import SYNC, Counter, make

import envfactory
from envfactory import ConfigError

LATE_REFUSAL = "record=taken/inside"  # found only once the adapter is being made


@pytest.fixture
def closed(monkeypatch, tmp_path):
    (tmp_path / "taken").touch()
    gc.collect()
    found = set()
    monkeypatch.setattr(Counter, "close", lambda env: found.add(id(env)))
    return found


@pytest.mark.parametrize("refused", ["wrappers=atari", "connectors=atari", "restore=missing", LATE_REFUSAL])
@pytest.mark.parametrize("simulator", [Counter, lambda: gym.vector.SyncVectorEnv([Counter] * 2)], ids=["one", "vector"])
def test_a_refused_wrap_leaves_the_simulator_open(simulator, refused, closed):
    env = simulator()
    with pytest.raises(ConfigError):
        envfactory.wrap(env, refused)
    gc.collect()
    assert not closed
    envfactory.wrap(env).close()
    assert closed


def test_a_refused_make_closes_all_that_it_made(closed):
    with pytest.raises(ConfigError, match="record"):
        make(Counter, LATE_REFUSAL, **SYNC)
    assert len(closed) == SYNC["num_envs"]
