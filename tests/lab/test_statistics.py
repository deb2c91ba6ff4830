"""The test that calls a variant behind, simulated on sweeps whose truth is known.

`PYTHONPATH=tests/helpers python tests/lab/test_statistics.py` prints the table of docs/reports.md.
"""

import itertools

import numpy as np
import pytest
from scipy import stats
from tools import ROOT

from envfactory.lab.reports import statistics
from envfactory.lab.reports.statistics import clear_leads, interquartile_mean, probability_of_improvement, summarize

SWEEPS = 4000


def spreads(size, widest):
    return np.geomspace(1, widest, size[1])[:, None]


def one_in_four_wide(random, size):
    return random.normal(size=size) * np.where(np.arange(size[1]) % 4, 1, 5)[:, None]


def areas(random, size, speeds=1):
    """Under noisy learning curves, which take off at a step that depends on luck."""
    steps, takeoff = np.arange(1.0, 21), random.lognormal(2, 0.5, size) / speeds
    curves = 1 / (1 + (takeoff[..., None] / steps) ** 4) + 0.1 * random.normal(size=(*size, len(steps)))
    return statistics.area(steps, curves, 20)


# Scores by sweep, variant and seed. In each, all variants have the same mean.
EQUAL = {
    "Normal": lambda random, size: random.normal(size=size),
    "Skewed": lambda random, size: random.lognormal(size=size),
    "Two peaks": lambda random, size: 20 * (random.random(size) < 0.5) + random.normal(size=size),
    "Spreads of 1 to 4": lambda random, size: random.normal(size=size) * spreads(size, 4),
    "A quarter 5 times as wide": one_in_four_wide,
    "Skewed, spreads of 1 to 4": lambda random, size: (random.exponential(size=size) - 1) * spreads(size, 4),
    "Areas": areas,
}
HOPELESS = ("Skewed, spreads of 1 to 4", 2)  # the manual says why


def leads_in(scores, level=0.05):
    return clear_leads(summarize([[variant] for variant in scores.swapaxes(0, 1)]), level)


def false_alarms(shape, variants, seeds):
    return leads_in(EQUAL[shape](np.random.default_rng(0), (SWEEPS, variants, seeds))).any(axis=(1, 2)).mean()


def power(variants, seeds, gap=3.0):
    scores = np.random.default_rng(0).normal(size=(SWEEPS, variants, seeds))
    scores[:, 0] -= gap
    return leads_in(scores)[:, :, 0].any(axis=1).mean()


def table_rows():
    for variants, seeds in itertools.product((2, 6, 24), (3, 5, 10)):
        rates = [f"{false_alarms(shape, variants, seeds):.1%}" for shape in EQUAL]
        yield "| " + " | ".join([str(variants), str(seeds), *rates, f"{power(variants, seeds):.0%}"]) + " |"


@pytest.mark.parametrize(("variants", "seeds"), [(2, 3), (6, 3), (6, 5), (24, 3)])
def test_equal_variants_are_seldom_called_behind(variants, seeds):
    rates = {shape: false_alarms(shape, variants, seeds) for shape in EQUAL if (shape, variants) != HOPELESS}
    assert max(rates.values()) <= 0.05, rates


@pytest.mark.parametrize(("variants", "seeds", "least"), [(2, 3, 0.55), (6, 3, 0.6), (6, 5, 0.9), (24, 3, 0.45)])
def test_a_gap_of_three_deviations_is_found(variants, seeds, least):
    assert power(variants, seeds) >= least


def test_a_variant_that_learns_ten_times_faster_is_found():
    assert leads_in(areas(np.random.default_rng(0), (SWEEPS, 2, 5), np.array([[10], [1]])))[:, 0, 1].mean() > 0.8


@pytest.mark.parametrize(("until", "expected"), [(40, 3.5), (20, 3), (80, 3.75)])
def test_an_area_ends_where_it_is_told_to(until, expected):
    assert statistics.area(np.array([10, 40]), np.array([2, 4]), until) == expected


@pytest.mark.trial
def test_the_manual_has_the_simulations_figures():
    assert "\n".join(table_rows()) in (ROOT / "docs/reports.md").read_text(encoding="utf-8")


def test_variants_that_never_learn_do_not_part_the_two_that_do():
    scores = np.random.default_rng(0).normal(size=(SWEEPS, 6, 3))
    scores[:, 2:] = -20
    assert leads_in(scores)[:, :2, :2].any(axis=(1, 2)).mean() <= 0.05


@pytest.mark.parametrize("shape", ["Normal", "Two peaks", "Spreads of 1 to 4"])
def test_a_report_over_several_envs_keeps_to_the_same_chance(shape):
    random = np.random.default_rng(0)
    envs = [EQUAL[shape](random, (SWEEPS, 4, 3)) for _ in range(3)]
    scaled = [(env - env.min((1, 2), keepdims=True)) / np.ptp(env, (1, 2), keepdims=True) for env in envs]
    overall = clear_leads(summarize([[env[:, variant] for env in scaled] for variant in range(4)]), 0.025)
    assert np.any([overall, *(leads_in(env, 0.05 / 6) for env in envs)], axis=(0, 2, 3)).mean() <= 0.05


def test_no_lead_is_called_that_scipys_tukey_test_would_deny():
    groups = [np.random.default_rng(n).normal(1.5 * n, size=size) for n, size in enumerate([3, 5, 4, 8])]
    leads = clear_leads(summarize([[group] for group in groups]))
    assert leads.any() and (stats.tukey_hsd(*groups).pvalue[leads] < 0.05).all()


@pytest.mark.parametrize(("variants", "gap"), [(2, 0.5), (2, 2.0), (6, 1.0)])
def test_the_suggested_seeds_find_the_gap(variants, gap):
    seen = [[np.array([-1.0, 0, 1]) - gap * (place == 1)] for place in range(variants)]
    seeds = statistics.seeds_needed(summarize(seen), 0, 1, 3)
    scores = np.random.default_rng(0).normal(size=(1000, variants, seeds))
    scores[:, 1] -= gap
    assert 0.7 < leads_in(scores)[:, 0, 1].mean() < 0.95


def test_the_probability_of_improvement_is_mann_and_whitneys_averaged_over_envs():
    ours, theirs = ([np.random.default_rng(seed + n).integers(5, size=n) for n in (4, 7)] for seed in (0, 9))
    expected = [stats.mannwhitneyu(x, y).statistic / (len(x) * len(y)) for x, y in zip(ours, theirs, strict=True)]
    assert probability_of_improvement(*ours, *theirs) == pytest.approx(np.mean(expected))


def test_an_env_that_lost_seeds_weighs_as_much_as_the_others():
    assert interquartile_mean(np.zeros(3), np.ones(9)) == pytest.approx(0.5)


def test_the_bootstrap_keeps_each_envs_seeds_apart():
    assert statistics.bootstrap_interval([np.zeros(4), np.ones(4)]) == (0.5, 0.5)


if __name__ == "__main__":
    print(*table_rows(), sep="\n")
