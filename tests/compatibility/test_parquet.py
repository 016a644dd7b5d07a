"""An export to Parquet, as it was first written, opens for good. parquet/ is never made again."""

from pathlib import Path

import numpy as np

import gpudata as gd


def test_a_stored_export_opens():
    dataset = gd.open(Path(__file__).with_name("parquet"))
    expected = [
        {"image": np.full((2, 3, 3), n), "label": n, "tags": ["é"] * n, "raw": bytes([n]), "grid": np.eye(n + 1)}
        for n in range(2)
    ]
    np.testing.assert_equal(list(dataset), expected)
    assert (dataset.fields["label"].classes, dataset.fields["label"].dtype) == (("a", "b"), "uint8")
