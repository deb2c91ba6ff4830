"""From stacks and spaces to groups of agents with their stages set up."""

import dataclasses
import uuid
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from envfactory import limits
from envfactory.errors import ConfigError, located
from envfactory.pipeline.groups import (
    SOLE_AGENT,
    STATE,
    Blueprint,
    BoundStage,
    Group,
    group_agents,
    is_shared,
    statistics_key,
    with_statistics,
)
from envfactory.pipeline.statistics import Lock, Statistics
from envfactory.spaces.encoding import digest
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import ACTION_MASK, Space, box, describe, dict_space, row_bytes
from envfactory.stages.base import Context, Peers
from envfactory.stages.selection import HoldWithin, WidenMask, find_keys
from envfactory.stages.spec import Spec
from envfactory.stages.stack import changes

__all__ = ["REWARDS", "REWARD_SPACE", "SOLE_AGENT", "STATE", "Blueprint", "BoundStage", "Group", "Plan"]

REWARD_SPACE = box(-np.inf, np.inf, np.float64, ())
REWARDS = nest_of(REWARD_SPACE, "reward")

ALL_PLANS: "weakref.WeakSet[Plan]" = weakref.WeakSet()  # so that an update finds followers, and copies in a worker


class Plan:
    """The groups of a blueprint, and with them its statistics.

    Every stage is set up, whatever its `when`, and `evaluation` says which of them run.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        evaluation: bool = False,
        seed: int | None = None,
        compile: Literal["auto"] | bool = "auto",
        same_step: bool = False,
    ) -> None:
        self.blueprint, self.evaluation, self.seed, self.compile = blueprint, evaluation, seed, compile
        self.same_step = same_step  # its env resets in the step that ends an episode
        self.follows = False  # its statistics are a training plan's, and its rewards are raw
        self.training: Plan | None = None  # that plan, whose updates reach all parameters but its `own`
        self.own: set[str] = set()
        self.origin, self.name = blueprint, uuid.uuid4().bytes  # before any update; and what its copies go by
        self.updates: dict[str, tuple[Any, Any]] = {}  # by path, a parameter's value in the origin and now
        self.frozen: frozenset[BoundStage] = frozenset()  # the stages that apply their statistics and learn nothing
        self.lock = Lock()  # held by whatever steps with the statistics, reads them or changes them
        self.places = {agent: place for place, agent in enumerate(blueprint.agents)}
        self.groups, stacks = group_agents(blueprint), blueprint.stacks
        for spec in (*reversed(stacks["actions"]), *stacks["rewards"], *stacks["connectors"], *stacks["filters"]):
            self._set_up(spec, [group for group in self.groups if spec in group.specs])
        self.state = self._state_group()
        self._group_of = {agent: group for group in reversed(self.all_groups) for agent in group.agents}
        pooled: dict[tuple[int, str], Statistics] = {}
        for group in self.all_groups:
            for bound in group.stages:
                if bound.statistics and bound.spec.when == "always":
                    sharers = group.pool if is_shared(bound.spec) else group.number
                    key = f"{is_shared(bound.spec)}/{bound.path}"
                    bound.statistics = pooled.setdefault((sharers, key), bound.statistics)
        ALL_PLANS.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        ALL_PLANS.add(self)

    @property
    def all_groups(self) -> list[Group]:
        return self.groups + ([self.state] if self.state else [])

    @property
    def stages(self) -> list[BoundStage]:
        return [bound for group in self.all_groups for bound in group.stages]

    def group_of(self, agent: Any) -> Group:
        return self._group_of[agent]

    def runs(self, bound: BoundStage) -> bool:
        if self.follows and bound.spec.stack == "rewards":
            return bound.spec.when == "evaluation"
        return bound.spec.runs(self.evaluation)

    def follow(self, training: "Plan") -> None:
        """Apply the statistics of `training`, as they change, and never add to them."""
        theirs = with_statistics(training.all_groups)
        self.training, self.origin = training.training or training, training.origin
        self.own = set(changes(self.training.blueprint.stacks, self.blueprint.stacks))
        for group in self.all_groups:
            declare_like(group, training.group_of(group.agents[0]))
            for bound in group.stages:
                if (key := statistics_key(group, group.number, bound)) in theirs and bound.statistics:
                    bound.statistics = theirs[key][1]
        self.follows, self.lock, self.frozen = True, training.lock, frozenset(self.stages)

    def refuse_if_following(self) -> None:
        if self.follows:
            raise ConfigError("an evaluation env only follows its training env's statistics. Use that env's pipeline.")

    @property
    def wrappers_left_to_caller(self) -> list[Spec]:
        """Those that change what a step is, which only an env can do."""
        return [spec for spec in self.blueprint.stacks["wrappers"] if spec.alters_steps and spec.when == "always"]

    @property
    def chunk(self) -> Spec | None:
        """The wrapper that makes an action of several, along the first axis of each of its arrays."""
        return next((spec for spec in self.blueprint.stacks["wrappers"] if spec.type == "chunk"), None)

    def check_memory(self, num_envs: int) -> None:
        costs = [(row_bytes(group.raw_observation_space) * len(group.agents), "the env") for group in self.all_groups]
        costs += [
            ((row_bytes(bound.after) + _state_bytes(bound)) * len(group.agents), bound.spec.path)
            for group in self.all_groups
            for bound in (*group.observations, *group.actions)
        ]
        if (total := num_envs * sum(cost for cost, _ in costs)) > limits.STACK_BYTES:
            raise ConfigError(
                f"with num_envs={num_envs}, observations need {total / 2**30:,.1f} GiB, past the limit of "
                f"{limits.STACK_BYTES // 2**30} GiB. The largest are those of {max(costs)[1]}. "
                "Make them smaller, or use fewer envs."
            )

    def _state_group(self) -> Group | None:
        specs, space = list(self.blueprint.stacks["state_filters"]), self.blueprint.state_space
        if not specs:
            return None
        if space is None:
            raise ConfigError(
                f"{specs[0].path}: this env has no state_space for a central critic. Remove state_filters."
            )
        number = self.groups[-1].number + 1
        group = Group([STATE], space, None, specs, STATE, number, number)
        for spec in specs:
            self._set_up(spec, [group])
        return group

    def _set_up(self, spec: Spec, groups: Sequence[Group]) -> None:
        """One stage in all its groups at once, so that each can see the others' spaces."""
        peers = Peers(_input_space(group, spec) for group in groups)
        agents = () if spec.stack == "state_filters" else self.blueprint.agents
        for group, space in zip(groups, peers, strict=True):
            context = Context(spec.path, spec.keys, group.action_space, self.blueprint.max_steps, agents, peers)
            with located(f"{spec.path} (for {group.name})" if agents else spec.path):
                bound = _bind(spec, space, context, self.lock)
                if spec.when != "always":
                    bound = _keeping_space(bound, space, context)
                if spec.stack == "actions":
                    if self.chunk and spec.type == "smooth":
                        raise ConfigError(
                            f"under {self.chunk.path} it would average each action with the one in its place in the "
                            "last chunk, and not with the one before it. Remove one of the two."
                        )
                    group.actions[:0] = reversed(bound)
                    _mask_extra_moves(group, bound[0], context)
                elif spec.stack == "rewards":
                    group.rewards += bound
                else:
                    group.observations += bound
                    if agents:
                        _check_mask_survives(bound[-1], space)


