"""Recorded episodes through a pipeline, in the layout that they came in."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from envfactory.arrays import Tree
from envfactory.errors import ConfigError, DataError
from envfactory.pipeline.plan import SOLE_AGENT, Plan, require_samples
from envfactory.pipeline.recorded import layouts
from envfactory.pipeline.recorded.chunks import Chunks, repeated_actions
from envfactory.pipeline.recorded.layouts import Steps
from envfactory.pipeline.recorded.names import (
    ACTIONS,
    END_FLAGS,
    EPISODE_FLAGS,
    NEXT,
    OBSERVATIONS,
    REWARDS,
    Fields,
    Names,
    spelling,
)
from envfactory.pipeline.recorded.order import check_order, check_start
from envfactory.pipeline.recorded.replay import Replay, reward_together
from envfactory.stages.spec import Spec

_FIT_FIRST = "Call fit(episodes), or load a saved pipeline."


def chunk_to_apply(plan: Plan) -> Spec | None:
    """For data that was recorded with no wrappers. Any other that changes the steps is refused."""
    if altering := [spec.path for spec in plan.wrappers_left_to_caller if spec is not plan.chunk]:
        raise ConfigError(
            f"the dynamics were changed by {', '.join(altering)}, which can't be applied to recorded steps. "
            "If the data was recorded with those wrappers on, pass wrapped=True."
        )
    return plan.chunk


class Dataset:
    """Runs the parts of a dataset. `replay_of` gives an agent's replay, and for `SOLE_AGENT` the pipeline's own."""

    def __init__(self, replay_of: Callable[[Any], Replay], agents: Sequence[Hashable], chunk: Spec | None) -> None:
        self._replay_of, self._agents, self._chunk = replay_of, agents, chunk

    def run(self, data: Any, before: Any = None) -> Fields:
        """The data as the policy would have seen it, in the layout that it came in."""
        fields = layouts.fields_of(data)
        parts, earlier = self._parts(fields), {} if before is None else self._parts(layouts.fields_of(before))
        if not earlier.keys() <= parts.keys():
            raise DataError("before must be laid out as the data is, and have no other agents")
        pieces = {
            agent: _Piece(self._replay_of(agent), part, earlier.get(agent), self._chunk)
            for agent, part in parts.items()
        }
        done = {agent: piece.observed() for agent, piece in pieces.items()}
        paid = {agent: piece for agent, piece in pieces.items() if piece.steps.rewards is not None}
        rewards = reward_together([(piece.replay, piece.steps) for piece in paid.values()])
        for (agent, piece), column in zip(paid.items(), rewards, strict=True):
            done[agent][REWARDS] = column[piece.own]
        done = {agent: one.names.restored(done[agent], one.replay.part.observations) for agent, one in pieces.items()}
        if SOLE_AGENT in parts:
            flags = [name for name in EPISODE_FLAGS if fields.get(name) is not None]
            return done[SOLE_AGENT] | {name: np.array(done[SOLE_AGENT][name], bool).reshape(-1) for name in flags}
        if not spelling(fields, OBSERVATIONS):
            return done
        new: Fields = {}
        for agent, own in done.items():
            for key in (key for key, values in own.items() if values is not parts[agent].get(key)):
                new.setdefault(key, {})[agent] = own[key]
        return fields | new

    def _parts(self, fields: Fields) -> dict[Any, Fields]:
        return layouts.by_agent(fields, self._agents) or {SOLE_AGENT: fields}


class _Piece:
    """One agent's steps with the policy's actions, after `lead` earlier steps that only fill the stages' histories.

    Attributes:
        own: Where the steps that were given stand among `steps`.
    """

    def __init__(self, replay: Replay, fields: Fields, before: Fields | None, chunk: Spec | None) -> None:
        self.replay, self._raw, self.lead, self._chunk = replay, replay.part.raw_observations, 0, chunk
        self.names, self._chunks = Names(fields, self._raw), None
        self._needy = next(iter(replay.needing_history(with_rewards=False)), None)
        self.steps = steps = self._read(self.names, "the data")
        earlier = self._read(Names(before, self._raw), "before") if before is not None and steps.count else None
        if self._needy and steps.count:
            check_start(steps, earlier, self._needy)
        if not replay.learns:
            running = replay.stages(with_rewards=steps.rewards is not None)
            require_samples(running + (replay.fitted if steps.actions is not None else []), "transform", _FIT_FIRST)
        elif replay.fitted and steps.actions is None:
            raise DataError(f"{replay.fitted[0].path} is fitted to the {ACTIONS}, which the data lacks. Add them.")
        elif replay.fitted and steps.count:
            replay.fit(steps.actions, steps.count)
        if earlier:
            self._put_after(earlier)
        self.own: slice | np.ndarray = slice(self.lead, None)
        self._single, actions = steps, replay.part.actions
        if chunk and steps.count:
            self._chunks = Chunks(steps, chunk.params["size"])
            self.steps = self._chunks.of(steps, self._raw, replay.part.raw_actions)
            self.own = self._chunks.places[self.own]
        if self.steps.actions is not None and (not replay.learns or replay.showing(ACTIONS)):
            self.steps.actions = replay.invert(self.steps.actions) if steps.count else actions.zeros(0)
        else:
            self.steps.actions = None

    def _read(self, names: Names, name: str) -> Steps:
        replay, fields, actions = self.replay, names.fields, self.replay.raw_actions
        if self._chunk and actions and fields.get(ACTIONS) is not None:
            fields = fields | {ACTIONS: repeated_actions(actions, fields[ACTIONS], self._chunk)}
        steps = layouts.read_steps(fields, self._raw, actions, replay.lineup.info_keys)
        for key, values in ((ACTIONS, steps.actions), (REWARDS, steps.rewards)):
            if values is None and (needy := replay.showing(key)):
                raise DataError(f"{needy[0]} shows the last of the {key}, which {name} lacks. Add them.")
        who = self._needy or (self._chunk.path if self._chunk else "an episode" if steps.has_last else None)
        check_order(steps, self._raw, who, names.are_ours)
        return steps

    def _put_after(self, earlier: Steps) -> None:
        steps, raw, actions = self.steps, self._raw, self.replay.part.raw_actions
        shared = steps.numbers.keys() & earlier.numbers.keys()
        seam = {key: np.append(earlier.numbers[key][-1:], steps.numbers[key][0]) for key in shared}
        if layouts.ends_by_number(seam).any():
            return
        kept = np.arange(np.flatnonzero(earlier.ends).max(initial=-1) + 1, earlier.count)  # of the same episode
        self.lead = lead = len(kept)

        def joined(theirs: np.ndarray | None, ours: np.ndarray) -> np.ndarray:
            return np.concatenate([np.zeros(lead, ours.dtype) if theirs is None else theirs[kept], ours])

        steps.observations = raw.concatenate([raw.take(earlier.observations, kept), steps.observations])
        if steps.following is not None:
            steps.following = raw.concatenate([raw.take(steps.observations, slice(1, lead + 1)), steps.following])
        if steps.actions is not None:
            unseen = actions.take(steps.actions, np.zeros(lead, int))  # no stage shows them, but they must be possible
            theirs = unseen if earlier.actions is None else actions.take(earlier.actions, kept)
            steps.actions = actions.concatenate([theirs, steps.actions])
        if steps.rewards is not None:
            steps.rewards = joined(earlier.rewards, steps.rewards)
        steps.info = {key: joined(earlier.info.get(key), column) for key, column in steps.info.items()}
        steps.count, steps.ends = steps.count + lead, joined(None, steps.ends)

    def observed(self) -> Fields:
        """Its observations, and its actions if it has them."""
        steps, part, own = self.steps, self.replay.part, self.own
        seen, following = self._observe()
        done = {OBSERVATIONS: part.observations.take(seen, own)}
        if self._single.following is not None:
            done[NEXT] = part.observations.take(following, own)
        if self._chunks and self._single.has_last:  # as it is after the chunks from the episode's start
            last = part.observations.take(following, steps.stops[:1])
            done[OBSERVATIONS] = part.observations.concatenate([done[OBSERVATIONS], last])
        done = {key: part.observations.export(values) for key, values in done.items()}
        if steps.actions is not None:
            done[ACTIONS] = part.actions.take(steps.actions, own)
        return done | self._of_chunks(self._chunks) if self._chunks else done

    def _of_chunks(self, chunks: Chunks) -> Fields:
        """A flag is true for each chunk that has a step where it is."""
        done, fields = {}, self.names.fields
        for name in (name for name in END_FLAGS if fields.get(name) is not None):
            done[name] = chunks.summed(np.append(np.zeros(self.lead), fields[name]))[self.lead :] > 0
        if (actions := spelling(self.names.given, ACTIONS)) and self.replay.raw_actions:
            done[f"{actions}_is_pad"] = chunks.is_pad[self.lead :]
        return done

    def _observe(self) -> tuple[Tree, Tree]:
        """The observations, and the following ones if there are any."""
        steps, replay, raw, shown = self.steps, self.replay, self._raw, self.replay.part.observations
        starts, stops, count = steps.starts, steps.stops, steps.count
        history = replay.needing_history(with_rewards=False)
        if steps.following is None:
            leading = np.delete(np.arange(count), stops) if history and not steps.has_last else slice(None)
            return self._run(steps.observations, starts, leading), None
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
