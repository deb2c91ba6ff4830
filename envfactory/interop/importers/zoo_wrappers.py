"""The wrappers of rl-baselines3-zoo files as our stages, where the numbers are the same."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium

from envfactory.config.yaml_file import without_blanks
from envfactory.errors import ConfigError, located, suggest
from envfactory.interop.importers.imported import Piece
from envfactory.stages.params import Parameter, format_value, is_null, read_arguments
from envfactory.stages.spec import common_keys

_SB3 = "stable_baselines3.common.atari_wrappers"
OLD_GRAYSCALE = "GrayScaleObservation"  # unlike its successor, it had OpenCV's weights
# Modules that old files name, and where their wrappers are now.
_MOVED = {
    r"gym(nasium)?\.wrappers(?!\.vector)(\.\w+)?": "gymnasium.wrappers",
    r"gym_minigrid\.wrappers": "minigrid.wrappers",
    r"utils\.wrappers": "rl_zoo3.wrappers",
}
# Wrappers of which another class does the same, with the arguments that it names otherwise.
_SUCCESSORS: dict[str, tuple[str, dict[str, str]]] = {
    f"gymnasium.wrappers.{OLD_GRAYSCALE}": ("gymnasium.wrappers.GrayscaleObservation", {}),
    "gymnasium.wrappers.FrameStack": ("gymnasium.wrappers.FrameStackObservation", {"num_stack": "stack_size"}),
    "rl_zoo3.wrappers.TimeFeatureWrapper": ("sb3_contrib.common.wrappers.TimeFeatureWrapper", {}),
    # The zoo's subclass only turns a list into a tuple, as we do for any wrapper.
    "rl_zoo3.wrappers.YAMLCompatResizeObservation": ("gymnasium.wrappers.ResizeObservation", {}),
}
# What the zoo's MaskVelocityWrapper sets to zero.
VELOCITIES = {
    "CartPole": [1, 3],
    "MountainCar": [1],
    "MountainCarContinuous": [1],
    "Pendulum": [2],
    "LunarLander": [2, 3, 5],
    "LunarLanderContinuous": [2, 3, 5],
}


@dataclass(frozen=True)
class ZooWrapper:
    target: str
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]


def read_wrappers(written: Any, key: str) -> list[ZooWrapper]:
    wrappers = []
    for entry in [] if is_null(written) else written if isinstance(written, list) else [written]:
        target, arguments = next(iter(entry.items())) if isinstance(entry, Mapping) and len(entry) == 1 else (entry, {})
        arguments = {} if is_null(arguments) else arguments
        if not (isinstance(target, str) and re.fullmatch(r"\w+(\.\w+)+", target) and isinstance(arguments, Mapping)):
            raise ConfigError(
                f"{key} has the entry {format_value(entry):.100}. "
                "Write `- package.Wrapper`, with arguments indented under it."
            )
        wrappers.append(_current(target, without_blanks({str(name): one for name, one in arguments.items()})))
    return wrappers


def _current(target: str, arguments: dict[str, Any]) -> ZooWrapper:
    module, _, name = target.rpartition(".")
    module = next((new for old, new in _MOVED.items() if re.fullmatch(old, module)), module)
    wrapper = ZooWrapper(f"{module}.{name}", arguments)
    if module != "gymnasium.wrappers":
        return wrapper
    if name not in (known := gymnasium.wrappers.__all__) and wrapper.target not in _SUCCESSORS:
        raise ConfigError(f"{target} is not among Gymnasium's wrappers today. {suggest(name, known)}")
    if name == "ResizeObservation" and isinstance(side := arguments.get("shape"), int):  # once meant a square
        arguments["shape"] = [side, side]
    return wrapper


class Translator:
    """A method for each wrapper, with that wrapper's arguments. None means that no stage gives the same."""

    def __init__(self, env_id: str, step_limit: int | None, is_dict: bool) -> None:
        self._env_id, self._step_limit, self._is_dict = env_id, step_limit, is_dict
        self._methods: dict[tuple[str, str], Callable[..., list[Piece] | None]] = {
            (_SB3, "AtariWrapper"): self.atari,
            (_SB3, "StickyActionEnv"): self.sticky,
            (_SB3, "NoopResetEnv"): self.noops,
            (_SB3, "MaxAndSkipEnv"): self.max_and_skip,
            (_SB3, "EpisodicLifeEnv"): lambda: [("wrappers", "episodic_life", {})],
            (_SB3, "FireResetEnv"): lambda: [("wrappers", "fire_reset", {})],
            (_SB3, "WarpFrame"): self.warp,
            (_SB3, "ClipRewardEnv"): lambda: [("rewards", "sign", {})],
            ("rl_zoo3.wrappers", "FrameSkip"): self.frame_skip,
            ("rl_zoo3.wrappers", "MaskVelocityWrapper"): self.mask_velocity,
            ("rl_zoo3.wrappers", "YAMLCompatResizeObservation"): self.resize,
            ("rl_zoo3.wrappers", "TimeFeatureWrapper"): self.time_feature,
            ("sb3_contrib.common.wrappers", "TimeFeatureWrapper"): self.time_feature,
            ("gymnasium.wrappers", "ResizeObservation"): self.resize,
            ("gymnasium.wrappers", OLD_GRAYSCALE): self.grayscale,
            ("gymnasium.wrappers", "FlattenObservation"): lambda: [("connectors", "flatten", {"key_order": "space"})],
            ("gymnasium.wrappers", "TimeLimit"): self.time_limit,
            ("gymnasium.wrappers", "ClipAction"): lambda: [("actions", "clip", {})],
            ("gymnasium.wrappers", "RescaleAction"): self.rescale_action,
            ("minigrid.wrappers", "ImgObsWrapper"): lambda: [("connectors", "select", {"keep": "image"})],
        }

    def translate(self, wrappers: list[ZooWrapper]) -> list[Piece]:
        """Our stages run after all wrappers, so whatever comes before a wrapper has to stay one."""
        stages = []
        for wrapper in wrappers:
            with located(wrapper.target):
                stages.append(self._stages(wrapper))
        pieces: list[Piece] = []
        for wrapper, own in zip(wrappers[::-1], stages[::-1], strict=True):
            with located(wrapper.target):
                must_wrap = any(stack == "wrappers" for stack, _, _ in pieces)
                if own is None or (must_wrap and any(stack != "wrappers" for stack, _, _ in own)):
                    own = [_as_target(wrapper)]
            pieces[:0] = own
        # Action stages run from the policy inward.
        return [one for one in pieces if one[0] != "actions"] + [one for one in pieces[::-1] if one[0] == "actions"]

    def _stages(self, wrapper: ZooWrapper) -> list[Piece] | None:
        for (module, name), method in self._methods.items():
            if wrapper.name == name and wrapper.target.startswith(f"{module}."):
                try:
                    return method(**read_arguments(method, wrapper.arguments, name))
                except TypeError as error:
                    raise ConfigError(
                        f"its arguments, {format_value(wrapper.arguments)}, don't fit ({error})."
                    ) from None
        return None

    def atari(
        self,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int = 84,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        action_repeat_probability: float = 0.0,
    ) -> list[Piece]:
        switched: list[tuple[Any, list[Piece]]] = [
            (action_repeat_probability, self.sticky(action_repeat_probability)),
            (noop_max, self.noops(noop_max)),
            (frame_skip > 1, self.max_and_skip(frame_skip)),
            (terminal_on_life_loss, [("wrappers", "episodic_life", {})]),
            (True, [("wrappers", "fire_reset", {}), *self.warp(screen_size, screen_size)]),
            (clip_reward, [("rewards", "sign", {})]),
        ]
        return [piece for on, pieces in switched if on for piece in pieces]

    def sticky(self, action_repeat_probability: float) -> list[Piece]:
        return [("wrappers", "sticky_actions", {"probability": action_repeat_probability})]

    def noops(self, noop_max: int = 30) -> list[Piece]:
        return [("wrappers", "noop_reset", {"max_noops": noop_max})]

    def max_and_skip(self, skip: int = 4) -> list[Piece]:
        return [("wrappers", "max_and_skip", {"skip": skip})]

    def frame_skip(self, skip: int = 4) -> list[Piece]:
        return [("wrappers", "frame_skip", {"skip": skip})]

    def warp(self, width: int = 84, height: int = 84) -> list[Piece]:
        return [*self.grayscale(keep_dim=True), *self.resize([height, width])]

    def grayscale(self, keep_dim: bool = False) -> list[Piece]:
        return [("connectors", "grayscale", {"keep_dim": keep_dim})]

    def resize(self, shape: Any) -> list[Piece]:
        return [("connectors", "resize", {"shape": shape})]

    def mask_velocity(self) -> list[Piece]:
        if (family := self._env_id.rpartition("-")[0]) not in VELOCITIES:
            raise ConfigError(f"it knows the velocities of {', '.join(VELOCITIES)}, and not those of {self._env_id}.")
        return [("connectors", "zero", {"indices": VELOCITIES[family]})]

    def time_limit(self, max_episode_steps: int) -> None:
        """It stays a wrapper, since it adds to the env's own limit, where our `time_limit` replaces that."""
        self._step_limit = Parameter("max_episode_steps", int, least=1).read(max_episode_steps, "max_episode_steps")

    def time_feature(self, max_steps: int = 1000, test_mode: bool = False) -> list[Piece] | None:
        """It takes the limit of the nearest `TimeLimit` inside it, where there is one."""
        if test_mode or self._step_limit is None:
            return None
        keys = {"keys": ["observation"]} if self._is_dict else {}
        return [
            ("connectors", "time_aware", {"normalize": True, "remaining": True, "max_steps": self._step_limit} | keys)
        ]

    def rescale_action(self, min_action: float, max_action: float) -> list[Piece] | None:
        return [("actions", "unsquash", {})] if (min_action, max_action) == (-1, 1) else None


def _as_target(wrapper: ZooWrapper) -> Piece:
    if clashing := [name for name in wrapper.arguments if name in common_keys("wrappers")]:
        raise ConfigError(f"its argument {clashing[0]} is a key of our own. Put it behind a function without it.")
    target, renamed = _SUCCESSORS.get(wrapper.target, (wrapper.target, {}))
    arguments = {renamed.get(name, name): value for name, value in wrapper.arguments.items()}
    return "wrappers", wrapper.name, {"_target_": target} | arguments
