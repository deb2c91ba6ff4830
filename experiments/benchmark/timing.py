"""Timing two things against each other on a machine whose speed drifts."""

import statistics
import time
from dataclasses import dataclass

ROUNDS = 45


@dataclass(frozen=True)
class Comparison:
    ours: float  # CPU seconds a call
    theirs: float
    ratios: list[float]  # theirs over ours, in each round

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    @property
    def quartiles(self):
        return statistics.quantiles(self.ratios, n=4)[::2]


def seconds_each(step, calls):
    started = time.process_time()
    for _ in range(calls):
        step()
    return (time.process_time() - started) / calls


def calls_in(step, seconds, least=20):
    """Also warms up, so that compiling is not timed."""
    seconds_each(step, 20)
    return max(int(seconds / seconds_each(step, 50)), least)


def compare(ours, theirs, seconds, least_calls=20):
    """They take turns, for about `seconds` each in every round."""
    calls = [calls_in(step, seconds, least_calls) for step in (ours, theirs)]
    rounds = [(seconds_each(ours, calls[0]), seconds_each(theirs, calls[1])) for _ in range(ROUNDS)]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    return Comparison(own, other, [b / a for a, b in rounds])
