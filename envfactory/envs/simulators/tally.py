"""What `add_info` pays for and `metrics` measure, reduced over the frames of a skip, ours or anyone's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envfactory.errors import ConfigError
from envfactory.pipeline.metrics import Metrics, parts_of, read_number
from envfactory.stages.spec import Spec

Defaults = dict[str, float | None]  # by key: what a frame that lacks it counts as

_REDUCE: dict[str, Callable[[list[float]], float]] = {"sum": sum, "mean": sum, "max": max, "min": min, "any": any}


def summed_keys(rewards: Sequence[Spec]) -> Defaults:
    defaults: Defaults = {}
    for spec in rewards:
        for key in spec.params["weights"] if spec.type == "add_info" and spec.runs(evaluation=False) else ():
            if defaults.setdefault(key, spec.params["default"]) != spec.params["default"]:
                raise ConfigError(
                    f"{spec.path} has another default for {key} than an earlier stage, and a skip can sum the key in "
                    "one way only. Give them the same default."
                )
    return defaults


@dataclass(frozen=True)
class Wanted:
    """The entries of `info` to tally."""

    summed: Defaults
    metrics: Metrics

    def __bool__(self) -> bool:
        return bool(self.summed or self.metrics)


class Tally:
    """What one agent's frames have given since the policy's last action."""

    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        self._frames: list[dict[str, float]] = []
        self._measured: dict[str, list[tuple[float, float]]] = {key: [] for key in wanted.metrics}

    def add(self, info: Mapping[str, Any]) -> None:
        frame = {key: read_number(key, info.get(key)) for key in (*self._wanted.summed, *self._measured)}
        self._frames.append(frame)
        for key, measured in self._measured.items():
            total, count = map(info.get, parts_of(key))  # of a skip beneath this one
            measured.append((total, count) if count else (frame[key], 1.0))  # type: ignore[arg-type]

    def sums(self, info: Mapping[str, Any]) -> dict[str, float]:
        """What to add to the `info` that the wrapper gave. An entry that it has worked out by itself stays as it is."""
        sums = {}
        for key, default in self._wanted.summed.items() if len(self._frames) > 1 else ():
            values = [frame[key] for frame in self._frames]
            given = [value for value in values if not math.isnan(value)]
            passed_on = info.get(key) is None or [read_number(key, info[key])] == given[-1:]
            if passed_on and (given or default):
                lacking = math.nan if default is None else default  # the stage refuses a NaN, and names the key
                sums[key] = sum(lacking if math.isnan(value) else value for value in values)
        for key in self._measured:
            sums |= self._reduced(key, read_number(key, info.get(key)))
        return sums

    def _reduced(self, key: str, shown: float) -> dict[str, float]:
        """`shown` is the wrapper's own value, which holds if it took one step and changed the entry."""
        metric, measured = self._wanted.metrics[key], self._measured[key]
        if len(measured) == 1 and not math.isnan(shown):
            beneath = self._frames[0][key]
            if not math.isclose(shown, beneath, rel_tol=1e-6):  # a cast to float32 is no change
                if measured[0][1] > 1 and not math.isnan(beneath) and metric.how != "last":
                    raise ConfigError(
                        f"metrics.{key}: a wrapper changes {key} in info after a skip, and so sees only the skip's "
                        "last frame. Put it before the skip."
                    )
                measured = [(shown, 1.0)]
        given = [(value, count) for value, count in measured if not math.isnan(value)]
        if metric.default is not None and (given or math.isnan(shown)):
            given = [(metric.default if math.isnan(value) else value, count) for value, count in measured]
        if not given:
            return {}
        values, counts = map(list, zip(*given, strict=True))
        total = values[-1] if metric.how == "last" else _REDUCE[metric.how](values)
        return dict(zip(parts_of(key), (float(total), sum(counts)), strict=True))
