"""`info` as Stable-Baselines3 reads it: a dict for each row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

EPISODE = "episode"  # SB3's logger takes whatever stands here for a finished episode
ENVS_OWN_EPISODE = "env_episode"
_OURS_ALONE = ("final_obs", "final_info", "filler")


def unbatch(info: Mapping[Any, Any], count: int) -> list[dict]:
    """Gymnasium's dict of arrays, each with its `_key` mask, as a dict for each env."""
    rows: list[dict] = [{} for _ in range(count)]
    for key, values in info.items():
        if key in _OURS_ALONE or (str(key).startswith("_") and key[1:] in info):
            continue
        if isinstance(values, dict):
            values = unbatch(values, count)
        elif isinstance(values, tuple):
            values = list(zip(*values, strict=True))
        elif isinstance(values, np.ndarray) and values.ndim == 1:
            values = values.tolist()
        given = info.get(f"_{key}")
        for row in range(count) if given is None else given.nonzero()[0].tolist():
            rows[row][key] = values[row]
    return rows


def settle_episodes(infos: list[dict], done: list[bool], our_key: str | None) -> None:
    """Leave under `episode` nothing but the report of a finished one."""
    for info, over in zip(infos, done, strict=True):
        if EPISODE in info and not (over and our_key in (EPISODE, None) and _is_report(info[EPISODE])):
            info[ENVS_OWN_EPISODE] = info.pop(EPISODE)
        if over and our_key is not None and _is_report(info.get(our_key)):
            info[EPISODE] = info[our_key]


def _is_report(entry: Any) -> bool:
    return isinstance(entry, Mapping) and entry.keys() >= {"r", "l"}
