"""Refusing recorded steps whose columns disagree about where episodes end."""

import itertools

import numpy as np

from envfactory.errors import DataError
from envfactory.pipeline.recorded.layouts import Steps
from envfactory.pipeline.recorded.names import EPISODE, FRAME, NEXT, OBSERVATIONS
from envfactory.spaces.nest import Nest


def check_order(steps: Steps, raw: Nest, who: str | None, has_our_names: bool) -> None:
    """`who` needs the steps in order, if anyone does."""
    ends = steps.ends
    if not steps.numbers and len(again := (ends[:-1] & ends[1:]).nonzero()[0]):
        # Episodes of one step are real, and may by chance begin where the last one stopped.
        goes_on = not has_our_names if steps.following is None else np.mean(~_jumps(steps, raw, again)) > 0.5
        if goes_on and (who or steps.following is not None):
            raise DataError(
                f"an episode is said to end at step {again[0]} and again at the next, but the observations seem to go "
                "on. A flag such as robomimic's dones stays on in every step of success. Leave it out, or add "
                f"{EPISODE}, which then says where episodes end: for a single one, np.zeros({steps.count})."
            )
    if who and steps.following is not None:
        before = slice(len(raw.split(steps.observations)[0][1:]))
        if (jumps := _jumps(steps, raw, before) & ~ends[before]).any():
            step = jumps.argmax()
            raise DataError(
                f"{who} needs steps in order, but {NEXT}[{step}] is not {OBSERVATIONS}[{step + 1}], "
                "and no episode is said to end there. If one does, give timeouts that say so."
            )
    frames = steps.numbers.get(FRAME)
    if who and frames is not None and (skips := frames[1:] != np.where(ends[:-1], 0, frames[:-1] + 1)).any():
        raise DataError(
            f"{who} needs steps in order, but {FRAME} goes from {frames[skips.argmax()]} to "
            f"{frames[skips.argmax() + 1]} after step {skips.argmax()}. Give whole episodes, and shuffle afterwards."
        )
    if who and frames is None and EPISODE in steps.numbers:
        found, runs = np.unique([one for one, _ in itertools.groupby(steps.numbers[EPISODE])], return_counts=True)
        if (runs > 1).any():
            raise DataError(
                f"{who} needs steps in order, but those with the {EPISODE} {found[runs.argmax()]} don't stand "
                "together. Sort the steps, or give each episode a number of its own."
            )


def check_start(steps: Steps, earlier: Steps | None, who: str) -> None:
    """Steps that begin in the middle of an episode need those just before them."""
    if FRAME not in steps.numbers or not (first := steps.numbers[FRAME][0]):
        return
    if not (earlier and earlier.count and earlier.numbers.get(FRAME, [first - 1])[-1] == first - 1):
        raise DataError(
            f"{who} needs an episode's earlier steps, but the data begins at the {FRAME} {first}. Give whole episodes, "
            f"or the steps up to {first - 1} as transform's before. If an episode does begin there, count from 0."
        )


def _jumps(steps: Steps, raw: Nest, places: np.ndarray | slice) -> np.ndarray:
    """Whether each of these steps led to another observation than the next step begins with."""
    found = []
    for now, following in zip(raw.split(steps.observations), raw.split(steps.following), strict=True):
        later = now[1:][places]
        found.append(((later != following[places]) & (later == later)).any(axis=tuple(range(1, later.ndim))))
    return np.any(found, axis=0)
