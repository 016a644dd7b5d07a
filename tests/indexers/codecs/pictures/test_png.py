import tracemalloc

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from indexers.base.errors import DataError
from indexers.codecs.pictures import png
from tests.makers.decoding import by_pillow, decoded, encode, noise
from tests.makers.pictures import chunk, png_of

SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
KINDS = [(0, 1), (0, 2), (0, 4), (3, 1), (3, 4), (3, 8), *((kind, bits) for kind in (0, 2, 4, 6) for bits in (8, 16))]


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize(("kind", "bits"), KINDS)
def test_every_kind_filter_and_region(kind, bits, interlaced, monkeypatch):
    monkeypatch.setattr(png, "PIECE_BYTES", 50)
    rng = np.random.default_rng(bits)
    for height, width in [(1, 1), (3, 2), (19, 21)]:
        values = noise(height, width, SAMPLES[kind], dtype=np.uint16) >> (16 - bits)
        data = png_of(values, kind, bits, interlaced)
        stored = values if bits == 16 else values[..., : 3 if SAMPLES[kind] > 2 else 1]
        assert np.array_equal(decoded(data, mask=True), stored)
        shown = values if bits == 16 else by_pillow(data)
        for _ in range(4):
            (top, bottom), (left, right) = (np.sort(rng.choice(side + 1, 2, replace=False)) for side in (height, width))
            assert np.array_equal(decoded(data, (top, left, bottom - top, right - left)), shown[top:bottom, left:right])


def test_a_large_profile_or_text_does_no_harm():
    values, text = noise(5, 7, 3), PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * 2**21, zip=True)
    exif = Image.Exif()
    exif[0x0112] = 3
    data = encode(values, "PNG", icc_profile=bytes(2**21), pnginfo=text, exif=exif)
    assert np.array_equal(decoded(data), values)
    assert np.array_equal(decoded(data, exif=True), values[::-1, ::-1])


def test_the_orientation_may_follow_the_pixels_or_stand_in_text():
    values, exif = noise(5, 7, 3), Image.Exif()
    exif[0x0112] = 3
    late = png_of(values, 2, 8, after=chunk(b"eXIf", exif.tobytes()[6:]))
    xmp = png_of(values, 2, 8, before=chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="3"/>'))
    for data in (late, xmp):
        assert np.array_equal(decoded(data, exif=True), values[::-1, ::-1])


@pytest.mark.parametrize("interlaced", [False, True])
def test_missing_rows_are_damage_wherever_the_crop_lies(interlaced):
    data = png_of(np.zeros((10, 8, 1), np.uint8), 0, 8, interlaced, height=11)
    with pytest.raises(DataError, match="pixels end before its last row"):
        decoded(data, (0, 0, 1, 1))


def test_a_crop_takes_no_memory_for_the_rest():
    data = encode(Image.new("L", (4000, 4000), 7), "PNG", compress_level=1)
    decoded(encode(noise(2, 2), "PNG"))
    tracemalloc.start()
    try:
        assert (decoded(data, (3900, 3900, 100, 100)) == 7).all()
        assert tracemalloc.get_traced_memory()[1] < 4000 * 4000 / 2
    finally:
        tracemalloc.stop()
