"""Recorded episodes through a pipeline, in the layout that they came in."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from envfactory.arrays import Tree
from envfactory.errors import ConfigError, DataError
from envfactory.pipeline.plan import SOLE_AGENT, Plan, require_samples
from envfactory.pipeline.recorded import layouts
from envfactory.pipeline.recorded.layouts import ACTIONS, NEXT, OBSERVATIONS, REWARDS, Fields, Steps
from envfactory.pipeline.recorded.replay import Replay, reward_together

_FIT_FIRST = "Call fit(episodes), or load a saved pipeline."


def refuse_unmatched_wrappers(plan: Plan) -> None:
    if altering := [spec.path for spec in plan.wrappers_left_to_caller]:
        raise ConfigError(
            f"the dynamics were changed by {', '.join(altering)}, which can't be applied to recorded steps. "
            "If the data was recorded with those wrappers on, pass wrapped=True."
        )


class Dataset:
    """Runs the parts of a dataset. `replay_of` gives an agent's replay, and for `SOLE_AGENT` the pipeline's own."""

    def __init__(self, replay_of: Callable[[Any], Replay], agents: Sequence[Hashable]) -> None:
        self._replay_of, self._agents = replay_of, agents

    def run(self, data: Any, before: Any = None) -> Fields:
        """The data as the policy would have seen it, in the layout that it came in."""
        fields = layouts.fields_of(data)
        parts, earlier = self._parts(fields), {} if before is None else self._parts(layouts.fields_of(before))
        if not earlier.keys() <= parts.keys():
            raise DataError("before must be laid out as the data is, and have no other agents")
        pieces = [_Piece(self._replay_of(agent), part, earlier.get(agent)) for agent, part in parts.items()]
        done = {agent: piece.observed() for agent, piece in zip(parts, pieces, strict=True)}
        paid = {agent: piece for agent, piece in zip(parts, pieces, strict=True) if piece.steps.rewards is not None}
        rewards = reward_together([(piece.replay, piece.steps) for piece in paid.values()])
        for (agent, piece), own in zip(paid.items(), rewards, strict=True):
            done[agent][REWARDS] = own[piece.lead :]
        if SOLE_AGENT in parts:
            flags = [name for name in layouts.EPISODE_FLAGS if fields.get(name) is not None]
            return fields | {name: np.array(fields[name], bool).reshape(-1) for name in flags} | done[SOLE_AGENT]
        if OBSERVATIONS not in fields:
            return {agent: parts[agent] | done[agent] for agent in parts}
        keys = dict.fromkeys(key for own in done.values() for key in own)
        return fields | {key: {agent: own[key] for agent, own in done.items() if key in own} for key in keys}

    def _parts(self, fields: Fields) -> dict[Any, Fields]:
        return layouts.by_agent(fields, self._agents) or {SOLE_AGENT: fields}


class _Piece:
    """One agent's steps with the policy's actions, after `lead` earlier steps that only fill the stages' histories."""

    def __init__(self, replay: Replay, fields: Fields, before: Fields | None) -> None:
        self.replay, self._raw, self.lead = replay, replay.part.raw_observations, 0
        self.steps = self._read(fields, "the data", gives_actions=not replay.learns)
        if not replay.learns:
            running = replay.stages(with_rewards=self.steps.rewards is not None)
            require_samples(running, "transform", _FIT_FIRST)
        if before is not None and self.steps.count:
            self._put_after(self._read(before, "before", gives_actions=False))

    def _read(self, fields: Fields, name: str, gives_actions: bool) -> Steps:
        replay = self.replay
        steps = layouts.read_steps(fields, self._raw, replay.raw_actions, replay.lineup.info_keys)
        for key, values in ((ACTIONS, steps.actions), (REWARDS, steps.rewards)):
            if values is None and (needy := replay.showing(key)):
                raise DataError(f"{needy[0]} shows the last of the {key}, which {name} lacks. Add them.")
        wanted, fits = gives_actions or bool(replay.showing(ACTIONS)), replay.learns and replay.fitted
        if fits and steps.actions is None:
            raise DataError(f"{replay.fitted[0].path} is fitted to the {ACTIONS}, which {name} lacks. Add them.")
        if steps.actions is None or not (wanted or fits):
            steps.actions = None
            return steps
        if not replay.learns:
            require_samples(replay.fitted, "transform", _FIT_FIRST)
        steps.actions = (
            replay.invert(steps.actions, steps.count, wanted) if steps.count else replay.part.actions.zeros(0)
        )
        return steps

    def _put_after(self, earlier: Steps) -> None:
        steps, raw, actions = self.steps, self._raw, self.replay.part.actions
        kept = np.arange(np.flatnonzero(earlier.ends).max(initial=-1) + 1, earlier.count)  # of the same episode
        self.lead = lead = len(kept)

        def joined(theirs: np.ndarray | None, ours: np.ndarray) -> np.ndarray:
            return np.concatenate([np.zeros(lead, ours.dtype) if theirs is None else theirs[kept], ours])

        steps.observations = raw.concatenate([raw.take(earlier.observations, kept), steps.observations])
        if steps.following is not None:
            steps.following = raw.concatenate([raw.take(steps.observations, slice(1, lead + 1)), steps.following])
        if steps.actions is not None:
            theirs = actions.zeros(lead) if earlier.actions is None else actions.take(earlier.actions, kept)
            steps.actions = actions.concatenate([theirs, steps.actions])
        if steps.rewards is not None:
            steps.rewards = joined(earlier.rewards, steps.rewards)
        steps.info = {key: joined(earlier.info.get(key), column) for key, column in steps.info.items()}
        steps.count, steps.ends = steps.count + lead, joined(None, steps.ends)

    def observed(self) -> Fields:
        """Its observations, and its actions if it has them."""
        steps, part, own = self.steps, self.replay.part, slice(self.lead, None)
        seen = zip((OBSERVATIONS, NEXT), self._observe(), strict=True)
        done = {key: part.observations.export(part.observations.take(x, own)) for key, x in seen if x is not None}
        if steps.actions is not None:
            done[ACTIONS] = part.actions.take(steps.actions, own)
        return done

    def _observe(self) -> tuple[Tree, Tree]:
        """The observations, and the following ones if there are any."""
        steps, replay, raw, shown = self.steps, self.replay, self._raw, self.replay.part.observations
        starts, count = steps.starts, steps.count
        stops = np.append(starts[1:], count)[:count] - 1  # each episode's last step
        history = replay.needing_history(with_rewards=False)
        if steps.following is None:
            leading = np.delete(np.arange(count), stops) if history and not steps.has_last else slice(None)
            return self._run(steps.observations, starts, leading), None
        if steps.has_last or history:
            self._refuse_jumps(history[0] if history else "an episode")
        if steps.has_last:
            seen = self._run(steps.observations, starts, slice(None))
            return seen, shown.copy(shown.take(seen, slice(1, None)))
        if not (history and count):  # fitting counts each observation once
            following = raw.take(steps.following, stops) if replay.learns else steps.following
            return replay.observe(steps.observations, starts), replay.observe(following, starts)
        # Each episode's last observation goes in after its steps.
        episodes = np.arange(len(starts))
        places, whole = np.arange(count) + np.repeat(episodes, stops + 1 - starts), raw.zeros(count + len(starts))
        raw.put(whole, places, steps.observations)
        raw.put(whole, stops + episodes + 1, raw.take(steps.following, stops))
        seen = self._run(whole, starts + episodes, slice(None))
        return shown.take(seen, places), shown.take(seen, places + 1)

    def _run(self, observations: Tree, starts: np.ndarray, leading: np.ndarray | slice) -> Tree:
        """`leading` are the steps that lead to one of these observations."""
        steps, nest = self.steps, self.replay.part.actions
        actions = None if steps.actions is None else nest.take(steps.actions, leading)
        return self.replay.observe(
            observations, starts, actions, None if steps.rewards is None else steps.rewards[leading]
        )

    def _refuse_jumps(self, who: str) -> None:
        steps = self.steps
        for now, following in zip(self._raw.split(steps.observations), self._raw.split(steps.following), strict=True):
            later = now[1:]
            earlier = following[: len(later)]
            differs = ((later != earlier) & (later == later)).any(axis=tuple(range(1, later.ndim)))
            if (jumps := differs & ~steps.ends[: len(later)]).any():
                step = int(jumps.argmax()) - self.lead
                raise DataError(
                    f"{who} needs steps in order, but {NEXT}[{step}] is not {OBSERVATIONS}[{step + 1}], and no "
                    "episode is said to end there. If one does, give timeouts that say so."
                )
