"""How a vector env lays out the rows of many agents: in dicts by agent, or stacked as `(envs, agents, ...)`."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from envfactory.arrays import Array, Library, Tree
from envfactory.compiler import trees
from envfactory.envs.adapters.vector_base import read_batch
from envfactory.envs.simulators import agreement
from envfactory.errors import ConfigError, DataError
from envfactory.pipeline.lineup import Lineup
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.step import Batches
from envfactory.spaces.encoding import digest
from envfactory.spaces.nest import Nest, nest_of
from envfactory.spaces.structure import ACTION_MASK, Space, describe, dict_space

Info = dict[Any, Any]


class ByAgent:
    """`agent_layout: dict`. A `kind` names the nest of a `Part` that some batches are of."""

    def __init__(self, lineup: Lineup) -> None:
        self._lineup, self._library, self._count = lineup, lineup.library, lineup.num_envs
        self._places = lineup.plan.places
        rows = {agent: row for row, agent in enumerate(lineup.agents)}
        self.spans = {
            agent: slice(rows[agent] * self._count, (rows[agent] + 1) * self._count) for agent in self._places
        }

    @staticmethod
    def spaces(plan: Plan) -> tuple[Space, Space]:
        """Of one env's observations and actions."""
        groups = {agent: plan.group_of(agent) for agent in plan.places}
        observations = dict_space({agent: group.observation_space for agent, group in groups.items()})
        return observations, dict_space({agent: group.action_space for agent, group in groups.items()})

    def gathered(self, values: Tree, kind: str = "raw_observations") -> Batches:
        """From a backend's tuple by agent."""
        batches = []
        for part in self._lineup.parts:
            nest = getattr(part, kind)
            each = [read_batch(self._library, self._count, nest, values[self._places[one]]) for one in part.agents]
            batches.append(self._joined(nest, each))
        return tuple(batches)

    def dealt(self, batches: Batches, kind: str) -> dict[Any, Tree]:
        found, count = {}, self._count
        for part, batch in zip(self._lineup.parts, batches, strict=True):
            nest = getattr(part, kind)
            for place, agent in enumerate(part.agents):
                found[agent] = nest.export(nest.take(batch, slice(place * count, (place + 1) * count)))
        return {agent: found[agent] for agent in self._places}

    def rows(self, values: Array) -> Tree:
        return {agent: values[span] for agent, span in self.spans.items()}

    def observations(self, shown: Batches) -> Tree:
        return self.dealt(shown, "observations")

    def actions(self, actions: Tree, playing: Array) -> Batches:
        given = []
        for agent, span in self.spans.items():
            if agent in actions:
                given.append(actions[agent])
            elif self._library.any(playing[span]):
                raise DataError(f"there is no action for {agent}, which is present")
            else:
                given.append(nest_of(self._lineup.plan.group_of(agent).action_space).zeros(self._count))
        return self.gathered(given, "actions")

    def infos(self, by_agent: dict[Any, Info], others: Info, taken: Container[str] = ()) -> Info:
        """`others` are the entries of no agent. `taken` are the keys that the adapter will add."""
        return by_agent | {_beside(key, taken): value for key, value in others.items()}

    def mask_moves(self, observations: Tree, info: Info, acting: Array) -> None:
        """Where the env gave no mask to an agent that is out, it has one legal move and not none."""
        for agent, span in self.spans.items():
            if (given := info[agent].get(f"_{ACTION_MASK}")) is not None:
                space = self._lineup.plan.group_of(agent).action_space
                info[agent][ACTION_MASK] = self._one_move_unless(given | acting[span], info[agent][ACTION_MASK], space)

    def _one_move_unless(self, rows: Array, mask: Array, space: Space) -> Array:
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return mask
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        if getattr(mask, "shape", ())[rows.ndim :] != (sum(sizes),):  # as with a tuple of masks
            return mask
        first = self._library.constant(np.concatenate([np.arange(size) == 0 for size in sizes]))
        return self._library.xp.where(rows[..., None], mask, self._library.xp.astype(first, mask.dtype))

    def _joined(self, nest: Nest, batches: Sequence[Tree]) -> Tree:
        return nest.join([self._library.xp.concat(column) for column in zip(*map(nest.split, batches), strict=True)])


