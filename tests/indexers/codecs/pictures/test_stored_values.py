"""The formats other than PNG and TIFF in which Pillow changes what is stored."""

import struct
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageFile

from indexers.base.errors import DataError
from tests.makers.decoding import by_pillow, decoded, encode, noise
from tests.makers.tiff import assert_regions


def up_to(white, channels):
    values = noise(30, 29, channels, dtype=np.uint16).astype(int) % (white + 1)
    return values.astype("u1" if white < 256 else "u2")


@pytest.mark.parametrize("white", [1, 20, 255, 256, 1023, 65535])
@pytest.mark.parametrize("kind", [2, 3, 5, 6])
def test_pgm_and_ppm(kind, white):
    values = up_to(white, 3 if kind % 3 == 0 else 1)
    body = " ".join(map(str, values.ravel())).encode() if kind < 4 else values.astype(f">u{values.itemsize}").tobytes()
    data = b"P%d\n# made by 7 hands\n29 30\n%d\n" % (kind, white) + body
    assert_regions(data, values, mask=True)
    assert_regions(data, by_pillow(data) if white < 256 else values)
    with pytest.raises(DataError, match="truncated"):
        decoded(data[:-9], (0, 0, 1, 1))


def test_pbm_and_pfm():
    bits, floats = up_to(1, 1), up_to(999, 3).astype("f4") / 7
    packed, text = np.packbits(bits[..., 0], axis=1).tobytes(), (bits + ord("0")).tobytes()
    for data in (b"P4 29 30\n" + packed, b"P1 29 30\n" + text):
        assert_regions(data, bits, mask=True)
        assert_regions(data, by_pillow(data))
    assert_regions(encode(floats[..., 0], "PPM"), floats[..., :1])
    assert_regions(b"PF\n29 30\n1.0\n" + floats[::-1].astype(">f4").tobytes(), floats)


def bmp_of(indices, bits, palette, downwards=False, runs=False):
    rows = indices if downwards else indices[::-1]
    if runs:
        pixels = b"".join(b"".join(bytes([1, index]) for index in row.ravel()) + b"\0\0" for row in rows) + b"\0\1"
    else:
        packed = np.packbits((rows >> np.arange(bits)[::-1] & 1).reshape(len(rows), -1), axis=1)
        pixels = np.pad(packed, ((0, 0), (0, -packed.shape[1] % 4))).tobytes()
    height, table = -len(rows) if downwards else len(rows), np.pad(palette[:, ::-1], ((0, 0), (0, 1))).tobytes()
    header = struct.pack("<IiiHHI12xI4x", 40, rows.shape[1], height, 1, bits, runs, len(palette))
    return b"BM" + struct.pack("<8xI", 54 + len(table)) + header + table + pixels


@pytest.mark.parametrize(
    ("bits", "greys", "options"),
    [
        (1, [255, 0], {}),
        (4, [0, 255], {}),
        (4, range(16), {}),
        (8, [0, 255], {"downwards": True}),
        (8, [0, 255], {"runs": True}),
        (8, [0], {}),
        (8, range(256), {}),
    ],
)
def test_a_bmp_with_a_grey_palette(bits, greys, options):
    indices, palette = up_to(len(greys) - 1, 1), np.uint8(greys)[:, None].repeat(3, 1)
    data = bmp_of(indices, bits, palette, **options)
    assert_regions(data, indices, mask=True)
    assert_regions(data, palette[indices[..., 0]])


@pytest.mark.parametrize("codec", ["jp2", "j2k"])
@pytest.mark.parametrize(
    ("dtype", "bits", "channels"),
    [("u1", 4, 1), ("u1", 5, 3), ("i1", 7, 1), ("u2", 9, 1), ("u2", 15, 1), ("i2", 12, 1), ("u2", 12, 3), ("u1", 8, 5)],
)
def test_jpeg_2000(codec, dtype, bits, channels):
    values = (up_to(2**bits - 1, channels).astype(int) - (2 ** (bits - 1) if dtype[0] == "i" else 0)).astype(dtype)
    data = imagecodecs.jpeg2k_encode(values.squeeze(), codecformat=codec, bitspersample=bits, planar=False)
    assert_regions(data, values, mask=True)
    assert_regions(data, by_pillow(data) if dtype == "u1" and channels < 4 else values)


@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_16_bit_sgi(channels, runs):
    values = up_to(65535, channels)
    rows = values[::-1].transpose(2, 0, 1).reshape(-1, 29)
    header = struct.pack(">HBB4H500x", 474, runs, 2, 2 if channels == 1 else 3, 29, 30, channels)
    if runs:
        rows = np.pad(rows, ((0, 0), (1, 1)), constant_values=(0x80 | 29, 0))
        header += np.array([512 + 8 * len(rows) + 62 * np.arange(len(rows)), [62] * len(rows)], ">u4").tobytes()
    assert_regions(header + rows.astype(">u2").tobytes(), values)


def test_a_deep_avif():
    values = up_to(1023, 3)
    assert_regions(imagecodecs.avif_encode(values, level=100, bitspersample=10, speed=10), values)


def test_sun_raster_masks():
    for bits in (1, 4):
        values = noise(30, 32, 1) >> (8 - bits)
        packed = np.packbits((values >> np.arange(bits)[::-1] & 1).reshape(30, -1), axis=1)
        assert_regions(struct.pack(">8I", 0x59A66A95, 32, 30, bits, 0, 1, 0, 0) + packed.tobytes(), values, mask=True)


def test_what_would_be_cut_is_refused(monkeypatch):
    ten_bits = bytearray(encode(noise(4, 4, 4), "DDS"))
    ten_bits[92:108] = struct.pack("<4I", 0x3FF, 0x3FF << 10, 0x3FF << 20, 3 << 30)
    deep_png = imagecodecs.png_encode(up_to(65535, 3))
    icon = struct.pack("<3H4B2H2I", 0, 1, 1, 29, 30, 0, 0, 1, 32, len(deep_png), 22) + deep_png
    psd = b"8BPS" + struct.pack(">H6xHIIHH", 1, 5, 4, 4, 8, 7) + bytes(14 + 80)
    deep_jp2 = imagecodecs.jpeg2k_encode(up_to(4095, 3))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    for data in (bytes(ten_bits), icon, psd, deep_jp2):
        with pytest.raises(DataError, match="read exactly"):
            decoded(data)


@pytest.mark.parametrize("format", ["BMP", "GIF", "JPEG2000", "PPM", "SGI", "TIFF"])
def test_a_picture_that_ends_early_is_never_filled_up(format, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(DataError, match="truncated"):
        decoded(encode(Image.fromarray(noise(30, 30, 3)), format)[:-200])
