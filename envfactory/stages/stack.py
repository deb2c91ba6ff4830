"""A stack as people write it, read into its stages in run order."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from envfactory.errors import ConfigError, suggest
from envfactory.stages.base import registry
from envfactory.stages.params import Blank, Parameter, as_flag, format_value, is_null, parameters
from envfactory.stages.spec import STACKS, Common, Spec, common_keys, read_common, read_spec

ORDER = "order"
_ORDER = Parameter(ORDER, tuple[str, ...] | None, None)

Stacks = dict[str, tuple[Spec, ...]]
Values = dict[str, Any]  # of parameters, by their paths


def fold_case(written: Mapping[Any, Any], known: Iterable[str], path: str) -> dict[Any, Any]:
    """Spell as we do each key that is a known one in other letter case."""
    names, folded = set(known), {}
    for key, value in written.items():
        name = str(key).lower() if str(key).lower() in names else key
        if name in folded:
            raise ConfigError(f"{path}{name} is given twice, in different letter case. Keep one.")
        folded[name] = value
    return folded


def as_mapping(stack: str, written: Any) -> dict[str, Any]:
    """Any way of writing a stack as `{name: parameters or False}`, with `order` if it has one."""
    if is_null(written):
        return {}
    if isinstance(written, list | tuple):
        written = _from_list(stack, written)
    if not isinstance(written, Mapping):
        raise ConfigError(f"{stack} is {written!r}, but must be a mapping or a list of stages. For none, write {{}}.")
    known = registry()[STACKS[stack]]
    return {
        str(name): entry if name == ORDER else _stage_entry(stack, str(name), entry)
        for name, entry in fold_case(written, [*known, ORDER], f"{stack}.").items()
    }


def _from_list(stack: str, items: Sequence[Any]) -> dict[str, Any]:
    stages: dict[str, Any] = {}
    for item in items:
        if isinstance(item, Mapping) and isinstance(kind := item.get("type", item.get("_target_")), str):
            if next(iter(item)) not in ("type", "_target_") and is_null(next(iter(item.values()))):
                raise ConfigError(
                    f"{stack} has the entry {format_value(item)}. Indent the keys under the stage's name."
                )
            item = {kind.rpartition(".")[2]: item}
        elif isinstance(item, str) and item:
            item = {item: {}}
        if not isinstance(item, Mapping) or len(item) != 1:
            raise ConfigError(
                f"{stack} has the entry {format_value(item) or 'null'}. "
                "Write each as `- name` or `- name: {parameters}`, "
                "with the parameters indented further than the name."
            )
        [(name, entry)] = item.items()
        if name in stages:
            raise ConfigError(f"{stack} lists {name} twice. Name the second, as in `- second: {{type: {name}}}`.")
        stages[name] = entry
    return stages


def _stage_entry(stack: str, name: str, entry: Any) -> Any:
    path = f"{stack}.{name}"
    if as_flag(entry) is False:
        return False
    if is_null(entry) or as_flag(entry):
        shown = "empty" if isinstance(entry, Blank) else format_value(entry)
        raise ConfigError(
            f"{path} is {shown}, which could mean on or off. To switch it on, write {path}={{}} "
            f"(in a file, `{name}: {{}}`); to switch it off, {path}.enabled=false; to remove it, ~{path}."
        )
    cls = registry()[STACKS[stack]].get(str(entry.get("type", name) if isinstance(entry, Mapping) else name).lower())
    own = list(parameters(cls)) if cls else []
    if not isinstance(entry, Mapping):
        example = f"{path}.{own[0]}={format_value(entry)}" if own else f"{path}={{}}"
        raise ConfigError(f"{path} is {format_value(entry)}, but must be a mapping of parameters, as in {example}.")
    return fold_case(entry, [*common_keys(stack), *([] if "_target_" in entry else own)], f"{path}.")


def read_stack(stack: str, written: Any, import_targets: bool = True) -> tuple[Spec, ...]:
    """The stages that will run, checked and in order."""
    entries = as_mapping(stack, written)
    order = _ORDER.read(entries.pop(ORDER, None), f"{stack}.{ORDER}")
    names = list(entries) if order is None else _ordered(stack, order, entries)
    common = {name: read_common(stack, name, entry) for name, entry in entries.items() if entry is not False}
    specs: dict[str, Spec] = {}
    for name, settings in common.items():
        runs = settings.enabled and name in names
        # A stage that is off may lack parameters, but a typo in it would hide until the day it is switched on.
        if runs or not _only_incomplete(stack, name, entries[name]):
            spec = read_spec(stack, name, entries[name], import_targets and runs)
            specs |= {name: spec} if runs else {}
    return tuple(specs[name] for name in _moved(stack, names, common, entries) if name in specs)


def _only_incomplete(stack: str, name: str, entry: Mapping[str, Any]) -> bool:
    return name in registry()[STACKS[stack]] and set(entry) <= set(common_keys(stack))


def _ordered(stack: str, order: Sequence[str], entries: dict[str, Any]) -> list[str]:
    """The names in `order`. One that is a type and not yet in `entries` is added with its defaults."""
    known = registry()[STACKS[stack]]
    names = [name if name in entries else name.lower() for name in order]
    for name in names:
        if name not in entries and name not in known:
            raise ConfigError(
                f"{stack}.{ORDER} names {name}, which is not a stage. {suggest(name, [*entries, *known])}"
            )
        if names.count(name) > 1:
            raise ConfigError(
                f"{stack}.{ORDER} names {name} twice. To use a type twice, set {stack}.second.type={name}."
            )
        entries.setdefault(name, {})
    return names


def _moved(stack: str, names: list[str], common: Mapping[str, Common], entries: Mapping[str, Any]) -> list[str]:
    """`names` after every `before` and `after`."""
    moves: list[tuple[str, str, str]] = []
    for name, settings in common.items():
        if settings.before and settings.after:
            raise ConfigError(f"{stack}.{name} has before={settings.before} and after={settings.after}. Keep one.")
        side, anchor = ("before", settings.before) if settings.before else ("after", settings.after)
        if anchor is None:
            continue
        anchor, others = anchor if anchor in entries else anchor.lower(), [other for other in entries if other != name]
        if anchor not in others:
            raise ConfigError(
                f"{stack}.{name}.{side} is {anchor}, which is not another stage of {stack}. {suggest(anchor, others)}"
            )
        if name in names and anchor in names:
            # Stages that follow the same anchor keep their written order if the last one moves first.
            moves.insert(0 if side == "after" else len(moves), (name, side, anchor))
    for _ in moves:
        for name, side, anchor in moves:
            names.remove(name)
            names.insert(names.index(anchor) + (side == "after"), name)
    if any((names.index(name) < names.index(anchor)) != (side == "before") for name, side, anchor in moves):
        written = ", ".join(f"{name}.{side}={anchor}" for name, side, anchor in moves)
        raise ConfigError(f"{stack}: no order satisfies {written}. Give the whole order in {stack}.{ORDER}.")
    return names


def read_stacks(config: Mapping[str, Any], import_targets: bool = True) -> Stacks:
    return {stack: read_stack(stack, config.get(stack), import_targets) for stack in STACKS}


def stacks_as_mapping(stacks: Stacks) -> dict[str, dict[str, Any]]:
    """The inverse of `read_stacks`."""
    return {stack: {spec.name: spec.as_mapping() for spec in specs} for stack, specs in stacks.items()}


def values_of(stacks: Stacks) -> Values:
    specs = (spec for stack in stacks.values() for spec in stack)
    return {f"{spec.path}.{name}": value for spec in specs for name, value in spec.params.items()}


def changes(old: Stacks, new: Stacks) -> Values:
    """The new values of the parameters that both have, where they differ."""
    before, after = values_of(old), values_of(new)
    return {path: one for path, one in after.items() if format_value(before.get(path, one)) != format_value(one)}


def with_values(stacks: Stacks, values: Values) -> Stacks:
    """A value of a parameter that these stacks lack is passed over."""

    def changed(spec: Spec) -> Spec:
        given = {name: values[path] for name in spec.params if (path := f"{spec.path}.{name}") in values}
        return read_spec(spec.stack, spec.name, spec.as_mapping() | given) if given else spec

    return {stack: tuple(map(changed, specs)) for stack, specs in stacks.items()}


def stacks_in_brief(stacks: Stacks) -> dict[str, list[str]]:
    """For a report: each stage's name, with the parameters that differ from its defaults."""
    return {
        stack: [
            " ".join([spec.name, *(f"{key}={format_value(value)}" for key, value in spec.changed().items())])
            for spec in specs
        ]
        for stack, specs in stacks.items()
        if specs
    }


def step_limit(wrappers: Iterable[Spec], simulator_limit: int | None) -> int | None:
    """The most agent steps in an episode."""
    limit = simulator_limit
    for spec in wrappers:
        limit = spec.create().step_limit(limit)
    return limit