class Stacked(ByAgent):
    """`agent_layout: stacked`."""

    def __init__(self, lineup: Lineup) -> None:
        super().__init__(lineup)
        rows = np.arange(lineup.count)
        self._stacking = np.stack([rows[span] for span in self.spans.values()], axis=1)
        self._unstacking = np.argsort(self._stacking, axis=None)
        self._actions = nest_of(self.spaces(lineup.plan)[1], "action")
        self._moves, self._allowed = lineup.plan.groups[0].action_space, None
        if isinstance(self._moves, spaces.Discrete):  # all moves, but for those that `pad` added
            every = np.ones(self._moves.n, np.int8)
            masks = [lineup.plan.group_of(one).info_mask for one in self._places]
            self._allowed = np.array([every if mask is None else mask for mask in masks])

    @staticmethod
    def spaces(plan: Plan) -> tuple[Space, Space]:
        observations, actions = Stacked.agent_spaces(plan)
        return batch_space(observations, len(plan.places)), batch_space(actions, len(plan.places))

    @staticmethod
    def agent_spaces(plan: Plan) -> tuple[Space, Space]:
        """What every agent has. Observations may differ in their bounds."""
        first = plan.groups[0]
        for group in plan.groups[1:]:
            for kind, form, fix in (("observation", agreement.layout, "filters"), ("action", digest, "actions")):
                ours, theirs = getattr(first, f"{kind}_space"), getattr(group, f"{kind}_space")
                if form(ours) != form(theirs):
                    raise ConfigError(
                        f"agent_layout is stacked, but the {kind}s of {first.name} are {describe(ours)}, and those of "
                        f"{group.name} are {describe(theirs)}. Make them alike with {fix}.pad={{}}, or use dict."
                    )
        if any(leaf.shape is None for leaf in nest_of(first.observation_space).leaves):
            raise ConfigError(
                "agent_layout is stacked, but the observations are not all arrays. Select those that are."
            )
        return agreement.widest([group.observation_space for group in plan.groups]), first.action_space

    def rows(self, values: Array) -> Array:
        return self._taken(values, self._stacking)

    def observations(self, shown: Batches) -> Tree:
        nest = self._lineup.parts[0].observations
        return nest.map(self.rows, self._joined(nest, shown) if shown[1:] else shown[0])

    def actions(self, actions: Tree, playing: Array) -> Batches:
        def as_rows(leaf: Array) -> Array:
            return self._taken(leaf.reshape(-1, *leaf.shape[2:]), self._unstacking)

        rows = self._actions.map(as_rows, read_batch(self._library, self._count, self._actions, actions))
        return tuple(self._actions.take(rows, part.span) for part in self._lineup.parts)

    def _taken(self, values: Array, rows: np.ndarray) -> Array:
        return values.take(rows, axis=0) if self._library.host else values[self._library.constant(rows)]

    def infos(self, by_agent: dict[Any, Info], others: Info, taken: Container[str] = ()) -> Info:
        stacked = self._stacked([*by_agent.values()]) if any(by_agent.values()) else {}
        shared = {_beside(key, stacked): value for key, value in others.items()}
        return {_beside(key, taken): value for key, value in (stacked | shared).items()}

    def _stacked(self, values: list[Any]) -> Any:
        """Each agent's entry of `info`, or None. Those that differ in their shapes stay a dict by agent."""
        given = [value for value in values if value is not None]
        if all(isinstance(value, dict) for value in given):
            keys = dict.fromkeys(key for value in given for key in value)
            return {key: self._stacked([(value or {}).get(key) for value in values]) for key in keys}
        if len(shapes := {getattr(value, "shape", None) for value in given}) > 1 or None in shapes:
            return dict(zip(self._places, values, strict=True))
        filler = blank(self._library, given[0]) if len(given) < len(values) else None
        return self._library.xp.stack([filler if value is None else value for value in values], axis=1)

    def mask_moves(self, observations: Tree, info: Info, acting: Array) -> None:
        """Every agent has a mask if it chooses among moves, and one that is out has one legal move."""
        library, given = self._library, info.pop(f"_{ACTION_MASK}", None)
        if in_observation := isinstance(observations, dict) and ACTION_MASK in observations:
            info[ACTION_MASK] = library.copy(observations[ACTION_MASK])
        elif self._allowed is not None and given is not None:
            info[ACTION_MASK] = library.xp.where(given[..., None], info[ACTION_MASK], library.constant(self._allowed))
        elif self._allowed is not None and ACTION_MASK not in info:
            info[ACTION_MASK] = library.xp.broadcast_to(
                library.constant(self._allowed), (self._count, *self._allowed.shape)
            )
        if ACTION_MASK in info:
            info[ACTION_MASK] = self._one_move_unless(self.rows(acting), info[ACTION_MASK], self._moves)
            if in_observation:
                observations[ACTION_MASK] = library.copy(info[ACTION_MASK])


LAYOUTS: dict[str, type[ByAgent]] = {"dict": ByAgent, "stacked": Stacked}


def blank(library: Library, entry: Tree) -> Tree:
    """An entry of `info` as it is when no env gives it."""
    return trees.mapped(lambda x: np.full_like(x, None) if x.dtype == object else library.xp.zeros_like(x), entry)


def _beside(key: Any, taken: Container[str]) -> Any:
    """The env's own entry makes room for ours. So does its mask."""
    name = key.removeprefix("_") if isinstance(key, str) else key
    return key.replace(name, f"env_{name}") if name in taken else key
