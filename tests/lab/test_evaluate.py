"""Scoring a finished run again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from tools import ROOT

from envfactory.cli import main
from envfactory.lab.learners.base import Turn
from envfactory.lab.runs.directory import read_result
from envfactory.lab.runs.finished import open_run


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    words = "cartpole_no_velocity", "steps=30000", "evaluation={episodes:4,times:1,max_steps:150}"
    assert main(["run", *words, f"hydra.run.dir={directory}"]) == 0
    return directory


def contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_it_gives_the_runs_own_returns_and_changes_nothing(cli, trained):
    before = contents(trained)
    assert cli("evaluate", trained, "--json").json["returns"] == read_result(trained)["returns"]
    assert "over 4 episodes" in cli("evaluate", trained).out
    assert contents(trained) == before and not list(Path().iterdir())


def test_another_seed_and_a_disturbance(cli, trained):
    def returns(*overrides):
        return cli("evaluate", trained, *overrides, "--json").json["returns"]

    late = "connectors.delay.steps=8"
    assert np.mean(returns(late)) < np.mean(returns()) / 2
    assert returns(late, "seed=5") == returns(late, "seed=5") != returns(late)
    assert returns("wrappers.time_limit.steps=3", "evaluation.episodes=2") == [3, 3]


@pytest.mark.trial
def test_a_video_is_made_only_when_asked_for(cli):
    words = "env=CartPole-v1", "steps=5", "evaluation={episodes:1,times:1}", "wrappers.record_video.folder=out/videos"
    cli("run", *words, "hydra.run.dir=out")
    before = contents("out")
    assert cli("evaluate", "out").status == 0 and not Path("videos").exists()
    assert "videos in" in cli("evaluate", "out", "wrappers.record_video={}").out
    assert contents("out") == before
    assert {path.name.partition("-")[0] for path in Path("videos").glob("*.mp4")} == {"evaluation"}


def test_a_run_of_version_1_and_one_with_many_agents(cli):
    old = shutil.copytree(ROOT / "tests/fixtures/version_1/sweep/1", Path("old"))
    words = "mpe", "env=mpe/simple_speaker_listener-v4", "learner=ars", "learner.directions=2", "steps=300"
    cli("run", *words, "evaluation={episodes:2,times:1}", "hydra.run.dir=many")
    for run in (old, Path("many")):
        again = cli("evaluate", run, "--json").json
        assert all(again[key] == read_result(run)[key] for key in ("returns", "returns_by_agent"))


def test_an_opened_run_has_its_config_pipeline_and_learner(trained):
    with open_run(trained) as run:
        assert run.config.env == "CartPole-v1"
        assert run.pipeline.statistics()["filters.mean_std"]["count"] > 30000
        assert run.learner.weights()["agent"].any()
        assert run.learner.act(Turn(None, np.ones((1, 4, 2), np.float32), np.ones(1, bool), None)).shape == (1,)


def test_what_cannot_be_scored_again_is_refused(cli, trained):
    def refusal(*words):
        done = cli("evaluate", *words)
        assert done.status == 2
        return done.err

    assert "has no result.json" in refusal(".")
    assert "frame_stack.size is 4" in refusal(trained, "connectors.frame_stack.size=2")
    copy = shutil.copytree(trained, Path("copy"))
    (copy / "policy.safetensors").write_bytes(b"cut")
    assert "damaged" in refusal(copy)
    (copy / "policy.safetensors").unlink()
    assert "policy.safetensors" in refusal(copy)
    limit = "wrappers.time_limit={steps:5,when:training}"
    cli("run", "env=CartPole-v1", "learner._target_=custom.Always", limit, "steps=5", "hydra.run.dir=mine")
    assert "load_weights" in refusal("mine")
    assert "when=evaluation" in refusal("mine", "wrappers.time_limit.steps=9")
