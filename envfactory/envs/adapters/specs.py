"""Gymnasium can't rebuild our stages one by one, so a `spec` holds the config. interop/specs.py makes envs from it."""

import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from envfactory.arrays import Tree
from envfactory.config.settings import Config
from envfactory.pipeline import Pipeline
from envfactory.pipeline.groups import with_statistics
from envfactory.pipeline.plan import Plan

VERSION = 2
_MAKERS = "envfactory.interop.specs"


def spec_of(simulator: EnvSpec | None, config: Config, plan: Plan, index: int = 0) -> EnvSpec | None:
    if simulator is None or config.env is None:
        return None
    learnt = [bound for bound, statistics in with_statistics(plan.groups).values() if statistics.has_samples]
    shown = Pipeline(plan).statistics() if learnt else {}
    # The spec needs no file, and another env's episodes are no part of this one's record.
    written = config.replace(restore=None, frozen=False, record=False).as_mapping()
    spec = EnvSpec(
        simulator.id,
        f"{_MAKERS}:make_one",
        simulator.reward_threshold,
        simulator.nondeterministic,
        plan.blueprint.max_steps,
        order_enforce=False,
        disable_env_checker=True,
        kwargs={
            "spec_version": VERSION,
            "config": written,
            "index": index,
            "evaluation": plan.follows,
            "statistics": {bound.path: _as_json(shown[bound.path]) for bound in learnt},
            "frozen": bool(learnt) and not plan.follows and plan.frozen.issuperset(learnt),
        },
    )
    if config.num_envs is None:
        spec.additional_wrappers = (WrapperSpec("envfactory", f"{_MAKERS}:take_over_limit", {}),)
    else:
        spec.vector_entry_point = f"{_MAKERS}:make_many"
        spec.kwargs["num_envs"] = config.num_envs
    return spec


def _as_json(nest: Tree) -> Tree:
    if isinstance(nest, dict):
        return {str(key): _as_json(entry) for key, entry in nest.items()}
    if isinstance(nest, tuple):
        return [*map(_as_json, nest)]
    return np.asarray(nest).tolist()


def from_json(written: Tree, like: Tree) -> Tree:
    """Statistics as a spec has them, with the keys of those that they replace, which need not be text."""
    if isinstance(like, dict) and isinstance(written, dict):
        keys = {str(key): key for key in like}
        return {keys.get(name, name): from_json(entry, like.get(keys.get(name))) for name, entry in written.items()}
    if isinstance(like, tuple):
        return tuple(map(from_json, written, like))
    return written
