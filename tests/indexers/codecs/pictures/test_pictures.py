import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, features

from indexers.base.errors import DataError
from indexers.codecs.pictures.column import Pictures, read_facts
from indexers.codecs.pictures.headers import describe_picture, header_in, read_header
from tests.makers.decoding import blobs_of, by_pillow, decoded, encode, noise, regions_of

COLOUR = Image.fromarray(noise(16, 20, 4))
PNG = encode(COLOUR, "PNG")


def png_of(rows, width, depth, colour_type):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBB3x", width, len(rows), depth, colour_type)
    pixels = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND")


def tiff_of(pixels, order, deflate):
    body = pixels.astype(f"{order}u2").tobytes()
    body = zlib.compress(body) if deflate else body
    height, width, channels = pixels.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 110, 277: channels, 279: len(body)}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    return (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 8) + entries + bytes(4) + body


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *(("PNG", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        *(("TIFF", mode) for mode in ("1", "L", "P", "RGBA", "CMYK")),
        *((format, "RGB") for format in ("GIF", "BMP", "WEBP", "JPEG2000", "PPM", "QOI", "PCX", "SGI", "DDS", "ICO")),
        *([("AVIF", "RGB")] if features.check("avif") else []),
    ],
)
def test_eight_bit_pictures_give_pillows_rgb(format, mode):
    data = encode(COLOUR.convert(mode), format)
    feature = describe_picture(data)
    assert (feature.kind, feature.dtype, feature.shape) == ("picture", np.uint8, (None, None, 3))
    assert np.array_equal(decoded(data), by_pillow(data))
    assert np.array_equal(decoded(data, (2, 3, 4, 5)), by_pillow(data)[2:6, 3:8])


@pytest.mark.parametrize(("channels", "colour_type"), [(1, 0), (2, 4), (3, 2), (4, 6)])
def test_a_sixteen_bit_png_keeps_its_values_and_channels(channels, colour_type):
    pixels = noise(5, 7, channels, dtype=np.uint16)
    data = png_of(pixels.astype(">u2"), 7, 16, colour_type)
    assert (describe_picture(data).dtype, describe_picture(data).shape) == (np.uint16, (None, None, channels))
    assert np.array_equal(decoded(data, (1, 2, 3, 4)), pixels[1:4, 2:6])


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
def test_a_sixteen_bit_colour_tiff_keeps_its_values(order, deflate):
    pixels = noise(5, 7, 3, dtype=np.uint16)
    assert np.array_equal(decoded(tiff_of(pixels, order, deflate)), pixels)


@pytest.mark.parametrize(("format", "dtype"), [("TIFF", "u2"), ("TIFF", "i4"), ("TIFF", "f4"), ("PPM", "u2")])
def test_deep_grey_keeps_its_values(format, dtype):
    pixels = noise(5, 7, dtype=np.uint16).astype(dtype)
    found = decoded(encode(pixels, format))
    assert found.dtype == dtype
    assert np.array_equal(found[..., 0], pixels)


