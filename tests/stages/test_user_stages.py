"""A user's stage has the powers of ours. `Change` and `RunningMax` are the manual's."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from custom import Summing
from golden import players
from golden.answers import plain
from golden.scenarios import make
from golden.scripted import PAIR
from gymnasium import spaces
from tapes import ParallelTapes, listed
from tools import ROOT, assert_same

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


def stage(name, **settings):
    return {"_target_": f"{__name__}.{name}"} | settings


class Everything(Summing):
    """Has a state, statistics and random numbers, and reads all that an observation stage may."""

    draws_random = sees_last_step = True

    def setup(self, space, context):
        self.zeros = np.zeros(space.shape, np.float32)
        return spaces.Box(-np.inf, np.inf, space.shape)

    def initial_state(self):
        return {"last": self.zeros, "steps": 0}

    def initial_statistics(self):
        return {"sum": self.zeros}

    def forward(self, values, state, statistics, rows):
        by_row = rows.action[:, 0] + rows.reward + rows.agent + state["steps"] + rows.normal()
        shown = values - state["last"] + statistics["sum"] / (statistics["count"] + 1) + by_row[:, None]
        return shown, {"last": values, "steps": state["steps"] + 1}


class Fined(envfactory.Stage):
    info_keys = ("cost",)

    def forward(self, values, state, statistics, rows):
        return values - rows.xp.where(rows.xp.isnan(rows.info["cost"]), 0, rows.info["cost"]) * (1 + rows.agent), state


class Shaky(envfactory.Stage):
    draws_random = True

    def forward(self, values, state, statistics, rows):
        return values + rows.uniform(values.shape[1:]), state


@pytest.mark.parametrize(
    ("simulator", "player", "layout"),
    [
        ("Game", players.single, []),
        ("Game", players.vector, ["num_envs=3"]),
        ("Game", players.vector, ["num_envs=3", "autoreset=same_step"]),
        ("Crowd", players.parallel, []),
        ("Crowd", players.parallel_vector, ["num_envs=2"]),
        ("Table", players.turn_based, []),
    ],
)
def test_a_stage_gives_the_same_whether_or_not_it_is_pure_or_compiled(simulator, player, layout, monkeypatch):
    def play(pure, compiled):
        for kind in (Everything, Fined, Shaky):
            monkeypatch.setattr(kind, "pure", pure)
        stacks = {
            "filters": {"a": stage("Everything")},
            "rewards": {"b": stage("Fined")},
            "actions": {"c": stage("Shaky")},
        }
        env = make(simulator, stacks, *layout, f"compile={compiled}")
        return plain([env.reset(seed=0), [player(env, step) for step in range(16)], env.pipeline.statistics()])

    assert play(True, True) == play(True, False) == play(False, True) == play(False, False)


class Watching(envfactory.Stage):
    calls = []

    def forward(self, values, state, statistics, rows):
        assert rows.present.all()
        self.calls.append((values.tolist(), rows.agent.tolist()))
        return values, state


@pytest.mark.parametrize("compiled", [True, False])
def test_a_stage_that_is_not_pure_is_called_once_a_step_with_the_rows_that_are_present(compiled, monkeypatch):
    monkeypatch.setattr(Watching, "calls", [])
    env = envfactory.wrap(ParallelTapes(), {"rewards": {"mine": stage("Watching")}, "compile": compiled})
    env.reset(seed=0)
    paid = [env.step(dict.fromkeys(env.agents, (0, 0)))[1] for _ in range(5)]
    assert [agents for _, agents in Watching.calls] == [[0, 1, 2], [0, 2], [0, 2], [2], [2]]
    assert [values for values, _ in Watching.calls] == [[*rewards.values()] for rewards in paid]


def test_a_pure_stage_is_called_only_to_be_compiled(monkeypatch):
    class Doubling(envfactory.Stage):
        pure, calls = True, []

        def forward(self, values, state, statistics, rows):
            self.calls.append(type(values))
            return 2 * values, state

    monkeypatch.setitem(globals(), "Doubling", Doubling)
    pipeline = Pipeline.from_config({"filters": {"mine": stage("Doubling")}}, LINE, LINE)
    pipeline.reset([0])
    assert [pipeline.step([value])[0].item() for value in range(9)] == [*range(0, 18, 2)]
    assert len(Doubling.calls) == 2 and np.ndarray not in Doubling.calls


class Calling(envfactory.Stage):
    """A test sets `function`."""

    def forward(self, values, state, statistics, rows):
        return type(self).function(values), state


def write_first(values):
    values[:, 0] = 9
    return values


@pytest.mark.parametrize(
    ("function", "problem", "expected"),
    [
        (np.sort, "the compiler has no sort", [1, 3]),
        (lambda x: x.cumsum(axis=1), "the compiler has no cumsum", [3, 4]),
        (lambda x: x if x.sum() < 0 else -x, "can't branch on a value", [-3, -1]),
        (lambda x: np.array(x) + 1, "can't branch on a value, or turn one into", [4, 2]),
        (lambda x: x[x > 0][None], "only numbers and slices", [3, 1]),
        (write_first, "can't write into an array", [9, 1]),
    ],
)
def test_what_the_compiler_lacks_is_refused_in_a_pure_stage_and_runs_in_another(
    function, problem, expected, monkeypatch
):
    def reset():
        return Pipeline.from_config({"filters": {"mine": stage("Calling")}}, PAIR, LINE).reset([3, 1]).tolist()

    monkeypatch.setattr(Calling, "function", function, raising=False)
    assert reset() == expected
    monkeypatch.setattr(Calling, "pure", True)
    with pytest.raises(ConfigError, match=rf"filters\.mine says that it is pure, but .*{problem}.* off Calling"):
        reset()


@pytest.mark.parametrize("pure", [True, False])
def test_an_error_in_a_stage_is_its_own_with_one_note_and_leaves_the_statistics(pure, monkeypatch):
    monkeypatch.setattr(Calling, "function", lambda values: 1 / 0, raising=False)
    monkeypatch.setattr(Calling, "pure", pure)
    pipeline = Pipeline.from_config({"filters": {"mean_std": {}, "mine": stage("Calling")}}, LINE, LINE)
    with pytest.raises(ZeroDivisionError) as caught:
        pipeline.reset([1])
    assert caught.value.__notes__ == ["This was in filters.mine."]
    assert pipeline.statistics()["filters.mean_std"]["count"] == 0


@pytest.mark.parametrize("method", ["apply", "new_state", "restart"])
def test_a_method_that_is_no_longer_called_is_refused_with_the_upgrade_step(method, monkeypatch):
    monkeypatch.setattr(Shaky, method, lambda *_: None, raising=False)
    with pytest.raises(ConfigError, match=rf"filters\.mine: Shaky has a method {method}.*forward\(self.*initial_state"):
        Pipeline.from_config({"filters": {"mine": stage("Shaky")}}, LINE, LINE)


class Shouting(envfactory.Stage):
    def forward(self, values, state, statistics, rows):
        return [word.upper() for word in values], state


class Length(envfactory.Stage):
    def setup(self, space, context):
        return LINE

    def forward(self, values, state, statistics, rows):
        return np.array([[len(word)] for word in values]), state


class Words(gym.Env):
    """Its episodes last 1, 2, 3, ... steps from seed 0, 1, 2, ..."""

    observation_space = spaces.Dict(a=spaces.Text(9), b=spaces.Text(9), half=spaces.Box(0, 9, (1,), np.float16))
    action_space = spaces.Text(9)

    def reset(self, *, seed=None, options=None):
        self.time, self.length = 0, self.length if seed is None else seed + 1
        return {"a": "hi", "b": "hi", "half": np.float16([0])}, {}

    def step(self, action):
        self.time += 1
        return {"a": action, "b": action, "half": np.float16([self.time])}, 0.0, self.time == self.length, False, {}


@pytest.mark.parametrize("pure", [True, False])
@pytest.mark.parametrize("num_envs", [None, 2])
def test_stages_on_chosen_keys_with_text_and_float16(num_envs, pure, monkeypatch):
    monkeypatch.setattr(Calling, "function", lambda values: values / 2, raising=False)
    monkeypatch.setattr(Calling, "pure", pure)
    stages = {
        "a": stage("Shouting", keys=["a"]),
        "b": stage("Length", keys=["b"]),
        "c": stage("Calling", keys=["half"]),
    }
    env = envfactory.make({"env": f"{__name__}:Words", "num_envs": num_envs, "connectors": stages})
    env.reset(seed=0 if num_envs else 1)
    seen = [env.step(("yes", "no") if num_envs else "no")[0] for _ in range(2)][-1]
    expected = {"a": "NO", "b": np.float32([2]), "half": np.float16([1])}
    if num_envs:  # the first env has started again
        expected = {"a": ("HI", "NO"), "b": np.float32([[2], [2]]), "half": np.float16([[0], [1]])}
    assert_same(seen, expected)


def test_an_action_stage_on_text_passes_over_a_filler_step():
    env = envfactory.make({"env": f"{__name__}:Words", "num_envs": 2, "actions": {"mine": stage("Shouting")}})
    env.reset(seed=0)
    assert [env.step(("yes", "no"))[0]["a"] for _ in range(2)] == [("YES", "NO"), ("hi", "NO")]


def test_the_manuals_stages_give_recorded_data_what_they_give_live(mine):
    stacks = {"connectors": {"change": {"_target_": "mine.Change"}}} | LARGEST
    pipeline, episode = Pipeline.from_config(stacks, LINE, LINE), {"observations": np.float32([[1], [5], [3]])}
    pipeline.fit([episode])
    assert largest(pipeline) == (4, 3)
    assert pipeline.transform(episode)["observations"].tolist() == [[0.25], [1], [-0.5]]


@pytest.mark.parametrize("pure", [True, False])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_stage_may_take_float16_or_work_in_it(dtype, pure, monkeypatch):
    monkeypatch.setattr(Calling, "function", lambda values: values.astype(np.float16) / 3, raising=False)
    monkeypatch.setattr(Calling, "pure", pure)
    pipeline = Pipeline.from_config({"filters": {"mine": stage("Calling")}}, spaces.Box(0, 9, (1,), dtype), LINE)
    assert_same(pipeline.reset([1]), np.array([np.float16(1) / 3], dtype))
