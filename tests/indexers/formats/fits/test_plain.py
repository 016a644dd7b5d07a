import io
import pickle

import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from indexers.base.axes import CHW
from indexers.base.errors import DataError
from tests.makers.arrays import assert_crop, assert_same, column, crops
from tests.makers.fits import assert_like_astropy, by_astropy, compressed, hdu_bytes, noise, opened, plain

STORED = ["u1", "i2", "i4", "i8", "f4", "f8"]
EMPTY = hdu_bytes([("SIMPLE", True), ("BITPIX", 8), ("NAXIS", 0), ("TELESCOP", "SDO"), ("EXPTIME", 9)])
IMAGE = noise((5, 40), "i2")
TABLE = hdu_bytes(fits.BinTableHDU.from_columns([fits.Column("a", "J", array=[1])]).header.items(), bytes(4))


def any_bits(shape, dtype):
    return np.frombuffer(np.random.default_rng(0).bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(
        shape
    )


@pytest.mark.parametrize("dtype", STORED)
@pytest.mark.parametrize("scaling", ["none", "sign", "scale", "zero", "both"])
@pytest.mark.parametrize("blank", [False, True])
def test_values_and_dtype_are_astropys(tmp_path, dtype, scaling, blank):
    stored = any_bits((2, 9, 37), dtype)
    sign = -128 if dtype == "u1" else 2 ** (8 * stored.itemsize - 1)
    scale, zero = {"none": (1, 0), "sign": (1, sign), "scale": (-0.1, 0), "zero": (1, 7), "both": (3.3, 1e-3)}[scaling]
    cards = [("BSCALE", scale), ("BZERO", zero)] + [("BLANK", 5 if dtype[0] == "f" else int(stored[1, 4, 20]))] * blank
    if (dtype, scaling, blank) == ("u1", "sign", True):  # astropy raises
        expected = np.where(stored == stored[1, 4, 20], np.nan, stored.astype("f4") - 128)
        assert_same(column(opened(tmp_path, plain(stored, *cards))).load()[0], expected)
    else:
        assert_like_astropy(tmp_path, plain(stored, *cards))


@given(arrays.array_shapes(max_dims=5, max_side=4), st.sampled_from(STORED), st.floats(-9, 9), st.floats(-1e5, 1e5))
def test_any_shape_and_scaling(tmp_path, shape, dtype, scale, zero):
    assert_like_astropy(tmp_path, plain(noise(shape, dtype), ("BSCALE", scale), ("BZERO", zero)))


def test_a_large_scaled_image(tmp_path):
    data = plain(any_bits((1025, 1027), "i2"), ("BSCALE", 0.25), ("BLANK", 3))
    assert_like_astropy(tmp_path, data, (0, 0, 1025, 1027))


@pytest.mark.parametrize("card", [("BLANK", 5.0), ("BLANK", 70000), "BZERO= 3", "BSCALE  = 2.5d0", "bzero   = 4"])
def test_odd_scaling_cards(tmp_path, card):
    assert_like_astropy(tmp_path, plain(np.array([[5, 70000 - 65536]], "i2"), card))


def test_integers_join_their_like_that_give_floats(tmp_path):
    unsigned = plain(IMAGE, ("BZERO", 32768))
    files = [
        plain(IMAGE),
        plain(IMAGE, ("BLANK", int(IMAGE[1, 1]))),
        compressed(IMAGE),
        unsigned,
        plain(IMAGE.astype("f4")),
    ]
    expected = np.stack([by_astropy(data) for data in files], dtype="f4")
    table = opened(tmp_path, *files)
    assert_same(column(table).load(), expected)
    assert_same(
        np.stack(crops(column(table).pixels(CHW), range(5), [(1, 1, 3, 30)] * 5)[0]), expected[:, None, 1:4, 1:31]
    )
    with pytest.raises(DataError, match=r"2\.fits, HDU 0: the array is int32, but most are int16"):
        column(opened(tmp_path, plain(IMAGE), plain(IMAGE), plain(IMAGE.astype("i4")))).load()


def test_choosing_hdus(tmp_path):
    data = EMPTY + TABLE + plain(IMAGE, name="SCI") + plain(IMAGE + 1, name="ERR")
    data += plain(IMAGE + 2, ("EXTVER", 2), name="SCI")
    for hdu, added in [(None, 0), (3, 1), ("3", 1), (-1, 2), ("sci", 0), ("SCI,2", 2)]:
        assert_same(column(opened(tmp_path, data, hdu=hdu)).load()[0], IMAGE + added)
    table = opened(tmp_path, data, hdu=("ERR", 2))
    assert list(table.features) == ["ERR", "2"]
    assert table.feature("hdu/SCI,2") == table.features["ERR"]
    assert_crop(pickle.loads(pickle.dumps(table)), 0, IMAGE + 2, (1, 1, 2, 2), name="hdu/SCI,2")
    for hdu in (0, 9, "DQ"):
        with pytest.raises(DataError, match=r"0\.fits: no image in HDU .*HDU 1: table, HDU 2 SCI: image"):
            opened(tmp_path, data, hdu=hdu)
    table = opened(tmp_path, plain(IMAGE), data, hdu="ERR", skip_bad=True)
    assert (len(table), len(table.damage), table.place(0)) == (1, 1, "HDU 3")
    assert_same(column(table).load()[0], IMAGE + 1)


def test_rows_of_several_hdus_must_agree(tmp_path):
    with pytest.raises(DataError, match="HDU 1: it has 4 rows, but the first HDU chosen has 5"):
        opened(tmp_path, plain(IMAGE) + plain(IMAGE[1:], name="B"), hdu=(0, 1), rows=True)


def test_odd_cards_missing_padding_and_trailing_bytes_do_no_harm(tmp_path):
    data = plain(IMAGE, "CRDER1  = nan", "NOVALUE =", "ENDTIME = 'é", "\0\1 =?", "HISTORY END", *["COMMENT x"] * 400)
    for content in (data, data[: -2880 + IMAGE.nbytes], data + b"<html>"):
        assert_same(column(opened(tmp_path, content)).load()[0], IMAGE)


def without_end(data):
    return data.replace(b"END     ", b"        ", 1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (plain(IMAGE)[:3000], "HDU 0: cut short: expected 3,280 bytes, found 3,000"),
        (compressed(IMAGE)[:5800], "HDU 1: cut short"),
        (plain(IMAGE)[:300], "HDU 0: the header has no END card: the file ends"),
        (without_end(plain(any_bits((300, 300), "i4"))), "HDU 0: the header has no END card"),
        (without_end(EMPTY) + plain(IMAGE, name="A"), "HDU 0: the header has no END card"),
        (plain(IMAGE) + TABLE[:100], "HDU 1: the header has no END card"),
        (EMPTY, r"holds no image and no table \(HDU 0 PRIMARY: empty\)"),
        (plain(IMAGE, ("BSCALE", "two")), "BSCALE cannot be 'two'"),
        (plain(IMAGE).replace(b"NAXIS2", b"NAXIS3"), "has no NAXIS2"),
        (plain(IMAGE, *["COMMENT"] * 2000), "over the limit.*GPUDATA_MAX_HEADER_BYTES"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, monkeypatch, data, cause):
    monkeypatch.setenv("GPUDATA_MAX_HEADER_BYTES", "50000")
    with pytest.raises(DataError, match=rf"0\.fits.*{cause}"):
        opened(tmp_path, data)


def test_salvage_keeps_the_images_before_a_cut(tmp_path):
    table = opened(tmp_path, plain(IMAGE) + plain(IMAGE, name="B")[:2900], salvage=True)
    assert_same(column(table).load()[0], IMAGE)


def test_a_wrong_datasum_is_damage(tmp_path, monkeypatch):
    fits.PrimaryHDU(any_bits((1025, 1025), "u1")).writeto(stream := io.BytesIO(), checksum=True)
    damaged = bytearray(stream.getvalue())
    damaged[9000] ^= 1
    table = opened(tmp_path, stream.getvalue(), compressed(IMAGE.astype("u1"), checksum=True), damaged)
    column(table, indices=[0, 1]).load()
    pixels = column(table).pixels(CHW)
    crops(pixels, [2], [(0, 0, 9, 9)])
    for read in (lambda: crops(pixels, [2], [(0, 0, 1025, 1025)]), column(table).load, lambda: table.check_sums(2)):
        with pytest.raises(DataError, match=r"2\.fits, HDU 0: .*DATASUM.*GPUDATA_IGNORE_DATASUM=1"):
            read()
    monkeypatch.setenv("GPUDATA_IGNORE_DATASUM", "1")
    table = opened(tmp_path, damaged)
    assert column(table).load().tobytes() == damaged[2880 : 2880 + 1025**2]
    with pytest.raises(DataError, match="DATASUM"):
        table.check_sums(0)


def test_a_datasum_covers_padding_of_blanks(tmp_path):
    data = IMAGE.astype(">i2").tobytes().ljust(2880)
    total = int(np.frombuffer(data, ">u4").sum(dtype=np.uint64)) % (2**32 - 1)
    assert_same(column(opened(tmp_path, plain(IMAGE, ("DATASUM", str(total)))[:2880] + data)).load()[0], IMAGE)


def test_further_images_are_listed(tmp_path):
    twins = plain(IMAGE, name="DQ") + plain(IMAGE + 1, name="DQ")
    first = plain(IMAGE) + plain(IMAGE + 2, name="ERR") + twins + TABLE
    table = opened(tmp_path, first, first + plain(IMAGE, name="RARE"))
    assert table.further_features() == {
        "hdu/ERR": True,
        "hdu/2": True,
        "hdu/3": True,
        "hdu/4": False,
        "hdu/RARE": True,
    }
    assert_same(column(table, "hdu/3").load()[0], IMAGE + 1)
    assert not table.narrowed
    assert opened(tmp_path, first, hdu="ERR").narrowed


def test_header_values(tmp_path):
    long = "it's long " * 20 + "!"
    cards = [("N", 3), ("OK", True), ("LONG", long), ("HIERARCH ESO DET GAIN", 2.5), "BAD     = nan / unknown"]
    files = [
        EMPTY + plain(IMAGE, ("EXPTIME", 1.5), ("RARE", 4), *cards, name="A"),
        compressed(IMAGE, *cards[:4], primary=[("EXPTIME", 2), ("BAD", 1.0)]),
    ]
    table = opened(tmp_path, *files)
    for keyword, dtype, values in [
        ("exptime", "f8", [1.5, 2]),
        ("N", "i8", [3, 3]),
        ("OK", "?", [True, True]),
        ("NAXIS1", "i8", [40, 40]),
        ("ESO DET GAIN", "f8", [2.5, 2.5]),
        ("BAD", "f8", [np.nan, 1]),
    ]:
        assert table.feature(f"header/{keyword}").dtype == dtype
        assert_same(column(table, f"header/{keyword}"), np.array(values, dtype))
    assert column(table, "header/LONG") == [long, long]
    assert column(table, "header/TELESCOP") == ["SDO", None]
    assert column(table, "header/RARE", [1, 0]) == [None, 4]
    assert table.feature("header/EXP") is None
    assert column(opened(tmp_path, *files, rows=True), "header/EXPTIME").tolist() == [1.5] * 5 + [2] * 5


def test_header_text_is_the_images_own(tmp_path):
    data = compressed(IMAGE, ("OBJECT", "Sun"), ("BLANK", 7), checksum=True)
    for content in (data, plain(IMAGE, ("OBJECT", "Sun"), ("BLANK", 7))):
        header = fits.Header.fromstring(column(opened(tmp_path, content), "header")[0])
        assert [header[key] for key in ("BITPIX", "NAXIS1", "NAXIS2", "OBJECT", "BLANK")] == [16, 40, 5, "Sun", 7]
        assert not [key for key in header if key.startswith(("Z", "T")) or key.endswith("SUM")]
