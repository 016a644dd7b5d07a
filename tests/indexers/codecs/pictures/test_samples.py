import numpy as np

from tests.makers.decoding import by_pillow, decoded


def assert_region_matches(data, whole, rng):
    top, left = (int(rng.integers(side)) for side in whole.shape[:2])
    height, width = (int(rng.integers(room)) + 1 for room in (whole.shape[0] - top, whole.shape[1] - left))
    assert np.array_equal(decoded(data, (top, left, height, width)), whole[top : top + height, left : left + width])


def test_regions_of_photographs_are_pillows(photos):
    paths, rng = sorted(photos.glob("*.JPEG")), np.random.default_rng(0)
    assert paths
    for path in paths:
        data = path.read_bytes()
        assert_region_matches(data, by_pillow(data), rng)
