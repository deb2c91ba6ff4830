"""An RLlib config or tuned example as an experiment, by the rules of RLlib's preprocessing flags."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from gymnasium import spaces

from envfactory.config.yaml_file import without_blanks
from envfactory.errors import ConfigError, located
from envfactory.interop.importers import atari, grid
from envfactory.interop.importers.foreign_yaml import read_foreign_yaml
from envfactory.interop.importers.imported import Imported, Section
from envfactory.stages.params import format_value

_KEYS = (
    "run",
    "env",
    "env_config",
    "model",
    "is_atari",
    "_is_atari",
    "preprocessor_pref",
    "_disable_preprocessor_api",
    "observation_filter",
    "clip_rewards",
    "normalize_actions",
    "clip_actions",
    "horizon",
    "seed",
    "num_env_runners",
    "num_workers",
    "num_rollout_workers",
    "num_envs_per_env_runner",
    "num_envs_per_worker",
)
# Near one of the above in spelling, and not ours to read.
_LOOKALIKES = ("num_cpus_per_env_runner", "num_gpus_per_env_runner", "num_cpus_per_worker", "num_gpus_per_worker")
_RETIRED = ("horizon", "num_workers", "num_rollout_workers", "num_envs_per_worker")
_MODEL_KEYS = ("dim", "framestack", "_disable_preprocessor_api")
_CODE = ("env_to_module_connector", "module_to_env_connector", "custom_preprocessor")
_Filter = Literal["NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"]
# Each algorithm's own number of runners and observation filter.
_DEFAULTS: dict[str, tuple[int | None, _Filter]] = {
    **dict.fromkeys(("PPO", "APPO", "IMPALA"), (2, "NoFilter")),
    **dict.fromkeys(("DQN", "SAC", "DREAMERV3", "BC", "MARWIL", "CQL", "IQL"), (None, "NoFilter")),
    "ARS": (2, "MeanStdFilter"),
    "ES": (10, "MeanStdFilter"),
}
# RLlib takes `package.module.Class` for a class, and gives it `env_config` as its one argument.
_CLASS = re.compile(r"(?P<module>\w+(\.\w+)*)[.:](?P<name>\w+)")


def import_rllib(path: Path) -> Imported:
    written = read_foreign_yaml(path)
    with located(path):
        config = Section(_algorithm_config(written), _KEYS + _LOOKALIKES)
        for key in _RETIRED:
            if config.left.get(key) == -1:  # how `to_dict` writes a setting that is no longer in use
                del config.left[key]
        model = Section(config.left.pop("model", None), _MODEL_KEYS, "model")
        if "grid_search" in model.left:
            raise ConfigError("model is a grid_search of whole mappings. Put the grid on a key in it, such as dim.")
        # Only the grids on these keys change the preprocessing.
        ours = config.split_off(_KEYS) | {"model": model.split_off(_MODEL_KEYS)}
        imported = grid.as_sweep([_translate(point, path) for point in grid.points(ours)])
        left = [*config.unread(), *model.unread()]
        if code := [key for key in left if key.endswith(_CODE) and (config.left | model.left).get(key.split(".")[-1])]:
            imported.notes.append(f"NOT translated, since it is code: {', '.join(code)}. Add stages that do the same.")
        if rest := [key for key in left if key not in code]:
            imported.notes.append(f"Left out, since they are not preprocessing: {', '.join(rest)}.")
        return imported.checked()


def _translate(point: dict[str, Any], path: Path) -> Imported:
    imported, config = Imported(f"From {path.name}, an RLlib config."), Section(point, _KEYS)
    model = Section(config.left["model"], _MODEL_KEYS, "model")
    runners, observation_filter = _algorithm_defaults(config.take("run", str | None), imported)
    _read_env(config, runners, imported)
    is_game = config.take("is_atari", bool | None, config.take("_is_atari", bool | None))
    if is_game is None:
        is_game = atari.is_atari(imported.settings["env"])
    # RLlib's rules for Atari hold only for the colour screen.
    is_game = is_game and atari.shows_colour(imported.settings["env_kwargs"])
    _read_observations(config, model, is_game, imported)
    if config.take("observation_filter", _Filter | None, observation_filter) not in (None, "NoFilter"):
        imported.add("filters", "mean_std", {"clip": None, "epsilon": 1e-12})
        imported.notes.append(
            "RLlib's filter divides by the sample deviation plus 1e-6, and mean_std by the population's. "
            "After n samples they differ by about 1 part in 2n."
        )
    _read_rewards_and_actions(config, is_game, imported)
    return imported


def _algorithm_defaults(name: str | None, imported: Imported) -> tuple[int | None, _Filter]:
    if name and name.upper() not in _DEFAULTS:
        imported.notes.append(
            f"The defaults of {name} are not known. Where the file is silent, one runner and no filter are assumed."
        )
    return _DEFAULTS.get(str(name).upper(), (None, "NoFilter"))


def _algorithm_config(written: dict[Any, Any]) -> dict[Any, Any]:
    """A tuned example is `name: {env, run, stop, config}`."""
    if "env" not in _lowered(written) and "config" not in _lowered(written):
        examples = [
            name
            for name, one in written.items()
            if isinstance(one, Mapping) and {"env", "config"} & _lowered(one).keys()
        ]
        if len(examples) > 1:
            raise ConfigError(f"it holds several experiments: {format_value(examples)}. Give a file with one.")
        written = written[examples[0]] if examples else written
    inner = _lowered(written).get("config")
    if not isinstance(inner, Mapping):
        return written
    return {key: value for key, value in written.items() if str(key).lower() != "config"} | dict(inner)


def _lowered(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).lower(): value for key, value in mapping.items()}


def _read_env(config: Section, default_runners: int | None, imported: Imported) -> None:
    if (env := config.take("env", str | None)) is None:
        raise ConfigError("it names no env. Add one, as in `env: CartPole-v1`.")
    env, env_kwargs = atari.current_id(env)
    env_kwargs |= without_blanks(config.take("env_config", dict | None) or {})
    if found := _CLASS.fullmatch(env):
        env, env_kwargs = f"{found['module']}:{found['name']}", {"config": env_kwargs}
        imported.notes.append(f"{env} gets env_config as the argument config. If it has another name, rename that key.")
    imported.settings = {"env": env, "env_kwargs": env_kwargs}
    runners = _first_given(config, "num_env_runners", "num_rollout_workers", "num_workers", least=0)
    runners = default_runners if runners is None else runners
    each = _first_given(config, "num_envs_per_env_runner", "num_envs_per_worker", least=1)
    if runners is not None or each is not None:
        imported.settings["num_envs"] = (runners or 1) * (each or 1)
    if (seed := config.take("seed", int | None, least=0)) is not None:
        imported.settings["seed"] = seed


def _first_given(config: Section, *spellings: str, least: int) -> int | None:
    """A dump holds a setting under its old names too, and there a 0 means nothing."""
    given = [count for key in spellings if (count := config.take(key, int | None, least=least)) is not None]
    return next(filter(None, given), 0) if given else None


def _read_observations(config: Section, model: Section, is_game: bool, imported: Imported) -> None:
    preference = config.take("preprocessor_pref", Literal["deepmind", "rllib"] | None, "deepmind")
    disabled = [section.take("_disable_preprocessor_api", bool, False) for section in (config, model)]
    if is_game and preference == "deepmind":
        _deepmind(model, imported)
    elif is_game and preference and not any(disabled):
        imported.notes.append("NOT translated: the pixel preprocessor that preprocessor_pref: rllib selects.")
    elif preference and not any(disabled):
        env, env_kwargs = imported.settings["env"], imported.settings["env_kwargs"]
        space = atari.observation_space(env_kwargs) if atari.is_atari(env) else imported.look_at(env)[0]
        if not (isinstance(space, spaces.Box) and len(space.shape) > 1):  # RLlib leaves an image as it is
            imported.add("connectors", "flatten", {})
    if horizon := config.take("horizon", int | None, least=1):
        imported.add("wrappers", "time_limit", {"steps": horizon})


def _deepmind(model: Section, imported: Imported) -> None:
    size, env_kwargs = model.take("dim", int, 84, least=1), imported.settings["env_kwargs"]
    imported.add("wrappers", "noop_reset", {})
    registered_skip = 1 if "NoFrameskip" in imported.settings["env"] else None
    if Section(env_kwargs, (), "env_config").take("frameskip", int | tuple[int, ...] | None, registered_skip) == 1:
        imported.add("wrappers", "max_and_skip", {})
    imported.add("wrappers", "episodic_life", {})
    imported.add("wrappers", "fire_reset", {})
    imported.add("connectors", "grayscale", {"keep_dim": True})
    imported.add("connectors", "resize", {"shape": [size, size]})
    if model.take("framestack", bool, True):
        imported.add("connectors", "frame_stack", {"size": 4, "axis": -1})


def _read_rewards_and_actions(config: Section, is_game: bool, imported: Imported) -> None:
    clipping = config.take("clip_rewards", bool | float | None) or is_game  # Atari clips even when told not to
    if clipping is True:
        imported.add("rewards", "sign", {})
    elif clipping:
        imported.add("rewards", "clip", {"limit": abs(clipping)})
    unsquashes, clips = config.take("normalize_actions", bool, True), config.take("clip_actions", bool, False)
    for on, kind in ((unsquashes, "unsquash"), (clips, "clip")):
        if on and not is_game:
            imported.add("actions", kind, {})
