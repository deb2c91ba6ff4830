"""Each stage's numbers, worked out by hand or by a NumPy oracle."""

import numpy as np
import pytest
from gymnasium import spaces
from tapes import listed
from tools import assert_same

import envfactory
from envfactory import ConfigError, DataError, Pipeline

LINE = spaces.Box(-np.inf, np.inf, (1,), np.float32)
TWO = spaces.Discrete(2)


def shown(stages, observations, space=LINE, stack="connectors"):
    pipeline = Pipeline.from_config({stack: stages}, space, TWO)
    seen = [pipeline.reset(observations[0]), *(pipeline.step(one)[0] for one in observations[1:])]
    assert all(pipeline.observation_space.contains(one) for one in seen)
    return [one.tolist() if hasattr(one, "tolist") else one for one in seen]


def paid(stages, rewards):
    pipeline = Pipeline.from_config({"rewards": stages}, LINE, TWO)
    pipeline.reset([0])
    return [pipeline.step([0], reward)[1] for reward in rewards]


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ({"frame_stack": {"size": 2}}, [[[1], [1]], [[1], [2]], [[2], [3]]]),
        ({"frame_stack": {"size": 3, "axis": 0, "padding": "zero"}}, [[0, 0, 1], [0, 1, 2], [1, 2, 3]]),
        ({"frame_stack": {"size": 2, "axis": -1, "padding": -7}}, [[-7, 1], [1, 2], [2, 3]]),
        ({"delay": {"steps": 2}}, [[0], [0], [1]]),
        ({"delay": {"steps": 0}}, [[1], [2], [3]]),
        ({"time_aware": {}}, [[1, 0], [2, 1], [3, 2]]),
        ({"time_aware": {"max_steps": 4, "normalize": True, "remaining": True}}, [[1, 1], [2, 0.75], [3, 0.5]]),
        ({"clip": {"low": 1.5, "high": 2.5}}, [[1.5], [2], [2.5]]),
        ({"clip": {"low": 0, "high": 4}, "rescale": {"low": -1}}, [[-0.5], [0], [0.5]]),
        ({"zero": {"indices": [0]}}, [[0], [0], [0]]),
    ],
)
def test_observation_stages_on_a_count(stages, expected):
    assert shown(stages, [[1], [2], [3]]) == expected


def test_padding_widens_the_declared_space():
    pipeline = Pipeline.from_config({"connectors": {"delay": {"steps": 1}}}, spaces.Box(2, 3, (1,)), TWO)
    assert pipeline.observation_space == spaces.Box(0, 3, (1,))


def test_cast_saturates_and_refuses_nan():
    assert shown({"cast": {"dtype": "uint8"}}, [[-3.5], [2.9], [999]]) == [[0], [2], [255]]
    with pytest.raises(DataError, match=r"connectors\.cast: row 0 is NaN"):
        shown({"cast": {"dtype": "uint8"}}, [[np.nan]])


@pytest.mark.parametrize("stages", [{"clip": {"low": 0}}, {"cast": {"dtype": "uint64"}}])
def test_large_whole_numbers_keep_their_digits(stages):
    assert shown(stages, [[2**61 + 1]], spaces.Box(-(2**62), 2**62, (1,), np.int64)) == [[2**61 + 1]]


def test_take_and_select():
    space = spaces.Dict({"a": spaces.Box(0, 9, (3,)), "b": TWO})
    value = {"a": np.float32([4, 5, 6]), "b": 1}
    assert shown({"select": {"keep": "a"}, "take": {"indices": [-1, 0]}}, [value], space) == [[6, 4]]
    assert list(shown({"select": {"keep": ["b"]}}, [value], space)[0]) == ["b"]
    assert shown({"take": {"indices": [1], "keys": ["a"]}, "flatten": {}}, [value], space) == [[5, 0, 1]]


def test_flatten_orders_keys_and_honours_start():
    space = spaces.Dict([("z", spaces.Discrete(3, start=-1)), ("a", spaces.MultiDiscrete([2, 2], start=[1, 0]))])
    value = {"z": -1, "a": [2, 0]}
    assert shown(["flatten"], [value], space) == [[0, 1, 1, 0, 1, 0, 0]]
    assert shown({"flatten": {"key_order": "space"}}, [value], space) == [[1, 0, 0, 0, 1, 1, 0]]


