"""Writes the pages that are derived from the code. Run it with `make docs`."""

import inspect
import json
import re
import textwrap
from pathlib import Path
from types import FunctionType

import envfactory
from envfactory.cli.reference.catalogue import catalogue
from envfactory.cli.reference.schema import schema
from envfactory.config.layers import GROUPS
from envfactory.config.presets import options, summary
from envfactory.config.settings import Evaluation, Settings
from envfactory.pipeline.functional import Functional
from envfactory.stages.params import describe_type, format_value, parameters
from envfactory.stages.spec import Common

DOCS = Path(__file__).resolve().parent
TITLES = {
    "wrapper": "Wrappers",
    "observation": "Observation stages",
    "reward": "Reward stages",
    "action": "Action stages",
    "learner": "Learners",
}


def table(declared, prefix=""):
    rows = [
        f"| `{prefix}{one.name}` | {'required' if one.required else f'`{format_value(one.default)}`'} "
        f"| {describe_type(one.hint)} | {one.doc} |"
        for one in declared
    ]
    return "\n".join(["| Key | Default | Takes | Meaning |", "|---|---|---|---|", *rows]) if rows else ""


def reference():
    presets = [
        f"| `{group}={name}` | {summary(path)} |"
        for group in ("experiment", *GROUPS)
        for name, path in options(group).items()
        if name != "none"
    ]
    parts = [
        "# Config reference",
        "`make docs` writes this page from the code.",
        "## Settings",
        table(parameters(Settings).values()),
        table(parameters(Evaluation).values(), "evaluation."),
        "## Experiments and options",
        "Every stack also has the option `none`.",
        "\n".join(["| Option | What it is |", "|---|---|", *presets]),
        "## Keys that any stage takes",
        table(parameters(Common).values()),
    ]
    for family, entries in catalogue().items():
        parts += [f"## {TITLES[family]}", "They go in " + " or ".join(f"`{home}`" for home in entries[0].homes) + "."]
        for entry in entries:
            parts += [f"### `{entry.name}`", entry.doc, table(entry.parameters)]
    return "\n\n".join(filter(None, parts)) + "\n"


def public_objects():
    """Each public name with what it names, a class's methods after it."""
    found = {f"envfactory.{name}": getattr(envfactory, name) for name in envfactory.__all__ if name != "spaces"}
    found |= {"Functional": Functional}
    found |= {f"envfactory.spaces.{name}": getattr(envfactory.spaces, name) for name in envfactory.spaces.__all__}
    for name, one in found.items():
        yield name, one
        for method, member in vars(one).items() if inspect.isclass(one) else ():
            member = getattr(member, "__func__", member)
            if not method.startswith("_") and isinstance(member, FunctionType | property) and member.__doc__:
                yield f"{one.__name__}.{method}", member


def signature(name, function):
    """As it is written in the source, where the types have their short names."""
    written = re.search(r"(?s)def \w+(\(.*?\)(?: -> [^\n]*)?):\n", inspect.getsource(function))[1]
    arguments = re.sub(r"\((self|cls)(, )?", "(", re.sub(r"(?<=\() | (?=\) ->)", "", " ".join(written.split())))
    return name.rpartition(".")[2] + arguments.replace(",)", ")")


def as_markdown(docstring):
    text, *sections = re.split(r"(?m)^(Args|Attributes|Returns|Examples):\n", docstring)
    parts = [text.strip()]
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Examples":
            parts.append(f"```pycon\n{body.strip()}\n```")
        elif title == "Returns":
            parts.append(f"Returns: {body.strip()}")
        else:
            parts.append(re.sub(r"(?m)^(\*?\w+):", r"- `\1`:", body.strip()))
    return parts


def python_reference():
    parts = [
        "# Python reference",
        "`make docs` writes this page from the docstrings.",
        "In the examples, `np` and `gymnasium` are imported, `env` is "
        '`envfactory.make("mujoco", "env=Pendulum-v1")` after a few steps, and `episode` is a recording of 10 of them. '
        "An `Array` is one of NumPy, torch or JAX, and a `Tree` is an array or a nest of dicts and tuples of them.",
    ]
    for name, one in public_objects():
        parts.append(f"## {name}" if name.startswith("envfactory") or inspect.isclass(one) else f"### {name}")
        if inspect.isfunction(one):
            parts.append(f"`{signature(name, one)}`")
        parts += as_markdown(inspect.getdoc(one))
    return "\n\n".join(parts) + "\n"


def pages():
    return {
        DOCS / "reference.md": reference(),
        DOCS / "python.md": python_reference(),
        DOCS / "schema.json": json.dumps(schema(), separators=(",", ":")) + "\n",
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