def declare_like(group: Group, other: Group) -> None:
    """Give a group the spaces that another shows its policy. After an update, its stages may have other bounds."""
    for bound in group.observations[-1:]:
        bound.after = other.observation_space
    for bound in group.actions[:1]:
        bound.after = other.action_space


def require_samples(stages: Iterable[BoundStage], who: str, fix: str) -> None:
    for bound in (stages := list(stages)):
        if bound.stage.learns_in_fit:
            bound.require_fit()
    if empty := [bound.path for bound in stages if bound.statistics and not bound.statistics.has_samples]:
        raise ConfigError(f"{who} needs statistics, and {empty[0]} has none yet. {fix}")


def _state_bytes(bound: BoundStage) -> int:
    return sum(array.nbytes for array in bound.stage.initial_state().values())


def _input_space(group: Group, spec: Spec) -> Space:
    if spec.stack == "actions":
        return group.action_space
    if spec.stack == "rewards":
        return group.rewards[-1].after if group.rewards else REWARD_SPACE
    return group.observation_space


def _bind(spec: Spec, space: Space, context: Context, lock: Lock) -> list[BoundStage]:
    """One stage, or for one that takes a whole value and is given `keys`, a copy for each entry."""
    stage = spec.create()
    if spec.keys is None or stage.selects_keys:
        found = [BoundStage(spec, stage, space, stage.setup(space, context))]
    else:
        found = []
        for key in find_keys(space, spec.keys, "keys"):
            peers = context.peers.once(_entries, key)
            stage = spec.create()
            with located(key):
                entry = stage.setup(space[key], dataclasses.replace(context, keys=None, peers=peers))
            found.append(BoundStage(spec, stage, space, dict_space({**space.spaces, key: entry}), key))
            space = found[-1].after
    for bound in found:
        if bound.stage.sees_last_step and spec.stack not in ("connectors", "filters"):
            raise ConfigError("only an agent's observation has a last action and reward to see. Remove the stage.")
        if bound.stage.info_keys and spec.stack != "rewards":
            raise ConfigError("only a reward stage is given entries of info. Move it to rewards.")
        if bound.stage.initial_statistics():
            if spec.when == "evaluation":
                raise ConfigError("when is evaluation, where nothing is learnt, but it needs statistics. Remove when.")
            bound.statistics = Statistics(bound.stage, lock)
    return found


