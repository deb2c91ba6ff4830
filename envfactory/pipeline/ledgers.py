"""Ledgers of moments as flat dicts of plain arrays, for files and for the wire."""

from collections.abc import Mapping

import numpy as np

from envfactory.stages.moments import Ledger, split_block

_SOURCE_BYTES = 16


def pack(key: str, ledger: Ledger, width: int) -> dict[str, np.ndarray]:
    return {
        f"{key}/sources": np.array([[*source] for source in ledger], np.uint8).reshape(-1, _SOURCE_BYTES),
        f"{key}/blocks": np.array([*ledger.values()], np.float64).reshape(-1, 1 + 2 * width),
    }


def unpack(key: str, arrays: Mapping[str, np.ndarray], width: int) -> Ledger:
    """Raises `KeyError` or `ValueError` if the arrays are not what `pack` gave."""
    sources = np.asarray(arrays[f"{key}/sources"], np.uint8).reshape(-1, _SOURCE_BYTES)
    pairs = zip(sources, arrays[f"{key}/blocks"], strict=True)
    return {source.tobytes(): checked_block(key, block, width) for source, block in pairs}


def checked_block(key: str, values: np.ndarray, width: int) -> np.ndarray:
    block = np.array(values, np.float64)
    if block.shape != (1 + 2 * width,):
        raise ValueError(f"{key} holds moments of shape {block.shape}, where {(1 + 2 * width,)} is needed")
    count, _, variance = split_block(block)
    if not np.isfinite(block).all() or count < 0 or (variance < 0).any():
        raise ValueError(f"{key} holds impossible moments")
    return block
