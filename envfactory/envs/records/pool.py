"""A record's pipeline file, which pools the samples of all the record's training envs, each once."""

import functools
from pathlib import Path

from envfactory.envs.records.attempts import exclusive
from envfactory.errors import ConfigError
from envfactory.pipeline import file
from envfactory.pipeline.groups import with_statistics
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.statistics import Ledger, Statistics, latest

PIPELINE = "pipeline.safetensors"


class Pool:
    def __init__(self, directory: Path, plan: Plan) -> None:
        self._directory, self._path, self._plan = directory, directory / PIPELINE, plan
        self._known: set[tuple[str, bytes]] = set()  # the sources that the plan has held, by stage
        self._ledgers()

    @functools.cached_property
    def _pooled(self) -> Plan:
        """Takes in the other envs' samples, so that what this env shows does not depend on when they are saved."""
        return Plan(self._plan.blueprint)

    def _ledgers(self) -> dict[str, Ledger]:
        ledgers = {key: statistics.snapshot()[1] for key, statistics in _statistics(self._plan).items()}
        self._known |= {(key, source) for key, ledger in ledgers.items() for source in ledger}
        return ledgers

    def go_on(self, restored: bool) -> None:
        """Check the file, and start from its statistics unless the plan has some of its own."""
        if not self._path.exists():
            return
        has_own = restored or any(self._ledgers().values())
        try:
            file.read(self._path).fill(self._pooled if has_own else self._plan)
        except ConfigError as error:
            raise ConfigError(f"record: {error} Or remove that file, or choose another directory.") from None
        self._ledgers()

    def save(self) -> None:
        with exclusive(self._directory):
            ours = self._ledgers()
            saved = self._saved() if self._path.exists() else None
            pooled = {key: latest(self._not_replaced(key, saved, ledger), ledger) for key, ledger in ours.items()}
            if saved is not None and _counts(pooled) == _counts(saved):
                return
            if _counts(pooled) == _counts(ours):
                file.save(self._plan, (), self._path)  # bit for bit what the policy sees
                return
            for key, statistics in _statistics(self._pooled).items():
                statistics.restore(statistics.snapshot()[0], {})  # `merge` works the total out anew
                statistics.merge(pooled[key])
            file.save(self._pooled, (), self._path)

    def _saved(self) -> dict[str, Ledger]:
        arrays = file.read(self._path).arrays
        return {
            key: statistics.unpack(f"statistics/{key}", arrays) if f"statistics/{key}/blocks" in arrays else {}
            for key, statistics in _statistics(self._plan).items()
        }

    def _not_replaced(self, key: str, saved: dict[str, Ledger] | None, ours: Ledger) -> Ledger:
        """`set_statistics` may give the same samples under a new name, so what the plan has let go of is left out."""
        ledger = saved[key] if saved else {}
        return {source: block for source, block in ledger.items() if source in ours or (key, source) not in self._known}


def _statistics(plan: Plan) -> dict[str, Statistics]:
    return {key: statistics for key, (_, statistics) in with_statistics(plan.all_groups).items()}


def _counts(ledgers: dict[str, Ledger]) -> dict[tuple[str, bytes], float]:
    return {(key, source): block[0] for key, ledger in ledgers.items() for source, block in ledger.items()}
