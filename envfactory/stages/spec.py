"""One stage of a stack as plain, checked data."""

import fnmatch
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from envfactory.errors import ConfigError, located, suggest
from envfactory.imports import locate
from envfactory.stages.base import Stage, registry
from envfactory.stages.foreign_wrapper import ForeignWrapper
from envfactory.stages.params import Declared, format_value, is_null, param, parameters, read_arguments, read_parameters
from envfactory.stages.user import guard

# Each stack, in the order in which they are shown, and the family of stages that it takes.
STACKS = {
    "wrappers": "wrapper",
    "connectors": "observation",
    "filters": "observation",
    "rewards": "reward",
    "actions": "action",
    "state_filters": "observation",
}


When = Literal["always", "training", "evaluation"]


class Common(Declared):
    """Keys that any stage takes, beside its own parameters."""

    type: str | None = param("the stage's type, if its name is something else", default=None)
    _target_: str | None = param("the import path of your own stage or wrapper", default=None)
    enabled: bool = param("false switches the stage off and keeps its parameters", default=True)
    when: When | None = param("run it only in training, or only in evaluation; null is its default", default=None)
    before: str | None = param("move the stage to just before this one", default=None)
    after: str | None = param("move the stage to just after this one", default=None)
    keys: tuple[str, ...] | None = param("only these Dict entries; the rest pass through", default=None)
    agents: tuple[str, ...] | None = param("only the agents that match these globs", default=None)


def common_keys(stack: str) -> tuple[str, ...]:
    lacking = {"wrappers": ("keys", "agents"), "rewards": ("keys",), "state_filters": ("agents",)}.get(stack, ())
    return tuple(key for key in parameters(Common) if key not in lacking)


@dataclass(frozen=True)
class Spec:
    stack: str
    name: str
    type: str | None  # None if there is a `target`
    target: str | None
    params: dict[str, Any]
    keys: tuple[str, ...] | None = None
    agents: tuple[str, ...] | None = None
    when: str = "always"

    def runs(self, evaluation: bool) -> bool:
        """A wrapper that adds an entry to the observation stays on whatever its `when`, so that spaces do too."""
        return self.is_due(evaluation) or bool(self.type == "randomize" and self.params["observe"])

    def is_due(self, evaluation: bool) -> bool:
        return self.when in ("always", "evaluation" if evaluation else "training")

    @property
    def path(self) -> str:
        return f"{self.stack}.{self.name}"

    @property
    def alters_steps(self) -> bool:
        return self.stack == "wrappers" and (self.type is None or registry()["wrapper"][self.type].alters_steps)

    @property
    def shapes_statistics(self) -> bool:
        """Whether statistics that were gathered without it are of no use with it."""
        if self.stack != "wrappers" or self.type is None:
            return True
        return self.alters_steps and not registry()["wrapper"][self.type].only_ends_episodes

    def as_mapping(self) -> dict[str, Any]:
        """The stage as a config would write it, with every default spelt out."""
        common = {"type": self.type if self.type != self.name else None, "_target_": self.target}
        scope = {"keys": self.keys, "agents": self.agents}
        if self.when != _default_when(self.stack, self.type):
            common["when"] = self.when
        written = {key: value for key, value in (common | scope).items() if value is not None} | self.params
        return {key: list(value) if isinstance(value, tuple) else value for key, value in written.items()}

    def changed(self) -> dict[str, Any]:
        """What `as_mapping` gives, without the parameters that have their default."""
        declared = parameters(registry()[STACKS[self.stack]][self.type]) if self.type else {}
        defaults = {name for name, one in declared.items() if one.default == self.params[name]}
        return {key: value for key, value in self.as_mapping().items() if key not in defaults}

    def create(self) -> Any:
        """A new stage or wrapper, not yet set up."""
        if self.stack != "wrappers":
            return guard(self._class()(**self.params), acts=self.stack == "actions")
        cls = self._class()
        wrapper = ForeignWrapper(target=cls, arguments=self.params) if self.target else cls(**self.params)
        wrapper.spec = self
        return wrapper

    def _class(self) -> Any:
        return locate(self.target) if self.target else registry()[STACKS[self.stack]][self.type or ""]


