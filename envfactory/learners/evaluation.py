"""Scoring a policy: raw returns of whole episodes, on an evaluation env."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from envfactory.envs.adapters import config_of
from envfactory.factory import make_eval
from envfactory.learners.rollout import Policy, rollout_of
from envfactory.pipeline.plan import SOLE_AGENT


@dataclass(frozen=True)
class Score:
    returns: list[float]  # of each episode; with many agents, the mean over those that played
    by_group: dict[str, float]
    by_agent: dict[str, float]
    cut_off: int  # episodes that were stopped at `evaluation.max_steps`

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))


class Evaluator:
    def __init__(self, env: Any) -> None:
        config = config_of(env)
        self._settings = config.evaluation
        narrower = [f"num_envs={min(config.num_envs, self._settings.episodes)}"] if config.num_envs else []
        self._env = make_eval(env, *narrower)
        self._rollout, self._seed = rollout_of(self._env), config_of(self._env).seed

    def close(self) -> None:
        self._env.close()

    def score(self, policy: Policy) -> Score:
        """Each score starts from the same seeds. An env plays one episode a round, so short ones weigh no more."""
        rollout, episodes = self._rollout, self._settings.episodes
        rounds = [self._round(policy, start) for start in range(0, episodes, rollout.num_envs)]
        returns, played, cut_off = (np.concatenate(part, axis=-1)[..., :episodes] for part in zip(*rounds, strict=True))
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
        return Score(each_episode.tolist(), by_group, by_agent, int(cut_off.sum()))

    def _round(self, policy: Policy, first_episode: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns and presence by agent and env, and the envs that had not ended."""
        rollout = self._rollout
        places = {agent: place for place, agent in enumerate(rollout.groups)}
        returns, played = np.zeros((len(places), rollout.num_envs)), np.zeros((len(places), rollout.num_envs), bool)
        going = first_episode + np.arange(rollout.num_envs) < self._settings.episodes
        rollout.reset(None if self._seed is None else self._seed + first_episode)
        for _ in range(self._settings.max_steps):
            outcome = rollout.step(policy)
            for agent, reward in outcome.rewards.items():
                returns[places[agent]] += np.where(going, reward, 0)
                played[places[agent]] |= going & outcome.present[agent]
            going &= ~outcome.over
            if not going.any():
                break
        return returns, played, going
