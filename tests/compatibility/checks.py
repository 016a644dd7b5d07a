"""What the tests of each release's stored files check alike. The working folder is a copy of those files."""

import io
import json
from itertools import chain
from pathlib import Path

import numpy as np
from astropy.io import fits
from PIL import Image

from tests.compatibility.fixtures import CLASSES, ramp, run


def stored(name):
    return json.loads(Path(name).read_text())


def by_other_readers(source):
    paths = sorted(path for path in Path("data", source).rglob("*") if path.is_file())
    match source:
        case "tfrecord":
            jpegs = [b"\xff\xd8\xff" + rest for path in paths for rest in path.read_bytes().split(b"\xff\xd8\xff")[1:]]
            images = [np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in jpegs]
            return [
                {"image": image, "label": n, "vector": np.float32([n, 0.5]), "tensor": ramp((2, 2), start=n)}
                for n, image in enumerate(images)
            ]
        case "pictures":
            return [{"image": np.asarray(Image.open(path)), "label": CLASSES.index(path.parent.name)} for path in paths]
        case "npz":
            return [dict(np.load(path)) for path in paths]
    return [{"data": np.load(path) if source == "npy" else fits.getdata(path)} for path in paths]


def assert_same_passes(found, recorded):
    """Orders are whole numbers, and so are exact. Resampled floats may be rounded otherwise on another CPU."""
    assert [[list(batch) for batch in one] for one in found] == [[list(batch) for batch in one] for one in recorded]
    for batch, expected in zip(chain(*found), chain(*recorded), strict=True):
        for name in expected:
            np.testing.assert_allclose(np.float64(batch[name]), np.float64(expected[name]), 0, 1e-4, strict=True)


def assert_same_dataset(found, expected):
    assert list(found.fields) == list(expected.fields)
    for field, was in zip(found.fields.values(), expected.fields.values(), strict=True):
        for member in ("kind", "dtype", "axes", "classes", "labels", "max_count", "per", "flip_pairs"):
            assert getattr(field, member) == getattr(was, member)
    np.testing.assert_equal(list(found), list(expected))


def assert_compared_with_report():
    old = stored("report.json")
    comparison = run("bench", "--config", "config.toml", "--threads", 2, "--compare", "report.json")["comparison"]
    rates = {rung["name"]: rung for rung in old["rungs"][1:]} | {"step": old["step"]["real"]}
    assert {rate["name"]: rate["old_samples_per_s"] for rate in comparison["rates"]} == {
        name: rate["samples_per_s"] for name, rate in rates.items()
    }
    assert comparison["differences"]["threads"] == [1, 2]
    assert comparison["differences"].keys().isdisjoint(["ops", "batch_size", "samples", "step_ms"])
