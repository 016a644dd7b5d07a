"""Values for each channel, value ops on fields that are no images, and Stack."""

import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import noise, one_batch

SCALES = np.array([1, 30, 500])
EACH = [
    (gd.Clip, {"min": [-1, -20, -np.inf], "max": 50}, lambda x: x.clip([-1, -20, -np.inf], 50)),
    (gd.Asinh, {"scale": SCALES}, lambda x: np.arcsinh(x / SCALES)),
    (gd.SignedLog, {"scale": SCALES}, lambda x: np.sign(x) * np.log1p(np.abs(x) / SCALES)),
    (gd.Normalize, {"mean": SCALES, "std": 4, "scale": 2}, lambda x: (2 * x - SCALES) / 4),
    (gd.FillNaN, {"value": SCALES}, lambda x: np.where(np.isnan(x), SCALES, x)),
]


@pytest.mark.parametrize(("op", "options", "formula"), EACH)
@pytest.mark.parametrize("declared", [gd.Image(axes="HWC"), gd.Value()])
def test_a_value_for_each_channel(op, options, formula, declared):
    values = noise((2, 5, 6, 3), np.float32)
    values[0, 0, 0] = np.nan
    found = one_batch(gd.arrays({"x": values}, {"x": declared}), [made := op(**options, fields="x")])["x"]
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, formula(values), rtol=1e-5, atol=1e-5)
    if hasattr(made, "inverse"):
        np.testing.assert_allclose(made.inverse(found), values, rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(
            made.inverse(found.T[np.newaxis, ..., np.newaxis], channel_axis=1)[0, ..., 0].T, values, atol=0.01
        )


def test_spectra_of_any_length():
    spectra = [noise((3, length), np.float64, length) for length in (3, 7)]
    spectra[1][1, 2] = np.nan
    dataset = gd.arrays({"flux": spectra, "time": [2, 4]})
    ops = [gd.DivideBy("time", fields="flux"), gd.FillNaN(mask=True, fields="flux"), gd.Asinh(SCALES, fields="flux")]
    batch = one_batch(dataset, ops, ragged=["flux", "flux_valid"])
    for row, (spectrum, time) in enumerate(zip(spectra, (2, 4), strict=True)):
        expected = np.arcsinh(np.nan_to_num(spectrum) / time / SCALES[:, np.newaxis])
        np.testing.assert_allclose(batch["flux"][row], expected, rtol=1e-5)
        np.testing.assert_array_equal(batch["flux_valid"][row], ~np.isnan(spectrum), strict=True)


def test_clipped_integers_stay_exact():
    found = one_batch(gd.arrays({"n": np.array([-5, 2**60 + 1])}), [gd.Clip(0, fields="n")])["n"]
    np.testing.assert_array_equal(found, np.array([0, 2**60 + 1]), strict=True)


@pytest.mark.parametrize(
    ("values", "op", "message"),
    [
        (np.zeros((1, 3, 3)), gd.Clip(SCALES, fields="x"), "only its first or only its last axis"),
        (np.zeros((1, 4)), gd.Asinh(SCALES, fields="x"), r"has 3 numbers, and 'x' has the shape \(4,\)"),
        (["text"], gd.Asinh(fields="x"), "takes numbers"),
        (np.zeros((1, 4)), gd.Asinh(), "as with fields='x'"),
        ([np.zeros((depth, 8, 8)) for depth in (5, 6)], gd.Asinh(), 'axes="DHW"'),
    ],
)
def test_what_does_not_fit_is_refused(values, op, message):
    with pytest.raises((ValueError, gd.DataError), match=message):
        one_batch(gd.arrays({"x": values}), [op])
