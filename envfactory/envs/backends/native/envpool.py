"""EnvPool as a pool."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from envfactory.config.settings import Config
from envfactory.envs.backends.native.base import refusal
from envfactory.envs.backends.native.frames import Frames, Show
from envfactory.envs.backends.native.pooled import Info
from envfactory.envs.backends.native.rules import AtariRules
from envfactory.envs.seeds import env_seeds
from envfactory.envs.simulators.lookup import blaming_config
from envfactory.envs.simulators.maker import Maker
from envfactory.errors import ConfigError
from envfactory.imports import require
from envfactory.spaces.structure import describe, is_array
from envfactory.stages.wrapper import limit_when_skipping

_SCREEN = (210, 160)
_ITS_OWN_INFO = ("env_id", "players", "elapsed_step", "reward", "terminated", "ram")
# EnvPool's, which as `env_kwargs` would mean nothing or something else on the other backends.
_ITS_OWN_SETTINGS = ("num_envs", "batch_size", "seed", "frame_stack", "xml_file")
# The ids that tests/envs/backends/test_envpool.py finds to be what Gymnasium's are.
_COMPARED = (
    r"(CartPole|Pendulum|MountainCar(Continuous)?|Acrobot|FrozenLake(8x8)?|CliffWalking(Slippery)?)-v[01]"
    r"|(Ant|HalfCheetah|Hopper|Humanoid(Standup)?|Inverted(Double)?Pendulum|Reacher|Swimmer|Walker2d)-v[45]|Pusher-v5"
    r"|(BipedalWalker(Hardcore)?|LunarLander(Continuous)?)-v3|AdroitHand(Door|Pen|Relocate)(Sparse)?-v1"
)
_OTHERWISE = {
    "CarRacing": "EnvPool draws other pixels: its edges are not smoothed.",
    "AdroitHandHammer": "EnvPool's hammer settles on the table in another way.",
}
_NO_LIMIT = 2**31 - 1


class EnvPool:
    def __init__(
        self, config: Config, task: str, settings: dict[str, Any], limit: int = _NO_LIMIT, frames: Frames | None = None
    ) -> None:
        """We keep `limit` ourselves, since EnvPool does not say when an env also terminates in its last step."""
        self._task, self._settings, self._limit, self._frames = task, settings, limit, frames
        self._count = config.num_envs or 1
        self._open(env_seeds(config.seed, self._count))

    def _open(self, seeds: Sequence[int]) -> None:
        with blaming_config(self._task, self._settings):
            within_int32 = [seed % 2**31 for seed in seeds]
            self.simulator = require("envpool").make(
                self._task, "gymnasium", num_envs=self._count, seed=within_int32, **self._settings
            )
        self._unused_seeds: Sequence[int] | None = seeds

    def reset(self, index: np.ndarray, seeds: Sequence[int] | None, out: np.ndarray) -> Info:
        if seeds is not None and seeds != self._unused_seeds:  # it takes seeds only when it is made
            if len(index) < self._count:
                raise ConfigError("backend=envpool seeds all its envs at once. Leave out seed, or reset_mask.")
            self.simulator.close()
            self._open(seeds)
        self._unused_seeds = None
        observations, info = self.simulator.reset(index.astype(np.int32))
        return self._take(index, observations, info, out)

    def step(self, index: np.ndarray, actions: np.ndarray, out: np.ndarray) -> tuple[Any, Any, Any, Info]:
        observations, rewards, terminated, truncated, info = self.simulator.step(actions, index)
        truncated = truncated | (info["elapsed_step"] >= self._limit)
        return rewards, terminated, truncated, self._take(index, observations, info, out)

    def _take(self, index: np.ndarray, observations: np.ndarray, info: dict, out: np.ndarray) -> Info:
        def show_block(places: range, show: Show) -> list[None]:
            for place in places:
                out[index[place]] = show(observations[place], index[place])
            return []

        if self._frames:
            self._frames.in_blocks(len(index), show_block)
        else:
            out[index] = observations.reshape(len(index), *out.shape[1:])
        return {key: values for key, values in info.items() if key not in _ITS_OWN_INFO}

    def close(self) -> None:
        self.simulator.close()
        if self._frames:
            self._frames.close()


def atari_envpool(config: Config, rules: AtariRules, frames: Frames) -> EnvPool:
    task = rules.game.title().replace("_", "") + "-v5"
    if task not in require("envpool").list_all_envs() or rules.shape[:2] != _SCREEN:
        raise refusal(config, f"env={config.env}", "EnvPool lacks this game, or its screen size.")
    if not rules.pools:
        why = "It always shows the maximum of two frames, as env_kwargs.frameskip=1 with wrappers.max_and_skip does."
        raise refusal(config, "wrappers", why)
    settings = {
        "max_episode_steps": limit_when_skipping(rules.max_frames, rules.skip),
        "repeat_action_probability": rules.sticky,
        "full_action_space": rules.full_action_space,
        "frame_skip": rules.skip,
        "noop_max": max(rules.noops, 1),
        # Whole frames and raw rewards: the rest is for our stages.
        "img_height": _SCREEN[0],
        "img_width": _SCREEN[1],
        "gray_scale": len(rules.shape) == 2,
        "stack_num": 1,
        "reward_clip": False,
        "episodic_life": False,
        "use_fire_reset": False,
    }
    return EnvPool(config, task, settings, frames=frames)


def plain_envpool(config: Config, maker: Maker, first: Any) -> EnvPool:
    envpool, task = require("envpool"), maker.simulator.id
    if task not in envpool.list_all_envs():
        raise refusal(config, f"env={config.env}", "EnvPool has no env with this id.")
    if others := [spec.path for spec, _ in maker.wrappers if spec.type != "time_limit"]:
        raise refusal(config, others[0])
    takes = envpool.make_spec(task).config._fields
    for name, value in maker.arguments.items():
        if name not in takes or name in _ITS_OWN_SETTINGS:
            raise refusal(config, f"env_kwargs.{name}={value}", "It has no such setting.")
    with blaming_config(task, maker.arguments):
        theirs = envpool.make_spec(task, **maker.arguments)
    with warnings.catch_warnings(action="ignore"):  # about the precision of its bounds
        pairs = (
            (first.observation_space, theirs.gymnasium_observation_space),
            (first.action_space, theirs.gymnasium_action_space),
        )
    for ours, other in pairs:
        if not (is_array(ours) and is_array(other) and ours.shape == other.shape):
            raise refusal(config, f"env={config.env}", f"EnvPool's has {describe(other)} for {describe(ours)}.")
    if not re.fullmatch(_COMPARED, task):
        why = _OTHERWISE.get(
            re.sub(r"(Sparse)?-v.*", "", task), "EnvPool's env of this id is not known to be the same as Gymnasium's."
        )
        raise refusal(config, f"env={config.env}", why)
    settings = maker.arguments | {"max_episode_steps": _NO_LIMIT}
    if task in ("Humanoid-v4", "HumanoidStandup-v4"):
        settings["post_constraint"] = True  # or all contact forces are 0
    return EnvPool(config, task, settings, maker.max_steps or _NO_LIMIT)
