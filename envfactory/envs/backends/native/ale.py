"""ALE's own vector env as a pool."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from envfactory.config.settings import Config
from envfactory.envs.backends.native.pooled import Info
from envfactory.envs.backends.native.rules import AtariRules
from envfactory.envs.seeds import env_seeds
from envfactory.imports import require
from envfactory.stages.wrappers.atari import INFO_KEYS

_FULL_STRENGTH = np.ones(1, np.float32)  # of a paddle


class AlePool:
    """One vector env of size 1 for each env, since a wider one can't step some of its envs. Each has its thread."""

    def __init__(self, config: Config, rules: AtariRules) -> None:
        settings = {
            "max_num_frames_per_episode": rules.max_frames,
            "repeat_action_probability": rules.sticky,
            "full_action_space": rules.full_action_space,
            "frameskip": rules.skip,
            "maxpool": rules.pools,
            "noop_max": rules.noops and rules.noops + 1,  # it takes fewer than this
            # Whole frames and raw rewards: the rest is for our stages.
            "img_height": rules.shape[0],
            "img_width": rules.shape[1],
            "grayscale": len(rules.shape) == 2,
            "stack_num": 1,
            "reward_clipping": False,
            "use_fire_reset": False,
        }
        make = require("ale_py.vector_env").AtariVectorEnv
        self._games = [make(rules.game, 1, num_threads=1, **settings) for _ in range(config.num_envs or 1)]
        self.simulator = self._games[0]
        # For a first reset that is given none. ALE would take the time in seconds, and the games would be alike.
        self._first_seeds = dict(enumerate(env_seeds(None, len(self._games))))

    def reset(self, index: np.ndarray, seeds: Sequence[int] | None, out: np.ndarray) -> Info:
        infos = []
        for place, env in enumerate(index):
            first = self._first_seeds.pop(env, None)
            seed = seeds[place] if seeds else first
            out[env], info = self._games[env].reset(seed=seed and seed % 2**31)
            infos.append(info)
        return _joined(infos)

    def step(self, index: np.ndarray, actions: np.ndarray, out: np.ndarray) -> tuple[Any, Any, Any, Info]:
        envs, results = index.tolist(), []
        for env, action in zip(envs, actions.astype(np.int64)[:, None], strict=True):
            self._games[env].ale.send(action, _FULL_STRENGTH)  # its own `send` only checks what we have checked
        for env in envs:
            out[env], *rest = self._games[env].ale.recv()
            results.append(rest)
        rewards, terminated, truncated, infos = zip(*results, strict=True)
        return np.concatenate(rewards), np.concatenate(terminated), np.concatenate(truncated), _joined(infos)

    def close(self) -> None:
        self._games, self.simulator = [], None  # their threads end with them


def _joined(infos: Sequence[Info]) -> Info:
    return {key: np.concatenate([info[key] for info in infos]) for key in INFO_KEYS}
