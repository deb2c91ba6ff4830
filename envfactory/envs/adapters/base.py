"""What every adapter holds: a runner with the state of its rows, their pipeline, and the config's seed."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envfactory.arrays import Array
from envfactory.config.settings import Config
from envfactory.envs.adapters import live, wrapper_state
from envfactory.envs.adapters.episode_report import add_report, report_of
from envfactory.envs.adapters.opponents import share_stages
from envfactory.envs.adapters.starts import Starts
from envfactory.envs.records.log import Log
from envfactory.envs.records.record import Recorder, start_record
from envfactory.errors import DataError
from envfactory.pipeline import Pipeline, step
from envfactory.pipeline.lineup import EPISODES, Lineup
from envfactory.pipeline.metrics import empty
from envfactory.pipeline.pipeline import ROWS
from envfactory.pipeline.plan import STATE, Group, Plan
from envfactory.pipeline.runner import Runner
from envfactory.pipeline.step import Ended

Seeds = int | Sequence[int | None] | None


class Adapter:
    """Mixed into a wrapper of Gymnasium or PettingZoo."""

    env: Any
    pipeline: Pipeline
    _index = 0  # among the copies of its config
    _simulator_spec: EnvSpec | None = None

    def _attach(
        self, config: Config, plan: Plan, keeps_shown: bool = False, ahead: Mapping[Group, int] | None = None
    ) -> None:
        self._config, self._plan, self._count = config, plan, config.num_envs or 1
        self._episode_key, self._raw_info, self._starts = config.episode_key, config.raw_info, Starts(config)
        members = {group: group.agents for group in plan.groups}
        lineup = Lineup(plan, members, self._count, ahead=ahead or {}, metrics=config.metrics)
        self._runner, self._info_keys = Runner(lineup, keeps_shown), lineup.info_keys
        tallies = empty(config.metrics).keys() & self._info_keys  # which a skip sends along with `info`
        self._tally_keys = frozenset([*tallies, *(f"_{key}" for key in tallies)])
        self._episodes, self._runners = self._runner.state[EPISODES], {ROWS: self._runner}
        self._state_runner = plan.state and Runner(Lineup(plan, {plan.state: [STATE]}, self._count), keeps_shown=True)
        if self._state_runner:
            self._runners[STATE] = self._state_runner
        self.pipeline = Pipeline(plan, self._runners)
        self.pipeline._env = weakref.ref(self)
        self._was_reset = False
        self._ready = False  # also false while a step is under way, so that an error leaves it so
        self.env = share_stages(self.env, config, plan)
        self._recorder: Log | None = None
        if isinstance(config.record, str):
            self._record_to(Path(config.record)).go_on(restored=bool(config.restore))
        live.attach(self)  # after the record has begun with the config as it was given

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        live.attach(self, is_new=False)
        if self.pipeline._env() is None:  # a shallow copy shares its original's
            self.pipeline._env = weakref.ref(self)

    def wrappers_memory(self) -> dict[str, np.ndarray]:
        return {f"0/{key}": array for key, array in wrapper_state.take(self.env).items()}

    def recall_wrappers(self, memory: dict[str, np.ndarray]) -> None:
        wrapper_state.put_back(self.env, {key.removeprefix("0/"): array for key, array in memory.items()})

    def go_on_from_checkpoint(self) -> None:
        """Bring whatever follows from the state in line with it."""

    def _drop_tallies(self, *infos: dict[Any, Any]) -> None:
        """They are for the metrics alone."""
        for key in self._tally_keys:
            for info in infos:
                info.pop(key, None)

    def _report(
        self,
        agent: Any,
        info: dict[str, Any],
        ended: Ended,
        row: int = 0,
        moment: int = 0,
        done: bool = True,
        shared: Mapping[Any, Any] | None = None,
    ) -> None:
        report = report_of(ended, row)
        if self._recorder:
            metrics = {key: report[key] for key in ended.metrics}
            self._recorder.add(
                agent, {**shared, **info} if shared else info, report["r"], report["l"], moment, metrics, done
            )
        if self._episode_key:
            add_report(info, self._episode_key, report)

    def _require_metrics(self, games: Array, infos: Iterable[Mapping[Any, Any]]) -> None:
        """These envs' games have just ended, with these infos. To leave such a game out would bias the scores."""
        if self._config.metrics and self._runner.lineup.library.any(flags := self._runner.run(step.unmeasured, games)):
            key = list(self._config.metrics)[flags.tolist().index(True)]
            names = {str(name) for info in infos for name in info} - {key, self._episode_key}
            given = [name for name in names if not name.startswith(("_", "final_"))]
            raise DataError(
                f"metrics.{key}: an episode ended with no number under {key} in its info, which at the end has "
                f"{', '.join(sorted(given)) or 'no keys'}. If the env gives it only at times, say what stands in for "
                f"it, as in metrics.{key}={{how:{self._config.metrics[key].how},default:0}}."
            )

    def _record_to(self, directory: Path) -> Recorder:
        self._config, plan = self._config.replace(record=str(directory.absolute())), self._plan
        start_record(directory, self._config, plan)
        self._recorder = recorder = Recorder(directory.absolute(), plan)
        return recorder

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
            self._recorder.reset(envs)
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
            chosen = each if envs is None else [seed if on else None for seed, on in zip(each, envs, strict=True)]
            for runner in self._runners.values():
                runner.seed(chosen)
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
