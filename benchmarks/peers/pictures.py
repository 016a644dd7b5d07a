"""For peers that have no TFRecord reader or crop of their own."""

import math
import os
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import workloads as w

# Normalising a whole row at once is much faster than broadcasting over three channels.
ROW_SCALE = np.tile(1 / np.array(w.STD, np.float32), w.SIDE)
ROW_SHIFT = -np.tile(np.array(w.MEAN, np.float32), w.SIDE) * ROW_SCALE

Box = tuple[int, int, int, int]  # top, left, height, width


def central_box(height: int, width: int, share: float = w.SIDE / w.RESIZED_SIDE) -> Box:
    """The pixels that resizing and then cropping keeps, so that one resampling of them does both."""
    side = max(1, round(share * min(height, width)))
    return (height - side) // 2, (width - side) // 2, side, side


def random_box(height: int, width: int) -> Box:
    for _ in range(10):
        area, aspect = height * width * random.uniform(*w.AREAS), math.exp(random.uniform(*map(math.log, w.ASPECTS)))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return random.randint(0, height - rows), random.randint(0, width - columns), rows, columns
    return central_box(height, width, 1)


class Jpegs:
    """A JPEG and its label by index. Examples are parsed once, up front, so that a sample costs a single read."""

    def __init__(self, folders: w.Folders) -> None:
        self._places: list[tuple[int, int, int, int]] = []
        for path in folders.files(w.PICTURES):
            shard, descriptor = Path(path).read_bytes(), os.open(path, os.O_RDONLY)
            for line in Path(path).with_suffix(".idx").read_text().splitlines():
                start, size = map(int, line.split())
                features = _features(shard[start + 12 : start + size - 4])
                jpeg, label = features[w.PICTURE], _varint(features[w.LABEL], 0)[0]
                self._places.append((descriptor, len(jpeg), shard.index(jpeg, start), label))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        descriptor, size, offset, label = self._places[index]
        return os.pread(descriptor, size, offset), label


def _features(example: bytes) -> dict[str, bytes]:
    """The first string, or the packed numbers, of each feature."""
    entries = map(_parts, _parts(next(_parts(example))))
    return {name.decode(): next(_parts(next(_parts(feature)))) for name, feature in entries}


def _parts(message: bytes) -> Iterator[bytes]:
    """The fields of a protocol buffer in which each has a one-byte tag and a length."""
    end = 0
    while end < len(message):
        size, start = _varint(message, end + 1)
        end = start + size
        yield message[start:end]


def _varint(message: bytes, start: int) -> tuple[int, int]:
    end = next(place for place in range(start, len(message)) if message[place] < 128) + 1
    return sum((byte & 127) << 7 * number for number, byte in enumerate(message[start:end])), end
