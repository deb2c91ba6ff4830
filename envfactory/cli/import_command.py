"""`envfactory import`."""

import argparse
from pathlib import Path

from envfactory.cli.output import Output, say
from envfactory.interop.importers.rllib import import_rllib
from envfactory.interop.importers.zoo import import_zoo


def execute(options: argparse.Namespace) -> Output:
    path = Path(options.file).expanduser()
    imported = import_zoo(path, options.env) if options.tool == "zoo" else import_rllib(path)
    say(*(f"note: {note}" for note in imported.notes))
    return Output({"config": imported.config, "notes": imported.notes}, imported.as_yaml())
