"""YOLO labels: a text file for each picture, with a line for each object, in shares of the picture's size.

A line has a class and then a box (centre x, centre y, width, height), a polygon, or a box and its keypoints.
"""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.base.names import split_of
from indexers.formats.annotations.objects import SHARE_UNIT, Fault, Objects, marked_spans, spans_of
from indexers.storage.urls import inside, parent_of, unescaped

SUFFIX, YAML = ".txt", (".yaml", ".yml")

_DESCRIPTIONS = (
    "data.yaml",
    "dataset.yaml",
    "data.yml",
    "classes.txt",
    "classes.names",
    "obj.names",
    "_darknet.labels",
)
_NO_FILE = ' "<unicode string>",'  # what PyYAML calls a text
_BOX = 5  # numbers in the line of a box
_MOST_CLASSES = 2**20
_MARGIN = 1.0  # objects may stick out of their picture, but not by more than its size


class Description(NamedTuple):
    """What a dataset's data.yaml or list of classes says. `points` is the count of keypoints, and of their numbers."""

    classes: tuple[str, ...] = ()
    points: tuple[int, int] | None = None
    flip_pairs: tuple[tuple[int, int], ...] = ()


def descriptions_near(folder: str, entries_in: Callable[[str], Iterable[tuple[str, bool]]]) -> list[str]:
    """Where a description may lie, nearest first: up to the root of `labels/train` or of `train/labels`."""
    folders = [folder, parent_of(folder)]
    if any(split_of(one.rpartition("/")[2]) for one in folders):
        folders.append(parent_of(folders[1]))
    places = []
    for near in (inside(folder, one).rstrip("/") for one in folders):
        spelt = {name.lower(): name for name, _ in entries_in(near) if name.lower() in _DESCRIPTIONS}
        places += [f"{near}/{spelt.get(name, name)}" for name in _DESCRIPTIONS]
    return places


def is_label_file(name: str) -> bool:
    return name.lower().endswith(SUFFIX) and name.lower() not in _DESCRIPTIONS and not name.startswith(".")


def described(path: str, data: bytes) -> Description:
    """The description in a file."""
    text = decoded(data)
    if not path.lower().endswith(YAML):
        return Description(tuple(name.strip() for name in text.rstrip().splitlines()))
    import yaml

    try:
        settings: Any = yaml.load(text, yaml.BaseLoader)  # which leaves a class named "no" or "007" as it is
        names = settings.get("names") or []
        if isinstance(names, dict):
            numbered = {int(number): name for number, name in names.items()}
            names = [numbered.get(number, str(number)) for number in range(min(max(numbered) + 1, _MOST_CLASSES))]
        count, numbers = map(int, settings.get("kpt_shape") or (0, 3))
        order = list(map(int, settings.get("flip_idx") or ()))
        if isinstance(names, str) or numbers not in (2, 3) or count < 0 or sorted(order) not in ([], [*range(count)]):
            raise ValueError("names, kpt_shape and flip_idx do not fit")
    except (yaml.YAMLError, AttributeError, TypeError, ValueError, RecursionError) as error:
        cause = f"this is no description of a YOLO dataset: {' '.join(str(error).replace(_NO_FILE, '').split())}"
        raise DataError(cause, path=path, advice="Mend it, or move it away and give classes=.") from None
    pairs = tuple((one, other) for one, other in enumerate(order) if one < other)
    return Description(tuple(map(str, names)), (count, numbers) if count else None, pairs)


def decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")


