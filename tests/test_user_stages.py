"""A user's stage has the powers of ours. `Change` and `RunningMax` are the manual's."""

import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from tapes import listed
from tools import ROOT

import envfactory
from envfactory import ConfigError, DataError, Pipeline

LINE = spaces.Box(-np.inf, np.inf, (1,))
LARGEST = {"filters": {"largest": {"_target_": "mine.RunningMax", "epsilon": 0}}}


@pytest.fixture
def mine(monkeypatch, tmp_path):
    Path("mine.py").write_text(re.search(r"(?s)# mine.py\n(.*?)```", (ROOT / "docs/extending.md").read_text())[1])
    monkeypatch.syspath_prepend(tmp_path)


def largest(pipeline):
    found = pipeline.statistics()["filters.largest"]
    return found["largest"].item(), found["count"]


def test_a_running_maximum_is_followed_frozen_saved_and_synced(mine):
    env = envfactory.make(listed([[2], [-4], [8]]) | LARGEST)
    evaluation = envfactory.make_eval(env)
    assert [env.reset()[0].item(), env.step(0)[0].item()] == [1, -1]
    assert evaluation.reset()[0].item() == 0.5

    env.pipeline.freeze()
    assert env.step(0)[0].item() == 2 and largest(env.pipeline) == (4, 2)

    env.pipeline.save("saved")
    assert Pipeline.load("saved", trust=True).reset([1]).item() == 0.25
    other = envfactory.make(listed([[16], [1]]) | LARGEST, "restore=saved", "seed=1")
    other.reset()
    envfactory.sync([env.pipeline, other.pipeline, other.pipeline])
    assert largest(env.pipeline) == largest(other.pipeline) == (16, 3)
    assert evaluation.reset()[0].item() == 0.125


@pytest.mark.trial
def test_the_manuals_stages_run_on_torch_and_onnx(mine):
    import torch
    from onnx_graph import Graph

    pipeline = Pipeline.from_config({"connectors": {"change": {"_target_": "mine.Change"}}} | LARGEST, LINE, LINE)
    f = pipeline.functional(learn=True)
    state = f.init(1, like=torch.zeros(1))
    for first, raw in ((True, 1.0), (False, 5.0)):
        state, _, _ = f.observe(state, torch.tensor([[raw]]), torch.zeros(1), torch.tensor([first]))
    f.store(state)
    graph = Graph(pipeline.export("out")[0])
    assert [graph(observation=np.array([[raw]]), first=np.array([raw == 1]))[0].item() for raw in (1, 3)] == [0.25, 0.5]


class Jitter(envfactory.Stage):
    path: str = "kept"

    draws_random = sees_last_step = True

    def forward(self, values, state, statistics, rows):
        return rows.uniform((1,)) + 10 * rows.action + 100 * len(self.path), state


def test_seeded_numbers_the_last_action_and_a_parameter_called_path():
    def play(seed):
        pipeline = Pipeline.from_config(
            {"filters": {"mine": {"_target_": f"{__name__}.Jitter"}}, "seed": seed}, LINE, LINE
        )
        first = pipeline.reset([0])
        pipeline.action([3])
        return np.concatenate([first, pipeline.step([0])[0]]).tolist()

    assert play(1) == play(1) != play(2)
    assert np.floor(play(1)).tolist() == [400, 430]


class ForgetsItsState(envfactory.Stage):
    def forward(self, values, state, statistics, rows):
        return values


class CannotMerge(ForgetsItsState):
    def initial_statistics(self):
        return {"sum": np.zeros(1)}

    def update(self, values, state, statistics, rows):
        return statistics


def test_mistakes_in_a_stage_are_named():
    with pytest.raises(DataError, match=r"filters\.mine: forward must return the output and the state"):
        Pipeline.from_config({"filters": {"mine": {"_target_": f"{__name__}.ForgetsItsState"}}}, LINE, LINE).reset([0])
    with pytest.raises(ConfigError, match="CannotMerge has no merge"):
        Pipeline.from_config({"filters": {"mine": {"_target_": f"{__name__}.CannotMerge"}}}, LINE, LINE)


class StartsFromAWholeZero(envfactory.Stage):
    def initial_state(self):
        return {"total": 0}

    def forward(self, values, state, statistics, rows):
        return values, {"total": state["total"] + values[:, 0]}


class KeepsTheRowsInItsStatistics(CannotMerge):
    def initial_statistics(self):
        return {"last": np.zeros(1)}

    def update(self, values, state, statistics, rows):
        return {"last": values}

    def merge(self, one, other):
        return other


class LacksAComma(StartsFromAWholeZero):
    info_keys = "cost"


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (StartsFromAWholeZero, "floats for the state total, which initial_state made int64"),
        (KeepsTheRowsInItsStatistics, r"update returned the statistics {'last': \(1, 1\)}"),
        (LacksAComma, "info_keys must be a tuple"),
    ],
)
def test_a_slip_that_would_change_numbers_is_named(stage, message):
    stacks = {"filters": {"mine": {"_target_": f"{__name__}.{stage.__name__}"}}}
    with pytest.raises((ConfigError, DataError), match=rf"filters\.mine: .*{message}"):
        Pipeline.from_config(stacks, LINE, LINE).reset([0.5])


@pytest.mark.trial
def test_the_manuals_stages_compile_as_one_graph(mine):
    import torch

    stacks = {"connectors": {"change": {"_target_": "mine.Change"}}} | LARGEST
    f = Pipeline.from_config(stacks, LINE, LINE).functional(learn=True)
    raw, observe = torch.tensor([[2.0], [-4.0]]), torch.compile(f.observe, backend="eager", fullgraph=True)
    assert observe(f.init(2, like=raw), raw, torch.zeros(2), torch.ones(2))[1].tolist() == [[0.5], [-1]]
