"""Any of our envs behind one face: agents by name, NumPy arrays with an axis of envs, and resets taken care of."""

from collections.abc import Callable
from operator import itemgetter
from time import time_ns
from typing import Any, NamedTuple

import numpy as np

from envfactory.arrays import Tree, to_numpy
from envfactory.compiler import trees
from envfactory.envs.adapters import config_of, plan_of, runner_of
from envfactory.envs.records.log import Log
from envfactory.envs.records.metrics import numbers_in
from envfactory.envs.simulators.lookup import kind_of
from envfactory.lab.learners.base import Turn
from envfactory.pipeline import step
from envfactory.pipeline.plan import SOLE_AGENT, Group
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import ACTION_MASK

Policy = Callable[[Turn], Any]


class Outcome(NamedTuple):
    steps: int  # actions that agents took
    rewards: dict[Any, Any]  # for each agent that was present somewhere
    over: np.ndarray  # envs whose episode this step ended


class Rollout:
    def __init__(self, env: Any) -> None:
        config = config_of(env)
        self._env, self._autoreset = env, config.autoreset
        self.num_envs = config.num_envs or 1
        self.groups: dict[Any, Group] = {agent: group for group in plan_of(env).groups for agent in group.agents}
        self._observations = {agent: nest_of(group.observation_space) for agent, group in self.groups.items()}
        self._actions = {agent: nest_of(group.action_space, "action") for agent, group in self.groups.items()}
        self._everywhere, self._nowhere = np.ones(self.num_envs, bool), np.zeros(self.num_envs, bool)

    def reset(self, seed: int | None = None) -> None:
        self._seen, self._info = self._env.reset(seed=seed)
        self._starting = self._everywhere

    def step(self, policy: Policy) -> Outcome:
        raise NotImplementedError

    def has_mask_in_info(self, group: Group) -> bool:
        """Resets the env, since only that can tell."""
        if ACTION_MASK in getattr(group.observation_space, "spaces", ()):
            return False
        self.reset()
        info = getattr(self._env, "infos", None) or self._info
        return ACTION_MASK in info.get(group.agents[0], info)

    def cut_off(self, log: Log) -> None:
        """Log the running episodes as they stand. Only a reset may follow."""
        runner, moment = runner_of(self._env), time_ns()
        ended = runner.run(step.end, runner.lineup.library.from_numpy(self._running()), False)
        for place, agent in enumerate(runner.lineup.agents):
            own = trees.mapped(itemgetter(slice(place * self.num_envs, (place + 1) * self.num_envs)), ended)
            info = self._info if agent is SOLE_AGENT else self._info.get(agent, {})
            log.add_batch(agent, self._batched(info), step.Ended(*own), moment)

    def _running(self) -> np.ndarray:
        return ~runner_of(self._env).over()

    def _batched(self, info: dict) -> dict:
        return {key: np.array([value]) for key, value in numbers_in(info).items()}

    def _ask_one(self, policy: Policy, agent: Any, observation: Any, info: dict, starting: np.ndarray) -> Any:
        mask = _mask(observation, info)
        batch = self._observations[agent].read_one(observation)
        actions = policy(Turn(agent, batch, starting, None if mask is None else np.asarray(mask)[None]))
        return self._actions[agent].first(self._actions[agent].read(actions, 1))

    def _close_step(self, over: bool) -> np.ndarray:
        self._starting = self._nowhere
        if over:
            self.reset()
        return self._everywhere if over else self._nowhere


def _mask(observation: Any, info: dict) -> Any:
    return observation.get(ACTION_MASK, info.get(ACTION_MASK)) if type(observation) is dict else info.get(ACTION_MASK)


class _Single(Rollout):
    def step(self, policy: Policy) -> Outcome:
        action = self._ask_one(policy, SOLE_AGENT, self._seen, self._info, self._starting)
        self._seen, reward, terminated, truncated, self._info = self._env.step(action)
        return Outcome(1, {SOLE_AGENT: reward}, self._close_step(terminated or truncated))


