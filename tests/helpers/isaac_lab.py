"""Stand-ins for Isaac Lab 3.0's envs, which need a GPU. Their interfaces and habits are those of its source."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

ANY = spaces.Box(-np.inf, np.inf, (1,))


class _Ages(gym.Env):
    """The policy sees each env's age, and the critic its negative. Env `i` falls at `i + 2`, or is cut off at 3.

    It keeps one `extras`, and one buffer for each flag. Before 3.0 it `declares` no autoreset.
    """

    __module__ = "isaaclab.envs"
    num_envs, device, max_episode_length = 3, "cpu", 3

    def __init__(self, actions=ANY, declares=True, compute_final_obs=True, is_finite_horizon=False):
        self.cfg = SimpleNamespace(compute_final_obs=compute_final_obs, is_finite_horizon=is_finite_horizon)
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP} if declares else {}
        self.single_observation_space, self.single_action_space = spaces.Dict(policy=ANY, critic=ANY), actions
        self.observation_space = batch_space(self.single_observation_space, 3)
        self.action_space = batch_space(actions, 3)
        self.episode_length_buf, self.extras = torch.zeros(3, dtype=torch.long), {}
        self.reset_terminated, self.reset_time_outs = torch.zeros(2, 3, dtype=torch.bool)

    def step(self, action):
        self.actions = action.to(self.device)
        assert self.actions.shape == (3, 1)
        self.episode_length_buf += 1
        self.reset_terminated[:] = self.episode_length_buf >= torch.arange(3) + 2
        self.reset_time_outs[:] = self.episode_length_buf >= self.max_episode_length
        if len(over := (self.reset_terminated | self.reset_time_outs).nonzero()[:, 0]):
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = self._get_observations()
            self._reset_idx(over)
        self.obs_buf = self._get_observations()
        return self.obs_buf, torch.ones(3), self.reset_terminated, self.reset_time_outs, self.extras

    def _get_observations(self):
        ages = self.episode_length_buf[:, None].float()
        return {"policy": ages, "critic": -ages}

    def _reset_idx(self, env_ids):
        self.extras["log"] = {"Episode_Termination/any": len(self.episode_length_buf[env_ids])}
        self.episode_length_buf[env_ids] = 0

    def _restart(self, env_ids, seed):
        if seed is not None:
            torch.manual_seed(seed)
        self._reset_idx(env_ids)
        self.obs_buf = self._get_observations()
        return self.obs_buf, self.extras


class ManagerBased(_Ages):
    def reset(self, env_ids=slice(None), *, seed=None, options=None):
        return self._restart(env_ids, seed)


class Direct(_Ages):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.observation_space, self.state_space = self.observation_space["policy"], self.observation_space["critic"]

    def reset(self, seed=None, options=None):
        return self._restart(slice(None), seed)


def made(kind, **settings):
    """Its tasks are registered with Gymnasium, and come with the wrappers of `make`."""
    return gym.make(gym.envs.registration.EnvSpec("Isaac-Ages-v0", kind, disable_env_checker=True), **settings)
