"""`wrap` on the stand-ins for Isaac Lab."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from isaac_lab import Direct, ManagerBased, made

import envfactory
from envfactory import ConfigError
from envfactory.envs.adapters import in_batch

STACK = "connectors.frame_stack={size:2,axis:0,keys:[policy]}"
IDLE = torch.zeros(3, 1)


@pytest.fixture(params=["cpu", "as on a gpu"])
def either_path(request, monkeypatch):
    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: request.param == "cpu")


@pytest.mark.parametrize("declares", [True, False])
@pytest.mark.parametrize("kind", [Direct, ManagerBased])
def test_it_needs_no_option(kind, declares, either_path):
    env = envfactory.wrap(made(kind, declares=declares), STACK)
    env.reset(), env.step(IDLE)
    seen, *_, info = env.step(IDLE)
    assert seen["policy"].tolist() == [[0, 0], [1, 2], [1, 2]] and seen["critic"].tolist() == [[0], [-2], [-2]]
    assert info["final_obs"]["policy"][0].tolist() == [1, 2] and info["log"] == {"Episode_Termination/any": 1}
    env.reset()
    assert "final_obs" in env.simulator.extras and "final_obs" not in env.step(IDLE)[4]


def test_an_autoreset_that_is_known_to_be_wrong_is_refused():
    with pytest.raises(ConfigError, match="works as same_step"):
        envfactory.wrap(made(Direct), "autoreset=next_step")


def test_many_agents_are_refused():
    simulator = Direct()
    simulator.possible_agents = ["left", "right"]
    with pytest.raises(ConfigError, match="multi_agent_to_single_agent"):
        envfactory.wrap(simulator)


def test_only_a_manager_based_env_resets_partly():
    env, direct = (envfactory.wrap(made(kind), STACK) for kind in (ManagerBased, Direct))
    env.reset(), env.step(IDLE), direct.reset()
    assert env.reset(env_ids=[1])[0]["policy"].tolist() == [[0, 1], [0, 0], [0, 1]]
    assert env.simulator.episode_length_buf.tolist() == [1, 0, 1]
    with pytest.raises(ConfigError, match="not known to reset only some"):
        direct.reset(options={"env_ids": [1]})


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_discrete_actions_reach_it_as_a_column(shape, either_path):
    env = envfactory.wrap(made(Direct, actions=spaces.Discrete(3)))
    env.reset(), env.step(torch.arange(3).reshape(shape))
    assert env.simulator.actions.tolist() == [[0], [1], [2]]


def test_its_trainers_wrappers_get_our_spaces_and_no_raw_observations():
    env = envfactory.wrap(made(Direct), "connectors.frame_stack={size:2,axis:0}")
    env.reset()
    core = env.unwrapped
    assert isinstance(core, Direct) and core.single_observation_space["policy"].shape == (2,)
    assert core.state_space.shape == (3, 2) and not hasattr(core, "observation_manager")
    core.episode_length_buf = lengths = torch.arange(3)
    assert env.simulator.episode_length_buf is core.unwrapped.episode_length_buf is lengths
    with pytest.raises(ConfigError, match=r"to_rsl_rl.*env.simulator.obs_buf"):
        _ = core.obs_buf


def test_an_evaluation_env_leaves_the_random_streams_alone():
    env = envfactory.wrap(made(Direct), "seed=0")
    env.reset()
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    envfactory.make_eval(env, around=made(Direct)).reset()
    assert torch.equal(torch.get_rng_state(), before[0]) and (np.random.get_state()[1] == before[1]).all()
