import csv
import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from fakes import fake_grid, fake_sweep, undrawn  # noqa: F401
from playwright.sync_api import sync_playwright
from tools import ROOT, program

HOSTILE = ["<script>document.title='run'</script>", "=HYPERLINK(1)", r"$\broken{ & ü 漢", "-1", "@SUM(1)"]
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def test_the_score_is_the_interquartile_mean(cli):
    [variant] = cli("report", fake_sweep({"a": [1, 2, 4, 1000]}), "--json").json["variants"]
    assert (variant["interquartile_mean"], variant["mean_return"]) == (3, 251.75)
    assert 1 <= variant["interval"][0] < 3 < variant["interval"][1]


@pytest.mark.parametrize(
    ("returns", "verdict"),
    [
        ({"a": [1, 2, 3], "b": [7, 8, 9]}, "size=b is ahead"),
        (
            {"a": [1, 5, 9], "b": [2, 6, 10]},
            "apart from size=a. If the gap is real, about 300 seeds each would show it.",
        ),
        ({"a": [1, 5, 9], "b": [9, 1, 5]}, "It would take more than 1,000 seeds, so treat them as equal."),
        (
            {"a": [1, 5], "b": [4, 8], "c": [4, 7]},
            "If the gaps are real, about 25 seeds each would show one, and about",
        ),
        ({"a": [1], "b": [2]}, "The seeds can't tell size=b apart from size=a."),
        ({"a": [1, 1], "b": [9, 9]}, "The seeds can't tell size=b apart from size=a. An interval needs 3 seeds."),
        (
            {"a": [5, 5, 5], "b": [5, 5, 5], "c": [0, 0, 1]},
            "exactly the same as size=b. 1 of the 3 variants is clearly behind",
        ),
        ({"a": [1, 5, 9], "b": [1, 5, 9]}, "exactly the same all through training. Either the learner ignores size"),
        ({"a": [0.3] * 3, "b": [0.1 + 0.2] * 3}, "exactly the same"),
    ],
)
def test_it_says_plainly_what_the_seeds_can_tell(cli, returns, verdict):
    assert verdict in cli("report", fake_sweep(returns)).out


def test_a_variant_is_behind_any_that_is_above_it(cli):
    variants = cli("report", fake_sweep({"wild": [0, 30, 60], "b": [25] * 3, "c": [-70] * 3}), "--json").json[
        "variants"
    ]
    assert [one["standing"] for one in variants] == ["first", "can't tell", "behind"]


def test_a_tie_at_the_end_is_not_blamed_on_the_learner(cli):
    directory = fake_sweep({"a": [500], "b": [500]})
    result = json.loads((directory / "0/result.json").read_text())
    result["curve"][0]["mean_return"] = 7
    (directory / "0/result.json").write_text(json.dumps(result))
    assert "ends with exactly the same score, 500" in cli("report", directory).out


def three_envs_by_four_variants():
    """`filters` matters, `rewards` does not, and the env with the large returns disagrees with the other two."""
    noise = np.random.default_rng(0)

    def outcome(swept, seed):
        scale, helps = {"Hopper-v5": (1, 1), "Walker2d-v5": (10, 1), "Humanoid-v5": (1000, -0.1)}[swept["env"]]
        return scale * (3 + helps * (swept["filters"] == "mean_std") + 0.15 * noise.normal())

    envs = ["Hopper-v5", "Walker2d-v5", "Humanoid-v5"]
    return fake_grid({"env": envs, "filters": ["none", "mean_std"], "rewards": ["none", "normalize"]}, 5, outcome)


def test_the_overall_ranking_weighs_every_env_alike(cli):
    report = cli("report", three_envs_by_four_variants(), "--json").json
    variants = report["overall"]["variants"]
    assert [one["swept"]["filters"] for one in variants] == ["mean_std", "mean_std", "none", "none"]
    assert [one["standing"] for one in variants] == ["first", "can't tell", "behind", "behind"]
    assert all(0 < one["interval"][0] < one["interquartile_mean"] < one["interval"][1] < 1 for one in variants)
    lead = variants[-1]["probability_of_improvement"]
    assert 2 / 3 <= lead["interval"][0] < lead["probability"] < lead["interval"][1]
    assert [(one["key"], one["finding"]) for one in report["effects"]] == [
        ("filters", "clear"),
        ("rewards", "can't tell"),
    ]


