"""The errors we raise, and the wording they share."""

import difflib
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ConfigError(ValueError):
    """A config, file or request that can't mean what its author wants. The message gives the fix.

    Examples:
        >>> envfactory.make("env=CartPole-v1", "num_env=2")
        Traceback (most recent call last):
        envfactory.errors.ConfigError: num_env (set to 2) is not a known key. Did you mean num_envs?
    """


class DataError(ValueError):
    """A value that would silently corrupt results: a NaN, a wrong shape, a category out of range.

    Examples:
        >>> env.pipeline.action([np.nan])
        Traceback (most recent call last):
        envfactory.errors.DataError: actions.clip: row 0 is NaN
    """


class RowError(DataError):
    """A `DataError` in one entry of a batch. Whoever knows the stage and the rows puts their names to it."""

    def __init__(self, entry: int, problem: str) -> None:
        super().__init__(entry, problem)
        self.entry, self.problem = entry, problem

    def __str__(self) -> str:
        return f"row {self.entry} {self.problem}"


def note_stage(error: Exception, path: str) -> None:
    if (note := f"This was in {path}.") not in getattr(error, "__notes__", ()):
        error.add_note(note)


class WorkerError(RuntimeError):
    """An `async` worker raised, died or timed out.

    Attributes:
        index: Of the env that it was working on, if that is known.

    Examples:
        >>> envfactory.WorkerError("env 3 did not answer", index=3).index
        3
    """

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index


_MOST_NAMES_LISTED = 24


def suggest(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = {str(option).lower(): str(option) for option in known}
    if nearest := difflib.get_close_matches(str(name).lower(), names, n=1):
        return f"Did you mean {names[nearest[0]]}?"
    if len(names) > _MOST_NAMES_LISTED:
        return "Check the spelling."
    return f"Choose from: {', '.join(names.values())}." if names else "There are none to choose from."


def exit_status(code: int | None) -> str:
    return f"exit code {code}" + (f" ({signal.strsignal(-code)})" if code and code < 0 else "")


def printable(text: str) -> str:
    """With a space for each line break or control character."""
    return "".join(character if character.isprintable() else " " for character in text)


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put a dotted path or a file name in front of a `ConfigError` raised inside."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from error.__cause__
