import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

import gpudata as gd
from gpudata.backends.program import chunks
from indexers.base.errors import DataError
from indexers.codecs.pictures.column import JpegPixels, Pictures
from tests.makers.decoding import blobs_of, by_pillow, decoded, encode, noise, regions_of
from tests.makers.pictures import KINDS, jpeg_of

TOP_CORNER = (0, 0, 4, 4)


@pytest.fixture(params=["our decoder", "libjpeg"])
def either_path(request, monkeypatch):
    if request.param == "libjpeg":
        monkeypatch.setattr(JpegPixels, "_decode_sequential", lambda self, _: np.zeros((len(self.rows), 4), np.int64))


@st.composite
def spans(draw):
    size = draw(st.integers(1, 90))
    start = draw(st.integers(0, size - 1))
    return size, start, draw(st.integers(1, size - start))


@settings(max_examples=200)
@given(st.sampled_from(KINDS), spans(), spans())
def test_any_region_is_pillows(either_path, kind, rows, columns):
    (full_height, top, height), (full_width, left, width) = rows, columns
    data = jpeg_of(kind, full_height, full_width)
    assert np.array_equal(decoded(data, (top, left, height, width)), by_pillow(data)[top:, left:][:height, :width])


@pytest.mark.parametrize("kind", ["4:2:0", "440", "411", "optimised"])
def test_every_edge_of_a_region_is_pillows(either_path, kind):
    data = jpeg_of(kind, 37, 37)
    boxes = [(start, start, size, size) for start in range(37) for size in range(1, 38 - start)]
    found, whole = regions_of(Pictures(blobs_of(data)), [0] * len(boxes), boxes), by_pillow(data)
    for (start, _, size, _), pixels in zip(boxes, found, strict=True):
        assert np.array_equal(pixels, whole[start:, start:][:size, :size]), (start, size)


def test_a_loader_counts_the_jpegs_that_our_decoder_leaves(tmp_path):
    for number, kind in enumerate(KINDS):
        (tmp_path / f"{number}.jpg").write_bytes(jpeg_of(kind))
    (tmp_path / "other.png").write_bytes(encode(noise(64, 48, 3), "PNG"))
    ops = [gd.CenterCrop(9), gd.Map(lambda sample, _rng: sample)]  # code of the user's ends prefetching with the epoch
    with gd.Loader(gd.open(tmp_path), ops, batch_size=len(KINDS) + 1, device="cpu") as loader:
        assert len(list(loader)) == 1
        assert loader.stats()["fallbacks"] == {
            "jpeg_by_libjpeg": len(["progressive", "rgb", "411", "CMYK", "stray bytes"])
        }


def test_a_turned_picture_must_be_sound_to_its_end(either_path):
    exif = Image.Exif()
    exif[0x0112] = 2
    data = encode(noise(64, 48, 3), "JPEG", exif=exif)
    assert np.array_equal(decoded(data, TOP_CORNER, exif=True), by_pillow(data)[:4, :-5:-1])
    with pytest.raises(DataError, match="premature end of data"):
        decoded(data[:-300] + b"\xff\xd9", TOP_CORNER, exif=True)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("MPO", "trailer")])
def test_a_truncated_jpeg_is_an_error_for_any_region(either_path, kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as many training scripts do
    data = jpeg_of(kind)
    for end in [*range(3, len(data), 97), len(data) - 2, len(data) - 1]:
        for region in (None, TOP_CORNER):
            with pytest.raises(DataError, match=r"row 0: the JPEG is truncated"):
                decoded(data[:end], region)


@pytest.mark.parametrize("kind", ["4:2:0", "progressive"])
def test_missing_rows_before_an_end_marker_are_an_error(either_path, kind):
    with pytest.raises(DataError, match="premature end of data"):
        decoded(jpeg_of(kind)[:-300] + b"\xff\xd9")


def test_a_picture_that_libjpeg_gives_up_on_is_blamed_and_harms_no_other(either_path):
    good = jpeg_of("4:2:0")
    bad = good.replace(b"\xff\xdb", b"\xff\xfe")  # its quantisation tables become comments
    pictures = Pictures(blobs_of(good, bad, good))
    with pytest.raises(DataError, match="row 1: the JPEG picture cannot be decoded"):
        regions_of(pictures, [2, 0, 1], [TOP_CORNER] * 3)
    assert np.array_equal(regions_of(pictures, [2], [TOP_CORNER])[0], by_pillow(good)[:4, :4])


def test_a_grey_mask_has_one_channel(either_path):
    expected = np.asarray(Image.open(io.BytesIO(jpeg_of("Gray"))))
    assert np.array_equal(decoded(jpeg_of("Gray"), (9, 9, 20, 30), mask=True), expected[9:29, 9:39, None])


def test_twelve_bits_are_refused():
    with pytest.raises(DataError, match="12-bit JPEG"):
        decoded(jpeg_of("444").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"))


def test_large_jpegs_without_seek_points_share_a_chunk():
    together, nbytes = Pictures(blobs_of(jpeg_of("CMYK"))).rows_together, 8 * 3000 * 4000 * 2
    assert chunks(8, nbytes, 2, together) == [slice(0, 4), slice(4, 8)]
    assert len(chunks(8, nbytes, 16, together)) == len(chunks(8, 10 * nbytes, 2, together)) == 8
