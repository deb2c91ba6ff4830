"""ALE's own vector env as a pool."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from envfactory.config.settings import Config
from envfactory.envs.backends.native.frames import Frames, Show
from envfactory.envs.backends.native.pooled import Info
from envfactory.envs.backends.native.rules import AtariRules
from envfactory.envs.seeds import env_seeds
from envfactory.envs.wrappers.atari import INFO_KEYS
from envfactory.imports import require

_FULL_STRENGTH = np.ones(1, np.float32)  # of a paddle


class AlePool:
    """One vector env of size 1 for each env, since a wider one can't step some of its envs. Each has its thread."""

    def __init__(self, config: Config, rules: AtariRules, frames: Frames) -> None:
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
        self.simulator, self._frames = self._games[0], frames
        # For a first reset that is given none. ALE would take the time in seconds, and the games would be alike.
        self._first_seeds = dict(enumerate(env_seeds(None, len(self._games))))

    def reset(self, index: np.ndarray, seeds: Sequence[int] | None, out: np.ndarray) -> Info:
        def reset_block(places: range, show: Show) -> Iterator[Info]:
            for place in places:
                first = self._first_seeds.pop(env := index[place], None)
                seed = seeds[place] if seeds else first
                frame, info = self._games[env].reset(seed=seed and seed % 2**31)
                out[env] = show(frame, env)
                yield info

        return _joined(self._frames.in_blocks(len(index), reset_block))

    def step(self, index: np.ndarray, actions: np.ndarray, out: np.ndarray) -> tuple[Any, Any, Any, Info]:
        def step_block(places: range, show: Show) -> Iterator[list[Any]]:
            for place in places:  # its own `send` only checks what we have checked
                self._games[envs[place]].ale.send(moves[place], _FULL_STRENGTH)
            for env in envs[places.start : places.stop]:
                frame, *rest = self._games[env].ale.recv()
                out[env] = show(frame, env)
                yield rest

        envs, moves = index.tolist(), actions.astype(np.int64)[:, None]
        rewards, terminated, truncated, infos = zip(*self._frames.in_blocks(len(envs), step_block), strict=True)
        return np.concatenate(rewards), np.concatenate(terminated), np.concatenate(truncated), _joined(infos)

    def close(self) -> None:
        self._frames.close()
        self._games, self.simulator = [], None  # their threads end with them


def _joined(infos: Sequence[Info]) -> Info:
    return {key: np.concatenate([info[key] for info in infos]) for key in INFO_KEYS}