class _Parallel(Rollout):
    def step(self, policy: Policy) -> Outcome:
        actions = {
            agent: self._ask_one(policy, agent, self._seen[agent], self._info.get(agent, {}), self._starting)
            for agent in self._env.agents
        }
        self._seen, rewards, _, _, self._info = self._env.step(actions)
        return Outcome(len(actions), rewards, self._close_step(not self._env.agents))


class _TurnBased(Rollout):
    def reset(self, seed: int | None = None) -> None:
        self._env.reset(seed=seed)
        self._moved: set[Any] = set()

    def step(self, policy: Policy) -> Outcome:
        env, agent = self._env, self._env.agent_selection
        observation, reward, terminated, truncated, info = env.last()
        moves = not (terminated or truncated)
        starting = self._nowhere if agent in self._moved else self._everywhere
        env.step(self._ask_one(policy, agent, observation, info, starting) if moves else None)
        self._moved.add(agent)
        return Outcome(int(moves), {agent: reward}, self._close_step(not env.agents))

    def cut_off(self, log: Log) -> None:
        self._info = self._env.infos
        super().cut_off(log)

    def _running(self) -> np.ndarray:
        env, agents = self._env, runner_of(self._env).lineup.agents
        return np.array([one in env.agents and not (env.terminations[one] or env.truncations[one]) for one in agents])


class _Vector(Rollout):
    def step(self, policy: Policy) -> Outcome:
        actions = policy(self._turn(SOLE_AGENT, self._seen, self._info))
        self._seen, rewards, terminated, truncated, self._info = self._env.step(actions)
        steps = self.num_envs - int(np.count_nonzero(to_numpy(self._info["filler"])))
        return Outcome(steps, {SOLE_AGENT: to_numpy(rewards)}, self._settle(to_numpy(terminated | truncated)))

    def _turn(self, agent: Any, seen: Tree, info: dict) -> Turn:
        seen, mask = trees.mapped(to_numpy, (seen, _mask(seen, info)))
        return Turn(agent, seen, self._starting, mask)

    def _batched(self, info: dict) -> dict:
        return info

    def _settle(self, over: np.ndarray) -> np.ndarray:
        self._starting = to_numpy(self._info["filler"]) if self._autoreset == "next_step" else over
        if self._autoreset == "disabled" and over.any():
            self._seen, started = self._env.reset(options={"reset_mask": over})
            self._info = _updated(self._info, started, over)
        return over


def _updated(info: dict, started: dict, envs: np.ndarray) -> dict:
    """A partial reset's info speaks only of the envs that it reset, and the others' masks still hold."""
    merged = info | {key: _updated(info.get(key, {}), new, envs) for key, new in started.items() if type(new) is dict}
    if ACTION_MASK in started and ACTION_MASK in info:
        merged[ACTION_MASK] = info[ACTION_MASK].copy()
        merged[ACTION_MASK][envs] = started[ACTION_MASK][envs]
    return merged


class _MultiAgentVector(_Vector):
    def step(self, policy: Policy) -> Outcome:
        acting = {agent: to_numpy(where) for agent, where in self._env.playing().items()}
        asked = [agent for agent, where in acting.items() if where.any()]
        actions = {agent: policy(self._turn(agent, self._seen[agent], self._info[agent])) for agent in asked}
        self._seen, rewards, _, _, self._info = self._env.step(actions)
        over = to_numpy(self._info["done"])
        return Outcome(int(np.count_nonzero([*acting.values()])), trees.mapped(to_numpy, rewards), self._settle(over))


def rollout_of(env: Any) -> Rollout:
    if config_of(env).num_envs:
        return (_MultiAgentVector if plan_of(env).blueprint.agents else _Vector)(env)
    return {"single": _Single, "parallel": _Parallel, "turn_based": _TurnBased}[kind_of(env)](env)
