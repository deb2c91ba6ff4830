"""Statistics from one pipeline to another: in deltas, or directly within a process."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from envfactory.errors import ConfigError, DataError
from envfactory.pipeline.groups import Group, with_statistics
from envfactory.pipeline.outline import Outline, difference, fingerprint
from envfactory.pipeline.statistics import Ledger, Statistics, latest


def packed(facts: Outline, groups: Sequence[Group], ledger_of: Callable[[Statistics], Ledger]) -> dict[str, np.ndarray]:
    arrays = {"pipeline": fingerprint(facts)}
    for key, (_, statistics) in with_statistics(groups).items():
        arrays |= statistics.pack(key, ledger_of(statistics))
    return arrays


def take_in(facts: Outline, groups: Sequence[Group], deltas: Sequence[Mapping[str, np.ndarray]]) -> None:
    """All are checked before anything changes."""
    heard: dict[Statistics, Ledger] = {}
    try:
        if not all(np.array_equal(delta["pipeline"], fingerprint(facts)) for delta in deltas):
            raise ConfigError("a delta comes from a pipeline with other stacks or spaces. Use one config for all.")
        for key, (bound, statistics) in with_statistics(groups).items():
            having = [delta for delta in deltas if bound.spec.when == "always" or f"{key}/blocks" in delta]
            heard[statistics] = latest(heard.get(statistics, {}), *(statistics.unpack(key, one) for one in having))
    except ConfigError:
        raise
    except (LookupError, ValueError, TypeError) as error:
        raise DataError(f"merge takes what delta() or merge() returned, and this is not whole: {error!r}") from None
    for statistics, ledger in heard.items():
        statistics.merge(ledger)


def pool(outlines: Sequence[Outline], everyone: Iterable[Mapping[str, Statistics]]) -> None:
    for place, facts in enumerate(outlines):
        if differing := difference(outlines[0], facts, "in pipeline 0", f"in pipeline {place}"):
            raise ConfigError(f"these pipelines can't be synced: {differing}. Use one config for all.")
    by_key: dict[str, list[Statistics]] = {}
    for own in everyone:
        for key, statistics in own.items():
            by_key.setdefault(key, []).append(statistics)
    for alike in by_key.values():
        merged = latest(*(statistics.snapshot()[1] for statistics in alike))
        for statistics in alike:
            statistics.merge(merged)
