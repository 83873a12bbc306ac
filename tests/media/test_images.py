import numpy as np
import pytest
from matplotlib.figure import Figure

import tb_layerview as lv
from tb_layerview._core import pictures
from tests.media.reading import images, summaries

BATCH = np.random.default_rng(0).integers(0, 256, (2, 6, 5, 3), np.uint8)
GREY = BATCH[..., :1].repeat(3, axis=3)
WHITE = (247, 247, 247)


def logged(tmp_path, value):
    with lv.Recorder(tmp_path) as recorder:
        recorder.log_images({"x": value})
    return images(tmp_path / "train", "x")


def pictured(weight, name="kernel"):
    return pictures.PALETTE[pictures.picture_of(pictures.sheet_of(weight, name)).codes].astype(int)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (BATCH, BATCH),
        (BATCH.transpose(0, 3, 1, 2), BATCH),
        (BATCH / 255, BATCH),
        (BATCH.astype(np.int64), BATCH),
        (list(BATCH), BATCH),
        (BATCH.tolist(), BATCH),
        (BATCH[0], BATCH[:1]),
        (BATCH[0].transpose(2, 0, 1), BATCH[:1]),
        (BATCH[..., 0], GREY),
        (BATCH[0, ..., 0], GREY[:1]),
    ],
)
def test_every_layout_and_dtype_gives_the_same_pixels(tmp_path, value, expected):
    np.testing.assert_array_equal(logged(tmp_path, value), expected)


def test_floats_beyond_the_unit_range_widen_the_scale_and_nan_stands_out(tmp_path):
    (row,) = logged(tmp_path, np.array([[-1, 0, 1, np.nan]]))[0]
    assert row.tolist() == [[0] * 3, [128] * 3, [255] * 3, list(pictures.NON_FINITE)]


def test_a_figure_is_rendered_and_left_usable(tmp_path):
    figure = Figure((2, 1), dpi=50, facecolor="red")
    figure.subplots()
    (image,) = logged(tmp_path, figure)
    assert image.shape == (50, 100, 3) and image[0, 0].tolist() == [255, 0, 0]
    assert len(figure.axes) == 1


def test_the_caller_may_change_the_array_afterwards(tmp_path):
    batch = BATCH.copy()
    with lv.Recorder(tmp_path, write_images=True) as recorder:
        weight = np.ones((2, 2))
        recorder.log_images({"x": batch})
        recorder.log_tensors({"w": weight})
        batch[:], weight[:] = 0, 0
    np.testing.assert_array_equal(images(tmp_path / "train", "x"), BATCH)
    assert images(tmp_path / "train", "w/image")[0, 0, 0].tolist() == [103, 0, 31]


@pytest.mark.parametrize(
    "value",
    [np.zeros(4), np.zeros((2, 5, 5, 7)), np.zeros((0, 4, 4, 3)), "cat.png", None, [[1, 2], [3]], BATCH * 1j],
)
def test_what_is_no_image_raises_with_its_name(tmp_path, value):
    with lv.Recorder(tmp_path) as recorder, pytest.raises(lv.LayerViewError, match="'bad/one'"):
        recorder.log_images({"bad": {"one": value}})


def test_runs_and_splits_keep_their_images_apart_and_inside_the_log_dir(tmp_path):
    for _ in range(2):
        with lv.Recorder(tmp_path / "run") as recorder:
            recorder.log_images({"x": BATCH}, split="../up")
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"layerview", "_._up", "_._up (2)"}
    assert list(lv.read_runs(tmp_path)) == ["run", "run (2)"]


@pytest.mark.parametrize("write_images", [True, False])
def test_only_weights_are_pictured_and_only_on_request(tmp_path, write_images):
    with lv.Recorder(tmp_path, write_images=write_images) as recorder:
        recorder.log_images({"other": BATCH})
        recorder.log_tensors({"dense": {"bias": np.ones(3), "empty": np.ones(0), "scale": 2.0}}, step=4)
        recorder.log_tensors({"gradient": np.ones(3)}, kind="gradients", step=4)
    written = {tag: list(points) for tag, points in summaries(tmp_path / "train").items() if tag != "other"}
    assert written == ({"dense/bias/image": [4], "dense/scale/image": [4]} if write_images else {})


def test_zero_is_the_centre_of_the_colours_even_when_all_values_are_positive():
    blue, zero, red, broken = pictured(np.array([-2.0, 0.0, 2.0, np.inf]))[0]
    assert blue[2] > blue[0] and red[0] > red[2]
    assert (tuple(zero), tuple(broken)) == (WHITE, pictures.NON_FINITE)
    assert tuple(pictured(np.array([0.0, 5.0, 10.0]))[0, 0]) == WHITE
    assert (pictured(np.zeros((3, 3))) == WHITE).all()


@pytest.mark.parametrize("names", [("kernel", "weight"), ("w", "w")])
def test_a_convolution_looks_the_same_in_both_layouts(names):
    kernel = np.random.default_rng(0).normal(size=(3, 3, 2, 8))
    picture = pictured(kernel, names[0])
    assert picture.shape == (2 * 4 - 1, 8 * 4 - 1, 3)
    np.testing.assert_array_equal(picture, pictured(kernel.transpose(3, 2, 0, 1), names[1]))
    np.testing.assert_array_equal(picture[4:7, 8:11, 0] > picture[4:7, 8:11, 2], kernel[:, :, 1, 2] > 0)


def test_attention_has_a_panel_for_each_head():
    assert pictured(np.ones((16, 2, 8))).shape == (16, 2 * 9 - 1, 3)
    assert pictured(np.ones((2, 8, 16))).shape == (8, 2 * 17 - 1, 3)


@pytest.mark.parametrize(
    "shape",
    [(5000,), (1000, 700), (3, 3, 200, 300), (768, 12, 64), (3, 3, 3, 40, 90), (1, 1, 300, 9), (3,) * 7],
)
def test_large_weights_are_capped_and_keep_a_lone_outlier_and_a_lone_nan(shape):
    weight = np.zeros(shape, np.float32)
    weight.flat[0], weight.flat[-2] = np.nan, -5
    picture = pictured(weight)
    assert max(picture.shape) <= pictures.MAX_SIDE
    assert {pictures.NON_FINITE, (5, 48, 97), WHITE} <= set(map(tuple, picture.reshape(-1, 3).tolist()))
