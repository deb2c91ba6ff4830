"""The rows of docs/wrapper-table.md, as data."""

import re

import yaml
from tools import ROOT


def _rows(section):
    """Each wrapper's lines of YAML, and its notes."""
    cells = re.findall(r"(?m)^\| (`.*?) \| (.*?) \|(.*)\|$", section)
    return {
        name: (re.findall("`(.*?)`", lines), notes.strip())
        for names, lines, notes in cells
        for name in re.findall(r"`(\w+)`", names)
    }


_SECTIONS = (ROOT / "docs/wrapper-table.md").read_text(encoding="utf-8").split("\n## ")[1:]
TABLE = {section.partition("\n")[0]: _rows(section) for section in _SECTIONS}


def config_of(library, wrapper):
    return yaml.safe_load("\n".join(TABLE[library][wrapper][0]))
