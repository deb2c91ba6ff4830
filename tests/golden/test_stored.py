"""The files that release 0.1.0 stored open, whole, and give what they gave."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from fakes import undrawn  # noqa: F401

from envfactory import Pipeline
from golden import players
from golden.answers import assert_as_recorded
from golden.scenarios import make
from golden.scripted import FORCE, PAIR, real, value
from golden.stored import FILES, USES


def copy_of(name):
    return shutil.copytree(FILES / name, Path(name))


def result(run):
    return json.loads((run / "result.json").read_text())


@pytest.mark.filterwarnings("ignore:.*stored this spec without")
@pytest.mark.parametrize("name", USES)
def test_pipelines_and_specs_answer_as_they_did(name):
    assert_as_recorded(USES[name](), name)


@pytest.mark.parametrize("name", ["run", pytest.param("ppo_run", marks=pytest.mark.trial)])
def test_a_runs_policy_scores_as_it_did(name, cli):
    assert cli("evaluate", copy_of(name), "--json").json["returns"] == result(FILES / name)["returns"]


def test_a_runs_config_repeats_it(cli):
    again = cli("run", copy_of("run") / "config.yaml", "hydra.run.dir=again", "--json").json
    assert (again["returns"], again["curve"]) == (result(FILES / "run")["returns"], result(FILES / "run")["curve"])


def test_a_sweep_is_ranked_as_it_was(cli):
    report = cli("report", copy_of("sweep"), "--json").json
    assert [(one["swept"], one["returns"]) for one in report["variants"]] == [
        ({"connectors": "none"}, [59.5, 54.5]),
        ({"connectors": "stacked"}, [37, 9]),
    ]


@pytest.mark.trial
def test_a_sweep_resumes_with_the_job_that_it_would_have_run(cli):
    sweep = copy_of("sweep")
    shutil.rmtree(sweep / "1")
    assert cli("sweep", "--resume", sweep, "--json").json["without_result"] == []
    assert result(sweep / "1")["returns"] == result(FILES / "sweep/1")["returns"]
    assert result(sweep / "0") == result(FILES / "sweep/0")


def episodes(record, kind):
    files = record.glob(f"episodes/{kind}-*.csv")
    return [float(row["return"]) for file in files for row in csv.DictReader(file.read_text().splitlines())]


def test_records_are_ranked_as_they_were(cli):
    report = cli("report", copy_of("records"), "--json").json
    scores = [episodes(FILES / "records/0", "training")[-1], np.mean(episodes(FILES / "records/1", "evaluation"))]
    assert [one["mean_return"] for one in report["variants"]] == pytest.approx(scores)
    assert not report["without_result"]


def test_a_job_goes_on_in_a_record(cli):
    record = copy_of("records") / "1"
    env = make("Game", {}, "filters=mean_std", f"record={record}", f"restore={record}/pipeline.safetensors")
    earlier, count = episodes(record, "training"), env.pipeline.statistics()["filters.mean_std"]["count"]
    env.reset(seed=1)
    info = {}
    while "episode" not in info:
        info = env.step(FORCE.low)[4]
    env.close()
    assert sorted(episodes(record, "training")) == sorted([*earlier, info["episode"]["r"]])
    statistics = Pipeline.load(record / "pipeline.safetensors").statistics()["filters.mean_std"]
    assert count > 24 and statistics["count"] == count + 1 + info["episode"]["l"]
    assert cli("report", "records", "--json").json["jobs"] == 2


@pytest.mark.trial
def test_exported_graphs_agree_with_their_pipeline_and_a_new_export_can_take_their_place():
    from onnx_graph import Graph

    pipeline = Pipeline.load(FILES / "pipeline.safetensors")
    pipeline.export("new")
    for folder in (FILES / "onnx", Path("new")):
        observing, acting = Graph(folder / "observation.onnx"), Graph(folder / "action.onnx")
        assert observing.session.get_modelmeta().custom_metadata_map["format"] == "envfactory.onnx"
        for step in range(9):
            raw, reward, first = value(PAIR, step), real(step), step % 5 == 0
            expected = pipeline.reset(raw) if first else pipeline.step(raw, reward)[0]
            given = {"observation": raw, "first": first, "last_action": players.action(FORCE, step - 1)}
            seen = observing(**{name: np.array([one]) for name, one in (given | {"last_reward": reward}).items()})[0]
            np.testing.assert_allclose(seen[0], expected, atol=1e-5)
            action = players.action(FORCE, step)
            sent = acting(policy_action=action[None], first=np.array([first]))[0]
            np.testing.assert_allclose(sent[0], pipeline.action(action), atol=1e-5)
