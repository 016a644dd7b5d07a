import itertools
from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits
from PIL import Image, ImageEnhance

import gpudata as gd
from tests.makers.batches import dataset_of, magnetogram, noise, one_batch, through

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
EVERY_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)


def test_normalize_per_channel():
    picture = noise((5, 6, 3))
    (got,) = through([picture], [gd.Normalize(MEAN, STD, scale=1 / 255)])
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, (picture / 255 - MEAN) / STD, atol=1e-5)


def test_unit_figures_on_eight_bits_name_the_cure():
    for ops in ([gd.Normalize(MEAN, STD)], [gd.Cast("float32"), gd.Normalize(0.5, 0.5)]):
        with pytest.raises(ValueError, match="scale=1/255"):
            gd.Loader(dataset_of([noise((5, 6, 3))]), ops, batch_size=1)
    assert through([noise((5, 6, 3))], [gd.Normalize(0, 255), gd.Normalize(MEAN, STD)])[0].max() < 3


def test_a_large_offset_costs_no_precision():
    image = 1e9 + noise((4, 4), np.float64)
    np.testing.assert_allclose(through([image], [gd.Normalize(1e9, 100)])[0], (image - 1e9) / 100, atol=1e-6)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("op", [gd.Normalize(MEAN, STD, 1 / 255), gd.Normalize(3, 7), gd.SignedLog(10), gd.Asinh(10)])
def test_inverse_gives_the_data_back(op, layout):
    dataset = dataset_of(noise((3, 5, 6, 3), np.float32))
    original = one_batch(dataset, layout=layout)["image"]
    np.testing.assert_allclose(op.inverse(one_batch(dataset, [op], layout=layout)["image"]), original, atol=1e-3)


def test_inverse_asks_which_axis_has_the_channels():
    with pytest.raises(ValueError, match="channel_axis"):
        gd.Normalize(MEAN, STD).inverse(np.zeros((3, 3, 3)))
    assert gd.Normalize(MEAN, STD).inverse(np.zeros((3, 3, 3)), channel_axis=0)[:, 1, 1] == pytest.approx(MEAN)


def test_logarithms_hold_over_the_whole_range():
    sizes = np.concatenate([[0, np.inf, np.nan], np.logspace(-30, 37, 997)])
    image = np.stack([sizes, -sizes]).astype(np.float32)
    np.testing.assert_allclose(through([image], [gd.Asinh()])[0], np.arcsinh(image), rtol=1e-6)
    np.testing.assert_allclose(through([image], [gd.SignedLog()])[0], np.sign(image) * np.log1p(abs(image)), rtol=1e-6)


def test_cast_to_float16_rounds_as_numpy_does():
    exact = EVERY_FLOAT16.astype(np.float32)
    bits = exact.view(np.uint32)
    for image in (
        exact,
        (bits + 0x1000).view(np.float32),
        (bits + 0x1001).view(np.float32),
        noise((99, 99), np.float32) ** 5,
    ):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(
                through([image], [gd.Cast("float16")])[0], image.astype(np.float16), strict=True
            )
    np.testing.assert_array_equal(through([EVERY_FLOAT16], [gd.Cast(np.float32)])[0], exact, strict=True)


def test_cast_to_bfloat16_rounds_as_ml_dtypes_does():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    image = magnetogram(64)
    (got,) = through([image], [gd.Cast("bfloat16")])
    assert got.dtype == bfloat16
    np.testing.assert_array_equal(through([got], [gd.Cast("float32")])[0], image.astype(bfloat16).astype(np.float32))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"])
def test_integers_keep_their_values_and_saturate(dtype):
    low, high = max(np.iinfo(dtype).min, -(2**53)), min(np.iinfo(dtype).max, 2**53)
    image = np.array([[low, 0, 1, high]], dtype)
    np.testing.assert_array_equal(through([image], [gd.Pad((1, 0))])[0], np.pad(image, ((0, 0), (1, 1))), strict=True)
    (cast,) = through([np.array([[-1e30, 0.5, 1.5, 1e30]])], [gd.FillNaN(), gd.Cast(dtype)])
    assert cast.tolist() == [[np.iinfo(dtype).min, 0, 2, pytest.approx(np.iinfo(dtype).max, rel=1e-15)]]


def test_nan_never_becomes_an_integer_unasked():
    with pytest.raises(ValueError, match="FillNaN first"):
        through([magnetogram(8)], [gd.Cast("int16")])
    with pytest.raises(ValueError, match="cannot hold fill=nan"):
        through([noise((4, 4))], [gd.Pad(1, float("nan"))])


