"""The report on jobs that recorded."""

import itertools
import json
from pathlib import Path

import pytest
from fakes import fake_record, undrawn  # noqa: F401

RISING = [(time, time) for time in range(1, 101)]


def flat(value):
    return [(time, value) for time in range(1, 11)]


def test_without_evaluation_the_score_is_the_last_tenth_of_training(cli):
    fake_record("out", [], RISING)
    report = cli("report", "out", "--json").json
    assert (report["variants"][0]["returns"], report["scored_on"]) == ([95.5], {"Env-v0": "the last tenth of training"})


def test_the_last_evaluation_gives_the_score(cli):
    fake_record("out", [], RISING, [(50.5, 1), (50.6, 1), (98.5, 2), (101, 7), (102, 8)])
    report = cli("report", "out", "--json").json
    assert (report["variants"][0]["returns"], report["scored_on"]) == ([7.5], {"Env-v0": "the last evaluation"})


def test_keys_that_end_in_seed_are_seeds_and_the_others_name_the_variant(cli):
    for number, (rate, seed) in enumerate((rate, seed) for rate in (1, 9) for seed in range(6)):
        overrides = [f"envfactory.record=out/{number}", f"+algo.rate={rate}", f"algo.env_seed={seed}", "steps=5"]
        fake_record(f"out/{number}", overrides, flat(rate + seed / 10))
    best, worst = cli("report", "out", "--json").json["variants"]
    assert (best["swept"], worst["standing"]) == ({"algo.rate": "9"}, "behind")
    assert best["returns"] == pytest.approx([9, 9.1, 9.2, 9.3, 9.4, 9.5])


def test_jobs_are_found_in_any_layout_with_hydras_own_file_of_overrides(cli):
    for rate in (1, 2):
        fake_record(f"out/rate={rate}/seed=0/logs", [], flat(rate))
    for folder in (*Path("out").glob("*/seed=0"), Path("out/rate=2/seed=1")):
        (folder / ".hydra").mkdir(parents=True)
        (folder / ".hydra/overrides.yaml").write_text(f"- {folder.parent.name}\n- {folder.name}\n")
    Path("out/rate=1/up").symlink_to("..")
    Path("out/latest").symlink_to("rate=1")
    report = cli("report", "out", "--json").json
    assert [(one["swept"], one["returns"]) for one in report["variants"]] == [
        ({"rate": "2"}, [2]),
        ({"rate": "1"}, [1]),
    ]
    assert [(one["job"], one["seed"]) for one in report["without_result"]] == [("rate=2/seed=1", 1)]


def test_records_made_without_hydra_are_told_apart_by_their_configs(cli):
    for number, (given, seed) in enumerate([({}, 0), ({}, 1), ({"wind": {"speed": 5}}, 0)]):
        fake_record(f"out/{number}", [], flat(number), config={"env_kwargs": given, "seed": seed})
    variants = cli("report", "out", "--json").json["variants"]
    assert [(*one["swept"].items(), one["returns"]) for one in variants] == [
        (("env_kwargs.wind.speed", "5"), [2]),
        (("env_kwargs.wind.speed", "(unset)"), [0, 1]),
    ]


def test_a_seed_that_was_run_again_counts_once(cli):
    for number in range(6):
        fake_record(f"out/{number}", [f"rate={number % 2}", "seed=0"], flat(number % 2))
    report = cli("report", "out", "--json").json
    assert [one["standing"] for one in report["variants"]] == ["first", "can't tell"]
    assert "4 of the jobs had the same overrides and seed" in report["notes"][0]


def test_jobs_that_stopped_early_or_were_scored_otherwise_are_pointed_out(cli):
    for seed, training in enumerate([RISING, RISING, RISING[:20]]):
        fake_record(f"out/{seed}", [f"seed={seed}"], training, [(101, 5)] if seed else [])
    unlike, short = cli("report", "out", "--json").json["notes"]
    assert "Job 0 had no evaluation" in unlike and "Job 2 got less than half as far" in short


