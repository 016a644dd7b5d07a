import io

import fitsio
import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from indexers.base.arena import Arena
from indexers.base.axes import CHW
from indexers.base.errors import DataError
from indexers.codecs.rice import RicePixels
from tests.makers.arrays import assert_crop, assert_same, column, crops, regions_in
from tests.makers.fits import assert_like_astropy, by_astropy, compressed, noise, opened, tile_spans, with_cards

IMAGE = noise((40, 200), "i4")


def rough(dtype):
    """Rows that take every kind of block: constant, every count of low bits, outliers and verbatim."""
    values = np.random.default_rng(0).integers(0, 2 ** np.arange(33)[:, None], (33, 203))
    values[1:8, 70::50] += 700
    return values.astype(dtype)


def floats(shape, dtype):
    values = noise(shape, dtype)
    values[..., 3, 5], values[..., 4, 6:9] = np.nan, 0
    return values


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", "i4", "u4"])
def test_rice_for_every_pixel_width(tmp_path, dtype):
    data = compressed(rough(dtype))
    assert_like_astropy(tmp_path, data)
    assert_same(column(opened(tmp_path, data)).load()[0], rough(dtype))


@pytest.mark.parametrize("bits", [0, 1, 6, 10, 11, 12, 20, 24, 25])
def test_rice_rows_that_are_decoded_side_by_side(tmp_path, bits):
    """Among like rows, each odd block must leave the lanes and come back."""
    values = np.random.default_rng(bits).integers(0, 2**bits, (37, 300)).astype("i4")
    values[3, 40], values[5, 64:128], values[20, 100:103], values[21, 31] = 2**30, 7, -(2**31), 60 << bits
    assert_same(column(opened(tmp_path, compressed(values))).load()[0], values)


def test_the_first_damaged_tile_is_named_whichever_fails_first(tmp_path):
    data = bytearray(compressed(IMAGE))
    spans, _ = tile_spans(bytes(data))
    for tile, sound in ((18, 150), (25, 4)):
        start, nbytes = spans[tile]
        data[start + sound : start + nbytes] = bytes(nbytes - sound)
    with pytest.raises(DataError, match="tile 18: the tile is damaged"):
        column(opened(tmp_path, bytes(data))).load()


@pytest.mark.parametrize(("dtype", "bitpix"), [("i4", 64), ("i4", 16), ("i2", 32), ("u1", 16)])
def test_rice_whose_code_is_not_as_wide_as_its_pixels(tmp_path, dtype, bitpix):
    assert_like_astropy(tmp_path, compressed(noise((9, 50), dtype), ("ZBITPIX", bitpix)))


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4"])
@pytest.mark.parametrize("keyword", ["BLANK", "ZBLANK"])
def test_rice_with_scaling_and_blank(tmp_path, dtype, keyword):
    data = compressed(noise((9, 50), dtype, 3), ("BSCALE", 0.1), ("BZERO", 5), (keyword, 20))
    assert np.isnan(by_astropy(data)).any()
    assert_like_astropy(tmp_path, data)


