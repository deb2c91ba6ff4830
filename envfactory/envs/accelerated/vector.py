"""A simulator's episodes as a vector env that restarts in the same step."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envfactory.arrays import Tree, to_numpy
from envfactory.envs.accelerated.episodes import Episodes, Progress, Sight
from envfactory.envs.accelerated.timing import checked_limit, timing
from envfactory.envs.wrappers.memory import Remembering
from envfactory.errors import ConfigError
from envfactory.stages.spec import Spec


class AcceleratedEnv(Remembering, VectorEnv):
    """`simulator.env` is the library's own env."""

    resets_partly = applies_wrappers = True
    name_in_checkpoints = "time_limit"

    def __init__(self, episodes: Episodes) -> None:
        self.simulator, self.num_envs = episodes.simulator, episodes.count
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space: Any = self.simulator.observation_space
        self.single_action_space = self.simulator.action_space
        if self.simulator.possible_agents:
            self.possible_agents = list(self.simulator.possible_agents)
            self.state_space = self.single_observation_space[-1]
        self._held: tuple[Progress, Sight] | None = None
        self._use(episodes)

    def __getstate__(self) -> NoReturn:
        raise ConfigError(
            "a simulator on an accelerator can't be copied or pickled. Make another from the same config, and give it "
            "this one's pipeline.state_dict()."
        )

    def _use(self, episodes: Episodes) -> None:
        self.episodes, self.max_steps, compiled = episodes, episodes.max_steps, self.simulator.compiled
        self._start, self._restart = compiled(episodes.start), compiled(episodes.restart)
        self._step = compiled(episodes.step)

    def prepare_wrappers(self, specs: Sequence[Spec], touched: Sequence[str]) -> tuple[int | None, Callable[[], None]]:
        """For an update: the most steps in an episode, and what makes the change."""
        limit, skip = timing(specs)
        episodes = dataclasses.replace(self.episodes, limit=checked_limit(limit, self.simulator), skip=skip)
        return episodes.max_steps, partial(self._use, episodes)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> Any:
        options, library = dict(options or {}), self.simulator.library
        rows = library.adopt(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if options:
            raise gym.error.Error(f"reset was given the option {next(iter(options))}, but takes only reset_mask.")
        if isinstance(seed, list | tuple):  # all envs draw from one stream
            given = [one for one in seed if one is not None]
            seed = _drawn(given) if given else None
        if self._held is None:
            self._held = self._start(_drawn(None) if seed is None else seed)
        elif seed is not None and not library.any(~rows):
            self._held = self._start(seed)
        else:
            self._held = self._restart(*self._held, rows, seed)
        return self._held[1].observations, self._held[1].info | self.simulator.notes()

    def step(self, actions: Tree) -> Any:
        if self._held is None:
            raise gym.error.ResetNeeded("Call reset() first.")
        progress, (now, last, rewards, terminated, truncated) = self._step(self._held[0], actions)
        self._held, info = (progress, now), now.info | self.simulator.notes()
        if to_numpy(over := terminated | truncated).any():
            info |= {"final_obs": last.observations, "final_info": last.info, "_final_obs": over, "_final_info": over}
        return now.observations, rewards, terminated, truncated, info

    def render(self) -> Any:
        return self.simulator.render()

    def close_extras(self, **options: Any) -> None:
        self.simulator.close()

    def memory(self) -> dict[str, Tree]:
        return {"elapsed": to_numpy(self._held[0].elapsed) if self._held else np.zeros(self.num_envs, np.int32)}

    def recall(self, memory: dict[str, Tree]) -> None:
        if self._held:  # otherwise a reset must come, which starts the count anew
            progress, sight = self._held
            self._held = progress._replace(elapsed=self.simulator.library.from_numpy(memory["elapsed"])), sight


def _drawn(entropy: list[int] | None) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)
