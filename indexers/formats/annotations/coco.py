"""COCO JSON. Each annotation goes into flat arrays as soon as it is parsed, so that no tree of them is ever held.

Classes are numbered in the order of their ids. Keypoints whose names differ in left and right trade places in a mirror.
Captions, panoptic segments and lists of results are not read.
"""

import json
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.formats.annotations.objects import Fault, Objects, marked_spans, spans_of

_FARTHEST = 2**20  # pixels: drawing an edge takes time in proportion to its length
_AT_ONCE = 2**20
_TAKEN = object()
_WANTED = "Give the file of a COCO dataset, such as instances_train2017.json, or a folder of YOLO labels."
_SIDE = re.compile(r"left|(?<![a-z])l(?![a-z])")


def read(path: str, text: str) -> Objects:
    """The objects in the text of a file."""
    collector = _Collector()
    try:
        document = json.loads(text, object_hook=collector.take)
    except json.JSONDecodeError as error:
        place, is_json = f"line {error.lineno}, column {error.colno}", text[:99].lstrip().startswith(("{", "["))
        cause = f"the JSON is damaged or cut short: {error.msg}" if is_json else f"this is no JSON: {text[:24]!r}"
        raise DataError(cause, path=path, place=place, advice="Download it again." if is_json else _WANTED) from None
    except (RecursionError, ValueError) as error:
        raise DataError(f"the JSON cannot be read: {error}", path=path, advice=_WANTED) from None
    del text
    images, categories = (_records(document, key, path) for key in ("images", "categories"))
    listed = document.get("annotations") or []
    if not isinstance(listed, list) or listed.count(_TAKEN) != len(listed) or len(listed) != len(collector.ids):
        odd = next((one for one in listed if one is not _TAKEN), None) if isinstance(listed, list) else listed
        cause = f'its "annotations" are no objects with an image_id and a category_id or bbox: {odd!r:.120}'
        raise DataError(cause, path=path, advice=f"{_WANTED} Captions and panoptic segments are not read.")
    return collector.objects(path, images, sorted(categories, key=_rank))


def _records(document: Any, key: str, path: str) -> list[dict[str, Any]]:
    """A list of the document's, whose members have distinct ids."""
    records = document.get(key) if isinstance(document, dict) else None
    if not isinstance(records, list) or not all(isinstance(one, dict) and "id" in one for one in records):
        raise DataError(f'this JSON has no list of "{key}" with an "id" each', path=path, advice=_WANTED)
    counts = Counter(_key(one["id"]) for one in records)
    if len(counts) < len(records):
        ((id, count),) = counts.most_common(1)
        advice = "Give each its own, as merging two files requires."
        raise DataError(f'{count} of its "{key}" have the id {id}', path=path, advice=advice)
    return records


def _key(id: Any) -> str:
    """An id in one spelling, for 7, 7.0 and "7"."""
    return str(int(id) if isinstance(id, float) and id.is_integer() else id)


