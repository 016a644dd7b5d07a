"""What the script that made the fixtures and the tests that open them share. Changing it changes the promise."""

import json
import os
import shutil
import warnings
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
from click.testing import CliRunner

import gpudata as gd
from gpudata_cli.main import main

STORED = Path(__file__).with_name("stored")
SOURCES = ("tfrecord", "npy", "npz", "fits", "rice", "pictures")  # the folders in stored/data
CLASSES = ("cat", "dog")

_MTIME_NS = 1_700_000_000 * 10**9


def run(*arguments, code=0):
    """What `gpudata ... --json` prints."""
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


@contextmanager
def working_copy(folder, original=STORED):
    """Work in a copy of the fixtures whose files seem to lie, unchanged, where they were indexed.

    Indexes and seek points are tied to real paths and times, which git does not keep and no call can set. So the
    system's answers are adapted, and no stored byte is.
    """
    shutil.copytree(original, folder)
    real_stat, real_path, data = os.stat, os.path.realpath, os.path.realpath(folder / "data")
    for path in Path(data).rglob("*"):
        os.utime(path, ns=(_MTIME_NS, _MTIME_NS))

    def stat(*arguments, **options):
        status = real_stat(*arguments, **options)
        kind, (members, by_name) = status.__reduce__()
        return kind(members, by_name | {"st_ctime_ns": _MTIME_NS}) if status.st_mtime_ns == _MTIME_NS else status

    def realpath(path, **options):
        found = real_path(path, **options)
        return "/fixture" + found.removeprefix(data) if str(found).startswith(data) else found

    with (
        chdir(folder),
        mock.patch("os.stat", stat),
        mock.patch("os.path.realpath", realpath),
        mock.patch.dict(os.environ, GPUDATA_INDEX_DIR=str(folder / "cache")),
    ):
        yield folder


def ramp(shape, dtype="float32", start=0):
    return (start + np.arange(np.prod(shape))).reshape(shape).astype(dtype)


def of_every_kind():
    values = {
        "image": [ramp((2, 3), start=0.5), ramp((3, 2), start=-4)],
        "mask": [ramp((2, 3), "uint8"), ramp((3, 2), "uint8")],
        "boxes": [ramp((1, 4)) / 2, ramp((2, 4)) / 4],
        "classes": [np.int64([7]), np.int64([8, 9])],
        "name": ["née", ""],
        "blob": [b"\0\xff", b"x"],
    }
    boxes = gd.Boxes(normalized=False, labels="classes", max_count=3)
    return gd.arrays(values, {name: name for name in values} | {"image": gd.Image(), "mask": gd.Mask(), "boxes": boxes})


def _with_headers():
    return gd.open("data/fits", {"data": "data", "exptime": "header/EXPTIME"})[:1]


# By the folder in stored/exports: the dataset, and the options. Together they have each layout.
EXPORTS = {
    "tfrecord": (of_every_kind, {"to": "tfrecord", "shard_size": 1}),
    "tfrecord-copied": (lambda: gd.open("data/tfrecord")[1:], {"to": "tfrecord", "compress": "gzip"}),
    "npy": (_with_headers, {"to": "npy"}),
    "npy-stacked": (of_every_kind, {"to": "npy", "stack": True}),
    "fits": (_with_headers, {"to": "fits", "compress": "rice"}),
    "images": (lambda: gd.open("data/pictures")[1:], {"to": "images"}),
}


def numbered():
    values = {"image": ramp((11, 5, 6, 3)) / 1000, "label": np.arange(11) % 3, "number": np.arange(11)}
    return gd.arrays(values, {"image": gd.Image(), "label": "label", "number": "number"})


def ordered(**options):
    return lambda: gd.Loader(numbered().select(["label", "number"]), batch_size=3, seed=7, **options)


def drawn(*ops):
    return lambda: gd.Loader(numbered()[:6], ops, batch_size=3, shuffle=True, seed=7)


def _of_files(source, fields=None):
    return lambda: gd.Loader(gd.open(f"data/{source}", fields), [gd.RandomCrop(2)], batch_size=1, shuffle=True)


def _of_a_stream():
    return gd.Loader(gd.stream(lambda: range(11), repeatable=True), batch_size=3, shuffle_buffer=4)


def _of_a_random_join():
    numbers = numbered().select("number")
    return gd.Loader(gd.join({"a": numbers.split(0.7, seed=3)[0], "b": numbers[:5]}, on="random"), batch_size=3)


# By the key in stored/states.json. Together they have each order, and each op whose draws are gpudata's own.
LOADERS = {
    "shuffle": ordered(shuffle=True),
    "shard": ordered(shuffle=True, shard=(1, 2), last_batch="pad"),
    "repeat": ordered(shuffle=True, steps_per_epoch=3, repeat=True, last_batch="drop"),
    "weights": ordered(weights="number"),
    "balance": ordered(balance="label"),
    "shuffle_block": ordered(shuffle_block=2),
    "stream": _of_a_stream,
    "random join": _of_a_random_join,
    "crops": drawn(gd.RandomCrop(3), gd.RandomHorizontalFlip(), gd.RandomVerticalFlip(), gd.RandomRot90()),
    "patches": drawn(gd.RandomCrop(2, patches=2)),
    "resizing": drawn(gd.RandomResizedCrop(3)),
    "turning": drawn(gd.RandomRotation(40, "bilinear"), gd.CenterCrop(2)),
    "affine": drawn(gd.RandomAffine(20, (0.2, 0.2), (0.8, 1.2), 10, "bilinear"), gd.CenterCrop(2)),
    "colour": drawn(gd.CenterCrop(3), gd.ColorJitter(0.3, 0.3, 0.3, 0.1), gd.RandomErasing(0.8)),
    "tfrecord": _of_files("tfrecord", ["image", "label"]),
    "rice": _of_files("rice"),
}


def two_passes(loader):
    """As JSON data."""
    with loader:
        return [[{name: array.tolist() for name, array in batch.items()} for batch in loader] for _ in range(2)]
