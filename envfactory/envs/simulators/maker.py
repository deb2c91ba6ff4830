"""Makes the envs of one config, each with its wrappers on."""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np

from envfactory.config.settings import Config
from envfactory.envs.simulators import agreement, lookup
from envfactory.envs.simulators.assigned import AssignedEnv
from envfactory.envs.simulators.batched import Batched
from envfactory.envs.simulators.meter import metered
from envfactory.envs.simulators.numbers import Lease, lease_free
from envfactory.envs.simulators.quirks import refuse_taken_names, refuse_undivided_agents
from envfactory.envs.simulators.step_limits import episode_limit
from envfactory.envs.simulators.tallied import tallied
from envfactory.envs.simulators.tally import Wanted, summed_keys
from envfactory.errors import ConfigError, located
from envfactory.pipeline.plan import SOLE_AGENT, Blueprint
from envfactory.spaces.structure import Space, box
from envfactory.stages.wrapper import Site


@dataclasses.dataclass(frozen=True)
class _Task:
    simulator: lookup.Simulator
    arguments: dict[str, Any]
    reset_options: dict[str, Any]


class Maker:
    """`first` comes before any `make`. `start` is the index of the first env, where others make those before it.

    An `existing` env stands in for the config's simulator. It is its owner's to close.
    """

    def __init__(self, config: Config, evaluation: bool = False, start: int = 0, existing: Any = None) -> None:
        self._config, self.evaluation, self._start, self._existing = config, evaluation, start, existing
        self.wrappers = [(spec, spec.create()) for spec in config.stacks["wrappers"] if spec.runs(evaluation)]
        self._types = frozenset(spec.type for spec, _ in self.wrappers if spec.type)
        foreign = [spec for spec, _ in self.wrappers if spec.target]
        self._metered_beneath = foreign[0] if foreign and evaluation else None
        skips = any(wrapper.may_skip for _, wrapper in self.wrappers)
        summed = summed_keys(config.stacks["rewards"]) if skips and not evaluation else {}  # evaluation pays raw
        self.tallied = Wanted(summed, config.metrics if skips else {})
        wished = {name: value for _, wrapper in self.wrappers for name, value in wrapper.env_kwargs().items()}
        self._tasks = []
        for place, task in enumerate(config.tasks()):
            with self._at_entry(place):
                simulator = lookup.find(task.env) if existing is None else lookup.existing(existing)
                if config.num_envs and simulator.takes_num_envs:
                    wished["num_envs"] = config.num_envs
                if config.env_index_kwarg:
                    simulator.check_index_argument(config.env_index_kwarg, task.env_kwargs)
                needed = {name: value for name, value in wished.items() if simulator.takes(name)}
                self._tasks.append(_Task(simulator, simulator.arguments(needed | task.env_kwargs), task.reset_options))
        self.simulator, self.arguments = self._tasks[0].simulator, self._tasks[0].arguments
        self.numbers = range(0)  # what `env_index_kwarg` gives the envs
        self.state_space: Space | None = None
        self.max_steps: int | None = None

    def make(self, index: int) -> Any:
        return self._make(self._start + index, self._number(index))[0]

    def first(self) -> tuple[Any, Blueprint]:
        """Env 0, and the blueprint of the pipeline that fits every entry of `per_env`."""
        lease = lease_free(self._config.num_envs or 1, self._start) if self._config.env_index_kwarg else None
        self.numbers = lease.numbers if lease else range(0)
        with contextlib.ExitStack() as on_failure:
            if lease:
                on_failure.callback(lease.release)
            # These are closed before env 0 is made, so that they can borrow its number.
            entries = range(len(self._tasks)) if len(self._tasks) > 1 else ()
            surveyed = [self._survey(place) for place in entries]
            env, blueprint = self._make_first(lease)
            on_failure.callback(self.discard, env)
            blueprint = self._joined(surveyed or [blueprint])
            refuse_taken_names(blueprint.agents, self._config)
            if blueprint.agents and blueprint.state_space is None and self._config.shows_state:
                blueprint = dataclasses.replace(blueprint, state_space=_measured_state_space(env))
                if lease:
                    lease = Lease(lease.numbers)
                self.discard(env)  # it has been reset, which the other envs have not
                env = self._make_first(lease)[0]
            on_failure.pop_all()
        self.state_space, self.max_steps = blueprint.state_space, blueprint.max_steps
        return env, blueprint

    def discard(self, env: Any) -> None:
        if self._existing is None:
            env.close()

    def _make_first(self, lease: Lease | None) -> tuple[Any, Blueprint]:
        env, limit = self._make(self._start, self._number(0), lease)
        return env, self._blueprint(env, limit)

    def _survey(self, place: int) -> Blueprint:
        env, limit = self._make(place, self._number(0))
        with contextlib.closing(env):
            return self._blueprint(env, limit)

    def _blueprint(self, env: Any, limit: int | None) -> Blueprint:
        stacks = self._config.stacks
        if lookup.kind_of(env) == "single":
            return Blueprint(stacks, {SOLE_AGENT: (env.observation_space, env.action_space)}, None, limit)
        if isinstance(env, Batched) and hasattr(env, "possible_agents"):
            pairs = zip(env.single_observation_space.spaces, env.single_action_space.spaces, strict=False)  # type: ignore[attr-defined]
            return Blueprint(stacks, dict(zip(env.possible_agents, pairs, strict=True)), env.state_space, limit)
        if isinstance(env, Batched):
            return Blueprint(stacks, {SOLE_AGENT: (env.single_observation_space, env.single_action_space)}, None, limit)
        spaces = {agent: (env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents}
        return Blueprint(stacks, spaces, state_space_of(env), limit)

    def _joined(self, blueprints: list[Blueprint]) -> Blueprint:
        """The widest bounds and the longest episode."""
        first, stacks = blueprints[0], self._config.stacks
        for place, other in enumerate(blueprints[1:], 1):
            with self._at_entry(place):
                if other.agents != first.agents:
                    raise ConfigError(f"the agents are {other.agents}, but the first env's are {first.agents}.")
                for agent, (observations, actions) in other.spaces.items():
                    agreement.check_fit("observation", observations, first.spaces[agent][0])
                    agreement.check_actions(actions, first.spaces[agent][1], bool(stacks["actions"]))
                if other.state_space is not None and first.state_space is not None:
                    agreement.check_fit("state", other.state_space, first.state_space)
        spaces: dict[Any, Any] = {
            agent: tuple(map(agreement.widest, zip(*(one.spaces[agent] for one in blueprints), strict=True)))
            for agent in first.spaces
        }
        states = [one.state_space for one in blueprints if one.state_space is not None]
        limits = [one.max_steps or 0 for one in blueprints]
        state_space = agreement.widest(states) if states else None
        return Blueprint(stacks, spaces, state_space, max(limits) if all(limits) else None)

    def _number(self, index: int) -> dict[str, int]:
        name = self._config.env_index_kwarg
        return {name: self.numbers[index]} if name else {}

    def _at_entry(self, place: int) -> contextlib.AbstractContextManager[None]:
        return located(f"per_env.{place}") if self._config.per_env else contextlib.nullcontext()

    def _make(self, index: int, number: dict[str, int], lease: Lease | None = None) -> tuple[Any, int | None]:
        """The env, and the most steps in one of its episodes."""
        place = index % len(self._tasks)
        task = self._tasks[place]
        with self._at_entry(place):
            bare = task.simulator.make(task.arguments, registered_limit="time_limit" not in self._types, number=number)
            if lookup.kind_of(bare) == "batched":
                return Batched(bare), bare.max_steps if getattr(bare, "applies_wrappers", False) else None
            env, limit = self._wrap(bare, index)
        return (_assigned(env, task.reset_options, lease) if task.reset_options or lease else env), limit

    def _wrap(self, env: Any, index: int) -> tuple[Any, int | None]:
        site, specs = Site(index, self.evaluation, self._types), [spec for spec, _ in self.wrappers]
        try:
            limit = episode_limit(env, specs)
            # A skip's tally has its defaults in it, which must give way to an entry that a later wrapper adds.
            skipped, has_defaults = False, any(one.default is not None for one in self.tallied.metrics.values())
            for spec, wrapper in self.wrappers:
                kind = lookup.kind_of(env)
                if spec is self._metered_beneath:
                    env = metered(env, kind)
                with located(spec.path):
                    around = functools.partial(wrapper.around, kind=kind, site=site)
                    tallies = self.tallied and (wrapper.may_skip or (skipped and has_defaults))
                    env = tallied(env, around, self.tallied) if tallies else around(env)
                skipped |= wrapper.may_skip
            refuse_undivided_agents(env, specs)
        except BaseException:
            self.discard(env)
            raise
        return env, limit


def _assigned(env: Any, options: dict[str, Any], lease: Lease | None) -> Any:
    kind = lookup.kind_of(env)
    if kind == "single":
        return AssignedEnv(env, options, lease)
    from envfactory.envs.simulators._assigned_agents import AssignedParallelEnv, AssignedTurnBasedEnv

    return (AssignedParallelEnv if kind == "parallel" else AssignedTurnBasedEnv)(env, options, lease)


def state_space_of(env: Any) -> Space | None:
    return getattr(env, "state_space", getattr(env.unwrapped, "state_space", None))


def _measured_state_space(env: Any) -> Space | None:
    """For an env such as MaMuJoCo, which has a `state()` and does not declare its space."""
    env.reset()
    try:
        state = np.asarray(env.state())
    except NotImplementedError:
        return None
    if state.dtype.kind not in "biuf":
        return None
    return box(-np.inf, np.inf, state.dtype if state.dtype.kind == "f" else np.float64, state.shape)
