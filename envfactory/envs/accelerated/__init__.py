"""The simulators that run on accelerators, by id. `simulator.py` says what the file of each provides."""

import contextlib
import sys

from envfactory.config.settings import Config
from envfactory.envs.accelerated.episodes import Episodes
from envfactory.envs.accelerated.simulator import Order
from envfactory.envs.accelerated.vector import AcceleratedEnv
from envfactory.envs.simulators.tally import summed_keys
from envfactory.errors import ConfigError, located
from envfactory.imports import instantiated, locate, require
from envfactory.stages.wrapper import shorter

# By what an id begins with, which also names our file and the extra: the package, and our class.
SIMULATORS = {
    "brax": ("brax", "Brax"),
    "gymnax": ("gymnax", "Gymnax"),
    "jaxmarl": ("jaxmarl", "JaxMarl"),
    "mjlab": ("mjlab", "Mjlab"),
    "playground": ("mujoco_playground", "Playground"),
    "vmas": ("vmas", "Vmas"),
}


def is_accelerated(env_id: str | None) -> bool:
    prefix, slash, _ = (env_id or "").partition("/")
    return bool(slash) and prefix in SIMULATORS


def make_simulator(config: Config, evaluation: bool) -> AcceleratedEnv:
    """With the config's wrappers applied. Without `num_envs` it has one env."""
    prefix, _, task = str(config.env).partition("/")
    package, name = SIMULATORS[prefix]
    # Some of them print as they load, which must not get into a command's JSON.
    with located(config.env), contextlib.redirect_stdout(sys.stderr):
        _refuse_what_needs_single_envs(config)
        limit, skip = _timing(config, evaluation)
        require(package)
        order = Order(task, config.num_envs or 1, instantiated(config.env_kwargs), config.device, config.seed, limit)
        simulator = locate(f"{__name__}.{prefix}:{name}")(order)
        if limit and shorter(limit, simulator.max_steps) != limit:
            simulator.close()
            raise ConfigError(
                f"time_limit lets an episode last {limit:,} frames, but the simulator ends it by itself after "
                f"{simulator.max_steps:,}. Lower its steps, or take the other limit out of env_kwargs."
            )
    summed = {} if evaluation else summed_keys(config.stacks["rewards"])  # evaluation pays raw rewards
    return AcceleratedEnv(Episodes(simulator, order.count, limit or simulator.max_steps, skip, summed, config.metrics))


def _timing(config: Config, evaluation: bool) -> tuple[int | None, int]:
    """The frames in an episode and in a step. A limit counts the steps of the skips that come before it."""
    limit, skip = None, 1
    for spec in config.stacks["wrappers"]:
        if spec.type not in ("time_limit", "frame_skip"):
            raise ConfigError(
                f"{spec.path} works on each env alone, and this simulator steps them all at once. "
                "Remove it: only time_limit and frame_skip work here."
            )
        if spec.runs(evaluation) and spec.type == "frame_skip":
            skip *= spec.params["skip"]
        elif spec.runs(evaluation):
            limit = shorter(limit, min(spec.params["steps"] * skip, 2**31 - 2))  # frames are counted in 32 bits
    return limit, skip


def _refuse_what_needs_single_envs(config: Config) -> None:
    lacking = [key for key in ("reset_options", "per_env", "env_index_kwarg") if getattr(config, key)]
    lacking += [f"backend={config.backend}"] * (config.backend != "sync")
    if lacking:
        raise ConfigError(
            f"{lacking[0]} works on each env alone, and this simulator steps them all at once. Remove it."
        )
    if config.autoreset_is_given and config.autoreset != "same_step":
        raise ConfigError(f"autoreset is {config.autoreset}, but this simulator restarts in the same step. Remove it.")
