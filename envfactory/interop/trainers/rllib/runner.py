"""What is added to RLlib's env runners. Only a runner knows its number, and whether it evaluates."""

import itertools
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.utils import force_list

from envfactory.config.load import read_config
from envfactory.config.settings import Config
from envfactory.envs.adapters.episode_report import report_in
from envfactory.envs.seeds import derived_seed
from envfactory.errors import ConfigError
from envfactory.factory import build, checked_plan
from envfactory.interop.trainers.rllib.agents import GAME_METRICS, GAME_RETURN, Agents
from envfactory.interop.trainers.rllib.statistics import PipelineStatistics, update_evaluation
from envfactory.pipeline import Pipeline
from envfactory.pipeline.plan import Plan

CONFIG_KEY = "envfactory"  # in RLlib's `env_config`
RAW_RETURN = "raw_return_mean"
_CALL_LAST = "Call to_rllib after everything else that you set on the config."


class Env(gym.Env):
    """What the config names as its env. Checkpoints name this class, and `Runner` makes the real ones."""

    def __init__(self, _: Any = None) -> None:
        raise ConfigError(f"env_runner_cls was replaced after to_rllib, so nothing makes its envs. {_CALL_LAST}")


class Runner:
    """Mixed into an env runner. Checkpoints name this class."""

    config: Any
    metrics: Any
    worker_index: int | None
    _env_to_module: Any

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        first = next(iter(self._env_to_module.connectors), None)
        if not isinstance(first, PipelineStatistics):
            raise ConfigError(f"env_to_module_connector was replaced, and with it the statistics. {_CALL_LAST}")
        if update_evaluation not in force_list(self.config.callbacks_on_evaluate_start):
            raise ConfigError(f"on_evaluate_start was replaced, and evaluation would lack statistics. {_CALL_LAST}")
        self.statistics = first
        first.pipeline, first.is_worker = self.pipeline, bool(self.worker_index)

    @cached_property
    def pipeline(self) -> Pipeline:
        """Holds the statistics that all this runner's envs use."""
        return Pipeline(self._plan)

    @cached_property
    def _ours(self) -> Config:
        return read_config(self.config.env_config[CONFIG_KEY])

    @cached_property
    def _plan(self) -> Plan:
        return checked_plan(self._ours)

    def make_env(self) -> None:
        config = self.config
        if gym.VectorizeMode(config.gym_env_vectorize_mode) is not gym.VectorizeMode.SYNC:
            raise ConfigError("a runner's envs share statistics, so gym_env_vectorize_mode must be sync. Add runners.")
        indices = itertools.count(max((self.worker_index or 0) - 1, 0) * config.num_envs_per_env_runner)
        # A function, since RLlib deep-copies what it is given, and a method would take the runner along.
        named, config.env = config.env, lambda _: self._make_one(next(indices))
        try:
            super().make_env()  # type: ignore[misc]
        finally:
            config.env = named

    def _make_one(self, index: int) -> Any:
        if self.config.in_evaluation:
            ours = self._ours.replace(seed=derived_seed(self._ours.seed, "evaluation"), restore=None, frozen=False)
            env = build(ours, training=self._plan, start=index)
        else:
            env = build(self._ours, sharing=self._plan, start=index)
        return Agents(env, self._ours.episode_key) if self._plan.blueprint.agents else env

    def sample(self, **arguments: Any) -> Any:
        """RLlib's own returns are sums of what the reward stages gave, so the raw ones are logged beside them."""
        episodes = super().sample(**arguments)  # type: ignore[misc]
        for episode in episodes:
            for name, value in self._scores(episode).items() if episode.is_done else ():
                if not np.isnan(value):
                    self.metrics.log_value(name, value, window=self.config.metrics_num_episodes_for_smoothing)
        return episodes

    def _scores(self, episode: Any) -> dict[str, float]:
        """NaN where there is no report, as when a lost life ends RLlib's episode and not the game."""
        if self._plan.blueprint.agents:
            info: dict[str, Any] = next(iter(episode.get_infos(-1).values()), {})
            report = info.get(GAME_METRICS, {}) | {"r": info.get(GAME_RETURN, np.nan)}
        else:
            report = report_in(episode.get_infos(-1), self._ours.episode_key) or {}
        names = {key: f"{key}_mean" for key in self._ours.metrics} | {"r": RAW_RETURN}
        return {name: float(report.get(key, np.nan)) for key, name in names.items()}
