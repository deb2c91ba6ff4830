"""What every adapter holds: a driver for its rows, their pipeline, and the config's seed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envfactory.config.settings import Config
from envfactory.envs.opponents import share_stages
from envfactory.envs.record import Recorder, start_record
from envfactory.envs.starts import Starts
from envfactory.pipeline import Pipeline
from envfactory.pipeline.driver import Driver
from envfactory.pipeline.pipeline import ROWS
from envfactory.pipeline.plan import STATE, Plan
from envfactory.pipeline.row_layout import RowLayout

Seeds = int | Sequence[int | None] | None


class Adapter:
    """Mixed into a wrapper of Gymnasium or PettingZoo."""

    env: Any
    pipeline: Pipeline
    _index = 0  # among the copies of its config
    _simulator_spec: EnvSpec | None = None

    def _attach(self, config: Config, plan: Plan) -> None:
        self._config, self._count, self._raw_info = config, config.num_envs or 1, config.raw_info
        self._episode_key, self._starts = config.episode_key, Starts(config)
        self._driver = Driver(RowLayout(plan, {group: group.agents for group in plan.groups}, self._count))
        self._episodes = self._driver.episodes
        drivers = {ROWS: self._driver}
        self._state_driver = None
        if plan.state:
            drivers[STATE] = self._state_driver = Driver(RowLayout(plan, {plan.state: [STATE]}, self._count))
            self._state_driver.shown = [self._state_driver.groups[0].observations.zeros(self._count)]
        self._drivers, self.pipeline = drivers, Pipeline(plan, drivers)
        self._info_keys = self._driver.layout.info_keys
        # A refused action can be given again, unless a stage may already have taken it in.
        self._actions_can_be_retried = not any(
            link.initial or link.stage.numpy_only or link.bound.statistics
            for rows in self._driver.groups
            for link in rows.acting.links
        )
        self._was_reset = False
        self._ready = False  # also false while a step is under way, so that an error leaves it so
        share_stages(self.env, config, plan)
        self._recorder: Recorder | None = None
        if isinstance(config.record, str):
            self._record_to(Path(config.record)).go_on(restored=bool(config.restore))

    def _record_to(self, directory: Path) -> Recorder:
        self._config, plan = self._config.replace(record=str(directory.absolute())), self._driver.layout.plan
        start_record(directory, self._config, plan)
        self._recorder = Recorder(directory.absolute(), plan)
        return self._recorder

    def close(self, **options: Any) -> None:
        self._starts.release()
        try:
            if self._recorder:
                self._recorder.close()
        finally:
            self.env.close(**options)

    def _seeds(self, given: Seeds, envs: np.ndarray | None = None) -> Any:
        """What to reset the envs with: `given`, or at the first reset one seed each drawn from the config's.

        It also seeds the random stages of those `envs`, or of all.
        """
        first, self._was_reset, self._ready = not self._was_reset, True, False
        if self._recorder:
            self._recorder.begin()
        if given is None and first and self._config.seed is not None:
            drawn = self._starts.draw(self._index)
            drawn = self._recorder.unplayed(drawn) if self._recorder else drawn
            given = drawn if self._config.num_envs else drawn[0]
        if given is None:
            return None
        if isinstance(given, int | np.integer):
            given = int(given)
        each = [given + env for env in range(self._count)] if isinstance(given, int) else list(given)
        if len(each) == self._count:  # otherwise the backend refuses them
            for driver in self._drivers.values():
                chosen = each if envs is None else [seed if on else None for seed, on in zip(each, envs, strict=True)]
                driver.layout.seed(driver.state, chosen)
        return given

    def _require_reset(self) -> None:
        if not self._was_reset:
            raise gym.error.ResetNeeded("Call reset() first.")

    def _require_ready(self) -> None:
        self._require_reset()
        if not self._ready:
            raise gym.error.ResetNeeded(
                "An error cut a step or a reset short, so the stages' histories may not match the envs. "
                "Call reset(), for all envs."
            )
