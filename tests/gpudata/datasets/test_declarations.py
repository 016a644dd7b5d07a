"""Declared frames, lists of features and free lengths mean what they say."""

import numpy as np
import pytest
from astropy.io import fits

import gpudata as gd

CLIPS = np.arange(2 * 3 * 2 * 40 * 50, dtype="f4").reshape(2, 3, 2, 40, 50)


def batch_of(dataset, ops=(), **options):
    with gd.Loader(dataset, ops, batch_size=len(dataset), **options) as loader:
        return next(iter(loader))


@pytest.mark.parametrize("stored", ["memory", "npy", "fortran", "rows", "fits"])
def test_frames_are_not_channels(tmp_path, stored):
    fields = {"x": gd.Image(axes="TCHW")}
    if stored == "rows":
        np.save(tmp_path / "all.npy", CLIPS)
    for number, clip in enumerate(CLIPS if stored != "rows" else ()):
        if stored == "fits":
            fits.writeto(tmp_path / f"{number}.fits", clip)
        else:
            np.save(tmp_path / f"{number}.npy", np.asfortranarray(clip) if stored == "fortran" else clip)
    dataset = (
        gd.arrays({"x": CLIPS}, fields) if stored == "memory" else gd.open(tmp_path, fields, rows=stored == "rows")
    )
    crops = CLIPS[..., 18:22, 23:27]
    np.testing.assert_array_equal(dataset[1]["x"], CLIPS[1])
    np.testing.assert_array_equal(batch_of(dataset, [gd.CenterCrop(4)])["x"], crops)
    shifted = batch_of(dataset, [gd.CenterCrop(4), gd.Normalize([1, 2], 1)])["x"]
    np.testing.assert_array_equal(shifted, crops - np.float32([1, 2])[:, None, None])


def test_channels_before_frames_are_refused():
    with pytest.raises(ValueError, match="frames first"):
        gd.arrays({"x": CLIPS[:, 0, ..., None]}, {"x": gd.Image(axes="CHWT")})


def test_several_features_are_the_channels_of_an_image(tmp_path):
    for number, (g, ri) in enumerate(zip(CLIPS[:, 0, 0], CLIPS[:, 1], strict=True)):
        np.savez(tmp_path / f"{number}.npz", g=g, ri=ri)
    dataset = gd.open(tmp_path, {"x": gd.Image(["ri", "g", "g"])})
    expected = np.concatenate([CLIPS[:, 1], CLIPS[:, 0, :1], CLIPS[:, 0, :1]], axis=1)
    assert (dataset.fields["x"].shape, dataset.fields["x"].axes) == ((4, 40, 50), "CHW")
    np.testing.assert_array_equal(dataset[1]["x"], expected[1])
    np.testing.assert_array_equal(batch_of(dataset, [gd.CenterCrop(4)])["x"], expected[..., 18:22, 23:27])


def test_channels_that_come_last_stay_last():
    left, right = CLIPS[:, 0].transpose(0, 2, 3, 1), CLIPS[:, 1].transpose(0, 2, 3, 1)
    dataset = gd.arrays({"left": left, "right": right}, {"x": gd.Image(["left", "right"])})
    np.testing.assert_array_equal(dataset[1]["x"], np.concatenate([left[1], right[1]], axis=2))


def test_several_features_are_the_first_axis_of_a_value():
    samples = [{"a": 1, "b": 0.5}, {"a": 2, "b": None}]
    dataset = gd.source(samples, {"x": gd.Value(["a", "b"], default=7)})
    assert batch_of(dataset)["x"].tolist() == [[1, 0.5], [2, 7]]
    with pytest.raises(gd.DataError, match=r"shapes \(\), None"):
        gd.source(samples, {"x": gd.Value(["a", "b"])})[1]


@pytest.mark.parametrize(
    ("features", "error", "cause"),
    [
        ([], ValueError, "is empty"),
        (["a", "c"], ValueError, "no feature 'c'"),
        (["a", "whole"], ValueError, "differ in dtype"),
        (["a", "small"], gd.DataError, r"differ in size \(9x9, 8x9\)"),
    ],
)
def test_features_that_make_no_image(features, error, cause):
    stored = {"a": np.zeros((1, 9, 9)), "whole": np.zeros((1, 9, 9), int), "small": np.zeros((1, 8, 9))}
    with pytest.raises(error, match=cause):
        gd.arrays(stored, {"x": gd.Image(features)})[0]


def test_none_is_a_length_that_varies():
    samples = [{"x": np.zeros((count, 6))} for count in (2, 5)]
    assert gd.source(samples, {"x": gd.Value(shape=(None, 2, 3))})[1]["x"].shape == (5, 2, 3)
    assert gd.source(samples, {"x": gd.Image(shape=(None, None))})[1]["x"].shape == (5, 6)
    with pytest.raises(gd.DataError, match=r"shape \(5, 6\), and not \(None, None, 3\)"):
        gd.source(samples, {"x": gd.Image(shape=(None, None, 3))})[1]
    with pytest.raises(ValueError, match=r"shape is \(None, 2, 3\), and only height and width may vary"):
        gd.source(samples, {"x": gd.Mask(axes="CHW", shape=(None, 2, 3))})
    with pytest.raises(ValueError, match="must be whole numbers"):
        gd.source(samples, {"x": gd.Value(shape=(2.5,))})
