"""Files that PyYAML wrote from Python objects. A tag is read as data, and what it names is never imported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from envfactory.config.yaml_file import Loader, read_yaml

_PYTHON = "tag:yaml.org,2002:python/"


@dataclass(frozen=True)
class Code:
    """Stands for a class, a function or an instance. It is refused wherever a plain value is needed."""

    tag: str

    def __repr__(self) -> str:
        return f"!!python/{self.tag}"


class _ForeignLoader(Loader):
    pass


def _construct(loader: Loader, kind: str, node: Any) -> Any:
    if kind == "object/apply:collections.OrderedDict" and isinstance(node, yaml.SequenceNode):
        try:
            return dict(*loader.construct_sequence(node, deep=True))
        except (TypeError, ValueError):
            problem = "an OrderedDict must hold a list of keys and values"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None
    return Code(kind)


_ForeignLoader.add_multi_constructor(_PYTHON, _construct)


def read_foreign_yaml(path: Path) -> dict[Any, Any]:
    return read_yaml(path, _ForeignLoader)
