"""Bounds, order and units of actions."""

import io

import numpy as np
import pytest
from gymnasium import spaces
from tools import assert_same

import envfactory
from envfactory import ConfigError, DataError, Pipeline
from envfactory.pipeline.plan import Blueprint, Plan
from envfactory.stages.stack import read_stacks

LINE = spaces.Box(-9, 9, (1,), np.float32)
ANY = spaces.Box(-np.inf, np.inf, (3,), np.float32)
RECORDED = np.random.default_rng(0).normal([5, -1, 0.1], [2, 0.5, 0], (50, 3)).astype(np.float32)


def acting(*overrides, space=ANY):
    return Pipeline.from_config(envfactory.load_config(*overrides), LINE, space)


def demonstration(actions=RECORDED):
    return {"observations": np.zeros((len(actions), 1)), "actions": actions}


def test_clip_narrows_the_bounds_and_never_widens_them():
    env = spaces.Box(np.float32([-1, -5, -np.inf]), np.float32([1, 5, np.inf]))
    pipeline = acting("actions.clip={low:-2,high:[3,4,inf]}", space=env)
    assert pipeline.action_space == spaces.Box(np.float32([-1, -2, -2]), np.float32([1, 4, np.inf]))
    assert pipeline.action([9, 9, -9]).tolist() == [1, 4, -2]
    whole = acting("actions.clip={low:0.5,high:3.5}", space=spaces.Box(0, 9, (2,), np.int64))
    assert whole.action([0, 9]).tolist() == [1, 3]


def test_take_moves_values_and_bounds_and_undoes_that_on_recordings():
    env = spaces.Box(0, np.float32([1, 2, 3]))
    pipeline = acting("actions.take.indices=[-1,0,1]", space=env)
    assert pipeline.action_space.high.tolist() == [2, 3, 1]
    assert pipeline.action([2, 3, 1]).tolist() == [1, 2, 3]
    assert pipeline.transform(demonstration([[1, 2, 3]]))["actions"].tolist() == [[2, 3, 1]]
    choices = acting("actions.take.indices=[1,0]", space=spaces.MultiDiscrete([[2, 5], [2, 5]]))
    assert choices.action([[4, 1], [3, 0]]).tolist() == [[1, 4], [0, 3]]


@pytest.mark.parametrize(
    ("override", "space", "message"),
    [
        ("actions.clip.low=[1,2]", ANY, "low has 2 numbers, but the last axis has 3"),
        ("actions.clip={low:2,high:1}", ANY, "none of its actions lies between"),
        ("actions.clip.low=10", LINE, "none of its actions lies between"),
        ("actions.clip.low=1", spaces.Discrete(3), "needs a Box"),
        ("actions.take.indices=[1,0]", ANY, "2 entries, but the command has 3"),
        ("actions.take.indices=[2,0,-1]", ANY, "repeats entry 2"),
        ("actions.take.indices=[3,0,1]", ANY, "no entry 3"),
        ("actions.take.indices=[0]", spaces.Discrete(3), "needs a vector"),
        ("actions.standardize={}", spaces.Discrete(3), "needs a Box of floats"),
        ("actions.unsquash={}", ANY, r"actions\.unsquash: needs bounds.*actions\.clip="),
        ("actions.unsquash={}", spaces.Box(np.finfo("f").min, np.finfo("f").max), "needs bounds"),
    ],
)
def test_a_stage_that_cannot_mean_anything_is_refused(override, space, message):
    with pytest.raises(ConfigError, match=message):
        acting(override, space=space)


def test_a_stored_pipeline_that_unsquashes_unbounded_actions_still_opens():
    Pipeline(Plan(Blueprint(read_stacks({"actions": ["unsquash"]}), {None: (LINE, ANY)}))).save("old.safetensors")
    for pipeline in Pipeline.load("old.safetensors"), acting("actions=unsquash", "restore=old.safetensors"):
        assert pipeline.action([7, 0, -7]).tolist() == [7, 0, -7]


@pytest.mark.parametrize("by", ["mean_std", "min_max"])
def test_standardize_follows_its_formula(by):
    pipeline, x = acting(f"actions.standardize.by={by}"), RECORDED.astype(float)
    pipeline.fit([demonstration(RECORDED[:7]), demonstration(RECORDED[:0]), demonstration(RECORDED[7:])])
    origin, unit = (x.mean(0), x.std(0)) if by == "mean_std" else ((x.min(0) + x.max(0)) / 2, np.ptp(x, 0) / 2)
    seen = pipeline.transform(demonstration())["actions"]
    np.testing.assert_allclose(seen[:, :2], (x - origin)[:, :2] / unit[:2], atol=1e-6)
    assert seen.dtype == np.float32 and not seen[:, 2].any()
    np.testing.assert_allclose(pipeline.action([0.5, -2, 99]), origin + [0.5, -2, 0] * unit, 1e-6)


