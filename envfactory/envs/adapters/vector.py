"""A pipeline on a Gymnasium vector env, in each autoreset mode."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper

from envfactory.arrays import Array, Arrays, Library, Mask, Tree, both, negated
from envfactory.config.settings import Config
from envfactory.envs.adapters.base import Seeds
from envfactory.envs.adapters.vector_base import VectorAdapter, batched_info_columns, read_batch
from envfactory.envs.backends import infos
from envfactory.errors import WorkerError
from envfactory.pipeline import step
from envfactory.pipeline.lineup import EPISODES, Lineup, State
from envfactory.pipeline.plan import REWARDS, SOLE_AGENT, Plan
from envfactory.pipeline.step import Ended
from envfactory.spaces.nest import nest_of
from envfactory.stages.wrapper import LIFE_LOST

Info = dict[str, Any]
StepResult = tuple[Tree, Array, Array, Array, Info]

FLAGS = nest_of(spaces.Box(0, 1, (), bool), "flag")


def _filler(lineup: Lineup, state: State) -> Mask:
    """The envs whose step is a reset."""
    return False if lineup.plan.same_step else state[EPISODES]["over"]


def _act(lineup: Lineup, state: State, actions: Tree) -> tuple[State, Tree]:
    state, (sent,) = step.act(lineup, state, (actions,), negated(_filler(lineup, state)))
    return state, sent


def _observe(
    lineup: Lineup, state: State, raw: Tree, rewards: Array, terminated: Array, truncated: Array, info: Arrays
) -> tuple[State, Tree]:
    filler, done = _filler(lineup, state), terminated | truncated
    state, ((shown,), paid) = step.observe(lineup, state, step.Step((raw,), rewards, info, first=filler))
    last, filler = both(done, negated(filler)), lineup.library.xp.zeros_like(done) if filler is False else filler
    flags = (terminated, truncated) if lineup.library.checks else (None, None)  # a device's are passed on, not copied
    return state, (shown, paid, *flags, filler, last)


def _pay(lineup: Lineup, state: State, rewards: Array, info: Arrays) -> tuple[State, Array]:
    return step.pay(lineup, state, step.Step((), rewards, info))


class SingleAgentVectorEnv(VectorAdapter, VectorWrapper):  # skrl knows an env by its direct bases
    def __init__(self, env: VectorEnv, config: Config, plan: Plan) -> None:
        super().__init__(env, config, plan, plan.groups[0].observation_space, plan.groups[0].action_space)
        self._part = self._runner.lineup.parts[0]
        self._use(self._runner.lineup.library)

    def _use(self, library: Library) -> None:
        self._library, self._read = library, partial(read_batch, library, self._count)
        raw, actions, rewards, flags = (
            partial(self._read, nest) for nest in (self._part.raw_observations, self._part.actions, REWARDS, FLAGS)
        )
        self._runner.readers = {
            _act: [actions],
            _observe: [raw, rewards, flags, flags],
            _pay: [rewards],
            step.start: [raw],
        }

    def reset(self, *, seed: Seeds = None, options: dict | None = None) -> tuple[Tree, Info]:
        observations, info, envs = self._reset_envs(seed, options)
        self._meet(observations)
        self._drop_tallies(info)
        runner, first = self._runner, self._library.from_numpy(envs)
        if seed is not None:  # an env that is seeded starts a new game
            seeded = envs & np.not_equal(np.array(seed, object), None)  # type: ignore[call-overload]
            runner.write(step.abandon(runner.state, self._library.from_numpy(seeded)))
        shown = runner.run(step.start, observations, first, first)
        if self._raw_info:
            self._add_raw(info, observations)
        self._ready = True
        return self._part.observations.export(shown), info

    def step(self, actions: Tree) -> StepResult:
        if not self._ready or self._autoreset == "disabled":
            self._require_steppable()
        sent = self._runner.run(_act, actions)
        self._ready = False
        try:
            raw, rewards, terminated, truncated, info = self._simulate(self._part.raw_actions.export(sent))
        except WorkerError:
            self._ready = True  # the workers are stopped, and each later call is to say why
            raise
        result = self._follow(raw, rewards, terminated, truncated, {**info})
        self._ready = True
        return result

    def _follow(self, raw: Tree, raw_rewards: Array, terminated: Array, truncated: Array, info: Info) -> StepResult:
        """The simulator's step as the policy gets it. It adds to `info`."""
        library, same_step = self._library, self._autoreset == "same_step"
        if same_step:
            terminated, truncated = self._read(FLAGS, terminated), self._read(FLAGS, truncated)
        if same_step and library.any(done := terminated | truncated):
            (shown, rewards), filler = self._restart(raw, raw_rewards, done, info), library.xp.zeros_like(done)
            if library.host:
                terminated, truncated = terminated.copy(), truncated.copy()
        else:
            self._forget_endings(info)
            columns = self._info_columns(info) if self._info_keys else {}
            result = self._runner.run(_observe, raw, raw_rewards, terminated, truncated, columns)
            shown, rewards, terminated, truncated, filler, last = result
            if not same_step and library.any(last):
                self._end(last, info)
        if self._tally_keys:
            self._drop_tallies(info, info.get("final_info", {}))
        info["filler"] = info["_filler"] = filler
        if self._raw_info:
            self._add_raw(info, raw)
            info["raw_reward"] = library.zero_unless(~filler, self._read(REWARDS, raw_rewards))
            info["_raw_reward"] = self._everyone()
        return self._part.observations.export(shown), rewards, terminated, truncated, info

    def _restart(self, raw: Tree, raw_rewards: Array, done: Array, info: Info) -> tuple[Tree, Array]:
        """`same_step`: the last observations of the episodes that ended go first, then the new ones' first."""
        runner, library = self._runner, self._library
        ending, columns = self._final_info(info), self._info_columns(info)
        if "final_info" in info and self._info_keys:
            final = self._info_columns(ending)
            # A simulator may list only some keys there. Any other that it gives for all envs is then of this step.
            listed = [key for key in self._info_keys if key in ending or f"_{key}" in info]
            columns |= {key: library.where(done, final[key], columns[key]) for key in listed}
        raw = self._read(self._part.raw_observations, raw)
        if (last := self._with_final_observations(raw, done, info)) is None:
            rewards, seen = runner.run(_pay, raw_rewards, columns), True  # one batch has all there is
        else:
            (shown, rewards, *_), seen = runner.run(_observe, last, raw_rewards, done, done, columns), done
            info["final_obs"], info["_final_obs"] = self._final_observations(shown, done), done
            if self._raw_info:
                ending |= {"raw_obs": self._part.raw_observations.export(last), "_raw_obs": done}
        if ended := self._end(done, ending, info):
            self._report_episodes(info, ended)
        info["final_info"], info["_final_info"] = ending, done
        return runner.run(step.start, raw, done, seen), rewards

    def _final_info(self, info: Info) -> Info:
        """Some simulators list a dict or None for each env, as Gymnasium's did before 1.0."""
        if isinstance(final := info.get("final_info", {}), Mapping):
            return {**final}
        return infos.batch([infos.gather({env: own for env, own in enumerate(final) if own})], self._count)

    def _end(self, last: Array, info: Info, *outer: Info) -> Ended | None:
        """None if only lives were lost. `info` is the last one, which may lie in an `outer` one."""
        goes_on = self._read(FLAGS, info[LIFE_LOST]) if LIFE_LOST in info else False
        ended = Ended(*self._runner.run(step.end, last, goes_on))
        if goes_on is not False and self._library.host and not self._library.any(ended.rows):
            return None
        self._require_metrics(ended.rows, [info, *outer])
        self._report_episodes(info, ended)
        if self._recorder:
            self._recorder.add_batch(SOLE_AGENT, info, ended)
        return ended

    def _forget_endings(self, info: Info) -> None:
        """Is given that of each step which restarts no env."""

    def _with_final_observations(self, raw: Tree, done: Array, info: Info) -> Tree:
        """The batch as it was before the envs that ended were reset. None if the env does not say."""
        nest, index = self._part.raw_observations, done.nonzero()[0]
        last = nest.copy(raw)
        nest.put(last, index, nest.read_rows([info["final_obs"][row] for row in index]))
        return last

    def _final_observations(self, shown: Tree, done: Array) -> Tree:
        """As Gymnasium has them: an observation for each env that ended, and None for the others."""
        nest, final = self._part.observations, np.full(self._count, None, object)
        for row in done.nonzero()[0]:
            final[row] = nest.row(shown, row)
        return final

    def _info_columns(self, info: Info) -> Arrays:
        return batched_info_columns(self._library, info, self._info_keys, self._count)

    def _everyone(self) -> Array:
        return self._library.from_numpy(np.ones(self._count, bool))

    def _add_raw(self, info: Info, raw: Tree) -> None:
        nest = self._part.raw_observations
        info["raw_obs"] = nest.export(nest.map(self._library.copy, self._read(nest, raw)))
        info["_raw_obs"] = self._everyone()
