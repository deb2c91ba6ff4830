"""Conclusions that span several rankings or several variants: the overall ranking, and what each key is worth."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from envfactory.lab.reports.ranking import BEHIND, Entry, Ranking, Variant
from envfactory.lab.reports.statistics import FALSE_ALARMS, bootstrap_interval, probability_of_improvement


@dataclass(frozen=True)
class Improvement:
    probability: float
    interval: tuple[float, float] | None


class Overall(Ranking[Entry]):
    """The variants that have a score on every env, by their normalised scores."""

    @cached_property
    def improvements(self) -> dict[Entry, Improvement]:
        """Of the first over each of the others."""
        found = {}
        for entry in self.entries[1:]:
            both = [*self.best.strata, *entry.strata]
            ends = bootstrap_interval(both, probability_of_improvement)
            interval = (float(ends[0]), float(ends[1])) if ends else None
            found[entry] = Improvement(float(probability_of_improvement(*both)), interval)
        return found


def rank_overall(envs: Sequence[Ranking[Variant]], level: float) -> Overall | None:
    by_name = [{variant.name: variant for variant in env.entries} for env in envs]
    everywhere = [name for name in by_name[0] if all(name in own for own in by_name)] if envs else []
    if len(envs) < 2 or len(everywhere) < 2:
        return None
    entries = [
        Entry(
            by_name[0][name].settings,
            [_normalised(own[name].scores, env) for own, env in zip(by_name, envs, strict=True)],
        )
        for name in everywhere
    ]
    return Overall(entries, level)


def _normalised(scores: np.ndarray, env: Ranking[Variant]) -> np.ndarray:
    """The env's worst job is 0 and its best is 1. If they are equal, every job is halfway."""
    every = env.sign * np.concatenate([variant.scores for variant in env.entries])
    return (env.sign * scores - every.min()) / np.ptp(every) if np.ptp(every) else np.full(len(scores), 0.5)


@dataclass(frozen=True)
class Effect:
    """One swept key's values, each averaged over the settings of the other keys."""

    key: str
    values: Ranking[Entry]

    @property
    def worth(self) -> float:
        return abs(self.values.best.score - self.values.entries[-1].score)

    @property
    def finding(self) -> str:
        if self.values.having(BEHIND):
            return "clear"
        return "no effect" if all(entry.ties(self.values.best) for entry in self.values.entries) else "can't tell"


def effects_of(envs: Sequence[Ranking[Variant]]) -> list[Effect]:
    """The key that is worth most comes first. With several envs, scores are normalised."""
    keys = list(dict.fromkeys(key for env in envs for variant in env.entries for key in variant.settings))
    if len(keys) < 2:
        return []
    effects = []
    for key in keys:
        values = list(dict.fromkeys(variant.settings[key] for env in envs for variant in env.entries))
        averaged = [(env, found) for env in envs if (found := _averaged(env, key, values))]
        if len(values) > 1 and averaged:
            entries = [
                Entry({key: value}, [_normalised(own[value], env) if envs[1:] else own[value] for env, own in averaged])
                for value in values
            ]
            effects.append(
                Effect(key, Ranking(entries, FALSE_ALARMS / len(keys), sign=1 if envs[1:] else envs[0].sign))
            )
    return sorted(effects, key=lambda effect: -effect.worth)


def _averaged(env: Ranking[Variant], key: str, values: list[str]) -> dict[str, np.ndarray]:
    """For each value, each seed's mean over those settings of the other keys that were tried with every value.

    A seed counts once, since its runs under different settings are not independent.
    """
    rows: dict[tuple[str, ...], dict[str, Variant]] = {}
    for variant in env.entries:
        others = tuple(value for name, value in variant.settings.items() if name != key)
        rows.setdefault(others, {})[variant.settings[key]] = variant
    if not (whole := [row for row in rows.values() if len(row) == len(values)]):
        return {}
    variants = [variant for row in whole for variant in row.values()]
    shared = set.intersection(*(set(variant.by_seed) for variant in variants))
    count = min(variant.seeds for variant in variants)

    def aligned(variant: Variant) -> list[float]:
        seeds = sorted(variant.by_seed, key=lambda seed: (seed not in shared, seed))
        return [variant.by_seed[seed].score for seed in seeds[:count]]

    return {value: np.mean([aligned(row[value]) for row in whole], axis=0) for value in values}