def _entries(peers: Peers, key: Any) -> Peers:
    return Peers(peer[key] for peer in peers if isinstance(peer, spaces.Dict) and key in peer.spaces)


def _keeping_space(bound: list[BoundStage], space: Space, context: Context) -> list[BoundStage]:
    """The stages after it must be set up alike whether it runs or not, so it leaves the declared space as it is."""
    spec, after = bound[0].spec, bound[-1].after
    if form(space) != form(after):
        raise ConfigError(
            f"when is {spec.when}, so it must keep shapes and dtypes, but it turns {describe(space)} into "
            f"{describe(after)}. Set {spec.path}.when=always."
        )
    for one in bound:
        one.before = one.after = space
    if spec.stack == "rewards":
        return bound
    hold = HoldWithin()
    hold.idle = digest(space) == digest(after)  # it is there all the same, since an update may wake it
    holding = BoundStage(spec, hold, space, hold.setup(space, context))
    return [holding, *bound] if spec.stack == "actions" else [*bound, holding]


def _mask_extra_moves(group: Group, bound: BoundStage, context: Context) -> None:
    """In the observation's mask if there is one. Otherwise the adapter writes one into `info`."""
    if bound.entry is not None or (moves := bound.stage.legal_moves()) is None:
        return
    space = group.observation_space
    if isinstance(space, spaces.Dict) and ACTION_MASK in space.spaces:
        stage = WidenMask(moves=len(moves))
        after = dict_space({**space.spaces, ACTION_MASK: stage.setup(space[ACTION_MASK], context)})
        group.observations.append(BoundStage(bound.spec, stage, space, after, ACTION_MASK))
    else:
        group.info_mask = moves


def form(space: Space) -> list[tuple[object, ...]]:
    nest = nest_of(space)
    return [(path, leaf.shape, leaf.dtype) for path, leaf in zip(nest.paths, nest.leaves, strict=True)]


def _check_mask_survives(bound: BoundStage, before: Space) -> None:
    if not (isinstance(before, spaces.Dict) and ACTION_MASK in before.spaces):
        return
    spec, after = bound.spec, bound.after
    kept = isinstance(after, spaces.Dict) and ACTION_MASK in after.spaces
    if not (kept and digest(before[ACTION_MASK]) == digest(after[ACTION_MASK])) or ACTION_MASK in (spec.keys or ()):
        fix = bound.stage.keeping_mask(spec.path, [str(key) for key in before.spaces if key != ACTION_MASK])
        raise ConfigError(f"would lose the {ACTION_MASK}, and with it the legal moves. {fix}.")