def _is_number(key: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", key) is not None


def _rank(category: dict[str, Any]) -> tuple[int, str]:
    key = _key(category["id"])
    return (int(key), "") if _is_number(key) else (0, key)


class _Collector:
    """The annotations so far, in the order of the file. One that is wrong gets a cause, and has no outline."""

    def __init__(self) -> None:
        self.ids: list[Any] = []
        self._causes: dict[int, str] = {}
        self._images, self._categories = dict[str, int](), dict[str, int]()  # numbered as they are first met
        self._rows = array("d")  # image, category, the box, iscrowd, area, and the counts of parts and of points
        self._parts, self._corners, self._runs, self._points = array("q"), array("d"), array("i"), array("f")

    def take(self, record: dict[str, Any]) -> Any:
        """The hook for each JSON object. An annotation is stored and replaced by _TAKEN, and any other object stays."""
        if "image_id" not in record or "file_name" in record or not ("category_id" in record or "bbox" in record):
            return record
        image = self._images.setdefault(_key(record["image_id"]), len(self._images))
        category = self._categories.setdefault(_key(record.get("category_id")), len(self._categories))
        growing: tuple[array[Any], ...] = self._parts, self._corners, self._runs, self._points
        before = [len(one) for one in growing]
        try:
            numbers = self._numbers(record, before[1])
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            known = isinstance(error, _Wrong)
            self._causes[len(self.ids)] = str(error) if known else f"it cannot be read: {record!r:.200}"
            numbers = [0] * 6
            for one, length in zip(growing, before, strict=True):
                del one[length:]
        counts = (len(self._parts) - before[0]) // 4, (len(self._points) - before[3]) // 3
        self._rows.extend((image, category, *numbers, *counts))
        self.ids.append(record.get("id"))
        return _TAKEN

    def _numbers(self, record: dict[str, Any], first_corner: int) -> list[float]:
        """Its box, iscrowd and area. Its outline and keypoints are added to those before."""
        outline, points = record.get("segmentation"), record.get("keypoints") or []
        if isinstance(outline, dict):
            outline = [outline]
        for part in [outline] if outline and isinstance(outline[0], int | float | str) else outline or ():
            self._add_part(part)
        if len(points) % 3:
            raise _Wrong(f"its keypoints have {len(points)} numbers, where each point needs x, y and a visibility")
        self._points.extend(map(float, points))
        box = list(map(float, record.get("bbox") or ()))
        if not box and len(self._corners) > first_corner:
            xs, ys = self._corners[first_corner::2], self._corners[first_corner + 1 :: 2]
            box = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
        if len(box) != 4 or not (min(box[2:]) >= 0 and sum(map(abs, box)) < 4 * _FARTHEST):
            raise _Wrong(f"its bbox is {record.get('bbox')!r:.80}, and no [x, y, width, height]")
        return [*box, bool(int(record.get("iscrowd") or 0)), float(record.get("area") or box[2] * box[3])]

    def _add_part(self, part: Any) -> None:
        if not isinstance(part, dict):
            if len(part) % 2:
                raise _Wrong(f"one of its polygons has {len(part)} numbers, where each corner needs two")
            self._parts.extend((len(self._corners), len(self._corners) + len(part), 0, 0))
            self._corners.extend(map(float, part))
            return
        (height, width), counts = map(int, part["size"]), part["counts"]
        runs = _unpacked(counts) if isinstance(counts, str) else np.array(counts, np.int64)
        if not (0 < height * width < 2**31 and height > 0 and 0 <= runs.min() <= runs.max() < 2**31):
            raise _Wrong("its run-length mask is damaged")
        if runs.sum() != height * width:
            raise _Wrong(f"its run-length mask covers {runs.sum():,} pixels, and not {height}x{width}")
        self._parts.extend((len(self._runs), len(self._runs) + runs.size, height, width))
        self._runs.frombytes(runs.astype(np.intc).tobytes())

    def objects(self, path: str, images: Sequence[dict[str, Any]], categories: Sequence[dict[str, Any]]) -> Objects:
        rows, parts = np.array(self._rows).reshape(-1, 10), np.array(self._parts).reshape(-1, 4)
        outlines = spans_of(rows[:, 8].astype(np.int64))
        entries = self._numbered(rows[:, 0], self._images, images, "image_id", "images")
        classes = self._numbered(rows[:, 1], self._categories, categories, "category_id", "categories")
        corners = self._fine_corners(parts, outlines)
        order = entries.argsort(kind="stable")
        arrays = {
            "boxes": np.hstack((rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6])).astype(np.float32),
            "classes": classes,
            "outlines": outlines,
            "iscrowd": rows[:, 6].astype(np.int64),
            "area": rows[:, 7].astype(np.float32),
        }
        by_object, by_entry = ["iscrowd", "area"], []
        if (ids := _whole_ids(categories)) is not None and len(ids):
            arrays["category_id"], by_object = ids[classes], [*by_object, "category_id"]
        lists = {tuple(map(str, one["keypoints"])) for one in categories if isinstance(one.get("keypoints"), list)}
        if len(self._points):
            arrays["keypoints"] = _padded_points(np.array(self._points), rows[:, 9].astype(np.int64))
        arrays = {name: values[order] for name, values in arrays.items()}
        arrays["firsts"] = entries[order].searchsorted(np.arange(len(images) + 1))
        arrays |= {"parts": parts, "corners": corners, "runs": np.array(self._runs, np.int32)}
        names, arrays["sizes"] = _pictures(images, path)
        if (ids := _whole_ids(images)) is not None:
            arrays["image_id"], by_entry = ids, ["image_id"]
        pairs = _flip_pairs(lists - {()}, arrays["keypoints"].shape[1]) if "keypoints" in arrays else []
        class_names = [str(one.get("name") or one["id"]) for one in categories]
        faults = [Fault(int(entries[at]), path, self._place(at), cause) for at, cause in sorted(self._causes.items())]
        return Objects(path, names, True, False, class_names, arrays, by_object, by_entry, pairs, faults)

    def _place(self, number: int) -> str:
        return f"annotation {number} of the list" if self.ids[number] is None else f"annotation {self.ids[number]}"

    def _numbered(
        self, met: Array, keys: dict[str, int], records: Sequence[dict[str, Any]], id: str, listed: str
    ) -> Array:
        """Each annotation's place among the records that its id names, or -1."""
        places, spelled = {_key(record["id"]): place for place, record in enumerate(records)}, list(keys)
        found: Array = np.array([places.get(key, -1) for key in spelled], np.int64)[met.astype(np.int64)]
        for at in np.flatnonzero(found < 0).tolist():
            self._causes.setdefault(at, f'its {id} is {spelled[int(met[at])]}, which is not among the "{listed}"')
        return found

    def _fine_corners(self, parts: Array, outlines: Array) -> Array:
        """The corners in fifths of a pixel, rounded as pycocotools does before it draws."""
        given, polygons = np.frombuffer(self._corners), np.flatnonzero(parts[:, 2] == 0)
        corners, is_far = np.empty(len(given), np.int32), np.zeros(len(given), bool)
        for piece in _pieces(len(given)):
            is_far[piece] = ~(np.abs(given[piece]) < _FARTHEST)
            corners[piece] = 5 * np.where(is_far[piece], 0, given[piece]) + 0.5
        for part in polygons[marked_spans(is_far, parts[polygons, :2])].tolist():
            at = int(outlines[:, 1].searchsorted(part, "right"))
            self._causes.setdefault(at, "one of its polygons has a corner far outside any picture")
        return corners


