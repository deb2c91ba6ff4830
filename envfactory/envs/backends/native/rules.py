"""An Atari config as the settings that ALE's vector env and EnvPool share."""

from dataclasses import dataclass
from typing import Any, Literal

from envfactory.config.settings import Config
from envfactory.envs.backends.native.base import refusal
from envfactory.envs.simulators.maker import Maker
from envfactory.envs.wrappers.atari import has_fire
from envfactory.envs.wrappers.timing import Skipping
from envfactory.stages.wrapper import shorter

# A simulator does these in a fixed order. A time limit may stand on either side of the skip.
_PLACES = {
    "sticky_actions": 0,
    "noop_reset": 1,
    "frame_skip": 2,
    "max_and_skip": 2,
    "episodic_life": 3,
    "fire_reset": 4,
}
_KNOWN_ARGUMENTS = {
    "game",
    "frameskip",
    "full_action_space",
    "max_num_frames_per_episode",
    "obs_type",
    "repeat_action_probability",
}

Lives = Literal["ignored", "end_episodes", "are_started"]  # the last is for evaluation: FIRE, but whole games


@dataclass(frozen=True)
class AtariRules:
    game: str
    shape: tuple[int, ...]  # of a frame: (height, width), with 3 channels unless gray
    full_action_space: bool
    sticky: float
    noops: int
    skip: int
    pools: bool
    max_frames: int
    fire: bool
    lives: Lives


def is_atari(env: Any) -> bool:
    return type(env.unwrapped).__module__.startswith("ale_py.")


def atari_rules(config: Config, maker: Maker, first: Any) -> AtariRules:
    spec = maker.simulator.spec
    if spec is None:
        raise refusal(config, f"env={config.env}", "It needs a registered id.")
    arguments = spec.kwargs | maker.arguments
    by_type = _wrappers(config, maker)
    if maker.tallied:
        what = "rewards.add_info" if maker.tallied.summed else "metrics"
        raise refusal(config, what, "It gives the info of a skip's last frame only.")
    for name, value in arguments.items():
        if name not in _KNOWN_ARGUMENTS or value == "ram" or (name == "frameskip" and not isinstance(value, int)):
            raise refusal(config, f"env_kwargs.{name}={value}", "It has no such setting.")
    ale, skip = first.unwrapped.ale, first.unwrapped._frameskip
    if skip > 1 and (per_step := by_type.keys() & {"sticky_actions", "noop_reset"}):
        raise refusal(
            config, f"wrappers.{min(per_step)}", "It does that by the frame, so it needs env_kwargs.frameskip=1."
        )
    max_frames = ale.getInt("max_num_frames_per_episode")
    for wrapper_spec, wrapper in maker.wrappers:
        skip *= wrapper.skip if isinstance(wrapper, Skipping) else 1
        max_frames = shorter(max_frames, wrapper.steps * skip if wrapper_spec.type == "time_limit" else None)
    fire = "fire_reset" in by_type and has_fire(first)
    in_evaluation: Lives = "are_started" if fire else "ignored"
    return AtariRules(
        game=arguments["game"],
        shape=first.observation_space.shape,
        full_action_space=bool(arguments.get("full_action_space")),
        sticky=ale.getFloat("repeat_action_probability") or getattr(by_type.get("sticky_actions"), "probability", 0.0),
        noops=getattr(by_type.get("noop_reset"), "max_noops", 0),
        skip=skip,
        pools="max_and_skip" in by_type and by_type["max_and_skip"].skip > 1,
        max_frames=min(max_frames or 2**30, 2**30),
        fire=fire,
        lives="ignored" if "episodic_life" not in by_type else in_evaluation if maker.evaluation else "end_episodes",
    )


def _wrappers(config: Config, maker: Maker) -> dict[str, Any]:
    reached = -1
    for spec, _ in maker.wrappers:
        if spec.type == "time_limit" and reached <= _PLACES["frame_skip"]:
            continue
        if spec.type not in (*_PLACES, "time_limit"):
            raise refusal(config, spec.path)
        if (place := _PLACES.get(spec.type, -1)) <= reached:
            order = "sticky_actions, noop_reset, one skip, time_limit, episodic_life, fire_reset"
            raise refusal(config, spec.path, f"It runs wrappers in this order only: {order}.")
        reached = place
    return {str(spec.type): wrapper for spec, wrapper in maker.wrappers}
