"""How an update reaches the wrappers and the workers beneath an adapter."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from envfactory.envs.backends.base import BlockVectorEnv
from envfactory.envs.backends.workers.supervisor import AsyncEnv
from envfactory.envs.simulators.batched import Batched
from envfactory.envs.simulators.layers import layers
from envfactory.envs.simulators.step_limits import episode_limit
from envfactory.envs.simulators.tally import summed_keys
from envfactory.errors import ConfigError, located
from envfactory.pipeline import updates
from envfactory.pipeline.updates import REMAKE, Commit
from envfactory.stages.spec import Spec
from envfactory.stages.stack import Stacks, changes
from envfactory.stages.wrapper import MADE_BY


def attach(adapter: Any, is_new: bool = True) -> None:
    """A new env is made from its config, and may have a plan that has been updated since."""
    updates.ALL_ENVS[adapter] = adapter._plan, _prepare
    if is_new and adapter._plan.updates:
        updates.prepare(adapter._plan, {})()


def _prepare(adapter: Any, stacks: Stacks) -> tuple[int | None, Commit]:
    plan, old = adapter._plan, adapter._config.stacks
    specs, changed = [spec for spec in stacks["wrappers"] if spec.runs(plan.evaluation)], changes(old, stacks)
    skips = not plan.evaluation and any(spec.create().may_skip for spec in specs)
    if skips and summed_keys(old["rewards"]) != summed_keys(stacks["rewards"]):
        raise ConfigError(f"{', '.join(changed)} would change what a skip sums in info. {REMAKE}")
    for spec in stacks["wrappers"]:
        for name in spec.params:
            if f"{spec.path}.{name}" in changed and name not in spec.create().live:
                raise ConfigError(f"{spec.path}.{name} can't change in a live env. {REMAKE}")
    touched = [spec.path for spec in specs if any(f"{spec.path}.{name}" in changed for name in spec.params)]
    limit, adjust = _prepare_wrappers(adapter.env, specs, touched) if touched else (plan.blueprint.max_steps, None)

    def commit() -> None:
        if adjust:
            adjust()
        adapter._config = adapter._config.replace(stacks=stacks)
        for pipeline in (adapter.pipeline, *adapter.pipeline._by_agent.values()):
            pipeline._replays.clear()
        workers = next((layer for layer in layers(adapter.env) if isinstance(layer, AsyncEnv)), None)
        if changed and workers and not workers.closed:
            workers.apply(partial(updates.update_copies, plan.name, plan.blueprint))

    return limit, commit


def _prepare_wrappers(env: Any, specs: Sequence[Spec], touched: Sequence[str]) -> tuple[int | None, Commit | None]:
    """`specs` are all the wrappers that run, and `touched` the paths of those with a new value."""
    check, adjust = (partial(_adjust, specs, touched, commits) for commits in (False, True))
    for layer in layers(env):
        if hasattr(type(layer), "prepare_wrappers"):  # a simulator that does their work by itself
            return (None, None) if layer.closed else layer.prepare_wrappers(specs, touched)
        if isinstance(layer, BlockVectorEnv):
            if layer.closed:
                return None, None
            limits = layer.apply(check)
            return max(limits) if all(limits) else None, partial(layer.apply, adjust)  # type: ignore[return-value]
        if MADE_BY in vars(layer):
            break
    else:
        if isinstance(env, Batched):
            raise ConfigError(f"{touched[0]} can't change in this simulator while it runs. {REMAKE}")
    return check(env), partial(adjust, env)  # type: ignore[return-value]


def _adjust(specs: Sequence[Spec], touched: Sequence[str], commits: bool, env: Any) -> int | None:
    """In one env, and the most steps in its episodes then."""
    found: dict[str, Any] = {}
    for layer in layers(env):
        if MADE_BY in vars(layer):
            found.setdefault(vars(layer)[MADE_BY][0], layer)
    for spec in specs:
        if spec.path in touched:
            with located(spec.path):
                if spec.path not in found:
                    raise ConfigError(f"was made with values at which it does nothing, and left out. {REMAKE}")
                commit = spec.create().prepare(found[spec.path])
            if commits:
                commit()
    innermost = next(found[spec.path] for spec in specs if spec.path in found)
    return episode_limit(vars(innermost)[MADE_BY][1], specs)