def _is_common(stack: str, key: str, written: Mapping[str, Any]) -> bool:
    if key == "when" and "_target_" in written:  # someone else's class may have an argument of that name
        return is_null(written[key]) or str(written[key]).strip().lower() in get_args(When)
    return key in common_keys(stack)


def _default_when(stack: str, kind: str | None) -> str:
    return registry()[STACKS[stack]][kind].default_when if kind else "always"


def read_common(stack: str, name: str, written: Mapping[str, Any]) -> Common:
    given = {key: value for key, value in written.items() if _is_common(stack, key, written)}
    return Common(**read_parameters(Common, given, f"{stack}.{name}"))


def read_spec(stack: str, name: str, written: Mapping[str, Any], import_targets: bool = True) -> Spec:
    """Check one stage. Without `import_targets`, the parameters of a `_target_` are kept as they are written."""
    path, common = f"{stack}.{name}", read_common(stack, name, written)
    given = {key: value for key, value in written.items() if not _is_common(stack, key, written)}
    for scope in ("keys", "agents"):
        if getattr(common, scope) == ():
            raise ConfigError(f"{path}.{scope} is [], which selects nothing. Remove it, or set {path}.enabled=false.")
    if common._target_ and common.type:
        raise ConfigError(f"{path} has both type={common.type} and _target_={common._target_}. Keep one.")
    kind = None if common._target_ else _registered_type(stack, common.type or name, path, "type" in written)
    if kind is not None:
        params = read_parameters(registry()[STACKS[stack]][kind], given, path, common_keys(stack))
    else:
        params = _target_parameters(stack, common._target_ or "", given, path) if import_targets else given
    spec = Spec(
        stack,
        name,
        kind,
        common._target_,
        params,
        common.keys,
        common.agents,
        common.when or _default_when(stack, kind),
    )
    if kind is not None:
        with located(path):
            registry()[STACKS[stack]][kind](**params)  # checks the parameters against one another
    return spec


def _registered_type(stack: str, written: str, path: str, explicit: bool) -> str:
    kind, known = written.lower(), registry()[STACKS[stack]]
    if kind in known:
        return kind
    homes = [other for other, family in STACKS.items() if kind in registry()[family] and other != "state_filters"]
    fix = suggest(kind, known)
    if homes:  # the same word may mean another thing there, so say what it does
        does = str(inspect.getdoc(registry()[STACKS[homes[0]]][kind])).splitlines()[0]
        fix = f'One of that name belongs in {" or ".join(homes)}: "{does}" If you meant another: {fix}'
    elif not explicit:
        fix += f" For a name of your own, also set {path}.type or {path}._target_."
    raise ConfigError(f"{path}: there is no {STACKS[stack]} stage called {written}. {fix}")


def _target_parameters(stack: str, target: str, given: Mapping[str, Any], path: str) -> dict[str, Any]:
    with located(f"{path}._target_"):
        found = locate(target)
    is_stage = isinstance(found, type) and issubclass(found, Stage)
    if stack == "wrappers" and callable(found) and not is_stage:
        return read_arguments(found, given, path)
    if stack == "wrappers":
        fix = "A stage goes in connectors, filters, rewards or actions." if is_stage else "Name a class or a function."
        raise ConfigError(f"{path}._target_ is {target}, which is not a wrapper. {fix}")
    if not is_stage:
        raise ConfigError(
            f"{path}._target_ is {target}, which is not a subclass of envfactory.Stage. "
            "A Gymnasium wrapper goes in wrappers."
        )
    return read_parameters(found, given, path, common_keys(stack))


def match_agents(globs: Sequence[str] | None, agents: Sequence[Any]) -> list[Any]:
    """The agents that any glob matches; all of them if there are no globs."""
    if globs is None:
        return list(agents)
    if not agents:
        raise ConfigError(f"agents is {format_value(globs)}, but this env has a single agent. Remove it.")
    for glob in globs:
        if not any(fnmatch.fnmatchcase(str(agent), glob) for agent in agents):
            raise ConfigError(
                f"agents has {glob}, which matches none of {format_value(list(agents))}. Correct the glob."
            )
    return [agent for agent in agents if any(fnmatch.fnmatchcase(str(agent), glob) for glob in globs)]
