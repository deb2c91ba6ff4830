"""The section `metrics`."""

from collections.abc import Mapping

from envfactory.errors import ConfigError
from envfactory.pipeline.metrics import Metric
from envfactory.stages.params import is_null, read_parameters

_TAKEN = ("r", "l", "return", "length")


def read_metrics(written: Mapping[str, object]) -> dict[str, Metric]:
    """Of `cost` and `-cost` the later holds, so that an override can turn a metric round or remove it."""
    metrics: dict[str, Metric] = {}
    for name, entry in written.items():
        key, path = name.removeprefix("-"), f"metrics.{name}"
        if key in _TAKEN or key.startswith("_") or not key:
            raise ConfigError(f"{path}: an episode's report keeps that name for itself. Rename the key in the env.")
        if is_null(entry) or entry is False:
            metrics.pop(key, None)
            continue
        given = dict(entry) if isinstance(entry, Mapping) else {"how": entry}
        metrics[key] = Metric(**read_parameters(Metric, {"lower_is_better": key != name} | given, path))
    return metrics
