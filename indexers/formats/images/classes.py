"""Labels from the folders that pictures lie in.

The level at which the pictures' folders first differ names the classes, which are numbered in sorted order. Deeper
folders belong to their class, and a level of splits such as `train` and `val` is passed over. An empty folder is a
class too, but one with only other files is not. Pictures beside the class folders mean that there are no labels.

A class has the same number in every split, so the splits beside the source are looked at as well. A source that chooses
among the class folders has only those.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Literal

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError, suggestion, warn
from indexers.base.names import is_named_like_picture, is_side_file, is_side_folder, split_of, splits_among, splits_with
from indexers.storage.files import FileSet
from indexers.storage.paths import absolute, entries_in
from indexers.storage.urls import depth_of, inside

_SPLIT_LEVELS = 2  # how far above the classes a split may be, as in train/images/cat
_DEEPEST = 4  # levels under a class folder that are searched for a picture
_LITTER = ("thumbs.db", "desktop.ini", "readme")  # a folder with no more than these is empty

Folders = dict[str, list[str]]  # the levels of each folder's path
Entries = Callable[[str], Iterator[tuple[str, bool]]]  # the names in a folder, and whether each is a folder's


def label_files(
    files: FileSet, classes: tuple[str, ...] | None, origins: Sequence[str]
) -> tuple[tuple[str, ...], Array]:
    """The names of the classes, and each file's number among them. Both are empty if these are no class folders.

    classes: the names in the order of their numbers, if the user has given them.
    origins: the files, folders and globs of the source, which tell whether it has chosen among the classes.
    """
    entries: Entries
    paths, entries = files.paths, entries_in
    if files.tree is not None:
        paths, origins, entries = files.tree.paths(), files.tree.origins(), files.tree.entries_in
    if not paths:
        return (), np.empty(0, np.int64)
    homes = [path.rpartition(os.sep)[0] for path in paths]
    folders = {folder: folder.split(os.sep) for folder in dict.fromkeys(homes)}
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders.values(), strict=False))))
    if classes is None:
        if len(folders) > 1 and _are_splits(_names_at(folders, shared)):
            folders, shared = _inside_splits(folders, shared), shared + 1
        level = _level_of_classes(folders, shared)
        classes = () if level is None else _classes_at(folders, level, origins, entries)
        if level is None or len(classes) < 2:
            return (), np.empty(0, np.int64)
    elif len(set(classes)) < len(classes) or not classes:
        raise ValueError("classes= must name each class folder once")
    else:
        level = _level_of_given(folders, shared, classes)
    numbers = {name: number for number, name in enumerate(classes)}
    for folder, parts in folders.items():
        if level >= len(parts) or parts[level] not in numbers:
            name = parts[: level + 1][-1]
            advice = f"{suggestion(name, classes)} Add the folder to classes=, or leave it out of the source."
            path = files.paths[homes.index(folder)]
            raise DataError(f"its folder {name!r} is not among the classes", path=path, advice=advice)
    return classes, np.array([numbers[folders[home][level]] for home in homes], np.int64)


def _inside_splits(folders: Folders, level: int) -> Folders:
    """The folders with `train/train` or `train/train_images` as a single level, where the splits are at this one.

    Archives often unpack to such a folder, which is no class. It is the only one in its split, and is named for it too.
    """
    merged = dict(folders)
    for name in _names_at(folders, level):
        own = {folder: parts for folder, parts in folders.items() if parts[level : level + 1] == [name]}
        split, end = split_of(name), level + 1
        while all(len(parts) > end for parts in own.values()) and len(names := _names_at(own, end)) == 1:
            inner = split_of(min(names))
            if names != {name} and not (split and inner and inner.role == split.role):
                break
            end += 1
        for folder, parts in own.items():
            merged[folder] = [*parts[:level], os.sep.join(parts[level:end]), *parts[end:]]
    return merged


def _level_of_classes(folders: Folders, level: int) -> int | None:
    """The level of the classes, which is the first one below any splits at which the folders may differ, or None."""
    if len(folders) == 1:
        return _level_under_split(*folders.values())
    if len(_names_at(folders, level)) < 2:
        return level if all(len(parts) > level for parts in folders.values()) else None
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


def _are_splits(names: set[str]) -> bool:
    plain = all(name.isalpha() and split_of(name) for name in names)
    return plain or bool(splits_among(names))


def _level_under_split(parts: list[str]) -> int | None:
    """The level of the class for pictures that all lie in one folder, if that lies in a split. Else None."""
    levels = range(len(parts) - 1, max(len(parts) - 1 - _SPLIT_LEVELS, 0), -1)
    return len(parts) - 1 if any(split_of(parts[level - 1]) for level in levels) else None


def _classes_at(folders: Folders, level: int, origins: Sequence[str], entries: Entries) -> tuple[str, ...]:
    """The classes in the order of their labels, with those of which the source has no picture.

    Every split gets the same numbers: first the training split's classes, and then those that only others have.
    """
    present = _names_at(folders, level)
    homes = {os.sep.join(parts[:level]) for parts in folders.values()}
    whole = _takes_every_class(origins, min(homes))
    lists_files = len(present) > 1 and any(map(is_named_like_picture, origins[:1]))  # which is no choice of classes
    splits = _splits_beside(min(homes), entries) if whole or lists_files else {}
    if not (splits or (whole and len(present) > 1)):
        return tuple(sorted(present))
    found = {home: _class_folders(home, present, entries) for home in homes | splits.keys()}
    own = present.union(*(found[home] for home in homes))
    training = set[str]().union(*(found[home] for home, role in splits.items() if role == "train"))
    if not training & own:  # splits may have classes of their own, as for few-shot learning
        training = set()
    every = own.union(*(names for names in found.values() if names & (training or own)))
    return (*sorted(training), *sorted(every - training))


def _takes_every_class(origins: Sequence[str], home: str) -> bool:
    """Whether the source is the folder of the classes, one above it, or a glob that any class would match."""
    level = absolute(home).count(os.sep) + 1
    for origin in origins:
        parts = origin.split(os.sep)
        if len(parts) <= level or parts[level] == "*" or "**" in parts[: level + 1]:
            return True
    return False


def _splits_beside(home: str, entries: Entries) -> dict[str, str]:
    """The role of each split, by its folder of classes, if `home` is such a folder. It is among them."""
    parts = home.split(os.sep)
    for level in range(len(parts) - 1, len(parts) - 1 - min(_SPLIT_LEVELS, depth_of(home)), -1):
        if split_of(own := parts[level]):
            above = os.sep.join(parts[:level])
            beside = entries(inside(home, above))
            if roles := splits_with(own, (name for name, is_folder in beside if is_folder)):
                # An archive often unpacks to a folder inside one of the same name, as in seg_test/seg_test.
                return {
                    os.sep.join([above, *(name if part == own else part for part in parts[level:])]): role
                    for name, role in roles.items()
                }
    return {}


def _class_folders(home: str, known: set[str], entries: Entries) -> set[str]:
    names = [name for name, is_folder in entries(home) if is_folder and not is_side_folder(name)]
    return {name for name in names if name in known or _content(f"{home}{os.sep}{name}", _DEEPEST, entries) != "other"}


def _content(folder: str, depth: int, entries: Entries) -> Literal["pictures", "other", "nothing"]:
    """What a folder holds. One with only other files, such as `annotations`, is no class, while an empty one is."""
    inner, other = [], False
    for name, is_folder in entries(folder):
        if is_folder:
            if depth and not is_side_folder(name):
                inner.append(name)
        elif not is_side_file(name) and (is_named_like_picture(name) or "." not in name):
            return "pictures"
        elif not (name.startswith(".") or name.lower().startswith(_LITTER)):
            other = True
    for name in inner:
        if (content := _content(f"{folder}{os.sep}{name}", depth - 1, entries)) == "pictures":
            return content
        other |= content == "other"
    return "other" if other else "nothing"


def _level_of_given(folders: Folders, shared: int, classes: tuple[str, ...]) -> int:
    """The level that names a class for most folders. One at which they differ comes before one that they share."""
    known = set(classes)
    hits = Counter(level for parts in folders.values() for level, name in enumerate(parts) if name in known)
    return max(hits, key=lambda level: (level >= shared, hits[level], -abs(level - shared)), default=shared)


def _names_at(folders: Folders, level: int) -> set[str]:
    return {parts[level] for parts in folders.values() if len(parts) > level}
