"""The example MAPPO runs on each kind of multi-agent env with no change but `env`."""

import runpy
import sys

import pytest
from fakes import undrawn  # noqa: F401
from tools import ROOT

import envfactory

pytestmark = pytest.mark.trial
BRIEFLY = "mappo.total_steps=1", "mappo.epochs=1", "mappo.evaluation_games=2", "envfactory.num_envs=2"
# To set logging up, Hydra closes every handler, and with that of absl the stream that pytest captures.
NO_LOGGING = "hydra/job_logging=none", "hydra/hydra_logging=none"


@pytest.mark.parametrize(
    ("env", "steps"),
    [("mpe/simple_spread-v4", 30), ("butterfly/knights_archers_zombies-v11", 250), ("vmas/balance", 30)],
)
def test_it_trains_and_its_score_is_reported(env, steps, cli, monkeypatch):
    everyone_acts = []

    def watched(config, make=envfactory.make):
        def step(actions):
            result = type(envs).step(envs, actions)
            everyone_acts.append(bool(result[4]["acting"].all()))
            return result

        envs = make(config)
        envs.step = step
        return envs

    monkeypatch.setattr(envfactory, "make", watched)
    train = str(ROOT / "experiments/mappo/train.py")
    overrides = f"envfactory.env={env}", f"mappo.rollout_steps={steps}", "hydra.run.dir=out"
    monkeypatch.setattr(sys, "argv", [train, *BRIEFLY, *NO_LOGGING, *overrides])
    runpy.run_path(train, run_name="__main__")
    assert all(everyone_acts) != ("zombies" in env)  # only there do agents die
    report = cli("report", "out", "--json").json
    assert report["scored_on"] == {env: "the last evaluation"} and not report["without_result"]