def read(folder: str, files: Iterable[tuple[str, bytes]], description: Description) -> Objects:
    """The objects in the label files of a folder, which come as their paths and contents."""
    lines = _Lines(files)
    values, spans = np.frombuffer(lines.values), spans_of(lines.lengths)
    starts, lengths = spans[:, 0], spans[:, 1] - spans[:, 0]
    points = description.points or _evident_points(values, starts, lengths)
    is_polygon = (lengths > _BOX) & (points is None)
    is_posed = (lengths > _BOX) & ~is_polygon
    fits = lengths % 2 == 1 if points is None else np.isin(lengths, (_BOX, _BOX + points[0] * points[1]))
    wanted = "a class and a box or a polygon" if points is None else f"a class, a box and {points[0]} keypoints"
    for line in np.flatnonzero(~fits).tolist():
        lines.refuse(line, f"it has {lengths[line]} numbers, which are not {wanted}")
    classes = values[starts]
    is_class = (classes >= 0) & (classes < (len(description.classes) or _MOST_CLASSES)) & (classes == classes.round())
    for line in np.flatnonzero(~is_class).tolist():
        named = f"one of the {len(description.classes)} that have names" if description.classes else "a class number"
        lines.refuse(line, f"it starts with {classes[line]:g}, which is not {named}")
    is_far = ~((values >= -_MARGIN) & (values <= 1 + _MARGIN))
    is_far[starts] = False
    for line in marked_spans(is_far, spans).tolist():
        cause = f"it has {values[slice(*spans[line])][is_far[slice(*spans[line])]][0]:g} for a coordinate"
        lines.refuse(line, f"{cause}, but YOLO's are shares of the picture's size, from 0 to 1")
    values[is_far] = 0

    centres, sides = (values[starts[:, np.newaxis] + pair] for pair in np.array([(1, 2), (3, 4)], np.int64))
    for line in np.flatnonzero((sides < 0).any(axis=1) & ~is_polygon).tolist():
        lines.refuse(line, "its box has a negative width or height")
    arrays: dict[str, Array] = {"boxes": np.hstack((centres - sides / 2, centres + sides / 2))}
    arrays |= _polygons(values, spans, is_polygon & fits, arrays["boxes"])
    if points is not None and (is_posed := is_posed & fits).any():
        arrays["keypoints"] = np.zeros((len(starts), *points))
        places = starts[is_posed, np.newaxis] + _BOX + np.arange(points[0] * points[1])
        arrays["keypoints"][is_posed] = values[places].reshape(-1, *points)
    arrays["classes"] = np.where(is_class, classes, 0).astype(np.int64)
    arrays["firsts"] = np.array(lines.entries).searchsorted(np.arange(len(lines.paths) + 1))
    arrays["sizes"] = np.zeros((len(lines.paths), 2), np.int64)
    names = [unescaped(path)[len(unescaped(folder)) + 1 : -len(SUFFIX)] for path in lines.paths]
    pairs, faults = list(description.flip_pairs), sorted(lines.faults.values())
    return Objects(folder, names, False, True, list(description.classes), arrays, flip_pairs=pairs, faults=faults)


class _Lines:
    """The numbers in all lines of some files, end to end. `faults` has one for each file that has any."""

    def __init__(self, files: Iterable[tuple[str, bytes]]) -> None:
        self.paths: list[str] = []
        self.faults: dict[int, Fault] = {}
        self.values, self.lengths, self.entries, self._numbers = array("d"), array("q"), array("q"), array("q")
        for entry, (path, data) in enumerate(files):
            self.paths.append(path)
            for number, line in _numbered_lines(decoded(data)):
                try:
                    values = list(map(float, line.replace(",", " " if "." in line else ".").replace(";", " ").split()))
                except ValueError:
                    values = []
                if len(values) < _BOX:
                    cause = f"{line!r:.80} is not a class number and at least four coordinates"
                    self.faults[entry] = Fault(entry, path, f"line {number}", cause)
                    break
                self.values.fromlist(values)
                self.lengths.append(len(values))
                self.entries.append(entry)
                self._numbers.append(number)

    def refuse(self, line: int, cause: str) -> None:
        entry = self.entries[line]
        self.faults.setdefault(entry, Fault(entry, self.paths[entry], f"line {self._numbers[line]}", cause))


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    return ((number, line) for number, line in enumerate(lines, 1) if line)


def _evident_points(values: Array, starts: Array, lengths: Array) -> tuple[int, int] | None:
    """The shape of keypoints that nothing describes, if every third number after a box is a visibility."""
    longest = int(lengths.max(initial=0))
    count, rest = divmod(longest - _BOX, 3)
    if count < 1 or rest or not np.isin(lengths, (_BOX, longest)).all():
        return None
    visibilities = values[starts[lengths == longest, np.newaxis] + np.arange(_BOX + 2, longest, 3)]
    is_certain = longest % 2 == 0 or (visibilities == 2).any()  # a polygon may have its corners at 0 and 1
    return (count, 3) if is_certain and np.isin(visibilities, (0, 1, 2)).all() else None


def _polygons(values: Array, spans: Array, is_polygon: Array, boxes: Array) -> dict[str, Array]:
    """The outlines of the lines that are polygons, whose boxes are set to those around them."""
    own = spans[is_polygon]
    lengths = own[:, 1] - own[:, 0] - 1
    is_corner = is_polygon.repeat(spans[:, 1] - spans[:, 0])
    is_corner[spans[:, 0]] = False
    corners, parts = values[is_corner], spans_of(lengths)
    if len(parts):
        extremes = (way.reduceat(corners.reshape(-1, 2), parts[:, 0] // 2) for way in (np.minimum, np.maximum))
        boxes[is_polygon] = np.hstack(list(extremes))
    corners *= SHARE_UNIT
    return {
        "outlines": spans_of(is_polygon),
        "parts": np.hstack((parts, 0 * parts)),
        "corners": np.rint(corners, out=corners).astype(np.int32),
        "runs": np.empty(0, np.int32),
    }
