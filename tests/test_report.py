import csv
import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from tools import ROOT, program

from envfactory.runs.directory import failure, write_result
from envfactory.sweeps.directory import Job, Sweep, claim

HOSTILE = ["<script>document.title='run'</script>", "=HYPERLINK(1)", r"$\broken{ & ü 漢", "-1", "@SUM(1)"]
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def fake_sweep(by_variant, name="out", key="size"):
    """A sweep directory whose jobs had these returns. Text in place of a return is an error."""
    outcomes = [(value, seed, one) for value, returns in by_variant.items() for seed, one in enumerate(returns)]
    jobs = [
        Job(number, [f"{key}={value}"], {key: value}, seed, "Env-v0", {"connectors": [f"take {value}"]}, str(number))
        for number, (value, seed, _) in enumerate(outcomes)
    ]
    directory = claim(Sweep([f"{key}={','.join(by_variant)}"], jobs, {}, []), Path(name).absolute(), timed=False)
    for job, (_, seed, outcome) in zip(jobs, outcomes, strict=True):
        if isinstance(outcome, str):
            write_result(directory / str(job.number), failure(outcome))
            continue
        curve = [{"steps": 1000 * n + seed, "mean_return": outcome * n / 5} for n in range(1, 6)]
        result = {"status": "ok", "mean_return": outcome, "returns_by_group": {"agent": outcome}, "curve": curve}
        write_result(directory / str(job.number), result | {"steps_per_second": 1234.5})
    return directory


def test_the_score_is_the_interquartile_mean(cli):
    [variant] = cli("report", fake_sweep({"a": [1, 2, 4, 1000]}), "--json").json["variants"]
    assert (variant["interquartile_mean"], variant["mean_return"]) == (3, 251.75)
    assert 1 <= variant["interval"][0] < 3 < variant["interval"][1]


@pytest.mark.parametrize(
    ("returns", "verdict"),
    [
        ({"a": [1, 2, 3], "b": [7, 8, 9]}, "size=b is ahead"),
        ({"a": [1, 5, 9], "b": [2, 6, 10]}, "The seeds can't tell size=b apart from size=a. Their intervals overlap."),
        ({"a": [1, 1], "b": [9, 9]}, "The seeds can't tell size=b apart from size=a. An interval needs 3 seeds."),
        ({"a": [5, 5, 5], "b": [5, 5, 5], "c": [0, 0, 1]}, "1 of the 3 variants is clearly behind"),
    ],
)
def test_it_says_plainly_what_the_seeds_can_tell(cli, returns, verdict):
    assert verdict in cli("report", fake_sweep(returns)).out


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


def test_text_stays_text_in_the_page(browser, cli):
    page = open_report(browser, cli, fake_sweep(dict(zip(HOSTILE, itertools.repeat([1, 2, 3, HOSTILE[0]]))))).page
    assert page.locator("script").count() == 0
    assert all(value in page.inner_text("table.ranking") for value in HOSTILE)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
