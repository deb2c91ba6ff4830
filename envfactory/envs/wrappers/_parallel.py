"""The PettingZoo side of wrappers. Imported on demand, since PettingZoo is optional."""

import copy
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from envfactory.arrays import Tree
from envfactory.envs.wrappers.hooks import CallsHooks, Hooks
from envfactory.envs.wrappers.memory import Remembering, random_memory, recall_random, recalled_value, value_memory
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space
from envfactory.stages.wrapper import still_playing


class _AgentsWithHooks(CallsHooks):
    def __init__(self, env: Any, hooks: Hooks) -> None:
        super().__init__(env, hooks)
        self._inner_spaces = {agent: env.observation_space(agent) for agent in env.possible_agents}
        self.observation_spaces = {agent: hooks.shown_space(space) for agent, space in self._inner_spaces.items()}

    def observation_space(self, agent: Any) -> Space:
        return self.observation_spaces[agent]

    def _shown(self, agent: Any, observation: Tree) -> Tree:
        if observation is None or agent not in self._inner_spaces:
            return observation
        return self.hooks.shown(observation, self._inner_spaces[agent])

    def _noted(self, infos: dict, agents: Iterable[Any]) -> dict:
        return {**infos, **{one: self.hooks.noted(infos.get(one, {})) for one in agents if one in self._inner_spaces}}


class ParallelWithHooks(_AgentsWithHooks, BaseParallelWrapper):
    def _added_to(self, result: Any) -> Any:
        observations = {agent: self._shown(agent, observation) for agent, observation in result[0].items()}
        return observations, *result[1:-1], self._noted(result[-1], observations)


class TurnsWithHooks(_AgentsWithHooks, BaseWrapper):
    def observe(self, agent: Any) -> Tree:
        return self._shown(agent, self.env.observe(agent))

    @property
    def infos(self) -> dict:
        return self._noted(self.env.infos, self.env.agents)


class ParallelTimeLimit(Remembering, BaseParallelWrapper):
    name_in_checkpoints = "time_limit"

    def __init__(self, env: ParallelEnv, steps: int) -> None:
        super().__init__(env)
        self._steps, self._elapsed, self._over = steps, 0, False

    @property
    def agents(self) -> list[Any]:
        return [] if self._over else self.env.agents

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        self._elapsed, self._over = 0, False
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: dict) -> Any:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        self._elapsed += 1
        self._over = self._elapsed >= self._steps
        if self._over:
            truncations = dict.fromkeys([*truncations, *self.env.agents], True)
        return observations, rewards, terminations, truncations, infos

    def memory(self) -> dict[str, Tree]:
        """After an update of the limit, the count must still tell whether the episode is over."""
        return {"elapsed": max(self._elapsed, self._steps) if self._over else min(self._elapsed, self._steps - 1)}

    def recall(self, memory: dict[str, Tree]) -> None:
        self._elapsed = int(memory["elapsed"])
        self._over = self._elapsed >= self._steps


class ParallelRepeat(BaseParallelWrapper):
    def __init__(self, env: ParallelEnv, skip: int, pool: bool) -> None:
        super().__init__(env)
        self._skip, self._pool = skip, pool

    def _action(self, agent: Any, given: Any, frame: int) -> Any:
        return given

    def step(self, actions: dict) -> Any:
        observations, totals, terminations, truncations, infos = merged = {}, {}, {}, {}, {}  # type: ignore[var-annotated]
        playing = list(self.env.agents)
        before: dict[Any, np.ndarray] = {}
        for frame in range(self._skip):
            acting = {agent: self._action(agent, actions[agent], frame) for agent in playing}
            seen, rewards, ended, cut, notes = self.env.step({**acting})
            for agent, reward in rewards.items():
                totals[agent] = totals.get(agent, 0.0) + reward
            for kept, new in ((observations, seen), (terminations, ended), (truncations, cut), (infos, notes)):
                kept.update(new)
            playing = still_playing(self.env, terminations, truncations)
            # A newcomer has no action to repeat, so the policy is asked early.
            is_last = frame == self._skip - 1 or not playing or not set(playing) <= set(acting)
            # What is kept past a step is copied, since the env may reuse its buffers.
            for agent in seen.keys() & acting:
                goes_on = agent in playing and not is_last
                if goes_on and self._pool:
                    before[agent] = np.array(seen[agent])
                elif agent in before:
                    observations[agent] = np.maximum(before[agent], seen[agent])
                elif agent not in playing:
                    observations[agent] = copy.deepcopy(seen[agent])
            if is_last:
                break
        return merged


class ParallelChunks(ParallelRepeat):
    def __init__(self, env: ParallelEnv, size: int, spaces: dict[Any, Space]) -> None:
        super().__init__(env, size, pool=False)
        self.action_spaces = spaces
        self._nests = {agent: nest_of(env.action_space(agent), "action") for agent in spaces}

    def action_space(self, agent: Any) -> Space:
        return self.action_spaces[agent]

    def _action(self, agent: Any, given: Any, frame: int) -> Any:
        nest = self._nests[agent]
        return nest.row(nest.read(given, self._skip), frame)


class ParallelWeighed(BaseParallelWrapper):
    def __init__(self, env: ParallelEnv, weigh: Callable[..., Any]) -> None:
        super().__init__(env)
        self._weigh = weigh

    def step(self, actions: dict) -> Any:
        observations, vectors, terminations, truncations, infos = self.env.step(actions)
        rewards, infos = {}, {**infos}
        for agent, vector in vectors.items():
            rewards[agent], infos[agent] = self._weigh(vector, infos.get(agent, {}))
        return observations, rewards, terminations, truncations, infos


class ParallelStick(Remembering, BaseParallelWrapper):
    name_in_checkpoints = "sticky_actions"

    def __init__(self, env: ParallelEnv, probability: float, sticky: Collection[Any]) -> None:
        super().__init__(env)
        self._probability, self._sticky = probability, sticky
        self._random = np.random.default_rng()
        self._last: dict = {}

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        if seed is not None:
            self._random = np.random.default_rng(seed).spawn(1)[0]  # apart from the env's own stream
        self._last = {}
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: dict) -> Any:
        acting = [agent for agent in self.env.agents if agent in actions]
        self._last = {agent: self._last[agent] if self._sticks(agent) else actions[agent] for agent in acting}
        return self.env.step(copy.deepcopy(self._last))

    def _sticks(self, agent: Any) -> bool:
        return agent in self._last and agent in self._sticky and self._random.random() < self._probability

    def memory(self) -> dict[str, Tree]:
        last = [value_memory(self.action_space(agent), self._last.get(agent)) for agent in self.possible_agents]
        return {"last": last, "random": random_memory(self._random)}

    def recall(self, memory: dict[str, Tree]) -> None:
        pairs = zip(self.possible_agents, memory["last"], strict=True)
        self._last = {agent: recalled_value(self.action_space(agent), last) for agent, last in pairs if last["held"]}
        recall_random(self._random, memory["random"])
