"""Indexes of version 1, which called the pictures of a shard whatever Pillow displays them as."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

import gpudata as gd
from gpudata.datasets.files import opened_sources
from indexers.index import cache
from tests.makers.batches import noise, one_batch
from tests.makers.tfrecord import example, write_shard


def ppm(values):
    return b"P6 %d %d 65535\n" % values.shape[1::-1] + values.astype(">u2").tobytes()


def tiff(values):
    tifffile.imwrite(file := io.BytesIO(), values, photometric="rgb", extrasamples=["unspecified"])
    return file.getvalue()


def png(values):
    Image.fromarray(values).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def make_version_1(index):
    """Rewrite the index of one shard as that version stored it, with uint8 RGB pictures."""
    entries = cache.decode(np.fromfile(index, np.uint8))
    entries["shard"].kind.layout["features"][0][-1] = ["picture", "uint8", [None, None, 3]]
    header, text, rows, numbers = cache.encode(entries)
    body = b"".join([text, np.asarray(rows)[:, :5].tobytes(), numbers])
    index.write_bytes(header[:8] + struct.pack("<II", 1, zlib.crc32(body)) + header[16:] + body)


@pytest.mark.parametrize(
    ("encode", "values", "scanned"),
    [(ppm, noise((4, 6, 3), np.uint16) * 200, 1), (tiff, noise((4, 6, 4)), 1), (png, noise((4, 6, 3)), 0)],
)
def test_only_an_index_that_is_wrong_about_its_pictures_is_made_again(encode, values, scanned, tmp_path):
    shard = write_shard(tmp_path / "data" / "shard", [example({"image": encode(values)})] * 3)
    gd.open(shard, index_dir=tmp_path / "cache")
    make_version_1(next((tmp_path / "cache").rglob("*.index")))
    dataset = gd.open(shard, index_dir=tmp_path / "cache")
    assert opened_sources(dataset)[0].scanned == scanned
    np.testing.assert_array_equal(one_batch(dataset)["image"], np.stack([values] * 3), strict=True)
    assert opened_sources(gd.open(shard, index_dir=tmp_path / "cache"))[0].scanned == 0
