"""A large image is seen in bands, and must give what it gives when it is held whole."""

import numpy as np
import pytest

import gpudata as gd
from gpudata.inspecting import overview
from gpudata.inspecting.health import health
from gpudata.inspecting.painting import NAN_COLOUR
from gpudata.inspecting.samples import show
from gpudata.inspecting.statistics import statistics
from gpudata.inspecting.tiles import tiles_of
from indexers.formats.arrays.table import SeriesPixels

BAND = 2**12


@pytest.fixture
def discs(tmp_path):
    rng = np.random.default_rng(0)
    for number, height in enumerate([90, 3, 61]):
        image = rng.normal(number, 2, (2, height, 70)).astype(np.float32)
        image[:, : 30 * (number == 0)] = np.nan  # whole bands of it
        np.savez(tmp_path / f"{number}.npz", image=image, mask=rng.integers(0, 5, (height, 70)))
    return gd.open(tmp_path, {"image": gd.Image(axes="CHW"), "mask": gd.Mask()})


def seen(dataset, ops):
    shown = show(dataset, ops, range(len(dataset)), {})
    words = [(one.before.in_words(), one.after and one.after.in_words()) for one in shown]
    captions = [tile.caption for one in shown for tiles in tiles_of(one, ops) for tile in tiles if tile.name == "image"]
    fields = statistics(dataset, ops, {})["fields"]
    figures = [fields[name][key] for name in fields for key in ("mean", "std", "min", "max", "nan_share")]
    return (words, captions, health(dataset)), np.concatenate(figures)


@pytest.mark.parametrize(
    "ops",
    [
        [],
        [gd.RandomVerticalFlip(1), gd.Normalize(1, 2)],
        [gd.FillNaN(0), gd.Resize((20, 9))],
        [gd.FillNaN(0), gd.Pad(3), gd.RandomRotation(20)],
    ],
)
def test_bands_give_the_figures_of_the_whole(discs, ops, monkeypatch):
    whole, whole_figures = seen(discs, ops)
    monkeypatch.setattr(overview, "BAND_BYTES", BAND)
    banded, banded_figures = seen(discs, ops)
    assert banded == whole
    assert banded_figures == pytest.approx(whole_figures, rel=1e-5)


def test_contrast_is_about_the_mean_of_the_whole(monkeypatch):
    image = np.repeat(np.arange(200, dtype=np.uint8), 150).reshape(1, 200, 50, 3)
    dataset, ops = gd.arrays({"image": image}, {"image": gd.Image()}), [gd.ColorJitter(contrast=(0.5, 0.5))]
    monkeypatch.setattr(overview, "BAND_BYTES", BAND)
    assert statistics(dataset, ops, {})["fields"]["image"]["min"] == [50] * 3


def test_no_read_is_larger_than_a_band(discs, monkeypatch):
    areas, read = [], SeriesPixels.read

    def counted(self, rows, regions, arena):
        areas.append(regions[:, 2:].prod(axis=1).max() * self.channels * self.dtype.itemsize)
        return read(self, rows, regions, arena)

    monkeypatch.setattr(overview, "BAND_BYTES", BAND)
    monkeypatch.setattr(SeriesPixels, "read", counted)
    monkeypatch.setattr(SeriesPixels, "read_into", lambda *_: None)
    seen(discs, [gd.Normalize(1, 2)])
    assert BAND / 2 < max(areas) <= 1.2 * BAND


def test_a_single_nan_shows_in_the_thinned_picture(monkeypatch):
    image = np.ones((1, 3000, 40), np.float32)
    image[0, 1501, 7] = np.nan
    monkeypatch.setattr(overview, "BAND_BYTES", 2**16)
    [shown] = show(gd.arrays({"image": image}, {"image": gd.Image()}), [], [0], {})
    [tile], _ = tiles_of(shown, [])
    assert np.nonzero((np.asarray(tile.picture) == NAN_COLOUR).all(axis=2))[0].tolist() == [128]
