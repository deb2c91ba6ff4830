"""New parameters for a plan that is in use. A change is prepared first, which checks all, and then committed."""

import copy
import dataclasses
import json
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.errors import ConfigError
from envfactory.pipeline.lineup import Lineup
from envfactory.pipeline.outline import difference, outline
from envfactory.pipeline.plan import ALL_PLANS, Blueprint, BoundStage, Group, Plan, declare_like, form
from envfactory.pipeline.runner import ALL_RUNNERS
from envfactory.spaces.encoding import digest
from envfactory.spaces.structure import Space, describe, leaves
from envfactory.stages.params import format_value
from envfactory.stages.stack import Stacks, Values, changes, step_limit, values_of, with_values

Commit = Callable[[], None]
REMAKE = "Make a new env for that."

# Each env, with its plan and what prepares it for other stacks. That also gives the most steps in its episodes.
ALL_ENVS: weakref.WeakKeyDictionary[Any, tuple[Plan, Callable[[Any, Stacks], tuple[int | None, Commit]]]]
ALL_ENVS = weakref.WeakKeyDictionary()


def prepare(plan: Plan, values: Values, max_steps: int | None = None, own: bool = True) -> Commit:
    """For a plan, its envs and its followers. `max_steps` is for one with no env, if its wrappers don't tell it.

    Values that are a follower's `own` no longer follow the training plan's.
    """
    old = plan.blueprint
    stacks = with_values(old.stacks, values)
    changed, first = changes(old.stacks, stacks), values_of(old.stacks)
    ready = [prepare_env(env, stacks) for env, (its, prepare_env) in list(ALL_ENVS.items()) if its is plan]
    limit = old.max_steps
    if ready:
        limit = ready[0][0]
    elif any(path.startswith("wrappers.") for path in changed):
        limit = step_limit([spec for spec in stacks["wrappers"] if spec.runs(plan.evaluation)], None) or max_steps
    blueprint = dataclasses.replace(old, stacks=stacks, max_steps=limit)
    commits = [_prepare_stages(plan, blueprint)] if changed or limit != old.max_steps else []
    commits += [commit for _, commit in ready]
    for follower in list(ALL_PLANS):
        if follower.training is plan:
            followed = {path: value for path, value in changed.items() if path not in follower.own}
            commits.append(prepare(follower, followed, limit, own=False))

    def commit() -> None:
        with plan.lock:
            for path, value in changed.items() if own else ():
                plan.updates[path] = plan.updates.get(path, (first[path],))[0], value
                plan.own.add(path)
            for one in commits:
                one()

    return commit


def update(plan: Plan, values: Values) -> None:
    old = plan.blueprint
    new = dataclasses.replace(old, stacks=with_values(old.stacks, values))
    if plan.follows and (differing := difference(outline(old), outline(new), "in training", "here")):
        raise ConfigError(f"an evaluation env follows its training env, but {differing}. Update the training env.")
    prepare(plan, values)()


def update_copies(name: bytes, blueprint: Blueprint, _: object = None) -> None:
    """In a worker, which may hold several copies of the plan of that name."""
    for plan in list(ALL_PLANS):
        if plan.name == name and changes(plan.blueprint.stacks, blueprint.stacks):
            _prepare_stages(plan, blueprint)()


def as_it_is(lineup: Lineup) -> Lineup:
    """A copy that no update reaches, for a pure function. It shares the statistics, and has no taps."""
    stages = {bound: copy.copy(bound) for group in lineup.members for bound in group.stages}
    groups = {group: copy.copy(group) for group in lineup.members}
    for group in groups.values():
        for stack in ("observations", "rewards", "actions"):
            setattr(group, stack, [stages[bound] for bound in getattr(group, stack)])
    return dataclasses.replace(
        lineup,
        members={groups[group]: agents for group, agents in lineup.members.items()},
        only=None if lineup.only is None else [new for old, new in stages.items() if old in lineup.only],
        ahead={groups[group]: count for group, count in lineup.ahead.items()},
        taps={},
    )


def stored(plan: Plan) -> dict[str, Any]:
    """Plain data: each updated parameter's `first` value as text, and its `value` now."""
    followed = {path: one for path, one in (plan.training or plan).updates.items() if path not in plan.own}
    return {
        path: {"first": format_value(first), "value": now} for path, (first, now) in (followed | plan.updates).items()
    }