@pytest.mark.parametrize("value", [-1, 3])
def test_a_category_out_of_range_is_not_wrapped_round(value):
    with pytest.raises(DataError, match=rf"connectors\.flatten: row 0 has observation = {value}"):
        shown(["flatten"], [value], spaces.Discrete(3))


def test_previous_shows_the_policys_action_and_the_raw_reward():
    env = envfactory.make(listed([[1], [2]], [5.0]), "connectors.previous={}", "rewards=sign")
    assert env.reset()[0].tolist() == [1, 0, 0, 0]
    assert env.step(1)[0].tolist() == [2, 0, 1, 5]


def test_time_aware_counts_agent_steps_and_keeps_the_structure():
    env = envfactory.make("env=CartPole-v1", "wrappers=skip", "connectors.time_aware={remaining:true,flatten:false}")
    assert env.reset()[0]["time"].tolist() == [125]
    assert env.step(0)[0]["time"].tolist() == [124]


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        (["sign"], [-1, 0, 1]),
        ({"clip": {"limit": 2}}, [-2, 0, 0.5]),
        ({"clip": {"low": 0.25}}, [0.25, 0.25, 0.5]),
        ({"scale": {"factor": 2, "offset": 1}}, [-5, 1, 2]),
    ],
)
def test_reward_stages(stages, expected):
    assert paid(stages, [-3, 0, 0.5]) == expected


def test_the_discounted_return_starts_again_after_a_truncation():
    env = envfactory.make(listed([[0]] * 3, [1.0, 1.0], truncates=True), "rewards.normalize={gamma:0.5,prior_count:0}")
    for _ in range(2):
        env.reset()
        rewards = [env.step(0)[1] for _ in range(2)]
    statistics = env.pipeline.statistics()["rewards.normalize"]
    assert (statistics["mean"], statistics["var"]) == pytest.approx((1.25, 0.0625))  # of 1, 1.5, 1, 1.5
    assert rewards[1] == pytest.approx(4)


def test_mean_std_updates_and_then_standardises():
    data = np.random.default_rng(0).normal(3, 2, (50, 4))
    seen = shown({"mean_std": {"clip": 1.5}}, data, spaces.Box(-np.inf, np.inf, (4,), float))
    expected = [(data[n] - data[: n + 1].mean(0)) / np.sqrt(data[: n + 1].var(0) + 1e-8) for n in range(50)]
    np.testing.assert_allclose(seen, np.clip(expected, -1.5, 1.5), atol=1e-6)


@pytest.mark.parametrize(("setting", "expected"), [("center", 6 / 2), ("scale", 6 - 4)])
def test_mean_std_can_leave_out_either_half(setting, expected):
    assert shown({"mean_std": {setting: False}}, [[2], [6]])[1] == pytest.approx([expected])


def episode_of(observations):
    steps = len(observations) - 1
    flags = np.zeros(steps, bool)
    return {
        "observations": observations,
        "actions": np.zeros(steps, int),
        "rewards": np.zeros(steps),
        "terminations": flags,
        "truncations": flags,
    }


@pytest.mark.parametrize(("rows", "width"), [(2, 1), (33, 1), (1000, 3), (257, 17), (40, 300)])
def test_moments_of_batches_of_any_shape(rows, width):
    data = np.random.default_rng(rows).normal(5, 3, (rows, width))
    pipeline = Pipeline.from_config({"filters": ["mean_std"]}, spaces.Box(-np.inf, np.inf, (width,), float), TWO)
    pipeline.fit([episode_of(data)])
    statistics = pipeline.statistics()["filters.mean_std"]
    np.testing.assert_allclose([statistics["mean"], statistics["var"]], [data.mean(0), data.var(0)], rtol=1e-12)
    expected = (data - data.mean(0)) / np.sqrt(data.var(0) + 1e-8)
    np.testing.assert_allclose(pipeline.transform(episode_of(data))["observations"], expected, atol=1e-6)


