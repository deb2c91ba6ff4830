"""Image stages with the channels on either side, and the random shift."""

import cv2
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from envfactory import ConfigError, Pipeline
from envfactory.stages.images import _are_channels


def build(stages, space):
    return Pipeline.from_config({"filters": stages, "seed": 0}, space, spaces.Discrete(2))


def images(shape, dtype=np.uint8):
    space = spaces.Box(0, 255, shape, dtype, seed=0)
    return space, space.sample()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(
    ("stage", "with_channels_last"),
    [
        ({"grayscale": {"keep_dim": True}}, lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]),
        ({"resize": {"shape": [4, 7]}}, lambda image: cv2.resize(image, (7, 4), interpolation=cv2.INTER_AREA)),
        ({"crop": {"shape": [4, 7], "corner": [1, 2]}}, lambda image: image[1:5, 2:9]),
        ({"scale": {"factor": [1, -2, 0.5], "offset": [0, 1, 2]}}, lambda image: image * [1.0, -2, 0.5] + [0, 1, 2]),
    ],
)
def test_channels_that_come_first_stay_first(stage, with_channels_last, dtype):
    space, image = images((3, 10, 12), dtype)
    pipeline = build(stage, space)
    seen, expected = pipeline.reset(image), with_channels_last(image.transpose(1, 2, 0).copy()).transpose(2, 0, 1)
    assert seen in pipeline.observation_space
    np.testing.assert_allclose(seen, expected, atol=1 if "resize" in stage and dtype == np.uint8 else 1e-3)


@pytest.mark.parametrize(
    ("stage", "shape", "expected"),
    [
        ({"crop": {"shape": [2, 2]}}, (9, 84, 84), (9, 2, 2)),
        ({"crop": {"shape": [2, 2]}}, (12, 48, 64), (12, 2, 2)),
        ({"crop": {"shape": [2, 2]}}, (48, 64, 12), (2, 2, 12)),
        ({"crop": {"shape": [2, 2]}}, (10, 10, 6), (2, 2, 6)),
        ({"crop": {"shape": [2, 2]}}, (3, 3, 3), (2, 2, 3)),
        ({"crop": {"shape": [2, 2], "channels": "first"}}, (3, 3, 3), (3, 2, 2)),
        ({"crop": {"shape": [2, 2], "channels": "first"}}, (17, 9, 9), (17, 2, 2)),
        ({"resize": {"shape": [2, 2], "channels": "last"}}, (7, 7, 20), (2, 2, 20)),
        ({"grayscale": {}}, (4, 3, 8, 8), (4, 8, 8)),
        ({"grayscale": {}}, (3, 8, 8, 3), (3, 8, 8)),
    ],
)
def test_which_axis_holds_the_channels(stage, shape, expected):
    assert build(stage, images(shape)[0]).observation_space.shape == expected


@pytest.mark.parametrize("shape", [(17, 9, 9), (7, 7, 20), (10, 10, 10), (4, 5, 26), (5, 9, 26), (20, 10, 5)])
@pytest.mark.parametrize(
    "stage", [{"crop": {"shape": [2, 2]}}, {"resize": {"shape": [2, 2]}}, {"shift": {}}, {"scale": {"factor": [1, 2]}}]
)
def test_a_shape_that_could_be_read_both_ways_is_refused(stage, shape):
    with pytest.raises(ConfigError, match=r"could come first or last\. Set channels"):
        build(stage, images(shape)[0])


def test_a_file_that_says_nothing_of_such_a_shape_has_the_channels_last(monkeypatch):
    monkeypatch.setattr("envfactory.stages.images._are_channels", lambda *_: True)  # as in release 0.1.0
    build({"crop": {"shape": [2, 2]}}, images((10, 10, 10))[0]).save("pipeline.safetensors")
    monkeypatch.setattr("envfactory.stages.images._are_channels", _are_channels)
    assert Pipeline.load("pipeline.safetensors").observation_space.shape == (2, 2, 10)


def test_grayscale_asks_which_entries_are_colour_if_their_layouts_differ():
    space = spaces.Dict(camera=images((8, 8, 3))[0], planes=images((3, 8, 8))[0])
    with pytest.raises(ConfigError, match="with keys or channels"):
        build({"grayscale": {}}, space)
    for choice in {"keys": ["planes"]}, {"channels": "first"}:
        assert [one.shape for one in build({"grayscale": choice}, space).observation_space.values()] == [
            (8, 8, 3),
            (8, 8),
        ]


def test_a_list_of_factors_must_fit_the_channels_or_the_last_axis():
    space, image = images((2, 5, 5))
    assert (build({"scale": {"factor": [0, 1, 2, 3, 4]}}, space).reset(image) == image * np.arange(5)).all()
    for settings in {"factor": [1, 2, 3]}, {"offset": [1] * 5, "channels": "first"}:
        with pytest.raises(ConfigError, match=r"numbers for 2 channels\. Give 2"):
            build({"scale": settings}, space)


def offset_of(seen, image, height_axis, pad):
    """The one place in the padded image at which `seen` lies."""
    seen, image = (np.moveaxis(one, (height_axis, height_axis + 1), (0, 1)) for one in (seen, image))
    padded = np.pad(image, [(pad, pad)] * 2 + [(0, 0)] * (image.ndim - 2), "edge")
    height, width = image.shape[:2]
    places = np.ndindex(2 * pad + 1, 2 * pad + 1)
    [place] = [(top, left) for top, left in places if (padded[top : top + height, left : left + width] == seen).all()]
    return place


def shifted(stage, space, batch, rows):
    f = build({"shift": stage}, space).functional()
    return f.observe(f.init(rows, seed=0), batch, np.zeros(rows), np.ones(rows, bool))[1]


@pytest.mark.parametrize(
    ("shape", "height_axis"), [((6, 7), 0), ((6, 7, 3), 0), ((5, 8, 8), 1), ((2, 6, 7, 3), 1), ((2, 3, 6, 7), 2)]
)
def test_a_shift_moves_a_whole_stack_evenly_within_its_padding(shape, height_axis):
    space, image = images(shape)
    seen = shifted({"pad": 1}, space, np.stack([image] * 180), 180)
    _, counts = np.unique([offset_of(one, image, height_axis, 1) for one in seen], axis=0, return_counts=True)
    assert len(counts) == 9 and stats.chisquare(counts).pvalue > 0.01


def test_a_shift_keeps_the_images_of_a_nest_aligned_and_leaves_a_history_alone():
    (colour, _), (depth, _) = images((6, 7, 3)), images((1, 6, 7), np.float32)
    space = spaces.Dict(colour=colour, depth=depth, history=images((6, 7), np.float32)[0], seed=0)
    raw = space.sample()
    seen = shifted({"pad": 2}, space, {key: np.stack([value] * 8) for key, value in raw.items()}, 8)
    offsets = [offset_of(one, raw["colour"], 0, 2) for one in seen["colour"]]
    assert offsets == [offset_of(one, raw["depth"], 1, 2) for one in seen["depth"]] and len(set(offsets)) > 1
    assert (seen["history"] == raw["history"]).all()


def test_a_shift_is_left_out_of_a_saved_pipeline():
    space, image = images((3, 8, 8))
    build({"shift": {}}, space).save("pipeline.safetensors")
    loaded = Pipeline.load("pipeline.safetensors")
    assert all((loaded.reset(image) == image).all() for _ in range(3))
