"""An export to WebDataset, as it was first written, opens for good. webdataset/ is never made again."""

from pathlib import Path

import numpy as np

import gpudata as gd


def test_a_stored_export_opens():
    expected = [
        {"label": n, "caption": f"é {n}", "raw": bytes([n]), "tags": ["a"] * (n + 1), "vector": np.float32([n, 0.5])}
        for n in range(2)
    ]
    np.testing.assert_equal(list(gd.open(Path(__file__).with_name("webdataset"))), expected)
