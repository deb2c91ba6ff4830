"""Refusing a config from a user's Hydra app when OmegaConf's merging has lost something that the user wrote.

The composed config shows no trace of the loss, so the job's files and overrides are read again.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from envfactory.config.hydra_job import swept_options
from envfactory.config.layers import GROUPS, is_choice, placed_as_written
from envfactory.config.presets import PLUGIN, options
from envfactory.errors import ConfigError
from envfactory.stages.params import format_value
from envfactory.stages.spec import STACKS
from envfactory.stages.stack import ORDER


@dataclass(frozen=True)
class Layer:
    """A file or an override of the app, or the part of one under some key."""

    name: str
    value: Any  # None where an override deletes
    typed: bool  # an override, or a file that one chose

    @property
    def entries(self) -> dict[str, Any]:
        return self.value if isinstance(self.value, dict) else {}


def refuse_losses(mapping: Mapping[str, Any]) -> None:
    """Does nothing outside a job of `hydra.main`."""
    if not (job_directory() and GlobalHydra.instance().is_initialized()):
        return
    hydra = HydraConfig.get()
    lines = (*hydra.overrides.hydra, *hydra.overrides.task)
    layers, plugin_keys = _read_job(hydra.job.config_name, lines, hydra.runtime.output_dir)
    own_key = [mapping._get_full_key(None)] if isinstance(mapping, DictConfig) else []
    for key, group in itertools.product(dict.fromkeys([*own_key, *plugin_keys]), GROUPS):
        path = f"{key}.{group}".lstrip(".")
        parts = list(_under(layers, path))
        _refuse_dropped_option(parts, key, group, key in plugin_keys)
        if group in STACKS:
            _refuse_revived_stage(parts, path)
        if group in STACKS and key in plugin_keys:
            _refuse_uncleared_stack(parts, path)
            _refuse_changed_order(parts, path)
            if hydra.mode is RunMode.MULTIRUN:
                _refuse_spoilt_baseline(parts, path)


def job_directory() -> str | None:
    """A `HydraConfig` that was set by hand, as in a notebook, has none."""
    if not HydraConfig.initialized() or OmegaConf.is_missing(HydraConfig.get().runtime, "output_dir"):
        return None
    return HydraConfig.get().runtime.output_dir


def job_overrides() -> list[str]:
    return list(HydraConfig.get().overrides.task) if HydraConfig.initialized() else []


@functools.lru_cache(maxsize=1)
def _read_job(config_name: str | None, lines: tuple[str, ...], directory: str) -> tuple[list[Layer], list[str]]:
    """The job's layers in merging order, and the keys at which the plugin's experiments stand."""
    loader = GlobalHydra.instance().config_loader()
    try:
        found = loader.compute_defaults_list(config_name, list(lines), RunMode.RUN)
    except HydraException:  # its files have changed since it was composed
        return [], []
    layers, plugin_keys = [], []
    chosen = {line.lstrip("+").partition("=")[0]: line for line in lines}
    for default in found.defaults:
        path, package = default.config_path, default.package or ""
        source = next((one for one in loader.get_sources() if one.is_config(path)), None)
        if source is None or path.startswith("hydra/"):
            continue
        if source.provider == PLUGIN and default.is_self:
            plugin_keys.append(package)
        content = _nested(package, OmegaConf.to_container(source.load_config(path).config))
        line = chosen.get(default.override_key) if path.startswith(f"{PLUGIN}/") else None
        layers.append(Layer(line or f"{path.removesuffix('.yaml')}.yaml", content, typed=line is not None))
    for override in found.config_overrides:
        value = None if override.is_delete() else override.value()
        layers.append(Layer(override.input_line, _nested(override.key_or_group, value), typed=True))
    return layers, plugin_keys


def _nested(path: str, value: Any) -> Any:
    for key in reversed(path.split(".") if path else []):
        value = {key: value}
    return value


def _under(layers: list[Layer], path: str) -> Iterator[Layer]:
    for layer in layers:
        for key in path.split("."):
            if key not in layer.entries:
                break
            layer = replace(layer, value=layer.entries[key])
        else:
            yield layer


def _refuse_dropped_option(parts: list[Layer], key: str, group: str, has_plugin: bool) -> None:
    """An option's name as a plain value, and a mapping, replace one another whole."""
    for place, named in enumerate(parts):
        if not is_choice(named.value) or named.value.lower() not in options(group):
            continue
        hydra_group = f"{PLUGIN}/{group}" if key == PLUGIN else f"{PLUGIN}/{group}@{key}.{group}".replace("@.", "@")
        fix = (
            f"Choose it as an option instead: {hydra_group}={named.value} on the command line, "
            f"or `- override {hydra_group}: {named.value}` at the end of a defaults list."
        )
        if not has_plugin:
            fix += f" That needs `- {PLUGIN}@{key or '_global_'}: base` in the defaults list, before _self_."
        if lost := [part for part in parts[:place] if part.typed and isinstance(part.value, dict)]:
            raise ConfigError(f"{named.name} sets {group} to {named.value}, which drops {lost[0].name}. {fix}")
        if named.value.lower() != "none" and (edits := [part for part in parts[place + 1 :][:1] if part.entries]):
            raise ConfigError(f"{edits[0].name} drops the option {named.value}, which {named.name} chose. {fix}")


