"""Pictures that are read in part, or a band at a time."""

import pickle

import numpy as np
import pytest
from PIL import Image

import gpudata as gd
from gpudata.datasets.base import Reading
from gpudata.datasets.columns import raster_as_array
from indexers.base.arena import Arena
from indexers.codecs.pictures import column, readers, tiff_pages
from indexers.codecs.pictures.column import Pictures
from tests.makers.decoding import blobs_of, decoded, encode, noise
from tests.makers.pictures import png_of
from tests.makers.tiff import with_bands, written

GREY, COLOUR = noise(1100, 1000, 1), noise(37, 45, 3)
TURNED = Image.Exif()
TURNED[0x0112] = 6


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("tiled.tif", lambda: with_bands(GREY, tile=(64, 64))),
        ("strips.tif", lambda: with_bands(GREY, rowsperstrip=16, compression="zlib")),
        ("plain.TIFF", lambda: with_bands(GREY)),
        ("a.pgm", lambda: encode(GREY[..., 0], "PPM")),
        ("a.bmp", lambda: encode(GREY[..., 0], "BMP")),
    ],
)
def test_a_crop_of_a_large_file_reads_little_of_it(name, make, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(data := make())
    monkeypatch.setenv("GPUDATA_MAX_RECORD_BYTES", "1MB")
    ds, reading = gd.open(tmp_path, {"image": gd.Mask()}), Reading()
    pixels = ds.read(np.array([0]), ["image"], reading)["image"]
    (stored,) = pixels.read(np.array([0]), np.array([[500, 600, 40, 50]]), arena := Arena())
    assert np.array_equal(
        raster_as_array(stored.decode(arena).table[0].tolist(), (40, 50, 1), pixels.dtype), GREY[500:540, 600:650]
    )
    assert 0 < reading.nbytes + stored.nbytes < len(data) / 10
    as_bytes = ds.select({"image": gd.Value()})
    with pytest.raises(gd.DataError, match="GPUDATA_MAX_RECORD_BYTES"):
        as_bytes[0]
    monkeypatch.delenv("GPUDATA_MAX_RECORD_BYTES")
    assert as_bytes[0]["image"] == data


def test_large_and_small_files_share_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_SMALLEST_LARGE", 1000)
    monkeypatch.setattr(readers, "_SMALLEST_LARGE_OF_ANY_NAME", 1000)
    files = [encode(COLOUR, format) for format in ("TIFF", "JPEG", "PNG", "WEBP")]
    files.insert(1, encode(COLOUR * 0, "PNG"))
    for number, data in enumerate(files):
        (tmp_path / f"{number}.png").write_bytes(data)
    ds = gd.open(tmp_path)
    for variant in (ds, pickle.loads(pickle.dumps(ds)), ds.cache("1MB")):
        with gd.Loader(variant, [gd.CenterCrop((17, 25))], batch_size=5, threads=1) as loader:
            assert np.array_equal(next(iter(loader))["image"], [decoded(data, (10, 10, 17, 25)) for data in files])
    (tmp_path / "0.png").write_bytes(files[0] + b"more")
    with pytest.raises(gd.DataError, match=r"0\.png.* changed"):
        ds[0]


@pytest.mark.parametrize(
    "data",
    [
        encode(COLOUR, "JPEG"),
        encode(COLOUR, "JPEG", progressive=True),
        encode(COLOUR, "JPEG", exif=TURNED),
        encode(COLOUR, "PNG"),
        encode(COLOUR, "PNG", exif=TURNED),
        encode(COLOUR, "WEBP"),
        encode(COLOUR, "BMP"),
        png_of(COLOUR, 2, 8, interlaced=True),
        with_bands(COLOUR, tile=(16, 16)),
        with_bands(COLOUR, True, compression="zlib", rowsperstrip=20),
        with_bands(COLOUR, compression="lzw", rowsperstrip=3, extratags=[(274, "H", 1, 7)]),
        written(COLOUR.transpose(2, 0, 1), photometric="minisblack", metadata={"axes": "CYX"}),
    ],
    ids=lambda _: "",
)
def test_bands_make_up_the_picture(data, monkeypatch):
    monkeypatch.setattr(column, "_JPEG_BAND_BYTES", 2 * 5 * 45 * 3)
    monkeypatch.setattr(column, "_TURNED_AT_ONCE", 1000)
    monkeypatch.setattr(tiff_pages, "_TALL_BYTES", 100)
    whole = decoded(data, exif=True)
    bands = Pictures(blobs_of(data), exif=True).bands(0, 5)
    for top, rasters in zip(range(0, len(whole), 5), bands, strict=True):
        expected = whole[top : top + 5]
        assert np.array_equal(raster_as_array(rasters.table[0].tolist(), expected.shape, whole.dtype), expected)
