"""The first indexes of archives, HDF5, Parquet and tables are used for good. containers/ is never made again."""

from pathlib import Path

import numpy as np
import pytest

import gpudata as gd
from tests.compatibility.fixtures import ramp, run, working_copy

PIXELS = [ramp((5, 6, 3), "uint8", start=n) for n in range(2)]
PICTURES = [{"image": pixels, "label": n} for n, pixels in enumerate(PIXELS)]
# By the file in containers/data: the options, and the samples.
SOURCES = {
    "shard-0.tar": ({}, [{"png": pixels, "cls": n, "txt": f"é {n}"} for n, pixels in enumerate(PIXELS)]),
    "folders.tar": ({}, PICTURES),
    "folders.zip": ({}, PICTURES),
    "chunks.h5": ({"rows": True}, PICTURES),
    "rows.parquet": ({}, PICTURES),
    "rows.fits": ({}, [{"n": n, "name": f"star {n}"} for n in range(2)]),
    "rows.csv": ({}, [{"n": n, "name": f"star {n}"} for n in range(2)]),
}


@pytest.fixture(autouse=True)
def copy(tmp_path):
    with working_copy(tmp_path / "containers", Path(__file__).with_name("containers")):
        yield


@pytest.mark.parametrize("name", SOURCES)
def test_an_index_is_used(name):
    options, samples = SOURCES[name]
    assert run("index", f"data/{name}", *(f"--{option}" for option in options))["scanned_files"] == 0
    np.testing.assert_equal(list(gd.open(f"data/{name}", **options)), samples)
