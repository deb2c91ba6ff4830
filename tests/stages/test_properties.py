"""Seeded properties over random nested spaces, stacks and episode boundaries."""

import drivers
import gymnasium as gym
import numpy as np
import pytest
import tree
from gymnasium import spaces
from hypothesis import given, reject
from hypothesis import strategies as st
from tapes import Episode, draw, stream_of
from test_contract import check_adapter
from tools import assert_same

from envfactory import ConfigError
from envfactory import spaces as nests

shapes = st.sampled_from([(), (1,), (3,), (2, 2)])
boxes = st.builds(
    lambda low, width, shape, dtype: spaces.Box(low, low + width, shape, dtype),
    st.integers(-3, 3),
    st.integers(0, 4),
    shapes,
    st.sampled_from([np.float16, np.float32, np.float64, np.int32]),
)
leaves = st.one_of(
    boxes,
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(lambda start: spaces.MultiDiscrete([2, 3], start=[start, 1]), st.integers(-1, 1)),
    st.builds(spaces.MultiBinary, st.sampled_from([2, (2, 2)])),
)
nested = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(st.sampled_from("zam"), inner, min_size=1).map(lambda one: spaces.Dict(list(one.items()))),
    ),
    max_leaves=4,
)
lengths = st.lists(st.integers(1, 5), min_size=1, max_size=3)
observation_stages = st.one_of(
    st.sampled_from(["flatten", "mean_std", "previous", "time_aware"]).map(lambda kind: {"type": kind}),
    st.fixed_dictionaries(
        {
            "type": st.just("frame_stack"),
            "size": st.integers(1, 3),
            "padding": st.sampled_from(["reset", "zero"]),
            "axis": st.sampled_from(["new", 0, -1]),
        }
    ),
    st.builds(lambda steps: {"type": "delay", "steps": steps}, st.integers(0, 2)),
    st.just({"type": "clip", "low": -1, "high": 1}),
    st.just({"type": "time_aware", "flatten": False}),
)
reward_stages = st.sampled_from([{"type": "normalize"}, {"type": "sign"}, {"type": "scale", "factor": 3}])


def stack(stages):
    return st.lists(stages, max_size=3).map(lambda found: {f"s{place}": one for place, one in enumerate(found)})


@pytest.mark.parametrize("adapter", ["single", "next_step", "same_step", "parallel_disabled", "turn_based"])
@given(nested, leaves, lengths, stack(observation_stages), stack(reward_stages))
def test_live_env_file_and_transform_agree_bit_for_bit(adapter, space, actions, lengths, connectors, rewards):
    env_kwargs = {"space": space, "actions": actions, "lengths": lengths}
    config = {"env_kwargs": env_kwargs, "connectors": connectors, "rewards": rewards}
    try:
        drivers.make(adapter, config)
    except ConfigError:
        reject()
    assert check_adapter(adapter, config, lengths)


@given(nested, lengths, st.sampled_from(list(drivers.SINGLE)))
def test_statistics_are_those_of_every_real_observation(space, lengths, adapter):
    config = {"env_kwargs": {"space": space, "lengths": lengths}, "connectors": ["flatten"], "filters": ["mean_std"]}
    env = drivers.make(adapter, config)
    seen = [
        nests.flatten(observation, space)
        for key, episodes in drivers.drive(adapter, env).episodes.items()
        for number, episode in enumerate(episodes)
        for observation in Episode(space, lengths, stream_of(*key), number).observations[: len(episode["observations"])]
    ]
    statistics = env.pipeline.statistics()["filters.mean_std"]
    assert statistics["count"] == len(seen)
    np.testing.assert_allclose(statistics["mean"], np.mean(seen, axis=0, dtype=float), atol=1e-12)
    np.testing.assert_allclose(statistics["var"], np.var(seen, axis=0, dtype=float), atol=1e-12)


def sorted_keys(space):
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: sorted_keys(entry) for key, entry in space.items()})
    return spaces.Tuple(map(sorted_keys, space)) if isinstance(space, spaces.Tuple) else space


@given(nested)
def test_flatten_is_gymnasiums_with_sorted_keys(space):
    values = draw(space, 3, 0)
    expected = np.float32([gym.spaces.flatten(sorted_keys(space), value) for value in values])
    assert_same(nests.flatten(values[0], space), expected[0])
    assert_same(nests.flatten(nests.batch(values), space), expected)


@given(nested)
def test_unbatch_undoes_batch(space):
    values = draw(space, 3, 0)
    assert_same(nests.unbatch(nests.batch(values)), values)


@given(nested)
def test_cast_and_dummy_values_lie_in_the_space(space):
    loose = tree.map_structure(lambda leaf: np.asarray(leaf, float), draw(space, 1, 0)[0])
    assert space.contains(nests.cast(loose, space))
    assert space.contains(nests.cast(nests.dummy_batch(space, 0, "random"), space))
    shapes = [leaf.shape for leaf in tree.flatten(nests.dummy_batch(space, 4, time_size=2, time_major=True))]
    assert shapes == [(2, 4, *leaf.shape) for leaf in nests.leaves(space)]


@given(nested)
def test_unsquash_undoes_normalize(space):
    [action] = draw(space, 1, 0)
    back = nests.unsquash_action(nests.normalize_action(action, space), space)
    tree.map_structure(lambda one, other: np.testing.assert_allclose(one, other, atol=0.01), back, action)
    assert space.contains(back)
    assert_same(nests.clip_action(action, space), action)
