"""Exports of version 1, made here as exports/manifest.py describes them. Every later release must open these."""

import json

import numpy as np
import pytest
from astropy.io import fits
from crc32c import crc32c
from PIL import Image

import gpudata as gd
from tests.makers.tfrecord import example, tensor, write_shard

IMAGES = [np.arange(6, dtype=np.uint8).reshape(2, 3), np.arange(4, dtype=np.uint8).reshape(4, 1)]
PLAIN = {"frames": None, "encoded": False, "classes": None, "of": None, "labels": [], "max_count": None}
IMAGE = PLAIN | {"kind": "image", "dtype": "|u1", "shape": [None, None], "axes": "HW"}
LABEL = PLAIN | {"kind": "value", "dtype": "<i2", "shape": [], "axes": None, "classes": ["cat", "dog"]}


def describe(folder, form, layout, storages, files, labels=()):
    listed = [[path, len(data := (folder / path).read_bytes()), crc32c(data), *rest] for path, *rest in files]
    part = {"samples": 2, "files": listed, "shapes": {"x": [None, None], "y": []}, "labels": labels}
    (folder / "gpudata-parts.jsonl").write_text(line := json.dumps(part | {"skipped": [], "warnings": []}) + "\n")
    fields = {
        name: {"field": field, "folder": "", "feature": None, "headers": False} | storage
        for name, field, storage in zip("xy", (IMAGE, LABEL), storages, strict=True)
    }
    counts = {"samples": 2, "skipped": 0, "files": len(files), "bytes": sum(file[1] for file in listed)}
    manifest = {"version": 1, "format": form, "layout": layout, **counts, "fields": fields, "lossy": [], "recipe": {}}
    manifest |= {"parts": {"count": 1, "crc32c": crc32c(line.encode())}, "fingerprint": ""}
    (folder / "gpudata-export.json").write_text(json.dumps(manifest))


def shards(folder):
    write_shard(folder / "s", [example({"x": tensor(image), "y": 1 - n}) for n, image in enumerate(IMAGES)])
    storages = [
        {"encoding": encoding, "feature": {"key": key, "stepped": False, "list": kind, "shape": []}}
        for key, encoding, kind in [("x", "tensor", "bytes"), ("y", "list", "int64")]
    ]
    describe(folder, "tfrecord", "shards", storages, [("s", "data", None)])


def stacks(folder, shapes=((2, 3), (4, 1))):
    np.save(folder / "x/s.npy", np.concatenate(IMAGES, axis=None))
    np.save(folder / "x/s.shapes.npy", np.int64(shapes))
    np.save(folder / "y/s.npy", np.int16([1, 0]))
    files = [("x/s.npy", "data", "x"), ("x/s.shapes.npy", "shapes", "x"), ("y/s.npy", "data", "y")]
    describe(folder, "npy", "stacks", [{"encoding": "array", "folder": name} for name in "xy"], files)


def arrays(folder, form="npy", save=np.save, shape=(), encoding="array"):
    for name, image, label in zip("ba", IMAGES, (1, 0), strict=True):
        save(folder / f"x/{name}.{form}", image)
        save(folder / f"y/{name}.{form}", np.full(shape, label, np.int16))
    files = [(f"{field}/{name}.{form}", "data", field) for field in "xy" for name in "ba"]
    describe(
        folder, form, "files", [{"encoding": "array", "folder": "x"}, {"encoding": encoding, "folder": "y"}], files
    )


def fits_files(folder):
    arrays(folder, "fits", fits.writeto, (1,), "scalar")


def pictures(folder):
    for path, image in zip(paths := ["y/b.png", "x/a.png"], IMAGES, strict=True):
        Image.fromarray(image).save(folder / path)
    storages = [{"encoding": "picture"}, {"encoding": "folder"}]
    describe(folder, "images", "files", storages, [(path, "data", "x") for path in paths], [1, 0])


@pytest.fixture
def folder(tmp_path):
    for name in "xy":
        (tmp_path / name).mkdir()
    return tmp_path


@pytest.mark.parametrize("make", [shards, stacks, arrays, fits_files, pictures])
def test_each_layout_opens(folder, make):
    make(folder)
    found = gd.open(folder)
    assert found.fields == {
        "x": gd.Field("image", np.dtype("u1"), (None, None), axes="HW"),
        "y": gd.Field("value", np.dtype("i2"), (), classes=("cat", "dog")),
    }
    assert [(one["x"].tolist(), one["y"], one["y"].dtype) for one in found] == [
        (IMAGES[0].tolist(), 1, np.int16),
        (IMAGES[1].tolist(), 0, np.int16),
    ]


@pytest.mark.parametrize("shapes", [[[2, 3], [4, 2]], [[-2, -3], [4, 1]], [[2**32, 2**32], [5, 2]], [[10, 1]]])
def test_shapes_that_do_not_add_up_are_refused(folder, shapes):
    stacks(folder, shapes)
    with pytest.raises(gd.DataError, match=r"x/s\.(shapes\.)?npy"):
        gd.open(folder)


def test_the_files_of_several_fields_are_never_taken_for_samples(folder):
    arrays(folder)
    for source, options in [([folder, folder], {}), (folder, {"rows": True})]:
        with pytest.raises(ValueError, match="Open it alone"):
            gd.open(source, **options)
