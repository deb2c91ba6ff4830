"""One entry of an rl-baselines3-zoo file as an experiment. Nothing in the file is evaluated or imported."""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.config.yaml_file import without_blanks
from envfactory.errors import ConfigError, located, suggest
from envfactory.interop.importers import atari
from envfactory.interop.importers.foreign_yaml import read_foreign_yaml
from envfactory.interop.importers.imported import Imported, Piece, Section
from envfactory.interop.importers.zoo_wrappers import OLD_GRAYSCALE, Translator, ZooWrapper, read_wrappers
from envfactory.spaces.structure import Space, box
from envfactory.stages import Context
from envfactory.stages.params import Parameter, as_flag, format_value, is_null
from envfactory.stages.spec import read_spec

_KEYS = ("env_wrapper", "vec_env_wrapper", "normalize", "gamma", "frame_stack", "n_envs", "env_kwargs")
_ENTRY_KEYS = (*_KEYS, "policy", "n_timesteps")  # a file with one of these at its top is a single entry
_NORMALIZE_KEYS = (
    "training",
    "norm_obs",
    "norm_reward",
    "clip_obs",
    "clip_reward",
    "gamma",
    "epsilon",
    "norm_obs_keys",
)
_SB3_PRIOR_COUNT = 1e-4
_KEEPS_IMAGES = re.compile("Resize|Gray[Ss]cale|Action|Reward|TimeLimit|Skip")
_ENDS_IMAGES = re.compile("Flat|FrameStack")
_OUR_SIMULATORS = ("gymnasium.", "minigrid.")  # whose wrappers are there whenever the env is


def import_zoo(path: Path, env_id: str) -> Imported:
    entries = read_foreign_yaml(path)
    if not entries.keys().isdisjoint(_ENTRY_KEYS):
        return _import_saved(path, entries, env_id)
    with located(path):
        name = _entry_name(entries, env_id)
        with located(name):
            if not isinstance(entries[name], Mapping):
                raise ConfigError(
                    f"the entry is {format_value(entries[name]) or 'empty'}. Indent its keys under its name."
                )
            imported = Imported(f"{env_id}, from the entry {name} of {path.name}.")
            return _translate(Section(entries[name], _KEYS), env_id, imported)


def _import_saved(path: Path, entry: dict[Any, Any], env_id: str) -> Imported:
    """Beside an agent, the zoo saves its one entry as config.yml, and its command line as args.yml."""
    imported, arguments = Imported(f"{env_id}, from {path.name}."), path.with_name("args.yml")
    if path == arguments:
        raise ConfigError(f"{path} holds the zoo's command line. Give the config.yml that lies beside it.")
    typed = read_foreign_yaml(arguments).get("env_kwargs") if arguments.is_file() else None
    with located(path):
        section = Section(entry, _KEYS)
        if env_kwargs := _mapping(typed, f"env_kwargs in {arguments.name}"):
            section.left["env_kwargs"] = _mapping(section.left.get("env_kwargs"), "env_kwargs") | env_kwargs
            imported.notes.append(f"env_kwargs has {', '.join(env_kwargs)} from {arguments.name}.")
        return _translate(section, env_id, imported)


def _entry_name(entries: Mapping[Any, Any], env_id: str) -> Any:
    by_spelling = {str(name).lower(): name for name in entries} | {name: name for name in entries}
    is_game = atari.is_atari(atari.current_id(env_id)[0])
    for name in [env_id, env_id.lower(), *(["atari"] if is_game else []), "default"]:
        if name in by_spelling:
            return by_spelling[name]
    raise ConfigError(f"there is no entry for {env_id}, and no default. {suggest(env_id, entries)}")


