import os

import numpy as np
import pytest

from indexers.base.arena import Arena
from indexers.base.axes import CHW
from indexers.base.errors import DataError
from indexers.contract import Options, Tally
from indexers.index import packs
from indexers.index.opening import open_table
from indexers.index.seek_points import Coverage, advise, coverage
from tests.makers.arrays import assert_crop, column, crops
from tests.makers.fits import by_astropy, compressed, noise, tile_spans
from tests.makers.jpeg_decoding import random_regions
from tests.makers.seek_points import IMAGES, patchy

REGION = (1, 1500, 3, 200)


def opened(folder, data=None, **options):
    if data is not None:
        (folder / "image.fits").write_bytes(data)
    return open_table(folder / "image.fits", Options(**{"seek_points": True} | options), index_dir=folder / "cache")


@pytest.mark.parametrize("name", IMAGES)
def test_any_region_is_astropys(tmp_path, name):
    data = IMAGES[name]()
    indexed, expected = opened(tmp_path, data), by_astropy(data)
    for region in random_regions(np.random.default_rng(0), *expected.shape[-2:], 25):
        assert_crop(indexed.table, 0, expected, region)
    assert indexed.seek_points.tally == Tally(50, 0)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.points")) <= 0.06 * len(data)


@pytest.mark.parametrize("name", IMAGES)
def test_pieces_for_threads_give_the_same_pixels(tmp_path, name):
    data = IMAGES[name]()
    pixels, expected = column(opened(tmp_path, data).table).pixels(CHW), by_astropy(data)
    (stored,) = pixels.read(np.array([0]), np.array([[0, 0, *expected.shape[-2:]]]), Arena())
    pieces, out = stored.narrowed(most=5), np.zeros(expected.shape, pixels.dtype)
    pieces.decode_into(out.reshape(-1).view(np.uint8), np.array([0]), Arena())
    assert len(pieces.tiles) >= 4 * len(stored.tiles)
    np.testing.assert_array_equal(out, expected)


def test_a_crop_skips_the_columns_to_its_left(tmp_path):
    pixels = column(opened(tmp_path, IMAGES["i4"]()).table).pixels(CHW)
    (stored,) = pixels.read(np.array([0]), np.array([REGION]), Arena())
    tiles = stored.narrowed().tiles
    assert len(tiles) == 3
    assert (tiles["skipped"] > 1300).all()
    assert (tiles["width"] < 500).all()


def test_a_crop_of_a_cube_reads_only_the_points_of_its_rows(tmp_path):
    indexed = opened(tmp_path, data := compressed(noise((3, 200, 1000), "i2")))
    regions = [(7, 600, 2, 50), (190, 300, 5, 9)]
    pixels = column(indexed.table).pixels(CHW)
    (stored,) = pixels.read(np.array([0, 0]), np.array(regions), Arena())
    assert len(stored.seek_points.data) <= 0.06 * len(stored.data)
    for found, (top, left, height, width) in zip(crops(pixels, [0, 0], regions)[0], regions, strict=True):
        np.testing.assert_array_equal(found, by_astropy(data)[:, top : top + height, left : left + width])
    assert indexed.seek_points.tally == Tally(2, 0)


def test_rows_of_a_cube_use_the_points_of_the_cube(tmp_path):
    opened(tmp_path, data := IMAGES["cube"]())
    rows = opened(tmp_path, given={"rows": True}, seek_points=False)
    assert_crop(rows.table, 2, by_astropy(data)[2], (1, 700, 2, 99))
    assert rows.seek_points.tally == Tally(2, 0)


def test_other_tiles_take_the_ordinary_path(tmp_path):
    data = compressed(patchy("i4"), tile_shape=(2, 500))
    assert advise([opened(tmp_path, data, seek_points=False).seek_points]) is None
    indexed = opened(tmp_path)
    assert_crop(indexed.table, 0, by_astropy(data), REGION)
    assert coverage(indexed.seek_points) == [Coverage("Rice image", 0, 1, 0)]
    assert indexed.seek_points.tally == Tally(0, 2)


def test_points_are_not_used_on_a_tile_that_changed_unnoticed(tmp_path):
    data, path = bytearray(IMAGES["i4"]()), tmp_path / "image.fits"
    opened(tmp_path, data)
    before, expected = path.stat(), by_astropy(data)
    data[tile_spans(data)[0][2][0] + 3] ^= 1  # the first value, and with it all of the row
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    indexed = opened(tmp_path)
    assert (by_astropy(data)[2] != expected[2]).all()
    assert_crop(indexed.table, 0, by_astropy(data), REGION)
    assert indexed.seek_points.tally == Tally(0, 2)


def test_damaged_points_are_not_used(tmp_path):
    opened(tmp_path, data := IMAGES["i4"]())
    (path,) = tmp_path.rglob("*.points")
    stored = np.fromfile(path, np.uint8)
    stored[9 : int(packs.load(str(path)).rows["nbytes"][0]) : 8] ^= 1
    stored.tofile(path)
    indexed = opened(tmp_path)
    assert_crop(indexed.table, 0, by_astropy(data), REGION)
    assert indexed.seek_points.tally == Tally(0, 2)


def test_a_damaged_tile_is_still_an_error(tmp_path):
    data = bytearray(IMAGES["i4"]())
    data[tile_spans(data)[0][2][0] + 4] = 0xFF
    with pytest.raises(DataError, match="tile 2: the tile is damaged"):
        assert_crop(opened(tmp_path, data).table, 0, patchy("i4"), REGION)
