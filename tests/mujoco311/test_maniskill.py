"""The real ManiSkill. On the CPU it has one env, and nothing renders."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from mani_skill.envs.tasks.empty_env import EmptyEnv
from mani_skill.utils.registration import register_env
from mani_skill.utils.wrappers import CPUGymWrapper
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv
from raw_steps import STACKS, assert_as_on_numpy, play
from skrl.envs.wrappers.torch import wrap_env
from tools import assert_same

import envfactory
from envfactory import ConfigError
from envfactory.envs.adapters import in_batch

ACTIONS = list(torch.rand(10, 1, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1)
STACK = "connectors.frame_stack={size:2,axis:0}"


@register_env("Reach-v1", max_episode_steps=4)
class Reach(EmptyEnv):
    """Its own tasks with rewards need a renderer. This one pays the first joint's angle, and is marked at step 2."""

    SUPPORTED_REWARD_MODES = ["dense"]

    def _initialize_episode(self, env_idx, options):
        self.agent.reset(torch.rand(len(env_idx), 9) * 0.02)

    def evaluate(self):
        return {"marked": self.elapsed_steps == 2}

    def compute_dense_reward(self, obs, action, info):
        return self.agent.robot.qpos[:, 0].clone()


def bare(**settings):
    return gym.make("Reach-v1", sim_backend="physx_cpu", render_backend="none", enhanced_determinism=True, **settings)


def vectorised(**settings):
    return ManiSkillVectorEnv(bare(), record_metrics=True, **settings)


def test_vectorised_it_gives_its_own_numbers():
    env = envfactory.wrap(vectorised())
    assert_same(play(env, ACTIONS), play(vectorised(), ACTIONS))
    info = [env.step(action) for action in ACTIONS[:2]][-1][4]
    assert info["episode"]["r"] == pytest.approx(info["final_info"]["episode"]["return"].item())


@pytest.mark.parametrize("on_host", [True, False])
def test_stages_give_the_numbers_of_numpy(on_host, monkeypatch):
    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: on_host or isinstance(array, np.ndarray))
    assert_as_on_numpy(envfactory.wrap(vectorised(), STACKS), envfactory.wrap(vectorised()), ACTIONS)


@pytest.mark.parametrize("make", [bare, lambda: bare(obs_mode="state_dict"), lambda: vectorised(auto_reset=False)])
def test_one_that_never_restarts_is_a_vector_env_that_waits_for_its_reset(make):
    vectorised()  # it writes same_step to the metadata of all
    env = envfactory.wrap(make())
    assert env.num_envs == 1 and env.autoreset_mode is gym.vector.AutoresetMode.DISABLED
    assert_same(play(env, ACTIONS[:4]), play(make(), ACTIONS[:4]))
    with pytest.raises(gym.error.ResetNeeded):
        env.step(ACTIONS[0])
    env.reset(options={"env_idx": torch.tensor([0])})
    assert env.step(ACTIONS[0])[4]["elapsed_steps"] == 1
    with pytest.raises(ConfigError, match="works as disabled"):
        envfactory.wrap(make(), "autoreset=same_step")


def test_its_wrapper_for_one_env_makes_it_a_single_env():
    env = envfactory.wrap(CPUGymWrapper(bare()), STACK)
    assert isinstance(env, gym.Env) and env.reset()[0].shape == (36,)


@pytest.mark.parametrize("on_host", [True, False])
def test_add_info(on_host, monkeypatch):
    monkeypatch.setattr(in_batch, "lies_on_host", lambda array: on_host)
    env = envfactory.wrap(vectorised(), "rewards.add_info.weights.marked=100")
    assert [round(step[1].item() / 100) for step in play(env, ACTIONS[:6])[1:]] == [0, 1, 0, 0, 0, 1]
    with pytest.raises(envfactory.DataError, match="Did you mean marked"):
        play(envfactory.wrap(vectorised(), "rewards.add_info.weights.market=100"), ACTIONS)


def test_skrls_wrapper_for_it_gets_processed_observations():
    env = wrap_env(envfactory.wrap(bare(), STACK))
    env.reset()
    assert type(env).__name__ == "ManiSkillWrapper" and env.observation_space.shape == (36,)
    assert [env.step(action)[0].shape for action in ACTIONS] == [(1, 36)] * 10


@pytest.mark.parametrize("make", [bare, vectorised])
def test_rsl_rl_takes_it(make):
    env = envfactory.to_rsl_rl(envfactory.wrap(make(), STACK))
    steps = [env.step(action) for action in ACTIONS]
    assert [step[2].item() for step in steps] == [0, 0, 0, 1] * 2 + [0, 0]
    assert steps[3][3]["log"]["raw_return"].item() == pytest.approx(sum(step[1].item() for step in steps[:4]))
    assert ("episode_len" in steps[3][3]["log"]) == (make is vectorised)
