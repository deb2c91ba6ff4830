"""`info` as Stable-Baselines3 reads it: a dict for each row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from envfactory.envs.adapters.episode_report import SPARE_KEY, report_in

EPISODE = "episode"  # SB3's logger takes whatever stands here for a finished episode
ENVS_OWN_EPISODE = "env_episode"
_OURS_ALONE = ("final_obs", "final_info", "filler")


def unbatch(info: Mapping[Any, Any], envs: np.ndarray) -> list[dict]:
    """Gymnasium's dict of arrays, each with its `_key` mask, as a dict for each of these envs."""
    rows: list[dict] = [{} for _ in range(len(envs))]
    for key, values in info.items():
        if key in _OURS_ALONE or (isinstance(key, str) and key[:1] == "_" and key[1:] in info):
            continue
        having, index = rows, envs
        if (given := info.get(f"_{key}")) is not None:
            places = given[envs].nonzero()[0]
            having, index = [rows[place] for place in places.tolist()], envs[places]
        for row, value in zip(having, _entries(values, index), strict=True):
            row[key] = value
    return rows


def _entries(values: Any, envs: np.ndarray) -> list[Any]:
    if isinstance(values, dict):
        return unbatch(values, envs)
    if isinstance(values, tuple):
        return [tuple(part[env] for part in values) for env in envs]
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return values[envs].tolist()
    if np.isscalar(values) or values is None:
        return [values] * len(envs)  # a batched simulator's entry for all its envs, such as a logged mean
    return [values[env] for env in envs]


def settle_episodes(infos: list[dict], done: list[bool], our_key: str | None) -> None:
    """Leave under `episode` nothing but the report of a finished one."""
    for info, over in zip(infos, done, strict=True):
        report = report_in(info, our_key or EPISODE) if over else None
        info.pop(SPARE_KEY, None)
        if EPISODE in info and not (info[EPISODE] is report and _is_report(report)):
            info[ENVS_OWN_EPISODE] = info.pop(EPISODE)
        if _is_report(report):
            info[EPISODE] = report


def _is_report(entry: Any) -> bool:
    return isinstance(entry, dict) and "r" in entry and "l" in entry
