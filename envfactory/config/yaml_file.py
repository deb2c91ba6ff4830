"""Reading YAML or JSON as people save it, within limits, with file and line in every error; and writing it back."""

import re
from pathlib import Path
from typing import Any

import yaml

from envfactory import limits
from envfactory.errors import ConfigError
from envfactory.stages.params import Blank

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads 010 as 8, 1:30 as 90, and 1e6 and -.5 as text. We read numbers as they look.
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*$")
_FLOAT = re.compile(
    r"[-+]?(([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))$|\.(nan|NaN|NAN)$"
)
_NO_BREAK_SPACE = "\u00a0"
_DROPPED_TAGS = {_TAG + name for name in ("int", "float", "timestamp", "value")}


class Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in _DROPPED_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self._depth = 0
        self._extents: dict[int, tuple[int, int]] = {}  # by node: its size and height with aliases expanded

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > limits.NESTING:
            raise _fault(f"nesting goes past the limit of {limits.NESTING} levels", mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.ScalarNode) and node.style is None and _NO_BREAK_SPACE in node.value:
            raise _fault(f"{node.value!r:.60} is not what it looks like", mark)
        if is_alias and id(node) not in self._extents:
            raise _fault("an alias stands inside its own anchor, and would expand for ever", mark)
        if not is_alias:
            self._measure(node, mark)
        return node

    def _measure(self, node: Any, mark: Any) -> None:
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
            children = [child for pair in children for child in pair]
        extents = [self._extents[id(child)] for child in children]
        size, height = 1 + sum(size for size, _ in extents), 1 + max((height for _, height in extents), default=0)
        if size > limits.YAML_NODES:
            raise _fault(f"with aliases expanded, it has more than the limit of {limits.YAML_NODES:,} values", mark)
        if height > limits.NESTING:
            raise _fault(f"with aliases expanded, nesting goes past the limit of {limits.NESTING} levels", mark)
        self._extents[id(node)] = size, height


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in lines:
                raise _fault(f"the key {key.value} is repeated from line {lines[key.value]}; keep one", key.start_mark)
            lines[key.value] = key.start_mark.line + 1


def _fault(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


Loader.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
Loader.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+0123456789."))
Loader.add_constructor(_TAG + "int", lambda loader, node: int(str(node.value).replace("_", "")))
Loader.add_constructor(_TAG + "null", lambda loader, node: None if node.value else Blank())
Loader.add_constructor(_TAG + "python/tuple", lambda loader, node: loader.construct_sequence(node, deep=True))  # type: ignore[arg-type]


def read_yaml(path: Path, loader: type[Loader] = Loader) -> dict[Any, Any]:
    """The file's one mapping. A value left empty is `Blank`."""
    try:
        with path.open("rb") as file:
            text = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}. Check the path.") from None
    if len(text) > limits.FILE_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {limits.FILE_BYTES // 1024} KiB. Is it the right file?")
    if path.suffix.lower() == ".json":  # where a tab can only be white space, though YAML forbids it
        text = text.replace(b"\t", b" ")
    try:
        documents = [document for document in yaml.load_all(text, loader) if not isinstance(document, Blank)]
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark
        context = f" ({error.context}, line {error.context_mark.line + 1})" if error.context_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if _NO_BREAK_SPACE.encode() in text:
            hint += " The file has no-break spaces, as text copied from a page does. Replace them with plain ones."
        raise ConfigError(f"{path}, line {mark.line + 1}: {error.problem}{context}.{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text[: error.position].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (ValueError, KeyError) as error:  # an explicit tag on a value that does not fit it
        raise ConfigError(f"{path}: a value does not fit its tag ({error}). Remove the tag.") from None
    if len(documents) > 1:
        raise ConfigError(f"{path} holds {len(documents)} YAML documents, parted by ---. Keep one.")
    if documents and not isinstance(documents[0], dict):
        raise ConfigError(f"{path} must be a mapping, such as `env: CartPole-v1`, but is {documents[0]!r:.60}.")
    return documents[0] if documents else {}


class _Dumper(yaml.SafeDumper):
    # Quotes whatever we, or any other reader, would take for something else.
    yaml_implicit_resolvers = {
        first: [*yaml.SafeDumper.yaml_implicit_resolvers.get(first, []), *resolvers]
        for first, resolvers in Loader.yaml_implicit_resolvers.items()
    }

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # Only double quotes keep a no-break space or a Unicode line break as it is.
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def as_yaml(mapping: Any) -> str:
    return yaml.dump(mapping, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=100)


def escaped(value: Any) -> Any:
    """The value with each `${` written so that it stays text, and is not taken for an interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if type(value) is list:
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if type(value) is str else value


def without_blanks(value: Any) -> Any:
    """The value as plain YAML has it, with null for what was left empty."""
    if isinstance(value, dict):
        return {key: without_blanks(item) for key, item in value.items()}
    if type(value) is list:
        return [without_blanks(item) for item in value]
    return None if isinstance(value, Blank) else value
