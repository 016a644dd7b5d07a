"""A few large records are indexed in Python, to the index that compiled code would make."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from indexers.formats.tfrecord import wire
from tests.makers.shards import catalog_of
from tests.makers.tfrecord import example, record, sequence_example, write_shard


def payloads():
    rng, picture = np.random.default_rng(0), io.BytesIO()
    Image.fromarray(rng.integers(0, 256, (150, 150, 3), np.uint8)).save(picture, "JPEG")
    stills = [example({"image": picture.getvalue(), "ids": rng.integers(-9, 999, n), "x": 0.5}) for n in range(1, 9)]
    return [*stills, sequence_example({"x": 1.5}, {"frames": [bytes(20_000), b"a"], "sizes": [[1, 2], [3]]})]


@pytest.mark.parametrize("steps", [3, 10_000])
@pytest.mark.parametrize("flipped", [None, 2, 100])
def test_the_index_does_not_depend_on_who_parses(tmp_path, monkeypatch, steps, flipped):
    records = [bytearray(record(payload)) for payload in payloads() + [example({"small": 1})] * 40 + payloads()]
    if flipped:
        records[5][flipped] ^= 1
    (tmp_path / "shard").write_bytes(b"".join(records))

    def scanned(steps):
        monkeypatch.setattr(wire, "ALLOWANCE", wire.Allowance(steps))
        catalog, damage = catalog_of(tmp_path / "shard", salvage=True)
        return catalog.layouts, catalog.numbers.tolist(), list(map(str, damage))

    assert scanned(steps) == scanned(0)


def test_opening_large_records_does_not_import_numba(tmp_path):
    shard = write_shard(tmp_path / "shard.tfrecord", payloads())
    program = "import sys, gpudata; print(len(gpudata.open(sys.argv[1])), 'numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, shard], text=True).split() == ["9", "False"]
