"""A JAX simulator and its stacks as pure functions."""

import dataclasses
from collections.abc import Container, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from envfactory.arrays import Array, Arrays, Tree
from envfactory.envs.accelerated.episodes import Episodes, Outcome, Progress, Sight
from envfactory.envs.accelerated.pure import settled
from envfactory.envs.accelerated.simulator import Info
from envfactory.envs.adapters.episode_report import add_report, report_of
from envfactory.envs.adapters.vector_base import VectorAdapter, batched_info_columns, read_batch
from envfactory.errors import ConfigError, DataError, suggest
from envfactory.pipeline import Pipeline, metrics, step
from envfactory.pipeline.functional import Functional
from envfactory.pipeline.lineup import STATISTICS, State
from envfactory.pipeline.pipeline import ROWS


class EnvState(NamedTuple):
    simulator: Progress
    stages: dict[str, State]  # of the rows, and of a global state that has filters
    info: Info  # in a game, what the next actions need: `acting`, `state` and any `action_mask`


class FunctionalEnv:
    """What `make_functional` gives. It restarts an env in the step that ends its episode.

    Attributes:
        pipeline: The stacks, whose statistics change only with `store`.
        env: The same as an ordinary vector env, which shares that pipeline's statistics.
    """

    def __init__(self, env: VectorAdapter, axis_name: Hashable | None) -> None:
        self.env, self.axis_name, self.num_envs = env, axis_name, env.num_envs
        self.single_observation_space, self.single_action_space = env.single_observation_space, env.single_action_space
        self.pipeline, self._config = Pipeline(env._plan), env._config
        self._episodes: Episodes = env.env.unwrapped.episodes
        self._library, learn = self._episodes.simulator.library, not (env._plan.follows or self._config.frozen)
        self._forms = {
            name: Functional(dataclasses.replace(runner.lineup, learn=learn, axis_name=axis_name))
            for name, runner in env._runners.items()
        }
        self._lineups = {name: form._lineup(jnp.zeros(0)) for name, form in self._forms.items()}
        self._rows = self._lineups[ROWS]

    @property
    def observation_space(self) -> Any:
        return self.env.observation_space

    @property
    def action_space(self) -> Any:
        return self.env.action_space

    def reset(self, key: Array, statistics_of: EnvState | None = None) -> tuple[EnvState, Tree]:
        """Start all envs, and return the state and the observations.

        Args:
            key: A random key of JAX. Each device on `axis_name` draws a stream of its own from it.
            statistics_of: For an evaluation env inside a compiled loop, the training state whose statistics it applies.
                The default is the pipeline's, as they are when the reset runs.
        """
        if not (jnp.ndim(key) or jnp.issubdtype(jnp.result_type(key), jax.dtypes.prng_key)):
            raise DataError(f"reset takes a random key, but was given {key!r:.60}. Use jax.random.key(seed).")
        if self._rows.learn and self.env._plan.frozen:
            raise ConfigError("the pipeline was frozen, but these functions learn. Use make_eval, or frozen=true.")
        if self.axis_name is not None:
            key = jax.random.fold_in(key, jax.lax.axis_index(self.axis_name))
        for_world, for_stages = jax.random.split(key)
        seed = jax.random.bits(for_stages, dtype=jnp.uint32)
        stages = {name: form._named_alike(form.init(self.num_envs, seed, seed)) for name, form in self._forms.items()}
        if statistics_of is not None:
            if self._rows.learn:
                raise ConfigError("statistics_of is for an env that learns none. Make one with make_eval.")
            for name, own in stages.items():
                own |= {entry: statistics_of.stages[name][entry] for entry in own if entry.endswith(STATISTICS)}
        progress, sight = self._episodes.start(for_world)
        stages, observations, outlook = self._begin(stages, sight)
        return settled(EnvState(progress, stages, outlook), key), observations

    def step(self, state: EnvState, action: Tree) -> tuple[EnvState, Tree, Tree, Tree, Tree, Info]:
        """Return the next state, the observations, the rewards, both flags, and an info that always has the same keys.

        Args:
            state: From `reset` or the last step. It is not changed.
            action: The policy's, for each env.
        """
        rows, sent = self._act(state.stages[ROWS], action)
        progress, outcome = self._episodes.step(state.simulator, sent)
        stages, *result, info = self._follow(state.stages | {ROWS: rows}, outcome)
        following = EnvState(progress, stages, {key: info[key] for key in state.info})
        info = _without(metrics.empty(self._config.metrics), info)  # the tallies of a skip
        return settled(following, progress.world[0]), *result, info

    def store(self, state: EnvState) -> None:
        """Add what a state has learnt to the pipeline's statistics, each sample once, however often this is called.

        Args:
            state: With `axis_name` it may be one device's, or those of all stacked along a new first axis.
        """
        for name, form in self._forms.items():
            form.store(state.stages[name])

    def fetch(self, state: EnvState) -> EnvState:
        """Store a state, and return it with the pipeline's present statistics, as after a `sync`."""
        return state._replace(stages={name: form.fetch(state.stages[name]) for name, form in self._forms.items()})

    def close(self) -> None:
        self.env.close()

    def _begin(self, stages: dict[str, State], sight: Sight) -> tuple[dict[str, State], Tree, Info]:
        rows, (shown,) = self._start(stages[ROWS], sight, jnp.ones(self.num_envs, bool), True)
        return {ROWS: rows}, shown, {}

    def _start(self, rows: State, sight: Sight, first: Array, seen: Any) -> tuple[State, Tree]:
        return step.show(self._rows, step.restart(self._rows, rows, first), (sight.observations,), seen)

    def _act(self, rows: State, action: Tree) -> tuple[State, Tree]:
        action = read_batch(self._library, self.num_envs, self._rows.parts[0].actions, action)
        rows, (sent,) = step.act(self._rows, rows, (action,))
        return rows, sent

    def _follow(self, stages: dict[str, State], outcome: Outcome) -> tuple[Any, ...]:
        now, last, raw_rewards, terminated, truncated = outcome
        given, done = step.Step((last.observations,), raw_rewards, self._columns(last.info)), terminated | truncated
        rows, ((final,), rewards) = step.observe(self._rows, stages[ROWS], given)
        rows, ended = step.end(self._rows, rows, done, False)
        rows, (first,) = self._start(rows, now, done, done)
        shown = self._rows.parts[0].observations.where(self._library, done, first, final)
        info = now.info | {"final_obs": final, "final_info": dict(last.info)}
        if self._config.raw_info:
            info |= {"raw_obs": now.observations, "raw_reward": raw_rewards}
            info["final_info"]["raw_obs"] = last.observations
        return {ROWS: rows}, shown, rewards, terminated, truncated, self._with_report(info, report_of(ended), done)

    def _with_report(self, info: Info, report: Info, ended: Tree) -> Info:
        if key := self._config.episode_key:
            info[f"_{add_report(info, key, report)}"] = ended
        return info

    def _columns(self, info: Info) -> Arrays:
        """A compiled step can refuse no value, but its keys are known as it is traced."""
        wanted = {key: f"metrics.{key}" for key, metric in self._config.metrics.items() if metric.default is None}
        for bound in self._rows.stages:
            if getattr(bound.stage, "default", None) is None:
                wanted |= dict.fromkeys(bound.stage.info_keys, bound.spec.path)
        for key in wanted.keys() - info.keys():
            raise DataError(f"{wanted[key]}: the simulator has no {key} in its info. {suggest(key, info)}")
        return batched_info_columns(self._library, info, self._rows.info_keys, self.num_envs)


def _without(keys: Container[str], info: Tree) -> Tree:
    return {key: _without(keys, one) for key, one in info.items() if key not in keys} if type(info) is dict else info
