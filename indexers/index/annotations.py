"""Annotations as arrays in the index cache, so that their text is parsed once and not by every rank and run.

Each COCO file or YOLO folder has `annotations/HASH.npz`, named for its path. That holds the arrays of its `Objects`,
and under "head" their other members as JSON, with a `version` that changes with any of the files.
"""

import io
import json
import os
import zipfile
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from indexers.base.errors import Unavailable
from indexers.formats import annotations
from indexers.formats.annotations.objects import Objects
from indexers.index.indexing import outwait_clock
from indexers.index.side_files import side_files_at
from indexers.storage.cache import digest, turn
from indexers.storage.folder import Folder
from indexers.storage.paths import absolute
from indexers.storage.urls import path_text

_VERSION = 1  # raise it whenever the arrays or their meaning change. Those of another version are made again
_FOLDER, _HEAD = "annotations", "head"
_DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, RuntimeError, zipfile.BadZipFile)


def open_annotations(place: str | os.PathLike[str], home: Folder) -> tuple[Objects, str]:
    """The objects in a file or a folder, and a digest that changes with any of its files."""
    if not isinstance(place, str | os.PathLike) or not (text := path_text(place)):
        raise ValueError("annotations= is the path or URL of one COCO JSON file, or of one folder of YOLO labels")
    path = absolute(text)
    found = annotations.find(path, side_files_at(path, home))
    version = digest(json.dumps([_VERSION, path, found.settings, found.stamps]))
    folder, name = home.within(_FOLDER), f"{digest(path)}.npz"
    with turn(home.nearby() / _FOLDER / f"{name}.lock"):
        if (objects := _load(folder, name, version)) is None:
            outwait_clock(found.stamps.values())
            objects = found.read()
            _save(objects, folder, name, version, folder.mode_for(found.stamps))
    return objects, version


def _load(folder: Folder, name: str, version: str) -> Objects | None:
    with suppress(*_DAMAGE), folder.passing_over_refusals(), np.load(io.BytesIO(folder.read(name) or b"")) as stored:
        head = json.loads(stored[_HEAD].tobytes())
        if head.pop("version") == version:
            return Objects(**head, arrays={key: stored[key] for key in stored if key != _HEAD})
    return None


def _save(objects: Objects, folder: Folder, name: str, version: str, mode: int) -> None:
    head = {key: value for key, value in vars(objects).items() if key != "arrays"} | {"version": version}
    arrays: dict[str, Any] = {**objects.arrays, _HEAD: np.frombuffer(json.dumps(head).encode(), np.uint8)}

    def fill(out: BinaryIO) -> str:
        np.savez(out, **arrays)
        return name

    with suppress(OSError, Unavailable):  # indexing the pictures has warned of a cache that cannot be written
        folder.create(fill, mode)
        folder.tidy()