def test_lower_is_better_turns_every_ranking_round(cli):
    report = cli("report", three_envs_by_four_variants(), "--metric", "-return", "--json").json
    overall = [(one["swept"]["filters"], one["standing"]) for one in report["overall"]["variants"]]
    assert overall == [("none", "first"), ("none", "can't tell"), ("mean_std", "behind"), ("mean_std", "behind")]
    hopper = report["variants"][:4]
    assert [one["standing"] for one in hopper] == ["first", "can't tell", "behind", "behind"]
    assert 0 < hopper[0]["interquartile_mean"] < hopper[3]["interquartile_mean"] and hopper[0]["lower_is_better"]


def test_lower_is_better_in_a_keys_worth_and_in_words(cli):
    directory = fake_grid({"a": ["3", "1"], "b": ["x", "y"]}, 3, lambda swept, seed: int(swept["a"]) + seed / 9)
    effect = cli("report", directory, "--metric=-return", "--json").json["effects"][0]
    assert ([*effect["values"]], effect["worth"], effect["finding"]) == (["1", "3"], pytest.approx(2), "clear")
    assert "raw return (lower is better)" in cli("report", directory, "--metric", "-return").out


def test_a_keys_worth_leaves_out_settings_that_were_not_tried_with_each_value(cli):
    def outcome(swept, seed):
        return "crashed" if swept == {"a": "1", "b": "100", "c": "x"} else int(swept["a"]) + int(swept["b"]) + seed / 9

    directory = fake_grid({"a": ["1", "3"], "b": ["0", "100"], "c": ["x", "y"]}, 3, outcome)
    effects = [(one["key"], one["worth"], one["finding"]) for one in cli("report", directory, "--json").json["effects"]]
    assert effects == [("b", pytest.approx(100), "clear"), ("a", pytest.approx(2), "clear"), ("c", 0, "no effect")]


@pytest.mark.parametrize(
    ("config", "standing", "words"),
    [
        ("wrappers: {{bonus: {{_target_: my.Bonus, size: {}}}}}", "can't compare", "own reward was not measured"),
        ("wrappers: {{bonus: {{_target_: my.Bonus, size: {}, when: training}}}}", "behind", "is ahead"),
        ("wrappers: {{task: {{_target_: my.Task}}}}\nsteps: {}", "behind", "is ahead"),
        ("env_kwargs: {{ctrl_cost_weight: {}}}", "can't compare", "env_kwargs.ctrl_cost_weight changes the reward"),
        ("env_kwargs: {{gravity: {}}}", "behind", "may only mean an easier task"),
        ("wrappers: {{time_limit: {{steps: {}}}}}", "behind", "may only mean longer episodes"),
    ],
)
def test_variants_that_change_the_yardstick(cli, config, standing, words):
    directory = fake_grid(
        {"size": ["1", "9"]},
        3,
        lambda swept, seed: int(swept["size"]) + seed / 9,
        lambda swept: config.format(swept["size"]),
    )
    assert cli("report", directory, "--json").json["variants"][1]["standing"] == standing
    assert words in cli("report", directory).out


def test_different_envs_are_not_ranked_against_each_other(cli):
    directory = fake_sweep({"a": [1], "b": [2]}, key="env")
    stored = json.loads((directory / "sweep.json").read_text())
    stored["jobs"][1]["env"] = "Other-v0"
    (directory / "sweep.json").write_text(json.dumps(stored))
    assert list(cli("report", directory, "--json").json["verdicts"]) == ["Env-v0", "Other-v0"]


