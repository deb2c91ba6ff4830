"""Sweep directories and records whose returns are chosen, so that nothing has to train."""

import itertools
from pathlib import Path

import pytest

from envfactory.envs.records import record
from envfactory.files import write_document
from envfactory.lab.reports.plots import Pictures
from envfactory.lab.runs.directory import failure, write_result
from envfactory.lab.sweeps.directory import Job, Sweep, claim


@pytest.fixture(autouse=True)
def undrawn(request, monkeypatch):
    """Drawing takes most of a report's time, so only the tests that open the page do it."""
    if "browser" not in request.fixturenames:
        for method in ("overall", "on_env"):
            monkeypatch.setattr(Pictures, method, lambda self, results: {})


def fake_sweep(by_variant, key="size"):
    """Text in place of a return is an error."""
    jobs = [({key: value}, seed, one) for value, returns in by_variant.items() for seed, one in enumerate(returns)]
    return _write_sweep(jobs, lambda swept: "", env_key=None)


def fake_grid(values, seeds, outcome, config=lambda swept: ""):
    points = [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]
    return _write_sweep(
        [(swept, seed, outcome(swept, seed)) for swept in points for seed in range(seeds)], config, "env"
    )


def _write_sweep(outcomes, config, env_key):
    jobs = []
    for number, (swept, seed, _) in enumerate(outcomes):
        overrides = [f"{key}={value}" for key, value in swept.items()]
        stacks, env = {"connectors": [f"take {[*swept.values()][-1]}"]}, swept.get(env_key, "Env-v0")
        jobs.append(Job(number, overrides, swept, seed, env, stacks, config(swept)))
    directory = claim(Sweep(jobs[-1].overrides, jobs, {}, []), Path("out").absolute(), timed=False)
    for job, (_, seed, outcome) in zip(jobs, outcomes, strict=True):
        write_result(directory / str(job.number), failure(outcome) if isinstance(outcome, str) else _ok(outcome, seed))
    return directory


def _ok(mean, seed):
    curve = [{"steps": 1000 * n + seed, "mean_return": mean * n / 5} for n in range(1, 6)]
    result = {"status": "ok", "mean_return": mean, "returns_by_group": {"agent": mean}, "curve": curve}
    return result | {"steps_per_second": 1234.5, "steps": 5000, "episodes": 1, "returns": [mean]}


def fake_record(folder, overrides, training=(), evaluation=(), config=None):
    """Episodes are pairs of a time and a return, and each is 10 steps long."""
    about = {"config": {"env": "Env-v0", "seed": 0} | (config or {}), "overrides": overrides, "stages": {}}
    about |= {"agents": [{"name": None, "group": "agent"}], "versions": {}}
    write_document(Path(folder, record.MANIFEST), record.FORMAT, record.VERSION, about)
    Path(folder, "episodes").mkdir()
    for role, episodes in {"training": training, "evaluation": evaluation}.items():
        lines = "".join(f"{time},0,{earned},10\n" for time, earned in episodes)
        Path(folder, "episodes", f"{role}-1.csv").write_text("time,agent,return,length\n" + lines)
