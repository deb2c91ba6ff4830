"""Scoring a policy: raw returns of whole episodes, on an evaluation env."""

import contextlib
import math
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from envfactory.envs.adapters import adapter_of, config_of, plan_of
from envfactory.envs.records.episodes import Episodes, logged_episodes
from envfactory.envs.records.log import DONE, GAME, STEPS, Episode, Log
from envfactory.envs.records.metrics import RETURN
from envfactory.envs.records.record import Recorder, agents_of
from envfactory.envs.records.teams import means, teams
from envfactory.errors import DataError, located
from envfactory.factory import make_eval
from envfactory.lab.learners.rollout import Policy, rollout_of


class Score(TypedDict):
    episodes: int
    mean_return: float
    returns: list[float]  # of each episode; with many agents, the mean over those that played
    returns_by_group: dict[str, float]
    returns_by_agent: dict[str, float]
    returns_by_entry: dict[str, float]  # of `per_env`
    cut_off: int  # episodes that were stopped at `evaluation.max_steps`
    metrics: dict[str, float]  # the mean of each, over the episodes that gave it
    metrics_by_group: dict[str, dict[str, float]]  # with many agents, for each agent and each group


class Evaluator:
    """It writes the episodes that count to the record, and not those that an env plays while it waits for the rest."""

    def __init__(self, env: Any, record: Path | None = None) -> None:
        self._config = config = config_of(env)
        # Each entry of `per_env` gets as many envs and episodes as any other, so episode `i` is of entry `i % tasks`.
        tasks = len(config.tasks())
        each = math.ceil(config.evaluation.episodes / tasks)
        self._episodes, self._played = each * tasks, 0
        width = tasks * min(max((config.num_envs or 1) // tasks, 1), each)
        layout = [f"num_envs={width}"] if config.num_envs or tasks > 1 else []
        with located("scoring each entry of per_env") if tasks > 1 else contextlib.nullcontext():
            self._env = make_eval(env, "record=false", "agent_layout=dict", *layout)
        self._rollout, self._seed, plan = rollout_of(self._env), config_of(self._env).seed, plan_of(self._env)
        self._log = adapter_of(self._env)._recorder = Log(plan)
        self._recorder = record and Recorder(record, plan)

    def close(self) -> None:
        self._env.close()

    def score(self, policy: Policy, steps: int = 0) -> Score:
        """Each score starts from the same seeds. An env plays one episode a round, so short ones weigh no more."""
        counted, cut_off = list[Episode](), 0
        for first in range(0, self._episodes, self._rollout.num_envs):
            episodes, unfinished = self._round(policy, first)
            for *totals, numbers, env in episodes:
                ours = {GAME: self._played + first + env, DONE: 1, STEPS: steps}
                counted.append((*totals, {**numbers, **ours}, env))  # type: ignore[arg-type]
            cut_off += unfinished
        self._played += self._episodes
        if self._recorder:
            self._recorder.episodes += counted
            self._recorder.flush()
        return self._summary(logged_episodes(counted), cut_off)

    def _round(self, policy: Policy, first: int) -> tuple[list[Episode], int]:
        """The agents' episodes in each env's first game, and how many of those games were cut off."""
        rollout, episodes = self._rollout, list[Episode]()
        going = first + np.arange(rollout.num_envs) < self._episodes
        rollout.reset(None if self._seed is None else self._seed + first)
        for _ in range(self._config.evaluation.max_steps):
            over = rollout.step(policy).over
            episodes += self._log.take(going)
            if not (going := going & ~over).any():
                return episodes, 0
        rollout.cut_off(self._log)
        return episodes + self._log.take(going), int(going.sum())

    def _summary(self, episodes: Episodes, cut_off: int) -> Score:
        agents, entries = agents_of(plan_of(self._env)), len(self._config.per_env)
        games = dict(teams(episodes, agents, self._config.metrics))
        returns = games[None].values[:, 0] if games else np.array([np.nan])
        if not np.isfinite(returns).all():
            raise DataError(f"the mean return of an evaluation is {returns.mean()}. Mend the env's reward.")
        metrics = {
            team: {
                name: value
                for name, value in zip(episodes.metrics, means(own.values)[0].tolist(), strict=True)
                if math.isfinite(value)
            }
            for team, own in games.items()
        }
        # A single agent has a group and no name.
        groups = {str(one["group"]): one["name"] and one["group"] for one in agents}
        return Score(
            episodes=len(returns),
            mean_return=metrics[None][RETURN],
            returns=returns.tolist(),
            returns_by_group={group: metrics[team][RETURN] for group, team in groups.items() if team in games},
            returns_by_agent={name: metrics[name][RETURN] for one in agents if (name := one["name"]) and name in games},
            returns_by_entry={f"per_env.{at}": float(returns[at::entries].mean()) for at in range(entries)},
            cut_off=cut_off,
            metrics=metrics[None],
            metrics_by_group={team: own for team, own in metrics.items() if team},
        )
