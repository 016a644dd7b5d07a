"""Batches from any device as NumPy arrays, and a little data in each format."""

import io

import numpy as np
from PIL import Image

import gpudata as gd
from tests.makers import fits
from tests.makers.tfrecord import example, write_shard


def on_host(value):
    if isinstance(value, dict):
        return {name: on_host(one) for name, one in value.items()}
    if isinstance(value, list):
        return [on_host(one) for one in value]
    return value.get() if hasattr(value, "get") else value


def load(dataset, ops=(), *, device, fallbacks=None, **options):
    """An epoch's batches. The device must be the one asked for, and have left no other work than `fallbacks`."""
    options = {"batch_size": options.get("batch_size") or len(dataset), "threads": 1, "prefetch": 1} | options
    with gd.Loader(dataset, ops, device=device, **options) as loader:
        batches = list(loader)
        assert loader.device.startswith(device)
        assert set(loader.stats()["fallbacks"]) == set(fallbacks or () if device != "cpu" else ())
    images = [batch[name] for batch in batches for name in batch if name == "image"]
    assert all(isinstance(one[0], np.ndarray) == (device == "cpu") for one in images if len(one))
    return [on_host(batch) for batch in batches]


def assert_alike(found, expected, tolerance=0):
    """Whole numbers may round the other way where there is a tolerance."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair, tolerance)
    elif not isinstance(expected, np.ndarray):
        assert found == expected
    else:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if not tolerance or expected.dtype.kind in "bOSUM":
            np.testing.assert_array_equal(found, expected)
        else:
            scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
            allowed = 1 if expected.dtype.kind in "iu" else tolerance * scale
            np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=0, atol=allowed)


def assert_as_on_cpu(dataset, ops=(), *, device, tolerance=0, **options):
    found = load(dataset, ops, device=device, **options)
    assert_alike(found, load(dataset, ops, device="cpu", **options | {"decode": "cpu"}), tolerance)
    return found


def picture(number, format="JPEG", mode="RGB", **options):
    """Smooth, so that JPEG decoders agree on it, and of a size of its own."""
    y, x = np.mgrid[: 40 + 3 * number, : 70 - 2 * number]
    pixels = np.dstack([128 + 100 * np.sin(wave + number) for wave in (y / 7, x / 9, (x - y) / 11)]).astype(np.uint8)
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def grainy_picture(number):
    """A JPEG with bytes enough for the seek points that loaders learn."""
    pixels = np.random.default_rng(number).integers(256, size=(48 + number, 150, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=100, subsampling=number % 3)
    return file.getvalue()


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def shard_of(folder, pictures, **options):
    records = [example({"image": data, "label": label}) for label, data in enumerate(pictures)]
    return gd.open(write_shard(folder / "train.tfrecord", records), **options)


def files_of(folder, contents, suffix=".fits"):
    for number, content in enumerate(contents):
        (folder / f"{number:02}{suffix}").write_bytes(content)
    return gd.open(folder, {"image": "data"})


def rice_files(folder, count=4):
    images = [fits.noise((24, 30), np.int16, seed=seed) for seed in range(count)]
    return files_of(folder, map(fits.compressed, images)), images
