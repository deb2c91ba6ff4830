"""Scoring a policy: raw returns of whole episodes, on an evaluation env."""

import contextlib
import math
import statistics
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from envfactory.envs.adapters import config_of
from envfactory.envs.records.metrics import LENGTH, RETURN
from envfactory.errors import located
from envfactory.factory import make_eval
from envfactory.lab.learners.rollout import Policy, rollout_of
from envfactory.pipeline.plan import SOLE_AGENT


@dataclass(frozen=True)
class Score:
    returns: list[float]  # of each episode; with many agents, the mean over those that played
    by_group: dict[str, float]
    by_agent: dict[str, float]
    by_entry: dict[str, float]  # of `per_env`
    cut_off: int  # episodes that were stopped at `evaluation.max_steps`
    metrics: dict[str, float]  # the mean of each, over episodes and agents
    metrics_by_group: dict[str, dict[str, float]]  # with many agents, for each group and each agent

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))


class Evaluator:
    def __init__(self, env: Any) -> None:
        config = config_of(env)
        self._entries, tasks = len(config.per_env), len(config.tasks())
        # Each entry of `per_env` gets as many envs and episodes as any other, so episode `i` is of entry `i % tasks`.
        each = math.ceil(config.evaluation.episodes / tasks)
        self._settings = replace(config.evaluation, episodes=each * tasks)
        width = tasks * min(max((config.num_envs or 1) // tasks, 1), each)
        with located("scoring each entry of per_env") if tasks > 1 else contextlib.nullcontext():
            self._env = make_eval(env, *([f"num_envs={width}"] if config.num_envs or tasks > 1 else []))
        self._rollout, self._seed = rollout_of(self._env), config_of(self._env).seed

    def close(self) -> None:
        self._env.close()

    def score(self, policy: Policy) -> Score:
        """Each score starts from the same seeds. An env plays one episode a round, so short ones weigh no more."""
        rollout, episodes = self._rollout, self._settings.episodes
        rounds = [self._round(policy, start) for start in range(0, episodes, rollout.num_envs)]
        returns, played, cut_off, numbers = (
            np.concatenate(part, axis=-1)[..., :episodes] for part in zip(*rounds, strict=True)
        )
        names = np.array([group.name for group in rollout.groups.values()])
        by_group = {
            str(name): float(returns[mine].mean())
            for name in dict.fromkeys(names)
            if (mine := played & (names == name)[:, None]).any()
        }
        by_agent = {
            str(agent): float(earned[where].mean())
            for agent, earned, where in zip(rollout.groups, returns, played, strict=True)
            if agent is not SOLE_AGENT and where.any()
        }
        each_episode = returns.sum(axis=0) / played.sum(axis=0).clip(1)
        agents = np.array([str(agent) for agent in rollout.groups])
        members = {name: agents == name for name in by_agent} | {name: names == name for name in by_group}
        metrics_by_group = {name: _means(numbers[played & mine[:, None]]) for name, mine in members.items() if by_agent}
        metrics = _means(numbers[played]) | {RETURN: float(each_episode.mean())}
        by_entry = {f"per_env.{at}": float(each_episode[at :: self._entries].mean()) for at in range(self._entries)}
        return Score(each_episode.tolist(), by_group, by_agent, by_entry, int(cut_off.sum()), metrics, metrics_by_group)

    def _round(self, policy: Policy, first_episode: int) -> tuple[np.ndarray, ...]:
        """Returns and presence by agent and env, the envs that had not ended, and metrics by agent and env."""
        rollout = self._rollout
        places = {agent: place for place, agent in enumerate(rollout.groups)}
        returns, played = np.zeros((len(places), rollout.num_envs)), np.zeros((len(places), rollout.num_envs), bool)
        lengths, numbers = np.zeros(returns.shape), np.full(returns.shape, None, object)
        going = first_episode + np.arange(rollout.num_envs) < self._settings.episodes
        rollout.reset(None if self._seed is None else self._seed + first_episode)
        for _ in range(self._settings.max_steps):
            outcome = rollout.step(policy)
            for agent, reward in outcome.rewards.items():
                returns[places[agent]] += np.where(going, reward, 0)
                played[places[agent]] |= (here := going & outcome.present[agent])
                lengths[places[agent]] += here if outcome.steps else 0
                numbers[places[agent], here] = outcome.infos.get(agent, {})  # only the last is read
            going &= ~outcome.over
            if not going.any():
                break
        for agent, place in places.items():
            for env in np.flatnonzero(played[place]).tolist():
                totals = {RETURN: returns[place, env], LENGTH: lengths[place, env]}
                numbers[place, env] = totals | rollout.numbers(numbers[place, env], agent, env)
        return returns, played, going, numbers


def _means(episodes: np.ndarray) -> dict[str, float]:
    """Of each metric, over the episodes that gave it."""
    given: dict[str, list[float]] = {}
    for episode in episodes:
        for name, value in episode.items():
            if math.isfinite(value):
                given.setdefault(name, []).append(value)
    return {name: statistics.fmean(values) for name, values in given.items()}