class _Wrong(ValueError):
    """A fault of one annotation that has words of its own."""


def _pieces(count: int) -> Iterator[slice]:
    return (slice(first, first + _AT_ONCE) for first in range(0, count, _AT_ONCE))


def _unpacked(text: str) -> Array:
    """The run lengths in COCO's compressed string.

    It has signed numbers with five bits in each letter. From the fourth on, each is a difference from the last but one.
    """
    letters = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - 48
    lasts = np.flatnonzero(letters & 0x20 == 0)
    lengths = np.diff(lasts, prepend=-1)
    if letters.min() < 0 or letters.max() > 0x3F or lasts[-1] != len(letters) - 1 or lengths.max() > 7:
        raise _Wrong("its run-length mask is damaged")
    firsts = lasts + 1 - lengths
    runs: Array = np.add.reduceat((letters & 0x1F) << 5 * (np.arange(len(letters)) - firsts.repeat(lengths)), firsts)
    runs -= (letters[lasts] >> 4 & 1) << 5 * lengths
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def _padded_points(numbers: Array, counts: Array) -> Array:
    """Each object's keypoints. Those that it lacks, as an object of another class may, are not visible."""
    points = np.zeros((len(counts), counts.max(), 3), np.float32)
    points[np.arange(points.shape[1]) < counts[:, np.newaxis]] = numbers.reshape(-1, 3)
    return points


def _flip_pairs(lists: set[tuple[str, ...]], count: int) -> list[tuple[int, int]]:
    """The points whose names differ only in left and right, if they are the same pairs in all classes."""
    found = set()
    for names in lists:
        places = {name.lower(): place for place, name in enumerate(names[:count])}
        partners = ((place, _SIDE.sub(_as_right, name)) for name, place in places.items() if _SIDE.search(name))
        found.add(tuple((place, places[partner]) for place, partner in partners if partner in places))
    return list(found.pop()) if len(found) == 1 else []


def _as_right(left: re.Match[str]) -> str:
    return "right" if left[0] == "left" else "r"


def _whole_ids(records: Sequence[dict[str, Any]]) -> Array | None:
    keys = [_key(record["id"]) for record in records]
    return np.array(list(map(int, keys)), np.int64) if all(map(_is_number, keys)) else None


def _pictures(images: Sequence[dict[str, Any]], path: str) -> tuple[list[str], Array]:
    """The name and the size of each. LVIS gives only a URL."""
    names, sizes = [], np.zeros((len(images), 2), np.int64)
    for number, image in enumerate(images):
        try:
            names.append((image.get("file_name") or image["coco_url"]).replace("\\", "/"))
            sizes[number] = [float(image.get(side) or 0) for side in ("height", "width")]
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            cause = f"it has no file_name, or a wrong height or width: {image!r:.200}"
            raise DataError(cause, path=path, place=f"image {image['id']}", advice="Mend that entry.") from None
    return names, sizes
