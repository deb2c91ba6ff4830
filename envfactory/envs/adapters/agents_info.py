"""The `info` of a vector env of many agents: reading its backend's, and laying it out for the caller."""

from collections.abc import Collection
from typing import Any

import numpy as np

from envfactory.arrays import Array, Arrays
from envfactory.envs.adapters.agents_layout import ByAgent, Info, blank
from envfactory.envs.adapters.vector_base import batched_info_columns
from envfactory.envs.backends.agents import INFOS
from envfactory.envs.shared_info import shared_info
from envfactory.pipeline.lineup import Lineup
from envfactory.spaces.structure import ACTION_MASK

_GAVE_MASK = f"_{ACTION_MASK}"


class AgentsInfo:
    """Its methods take a backend's `info`, or the `final_info` in it."""

    def __init__(self, lineup: Lineup, layout: ByAgent, hidden: Collection[str]) -> None:
        self._lineup, self._library, self._spans, self._hidden = lineup, lineup.library, layout.spans, hidden
        self._backends_keys = {*self._spans, *(f"_{agent}" for agent in self._spans)}
        self._known: dict[Any, Info] = {agent: {} for agent in self._spans}  # each entry that an agent's has had
        self._masks: dict[Any, Info] = {}  # the legal moves that each agent was last shown

    def heard(self, info: Info) -> dict[Any, Info]:
        """What holds for each agent: its own entries, and those of no agent."""
        given = info.get(INFOS, {})
        shared = shared_info(given, self._backends_keys)
        return {agent: shared | given.get(agent, {}) for agent in self._spans}

    def columns(self, info: Info) -> Arrays:
        """What stages and metrics read, by row. An entry of no agent stands in where an agent has none."""
        library, keys, count = self._library, self._lineup.info_keys, self._lineup.num_envs
        if not keys:
            return {}
        given, xp = info.get(INFOS, {}), library.xp
        each = [batched_info_columns(library, given.get(one, {}), keys, count) for one in self._lineup.agents]
        shared = shared_info(given, self._backends_keys)
        common, columns = batched_info_columns(library, shared, keys, count), {}
        for key in keys:
            columns[key] = own = xp.concat([one[key] for one in each])
            if key in shared:
                columns[key] = xp.where(xp.isnan(own), xp.concat([common[key]] * len(each)), own)
        return common | each[0] | columns

    def of_no_agent(self, info: Info) -> Info:
        given = info.get(INFOS, {})
        return {key: value for key, value in given.items() if not (key in self._backends_keys or key in self._hidden)}

    def by_agent(self, info: Info, active: Array, reset: np.ndarray | None = None) -> dict[Any, Info]:
        """`active` has a flag for each row. Where only some envs were `reset`, the others keep their legal moves."""
        given, found = info.get(INFOS, {}), {}
        for agent, span in self._spans.items():
            own = {key: value for key, value in given.get(agent, {}).items() if key not in self._hidden}
            if ACTION_MASK in own:
                own[ACTION_MASK] = _as_array(own[ACTION_MASK])
            if own:
                self._known[agent] |= own
            elif self._known[agent] and not self._library.any(active[span]):
                own = blank(self._library, self._known[agent])  # it is out of every game, and keeps its keys
            if reset is not None and not reset.all() and (before := self._masks.get(agent)):
                own |= self._with_earlier_masks(own, before, reset)
            self._masks[agent] = self._copy_of_masks(own)
            self._lineup.plan.group_of(agent).mask_moves(own, (self._lineup.num_envs,))
            found[agent] = own
        return found

    def _copy_of_masks(self, own: Info) -> Info:
        """A simulator that steps many games gives every env's masks in a reset, and marks none."""
        if _GAVE_MASK in own and isinstance(own[ACTION_MASK], np.ndarray):
            return {key: own[key].copy() for key in (ACTION_MASK, _GAVE_MASK)}
        return {}

    def _with_earlier_masks(self, own: Info, before: Info, reset: np.ndarray) -> Info:
        now = own if ACTION_MASK in own else blank(self._library, before)
        return {key: self._library.where(reset, now[key], old) for key, old in before.items()}


def _as_array(masks: Any) -> Any:
    """A backend batches the masks that an env gave as lists as objects, with None where it gave none."""
    if not (isinstance(masks, np.ndarray) and masks.dtype == object and masks.ndim == 1):
        return masks
    like = next((mask for mask in masks if mask is not None), None)
    if not (isinstance(like, list | tuple) and all(map(np.isscalar, like))):
        return masks
    return np.array([[0] * len(like) if mask is None else mask for mask in masks], np.int8)