def test_a_damaged_record_is_a_row_and_a_cut_off_line_is_no_damage(cli):
    for seed in range(7):
        fake_record(f"out/{seed}", [f"seed={seed}"], {4: [], 5: flat("nan")}.get(seed, flat(1)))
    with open("out/0/episodes/training-1.csv", "a") as file:
        file.write("11,0,99")
    Path("out/1/episodes/training-1.csv").write_text("time,agent,return,length\n1,0,x,1\n")
    Path("out/2/record.json").write_text('{"format": "envfactory.record", "version": 3}')
    Path("out/3/record.json").write_text('{"format": "envfactory.record", "version": 1}')
    saved = Path("out/6/episodes/training-1.csv")
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))  # as a spreadsheet saves it
    report = cli("report", "out", "--json").json
    assert report["variants"][0]["returns"] == [1, 1]
    reasons = ["training-1.csv is damaged", "Upgrade", "is damaged", "no episode has ended", "not a finite number"]
    assert all(words in json.dumps(one) for words, one in zip(reasons, report["without_result"], strict=True))


@pytest.mark.parametrize(
    ("flags", "words"), [(["--metric", "lenght"], "Did you mean length?"), (["--group", "cat"], "have one agent")]
)
def test_an_unknown_metric_or_group_is_refused(cli, flags, words):
    fake_record("out", [], RISING)
    done = cli("report", "out", *flags)
    assert (done.status, words in done.err) == (2, True)


def learning(speed, seed, times=range(1, 201)):
    """Its return reaches 100 halfway through training, or `speed` times sooner."""
    return [(time, min(time * speed + seed, 100)) for time in times]


@pytest.mark.parametrize(
    ("evaluated_at", "source"),
    [([], "all of training"), ([200], "all of training"), (range(10, 201, 10), "the evaluations all through training")],
)
def test_over_training_finds_the_faster_of_two_that_end_alike(cli, evaluated_at, source):
    for speed, seed in itertools.product((1, 10), range(3)):
        curves = learning(speed, seed), learning(speed, seed, evaluated_at)
        fake_record(f"out/{speed}-{seed}", [f"speed={speed}", f"seed={seed}"], *curves)
    assert cli("report", "out", "--json").json["variants"][1]["standing"] == "can't tell"
    report = cli("report", "out", "--over", "training", "--json").json
    fast, slow = report["variants"]
    assert (fast["swept"], slow["standing"], report["scored_on"]) == ({"speed": "10"}, "behind", {"Env-v0": source})
    assert slow["scores"][0] == (77.5 if len(evaluated_at) > 1 else 75.25)


def test_over_training_gives_no_credit_for_training_longer(cli):
    for steps in (100, 200):
        fake_record(f"out/{steps}", [f"steps={steps}"], learning(1, 0, range(1, steps + 1)))
    assert [one["scores"] for one in cli("report", "out", "--over", "training", "--json").json["variants"]] == [
        [50.5]
    ] * 2


def test_over_training_says_when_there_is_no_curve(cli):
    fake_record("out", [], [], [(1, 5)])
    assert "a curve of one point" in cli("report", "out", "--over", "training").out


def test_variants_that_define_a_score_differently_are_not_compared(cli):
    for place, how in enumerate(("sum", "max")):
        config = {"metrics": {"cost": how}, "wrappers": {"scalarize": {"weights": [1, place]}}}
        fake_record(f"out/{how}", [f"how={how}"], config=config)
        Path(f"out/{how}/episodes/training-1.csv").write_text("time,agent,return,length,info.cost\n1,0,1,1,1\n")
    assert "wrappers.scalarize changes the reward" in cli("report", "out").out
    assert "declare metrics.cost differently" in cli("report", "out", "--metric", "cost").out
    assert cli("report", "out", "--metric", "length", "--json").json["variants"][0]["standing"] == "first"