def test_masks_keep_their_stored_values():
    indices = noise(5, 8) % 4
    palette = Image.fromarray(indices, "P")
    palette.putpalette(noise(12).tobytes())
    nibbles = indices[:, ::2] << 4 | indices[:, 1::2]
    for data in (encode(palette, "PNG", transparency=b"\0\x80"), encode(indices, "PNG"), png_of(nibbles, 8, 4, 0)):
        assert np.array_equal(decoded(data, mask=True), indices[..., None])
    assert np.array_equal(decoded(encode(indices > 1, "PNG"), mask=True)[..., 0], indices // 2)
    assert np.array_equal(decoded(PNG, mask=True), by_pillow(PNG))


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize(("format", "order"), [("JPEG", "<"), ("JPEG", ">"), ("PNG", ">")])
def test_the_exif_orientation_is_applied_on_request(format, order, orientation):
    exif = Image.Exif()
    exif.endian = order
    exif.update({0x010F: "maker", 0x0112: orientation})
    data = encode(noise(20, 30, 3), format, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert np.array_equal(decoded(data), by_pillow(data))
    assert np.array_equal(decoded(data, exif=True), upright)
    assert np.array_equal(decoded(data, (1, 2, 3, 4), exif=True), upright[1:4, 2:6])


def test_a_column_may_mix_encodings():
    items = [encode(noise(9, 11, 3), "JPEG"), PNG, encode(noise(12, 10), "JPEG", progressive=True)]
    pictures = Pictures(blobs_of(*items))
    assert pictures.sizes.tolist() == [[9, 11], [16, 20], [12, 10]]
    rows, boxes = [2, 0, 1, 0], [(1, 2, 3, 4)] * 4
    for row, pixels in zip(rows, regions_of(pictures, rows, boxes), strict=True):
        assert np.array_equal(pixels, by_pillow(items[row])[1:4, 2:6])
    parts = pictures.read(np.array(rows), np.array(boxes), None)
    assert [(part.codec, part.picks.tolist(), part.nbytes) for part in parts] == [("jpeg", [0, 1, 3], 0), ("", [2], 0)]


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (None, "missing"),
        (b"", "empty"),
        (b"\x1b[2Jtext", "no picture"),
        (encode(noise(2, 2, dtype=np.uint16), "PNG"), "uint16 with 1 channel.*uint8 with 3"),
        (PNG[:16] + b"\1" + PNG[17:], "header is damaged"),
    ],
)
def test_an_odd_row_is_blamed(item, cause):
    with pytest.raises(DataError, match=f"row 0: .*{cause}"):
        Pictures(blobs_of(item, PNG, PNG))


def test_a_picture_alone_is_held_to_the_expected_kind():
    deep, expected = encode(noise(2, 2, dtype=np.uint16), "PNG"), (np.dtype("uint8"), 3)
    assert Pictures(blobs_of(PNG), expected=expected).channels == 3
    with pytest.raises(DataError, match=r"row 0: the picture is uint16"):
        Pictures(blobs_of(deep), expected=expected)


def test_a_damaged_png_is_an_error(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(DataError, match="PNG is truncated"):
        decoded(PNG[:-100])
    with pytest.raises(DataError, match="fails its checksum"):
        decoded(PNG[:-30] + bytes([PNG[-30] ^ 1]) + PNG[-29:])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "GIF"])
def test_our_limit_on_pixels_is_the_only_one(format, monkeypatch):
    data = encode(noise(20, 30), format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert decoded(data).shape == (20, 30, 3)
    assert Image.MAX_IMAGE_PIXELS == 10
    monkeypatch.setenv("GPUDATA_MAX_PIXELS", "599")
    with pytest.raises(DataError, match=r"row 1: 600 pixels .* GPUDATA_MAX_PIXELS"):
        Pictures(blobs_of(encode(noise(1, 1), "PNG"), data))


@pytest.mark.parametrize("data", [b"", b"BMW cars", b"P1 is a name", b"GIF89a", b"\xff\xd8\xff\0\0", bytes(100)])
def test_only_pictures_are_described(data):
    assert describe_picture(data) is None


@pytest.mark.parametrize("mask", [False, True])
def test_compiled_code_reads_the_headers_that_python_reads(mask, monkeypatch):
    colour, grey = noise(300, 17, 3), noise(9, 260)
    plain = encode(colour, "JPEG", comment=b"\xff\xc0 is no frame here")
    items = [
        plain,
        encode(grey, "JPEG"),
        encode(colour, "JPEG", progressive=True),
        PNG,
        plain[:2] + b"\xff" + plain[2:],
    ]
    items.append(encode(Image.fromarray(colour).convert("CMYK"), "JPEG"))
    expected, left = [read_header(item, mask) for item in items], []
    monkeypatch.setattr(
        "indexers.codecs.pictures.column.read_header", lambda *given: left.append(1) or read_header(*given)
    )
    assert list(map(header_in, read_facts(blobs_of(*items, *items), mask, False))) == 2 * expected
    assert len(left) == 4
