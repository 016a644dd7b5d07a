"""TIFFs of any bands and layout, and a check of their regions."""

import io

import numpy as np
import tifffile

from tests.makers.decoding import decoded, noise


def values_of(dtype, *shape):
    if np.dtype(dtype).kind == "f":
        return np.random.default_rng(shape).normal(0, 99, shape).astype(dtype)
    return noise(*shape, dtype=np.dtype(dtype).str.replace("i", "u")).view(dtype)


def written(array, **options):
    out = io.BytesIO()
    tifffile.imwrite(out, array, **options)
    return out.getvalue()


def with_bands(values, planar=False, **options):
    """A TIFF of (H, W, bands) values, none of which is alpha."""
    options = {"photometric": "minisblack", "metadata": None} | options
    if values.shape[2] == 1:
        return written(values[..., 0], **options)
    stored = values.transpose(2, 0, 1) if planar else values
    return written(stored, planarconfig="separate" if planar else "contig", **options)


def assert_regions(data, values, **options):
    assert (whole := decoded(data, **options)).dtype == values.dtype
    assert np.array_equal(whole, values)
    for top, left, height, width in [(3, 17, 20, 9), (len(values) - 1, values.shape[1] - 1, 1, 1)]:
        found = decoded(data, (top, left, height, width), **options)
        assert np.array_equal(found, values[top : top + height, left : left + width])
