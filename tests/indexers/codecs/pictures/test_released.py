"""Exports whose pictures an earlier version described as Pillow displays them."""

import json

import numpy as np
import pytest

import gpudata as gd
from tests.makers.tiff import values_of, with_bands


@pytest.mark.parametrize("to", ["tfrecord", "images"])
def test_they_give_the_stored_values(to, tmp_path):
    values = values_of("i2", 4, 6, 5)
    (tmp_path / "a.tif").write_bytes(with_bands(values, planar=True))
    gd.export(gd.open(tmp_path / "a.tif"), tmp_path / "out", to=to)
    path = tmp_path / "out" / "gpudata-export.json"
    manifest = json.loads(path.read_text())
    manifest["fields"]["image"]["field"] |= {"dtype": "<i4", "shape": [4, 6, 1]}
    del manifest["shows_stored_types"]
    path.write_text(json.dumps(manifest))
    with gd.Loader(gd.open(tmp_path / "out"), batch_size=1) as loader:
        np.testing.assert_array_equal(next(iter(loader))["image"], values[np.newaxis], strict=True)
