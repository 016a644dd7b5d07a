import functools

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from indexers.arena import Arena
from indexers.errors import DataError
from indexers.images.facts import header_in
from indexers.images.pictures import Pictures
from indexers.seek.packs import room_for
from indexers.seek.subjects import Tally
from tests.indexers.arrays.reading import regions_in
from tests.indexers.images.decoding import blobs_of, by_pillow, decoded, encode, noise, regions_of
from tests.indexers.images.test_jpeg import THUMBNAIL, jpeg_of
from tests.indexers.seek.cutting import crop, entry_of, random_regions, with_points

SAVED_AS = {
    "4:2:0": {},
    "optimised": {"optimize": True, "subsampling": 1},
    "finest": {"quality": 100, "subsampling": 0, "optimize": True},
    "coarse": {"quality": 3, "optimize": True},
    "restart each MCU": {"restart_marker_blocks": 1},
    "restart inside rows": {"restart_marker_blocks": 5, "subsampling": 0, "optimize": True},
    "restart each row": {"restart_marker_rows": 1},
    "thumbnail": {"exif": THUMBNAIL},
    "rgb": {"keep_rgb": True},
}
KINDS = [*SAVED_AS, "440", "411", "Gray"]


@functools.cache
def picture_of(kind, content="noise", height=70, width=150):
    """A ramp has small DC steps, so optimised tables lack the codes that a splice needs. Squares have the largest."""
    y, x = np.mgrid[:height, :width]
    plain = {"ramp": y + x // 2, "squares": (y // 8 + x // 8) % 2 * 255}
    pixels = noise(height, width, 3) if content == "noise" else np.dstack([plain[content]] * 3).astype(np.uint8)
    if kind in SAVED_AS:
        return encode(pixels, "JPEG", **SAVED_AS[kind])
    return simplejpeg.encode_jpeg(pixels, colorsubsampling=kind)


def assert_cut_like_pillow(data, entry, regions):
    pictures, tally = with_points([data], [entry])
    whole = by_pillow(data)
    for region, found in zip(regions, regions_of(pictures, [0] * len(regions), regions), strict=True):
        assert np.array_equal(found, crop(whole, region)), region
    assert tally == Tally(len(regions), 0)


@settings(max_examples=400)
@given(
    st.sampled_from(KINDS),
    st.sampled_from(["noise", "ramp", "squares"]),
    st.integers(1, 70),
    st.integers(1, 200),
    st.data(),
)
def test_any_region_is_pillows(kind, content, height, width, draws):
    data, rows = picture_of(kind, content, height, width), -(-height // 8)
    entry = entry_of(data, 24 + 8 * rows * draws.draw(st.sampled_from([1, 3, 25])))
    assert_cut_like_pillow(data, entry, [draws.draw(regions_in(height, width)) for _ in range(3)])


@pytest.mark.parametrize("kind", ["4:2:0", "440", "411", "optimised", "restart inside rows"])
def test_every_edge_of_a_region_is_pillows(kind):
    data = picture_of(kind, "noise", 98, 98)
    regions = [(at, at, size, size) for at in range(98) for size in (1, 2, 31, 32, 33) if at + size <= 98]
    assert_cut_like_pillow(data, entry_of(data), regions)


def test_only_what_lies_under_a_region_is_handed_on():
    data = picture_of("finest")
    pictures, _ = with_points([data], [entry_of(data)])
    (stored,) = pictures.read(np.array([0, 0]), np.array([[17, 41, 10, 33], [0, 0, 70, 150]]), Arena())
    small, whole = stored.blobs.tolist()
    assert stored.regions.tolist() == [[1, 1, 10, 33], [0, 0, 70, 150]]
    assert by_pillow(small).shape[:2] == header_in(stored.facts[0])[1:3] == (16, 40)
    assert len(small) < len(data) / 10
    assert whole == data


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
    assert tally == Tally(2, 4)
    regions_of(pictures, [2], [region])
    assert tally == Tally(2, 5)


def test_an_entry_with_any_bit_flipped_is_not_used():
    data, region = picture_of("4:2:0"), (30, 70, 9, 9)
    entry = entry_of(data, 120)
    flipped = [(int.from_bytes(entry) ^ 1 << bit).to_bytes(len(entry)) for bit in range(8 * len(entry))]
    entries = [*flipped, entry[:-8], entry[:9], entry + bytes(8), entry_of(picture_of("thumbnail"), 120)]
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


def test_public_samples(samples):
    rng, uncut = np.random.default_rng(0), set()
    for path in (samples / "images").iterdir():
        if (data := path.read_bytes()).startswith(b"\xff\xd8"):
            if entry := entry_of(data):
                assert_cut_like_pillow(data, entry, random_regions(rng, *Pictures(blobs_of(data)).sizes[0], 8))
            else:
                uncut.add(path.name)
    deep = {"cat-3449999_640_grayscale_12bit.jpg", "cat-3504008_640_grayscale_16bit.jpg"}
    assert uncut <= {*deep, "mjpeg.jpg", "ycck.jpg", "jpg-cmyk-2.jpg", "tower_progressive.jpg", "jpg-size-6x6.jpg"}


def test_photographs(photos):
    rng = np.random.default_rng(0)
    for data in (path.read_bytes() for path in sorted(photos.glob("*.JPEG"))):
        if entry := entry_of(data, room_for(len(data))):
            assert_cut_like_pillow(data, entry, random_regions(rng, *Pictures(blobs_of(data)).sizes[0], 3))
        else:
            assert b"\xff\xc2" in data or len(data) < 2**14
