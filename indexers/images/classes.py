"""Class folders: labels from where the files lie."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from indexers.arena import Array
from indexers.errors import DataError, suggestion, warn

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}

Folders = dict[str, list[str]]  # the levels of each folder's path


def label_files(paths: Sequence[str], classes: tuple[str, ...] | None) -> tuple[tuple[str, ...], Array]:
    """The class names, none if these are no class folders, and each file's number among them."""
    homes = [path.rpartition(os.sep)[0] for path in paths]
    folders = {folder: folder.split(os.sep) for folder in dict.fromkeys(homes)}
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders.values(), strict=False))))
    if classes is None:
        level = _level_of_classes(folders, shared)
        if level is None:
            return (), np.empty(0, np.int64)
        classes = tuple(sorted({parts[level] for parts in folders.values()}))
    elif len(set(classes)) < len(classes) or not classes:
        raise ValueError("classes= must name each class folder once")
    else:
        level = _level_of_given(folders, shared, classes)
    numbers = {name: number for number, name in enumerate(classes)}
    for folder, parts in folders.items():
        if level >= len(parts) or parts[level] not in numbers:
            name = parts[: level + 1][-1]
            advice = f"{suggestion(name, classes)} Add the folder to classes=, or leave it out of the source."
            path = paths[homes.index(folder)]
            raise DataError(f"its folder {name!r} is not among the classes", path=path, advice=advice)
    return classes, np.array([numbers[folders[home][level]] for home in homes], np.int64)


def _level_of_classes(folders: Folders, level: int) -> int | None:
    """The level at which the folders first differ, or the next one if that names splits such as "train"."""
    if {name.lower() for name in _names_at(folders, level)} <= _SPLITS:
        level += 1
    if len(_names_at(folders, level)) < 2:
        return None
    if above := [folder for folder, parts in folders.items() if len(parts) <= level]:
        warn(f"{above[0]} holds pictures beside its class folders, so none has a label. A glob can leave them out.")
        return None
    pairs = {(parts[level], parts[level + 1]) for parts in folders.values() if len(parts) > level + 1}
    repeated = sorted(name for name, count in Counter(inner for _, inner in pairs).items() if count > 1)
    if len(repeated) > 1:
        warn(
            f"the classes are taken to be folders such as {min(_names_at(folders, level))!r}, but they might be those "
            f"inside, such as {repeated[0]!r}. Pass classes= to say which."
        )
    return level


def _level_of_given(folders: Folders, shared: int, classes: tuple[str, ...]) -> int:
    """The level that names a class for most folders. One at which they differ comes before one that they share."""
    known = set(classes)
    hits = Counter(level for parts in folders.values() for level, name in enumerate(parts) if name in known)
    return max(hits, key=lambda level: (level >= shared, hits[level], -abs(level - shared)), default=shared)


def _names_at(folders: Folders, level: int) -> set[str]:
    return {parts[level] for parts in folders.values() if len(parts) > level}