def test_cast_takes_named_values_and_refuses_to_wrap_them():
    dataset = gd.arrays({"label": np.array([1, 300])})
    assert one_batch(dataset, [gd.Cast("int32", fields="label")])["label"].dtype == np.int32
    with pytest.raises(gd.DataError, match="300"):
        one_batch(dataset, [gd.Cast("uint8", fields="label")])


def test_the_validity_mask_follows_its_image():
    dataset = dataset_of([magnetogram(32) + 1000] * 8)
    ops = [
        gd.FillNaN(mask=True),
        gd.RandomCrop(20, fields="image"),
        gd.RandomRot90(),
        gd.Pad(2, mask_fill=1),
        gd.Clip(max=1),
    ]
    batch = one_batch(dataset, ops)
    assert batch["image_valid"].dtype == bool
    assert 0.3 < batch["image_valid"].mean() < 0.7
    np.testing.assert_array_equal(batch["image_valid"], batch["image"] == 1)


def test_divide_by_another_field():
    images = noise((3, 4, 4), np.int16)
    dataset = gd.arrays({"image": images, "t": np.array([2, 0.5, 0])}, {"image": gd.Image(), "t": "t"})
    np.testing.assert_array_equal(one_batch(dataset[:2], [gd.DivideBy("t")])["image"], [images[0] / 2, images[1] * 2])
    with pytest.raises(gd.DataError, match=r"cannot divide by 't', which is 0"):
        one_batch(dataset, [gd.DivideBy("t")])


@pytest.mark.parametrize(
    ("name", "enhancer"),
    [("brightness", ImageEnhance.Brightness), ("contrast", ImageEnhance.Contrast), ("saturation", ImageEnhance.Color)],
)
@pytest.mark.parametrize("factor", [0.4, 1.6])
def test_jitter_matches_pillow(name, enhancer, factor):
    picture = noise((20, 30, 3))
    (got,) = through([picture], [gd.ColorJitter(**{name: (factor, factor)})])
    assert np.abs(got.astype(int) - np.asarray(enhancer(Image.fromarray(picture)).enhance(factor))).max() <= 1


def test_contrast_takes_the_mean_before_a_later_crop():
    image = np.zeros((8, 8), np.uint8)
    image[2:6, 2:6] = 200
    assert (through([image], [gd.ColorJitter(contrast=(0, 0)), gd.CenterCrop(4)])[0] == 50).all()


def test_jitter_takes_every_order():
    picture = noise((4, 4, 3))
    jitters = [
        gd.ColorJitter(brightness=(1.8, 1.8)),
        gd.ColorJitter(contrast=(0.5, 0.5)),
        gd.ColorJitter(hue=(0.2, 0.2)),
    ]
    expected = [through([picture], order)[0].astype(int) for order in itertools.permutations(jitters)]
    got = through([picture] * 60, [gd.ColorJitter((1.8, 1.8), (0.5, 0.5), hue=(0.2, 0.2))])
    matches = np.array([[np.abs(one - order).max() <= 1 for order in expected] for one in got])
    assert matches.any(axis=0).all()
    assert matches.any(axis=1).all()


def test_grayscale_matches_pillow():
    picture = noise((9, 9, 3))
    grey = np.asarray(Image.fromarray(picture).convert("L"))[..., np.newaxis].astype(int)
    for channels in (1, 3):
        (got,) = through([picture], [gd.Grayscale(channels)])
        assert got.shape == (9, 9, channels)
        assert np.abs(got - grey).max() <= 1
    (spread,) = through([picture[..., 0]], [gd.Grayscale(3), gd.Normalize((0, 1, 2), 1)])
    np.testing.assert_array_equal(spread, picture[..., :1] - np.arange(3))


def test_erasing_with_noise_is_standard_normal():
    batch = one_batch(dataset_of(np.full((20, 64, 64, 3), 99, np.float32)), [gd.RandomErasing(1, value="random")])[
        "image"
    ]
    erased = batch[batch != 99]
    assert 0.02 < erased.size / batch.size < 0.33
    assert (erased.mean(), erased.std()) == pytest.approx((0, 1), abs=0.03)
    assert len(np.unique(erased)) > 0.99 * erased.size


def test_reshape_and_expand_dims():
    images = noise((2, 4, 6))
    dataset = gd.arrays({"image": images, "y": np.arange(2)}, {"image": gd.Image(), "y": "y"})
    batch = one_batch(dataset, [gd.ExpandDims(0), gd.CenterCrop(4), gd.ExpandDims(fields="y")])
    assert (batch["image"].shape, batch["y"].shape) == ((2, 1, 4, 4), (2, 1))
    flat = one_batch(dataset, [gd.Reshape(-1), gd.Normalize(0, 2)], layout="NCHW")["image"]
    np.testing.assert_array_equal(flat, images.reshape(2, -1) / 2)
    with pytest.raises(gd.DataError, match=r"Reshape\(5\) does not fit the shape \(4, 6\)"):
        one_batch(dataset, [gd.Reshape(5)])
    with pytest.raises(ValueError, match="after a reshape"):
        one_batch(dataset, [gd.Reshape((6, 4)), gd.CenterCrop(2)])