def test_text_stays_text_in_the_spreadsheet(cli):
    directory = fake_sweep({value: [1, "=cmd()"] for value in HOSTILE})
    assert cli("report", directory).status == 0
    with (directory / "results.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["size"] for row in rows[::2]] == [HOSTILE[0], "'=HYPERLINK(1)", HOSTILE[2], "-1", "'@SUM(1)"]
    assert rows[1]["error"] == "'=cmd()"


def test_a_damaged_or_newer_result_is_a_row(cli):
    directory = fake_sweep({"a": [1, 2, 3]})
    (directory / "0" / "result.json").write_text("{")
    (directory / "1" / "result.json").write_text('{"format": "envfactory.run", "version": 2}')
    damaged, newer = (one["error"] for one in cli("report", directory, "--json").json["without_result"])
    assert "damaged" in damaged and "Upgrade" in newer


@pytest.mark.parametrize("key", ["status", "mean_return", "curve", "returns_by_group", "steps_per_second", "metrics"])
def test_a_result_with_a_missing_or_odd_key_gives_no_traceback(cli, key):
    directory = fake_sweep({"a": [1, 2, 3, 4]})
    for job, odd in enumerate([{}, {key: None}, {key: [["x"]]}]):
        result = json.loads((directory / f"{job}/result.json").read_text())
        (directory / f"{job}/result.json").write_text(json.dumps({k: v for k, v in result.items() if k != key} | odd))
    report = cli("report", directory, "--json").json
    assert report["variants"][0]["returns"] == ([1, 4] if key == "metrics" else [4])


def test_a_swept_key_does_not_hide_a_column_of_the_table(cli):
    cli("report", directory := fake_sweep({"7": [1]}, key="episodes"))
    with (directory / "results.csv").open(newline="", encoding="utf-8") as file:
        [row] = csv.DictReader(file)
    assert (row["swept.episodes"], row["episodes"], row["score"]) == ("7", "1", "1.0")


def test_a_sweep_that_has_no_records_is_ranked_over_its_evaluations(cli):
    shutil.copytree(ROOT / "tests/fixtures/release_0.1.0/sweep", "old")
    report = cli("report", "old", "--over", "training", "--json").json
    assert report["variants"][0]["scores"][0] == (34 + 59.5) / 2


def test_a_version_1_sweep_directory_opens_whole(cli):
    directory = shutil.copytree(ROOT / "tests" / "fixtures" / "version_1" / "sweep", "old")
    stored = json.loads(Path("old/1/result.json").read_text())
    assert cli("sweep", "--resume", directory, "--json").json["without_result"] == []
    assert cli("run", "old/1/config.yaml", "--json").json["returns"] == stored["returns"]
    assert "filters.mean_std" in cli("explain", "old/1/pipeline.safetensors").out


@dataclasses.dataclass
class Opened:
    page: object
    requests: list
    complaints: list


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = program("chromium", "chromium-browser", "google-chrome")
        yield playwright.chromium.launch(executable_path=path, args=QUIET_BROWSER)


def open_report(browser, cli, directory):
    cli("report", directory)
    opened = Opened(browser.new_page(viewport={"width": 1100, "height": 800}), [], [])
    opened.page.on("request", lambda request: opened.requests.append(request.url))
    opened.page.on("console", lambda message: opened.complaints.append(message.text))
    opened.page.goto((directory / "report.html").as_uri())
    return opened


@pytest.mark.parametrize("count", [2, 24])
def test_the_page_stands_alone_and_shows_every_variant(browser, cli, count):
    noise = np.random.default_rng(0).normal(size=(count, 5))
    opened = open_report(browser, cli, fake_sweep({str(n): (10 * n + noise[n]).tolist() for n in range(count)}))
    page = opened.page
    assert ([url for url in opened.requests if not url.startswith("data:")], opened.complaints) == ([page.url], [])
    assert page.locator("table.ranking tbody b").all_inner_texts()[::2] == [f"size={n}" for n in reversed(range(count))]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    text = page.inner_text("body")
    assert all(words in text for words in ("is ahead", "connectors: take 1", "1,234"))


@pytest.mark.trial
def test_the_page_for_several_envs_starts_with_the_overall_ranking(browser, cli):
    page = open_report(browser, cli, three_envs_by_four_variants()).page
    assert page.locator("h2").all_inner_texts()[:3] == ["Over all 3 envs", "What each key is worth", "Hopper-v5"]
    assert page.locator(".verdict code").first.inner_text().startswith("filters=mean_std rewards=")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 7
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_text_stays_text_in_the_page(browser, cli):
    page = open_report(browser, cli, fake_sweep(dict(zip(HOSTILE, itertools.repeat([1, 2, 3, HOSTILE[0]]))))).page
    assert page.locator("script").count() == 0
    assert all(value in page.inner_text("table.ranking") for value in HOSTILE)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
