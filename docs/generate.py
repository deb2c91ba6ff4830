"""Writes the pages that are derived from the code. Run it with `make docs`."""

import json
from pathlib import Path

from envfactory.config.layers import GROUPS
from envfactory.config.presets import options, summary
from envfactory.config.settings import Evaluation, Settings
from envfactory.reference.catalogue import catalogue
from envfactory.reference.schema import schema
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
        "# Reference",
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


def pages():
    return {
        DOCS / "reference.md": reference(),
        DOCS / "schema.json": json.dumps(schema(), separators=(",", ":")) + "\n",
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
