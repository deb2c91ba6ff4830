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
from envfactory.envs.wrappers.atari import FIRE_PRESSES, NOOP, lost_a_life
from envfactory.errors import ConfigError, DataError
from envfactory.spaces.structure import Space, describe
from envfactory.stages.wrapper import LIFE_LOST

Info = dict[str, np.ndarray]


class Pool(Protocol):
    """Both methods write the observations of the envs in `index` to those rows of `out`."""

    simulator: Any

    def reset(self, index: np.ndarray, seeds: Sequence[int] | None, out: np.ndarray) -> Info: ...

    def step(self, index: np.ndarray, actions: np.ndarray, out: np.ndarray) -> tuple[Any, Any, Any, Info]: ...

    def close(self) -> None: ...


class PooledEnv(OneSimulator, VectorEnv):
    runs_stages_ahead = False

    def __init__(
        self, pool: Pool, config: Config, like: Any, shown: Space, fire: bool = False, lives: Lives = "ignored"
    ) -> None:
        self._pool, self._fire, self._lives, self._autoreset = pool, fire, lives, config.autoreset
        self.num_envs = count = config.num_envs or 1
        self.single_observation_space, self.single_action_space = shown, like.action_space
        self.metadata, self.spec = {"autoreset_mode": autoreset_mode(config)}, like.unwrapped.spec
        self._observations = np.zeros((count, *shown.shape), shown.dtype)
        self._info: Info = {}
        self._rewards = np.zeros(count)
        # A game that ended while a life was being started is not stepped again, and the next step reports its end.
        self._ends = np.zeros((4, count), bool)
        self._terminated, self._truncated, self._life_lost, self._waiting = self._ends
        self._everyone, self._given = np.arange(count), np.ones(count, bool)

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
        lives = self._info["lives"] if self._lives != "ignored" else None
        self._rewards = np.zeros(self.num_envs)
        if self._ends.any():
            index = (~(self._waiting | self._terminated | self._truncated)).nonzero()[0]
            self._advance(index, actions[index])
        else:
            self._advance(self._everyone, actions)
        if self._ends.any() or (lives is not None and (lives != self._info["lives"]).any()):
            return self._settle(lives)
        return self._observations, self._rewards.copy(), self._terminated.copy(), self._truncated.copy(), self._infos()

    def expect_resets(self, envs: np.ndarray) -> None:
        self._waiting[:] = envs

    def _settle(self, lives: np.ndarray | None) -> Any:
        """The rest of a step in which a life or an episode ends or starts. `lives` are those before it."""
        waiting = self._waiting.nonzero()[0]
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
            self._waiting[:] = done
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
            rows = slice(None) if len(index) == self.num_envs else index
            rewards, self._terminated[rows], self._truncated[rows], info = self._pool.step(
                index, actions, self._observations
            )
            self._rewards[rows] += rewards
            self._note(index, info)

    def _note(self, index: np.ndarray, info: Info) -> None:
        if len(index) == self.num_envs:
            self._info |= info
            return
        for key, values in info.items():  # the first reset is of all envs, so the key is there
            self._info[key] = self._info[key].copy()
            self._info[key][index] = values

    def _infos(self) -> dict[str, Any]:
        info = {}
        for key, values in self._info.items():
            info[key], info[f"_{key}"] = values.copy(), self._given.copy()
        if self._life_lost.any():
            info[LIFE_LOST], info[f"_{LIFE_LOST}"] = self._life_lost.copy(), self._life_lost.copy()
        return info

    def set_attr(self, name: str, values: Any) -> None:
        raise ConfigError(
            f"setting {name} would have no effect, since this backend's envs are made in C++. "
            "Put it in env_kwargs, or use backend=sync or async."
        )

    def close_extras(self, **_: Any) -> None:
        self._pool.close()
