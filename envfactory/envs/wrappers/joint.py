"""Wrappers for a joint env: one `gymnasium.Env` that holds many agents, along an axis or in a Tuple.

The functions that they hand to Gymnasium's wrappers are no closures, so that an env can be pickled.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation

from envfactory.errors import ConfigError
from envfactory.imports import require
from envfactory.spaces.nest import Nest, nest_of
from envfactory.spaces.structure import (
    ACTION_MASK,
    Space,
    bounds,
    box,
    compose,
    describe,
    dict_space,
    is_array,
    rearranged,
    struct,
)
from envfactory.stages.params import param
from envfactory.stages.selection import find_keys
from envfactory.stages.wrapper import Site, Wrapper

Move = Callable[[np.ndarray], np.ndarray]


class _Joint(Wrapper):
    n_agents: int | None = param("by default the metadata's `n_agents`, else its `n_actors`", default=None, least=1)

    alters_steps = True

    def count_agents(self, env: gym.Env) -> int:
        count = self.n_agents or env.metadata.get("n_agents") or env.metadata.get("n_actors")
        if not count:
            raise ConfigError(
                f"the number of agents is missing: n_agents is null, and the env's metadata has only "
                f"{sorted(env.metadata)}, with no n_agents or n_actors. Set this wrapper's n_agents."
            )
        return int(count)

    def counted(self, wrapped: gym.Wrapper, count: int) -> gym.Wrapper:
        """Tell the wrappers further out the count that this one used."""
        wrapped.metadata = {**wrapped.metadata, "n_agents": count}
        return wrapped


def _entries(env: gym.Env) -> dict[str, Space]:
    space = env.observation_space
    if not isinstance(space, spaces.Dict) or not all(map(is_array, space.spaces.values())):
        raise ConfigError(f"needs a Dict of arrays, but the observation is {describe(space)}. Remove the wrapper.")
    return dict(space.spaces)


def _need_agent_axes(key: str, leaf: Space, count: int, axes: int = 1) -> None:
    if leaf.shape[:axes] != (count,) * axes:
        wanted = ", ".join([str(count)] * axes)
        raise ConfigError(f"{key} has shape {leaf.shape}, but with {count} agents it must start with ({wanted}).")


class SplitObservations(_Joint, family="wrapper", name="split_observations"):
    """Give every entry an agent axis, from each agent's point of view.

    With n agents, an `own` entry `k` of shape (n, d) gives `k_self`, (n, d), and `k` becomes the others,
    (n, n-1, d): agent i sees i-1, i-2, ... (mod n). A `pairwise` entry, (n, n, ...), has row i reordered in the
    same way. `copy` entries, and unlisted ones with `mask` in their name, pass through. Any other is repeated n times.
    """

    own: tuple[str, ...] = param("entries with one row for each agent", default=())
    copy: tuple[str, ...] = param("entries to pass through", default=())
    pairwise: tuple[str, ...] = param("entries with one element for each pair of agents", default=())

    def wrap(self, env: gym.Env, site: Site) -> Any:
        count, entries = self.count_agents(env), _entries(env)
        listed = [*self.own, *self.copy, *self.pairwise]
        find_keys(env.observation_space, listed, "own, copy or pairwise")
        if repeated := {key for key in listed if listed.count(key) > 1}:
            raise ConfigError(f"{', '.join(sorted(repeated))} is listed twice. Give each entry one role.")
        if ACTION_MASK in (*self.own, *self.pairwise):
            raise ConfigError(
                f"each agent needs its own row of {ACTION_MASK} as it is. Take it out of own and pairwise."
            )
        agents = np.arange(count)[:, None]
        others = (agents - np.arange(1, count)) % count
        moves: dict[str, tuple[str, Move]] = {}
        for key, leaf in entries.items():
            if key in self.own:
                _need_agent_axes(key, leaf, count)
                if f"{key}_self" in entries:
                    raise ConfigError(f"the observation already has {key}_self. Take {key} out of own.")
                moves[f"{key}_self"], moves[key] = (key, np.array), (key, itemgetter(others))
            elif key in self.pairwise:
                _need_agent_axes(key, leaf, count, axes=2)
                moves[key] = key, itemgetter((agents, others))
            elif key in self.copy or "mask" in key:
                moves[key] = key, np.array
            else:
                moves[key] = key, partial(_repeated, count)
        space = spaces.Dict({name: rearranged(entries[key], move) for name, (key, move) in moves.items()})
        return self.counted(TransformObservation(env, partial(_moved, moves), space), count)


def _repeated(count: int, value: np.ndarray) -> np.ndarray:
    return np.repeat(value[None], count, axis=0)


def _moved(moves: dict[str, tuple[str, Move]], observation: Any) -> dict[str, np.ndarray]:
    return {name: move(np.asarray(observation[key])) for name, (key, move) in moves.items()}


class SelectKeys(Wrapper, family="wrapper", name="select_keys"):
    """Join the `k_self` of each `own` key, sorted, into `observation_self`, and keep the `other` entries.

    With `flatten`, the `other` entries, sorted, are flattened for each agent and joined after them. An `action_mask`
    is always kept as an entry.
    """

    own: tuple[str, ...] = param("keys that `split_observations` split")
    other: tuple[str, ...] = param("entries to keep", default=())
    flatten: bool = param("join the other entries too", default=False)

    alters_steps = True

    def wrap(self, env: gym.Env, site: Site) -> Any:
        entries = _entries(env)
        own = find_keys(env.observation_space, [f"{key}_self" for key in sorted(self.own)], "own")
        other = find_keys(env.observation_space, sorted(self.other), "other")
        joined, kept = (own + other, []) if self.flatten else (own, other)
        if ACTION_MASK in entries and ACTION_MASK not in kept:
            kept = [*kept, ACTION_MASK]
        if not joined:
            raise ConfigError("own is [], which leaves observation_self empty. Name at least one key.")
        count = (*entries[joined[0]].shape, 1)[0]
        for key in joined:
            _need_agent_axes(key, entries[key], count)
        dtype = np.result_type(*(entries[key].dtype for key in joined))
        join = partial(_side_by_side, joined, count, dtype)
        low, high = (join({key: bounds(entries[key])[end] for key in joined}) for end in (0, 1))
        space = spaces.Dict({"observation_self": box(low, high, dtype)} | {key: entries[key] for key in kept})
        return TransformObservation(env, partial(_selected, join, kept), space)


def _side_by_side(keys: list[str], count: int, dtype: np.dtype, parts: Any) -> np.ndarray:
    return np.concatenate([np.reshape(parts[key], (count, -1)) for key in keys], axis=1).astype(dtype)


def _selected(join: Callable[[Any], np.ndarray], kept: list[str], observation: Any) -> dict[str, np.ndarray]:
    return {"observation_self": join(observation)} | {key: observation[key] for key in kept}


class SplitActions(_Joint, family="wrapper", name="split_actions"):
    """Turn a flat Box action into `{key: n Boxes of equal size}`."""

    key: str = param("the name of the entry", default="action_movement")

    def wrap(self, env: gym.Env, site: Site) -> Any:
        count, space = self.count_agents(env), env.action_space
        if not isinstance(space, spaces.Box) or len(space.shape) != 1:
            raise ConfigError(f"needs a flat Box, but the action is {describe(space)}. Try join_actions before it.")
        if space.shape[0] % count:
            raise ConfigError(
                f"an action of size {space.shape[0]} does not divide among {count} agents. Check n_agents."
            )
        parts = map(partial(box, dtype=space.dtype), np.split(space.low, count), np.split(space.high, count))
        split = dict_space({self.key: spaces.Tuple(parts)})
        return self.counted(TransformAction(env, self._joined, split), count)

    def _joined(self, action: Any) -> np.ndarray:
        return np.concatenate(action[self.key])


class JoinActions(Wrapper, family="wrapper", name="join_actions"):
    """Turn a Tuple of Boxes, equal or not, into one flat Box."""

    alters_steps = True

    def wrap(self, env: gym.Env, site: Site) -> Any:
        space = env.action_space
        parts: Any = space.spaces if isinstance(space, spaces.Tuple) else ()
        if not parts or not all(isinstance(part, spaces.Box) for part in parts):
            raise ConfigError(f"needs a Tuple of Boxes, but the action is {describe(space)}. Remove the wrapper.")
        cuts = np.cumsum([part.low.size for part in parts])[:-1]
        low, high = (np.concatenate([bounds(part)[end].ravel() for part in parts]) for end in (0, 1))
        return TransformAction(env, partial(_cut, cuts, parts), box(low, high, low.dtype))


def _cut(cuts: np.ndarray, parts: Sequence[spaces.Box], action: Any) -> tuple[np.ndarray, ...]:
    pieces = zip(np.split(np.asarray(action), cuts), parts, strict=True)
    return tuple(piece.reshape(part.shape).astype(part.dtype) for piece, part in pieces)


class ToAgents(_Joint, family="wrapper", name="to_agents"):
    """Turn a joint env into a `ParallelEnv` with agents `agent_0`, `agent_1`, ...

    Agent i observes element i of a Tuple, or row i of every entry of a Dict. The action must be a Tuple with an
    element for each agent, or a Dict of such Tuples. The reward, each of the two flags and an `action_mask` in `info`
    are one for all or one for each. An agent leaves at its flag, and from then on its action is zeros, held within the
    bounds.
    """

    def wrap(self, env: gym.Env, site: Site) -> Any:
        require("pettingzoo")
        from envfactory.envs.wrappers._joint_as_parallel import JointAsParallel

        observation_spaces, split = self._observations(env)
        count = len(observation_spaces)
        shape = struct(env.action_space)
        tuples = shape if isinstance(shape, dict) else {None: shape}
        if not all(isinstance(entry, tuple) and len(entry) == count for entry in tuples.values()):
            raise ConfigError(
                f"the action, {describe(env.action_space)}, does not divide among {count} agents. "
                f"It must be a Tuple of {count}, or a Dict of such Tuples; split_actions makes one from a flat Box."
            )

        def action_space(place: int) -> Space:
            return compose(shape[place] if None in tuples else {key: entry[place] for key, entry in tuples.items()})

        join: Callable[[list], Any] = tuple if None in tuples else partial(_by_key, list(tuples))
        return JointAsParallel(env, observation_spaces, [*map(action_space, range(count))], split, join)

    def _observations(self, env: gym.Env) -> tuple[list[Space], Callable[[Any], Sequence[Any]]]:
        """Each agent's observation space, and what parts the env's observation among them."""
        space = env.observation_space
        if isinstance(space, spaces.Tuple):
            if self.n_agents not in (None, len(space)):
                raise ConfigError(
                    f"n_agents is {self.n_agents}, but the observation has {len(space)}. Remove n_agents."
                )
            return list(space.spaces), tuple
        if not isinstance(space, spaces.Dict):
            raise ConfigError(
                f"needs a Tuple or a Dict of arrays, but the observation is {describe(space)}. Remove the wrapper."
            )
        count, entries = self.count_agents(env), _entries(env)
        for key, leaf in entries.items():
            _need_agent_axes(key, leaf, count)

        def observation_space(place: int) -> Space:
            return dict_space({key: rearranged(leaf, lambda bound: bound[place]) for key, leaf in entries.items()})

        return [*map(observation_space, range(count))], partial(_rows, nest_of(observation_space(0)), count)


def _by_key(keys: list[Any], actions: list) -> dict[Any, tuple]:
    return {key: tuple(action[key] for action in actions) for key in keys}


def _rows(nest: Nest, count: int, whole: Any) -> Sequence[Any]:
    return nest.rows(nest.read(whole, count), count)
