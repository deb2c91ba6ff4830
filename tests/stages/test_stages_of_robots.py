"""The numbers of views, key orders, partial bounds and the normalisers' limits, worked out by hand."""

import numpy as np
import pytest
from gymnasium import spaces
from test_contract_libraries import SLOW, library

import envfactory
from envfactory import ConfigError, Pipeline

LINE = spaces.Box(-np.inf, np.inf, (1,))
ENTRIES = spaces.Dict(a=LINE, b=spaces.Dict([("z", LINE), ("y", LINE)]), c=spaces.Discrete(2))


def build(space=LINE, **config):
    return Pipeline.from_config(config, space, LINE)


@pytest.mark.parametrize("layout", [[], ["num_envs=2"], ["compile=false"], ["num_envs=2", "compile=false"]])
def test_views_share_no_memory(layout):
    env = envfactory.make("env=Pendulum-v1", "connectors.views={}", *layout)
    for seen in env.reset()[0], env.step(env.action_space.sample())[0]:
        assert (seen["actor"] == seen["critic"]).all() and not np.shares_memory(seen["actor"], seen["critic"])


def test_views_of_tensors_share_no_memory():
    with library("torch") as (convert, _):
        f, raw = build(filters=["views"]).functional(), convert(np.ones((2, 1), np.float32))
        seen = f.observe(f.init(2, like=raw), raw, raw[:, 0], raw[:, 0] > 0)[1]
    seen["actor"] += 1
    assert seen["critic"].tolist() == [[1], [1]]


def test_views_of_a_nest_are_treated_apart():
    stages = {"views": {"names": ["flat", "whole"]}, "flatten": {"keys": ["flat"]}}
    seen = build(ENTRIES, filters=stages).reset({"a": [1], "b": {"y": [2], "z": [3]}, "c": 0})
    assert seen["flat"].tolist() == [1, 2, 3, 1, 0] and seen["whole"]["b"]["z"] == 3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"key_order": ["c", "b", "a"]}, [0, 1, 2, 3, 7]), ({"key_order": ["b", "a"], "drop": ["c"]}, [2, 3, 7])],
)
def test_flatten_in_a_listed_order(settings, expected):
    pipeline = build(ENTRIES, filters={"flatten": settings})
    assert pipeline.reset({"a": [7], "b": {"y": [2], "z": [3]}, "c": 1}).tolist() == expected


@pytest.mark.parametrize(
    ("space", "stage", "message"),
    [
        (ENTRIES, {"flatten": {"key_order": ["b", "a"]}}, r"list each of \[a,b,c\] once"),
        (ENTRIES, {"flatten": {"key_order": ["a", "b", "c", "a"]}}, r"list each of \[a,b,c\] once"),
        (ENTRIES, {"flatten": {"key_order": ["a", "b", "c"], "drop": ["c"]}}, r"list each of \[a,b\] once"),
        (LINE, {"flatten": {"key_order": "spaces"}}, "Set it to sorted or space; a list is for a Dict"),
        (LINE, {"views": {"names": ["a", "a"]}}, "each once"),
        (LINE, {"views": {"names": []}}, "one name or more"),
        (LINE, {"rescale": {}}, "needs finite bounds"),
        (LINE, {"shift": {}}, "needs a uint8 or float image"),
    ],
)
def test_refusals(space, stage, message):
    with pytest.raises(ConfigError, match=message):
        build(space, filters=stage)


def test_rescale_leaves_the_entries_that_lack_a_bound():
    largest = np.finfo(np.float32).max
    space = spaces.Box(np.float32([0, -np.inf, 2, -largest, 5]), np.float32([4, np.inf, np.inf, largest, 5]))
    pipeline = build(space, filters={"rescale": {"low": -1}})
    assert pipeline.reset([3, -70, 80, 90, 5]).tolist() == [0.5, -70, 80, 90, -1]
    assert pipeline.observation_space.low.tolist() == [-1, -np.inf, 2, -largest, -1]
    assert pipeline.observation_space.high.tolist() == [1, np.inf, np.inf, largest, 1]


@pytest.mark.parametrize("name", ["numpy", "torch", *SLOW])
def test_mean_std_stops_after_the_batch_that_reaches_until(name):
    pipeline = build(filters={"mean_std": {"epsilon": 0, "std_offset": 0.5, "until": 5, "clip": None}})
    batches, f = np.random.default_rng(0).normal(size=(4, 3, 1)).astype(np.float32), pipeline.functional(learn=True)
    with library(name) as (convert, compiled):
        state, observe = f.init(3, like=convert(np.zeros(1))), compiled(f.observe)
        for time, batch in enumerate(batches):
            state, seen, _ = observe(state, convert(batch), convert(np.zeros(3)), convert(np.full(3, not time)))
            learnt = batches[: min(time + 1, 2)]
            np.testing.assert_allclose(seen, (batch - learnt.mean()) / (learnt.std() + 0.5), atol=1e-5)
        f.store(state)
    assert pipeline.statistics()["filters.mean_std"]["count"] == 6


@pytest.mark.parametrize("prior_count", [0, 1e-4, 7])
def test_until_counts_samples_and_not_the_prior(prior_count):
    pipeline = build(filters={"mean_std": {"until": 3, "prior_count": prior_count}})
    for value in range(6):
        pipeline.reset([value])
    assert pipeline.statistics()["filters.mean_std"]["count"] == pytest.approx(3 + prior_count)


def test_until_counts_what_other_workers_have_seen():
    workers = [build(filters={"mean_std": {"until": 4}}) for _ in range(2)]
    for turn in range(4):
        for place, worker in enumerate(workers):
            worker.reset([2 * turn + place])
        envfactory.sync(workers)
    for worker in workers:
        learnt = worker.statistics()["filters.mean_std"]
        assert (learnt["count"], learnt["mean"], learnt["var"]) == pytest.approx((4, 1.5, 1.25))


def test_an_offset_alone_divides_where_there_is_no_variance():
    pipeline = build(filters={"mean_std": {"epsilon": 0, "std_offset": 0.5, "until": 1}})
    assert [pipeline.reset([value]).item() for value in (1, 2)] == [0, 2]


FLOORED = {"normalize": {"gamma": 0.5, "max_return": 2, "prior_count": 0, "clip": None}}


def pay(pipeline, *rewards):
    pipeline.reset([0])
    return [pipeline.step([0], reward)[1] for reward in rewards]


def test_the_largest_return_is_a_floor_for_the_divisor():
    pipeline = build(rewards=FLOORED)
    assert pay(pipeline, -8, -2, 1) == pytest.approx([-2, -0.5, 0.25])  # the returns are -8, -6 and -2
    assert pay(pipeline, 8) == pytest.approx([8 / np.std([-8, -6, -2, 8])])  # which is above the floor of 4


def test_the_largest_return_is_synced_and_saved():
    one, other, hub = (build(rewards=FLOORED) for _ in range(3))
    pay(one, 10), pay(other, 9)
    envfactory.sync([one, other])
    pay(other, 12)
    hub.merge(other.delta(), one.delta(), other.delta())
    assert [each.statistics()["rewards.normalize"]["largest"] for each in (one, other, hub)] == [10, 12, 12]
    assert hub.statistics()["rewards.normalize"]["mean"] == pytest.approx(31 / 3)
    hub.save("pipeline.safetensors")
    assert pay(Pipeline.load("pipeline.safetensors"), 3) == [0.5]