def test_standardize_learns_the_units_of_its_own_place_in_the_stack():
    space = spaces.Dict(arm=ANY, grip=spaces.Discrete(2))
    pipeline = acting("actions.standardize={}", "actions.take={indices:[2,0,1],keys:[arm]}", space=space)
    data = demonstration() | {"actions": {"arm": RECORDED, "grip": np.ones(50, int)}}
    pipeline.fit(data)
    np.testing.assert_allclose(pipeline.statistics()["actions.standardize"]["mean"]["arm"], [-1, 0.1, 5], atol=0.4)
    seen = pipeline.transform(data)["actions"]
    np.testing.assert_allclose(pipeline.action({"arm": seen["arm"][3], "grip": 1})["arm"], RECORDED[3], 1e-6)


def test_a_live_env_needs_a_fit_follows_each_and_never_learns_by_itself():
    env = envfactory.make("env=Pendulum-v1", "num_envs=2", "actions.standardize={}")
    evaluation, action = envfactory.make_eval(env), np.float32([[1], [50]])
    env.reset(), evaluation.reset()
    with pytest.raises(ConfigError, match=r"actions\.standardize .* Call pipeline\.fit"):
        env.step(action)
    for recorded, sent in ([[0], [1]], [1, 2]), ([[0], [-1]], [0.5**0.5, 2]):
        env.pipeline.fit({"observations": np.zeros((2, 3)), "actions": recorded})
        before = env.pipeline.statistics()
        for one in env, evaluation:
            one.step(action)
            np.testing.assert_allclose(one.unwrapped.get_attr("last_u"), sent, 1e-6)
        assert_same(env.pipeline.statistics(), before)


def test_the_functional_form_never_learns_units_nor_acts_without_them():
    pipeline, action = acting("actions.standardize={}"), np.zeros((2, 3), np.float32)
    f = pipeline.functional(learn=True)
    early = f.init(2)
    with pytest.raises(ConfigError, match="has seen none"):
        f.act(early, action)
    pipeline.fit(demonstration())
    assert np.isnan(f.act(early, action)[1]).all()
    state, sent = f.act(f.fetch(early), action)
    f.store(state)
    np.testing.assert_allclose(sent[0], RECORDED.mean(0), 1e-6)
    assert pipeline.statistics()["actions.standardize"]["count"] == 50


def test_units_are_saved_checkpointed_and_synced():
    one, other, third, fourth = (acting("actions.standardize.by=min_max") for _ in range(4))
    one.fit(demonstration(RECORDED[:20])), other.fit(demonstration(RECORDED[20:]))
    envfactory.sync([one, other]), envfactory.sync([one, other])
    one.save(file := io.BytesIO())
    third.load_state_dict(one.state_dict())
    fourth.set_statistics(one.statistics())
    for pipeline in one, other, third, fourth, Pipeline.load(io.BytesIO(file.getvalue())):
        assert pipeline.statistics()["actions.standardize"]["count"] == 50
        assert_same(pipeline.action([1, 1, 1]), RECORDED.max(0))


def test_a_fit_that_fails_says_why_and_changes_nothing():
    pipeline = acting("actions.standardize={}", "filters=mean_std")
    with pytest.raises(DataError, match=r"actions\.standardize is fitted to the actions, which the data lacks"):
        pipeline.fit({"observations": np.zeros((3, 1))})
    with pytest.raises(DataError, match="the action of step 1 holds nan"):
        pipeline.fit(demonstration([[0, 0, 0], [0, np.nan, 0]]))
    with pytest.raises(DataError, match="holds nan"):
        pipeline.fit(demonstration() | {"observations": np.full((50, 1), np.nan)})
    assert pipeline.statistics()["actions.standardize"]["count"] == 0
    assert not pipeline.delta()["0/actions.standardize/blocks"].size
    with pytest.raises(ConfigError, match="has seen none"):
        pipeline.action([0, 0, 0])


class Peak(envfactory.Stage):
    def initial_statistics(self):
        return {"peak": np.ones(3)}

    def update(self, values, state, statistics, rows):
        return {"peak": np.maximum(statistics["peak"], np.abs(values).max(axis=0))}

    def merge(self, one, other):
        return {"peak": np.maximum(one["peak"], other["peak"])}

    def forward(self, values, state, statistics, rows):
        return values * statistics["peak"], state

    def invert(self, values, statistics):
        return values / statistics["peak"]


class PeakOfThePolicy(Peak):
    def invert(self, values):
        return -values


def test_a_users_stage_is_fitted_if_its_inverse_takes_statistics():
    data = demonstration([[2, 4, 8]])
    fitted, live = (acting(f"actions.peak._target_={__name__}.{name}") for name in ("Peak", "PeakOfThePolicy"))
    fitted.fit(data), live.fit(data)
    assert fitted.action([3, 3, 3]).tolist() == [6, 12, 24] and live.action([3, 3, 3]).tolist() == [9, 9, 9]
    assert fitted.transform(data)["actions"].tolist() == [[1, 1, 1]]
    assert live.transform(data)["actions"].tolist() == [[-2, -4, -8]]
