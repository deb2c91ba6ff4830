"""A user's own Hydra app, swept with each launcher and with Optuna, and then reported on."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from fakes import undrawn  # noqa: F401
from tools import ROOT

from envfactory import Pipeline

pytestmark = pytest.mark.trial
BRIEFLY = "ppo.total_steps=1", "ppo.rollout_steps=16", "ppo.epochs=1", "envfactory.wrappers.time_limit.steps=5"
LAUNCHERS = {
    "basic": [],
    "joblib": ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
    "submitit": ["hydra/launcher=submitit_local"],
}


def sweep(*overrides):
    train = ROOT / "experiments/own_trainer/train.py"
    command = [sys.executable, train, "-m", *overrides, *BRIEFLY, "hydra.sweep.dir=out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_one_multirun_and_a_report_rank_its_variants(launcher, cli):
    sweep("envfactory/filters=none,mean_std", *LAUNCHERS[launcher])
    report = cli("report", "out", "--json").json
    assert report["scored_on"] == {"Pendulum-v1": "the last evaluation"} and not report["without_result"]
    variants = {one["swept"]["envfactory/filters"]: one["mean_return"] for one in report["variants"]}
    assert variants.keys() == {"none", "mean_std"}
    for job, score in enumerate([variants["none"], variants["mean_std"]]):
        assert f"mean return {score:.0f}" in Path(f"out/{job}/train.log").read_text()
    assert Pipeline.load("out/1/pipeline.safetensors").statistics()["filters.mean_std"]["count"] > 256


def test_optunas_best_trial_is_the_reports_first(cli):
    sweep("+search=optuna", "hydra.sweeper.n_trials=3")
    best = yaml.safe_load(Path("out/optimization_results.yaml").read_text())["best_value"]
    variants = cli("report", "out", "--json").json["variants"]
    assert len(variants) == 3 and variants[0]["mean_return"] == pytest.approx(best)
