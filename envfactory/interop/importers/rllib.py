"""An RLlib config or tuned example as an experiment, by the rules of RLlib's preprocessing flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from gymnasium import spaces

from envfactory.config.yaml_file import read_yaml, without_blanks
from envfactory.errors import ConfigError, located
from envfactory.interop.importers.imported import Imported, Section, is_atari
from envfactory.stages.params import format_value

_KEYS = (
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
    # Near one of the above in spelling, and not ours to read.
    "num_cpus_per_env_runner",
    "num_gpus_per_env_runner",
    "num_cpus_per_worker",
    "num_gpus_per_worker",
)
_RETIRED = ("horizon", "num_workers", "num_rollout_workers", "num_envs_per_worker")
_MODEL_KEYS = ("dim", "framestack", "_disable_preprocessor_api")
_CODE = ("env_to_module_connector", "module_to_env_connector", "custom_preprocessor")
_Filter = Literal["NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"]


def import_rllib(path: Path) -> Imported:
    written = read_yaml(path)
    imported = Imported(f"From {path.name}, an RLlib config.")
    with located(path):
        config = Section(_algorithm_config(written), _KEYS)
        for key in _RETIRED:
            if config.left.get(key) == -1:  # how `to_dict` writes a setting that is no longer in use
                del config.left[key]
        model = Section(config.left.pop("model", None), _MODEL_KEYS, "model")
        _read_env(config, imported)
        atari = config.take("is_atari", bool | None, config.take("_is_atari", bool | None))
        atari = is_atari(imported.settings["env"]) if atari is None else atari
        _read_observations(config, model, atari, imported)
        _read_rewards_and_actions(config, atari, imported)
        left = [*config.unread(), *model.unread()]
        if code := [key for key in left if key.endswith(_CODE) and (config.left | model.left).get(key.split(".")[-1])]:
            imported.notes.append(f"NOT translated, since it is code: {', '.join(code)}. Add stages that do the same.")
        if rest := [key for key in left if key not in code]:
            imported.notes.append(f"Left out, since they are not preprocessing: {', '.join(rest)}.")
        return imported.checked()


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


def _read_env(config: Section, imported: Imported) -> None:
    sweep = {}
    if isinstance(env := config.left.get("env"), Mapping) and isinstance(ids := env.get("grid_search"), list) and ids:
        quoted = ("'" + str(one).replace("'", r"\'") + "'" for one in ids)
        config.left["env"], sweep = ids[0], {"hydra": {"sweeper": {"params": {"env": ",".join(quoted)}}}}
    if (env := config.take("env", str | None)) is None:
        raise ConfigError("it names no env. Add one, as in `env: CartPole-v1`.")
    runners = [
        config.take(key, int | None, least=0) for key in ("num_env_runners", "num_rollout_workers", "num_workers")
    ]
    each = [config.take(key, int | None, least=1) for key in ("num_envs_per_env_runner", "num_envs_per_worker")]
    imported.settings = {"env": env, "env_kwargs": without_blanks(config.take("env_config", dict | None) or {})}
    if any(count is not None for count in runners + each):
        imported.settings["num_envs"] = next(filter(None, runners), 1) * next(filter(None, each), 1)
    if (seed := config.take("seed", int | None, least=0)) is not None:
        imported.settings["seed"] = seed
    imported.settings |= sweep


def _read_observations(config: Section, model: Section, atari: bool, imported: Imported) -> None:
    preference = config.take("preprocessor_pref", Literal["deepmind", "rllib"] | None, "deepmind")
    disabled = [section.take("_disable_preprocessor_api", bool, False) for section in (config, model)]
    if atari and preference == "deepmind":
        _deepmind(model, imported)
    elif atari and preference and not any(disabled):
        imported.notes.append("NOT translated: the pixel preprocessor that preprocessor_pref: rllib selects.")
    elif preference and not any(disabled):
        space = imported.look_at(imported.settings["env"])[0]
        if not (isinstance(space, spaces.Box) and len(space.shape) > 1):  # RLlib leaves an image as it is
            imported.add("connectors", "flatten", {})
    if horizon := config.take("horizon", int | None, least=1):
        imported.add("wrappers", "time_limit", {"steps": horizon})
    if config.take("observation_filter", _Filter | None) not in (None, "NoFilter"):
        imported.add("filters", "mean_std", {"clip": None, "epsilon": 1e-12})
        imported.notes.append(
            "RLlib's filter divides by the sample deviation plus 1e-6, and mean_std by the population's. "
            "After n samples they differ by about 1 part in 2n."
        )


def _deepmind(model: Section, imported: Imported) -> None:
    size, env_kwargs = model.take("dim", int, 84, least=1), imported.settings["env_kwargs"]
    imported.add("wrappers", "noop_reset", {})
    if Section(env_kwargs, (), "env_config").take("frameskip", int | tuple[int, ...] | None) == 1:
        imported.add("wrappers", "max_and_skip", {})
    imported.add("wrappers", "episodic_life", {})
    imported.add("wrappers", "fire_reset", {})
    imported.add("connectors", "grayscale", {"keep_dim": True})
    imported.add("connectors", "resize", {"shape": [size, size]})
    if model.take("framestack", bool, True):
        imported.add("connectors", "frame_stack", {"size": 4, "axis": -1})


def _read_rewards_and_actions(config: Section, atari: bool, imported: Imported) -> None:
    clipping = config.take("clip_rewards", bool | float | None) or atari  # Atari clips even when told not to
    if clipping is True:
        imported.add("rewards", "sign", {})
    elif clipping:
        imported.add("rewards", "clip", {"limit": abs(clipping)})
    unsquashes, clips = config.take("normalize_actions", bool, True), config.take("clip_actions", bool, False)
    for on, kind in ((unsquashes, "unsquash"), (clips, "clip")):
        if on and not atari:
            imported.add("actions", kind, {})