def _translate(entry: Section, env_id: str, imported: Imported) -> Imported:
    for wrapper in read_wrappers(entry.left.pop("vec_env_wrapper", None), "vec_env_wrapper"):
        if wrapper.name != "VecMonitor":  # episode statistics are always on
            raise ConfigError(
                f"vec_env_wrapper: {wrapper.target} wraps an SB3 VecEnv. Remove it, and put it round to_sb3(env)."
            )
    wrappers = read_wrappers(entry.left.pop("env_wrapper", None), "env_wrapper")
    if "NoVel-" in env_id:  # the zoo's own ids, for an env inside this wrapper
        env_id, wrappers = (
            env_id.replace("NoVel-", "-"),
            [ZooWrapper("rl_zoo3.wrappers.MaskVelocityWrapper", {}), *wrappers],
        )
    env_id, env_kwargs = atari.current_id(env_id)
    env_kwargs |= _mapping(entry.left.pop("env_kwargs", None), "env_kwargs")
    space, step_limit = _look_at(env_id, env_kwargs, imported)
    pieces = Translator(env_id, step_limit, isinstance(space, spaces.Dict)).translate(wrappers)
    if atari.is_atari(env_id):
        kinds = {kind for _, kind, _ in pieces}
        if "grayscale" in kinds and not atari.shows_colour(env_kwargs):
            raise ConfigError(
                f"env_wrapper turns the colour screen to gray, but obs_type is {env_kwargs['obs_type']}, and the zoo "
                f"would fail too. Give {env_id} an entry of its own, without AtariWrapper or WarpFrame."
            )
        env_kwargs |= _undoubled(env_id, env_kwargs, kinds, imported)
    count = entry.take("n_envs", int, 1, least=1)
    imported.settings = {"env": env_id, "env_kwargs": env_kwargs, "num_envs": count, "autoreset": "same_step"}

    for stack, kind, params in pieces:
        imported.add(stack, kind, params)
        if kind == OLD_GRAYSCALE:
            imported.notes.append(f"{kind} stays a wrapper, and Gymnasium now weighs the colours a little otherwise.")
        if (target := params.get("_target_")) and not target.startswith(_OUR_SIMULATORS):
            imported.notes.append(f"{target} stays a wrapper, so its package must be installed.")
    images = _images(space, pieces, imported)
    if normalized := _normalize(entry, imported):
        images = {} if normalized is True else {key: first for key, first in images.items() if key not in normalized}
    # In `filters`, since the zoo stacks after it normalises.
    _stack_and_transpose(entry, images, "filters" if normalized else "connectors", imported)
    if left := entry.unread():
        imported.notes.append(f"Left out, since they are not preprocessing: {', '.join(left)}.")
    return imported.checked()


def _look_at(env_id: str, env_kwargs: dict[str, Any], imported: Imported) -> tuple[Space, int | None]:
    """The observation space, and the step limit that the env's spec would give."""
    if atari.is_atari(env_id):
        space, registered = atari.observation_space(env_kwargs), None
    elif env_id.startswith("CarRacing"):
        space, registered = box(0, 255, np.uint8, (96, 96, 3)), None
    else:
        space, registered = imported.look_at(env_id)
    limit = Parameter("max_episode_steps", int | None, None).read(
        env_kwargs.get("max_episode_steps"), "env_kwargs.max_episode_steps"
    )
    return space, None if limit == -1 else limit or registered


def _undoubled(env_id: str, env_kwargs: dict[str, Any], kinds: set[str], imported: Imported) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if kinds & {"max_and_skip", "frame_skip"} and env_kwargs.get("frameskip", 1 if "NoFrameskip" in env_id else 4) != 1:
        changes["frameskip"] = 1
    if "sticky_actions" in kinds and env_kwargs.get("repeat_action_probability", not env_id.endswith("-v4")):
        changes["repeat_action_probability"] = 0.0
    if changes:
        imported.notes.append(
            f"{env_id} skips or sticks by itself, and the zoo would do so twice. Set {format_value(changes)}."
        )
    return changes


