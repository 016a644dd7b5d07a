"""File names. Whatever comes from the data stays inside the export, and no two samples get one name."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.keys import SUFFIX
from gpudata.loading.order import Picks

_UNSAFE = re.compile(r"[/\\\x00-\x1f\x7f]|^\.|^$|^(?=gpudata-)", re.IGNORECASE)
_LONGEST = 200  # bytes, which leaves room for numbers and a suffix
_AT_ONCE = 2**17


def safe(name: str) -> str:
    """One visible step of a path."""
    name = _UNSAFE.sub("_", name)
    return name if name.isascii() and len(name) <= _LONGEST else _shortened(name)


def _shortened(name: str) -> str:
    return name.encode(errors="replace")[:_LONGEST].decode(errors="ignore")


def _folded(name: str) -> str:
    """As a file system that ignores case and accents' spelling sees it."""
    return unicodedata.normalize("NFD", name).casefold()


def distinct_folders(names: Sequence[str]) -> list[str]:
    """A folder for each name. If two would be the same, all begin with their number."""
    folders = [safe(name) for name in names]
    if len(set(map(_folded, folders))) == len(folders):
        return folders
    return [f"{number:0{len(str(len(names) - 1))}}-{folder}" for number, folder in enumerate(folders)]


@dataclass(frozen=True)
class Names:
    """Samples are called as their files under `root` are, without the suffix; with no `root`, by their position.

    digits: of the position, or 0 if names are distinct without it. epoch_digits: 0 for a single epoch.
    """

    root: str | None
    digits: int
    epoch_digits: int

    @classmethod
    def for_export(cls, dataset: Dataset, length: int, epochs: int) -> "Names":
        root = _root(dataset)
        names = cls(root, max(len(str(length - 1)), 6), len(str(epochs - 1)) if epochs > 1 else 0)
        if root is None or length > len(dataset):
            return names
        keys = np.empty(len(dataset), np.int64)
        for first in range(0, len(dataset), _AT_ONCE):
            paths = dataset.places(np.arange(first, min(first + _AT_ONCE, len(dataset)))).paths
            keys[first : first + _AT_ONCE] = [hash(_folded(names._stem(path))) for path in paths]
        keys.sort()
        return names if (keys[1:] == keys[:-1]).any() else cls(root, 0, names.epoch_digits)

    def of(self, dataset: Dataset, picks: Picks) -> list[str]:
        numbers = [f"{position:0{self.digits}}" for position in picks.positions.tolist()]
        epoch = f"-epoch{picks.epoch:0{self.epoch_digits}}" if self.epoch_digits else ""
        if self.root is None:
            return [number + epoch for number in numbers]
        reading = Reading(epoch=picks.epoch)
        stems = (self._stem(dataset.origin(index, None, reading).path or "") for index in picks.indices.tolist())
        return [stem + f"-{number}" * bool(self.digits) + epoch for stem, number in zip(stems, numbers, strict=True)]

    def _stem(self, path: str) -> str:
        relative = SUFFIX.sub("", os.path.normpath(path).removeprefix(self.root or "").lstrip("/"))
        return "/".join(map(safe, relative.split("/")))


def _root(dataset: Dataset) -> str | None:
    """The folder that all samples' files lie under, if each sample is a file."""
    root: list[str] = []
    for first in range(0, len(dataset), _AT_ONCE):
        try:
            places = dataset.places(np.arange(first, min(first + _AT_ONCE, len(dataset))))
        except ValueError:  # other samples in each epoch
            return None
        if not places.whole_files:
            return None
        folders = {path.rpartition("/")[0] or "/" for path in places.paths}
        root = [os.path.commonpath([*root, *map(os.path.normpath, folders)])]
    return root[0]
