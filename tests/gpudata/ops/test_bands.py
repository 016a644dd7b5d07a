"""Values for each channel, value ops on fields that are no images, and Stack."""

import numpy as np
import pytest

import gpudata as gd
from gpudata.backends.cpu.backend import CpuBackend
from gpudata.loader import engine_of
from tests.makers.batches import magnetogram, noise, one_batch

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


@pytest.fixture
def bands(tmp_path):
    """Three grey float images of one size, in files, with NaN."""
    for number, name in enumerate("gri"):
        (tmp_path / name).mkdir()
        for sample in range(3):
            np.save(tmp_path / name / f"{sample}.npy", magnetogram(200, 3 * number + sample))
    return gd.join({name: tmp_path / name for name in "gri"})


def passes_of(monkeypatch):
    """The channels of each pass that is run from now on."""
    passes, render = [], CpuBackend.render_together

    def counted(self, renderings):
        passes.extend(rendering.plan.channels for rendering in renderings)
        return render(self, renderings)

    monkeypatch.setattr(CpuBackend, "render_together", counted)
    return passes


@pytest.mark.parametrize("layout", [None, "NHWC"])
@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [
        ([], [gd.RandomCrop(190), gd.RandomHorizontalFlip()], 1),
        ([gd.RandomCrop(20)], [gd.RandomVerticalFlip(), gd.Clip(0)], 1),
        ([gd.Asinh(9, fields="g"), gd.RandomResizedCrop(9), gd.FillNaN(2, fields=["r", "i"])], [gd.Pad(1, 5)], 1),
        ([gd.SignedLog(fields="r"), gd.Clip(-9, 9, fields="i"), gd.RandomRotation(30, fill=3)], [gd.CenterCrop(99)], 1),
        ([gd.RandomCrop(9, fields="g"), gd.Resize(9, fields=["r", "i"])], [gd.RandomRot90()], 4),
    ],
)
def test_stacking_changes_no_value_and_folds_into_the_plan(bands, monkeypatch, before, after, passes, layout):
    apart, ops = (
        one_batch(bands, [*before, gd.Clip(-np.inf), *after]),
        [*before, gd.Stack(["i", "g", "r"], into="x"), *after],
    )
    with gd.Loader(bands, ops, batch_size=3, layout=layout) as loader:
        engine, seen = engine_of(loader), passes_of(monkeypatch)
        batch = engine.pipeline.make(engine.order.picks(0, 0))
    assert list(batch) == ["x"]
    np.testing.assert_allclose(batch["x"], np.stack([apart[name] for name in "igr"], -1 if layout else 1), 1e-5, 1e-4)
    assert len(seen) == passes


def test_stacks_of_unlike_parts():
    colour, depth = noise((2, 4, 6, 8, 3)), noise((2, 4, 6, 8), np.float32)
    fields = {"label": gd.Value(), "colour": gd.Image(axes="DHWC"), "depth": gd.Image(axes="DHW")}
    dataset = gd.arrays({"label": [0, 1], "colour": colour, "depth": depth}, fields)
    ops = [gd.RandomDepthFlip(1), gd.FillNaN(mask=True, fields="depth"), gd.Stack(["colour", "depth"], into="colour")]
    batch = one_batch(dataset, [*ops, gd.CenterCrop((2, 2, 2), fields="colour")], layout="NHWC")
    expected = np.concatenate((colour, depth[..., np.newaxis]), axis=-1)[:, 2:0:-1, 2:4, 3:5]
    np.testing.assert_array_equal(batch["colour"], expected, strict=True)
    assert batch["depth_valid"].shape == (2, 2, 2, 2, 1)


def test_boxes_follow_a_stack():
    fields = {"a": gd.Image(), "b": gd.Image(), "boxes": gd.Boxes(normalized=False, of="b")}
    dataset = gd.arrays({"a": noise((1, 8, 8)), "b": noise((1, 8, 8)), "boxes": [[[0, 1, 2, 3]]]}, fields)
    batch = one_batch(dataset, [gd.Stack(["a", "b"], into="x"), gd.RandomHorizontalFlip(1)])
    assert batch["boxes"][0, 0].tolist() == [6, 1, 8, 3]


def test_what_cannot_be_stacked(bands):
    with pytest.raises(gd.DataError, match=r"differ in size \(200x200, 5x5\).*Resize"):
        one_batch(bands, [gd.Resize(5, fields="r"), gd.Stack(["g", "r"], into="x")])
    with pytest.raises(ValueError, match="a field named 'i' already"):
        one_batch(bands, [gd.Stack(["g", "r"], into="i")])
    assert repr(gd.Stack(["g", "r"], into="x")) == "Stack(('g', 'r'), into='x')"
