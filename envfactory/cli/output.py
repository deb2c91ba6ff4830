"""What commands print. Everything is `Text`, so that nothing a user wrote is read as markup."""

import io
import json
import math
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

_PIPED_WIDTH = 120


def console(stderr: bool = False) -> Console:
    screen = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = max(screen.width, _PIPED_WIDTH)
    return screen


@dataclass(frozen=True)
class Output:
    data: Any  # for --json
    parts: Sequence[Any] | str  # a string is printed exactly as it is
    status: int = 0

    def show_json(self) -> None:
        print(json.dumps(_json_ready(self.data), indent=1, default=str))

    def show(self) -> None:
        if isinstance(self.parts, str):
            print(self.parts, end="")
            return
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a pipe on Windows has no arrow, say
        screen = console()
        for part in self.parts:
            screen.print(part, soft_wrap=isinstance(part, str | Text))


def say(*parts: Any) -> None:
    for part in parts:
        console(stderr=True).print(part, soft_wrap=True)


def table(*columns: str, title: str | None = None) -> Table:
    """A column whose name starts with `<` or `>` is set to that side, and never wraps."""
    made = Table(
        box=box.SIMPLE_HEAD,
        title=title and Text(title, "bold"),
        title_justify="left",
        pad_edge=False,
        collapse_padding=True,
    )
    for name in columns:
        justify: Any = "right" if name.startswith(">") else "left"
        made.add_column(Text(name.lstrip("><")), justify=justify, overflow="fold", no_wrap=name.startswith((">", "<")))
    return made


def lines(*texts: Text) -> Text:
    return Text("\n").join(text for text in texts if text)


def warning(advice: Mapping[str, Any], about: str = "") -> Text:
    fix = f"To fix it: {shlex.join(advice['fix'])}\n  " if advice["fix"] else ""
    silence = shlex.quote(f"silence=[{advice['name']}]")
    return Text.assemble(
        ("warning", "bold yellow"),
        f"{about}: {advice['reason']}\n  ",
        (fix, "green"),
        (f"To keep it: {silence}", "dim"),
    )


def _json_ready(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {str(key): _json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_ready(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def progress_bar(unit: str, total: int, done: int = 0) -> Iterator[tuple[Console, Callable[[int], None]]]:
    """On stderr, and only on a terminal. Gives the console to print above it with, and a function that sets it."""
    screen = console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn(unit), TimeRemainingColumn()
    bar = Progress(*columns, console=screen, transient=True)
    with bar if screen.is_terminal else nullcontext():  # before Rich 14.3, a disabled bar still prints a blank line
        task, shown = bar.add_task(unit, total=total, completed=done), done

        def update(count: int) -> None:
            nonlocal shown
            if (count - shown) * 1000 >= total:  # an update costs more than a step
                bar.update(task, completed=(shown := count))

        yield screen, update
