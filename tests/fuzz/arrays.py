"""Fuzz targets for npy and npz files, FITS headers and Rice tiles."""

import io
import os
import re
import struct
import zlib
from unittest import mock

import numpy as np

from indexers.base.axes import CHW
from indexers.contract import Arrays
from indexers.formats import fits, npy
from tests.fuzz.driver import Target
from tests.makers.arrays import assert_crop, column, crops, open_files
from tests.makers.fits import compressed, noise, plain, tile_spans

SMALL_LIMITS = {"GPUDATA_MAX_PIXELS": "1e6", "GPUDATA_MAX_EXPANDED_BYTES": "1e7"}


def read_everything(module, data, folder, **options):
    """Whatever loads must give the same values by region."""
    path = folder / "mutant"
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    with mock.patch.dict(os.environ, SMALL_LIMITS):
        table = open_files(module, [path], salvage=len(data) % 2 == 0, **options)
    for index in {0, len(table) - 1} if len(table) else ():
        for name, feature in table.features.items():
            arrays = column(table, name, [index])
            if feature.kind == "image":
                pixels = arrays.pixels(CHW)
                height, width = pixels.sizes[0].tolist()
                region = (height // 3, width // 4, (height + 1) // 2, (width + 1) // 2)
                crops(pixels, [0], [region])  # first, since a region may be readable where the whole is not
                assert_crop(table, index, arrays.load()[0], region, name=name)
            elif isinstance(arrays, Arrays):  # a table's columns are read already
                arrays.load()
    table.check_sums(0)
    return table


def run_npy(data, folder):
    table = read_everything(npy, data, folder)
    if all(feature.shape for feature in table.features.values()):
        read_everything(npy, data, folder, rows=True)


def run_fits(data, folder):
    table = read_everything(fits, data, folder)
    for name in ("header", "header/OBJECT", "header/EXPTIME", "header/NAXIS1", "header/ESO DET"):
        if table.feature(name):
            column(table, name)
    read_everything(fits, data, folder, hdu=-1, rows=True)


def npy_seeds():
    records = np.zeros(3, [("a", ">i2", (2,)), (("title", "b"), [("c", "S3"), ("d", "<M8[s]")])])
    arrays = [noise((4, 5), "f4"), noise((2, 3, 4), ">i2").T, np.float64(3), np.array(["ab", "c"]), records]
    for array, version in zip(arrays, [(1, 0), (2, 0), (1, 0), (3, 0), (1, 0)], strict=True):
        np.lib.format.write_array(stream := io.BytesIO(), np.asarray(array), version)
        yield stream.getvalue()
    for save in (np.savez, np.savez_compressed):
        save(stream := io.BytesIO(), x=noise((3, 2, 4), "u1").T, y=np.arange(4), z=np.arange(2))
        yield stream.getvalue()


def repair_npy(data):
    """Mend the header's length, or the CRCs of an archive's stored members."""
    if data.startswith(b"\x93NUMPY\1") and 10 < (end := data.find(b"\n", 10) + 1) < 2**16:
        return data[:8] + struct.pack("<H", end - 10) + data[10:]
    data = bytearray(data)
    for found in re.finditer(rb"PK\x01\x02.{6}\0\0.{34}", bytes(data), re.DOTALL):
        size, local = struct.unpack("<20xI18xI", found[0])
        if (start := data.find(b"\x93NUMPY", local)) >= 0:
            struct.pack_into("<I", data, found.start() + 16, zlib.crc32(data[start : start + size]))
    return bytes(data)


def squeeze(data):
    """Take out the runs of blanks and padding, so that mutations land where they matter."""
    return re.sub(rb" {4,255}|\0{64,255}", lambda run: b"\xfe\xfd" + run[0][:1] + bytes([len(run[0])]), data)


def stretch(data):
    return re.sub(rb"\xfe\xfd([ \0])(.)", lambda run: run[1] * run[2][0], data, flags=re.DOTALL)


def header_seeds():
    cards = [("OBJECT", "x" * 90), ("EXPTIME", 1.5), ("HIERARCH ESO DET", True), ("DATASUM", "0")]
    yield plain(np.zeros((3, 4), "i2"), ("BSCALE", 0.5), ("BZERO", 3), ("BLANK", 7), *cards)
    yield plain(noise((2, 3, 4), "f4")) + plain(noise((3, 5), "i8"), ("BZERO", 2**63), name="SCI")
    yield compressed(noise((6, 9), "u2"), primary=cards[:3], checksum=True)
    yield compressed(noise((2, 6, 9), "f4"), tile_shape=(1, 3, 5), quantize_method=1, dither_seed=1)
    yield compressed(noise((2, 2, 3, 4), "i2"), tile_shape=(2, 1, 2, 3))
    yield compressed(noise((4, 9), "f8"), codec="GZIP_2", quantize_level=0)
    for codec in ("PLIO_1", "HCOMPRESS_1"):
        yield compressed(noise((8, 9), "u1"), codec=codec)


def rice_images():
    floats = noise((4, 70), "f4")
    floats[0], floats[1, :3] = 2.5, (0, np.nan, 0)
    jumpy = np.repeat([[0], [1], [30], [2**31]], 70, 1) * noise((4, 70), "f8", 1)
    jumpy[1, 40] = 5000
    return [
        compressed(noise((4, 70), "u1", 3)),
        compressed(noise((4, 70), "i2", 3000), ("BSCALE", 2.0), ("BLANK", 0), tile_shape=(3, 40)),
        compressed(jumpy.astype(np.int64).astype("i4")),
        compressed(noise((3, 4, 20), "i4", 10), tile_shape=(2, 3, 9)),
        compressed(floats, quantize_method=2, dither_seed=9999),
        compressed(noise((4, 70), "f8"), quantize_method=-1),
    ]


def rice_target():
    """Only the table and the heap are mutated. The first byte picks the header that goes before them."""
    files = []

    def seeds():
        for number, data in enumerate(rice_images()):
            start = tile_spans(data)[1]
            files.append((data[:start], len(data) - start))
            yield bytes([number]) + data[start:].rstrip(b"\0")

    def run(data, folder):
        header, nbytes = files[data[0] % len(files) if data else 0]
        for rows in (False, True):
            read_everything(fits, header + data[1:].ljust(nbytes, b"\0"), folder, rows=rows)

    return Target(seeds, run)


TARGETS = {
    "npy": Target(npy_seeds, run_npy, repair_npy),
    "fits": Target(lambda: list(map(squeeze, header_seeds())), lambda data, folder: run_fits(stretch(data), folder)),
    "rice": rice_target(),
}
