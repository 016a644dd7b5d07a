"""What release 0.2 added to `fixtures`, for stored-0.2/. Changing it changes the promise."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import gpudata as gd
from tests.compatibility.fixtures import STORED, drawn, numbered, of_every_kind, ordered, ramp, working_copy

STORED_0_2 = STORED.with_name("stored-0.2")
PIXELS = [ramp((5, 6, 3), "uint8", start=n) for n in range(2)]
RGBA = ramp((3, 4, 4), "uint8")
BANDS = ramp((3, 4, 5), "int16", start=-9)

_COPY_MTIME = 1_699_999_998  # by which gpudata knows that nobody has written to an expanded copy


@contextmanager
def working_copy_0_2(folder, original=STORED_0_2):
    """As `working_copy`, with the data of the first release too, and for the user whose id is in some names."""
    shutil.copytree(original, both := folder / "both")
    shutil.copytree(STORED / "data", both / "data", dirs_exist_ok=True)
    with working_copy(folder / "copy", both) as copy, mock.patch("os.geteuid", return_value=4321):
        for path in Path("cache").glob("expanded/*"):
            os.utime(path, (_COPY_MTIME, _COPY_MTIME))
        yield copy


_PICTURES = [{"image": pixels, "label": n} for n, pixels in enumerate(PIXELS)]
_MEMBERS = [{"png": pixels, "cls": n, "txt": f"é {n}"} for n, pixels in enumerate(PIXELS)]
_ROWS = [{"n": n, "name": f"star {n}"} for n in range(2)]

# By the path in data/: the options of gd.open, and the samples. A Zarr store has no index.
NEW_SOURCES = {
    "shard-0.tar": ({}, _MEMBERS),
    "gzip/shard-0.tar.gz": ({}, _MEMBERS),
    "folders.tar": ({}, _PICTURES),
    "folders.zip": ({}, _PICTURES),
    "chunks.h5": ({"rows": True}, _PICTURES),
    "rows.parquet": ({}, _PICTURES),
    "rows.fits": ({}, _ROWS),
    "rows.csv": ({}, _ROWS),
    "tiff": ({}, [{"image": BANDS}]),
}

ANNOTATIONS = ("coco.json", "labels")  # in data/scenes


def annotated(name, fields=("image", "boxes", "classes", "masks")):
    """Parsed annotations are stored under their absolute path, and this one is the same in every working folder."""
    return gd.open("data/scenes/images", list(fields), annotations=f"/proc/self/cwd/data/scenes/{name}")


def learning_loader(source):
    name, size = ("data", (1, 100)) if source == "wide-rice" else ("image", (10, 20))
    return gd.Loader(gd.open(f"data/{source}", name), [gd.CenterCrop(size)], batch_size=1, device="cpu")


def _with_objects():
    samples = [
        {
            "image": np.zeros((4, 5, 3), np.uint8),
            "boxes": np.tile(np.float32([0, 1, 3, 4]), (count, 1)),
            "masks": (ramp((2, 4, 5)) % levels).astype(np.uint8)[:count],
            "points": np.arange(12, dtype=np.float32).reshape(2, 2, 3)[:count],
        }
        for count, levels in [(2, 2), (0, 2), (1, 9)]
    ]
    objects = {"masks": gd.Mask(per="boxes"), "points": gd.KeyPoints(flip_pairs=[(0, 1)])}
    return gd.source(samples, {"image": gd.Image(axes="HWC"), "boxes": gd.Boxes(normalized=False)} | objects)


def _volumes():
    values = {"scan": [ramp((2, depth, 3, 4)) for depth in (2, 3)]}
    return gd.arrays(values, {"scan": gd.Image(axes="CDHW")})


def _labelled():
    return gd.open("data/folders.zip")


def _timed():
    return gd.open("data/timed")


# By the folder in exports/: the dataset, and the options.
EXPORTS = {
    "zarr": (of_every_kind, {"to": "zarr"}),
    "tfrecord-objects": (_with_objects, {"to": "tfrecord"}),
    "webdataset-objects": (_with_objects, {"to": "webdataset"}),
    "parquet-objects": (_with_objects, {"to": "parquet", "compress": "zstd"}),
    "webdataset-pictures": (_labelled, {"to": "webdataset", "compress": "gzip"}),
    **{f"{to}-volumes": (_volumes, {"to": to}) for to in ("tfrecord", "npy", "fits", "zarr")},
    "tfrecord-alpha": (lambda: gd.open("data/alpha"), {"to": "tfrecord", "decoded": True}),
    "images-tiff": (lambda: gd.open("data/tiff"), {"to": "images"}),
    "npy-timed": (_timed, {"to": "npy", "stack": True, "shard_size": 2}),
}


def _of_bytes(*ops):
    images = (ramp((3, 4, 4, 3), "int64") * 37 % 251).astype(np.uint8)
    return lambda: gd.Loader(gd.arrays({"image": images}, {"image": gd.Image(axes="HWC")}), ops, batch_size=2, seed=7)


def _of_boxes(*ops):
    values = {"image": np.ones((3, 40, 60, 3), np.float32), "boxes": [np.float32([[10, 5, 50, 30]])] * 3}
    fields = {"image": gd.Image(), "boxes": gd.Boxes(normalized=False, max_count=1)}
    return lambda: gd.Loader(gd.arrays(values, fields), [*ops, gd.Resize((2, 2))], batch_size=2, seed=7)


def _of_volumes():
    values = {"image": ramp((3, 4, 5, 6)), "mask": (ramp((3, 4, 5, 6)) % 50 == 0).astype(np.uint8)}
    dataset = gd.arrays(values, {"image": gd.Image(axes="DHW"), "mask": gd.Mask(axes="DHW")})
    return gd.Loader(dataset, [gd.RandomCrop((2, 2, 2), around="mask", p=0.5), gd.RandomDepthFlip()], batch_size=2)


def _of_a_part(**options):
    return lambda: gd.Loader(numbered().select(["label", "number"]).split(0.7, seed=3, **options)[0], batch_size=2)


_FLIPS = [gd.RandomHorizontalFlip(1), gd.RandomVerticalFlip(1)]

# By the key in states.json. Together they have each new order, and each new op whose draws are gpudata's own.
LOADERS = {
    "shuffle": ordered(shuffle=True),
    "repeats": lambda: gd.Loader(numbered()[:8], [gd.RandomCrop(1)], batch_size=4, shuffle=True, repeats=2),
    "groups": _of_a_part(by="number"),
    "strata": _of_a_part(stratify="label"),
    "archive": lambda: gd.Loader(_labelled(), [gd.RandomCrop(2)], batch_size=1, shuffle=True),
    "choices": drawn(gd.CenterCrop(2), gd.RandomApply([gd.RandomChoice(_FLIPS)]), gd.RandomGrayscale(0.5)),
    "views": drawn(gd.Views({"big": (1, [gd.RandomCrop(2)]), "small": (2, [gd.RandomCrop(1)])})),
    "degrading": drawn(gd.CenterCrop(2), gd.GaussianBlur(3), gd.GaussianNoise(), gd.RandomGamma((0.5, 2))),
    "tones": _of_bytes(gd.RandomInvert(), gd.RandomSolarize(100), gd.RandomPosterize(3), gd.RandomEqualize()),
    "statistics": _of_bytes(gd.RandomPosterize(1, p=1), gd.RandomAutocontrast(), gd.RandomAdjustSharpness(2)),
    "RandAugment": _of_bytes(gd.RandAugment()),
    "timm": _of_bytes(gd.RandAugment(magnitude_std=0.5, space="timm")),
    "TrivialAugmentWide": _of_bytes(gd.TrivialAugmentWide()),
    "AutoAugment": _of_bytes(gd.AutoAugment()),
    "zooming": _of_boxes(gd.RandomZoomOut(), gd.RandomIoUCrop()),
    "scaling": _of_boxes(gd.RandomShortestSize([20, 30]), gd.Pad(4), gd.ScaleJitter(32), gd.Pad(4)),
    "volumes": _of_volumes,
}
