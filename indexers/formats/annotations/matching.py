"""Which entry of some annotations belongs to which picture."""

import os
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError, warn
from indexers.base.names import is_named_like_picture, split_of
from indexers.formats.annotations.objects import Fault, Objects
from indexers.storage.urls import unescaped

Steps = tuple[str, ...]

_PASSED_OVER = frozenset({"", ".", "..", "images", "labels"})  # YOLO swaps the last two, wherever they stand
_SKIP = 'open with on_error="skip"'


def matched(objects: Objects, paths: Sequence[str], skip_bad: bool) -> tuple[Array, Array, list[DataError]]:
    """The pictures that become samples, the entry of each or -1 for none, and what `skip_bad` has left out."""
    entries = _entries_of(objects, paths)
    damage = _lacking_pictures(objects, entries, paths)
    is_kept = _are_annotated(objects, entries, paths)
    used = {-1, *entries.tolist()}
    faults = [fault for fault in map(Fault._make, objects.faults) if fault.entry in used]
    advice = f"Mend it, or {_SKIP} to go on without its picture."
    damage += [DataError(fault.cause, path=fault.path, place=fault.place, advice=advice) for fault in faults]
    is_kept &= ~np.isin(entries, [fault.entry for fault in faults if fault.entry >= 0])
    if damage and not (skip_bad and is_kept.any()):
        raise damage[0]
    return np.flatnonzero(is_kept), entries[is_kept], damage


def _entries_of(objects: Objects, paths: Sequence[str]) -> Array:
    """The entry of each picture, or -1. An entry's name is the end of its picture's path.

    If no name matches, as after the pictures were moved or converted, fewer of its folders are compared, and then the
    name without its suffix.
    """
    for with_suffix in (True, False) if objects.is_complete else (False,):
        pictures = [_steps(unescaped(path), with_suffix) for path in paths]
        names = [_steps(name, with_suffix or not objects.is_complete) for name in objects.names]
        for most in range(max(map(len, names), default=0), 0, -1):
            if (entries := _by_ends(objects, paths, pictures, names, most)).max(initial=-1) >= 0:
                return entries
    found = f"such as {objects.names[0]!r}" if objects.names else "of which there are none"
    cause = f"none of the pictures, such as {paths[0]}, has the name of one in these annotations, {found}"
    raise DataError(cause, path=objects.path, advice="Check that they are of the same dataset and split.")


def _steps(path: str, with_suffix: bool) -> Steps:
    """The folders and the name in a path, without the folders that say nothing of which picture it is."""
    *folders, name = path.split("/")
    name = name if with_suffix or not is_named_like_picture(name) else name.rpartition(".")[0]
    return *(folder for folder in folders if folder not in _PASSED_OVER), name


def _by_ends(objects: Objects, paths: Sequence[str], pictures: list[Steps], names: list[Steps], most: int) -> Array:
    """Each picture's entry, by the `most` last steps of its name. Longer names come first."""
    entries = [-1] * len(pictures)
    by_depth = defaultdict(list)
    for entry, name in enumerate(names):
        by_depth[min(len(name), most)].append(entry)
    for depth in sorted(by_depth, reverse=True):
        free = defaultdict(list)
        for number, steps in enumerate(pictures):
            if entries[number] < 0:
                free[steps[-depth:]].append(number)
        for entry in by_depth[depth]:
            found = free.get(names[entry][-depth:], [])
            if depth < len(names[entry]) and (role := _role(names[entry])):  # train/1.jpg is not val/1.jpg
                found = [number for number in found if _role(pictures[number]) in (None, role)]
            if found[1:]:
                cause = f"{objects.names[entry]!r} may be {paths[found[0]]} or {paths[found[1]]}"
                advice = "Open only the pictures that these annotations are of."
                raise DataError(cause, path=objects.path, advice=advice)
            if found and entries[found[0]] >= 0:
                both = f"{objects.names[entries[found[0]]]!r} and {objects.names[entry]!r}"
                advice = "Keep one of the two, or name the annotations of one folder."
                raise DataError(f"both {both} are of {paths[found[0]]}", path=objects.path, advice=advice)
            if found:
                entries[found[0]] = entry
    return np.array(entries, np.int64)


def _role(steps: Steps) -> str | None:
    """The split that a file's own folder is named for."""
    split = split_of(steps[-2]) if steps[1:] else None
    return split.role if split else None


def _lacking_pictures(objects: Objects, entries: Array, paths: Sequence[str]) -> list[DataError]:
    """The errors for entries without a picture. Public datasets have stray label files, so those get a warning."""
    lacking = np.setdiff1d(np.arange(len(objects.names)), entries).tolist()
    if objects.is_complete:
        advice = f"{len(lacking):,} of its {len(objects.names):,} are not. Add them, or {_SKIP} to go on without."
        causes = (f"its picture {objects.names[entry]!r} is not in the source" for entry in lacking)
        return [DataError(cause, path=objects.path, advice=advice) for cause in causes]
    folders = {os.path.dirname(objects.names[entry]) for entry in entries[entries >= 0].tolist()}
    no_labels = {Fault._make(fault).entry for fault in objects.faults}  # such as a README
    stray = [objects.names[one] for one in lacking if one not in no_labels]
    if stray := [name for name in stray if os.path.dirname(name) in folders]:
        warn(f"{objects.path} has labels for {len(stray):,} pictures that are not in the source, such as {stray[0]!r}.")
    return []


def _are_annotated(objects: Objects, entries: Array, paths: Sequence[str]) -> Array:
    """A mask of the pictures that the annotations cover. Any other must not be taught as having no objects."""
    others = np.flatnonzero(entries < 0).tolist()
    if objects.is_complete:
        if others:
            warn(f"left out {len(others):,} pictures that {objects.path} does not list, such as {paths[others[0]]}.")
        return entries >= 0
    labelled = {os.path.dirname(paths[number]) for number in np.flatnonzero(entries >= 0).tolist()}
    for folder in sorted({os.path.dirname(paths[number]) for number in others} - labelled):
        if _role(_steps(f"{folder}/", True)):
            cause = f"none of the pictures in {folder} has a label file here, so all would count as empty"
            raise DataError(cause, path=objects.path, advice="Open one split, with the labels of that split.")
    return np.ones(len(entries), bool)
