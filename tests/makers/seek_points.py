"""Data that can have seek points, and counts of their use."""

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.datasets.files import opened_sources
from tests.makers.decoding import by_pillow, encode, noise, regions_of
from tests.makers.fits import compressed
from tests.makers.fits import noise as noisy_array

PICTURES = [encode(noise(96, 120 + n, 3), "JPEG", quality=95, progressive=n == 5) for n in range(6)]


def points_of(dataset):
    return opened_sources(dataset)[0].seek_points


def tally_of_crops(dataset, pictures=PICTURES):
    """Check a crop of each picture, and tell how they were decoded."""
    rows = np.arange(len(dataset))
    pixels = dataset.read(rows, ["image"], Reading())["image"]
    for data, found in zip(pictures, regions_of(pixels, rows, [(40, 70, 16, 9)] * len(rows)), strict=True):
        assert np.array_equal(found, by_pillow(data)[40:56, 70:79])
    return points_of(dataset).tally


def patchy(dtype):
    """With flat runs, and stretches too rough to be compressed."""
    values = noisy_array((6, 2001), dtype)
    values[:, 300:700], values[:, 900:1000] = 7, noisy_array((6, 100), dtype, spread=2e9)
    return values


IMAGES = {
    **{dtype: lambda dtype=dtype: compressed(patchy(dtype)) for dtype in ("u1", "i2", "u2", "i4")},
    "cube": lambda: compressed(noisy_array((3, 4, 1000), "i2")),
    "dithered": lambda: compressed(noisy_array((3, 21000), "f4"), quantize_method=1, dither_seed=9999),
    "with NaN": lambda: compressed(np.where(patchy("i2") % 9, noisy_array((6, 2001), "f8"), np.nan), quantize_method=2),
}