def _mapping(written: Any, key: str) -> dict[str, Any]:
    """A mapping, or the zoo's text for one: `dict(a=1)` or `{'a': 1}`."""
    if is_null(written) or isinstance(written, Mapping):
        return {} if is_null(written) else without_blanks(dict(written))
    try:
        found = _literal(ast.parse(str(written).strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        found = None
    if not isinstance(found, dict):
        raise ConfigError(
            f"{key} is {written!r:.80}. It is read and never run, so write plain values, as in dict(a=True)."
        )
    return found


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        entries = {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
        return None if None in entries else entries  # None stands for **more
    return ast.literal_eval(node)


def _normalize(entry: Section, imported: Imported) -> bool | tuple[str, ...]:
    """Returns whether observations are normalised, or which keys of them."""
    written = entry.left.pop("normalize", False)
    is_flag = as_flag(written) is not None or (is_null(written) and written is not None)
    if written is None or (is_flag and not Parameter("normalize", bool, False).read(written, "normalize")):
        return False
    given = Section({} if is_flag else _mapping(written, "normalize"), _NORMALIZE_KEYS, "normalize")
    if not given.take("training", bool, True):
        raise ConfigError("normalize.training is false. Remove it, and use restore with frozen=true.")
    shared = {"epsilon": given.take("epsilon", float, 1e-8), "prior_count": _SB3_PRIOR_COUNT}
    gamma = entry.take("gamma", float, given.take("gamma", float, 0.99))
    keys, observations = given.take("norm_obs_keys", tuple[str, ...] | None), given.take("norm_obs", bool, True)
    clip_obs, clip_reward = given.take("clip_obs", float, 10.0), given.take("clip_reward", float, 10.0)
    if observations:
        imported.add("filters", "mean_std", {"clip": clip_obs} | shared | ({"keys": list(keys)} if keys else {}))
    if given.take("norm_reward", bool, True):
        imported.add("rewards", "normalize", {"gamma": gamma, "clip": clip_reward} | shared)
    if left := given.unread():
        raise ConfigError(f"{left[0]} is not an argument of VecNormalize. Choose from: {', '.join(_NORMALIZE_KEYS)}.")
    return observations and (keys or True)


def _images(space: Space, pieces: list[Piece], imported: Imported) -> dict[str | None, bool]:
    """What SB3 would take for images after the wrappers, by Dict key or None, and whether channels come first."""
    for stack, kind, params in pieces if space is not None else ():
        if stack == "connectors" and "keys" not in params:
            stage = read_spec(stack, kind, params).create()
            with located(f"env_wrapper, as {stack}.{kind}"):
                space = stage.setup(space, Context(kind))
        elif _ENDS_IMAGES.search(kind) or (kind.lower() == "grayscaleobservation" and not params.get("keep_dim")):
            return {}
        elif kind == "ImgObsWrapper" and isinstance(space, spaces.Dict):
            space = space["image"]
        elif "_target_" in params and _image_leaves(space) and not _KEEPS_IMAGES.search(kind):
            imported.notes.append(f"{kind} was not run, and is taken to leave the images as they are.")
    return _image_leaves(space)


def _image_leaves(space: Space) -> dict[str | None, bool]:
    entries = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    return {
        key: bool(np.argmin(leaf.shape) == 0)
        for key, leaf in entries.items()
        if isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3
    }


def _stack_and_transpose(entry: Section, images: dict[str | None, bool], stack: str, imported: Imported) -> None:
    if size := entry.take("frame_stack", int | None, least=1):
        if any(first and key is not None for key, first in images.items()):
            raise ConfigError(
                "frame_stack: VecFrameStack joins this Dict's entries along different axes. Write it by hand."
            )
        imported.add(stack, "frame_stack", {"size": size, "padding": "zero", "axis": 0 if images.get(None) else -1})
    if last := [key for key, first in images.items() if not first]:
        imported.add(stack, "transpose", {"axes": [2, 0, 1]} | ({} if last == [None] else {"keys": last}))
