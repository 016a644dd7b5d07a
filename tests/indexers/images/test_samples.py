import json

import numpy as np
import pytest

from indexers.errors import DataError
from tests.indexers.images.decoding import by_pillow, decoded

REFUSALS = {"cat-3449999_640_grayscale_12bit.jpg": "12-bit JPEG", "cat-3504008_640_grayscale_16bit.jpg": "empty"}


def assert_region_matches(data, whole, rng):
    top, left = (int(rng.integers(side)) for side in whole.shape[:2])
    height, width = (int(rng.integers(room)) + 1 for room in (whole.shape[0] - top, whole.shape[1] - left))
    assert np.array_equal(decoded(data, (top, left, height, width)), whole[top : top + height, left : left + width])


def test_public_pictures_match_their_figures_or_are_refused_for_the_true_reason(samples):
    expected = json.loads((samples / "expected.json").read_text())
    paths, rng = sorted((samples / "images").iterdir()), np.random.default_rng(0)
    assert len(paths) > 30
    for path in paths:
        figures, data = expected[f"images/{path.name}"], path.read_bytes()
        if "error" in figures:
            with pytest.raises(DataError, match=REFUSALS[path.name]):
                decoded(data)
            continue
        pixels = decoded(data)
        values = pixels.ravel().astype(np.int64)
        weighted_sum = values @ (np.arange(len(values)) % 1009 + 1)
        found = (list(pixels.shape), pixels.dtype.name, values.sum(), weighted_sum)
        shape = [*figures["shape"], 1][:3]
        assert found == (shape, figures["dtype"], figures["nansum"], figures["weighted_sum"]), path.name
        assert_region_matches(data, pixels, rng)


def test_regions_of_photographs_are_pillows(photos):
    paths, rng = sorted(photos.glob("*.JPEG")), np.random.default_rng(0)
    assert paths
    for path in paths:
        data = path.read_bytes()
        assert_region_matches(data, by_pillow(data), rng)
