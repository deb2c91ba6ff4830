"""What `time_limit` and `frame_skip` come to, in a simulator's frames."""

from collections.abc import Sequence

from envfactory.envs.accelerated.simulator import Simulator
from envfactory.errors import ConfigError
from envfactory.stages.spec import Spec
from envfactory.stages.wrapper import shorter

_MOST_FRAMES = 2**31 - 2  # they are counted in 32 bits


def timing(wrappers: Sequence[Spec]) -> tuple[int | None, int]:
    """The frames in an episode and in a step. A limit counts the steps of the skips that come before it."""
    limit, skip = None, 1
    for spec in wrappers:
        if spec.type == "frame_skip":
            skip *= spec.params["skip"]
        else:
            limit = shorter(limit, min(spec.params["steps"] * skip, _MOST_FRAMES))
    return limit, skip


def checked_limit(limit: int | None, simulator: Simulator) -> int | None:
    """A `time_limit` must come true. Without one, the simulator's own holds."""
    if limit and shorter(limit, simulator.max_steps) != limit:
        raise ConfigError(
            f"time_limit lets an episode last {limit:,} frames, but the simulator was made to end it after "
            f"{simulator.max_steps:,}. Lower its steps, or make the env with a longer limit and none in env_kwargs."
        )
    return limit or simulator.max_steps
