"""What every contestant is given, and what it gives back."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

THREADS = 2

PICTURES = "imagenet/*.tfrecord"
LARGE, LARGE_SIZE = "12mp", (3000, 4000)  # a data folder of its own, with PICTURES of a camera's size
TAR_PICTURES, TAR_OF_MEMBERS, MEMBERS = "webdataset/*.tar", "index/members-0.tar", 200_000
PICTURE, LABEL = "image/encoded", "image/class/label"
PICTURE_BATCH, SIDE, RESIZED_SIDE = 64, 224, 256
AREAS, ASPECTS = (0.08, 1.0), (3 / 4, 4 / 3)
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
SETTLING_EPOCHS, LATER_EPOCHS = 5, 20  # for measuring memory

ERASING = 0.1  # the probability, in the ResNet-50 V2 recipe
VIEWS_BATCH = 16
VIEWS = {"big": (2, 224, (0.32, 1.0)), "small": (8, 96, (0.05, 0.32))}  # DINO's: count, side and shares of the area
JITTER, BLUR = (0.4, 0.4, 0.2, 0.1), (9, (0.1, 2.0))

PARTS, PART_SIDE, PART_BATCH = ("a", "b", "c"), 512, 8
NPY_HEADER_BYTES = 128

STAMP, STAMP_BATCH, STAMP_MOSAICS, SOURCES = 64, 64, 3, 20_000
TILE, TILE_OVERLAP, TILE_BATCH = 256, 32, 16

VOLUME_PARTS, VOLUME_SIDE, VOLUME_CROP, VOLUME_BATCH = ("image", "mask"), 192, 128, 2

CHUNKED = {"hdf5": "chunked/fields.h5", "zarr": "chunked/fields.zarr"}
CHUNKED_SHAPE, CHUNK_SHAPE, CHUNKED_BATCH = (48, 1024, 1024), (1, 256, 256), (16, 256, 256)

PARQUET, ROWS_A_GROUP = "parquet", 100
LABELLED, JOINED = "labelled", 300_000
TABLES, JOINED_NAMES = "tables", (100_000, 1_000_000)

RECORD_BATCH = 4096
LARGE_RECORDS, SMALL_RECORDS = "index/big.tfrecord", "index/small.tfrecord"
MILLION, TEN_MILLION = "scale/1m", "scale/10m"

Batches = Iterator[Sequence[Any]]  # endless; a batch's first member is an array with a row for each sample
Figures = dict[str, float]
Trial = Callable[[], Figures]  # one round of a contestant that is not a loader


@dataclass(frozen=True)
class FitsSet:
    side: int
    crop: int
    batch_size: int
    dtype: str
    hdu: int

    def batch_shape(self, cropped: bool) -> tuple[int, int, int]:
        side = self.crop if cropped else self.side
        return self.batch_size, side, side


FITS_SETS = {
    "fits_f32": FitsSet(1024, 256, 8, "float32", hdu=0),
    "fits_i16": FitsSet(1024, 256, 8, "float32", hdu=0),
    "fits_rice": FitsSet(4096, 512, 1, "int32", hdu=1),
}


@dataclass(frozen=True)
class Folders:
    """`scratch` starts empty and belongs to one contestant."""

    data: Path
    scratch: Path

    def files(self, pattern: str) -> list[str]:
        return sorted(map(str, self.data.glob(pattern)))

    def shuffle_buffer(self) -> int:
        """For peers that read pictures in order. Large ones would take gigabytes, and a smaller buffer is no slower."""
        return 100 if self.data.name == LARGE else 1000

    def catalogue(self) -> list[tuple[str, int, int]]:
        """The mosaic, y and x of each source."""
        paths, generator = self.files("fits_rice/*")[:STAMP_MOSAICS], random.Random(0)
        places = range(STAMP, FITS_SETS["fits_rice"].side - STAMP)
        return [(generator.choice(paths), generator.choice(places), generator.choice(places)) for _ in range(SOURCES)]

    def triples(self) -> list[tuple[str, ...]]:
        return list(zip(*(self.files(f"npy/{part}/*") for part in PARTS), strict=True))

    def volumes(self, part: str) -> list[str]:
        return self.files(f"volumes/{part}/*")


def photographs(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix.lower() in (".jpg", ".jpeg"))


def link_copies(paths: Iterable[Path], copies: int, folder: Path) -> Path:
    """A new folder in which each file has so many names, which makes a long epoch of little data."""
    folder.mkdir()
    for copy, path in product(range(copies), paths):
        (folder / f"{copy}_{path.name}").symlink_to(path.absolute())
    return folder


def shuffled(count: int, seed: int = 0) -> Iterator[int]:
    """Indices without end, in a new order each epoch."""
    generator = random.Random(seed)
    while True:
        yield from generator.sample(range(count), count)
