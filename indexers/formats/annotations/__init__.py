"""Annotations that lie beside pictures: a COCO JSON file, or a folder of YOLO labels."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from indexers.base.errors import DataError, warn
from indexers.base.limits import ANNOTATION_BYTES
from indexers.base.names import is_side_folder
from indexers.formats.annotations import coco, yolo
from indexers.formats.annotations.objects import Objects
from indexers.storage.files import Stamp
from indexers.storage.paths import SideFiles, real
from indexers.storage.urls import parent_of, without_query

_READ_AT_ONCE = 4096


class Found(NamedTuple):
    """Annotations that are not read yet. They change only with the `stamps` of their files, or with `settings`."""

    stamps: dict[str, Stamp]
    settings: str
    read: Callable[[], Objects]


def find(path: str, files: SideFiles) -> Found:
    """The annotations that a file or a folder holds. A YAML file stands for the labels in its folder."""
    name = without_query(path).lower()
    is_description = name.endswith(yolo.YAML)
    folder = parent_of(path) if is_description else path
    labels = [] if name.endswith(".json") else sorted(_label_files(files, folder, set()))
    if not labels and not is_description:
        stamps, errors = files.stamps_of([path], {})
        if errors:
            cause = "this is no COCO JSON file, and no folder with YOLO labels in .txt files"
            raise DataError(cause, path=path, advice="Check the path of annotations=.") from errors[path]
        return Found(stamps, "", lambda: coco.read(path, yolo.decoded(next(_contents(files, [path]))[1])))
    places = [path] if is_description else yolo.descriptions_near(folder, files.entries_in)
    contents = dict(zip(places, files.read_small(places, ANNOTATION_BYTES), strict=True))
    there = [(place, data) for place, data in contents.items() if data]
    if empty := next((place for place, data in contents.items() if data == b""), None):
        warn(f"{empty}: it is empty, and so gives no names to the classes.")
    if is_description and not (there and labels):
        cause = "there are no labels in .txt files under its folder" if there else "no such file"
        raise DataError(cause, path=path, advice="Give the folder of the labels as annotations=.")
    there.sort(key=lambda one: not one[0].lower().endswith(yolo.YAML))  # which says more than a list of classes
    description = yolo.described(*there[0]) if there else yolo.Description()
    stamps, errors = files.stamps_of(labels, {})
    if errors:
        raise next(iter(errors.values()))
    return Found(stamps, repr(description), lambda: yolo.read(folder, _contents(files, labels), description))


def _label_files(files: SideFiles, folder: str, seen: set[str]) -> Iterator[str]:
    seen.add(real(folder))
    for name, is_folder in files.entries_in(folder):
        if is_folder and not is_side_folder(name) and real(f"{folder}/{name}") not in seen:
            yield from _label_files(files, f"{folder}/{name}", seen)
        elif not is_folder and yolo.is_label_file(name):
            yield f"{folder}/{name}"


def _contents(files: SideFiles, paths: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    for first in range(0, len(paths), _READ_AT_ONCE):
        some = paths[first : first + _READ_AT_ONCE]
        for path, data in zip(some, files.read_small(some, ANNOTATION_BYTES), strict=True):
            if data is None:
                raise DataError("cannot be read", path=path, advice="Check that it is there and that you may read it.")
            yield path, data
