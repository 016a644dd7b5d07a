"""Picture files as a table: a sample for each file, labelled by its folder."""

import os
from collections import Counter
from collections.abc import Sequence

import numpy as np

from indexers import limits
from indexers.arena import Arena, Array
from indexers.columns import Blobs, Column, Feature
from indexers.errors import DataError, suggestion
from indexers.files import File
from indexers.images.errors import BadPicture
from indexers.images.headers import read_header
from indexers.table import Catalog, Options, Scan, Table

_HEAD_BYTES = (2**12, 2**17)  # enough for most headers, and for most that hold EXIF or a colour profile
_DTYPES = ("uint8", "uint16", "int32", "float32")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


def scan(file: File, salvage: bool) -> Scan:
    """The layout gives the decoded dtype and channels, and the numbers are the height and the width."""
    limits.RECORD_BYTES.check(file.size, path=file.path)
    for nbytes in (*_HEAD_BYTES, file.size):
        try:
            header = read_header(file.read(0, nbytes))
        except BadPicture as error:
            if nbytes >= file.size:
                raise DataError(str(error), path=file.path, advice=error.advice) from error
        else:
            if header.format in ("JPEG", "PNG") or nbytes >= file.size:  # others may give a default for what is cut
                break
    layout = {"dtype": header.dtype, "channels": header.channels}
    return Scan(layout, np.array([header.height, header.width], np.int64))


def table(catalog: Catalog, options: Options) -> Table:
    return PictureFiles(catalog, options.classes)


class PictureFiles(Table):
    def __init__(self, catalog: Catalog, classes: tuple[str, ...] | None) -> None:
        self.files = catalog.files
        self.first_samples = np.arange(len(self.files) + 1, dtype=np.int64)
        features = {"image": _image_feature(catalog)}
        classes, self._labels = _labels(self.files.paths, classes)
        if classes:
            features["label"] = Feature("value", np.dtype(np.int64), (), classes=classes)
        self.features = features

    def place(self, index: int) -> None:
        return None

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        columns: dict[str, Column] = {}
        nbytes = 0
        if "label" in names:
            columns["label"] = self._labels[indices]
        if "image" in names:
            sizes = self.files.sizes[indices]
            starts, nbytes = sizes.cumsum() - sizes, int(sizes.sum())
            data = arena.take(nbytes)
            self.files.read_ranges(indices, np.zeros_like(sizes), sizes, data, starts)
            columns["image"] = Blobs(data, starts, sizes, lambda row, *why: self.blame(int(indices[row]), *why))
        return columns, nbytes


def _image_feature(catalog: Catalog) -> Feature:
    """The commonest kind of pixels, and the sizes that all pictures share."""
    try:
        layout = catalog.layouts[int(np.bincount(catalog.layout_ids).argmax())]
        dtype, channels = np.dtype(_DTYPES[_DTYPES.index(layout["dtype"])]), int(layout["channels"])
        sizes = catalog.numbers.reshape(len(catalog.files), 2)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        advice = "Delete the index, and it is made again."
        raise DataError("its index is damaged", path=catalog.files.paths[0], advice=advice) from error
    height, width = (int(side[0]) if (side == side[0]).all() else None for side in sizes.T)
    return Feature("picture", dtype, (height, width, channels))


def _labels(paths: Sequence[str], classes: tuple[str, ...] | None) -> tuple[tuple[str, ...], Array]:
    """The class names, none if these are no class folders, and each file's number among them."""
    examples = {path.rpartition(os.sep)[0]: path for path in paths}
    folders = {folder: folder.split(os.sep) for folder in examples}
    if classes is None:
        names = _class_names(folders)
        classes = tuple(sorted(set(names.values())))
    else:
        if len(set(classes)) < len(classes):
            raise ValueError("classes= names a class twice: give each folder name once")
        names = _given_names(folders, classes, examples)
    if not names:
        return (), np.empty(0, np.int64)
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, np.array([numbers[names[path.rpartition(os.sep)[0]]] for path in paths], np.int64)


def _shared_levels(folders: dict[str, list[str]]) -> int:
    return len(os.path.commonpath([folder or os.sep for folder in folders]).rstrip(os.sep).split(os.sep))


def _class_names(folders: dict[str, list[str]]) -> dict[str, str]:
    """The level at which the folders first differ names the classes, unless it names splits such as "train"."""
    level = _shared_levels(folders)
    if all(len(parts) > level and parts[level].lower() in _SPLITS for parts in folders.values()):
        level += 1
    if all(len(parts) > level for parts in folders.values()):
        names = {folder: parts[level] for folder, parts in folders.items()}
        if len(set(names.values())) > 1:
            return names
    return {}


def _given_names(folders: dict[str, list[str]], classes: tuple[str, ...], examples: dict[str, str]) -> dict[str, str]:
    """Each folder's class, from the one level that names a given class for most of them."""
    known = set(classes)
    hits = Counter(level for parts in folders.values() for level, name in enumerate(parts) if name in known)
    shared = _shared_levels(folders)
    level = max(hits, key=lambda at: (hits[at], at >= shared, -abs(at - shared)), default=shared)
    for folder, parts in folders.items():
        if level >= len(parts) or parts[level] not in known:
            name = parts[min(level, len(parts) - 1)]
            advice = f"{suggestion(name, classes)} Add the folder to classes=, or leave it out of the source."
            raise DataError(f"its folder {name!r} is not among the classes", path=examples[folder], advice=advice)
    return {folder: parts[level] for folder, parts in folders.items()}
