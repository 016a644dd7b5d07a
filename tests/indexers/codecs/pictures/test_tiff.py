import io
import itertools
import struct
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from indexers.base.errors import DataError
from indexers.codecs.pictures import tiff_pages
from indexers.codecs.pictures.headers import extras_of
from tests.makers.decoding import by_pillow, decoded, encode, noise
from tests.makers.tiff import assert_regions, values_of, with_bands, written

DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
COLOUR = Image.fromarray(noise(37, 45, 4))


def with_tag(data, code, value):
    stream = io.BytesIO(data)
    with tifffile.TiffFile(stream) as tiff:
        tiff.pages.first.tags[code].overwrite(value)
    return stream.getvalue()


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_bands_order_and_layout_give_the_stored_values(dtype):
    layouts = itertools.product("<>", (False, True), ({"rowsperstrip": 8}, {"tile": (16, 16)}))
    codecs = itertools.cycle([(None, False), ("zlib", True), ("lzw", True), ("packbits", False), ("lzw", False)])
    for (order, planar, cut), bands in itertools.product(layouts, (1, 5)):
        values, (compression, predictor) = values_of(dtype, 37, 45, bands), next(codecs)
        options = {"compression": compression, "predictor": predictor and dtype[1] != "8", "bigtiff": planar}
        assert_regions(with_bands(values, planar, byteorder=order, **cut, **options), values, mask=bands == 1)


@pytest.mark.parametrize("compression", ["zstd", "lzma", "lerc", "jpeg2000", "png"])
def test_further_codecs(compression):
    values = values_of("u2", 37, 45, 2)
    assert_regions(with_bands(values, True, compression=compression, tile=(16, 16)), values)


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 10, 12, 14])
def test_samples_that_fill_no_whole_bytes(bits):
    values = (noise(37, 45, 1, dtype=np.uint16) >> (16 - bits)).astype("u1" if bits < 8 else "u2")
    data = with_bands(values.astype(bool) if bits == 1 else values, bitspersample=bits, rowsperstrip=8)
    assert_regions(data, values, mask=True)
    if bits in (1, 2, 4):
        assert_regions(data, by_pillow(data))


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *itertools.product(("1", "L", "LA", "P", "RGB", "RGBA", "CMYK"), (None, "tiff_lzw")),
        *itertools.product(("L", "RGB", "YCbCr", "CMYK"), ("jpeg",)),
        *itertools.product(("1",), ("tiff_ccitt", "group3", "group4")),
        ("YCbCr", "tiff_lzw"),
        ("LAB", None),
    ],
)
def test_ordinary_pictures_give_pillows_rgb(mode, compression):
    data = encode(COLOUR.convert("RGB").convert(mode), "TIFF", compression=compression, strip_size=1000)
    assert_regions(data, np.asarray(Image.open(io.BytesIO(data)).convert("RGB")))


