"""A simulator of tapes that steps all its envs at once, in any array library, and reuses its buffers if it can."""

import gymnasium as gym
import numpy as np
import tree
from tapes import Tape

from envfactory.spaces import batch


def converter(library):
    if library == "jax":
        import jax

        return jax.numpy.asarray
    if library == "torch":
        import torch

        return torch.as_tensor
    return np.asarray


class BatchedTapes(gym.vector.VectorEnv):
    """`finals` is how `same_step` gives last observations: "listed", in a batch under that key, or None for not."""

    def __init__(self, library="torch", mode="next_step", finals="final_obs", num_envs=3, **tape):
        autoreset = gym.vector.AutoresetMode[mode.upper()]
        self.inner = gym.vector.SyncVectorEnv([lambda: Tape(**tape)] * num_envs, copy=False, autoreset_mode=autoreset)
        self.num_envs, self.metadata, self.finals = num_envs, {"autoreset_mode": autoreset}, finals
        self.single_observation_space = self.inner.single_observation_space
        self.single_action_space = self.inner.single_action_space
        self.convert = converter(library)
        self.kind = type(self.convert(np.zeros(1)))
        for env in self.inner.envs:
            env.step = lambda action, step=env.step: tree.map_structure(np.array, step(action)[:4]) + ({},)  # noqa: RUF005

    def give(self, nest):
        return tree.map_structure(self.convert, nest)

    def reset(self, *, seed=None, options=None):
        if options:
            assert type(options["reset_mask"]) is self.kind
            options = {"reset_mask": np.array(options["reset_mask"].tolist())}
        return self.give(self.inner.reset(seed=seed, options=options)[0]), {}

    def step(self, actions):
        assert all(type(leaf) is self.kind for leaf in tree.flatten(actions))
        *result, given = self.inner.step(tree.map_structure(np.asarray, actions))
        info = {"cost": self.convert(np.arange(self.num_envs, dtype=np.float32))}
        if "final_obs" in given:
            info["final_info"] = dict(info)
            listed = given["final_obs"]
            if self.finals == "listed":
                info["final_obs"] = np.fromiter((None if one is None else self.give(one) for one in listed), object)
            elif self.finals:
                blank = tree.map_structure(lambda leaf: np.zeros_like(leaf[0]), result[0])
                info[self.finals] = self.give(batch([blank if one is None else one for one in listed]))
        return *self.give(result), info