def test_a_large_mean_does_not_swamp_the_variance():
    data = np.random.default_rng(0).normal(1e6, 1, (1000, 1000, 1)).astype(np.float32)
    pipeline = Pipeline.from_config({"filters": ["mean_std"]}, LINE, TWO)
    pipeline.fit(map(episode_of, data))
    assert pipeline.statistics()["filters.mean_std"]["var"] == pytest.approx(data.var(dtype=float), rel=1e-9)


def test_flatten_before_mean_std_rounds_as_it_does_alone():
    data, space = np.random.default_rng(0).normal(1e4, 1e-3, (20, 2)), spaces.Box(-np.inf, np.inf, (2,), float)
    apart = shown(["mean_std"], data.astype(np.float32), spaces.Box(-np.inf, np.inf, (2,)))
    assert shown(["flatten", "mean_std"], data, space) == apart != shown(["mean_std"], data, space)
    with pytest.raises(DataError, match="holds inf"):
        shown(["flatten", "mean_std"], [[0, 1e100]], space)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e200])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_value_that_is_not_finite_leaves_the_statistics_alone(bad, place):
    space = spaces.Box(-np.inf, np.inf, (2,), float)
    pipeline = Pipeline.from_config({"filters": ["mean_std"], "rewards": ["normalize"]}, space, TWO)
    pipeline.reset([1, 2])
    before, data = pipeline.statistics(), np.ones((3, 2))
    data[place, 1] = bad
    with pytest.raises(DataError, match=rf"filters\.mean_std: row 0, step {place} holds .* in column 1"):
        pipeline.fit([episode_of(data)])
    with pytest.raises(DataError, match=r"rewards\.normalize: row 0"):
        pipeline.step([1, 2], bad)
    assert_same(pipeline.statistics(), before)


def test_nonfinite_skip_leaves_the_row_out_and_emits_zero():
    space = spaces.Box(-np.inf, np.inf, (2,))
    seen = shown({"mean_std": {"nonfinite": "skip"}}, [[0, 0], [2, 2], [np.nan, 3]], space)
    assert seen[2] == pytest.approx([0, 2])


def test_mean_std_spares_masks_and_categories():
    space = spaces.Dict({"action_mask": spaces.Box(0, 1, (2,), np.int8), "kind": TWO, "place": LINE})
    [seen] = shown(["mean_std"], [{"action_mask": [1, 0], "kind": 1, "place": [4]}], space)
    assert_same(seen, {"action_mask": np.int8([1, 0]), "kind": np.int64(1), "place": np.float32([0])})


def test_unsquash_handles_each_kind_of_dimension():
    floats = spaces.Box(np.float32([0, 3, -np.inf, 1]), np.float32([10, 3, np.inf, np.inf]))
    actions = spaces.Tuple([floats, spaces.Box(5, 8, (1,), np.int64), TWO])
    pipeline = Pipeline.from_config({"actions": ["unsquash"]}, LINE, actions)
    expected = (np.float32([7.5, 3, 42, 1]), np.int64([7]), np.int64(1))
    assert_same(pipeline.action(([0.5, 0.9, 42, -6], [2], 1)), expected)
    with pytest.raises(DataError, match=r"actions\.unsquash: row 0 is NaN"):
        pipeline.action(([np.nan, 0, 0, 0], [2], 1))


def test_a_leaf_we_do_not_know_passes_through_or_is_refused():
    env = envfactory.make("env=MiniGrid-Empty-5x5-v0", "connectors.frame_stack={}", "num_envs=2", "backend=async")
    assert env.reset()[0]["mission"] == ("get to the green goal square",) * 2
    env.close()
    with pytest.raises(ConfigError, match=r"mission.*select"):
        envfactory.make("env=MiniGrid-Empty-5x5-v0", "connectors=flat")


def test_an_observation_of_the_wrong_shape_is_not_broadcast():
    with pytest.raises(DataError, match=r"shape \(1,\), but its space asks for \(3,\)"):
        shown(["mean_std"], [[1]], spaces.Box(0, 1, (3,)))