@given(arrays.array_shapes(max_dims=4, max_side=6), st.sampled_from(["i2", "i4", "f4"]), st.data())
def test_rice_for_any_shape_of_tile(tmp_path, shape, dtype, data):
    shape = (*shape[:-1], 11 * shape[-1])
    tile = [data.draw(st.integers(-(-length // 3), length)) for length in shape]
    region = data.draw(regions_in(*shape[-2:])) if len(shape) > 1 else None
    content = compressed(noise(shape, dtype), tile_shape=tile, quantize_method=1, dither_seed=7)
    assert_like_astropy(tmp_path, content, region)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("method", [-1, 1, 2])
@pytest.mark.parametrize("tile", [(1, 150), (200, 150)])  # the larger outlasts the table of random numbers
def test_quantised_floats(tmp_path, dtype, method, tile):
    data = compressed(floats((200, 150), dtype), quantize_method=method, dither_seed=9999, tile_shape=tile)
    assert_like_astropy(tmp_path, data, (150, 40, 30, 70))


def test_files_from_cfitsio(tmp_path):
    fitsio.write(path := tmp_path / "a.fz", floats((30, 50), "f4"), compress="RICE", qmethod=2, tile_dims=(7, 20))
    assert_like_astropy(tmp_path, path.read_bytes())


def test_fall_back_tiles(tmp_path):
    values = floats((20, 60), "f4")
    values[7:9] = 2.5
    data = compressed(values, ("BSCALE", 2.0))
    assert [tile for tile, (_, nbytes) in enumerate(tile_spans(data)[0]) if not nbytes] == [7, 8]
    assert_like_astropy(tmp_path, data, (8, 5, 4, 20))


@pytest.mark.parametrize(
    ("codec", "dtype", "options"),
    [
        ("GZIP_1", "i8", {}),
        ("GZIP_2", "u2", {}),
        ("GZIP_1", "f4", {"quantize_method": 1}),
        ("GZIP_2", "f8", {"quantize_level": 0}),
        ("NOCOMPRESS", "i4", {}),
        ("NOCOMPRESS", "f4", {"quantize_level": 0}),
        ("PLIO_1", "u1", {}),
        ("HCOMPRESS_1", "i2", {"hcomp_scale": 2, "hcomp_smooth": 1}),
        ("HCOMPRESS_1", "f4", {}),
    ],
)
def test_other_codecs(tmp_path, codec, dtype, options):
    assert_like_astropy(tmp_path, compressed(noise((2, 24, 40), dtype), codec=codec, tile_shape=(1, 8, 16), **options))


def with_columns(data, *columns, form="PB", empty=None):
    """The same tiles, after other columns."""
    spans = enumerate(tile_spans(data)[0])
    cells = [np.frombuffer(data, "u1", nbytes * (tile != empty), at) for tile, (at, nbytes) in spans]
    columns = [*columns, fits.Column("COMPRESSED_DATA", form, array=cells)]
    with fits.open(io.BytesIO(data), disable_image_compression=True) as hdus:
        hdus[1] = fits.BinTableHDU.from_columns(columns, hdus[1].header)
        hdus.writeto(stream := io.BytesIO())
    return stream.getvalue()


def test_zscale_and_zzero_as_keywords(tmp_path):
    data = compressed(IMAGE, ("ZBITPIX", -64), ("ZSCALE", 0.5), ("ZZERO", 3.0))
    assert_same(column(opened(tmp_path, data)).load()[0], IMAGE * 0.5 + 3)


@pytest.mark.parametrize(("bitpix", "dtype"), [(32, "f8"), (-32, "f4")])
def test_zblank_as_a_column(tmp_path, bitpix, dtype):
    data = with_columns(compressed(IMAGE, ("ZBITPIX", bitpix)), fits.Column("ZBLANK", "J", array=IMAGE[:, 0]))
    expected = np.where(IMAGE[:, :1] == IMAGE, np.nan, IMAGE).astype(dtype)
    assert_crop(opened(tmp_path, data), 0, expected, (2, 0, 30, 190))


def test_wide_pointers_and_uncompressed_fall_back_tiles(tmp_path):
    others = fits.Column("UNCOMPRESSED_DATA", "PJ", array=[row[: 200 * (tile == 3)] for tile, row in enumerate(IMAGE)])
    assert_crop(opened(tmp_path, with_columns(compressed(IMAGE), others, form="QB", empty=3)), 0, IMAGE, (2, 9, 5, 190))


def test_a_compressed_cube_seen_channels_last(tmp_path):
    cube = noise((9, 8, 3), "i2")
    assert_crop(opened(tmp_path, compressed(cube)), 0, cube, (1, 2, 3, 4), channels_first=False)


@pytest.mark.parametrize("codec", ["RICE_1", "GZIP_1"])
def test_a_crop_reads_only_the_tiles_under_it(tmp_path, codec):
    data = compressed(IMAGE, codec=codec, tile_shape=(10, 50))
    spans = tile_spans(data)[0]
    nbytes = crops(column(opened(tmp_path, data)).pixels(CHW), [0], [(12, 60, 3, 50)])[1]
    assert nbytes == spans[5][1] + spans[6][1] + 2 * 8


def test_a_batch_of_rice_regions_is_one_piece_as_stored(tmp_path):
    files = [compressed(IMAGE), compressed(IMAGE + 1, tile_shape=(16, 64))]
    pixels, regions = column(opened(tmp_path, *files)).pixels(CHW), [(15, 60, 2, 9), (3, 0, 1, 200)]
    (stored,) = pixels.read(np.array([1, 0]), np.array(regions), Arena())
    assert isinstance(stored, RicePixels)
    places = [(0, 0, -15, -60), (0, 1, -15, 4), (0, 4, 1, -60), (0, 5, 1, 4), (1, 3, 0, 0)]
    assert stored.tiles[["region", "number", "top", "left"]].tolist() == places
    offset, nbytes = tile_spans(files[0])[0][3]
    assert (
        stored.data[stored.tiles[4]["start"] : stored.tiles[4]["end"]].tobytes() == files[0][offset : offset + nbytes]
    )
    for found, expected in zip(crops(pixels, [1, 0], regions)[0], [IMAGE[15:17, 60:69] + 1, IMAGE[3:4]], strict=True):
        assert_same(found[0], expected)


def test_decoding_stops_at_the_regions_right_edge(tmp_path):
    data = bytearray(compressed(IMAGE))
    offset, nbytes = tile_spans(data)[0][7]
    data[offset + nbytes // 2 : offset + nbytes] = bytes(nbytes - nbytes // 2)
    pixels = column(opened(tmp_path, data)).pixels(CHW)
    assert_same(crops(pixels, [0], [(5, 0, 5, 60)])[0][0][0], IMAGE[5:10, :60])
    with pytest.raises(DataError, match=r"0\.fits, HDU 1, tile 7: the tile is damaged"):
        crops(pixels, [0], [(5, 0, 5, 200)])


@pytest.mark.parametrize("codec", ["RICE_1", "GZIP_1"])
@pytest.mark.parametrize(("word", "change"), [(0, -9), (0, 2**30), (0, None), (1, 2**30), (1, 3)])
def test_a_tile_with_a_wrong_length_or_place_is_named(tmp_path, codec, word, change):
    data = bytearray(compressed(IMAGE, codec=codec))
    cell = np.frombuffer(data, ">i4", 2, tile_spans(data)[1] + 8 * 11)
    cell[word] = 0 if change is None else cell[word] + change
    with pytest.raises(DataError, match=r"0\.fits, HDU 1, tile 11: the tile is damaged"):
        column(opened(tmp_path, data)).load()


def test_bytes_left_over_are_damage(tmp_path):
    data = bytearray(compressed(IMAGE))
    np.frombuffer(data, ">i4", 1, tile_spans(data)[1])[0] += 1
    with pytest.raises(DataError, match="tile 0: the tile is damaged"):
        column(opened(tmp_path, data)).load()


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        (("ZCMPTYPE", "BZIP2_1"), "not supported: ZCMPTYPE is 'BZIP2_1'"),
        (("ZNAXIS2", 41), "41 tiles, but its table has 40 rows"),
        (("ZNAXIS1", 2**40), "over the limit.*GPUDATA_MAX_PIXELS"),
        (("ZTILE1", 0), "ZTILE1 cannot be 0"),
    ],
)
def test_refusals(tmp_path, card, cause):
    with pytest.raises(DataError, match=rf"0\.fits, HDU 1: .*{cause}"):
        opened(tmp_path, with_cards(compressed(IMAGE), card))


@pytest.mark.parametrize("codec", ["RICE", "GZIP", "GZIP_2", "PLIO", "HCOMPRESS"])
@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", "i4"])
def test_integers_that_cfitsio_compressed_come_back(tmp_path, codec, dtype):
    fitsio = pytest.importorskip("fitsio")
    least = 0 if codec == "PLIO" and dtype in ("i2", "i4") else max(np.iinfo(dtype).min, -(2**20))
    steps = np.linspace(least, min(np.iinfo(dtype).max, 2**20), 64).astype(dtype)
    values = steps.reshape(16, 4).repeat(8, axis=1)
    fitsio.write(str(tmp_path / "a"), values, compress=codec)
    table = opened(tmp_path, (tmp_path / "a").read_bytes())
    assert_same(column(table).load()[0], values)
    assert_crop(table, 0, values, (3, 5, 9, 20))


@pytest.mark.parametrize("codec", ["RICE_1", "GZIP_2"])
@pytest.mark.parametrize("method", [1, 2])
def test_dithering_without_zdither0_starts_at_1(tmp_path, codec, method):
    stated = compressed(noise((9, 40), "f4"), codec=codec, quantize_method=method, dither_seed=1)
    table = opened(tmp_path, stated, stated.replace(b"ZDITHER0=", b"COMMENT  "))
    assert_same(*column(table).load())
