"""Every stage and learner, with its words and parameters."""

import inspect
from dataclasses import dataclass

from envfactory.lab.learners.base import LEARNERS
from envfactory.stages import registry
from envfactory.stages.params import Parameter, parameters
from envfactory.stages.spec import STACKS


@dataclass(frozen=True)
class Entry:
    name: str
    homes: list[str]  # the keys of a config that take it
    doc: str
    parameters: list[Parameter]

    @property
    def summary(self) -> str:
        return self.doc.partition("\n")[0].replace("`", "")


def catalogue() -> dict[str, list[Entry]]:
    """By family."""
    homes = {family: [stack for stack in STACKS if STACKS[stack] == family] for family in registry()}
    return {
        family: [
            Entry(name, homes.get(family, [family]), inspect.getdoc(cls) or "", [*parameters(cls).values()])
            for name, cls in sorted(classes.items())
        ]
        for family, classes in (registry() | {"learner": LEARNERS}).items()
    }
