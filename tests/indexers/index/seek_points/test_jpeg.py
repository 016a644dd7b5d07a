import numpy as np
import pytest
from PIL import Image

from indexers.base.errors import DataError
from indexers.contract import Tally
from tests.makers.decoding import by_pillow, decoded, encode, noise, regions_of
from tests.makers.entries import with_points
from tests.makers.jpeg import picture_of
from tests.makers.jpeg_decoding import crop, entry_of, random_regions
from tests.makers.pictures import jpeg_of


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_picture_is_cut_too(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(noise(70, 150, 3), "JPEG", exif=exif)
    (pictures, tally), whole = with_points([data], [entry_of(data)], exif=True), decoded(data, exif=True)
    regions = random_regions(np.random.default_rng(0), *whole.shape[:2], 10)
    for region, found in zip(regions, regions_of(pictures, [0] * 10, regions), strict=True):
        assert np.array_equal(found, crop(whole, region))
    assert tally == Tally(10, 0)


def test_what_cannot_be_cut_takes_the_ordinary_path_and_is_counted():
    cut, others = (
        [jpeg_of("MPO"), jpeg_of("trailer")],
        [jpeg_of(kind) for kind in ("progressive", "CMYK", "stray bytes")],
    )
    items, region = [*cut, *others, encode(noise(64, 48, 3), "PNG")], (40, 40, 9, 8)
    pictures, tally = with_points(items, list(map(entry_of, items)))
    for data, found in zip(items[::-1], regions_of(pictures, [5, 4, 3, 2, 1, 0], [region] * 6), strict=True):
        assert np.array_equal(found, crop(by_pillow(data), region))
    assert tally == Tally(2, 3)  # a PNG can have no points, so it lacks none
    regions_of(pictures, [2], [region])
    assert tally == Tally(2, 4)


def test_an_entry_with_any_bit_flipped_is_not_used():
    data, region = picture_of("4:2:0"), (30, 70, 9, 9)
    entry = entry_of(data, 120)
    flipped = [(int.from_bytes(entry) ^ 1 << bit).to_bytes(len(entry)) for bit in range(8 * len(entry))]
    entries = [*flipped, entry[:-8], entry[:9], entry + bytes(8), entry_of(picture_of("4:2:2"), 120)]
    pictures, tally = with_points([data] * len(entries), entries)
    found = regions_of(pictures, range(len(entries)), [region] * len(entries))
    assert (np.array(found) == crop(by_pillow(data), region)).all()
    assert tally == Tally(0, len(entries))


@pytest.mark.parametrize("kind", ["4:2:0", "restart each row"])
def test_a_truncated_or_damaged_picture_gets_no_points_and_is_still_an_error(kind):
    data = picture_of(kind)
    damaged = [data[:-2], data[:-1], data[:2000], data[:2000] + b"\xff\xd9", data[:2000] + b"\xff\xd5" + data[2002:]]
    for bad in damaged:
        assert entry_of(bad) == b""
        pictures, _ = with_points([data, bad], [entry_of(data)] * 2)
        with pytest.raises(DataError, match="row 1: the JPEG is truncated"):
            regions_of(pictures, [1, 0], [(60, 100, 9, 9)] * 2)