def restore(plan: Plan, updates: Mapping[str, Any], max_steps: int | None) -> None:
    """Bring back what `stored` gave, but for the parameters that this config has set otherwise."""
    here = {path: format_value(value) for path, value in values_of(plan.blueprint.stacks).items()}
    prepare(plan, {path: one["value"] for path, one in updates.items() if here.get(path) == one["first"]}, max_steps)()


def as_array(plan: Plan) -> np.ndarray:
    values = {path: now for path, (_, now) in plan.updates.items()}
    text = json.dumps({"values": values, "max_steps": plan.blueprint.max_steps})
    return np.frombuffer(text.encode(), np.uint8).copy()


def prepare_from_array(plan: Plan, array: np.ndarray | None) -> Commit | None:
    """To go back to the moment of `as_array`, or with None to the config. None if no update lies between."""
    then = (
        {"values": {}, "max_steps": plan.origin.max_steps}
        if array is None
        else json.loads(np.asarray(array, np.uint8).tobytes())
    )
    values = {path: first for path, (first, _) in plan.updates.items()} | then["values"]
    return prepare(plan, values, then["max_steps"]) if values else None


def _prepare_stages(plan: Plan, blueprint: Blueprint) -> Commit:
    """The new stages go into the `BoundStage`s that there are, so whatever holds those follows."""
    new = Plan(blueprint, plan.evaluation)
    blamed = ", ".join(changes(plan.blueprint.stacks, blueprint.stacks))
    if _division(plan) != _division(new):
        raise ConfigError(f"{blamed} would change which agents or entries share a stage. {REMAKE}")
    groups, stages = [*zip(plan.all_groups, new.all_groups, strict=True)], [*zip(plan.stages, new.stages, strict=True)]
    for bound, other in stages:
        if other.stage.objection and not bound.stage.objection:
            raise ConfigError(f"{other.path}: {other.stage.objection}")
        for (what, before), after in zip(_fixed(bound).items(), _fixed(other).values(), strict=True):
            if before != after:
                raise ConfigError(f"{blamed} would change {what} {bound.path}. {REMAKE}")
    for group, twin in groups:
        _check_bounds(blamed, group, twin)

    def commit() -> None:
        plan.blueprint = blueprint
        for group, twin in groups:
            declare_like(twin, group)
            group.specs = twin.specs
        for bound, other in stages:
            bound.spec, bound.stage, bound.before, bound.after = other.spec, other.stage, other.before, other.after
            if bound.statistics:
                bound.statistics._stage = other.stage
        for runner in list(ALL_RUNNERS):
            if runner.lineup.plan is plan:
                runner.change()

    return commit


def _division(plan: Plan) -> list[object]:
    return [(group.agents, group.pool, [bound.path for bound in group.stages]) for group in plan.all_groups]


def _fixed(bound: BoundStage) -> dict[str, object]:
    stage = bound.stage
    remembered = {name: (np.shape(array), np.asarray(array).dtype) for name, array in stage.initial_state().items()}
    return {
        "the shape or the dtype of the space after": form(bound.after),
        "the shape of the state of": (remembered, stage.draws_random, stage.sees_last_step),
        "the shape of the statistics of": {name: np.shape(one) for name, one in stage.initial_statistics().items()},
        "the prior in the statistics of": [np.asarray(one).tobytes() for one in stage.initial_statistics().values()],
        "which entries of info go to": set(stage.info_keys),
    }


def _check_bounds(blamed: str, group: Group, new: Group) -> None:
    """The declared spaces stay, so they must hold every observation, and lead to no action that the env lacks."""
    clips = any(bound.spec.type == "clip" for bound in group.actions)
    for what, declared, needed, fits in [
        ("observation", group.observation_space, new.observation_space, _holds),
        ("action", group.action_space, new.action_space, lambda outer, inner: clips or _holds(inner, outer)),
    ][: 1 + bool(group.actions)]:
        for one, other in zip(leaves(declared), leaves(needed), strict=True):
            boxes = isinstance(one, spaces.Box) and isinstance(other, spaces.Box)
            if not (fits(one, other) if boxes else digest(one) == digest(other)):
                fix = "Make the env with this value, and update it to the others." if boxes else REMAKE
                raise ConfigError(
                    f"{blamed} would change the {what} space from {describe(declared)} to {describe(needed)}. {fix}"
                )


def _holds(outer: Space, inner: Space) -> bool:
    return bool((outer.low <= inner.low).all() and (inner.high <= outer.high).all())
