"""The simulators that run on accelerators, by id. `simulator.py` says what the file of each provides."""

import contextlib
import sys

from envfactory.config.settings import Config
from envfactory.envs.accelerated.episodes import Episodes
from envfactory.envs.accelerated.simulator import Order
from envfactory.envs.accelerated.timing import checked_limit, timing
from envfactory.envs.accelerated.vector import AcceleratedEnv
from envfactory.envs.simulators.batched import refuse_work_on_single_envs
from envfactory.envs.simulators.tally import summed_keys
from envfactory.errors import ConfigError, located
from envfactory.imports import instantiated, locate, require

# By what an id begins with, which also names our file and the extra: the package, and our class.
SIMULATORS = {
    "brax": ("brax", "Brax"),
    "gymnax": ("gymnax", "Gymnax"),
    "jaxmarl": ("jaxmarl", "JaxMarl"),
    "mjlab": ("mjlab", "Mjlab"),
    "playground": ("mujoco_playground", "Playground"),
    "vmas": ("vmas", "Vmas"),
}
_PURE = ("gymnax/", "brax/", "playground/", "jaxmarl/")


def is_accelerated(env_id: str | None) -> bool:
    prefix, slash, _ = (env_id or "").partition("/")
    return bool(slash) and prefix in SIMULATORS


def check_is_pure(config: Config) -> None:
    """For `make_functional`."""
    if not (config.env or "").startswith(_PURE):
        raise ConfigError(
            f"make_functional needs a simulator in JAX, whose id begins with one of {', '.join(_PURE)} but env is "
            f"{config.env}. Use make, or pipeline.functional() for the stacks alone."
        )
    if config.record:
        raise ConfigError('record is set, but pure functions write no files. Remove it, and keep info["episode"].')


def make_simulator(config: Config, evaluation: bool) -> AcceleratedEnv:
    """With the config's wrappers applied. Without `num_envs` it has one env."""
    prefix, _, task = str(config.env).partition("/")
    package, name = SIMULATORS[prefix]
    # Some of them print as they load, which must not get into a command's JSON.
    with located(config.env), contextlib.redirect_stdout(sys.stderr):
        _refuse_what_needs_single_envs(config)
        limit, skip = timing([spec for spec in config.stacks["wrappers"] if spec.runs(evaluation)])
        require(package)
        order = Order(task, config.num_envs or 1, instantiated(config.env_kwargs), config.device, config.seed, limit)
        simulator = locate(f"{__name__}.{prefix}:{name}")(order)
        try:
            limit = checked_limit(limit, simulator)
        except ConfigError:
            simulator.close()
            raise
    summed = {} if evaluation else summed_keys(config.stacks["rewards"])  # evaluation pays raw rewards
    return AcceleratedEnv(Episodes(simulator, order.count, limit, skip, summed, config.metrics))


def _refuse_what_needs_single_envs(config: Config) -> None:
    others = [spec for spec in config.stacks["wrappers"] if spec.type not in ("time_limit", "frame_skip")]
    refuse_work_on_single_envs(config, others, ": only time_limit and frame_skip work here")
    if config.autoreset_is_given and config.autoreset != "same_step":
        raise ConfigError(f"autoreset is {config.autoreset}, but this simulator restarts in the same step. Remove it.")
