"""A ranking's conclusion, in words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from envfactory.envs.records.metrics import RETURN
from envfactory.envs.simulators.meter import SIMULATOR_RETURN
from envfactory.lab.reports.jobs import Measure
from envfactory.lab.reports.ranking import BEHIND, UNDECIDED, Entry, Ranking, Variant
from envfactory.lab.reports.statistics import FEW_SEEDS, FEWEST_SEEDS, SEED_COUNTS
from envfactory.lab.runs.wording import number

_MOST_NAMED = 3
_UNSEEN_BY_RANDOM = ("connectors", "filters", "rewards", "state_filters")


def verdict(ranking: Ranking[Any]) -> str:
    best, close = ranking.best, ranking.having(UNDECIDED)
    if len(ranking.entries) == 1:
        return "There is one variant, and so nothing to compare."
    if ranking.obstacle:
        return ranking.obstacle
    if not close:
        fewest = min(entry.seeds for entry in ranking.entries)
        caution = f" {fewest} seeds are few, so confirm it with more." if fewest < FEW_SEEDS else ""
        return f"{best.name} is ahead of every other variant, by more than chance explains.{caution}"
    sentences = []
    if tied := [entry for entry in close if entry.ties(best)]:
        sentences.append(f"{best.name} scores exactly the same as {_named(tied, 'as')}.")
    if rivals := [entry for entry in close if entry not in tied]:
        sentences += [f"The seeds can't tell {best.name} apart from {_named(rivals, 'from')}.", *_more_seeds(ranking)]
    if behind := len(ranking.having(BEHIND)):
        verb = "is" if behind == 1 else "are"
        sentences.append(f"{behind} of the {len(ranking.entries)} variants {verb} clearly behind.")
    return " ".join(sentences)


def verdict_on_env(ranking: Ranking[Variant], measure: Measure, over_training: bool) -> str:
    """Also explains a tie of all variants, which more seeds would not break."""
    best, *others = ranking.entries
    if ranking.obstacle or not others:
        return verdict(ranking)
    if group := _zero_sum_group(ranking.entries, measure):
        return (
            "The game is zero-sum: what one agent wins the others lose, so the mean over agents ties every variant. "
            f"Rank one side, as with --group {group}."
        )
    all_tie = all(variant.ties(best) for variant in others)
    keys = " and ".join(best.settings)
    is_random = all(variant.jobs[0].learner == "random" for variant in ranking.entries)
    is_unseen = all(key.split(".")[0] in _UNSEEN_BY_RANDOM for key in best.settings)
    if is_random and (all_tie or is_unseen) and not ranking.having(BEHIND):
        return (
            f"The variants tie, because the random learner ignores {keys}: it acts the same whatever it sees or is "
            "paid. Choose one that learns, such as learner=ars."
        )
    if not all_tie:
        return verdict(ranking)
    if all(variant.has_the_curves_of(best) for variant in others):
        hint = "" if over_training else " If they all got there before they were first scored, try --over training."
        return (
            f"Every variant scores exactly the same all through training. Either the learner ignores {keys}, or "
            f"nothing that it does changes this score.{hint}"
        )
    return (
        f"Every variant ends with exactly the same score, {number(best.score)}, which may be the most or the least "
        "that there is. Their learning curves differ, and --over training ranks those."
    )


def _zero_sum_group(variants: Sequence[Variant], measure: Measure) -> str | None:
    """A side to rank on, if the mean over agents is 0 in every job while the agents' own returns are not."""
    if measure.group or measure.metric not in (RETURN, SIMULATOR_RETURN):
        return None
    sides = [
        (abs(one.score), group)
        for variant in variants
        for job in variant.finished
        for (metric, group), one in job.outcome.series.items()
        if group and metric == measure.metric
    ]
    largest = max((size for size, _ in sides), default=0)
    if largest and all(np.allclose(variant.scores, 0, atol=1e-6 * largest) for variant in variants):
        return next(group for size, group in sides if size > 1e-3 * largest)
    return None


def _named(entries: Sequence[Entry], preposition: str) -> str:
    if len(entries) > _MOST_NAMED:
        return f"{len(entries)} others"
    return f", or {preposition} ".join(entry.name for entry in entries)


def _more_seeds(ranking: Ranking[Any]) -> list[str]:
    sentences = []
    if min(entry.seeds for entry in (ranking.best, *ranking.having(UNDECIDED))) < FEWEST_SEEDS:
        sentences.append(f"An interval needs {FEWEST_SEEDS} seeds.")
    needed = list(ranking.seeds_needed.values())
    if not needed:
        return sentences or ["Run more seeds."]
    counts, many = sorted(filter(None, needed)), f"more than {SEED_COUNTS[-1]:,}"
    if not counts:
        return [*sentences, f"It would take {many} seeds, so treat them as equal."]
    if len(needed) == 1:
        return [*sentences, f"If the gap is real, about {counts[0]:,} seeds each would show it."]
    most = f"about {counts[-1]:,}" if len(counts) == len(needed) else many
    return [*sentences, f"If the gaps are real, about {counts[0]:,} seeds each would show one, and {most} all of them."]
