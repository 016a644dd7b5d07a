"""Large pictures in a store."""

import numpy as np

import gpudata as gd
from tests.makers.decoding import encode, noise
from tests.makers.tiff import with_bands
from tests.stores.reading import batches, own_caches, put, reads  # noqa: F401


def test_a_crop_of_a_large_tiff_fetches_only_its_tiles(place, proxy):
    large, small = noise(1024, 1024, 3), noise(10, 10, 3)
    put(place, {"0.tif": with_bands(large, tile=(64, 64), compression="zlib"), "1.png": encode(small, "PNG")})
    crops = np.concatenate([batch["image"] for batch in batches(gd.open(place.s3), [gd.CenterCrop(10)])])
    np.testing.assert_array_equal(crops, [large[507:517, 507:517], small])
    assert sum(request.nbytes for request in reads(proxy)) < large.nbytes / 4
