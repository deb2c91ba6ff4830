"""What is legal but doubtful: in a plan before any step, and in the values that real steps give."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from envfactory.config.settings import WarningName


@dataclass(frozen=True)
class Advice:
    name: WarningName
    reason: str
    fix: tuple[str, ...] = ()  # overrides

    def __str__(self) -> str:
        fix = f" To fix it: {' '.join(self.fix)}" if self.fix else ""
        return f"{self.name}: {self.reason}{fix} To keep it: silence=[{self.name}]"


def unsilenced(advice: Iterable[Advice], silence: Sequence[WarningName]) -> list[Advice]:
    return [one for one in dict.fromkeys(advice) if one.name not in silence]