def _refuse_revived_stage(parts: list[Layer], path: str) -> None:
    for earlier, later in itertools.combinations([part for part in parts if part.typed], 2):
        for name, entry in earlier.entries.items():
            if entry is False and isinstance(later.entries.get(name), dict):
                raise ConfigError(
                    f"{earlier.name} removes the stage, and {later.name} puts it back. "
                    f"To switch it off and keep its parameters, write {path}.{name}.enabled=false."
                )


def _refuse_uncleared_stack(parts: list[Layer], path: str) -> None:
    """Choosing `none` does not remove a stage that the app's own files write."""
    if any(part.value is None for part in parts):
        return
    typed = {name for part in parts if part.typed for name in part.entries}
    for chosen, later in itertools.combinations(parts, 2):
        kept = [name for name, entry in later.entries.items() if _is_on(entry) and name not in typed]
        if chosen.typed and chosen.value == {} and kept and ORDER not in typed:
            raise ConfigError(
                f"{chosen.name} leaves {kept[0]} on, because {later.name} writes {path}.{kept[0]}. "
                f"Switch it off with {path}.{kept[0]}.enabled=false, or move it into an option of your own."
            )


def _refuse_spoilt_baseline(parts: list[Layer], path: str) -> None:
    """Setting a parameter appends its stage, also to the swept option that was meant to lack it."""
    typed = [part for part in parts if part.typed]
    chosen = next((part for part in typed if part.name.lstrip("+").startswith(f"{PLUGIN}/")), None)
    if chosen is None or any(ORDER in part.entries for part in typed if part is not chosen):
        return
    key = chosen.name.partition("=")[0]
    swept = swept_options(key)
    for edit in (part for part in typed if part is not chosen):
        for name in (name for name, entry in edit.entries.items() if _is_on(entry)):
            if swept is None:  # all that we know is this job
                lacking = [] if chosen.entries else [chosen.name]
            elif any(name in stages for stages in swept.values()):
                lacking = [f"{key}={option}" for option, stages in swept.items() if name not in stages]
            else:
                lacking = []
            if lacking:
                raise ConfigError(
                    f"{edit.name} would add {name} to {lacking[0]}, which is meant to lack it. "
                    f"Choose the option that has it, and sweep {path}.{name}.enabled=true,false or {path}.{ORDER}."
                )


def _is_on(entry: Any) -> bool:
    return isinstance(entry, dict) and entry.get("enabled") is not False


def _refuse_changed_order(parts: list[Layer], path: str) -> None:
    """In OmegaConf, the first file to mention a stage fixes its place."""
    merged = list(dict.fromkeys(name for part in parts for name in part.entries))
    if ORDER in merged or not all(isinstance(part.value, dict) for part in parts):
        return
    moved = {name for part in parts for name in part.entries if name not in placed_as_written(part.entries)}
    for part in parts:
        written = [name for name in part.entries if name not in moved]
        if written != [name for name in merged if name in written]:
            raise ConfigError(
                f"{part.name} writes {path} in the order {format_value(written)}, but Hydra merges it into "
                f"{format_value(merged)}. Give the order that you want in {path}.{ORDER}."
            )
