"""Hugging Face's `datasets` reads what `gd.export` writes, and gpudata reads what it writes."""

import datasets
import numpy as np
from PIL import Image

import gpudata as gd
from tests.makers.batches import noise
from tests.makers.exports import pets


def test_datasets_reads_an_export(tmp_path):
    pictures = pets(tmp_path / "pets")
    values = gd.arrays({"name": [f"00{n}" for n in range(6)], "depth": noise((6, 2, 3), np.float32)})
    source = gd.join({"pet": pictures, "about": values}, on="position")
    gd.export(source, tmp_path / "out", to="parquet", shard_size=4)
    found = datasets.load_dataset(str(tmp_path / "out"), split="train", cache_dir=str(tmp_path / "cache"))
    assert found.features["pet/label"].names == ["cat", "dog"]
    for row, sample in zip(found, source, strict=True):
        np.testing.assert_equal({name: np.asarray(value) for name, value in row.items()}, sample)


def test_what_datasets_wrote_is_read(tmp_path):
    pixels, masks, cubes = noise((5, 8, 9, 3)), noise((5, 8, 9)) % 4, noise((5, 2, 4, 6), np.float32)
    kinds = datasets.ClassLabel(names=["ear", "eye"])
    features = {
        "image": datasets.Image(),
        "annotation": datasets.Image(),
        "label": datasets.ClassLabel(names=["dog", "cat"]),
        "cube": datasets.Array3D((2, 4, 6), "float32"),
        "objects": datasets.Sequence({"bbox": datasets.Sequence(datasets.Value("float32"), 4), "kind": kinds}),
        "parts": [{"kind": kinds, "note": datasets.Value("string")}],
    }
    columns = {
        "image": list(map(Image.fromarray, pixels)),
        "annotation": list(map(Image.fromarray, masks)),
        "label": [0, 1, 1, 0, -1],
        "cube": cubes,
        "objects": [{"bbox": [[1, 2, 3, 4]] * n, "kind": [1] * n} for n in range(5)],
        "parts": [[{"kind": 0, "note": "a"}] * n for n in range(5)],
    }
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(tmp_path / "a.parquet", batch_size=2)
    dataset = gd.open(tmp_path / "a.parquet")
    assert {name: field.classes for name, field in dataset.fields.items() if field.classes} == {
        "label": ("dog", "cat"),
        "objects/kind": ("ear", "eye"),
        "parts/kind": ("ear", "eye"),
    }
    assert [dataset.fields[name].shape for name in ("cube", "objects/bbox")] == [(2, 4, 6), (None, 4)]
    for n, sample in enumerate(dataset):
        found = [sample[name] for name in ("image", "label", "cube", "objects/bbox", "parts/note")]
        np.testing.assert_equal(
            found, [pixels[n], columns["label"][n], cubes[n], np.tile([1, 2, 3, 4], (n, 1)), ["a"] * n]
        )
    np.testing.assert_array_equal(dataset.select({"annotation": gd.Mask()})[3]["annotation"], masks[3])
