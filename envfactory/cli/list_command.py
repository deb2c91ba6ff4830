"""`envfactory list`."""

import argparse
import json
from typing import Any

from rich.text import Text

from envfactory.cli.output import Output, lines, table
from envfactory.cli.reference.catalogue import Entry, catalogue
from envfactory.cli.reference.schema import schema
from envfactory.config.layers import GROUPS
from envfactory.config.presets import options, summary
from envfactory.stages.params import format_value


def execute(arguments: argparse.Namespace) -> Output:
    if arguments.schema:
        document = schema()
        return Output(document, json.dumps(document, indent=1) + "\n")
    groups = {
        group: {name: summary(path) for name, path in options(group).items()} for group in ("experiment", *GROUPS)
    }
    experiments = table("<name", "", title="Experiments: envfactory run NAME")
    for name, text in groups["experiment"].items():
        experiments.add_row(Text(name, "cyan"), text)
    choices = table("group", "options", title="Options: GROUP=OPTION")
    for group in GROUPS:
        choices.add_row(Text(group, "cyan"), ", ".join(groups[group]))
    stages = table("<in", "<name", "", title="Stages and learners: STACK.NAME.PARAMETER=VALUE")
    for family, entries in catalogue().items():
        for place, entry in enumerate(entries):
            home = "" if place else "\n".join(entry.homes[:2])
            stages.add_row(home, Text(entry.name, "cyan"), lines(Text(entry.summary), _parameters(entry)))
        if family != "learner":
            stages.add_section()
    data = {
        "experiments": groups.pop("experiment"),
        "options": groups,
        "stages": {family: {entry.name: _facts(entry) for entry in entries} for family, entries in catalogue().items()},
    }
    return Output(data, [experiments, choices, stages])


def _parameters(entry: Entry) -> Text:
    return Text(" ").join(
        Text(one.name, "bold") if one.required else Text.assemble(one.name, (f"={format_value(one.default)}", "dim"))
        for one in entry.parameters
    )


def _facts(entry: Entry) -> dict[str, Any]:
    defaults = {one.name: {"required": True} if one.required else {"default": one.default} for one in entry.parameters}
    return {"summary": entry.summary, "in": entry.homes, "parameters": defaults}
