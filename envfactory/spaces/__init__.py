"""Nested spaces and their values: any nest of Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple."""

from envfactory.spaces.actions import clip_action, normalize_action, unsquash_action
from envfactory.spaces.flat import flatten
from envfactory.spaces.structure import is_composite, leaves, struct
from envfactory.spaces.values import batch, cast, dummy_batch, unbatch

__all__ = [
    "batch",
    "cast",
    "clip_action",
    "dummy_batch",
    "flatten",
    "is_composite",
    "leaves",
    "normalize_action",
    "struct",
    "unbatch",
    "unsquash_action",
]