def test_white_follows_a_cast_to_integers():
    ops = [gd.FillNaN(), gd.Cast("uint8"), gd.ColorJitter(brightness=(2, 2))]
    assert through([np.array([[50, 200]], np.float32)], ops)[0].tolist() == [[100, 255]]


def test_a_function_may_scale_floats_to_one():
    scale = gd.Map(lambda sample, rng: {"image": sample["image"] / 255})
    assert through([noise((5, 6, 3))], [gd.Cast("float32"), scale, gd.Normalize(0.5, 0.5)])[0].max() <= 1


def test_nan_in_a_mask_does_not_become_a_class():
    mask, cast = np.array([[np.nan, 2]], np.float32), gd.Cast("int32", fields="image")
    with pytest.raises(ValueError, match=r"FillNaN\(fields='image'\)"):
        through([mask], [cast], gd.Mask)
    assert through([mask], [gd.FillNaN(-1, fields="image"), cast], gd.Mask)[0].tolist() == [[-1, 2]]


@pytest.mark.parametrize("op", [gd.ExpandDims(), gd.ExpandDims(0), gd.Reshape(-1)])
def test_a_validity_mask_keeps_the_shape_of_its_image(op):
    batch = one_batch(dataset_of([magnetogram(8)]), [gd.FillNaN(mask=True), op])
    np.testing.assert_array_equal(batch["image_valid"], batch["image"] != 0, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_each_frame_of_a_window_is_divided_by_its_own_number(dtype):
    frames, seconds = noise((4, 6, 8), dtype), np.array([1.0, 2, 4, 8])
    films = gd.windows(gd.arrays({"image": frames, "s": seconds}, {"image": gd.Image(), "s": "s"}), 3)
    got = one_batch(films, [gd.CenterCrop(4), gd.DivideBy("s"), gd.RandomHorizontalFlip(1)])["image"]
    expected = (frames[:, 1:5, 5:1:-1] / seconds[:, None, None]).astype(np.float32)
    np.testing.assert_array_equal(got, np.stack([expected[:3], expected[1:]]), strict=True)


def test_value_ops_take_windows_whose_frames_differ_in_length():
    spectra = gd.arrays({"flux": [np.full(length, 2.0) for length in (1, 2, 3)], "s": np.array([1.0, 2, 4])})

    def windows_after(op):
        return one_batch(gd.windows(spectra, 2), [op], ragged=True)["flux"]

    def listed(op):
        return [[frame.tolist() for frame in window] for window in windows_after(op)]

    assert listed(gd.DivideBy("s", fields="flux")) == [[[2], [1, 1]], [[1, 1], [0.5] * 3]]
    assert listed(gd.RandomGamma(3, 1, fields="flux")) == [[[8], [8, 8]], [[8, 8], [8] * 3]]
    noisy = np.concatenate([frame for one in windows_after(gd.GaussianNoise(fields="flux")) for frame in one])
    assert len(np.unique(noisy)) == 8
    np.testing.assert_allclose(noisy, 2, atol=0.5)


@pytest.mark.parametrize("shape", [(16, 16), (16, 16, 3)])
def test_grey_erased_with_noise_gives_three_equal_channels(shape):
    ops = [gd.Normalize(0, 255), gd.Grayscale(), gd.RandomErasing(1, value="random")]
    (grey,), (three,) = (through([noise(shape)], [*ops, gd.Grayscale(channels)]) for channels in (1, 3))
    np.testing.assert_array_equal(three, np.dstack([grey] * 3))


@pytest.mark.parametrize(("op", "unit"), [(gd.Clip(0), "Jy"), (gd.DivideBy("t"), None), (gd.RandomGamma(2, 1), None)])
def test_an_exported_spectrum_keeps_its_unit_only_if_that_still_holds(tmp_path, op, unit):
    fits.writeto(tmp_path / "a.fits", np.arange(5, dtype="f4"), fits.Header({"BUNIT": "Jy", "EXPTIME": 2.0}))
    spectra = gd.open(tmp_path / "a.fits", {"data": "data", "t": "header/EXPTIME"})
    gd.export(spectra, tmp_path / "out", [replace(op, fields="data")], to="fits")
    assert fits.getheader(tmp_path / "out/data/a.fits").get("BUNIT") == unit
