"""Pillow pictures and masked arrays from the user's code."""

import io

import numpy as np
import pytest
from astropy.nddata import CCDData
from astropy.utils.masked import Masked
from PIL import Image

import gpudata as gd
from tests.makers.decoding import decoded, encode, noise

COLOUR = Image.fromarray(noise(6, 8, 4))
GREYS = [COLOUR.convert(mode) for mode in ("1", "L", "LA")] + [COLOUR.convert("RGB").convert("P")]
PICTURES = [*GREYS, COLOUR, COLOUR.convert("RGB"), COLOUR.convert("CMYK")]
SEA = np.ma.masked_greater(np.array([[1, 9e36], [2, 3]], "f4"), 1e30)
GAPS = np.array([[1, np.nan], [2, 3]], "f4")


def from_source(values, declared):
    return gd.source([{"x": value} for value in values], declared and {"x": declared}), []


def from_stream(values, declared):
    return gd.stream(lambda: ({"x": value} for value in values), declared and {"x": declared}), []


def from_arrays(values, declared):
    return gd.arrays({"x": values}, declared and {"x": declared}), []


def from_later_select(values, declared):
    return from_source(values, None)[0].cache("1MB").select({"x": declared or "x"}), []


def from_map(values, declared):
    give = gd.Map(lambda sample, rng: {"x": values[sample["n"]]}, declare={"x": declared or gd.Image()})
    return gd.arrays({"n": range(len(values))}), [give]


@pytest.fixture(params=[from_source, from_stream, from_arrays, from_later_select, from_map])
def batch_of(request):
    def batch_of(values, declared=None):
        with gd.Loader(*request.param(values, declared), batch_size=len(values), threads=1) as loader:
            return next(iter(loader))["x"]

    return batch_of


def as_files(pictures, **options):
    return [decoded(encode(picture, "TIFF"), **options) for picture in pictures]


def test_pictures_of_any_mode_give_what_their_files_would(batch_of):
    assert np.array_equal(batch_of(PICTURES), as_files(PICTURES))
    assert np.array_equal(batch_of(GREYS, gd.Mask()), np.squeeze(as_files(GREYS, mask=True)))
    deep = noise(6, 8, 1, dtype=np.uint16)
    found = batch_of([Image.frombytes("I;16B", (8, 6), deep.astype(">u2").tobytes())])
    assert found.dtype == np.uint16
    assert np.array_equal(found[0], deep)


def test_a_picture_of_another_depth_is_an_error(batch_of):
    with pytest.raises(gd.DataError, match=r"sample 1 .*float32"):
        batch_of([COLOUR, COLOUR.convert("F")])


@pytest.mark.parametrize("make", [from_source, from_arrays])
def test_a_declaration_may_ask_for_an_array(make):
    grey, palette = GREYS[1], GREYS[3]
    assert np.array_equal(make([grey], gd.Image(axes="HW"))[0][0]["x"], grey)
    assert np.array_equal(make([COLOUR], gd.Value())[0][0]["x"], COLOUR)
    assert np.array_equal(make([palette], gd.Image(dtype="float32"))[0][0]["x"], palette.convert("RGB"))
    assert np.array_equal(make([[palette] * 2], gd.Image(axes="THWC"))[0][0]["x"], [palette.convert("RGB")] * 2)


def test_the_exif_orientation_is_applied_on_request():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode(COLOUR, "PNG", exif=exif)
    ds = gd.source([Image.open(io.BytesIO(data))])
    assert np.array_equal(ds[0]["data"], decoded(data))
    assert np.array_equal(ds.select({"data": gd.Image(exif=True)})[0]["data"], decoded(data, exif=True))


@pytest.mark.parametrize("picture", [*PICTURES, COLOUR.convert("F")], ids=lambda picture: picture.mode)
def test_a_picture_s_bytes_are_a_file_of_it(picture):
    data = gd.source([picture]).select({"data": gd.Value()})[0]["data"]
    for mask in (False, True):
        assert np.array_equal(decoded(data, mask=mask), as_files([picture], mask=mask)[0])


def test_what_is_masked_becomes_nan(batch_of):
    by_astropy = [Masked(SEA.data, SEA.mask), CCDData(SEA.data, mask=SEA.mask, unit="K")]
    found = batch_of([SEA, SEA.astype(">f4"), list(SEA), *by_astropy], gd.Image())
    np.testing.assert_array_equal(found, np.array([GAPS] * 5), strict=True)
    assert SEA.data[0, 1] > 1e30


def test_masked_integers_are_refused_unless_nothing_is_masked(batch_of):
    numbers = np.arange(4).reshape(2, 2)
    assert np.array_equal(batch_of([np.ma.masked_less(numbers, 0)], gd.Mask()), [numbers])
    with pytest.raises(TypeError, match=r"mask would be lost.*filled"):
        batch_of([np.ma.masked_less(numbers, 1)], gd.Mask())


def test_a_picture_that_ends_early_is_damage_that_can_be_skipped():
    data = encode(noise(40, 40, 3), "PNG")
    pictures = gd.source([Image.open(io.BytesIO(data[:end])) for end in (None, 2000, None)])
    with pytest.raises(gd.DataError, match="sample 1 of the list: the PNG picture cannot be decoded"):
        pictures[1]
    with gd.Loader(pictures, batch_size=3, on_error="skip") as loader, pytest.warns(gd.DataWarning, match="left out"):
        assert [len(batch["data"]) for batch in loader] == [2]


def test_pictures_after_a_missing_one_are_arrays():
    pictures = gd.source([{"x": None}, {"x": COLOUR}])
    assert np.array_equal(pictures[1]["x"], COLOUR.convert("RGB"))
