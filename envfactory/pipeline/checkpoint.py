"""All that a pipeline holds in the middle of a run, as one flat dict of arrays."""

from collections.abc import Callable, Mapping

import numpy as np
import tree

from envfactory.errors import ConfigError
from envfactory.pipeline.driver import Driver
from envfactory.pipeline.statistics import Statistics
from envfactory.spaces.structure import dotted, is_array

Arrays = dict[str, np.ndarray]


def take(fingerprint: np.ndarray, statistics: Mapping[str, Statistics], drivers: Mapping[str, Driver]) -> Arrays:
    arrays = {"pipeline": fingerprint}
    for key, one in statistics.items():
        arrays |= one.as_arrays(f"statistics/{key}")
        own = one.own()
        sources = arrays[f"statistics/{key}/sources"]
        arrays[f"statistics/{key}/own"] = np.array([source.tobytes() in own for source in sources], bool)
    for name, driver in drivers.items():
        arrays |= {f"{name}/{key}": np.array(array) for key, array in _of_driver(driver).items()}
    return arrays


def put_back(
    given: Mapping[str, np.ndarray],
    fingerprint: np.ndarray,
    statistics: Mapping[str, Statistics],
    drivers: Mapping[str, Driver],
    with_statistics: bool,
) -> None:
    """Everything is checked before anything changes."""
    if not np.array_equal(given.get("pipeline", ()), fingerprint):
        raise _refusal("it is of other stacks or spaces")
    wanted = {f"{name}/{key}": array for name, driver in drivers.items() for key, array in _of_driver(driver).items()}
    if odd := wanted.keys() ^ {key for key in given if key != "pipeline" and not key.startswith("statistics/")}:
        raise _refusal(f"only one of the two has {min(odd)}")
    for key, array in wanted.items():
        if np.shape(given[key]) != array.shape:
            raise _refusal(f"{key} has the shape {np.shape(given[key])} there and {array.shape} here, rows first")
    try:
        found = {key: one.from_arrays(f"statistics/{key}", given) for key, one in statistics.items()}
        own = {key: np.asarray(given[f"statistics/{key}/own"], bool) for key in statistics}
    except (LookupError, ValueError) as error:
        raise _refusal(f"it is not whole ({error!r})") from None
    for key, (total, ledger) in found.items() if with_statistics else ():
        statistics[key].restore(total, ledger, frozenset(s for s, mine in zip(ledger, own[key], strict=True) if mine))
    arrays = {key: np.array(given[key], array.dtype) for key, array in wanted.items()}
    for name, driver in drivers.items():
        _into_driver(driver, lambda key, name=name: arrays[f"{name}/{key}"])  # type: ignore[misc]


def _refusal(reason: str) -> ConfigError:
    return ConfigError(f"the state dict does not fit this pipeline: {reason}. Use the config that it was taken with.")


def _of_driver(driver: Driver) -> Arrays:
    to_numpy, arrays = driver.layout.library.to_numpy, {}
    for path, leaf in tree.flatten_with_path(driver.state):
        if leaf is not None:
            arrays[dotted(path)] = to_numpy(leaf) if hasattr(leaf, "shape") or np.isscalar(leaf) else np.array(None)
            if arrays[dotted(path)].dtype == object:
                raise ConfigError(f"{path[0]} keeps a {type(leaf).__name__}, and a state dict holds only numbers.")
    arrays |= {f"episodes.{name}": array for name, array in driver.episodes.as_arrays().items()}
    for rows, batch in zip(driver.groups, driver.shown or (), strict=False):
        nest = rows.observations
        for name, leaf, values in zip(nest.names, nest.leaves, nest.split(batch), strict=True):
            if is_array(leaf):
                arrays[rows.prefix + name] = to_numpy(values)
    return arrays


def _into_driver(driver: Driver, read: Callable[[str], np.ndarray]) -> None:
    load = driver.layout.library.from_numpy
    driver.state = tree.map_structure_with_path(
        lambda path, leaf: None if leaf is None else load(read(dotted(path))), driver.state
    )
    driver.episodes.restore({name: read(f"episodes.{name}") for name in driver.episodes.as_arrays()})
    for place, batch in enumerate(shown := driver.shown or []):
        rows = driver.groups[place]
        parts = zip(rows.observations.names, rows.observations.leaves, rows.observations.split(batch), strict=True)
        shown[place] = rows.observations.join(
            [load(read(rows.prefix + name)) if is_array(leaf) else old for name, leaf, old in parts]
        )