@pytest.mark.parametrize(
    ("bands", "options"),
    [
        (3, {"photometric": "rgb", "compression": "jpeg", "tile": (16, 16)}),
        (3, {"photometric": "rgb", "planar": True, "compression": "zlib"}),
        (4, {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
        (1, {"photometric": "miniswhite"}),
    ],
)
def test_so_do_those_of_other_writers(bands, options):
    data = with_bands(noise(37, 45, bands), **options)
    assert_regions(data, by_pillow(data))


def test_bits_may_be_stored_low_first():
    data = encode(COLOUR.convert("1"), "TIFF", compression="group4", tiffinfo={266: 2})
    assert_regions(data, by_pillow(encode(COLOUR.convert("1"), "PNG")))


def test_a_fourth_band_is_kept_unless_it_is_alpha():
    values = noise(37, 45, 4)
    assert_regions(with_bands(values, photometric="rgb", extrasamples=["unspecified"]), values)
    assert_regions(with_bands(values, photometric="rgb", extrasamples=["unassalpha"]), values[..., :3])


def test_masks_are_not_inverted():
    values = noise(37, 45, 1)
    assert_regions(with_bands(values, photometric="miniswhite"), values, mask=True)
    assert_regions(with_bands(values > 99, photometric="miniswhite"), (values > 99).view("u1"), mask=True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_its_own_orientation_is_always_applied(orientation):
    data = with_bands(noise(37, 45, 1), rowsperstrip=8, compression="zlib", extratags=[(274, "H", 1, orientation)])
    assert_regions(data, by_pillow(data))
    assert_regions(data, by_pillow(data), exif=True)


def test_pages_that_are_channels_or_rows_make_one_picture():
    values = values_of("u2", 37, 45, 5)
    planes = values.transpose(2, 0, 1)
    in_time = np.stack([planes, planes // 2])
    for data in (
        written(values),
        written(planes),
        written(values, metadata={"axes": "YXC"}),
        written(planes, metadata={"axes": "CYX"}, compression="zlib"),
        written(planes, ome=True, metadata={"axes": "CYX"}),
        written(in_time, imagej=True, metadata={"axes": "TCYX"}),
        written(in_time.swapaxes(0, 1), ome=True, metadata={"axes": "CZYX"}),
    ):
        assert_regions(data, values)
    assert not extras_of(written(values), False).frames
    assert extras_of(written(planes, metadata={"axes": "TYX"}), False).frames
    assert_regions(written(planes, metadata={"axes": "TYX"}), values[..., :1])


@pytest.mark.parametrize("axes", ["CYX", "YXC"])
def test_many_bands_are_read_once_their_axis_is_named(axes):
    values = values_of("u2", 37, 45, 50)
    assert_regions(written(values if axes == "YXC" else values.transpose(2, 0, 1), metadata={"axes": axes}), values)


def test_a_page_that_does_not_say_what_zero_stands_for_is_not_inverted():
    values = noise(37, 45, 1)
    data = with_bands(values).replace(struct.pack("<HHI", 262, 3, 1), struct.pack("<HHI", 263, 3, 1))
    assert_regions(data, values.repeat(3, axis=2))


def test_tiles_that_a_geotiff_leaves_out_hold_its_value_for_no_data():
    tiles = iter([np.ones((32, 32), "i2"), None])
    data = written(tiles, shape=(32, 64), dtype="i2", tile=(32, 32), extratags=[(42113, "s", 0, "-9")])
    assert_regions(data, np.repeat(np.int16([1, -9]), 32)[None, :, None].repeat(32, 0))


def test_only_the_tiles_under_a_region_are_decoded():
    values = values_of("u2", 32, 32, 1)
    data = with_bands(values, tile=(16, 16), compression="zlib")[:-40] + bytes(40)
    assert np.array_equal(decoded(data, (0, 0, 32, 16)), values[:, :16])
    with pytest.raises(DataError, match="TIFF picture cannot be decoded"):
        decoded(data, (16, 16, 1, 1))


@pytest.mark.parametrize("planar", [False, True])
def test_tall_and_wide_strips(planar, monkeypatch):
    monkeypatch.setattr(tiff_pages, "_TALL_BYTES", 100)
    monkeypatch.setattr(tiff_pages, "_WORTH_SKIPPING", 1)
    values = values_of("u2", 37, 45, 2)
    assert_regions(with_bands(values, planar, rowsperstrip=20), values)
    assert_regions(data := with_bands(values, planar, rowsperstrip=20, compression="zlib", predictor=True), values)
    with pytest.raises(DataError, match="do not inflate"):
        decoded(data[:-1] + bytes([data[-1] ^ 1]), (20, 0, 1, 1))


PLAIN, DEFLATED, JPEG = (with_bands(noise(8, 8, 1), compression=name) for name in (None, "zlib", "jpeg"))


def with_unreadable_sample_format():
    data = bytearray(with_bands(values_of("f4", 8, 8, 3)))
    at = data.index(struct.pack("<HHI", 339, 3, 3))
    data[at + 8 : at + 12] = struct.pack("<I", 10**6)
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (PLAIN[:-1], "truncated"),
        (DEFLATED[:-1], "truncated"),
        (encode(COLOUR, "TIFF", compression="tiff_lzw")[:500], "truncated"),
        (with_tag(PLAIN, 257, 9), "lists 1 of its 2 strips"),
        (with_tag(with_tag(PLAIN, 257, 9), 278, 9), "end before its last row"),
        (with_tag(with_tag(DEFLATED, 257, 9), 278, 9), "cannot be decoded"),
        (with_tag(with_tag(JPEG, 257, 9), 278, 9), "end before its last row"),
        (with_tag(JPEG, 279, 360), "truncated"),
        (with_tag(encode(COLOUR.convert("YCbCr"), "TIFF"), 530, (2, 2)), "subsampled"),
        (with_tag(DEFLATED, 279, 0), "never written"),
        (with_tag(DEFLATED, 259, 54321), "unknown compression"),
        (with_unreadable_sample_format(), "tag 339"),
        (written(np.zeros((8, 8), "c8")), "not supported"),
        (written(np.zeros((2, 16, 16), "u2"), volumetric=True, tile=(2, 16, 16)), "volume"),
        (written(np.zeros((30, 30, 20), "u2")), "frames or bands"),
        (written(np.zeros((20, 20, 50), "u2")), "frames or bands"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_exactly_is_refused(data, cause, caplog):
    with pytest.raises(DataError, match=cause):
        decoded(data)
    assert not caplog.records


WITHOUT_IMAGECODECS = """
import pathlib, sys
sys.modules["imagecodecs"] = None
import numpy as np
from indexers.base.errors import BadPicture
from indexers.codecs.pictures.readers import InMemory
for path in pathlib.Path(sys.argv[1]).glob("*.tif"):
    try:
        reader = InMemory(path.read_bytes()).open()
        np.save(path.with_suffix(".npy"), reader.read((0, 0, reader.height, reader.width), False))
    except BadPicture as error:
        print(path.stem, error, error.advice)
"""


def test_only_rare_codecs_need_imagecodecs(tmp_path):
    floats, deep = values_of("f4", 37, 45, 5), values_of("u2", 37, 45, 1) >> 4
    ordinary = {name: encode(COLOUR.convert("RGB"), "TIFF", compression=name) for name in ("tiff_lzw", "jpeg", "zstd")}
    ordinary["fax"] = encode(COLOUR.convert("1"), "TIFF", compression="group4")
    ordinary["tiled"] = with_bands(noise(37, 45, 3), photometric="rgb", compression="jpeg", tile=(16, 16))
    files = {name: (data, by_pillow(data)) for name, data in ordinary.items()}
    files["floats"] = with_bands(floats, compression="lzw", predictor=True, byteorder=">"), floats
    files["packed"] = with_bands(deep, bitspersample=12), deep
    for name, (data, _) in files.items():
        (tmp_path / f"{name}.tif").write_bytes(data)
    (tmp_path / "rare.tif").write_bytes(with_bands(floats, compression="lerc"))
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_IMAGECODECS, tmp_path], text=True)
    (line,) = printed.splitlines()
    assert line.startswith("rare ")
    assert "LERC" in line
    assert "gpudata[tiff]" in line
    assert "pip install 'imagecodecs" in line
    for name, (_, values) in files.items():
        assert np.array_equal(np.load(tmp_path / f"{name}.npy"), values), name
