"""The real skrl."""

import gymnasium as gym
import pytest
import torch
from isaac_lab import Direct, made
from skrl.envs.wrappers.torch import wrap_env

import envfactory

pytestmark = pytest.mark.trial
STACKS = "connectors.frame_stack={size:2,axis:0}", "filters.scale.factor=10"


@pytest.mark.parametrize(
    "make",
    [
        lambda: envfactory.make("env=Pendulum-v1", "num_envs=3", "autoreset=same_step", *STACKS),
        lambda: envfactory.wrap(gym.wrappers.vector.NumpyToTorch(gym.make_vec("Pendulum-v1", 3)), *STACKS),
    ],
    ids=["ours", "tensors"],
)
def test_it_recognises_our_vector_envs(make):
    env = wrap_env(make())
    env.reset()
    seen, rewards, *_ = env.step(torch.zeros(3, 1))
    assert env.num_envs == 3 and env.observation_space.shape == (6,) and rewards.shape == (3, 1)
    assert seen[:, 3:5].norm(dim=1).tolist() == pytest.approx([10] * 3)


def test_its_wrapper_for_isaac_lab_gets_processed_observations():
    env = wrap_env(envfactory.wrap(made(Direct), *STACKS))
    env.reset()
    assert type(env).__name__ == "IsaacLabWrapper" and env.observation_space.shape == env.state_space.shape == (2,)
    assert env.step(torch.zeros(3, 1))[0].tolist() == [[0, 10]] * 3 and env.state().tolist() == [[0, -10]] * 3
