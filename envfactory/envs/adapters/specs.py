"""Gymnasium can't rebuild our stages one by one, so a `spec` holds the config. interop/specs.py makes envs from it."""

from gymnasium.envs.registration import EnvSpec, WrapperSpec

from envfactory.config.settings import Config
from envfactory.pipeline.groups import with_statistics
from envfactory.pipeline.plan import Plan

_MAKERS = "envfactory.interop.specs"


def spec_of(simulator: EnvSpec | None, config: Config, plan: Plan, index: int = 0) -> EnvSpec | None:
    if simulator is None or config.env is None:
        return None
    has_all_on_file = config.frozen and not any(bound.learning for bound in plan.groups[0].stages)
    lost = [
        bound.path
        for bound, statistics in with_statistics(plan.groups).values()
        if (bound.spec.stack != "rewards" if plan.follows else statistics.has_samples and not has_all_on_file)
    ]
    written = config.replace(record=False).as_mapping()  # another env's episodes are no part of this one's record
    spec = EnvSpec(
        simulator.id,
        f"{_MAKERS}:make_one",
        simulator.reward_threshold,
        simulator.nondeterministic,
        plan.blueprint.max_steps,
        order_enforce=False,
        disable_env_checker=True,
        kwargs={"config": written, "index": index, "evaluation": plan.follows, "lost_statistics": lost},
    )
    if config.num_envs is None:
        spec.additional_wrappers = (WrapperSpec("envfactory", f"{_MAKERS}:take_over_limit", {}),)
    else:
        spec.vector_entry_point = f"{_MAKERS}:make_many"
        spec.kwargs["num_envs"] = config.num_envs
    return spec
