"""A layer is one file or one override. Layers are brought to one spelling, then merged in order."""

from collections.abc import Mapping
from typing import Any

from envfactory.config.settings import TOP_LEVEL_KEYS
from envfactory.errors import ConfigError
from envfactory.stages.params import format_value, is_null
from envfactory.stages.spec import STACKS
from envfactory.stages.stack import ORDER, as_mapping, fold_case

GROUPS = (*STACKS, "learner")  # the keys that are also Hydra groups, beside `experiment`
_PLACEMENTS = ("before", "after")


def is_interpolation(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def is_choice(value: Any) -> bool:
    """Whether a value given for a group names one of its options."""
    return isinstance(value, str) and not is_null(value) and not is_interpolation(value)


def tidy(written: Mapping[Any, Any]) -> dict[str, Any]:
    """The layer with known keys in our letter case and every stack as a mapping."""
    layer = fold_case(written, (*TOP_LEVEL_KEYS, "experiment"), "")
    for key, value in layer.items():
        if key in STACKS and not is_choice(value):
            layer[key] = as_mapping(key, value)
        elif key in ("evaluation", "learner") and isinstance(value, Mapping) and "_target_" not in value:
            layer[key] = fold_case(value, [str(name).lower() for name in value], f"{key}.")
    return layer


def merge(config: dict[str, Any], layer: Mapping[str, Any], extends_order: bool = True) -> None:
    """Put a tidy layer on top of `config`. With `extends_order`, a new stage joins an earlier layer's `order`."""
    for key, value in layer.items():
        if key in STACKS:
            config[key] = _merge_stack(key, config.get(key, {}), value, extends_order) if value else {}
        elif key == "learner" and isinstance(value, Mapping) and _is_another_learner(config.get(key), value):
            config[key] = dict(value)
        else:
            config[key] = _merged(config.get(key), value)


def _is_another_learner(old: Any, new: Mapping[str, Any]) -> bool:
    had = isinstance(old, Mapping) and (old.get("_target_") or old.get("type"))
    return bool(had) and (new.get("_target_") or new.get("type") or had) != had and had != "random"


def _merged(old: Any, new: Any) -> Any:
    if not isinstance(new, dict):  # a Dict space is a Mapping, but is one value
        return new
    kept = dict(old) if isinstance(old, dict) else {}
    return kept | {key: _merged(kept.get(key), value) for key, value in new.items()}


def _merge_stack(stack: str, old: dict[str, Any], new: dict[str, Any], extends_order: bool) -> dict[str, Any]:
    merged = {name: dict(entry) if isinstance(entry, dict) else entry for name, entry in old.items()}
    for name, entry in merged.items():
        # A later word on where a stage goes replaces an earlier one.
        moved_again = isinstance(new.get(name), dict) and any(side in new[name] for side in _PLACEMENTS)
        if isinstance(entry, dict) and (moved_again or ORDER in new):
            merged[name] = {key: value for key, value in entry.items() if key not in _PLACEMENTS}
    merged = _merged(merged, new)
    if extends_order and ORDER not in new and isinstance(order := old.get(ORDER), list | tuple):
        merged[ORDER] = [*order, *(name for name in new if name not in old and name not in order)]
    names = list(merged) if ORDER in new else _in_written_order(stack, old, placed_as_written(new), list(merged))
    return {name: merged[name] for name in names}


def placed_as_written(stages: Mapping[str, Any]) -> list[str]:
    """The stages that have no `before` or `after`."""
    return [name for name, entry in stages.items() if isinstance(entry, dict) and not set(entry) & set(_PLACEMENTS)]


def _in_written_order(stack: str, old: Mapping[str, Any], written: list[str], names: list[str]) -> list[str]:
    """`names`, rearranged so that the order in which this layer wrote its stages holds."""
    earlier = [name for name in old if isinstance(old[name], dict)]
    if set(earlier) <= set(written):
        return written + [name for name in names if name not in written]
    known = [name for name in written if name in earlier]
    if known != [name for name in earlier if name in written]:
        raise ConfigError(
            f"{stack} is written in the order {format_value(written)}, but builds on {format_value(earlier)}. "
            f"Write all of the stages, or give {stack}.{ORDER}."
        )
    arranged = list(earlier)
    for place, name in enumerate(written):
        if name not in earlier:
            follower = next((later for later in written[place:] if later in earlier), None)
            arranged.insert(len(arranged) if follower is None else arranged.index(follower), name)
    return arranged + [name for name in names if name not in arranged]
