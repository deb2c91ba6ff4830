"""A vector env on a pool of simulators, any of which can be stepped or reset without the others.

Autoreset, lives and FIRE are done here and not by the pool. ALE's own `episodic_life` starts a new game at each
lost life, and both pools press FIRE in another way than `fire_reset` does.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from envfactory.config.settings import Config
from envfactory.envs.backends.base import autoreset_mode
from envfactory.envs.backends.native.base import OneSimulator
from envfactory.envs.backends.native.rules import Lives
from envfactory.errors import ConfigError, DataError
from envfactory.spaces.structure import describe
from envfactory.stages.wrappers.atari import FIRE_PRESSES, NOOP, lost_a_life
from envfactory.stages.wrappers.base import LIFE_LOST

Info = dict[str, np.ndarray]


class Pool(Protocol):
    """Both methods write the observations of the envs in `index` to those rows of `out`."""

    simulator: Any

    def reset(self, index: np.ndarray, seeds: Sequence[int] | None, out: np.ndarray) -> Info: ...

    def step(self, index: np.ndarray, actions: np.ndarray, out: np.ndarray) -> tuple[Any, Any, Any, Info]: ...

    def close(self) -> None: ...


class PooledEnv(OneSimulator, VectorEnv):
    def __init__(self, pool: Pool, config: Config, like: Any, fire: bool = False, lives: Lives = "ignored") -> None:
        self._pool, self._fire, self._lives, self._autoreset = pool, fire, lives, config.autoreset
        self.num_envs = count = config.num_envs or 1
        self.single_observation_space, self.single_action_space = like.observation_space, like.action_space
        self.metadata, self.spec = {"autoreset_mode": autoreset_mode(config)}, like.unwrapped.spec
        self._observations = np.zeros((count, *like.observation_space.shape), like.observation_space.dtype)
        self._info: Info = {}
        self._rewards = np.zeros(count)
        # A game that ended while a life was being started is not stepped again, and the next step reports its end.
        self._terminated, self._truncated, self._life_lost, self._waiting = np.zeros((4, count), bool)
        self._everyone = np.arange(count)

    @property
    def simulator(self) -> Any:
        return self._pool.simulator

    def reset(self, *, seed: Any = None, options: dict | None = None) -> Any:
        if strays := set(options or ()) - {"reset_mask"}:
            raise ConfigError(f"this backend has no reset option {strays.pop()}. Use backend=sync.")
        index = options["reset_mask"].nonzero()[0] if options else self._everyone
        seeds = None if seed is None else (np.array(seed) if np.ndim(seed) else seed + self._everyone)[index].tolist()
        self._start(index, seeds)
        return self._observations, self._infos()

    def step(self, actions: np.ndarray) -> Any:
        space = self.single_action_space
        if isinstance(space, spaces.Discrete) and not 0 <= actions.min() <= actions.max() < space.n:
            raise DataError(f"the actions {actions} are not all in {describe(space)}")  # EnvPool would crash
        waiting = self._waiting.nonzero()[0]
        lives = self._info["lives"].copy() if self._lives != "ignored" else None
        self._rewards = np.zeros(self.num_envs)
        index = (~(self._waiting | self._terminated | self._truncated)).nonzero()[0]
        self._advance(index, actions[index])
        if lives is not None:
            lost = lost_a_life(lives, self._info["lives"]) & ~(self._terminated | self._truncated)
            if self._lives == "end_episodes":
                self._life_lost |= lost
            else:
                self._press(lost.nonzero()[0], (NOOP, *FIRE_PRESSES))
        rewards, terminated, truncated = (
            self._rewards.copy(),
            self._terminated | self._life_lost,
            self._truncated.copy(),
        )
        terminated[waiting] = truncated[waiting] = False
        self._start(waiting, None)

        done, info = terminated | truncated, self._infos()
        if self._autoreset == "next_step":
            self._waiting = done
        elif self._autoreset == "same_step" and done.any():
            final = {"final_obs": self._observations.copy(), "final_info": info}
            self._start(done.nonzero()[0], None)
            info = self._infos() | final
        return self._observations, rewards, terminated, truncated, info

    def _start(self, index: np.ndarray, seeds: Sequence[int] | None) -> None:
        if not len(index):
            return
        resumed = self._life_lost[index] & (seeds is None)
        if len(fresh := index[~resumed]):
            self._note(fresh, self._pool.reset(fresh, seeds, self._observations))
        self._terminated[index] = self._truncated[index] = self._life_lost[index] = self._waiting[index] = False
        self._press(index[resumed], [NOOP])
        self._press(index, FIRE_PRESSES if self._fire else ())

    def _press(self, index: np.ndarray, actions: Sequence[int]) -> None:
        for action in actions if len(index) else ():
            going = index[~(self._terminated | self._truncated)[index]]
            self._advance(going, np.full(len(going), action))

    def _advance(self, index: np.ndarray, actions: np.ndarray) -> None:
        if len(index):
            rewards, self._terminated[index], self._truncated[index], info = self._pool.step(
                index, actions, self._observations
            )
            self._rewards[index] += rewards
            self._note(index, info)

    def _note(self, index: np.ndarray, info: Info) -> None:
        for key, values in info.items():
            if key not in self._info:
                self._info[key] = np.zeros((self.num_envs, *values.shape[1:]), values.dtype)
            self._info[key][index] = values

    def _infos(self) -> dict[str, Any]:
        info = {key: values.copy() for key, values in self._info.items()}
        info |= {f"_{key}": np.ones(self.num_envs, bool) for key in self._info}
        if self._life_lost.any():
            info[LIFE_LOST], info[f"_{LIFE_LOST}"] = self._life_lost.copy(), self._life_lost.copy()
        return info

    def close_extras(self, **_: Any) -> None:
        self._pool.close()
