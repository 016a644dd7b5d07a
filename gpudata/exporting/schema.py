"""How each field is stored in a format, or why it cannot be, and what its files are called.

A name that comes from the data never leads out of the export's folder, and no two samples get the same name.
"""

import math
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, filterfalse
from typing import Any, NoReturn

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.datasets.columns import common_shape
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import has_headers
from gpudata.datasets.keys import SUFFIX
from gpudata.exporting.feed import Chunk, ExportFeed
from gpudata.exporting.settings import Settings, targets_that
from gpudata.fields import Field, Shape
from gpudata.loading.order import Picks
from indexers.base.errors import despite_damage
from indexers.codecs.pictures.writing import fits_png
from indexers.formats.registry import is_named_like_archive
from indexers.formats.writers import GridWriter, ShardWriter, StoredField, Writer

_UNSAFE = re.compile(r"[/\\\x00-\x1f\x7f]|^\.|^$|^(?=gpudata-)", re.IGNORECASE)
_LONGEST = 200  # bytes, which leaves room for numbers and a suffix
_AT_ONCE = 2**17  # samples whose paths are looked up together
_SEARCHED = 2**8  # samples that are read together in the search for a value

Schema = dict[str, StoredField]


def schema_of(feed: ExportFeed, probes: Sequence[Chunk]) -> Schema:
    """How each field is stored, judged by a few chunks. The shapes are settled when all samples have been seen."""
    with_headers = {name for chunk in probes for name in chunk.headers}
    if feed.records is not None:
        storages = {name: feed.records.copier.storage(name) for name in feed.dataset.fields}
        return {
            name: StoredField(vars(feed.dataset.fields[name]), encoding, "", feature, name in with_headers)
            for name, (encoding, feature) in storages.items()
        }
    settings, writer, planned = feed.settings, feed.settings.writer, {}
    for name in probes[0].samples.fields:
        present = [chunk.samples for chunk in probes if name in chunk.samples.shapes] or [probes[0].samples]
        field, value = present[0].fields[name], present[0].columns[name][0]
        if field.dtype.hasobject and not _tells_its_type(value):  # text and bytes have one dtype
            values = chain((one.columns[name][0] for one in present), _all_values(feed, name))
            value = next(filter(_tells_its_type, values), value)
        if feed.ops or settings.max_side:
            field = replace(field, shape=common_shape(one.shapes.get(name, field.shape) for one in present))
        encoding = _encoding(settings, writer, field, value) or _refuse(settings, name, field, value)
        encoded = encoding == "picture" and (isinstance(value, bytes) or _decodes_as_it_is(field))
        planned[name] = replace(field, encoded=encoded), encoding
    labels = [name for name, (_, encoding) in planned.items() if encoding == "folder"]
    if labels[1:] or len(labels) == len(planned):
        name = next(name for name in labels if name != "label" or not labels[1:])
        _refuse(settings, name, planned[name][0], 0)
    filed = [name for name in planned if name not in labels and settings.layout != "shards"]
    wanted = filed + (writer.reserved(list(map(_safe, filed))) if isinstance(writer, GridWriter) else [])
    folders = dict(zip(filed, distinct_folders(wanted), strict=False)) if wanted[1:] else {}

    def feature(name: str, field: Field, encoding: str) -> dict[str, Any] | None:
        if isinstance(writer, GridWriter):
            return writer.feature(
                field.dtype,
                field.shape,
                [one.samples.columns[name][0] for one in probes if name in one.samples.columns],
            )
        return writer.feature(name, field.dtype, field.shape, encoding) if isinstance(writer, ShardWriter) else None

    return {
        name: StoredField(
            vars(field), encoding, folders.get(name, ""), feature(name, field, encoding), name in with_headers
        )
        for name, (field, encoding) in planned.items()
    }


def _tells_its_type(value: Any) -> bool:
    return value is not None and not (isinstance(value, list) and not value)


def _all_values(feed: ExportFeed, name: str) -> Iterator[Any]:
    """A field's values in the source, from the first sample on. They are read only as far as they are asked for."""
    dataset = feed.dataset
    for first in range(0, len(dataset) if name in dataset.fields else 0, _SEARCHED):
        with despite_damage():
            yield from dataset.read(np.arange(first, min(first + _SEARCHED, len(dataset))), [name], Reading())[name]


def settled(schema: Schema, shapes: Mapping[str, Shape | None], as_planned: bool) -> Schema:
    """The schema with the shape that all samples of each field have in common.

    With `as_planned`, a length that the source declared as varying stays so, even if all samples agree on it.
    """
    result = dict(schema)
    for name, shape in shapes.items():
        declared = schema[name].declared
        if as_planned or declared["kind"] in ("boxes", "keypoints"):
            shape = common_shape([shape, declared["shape"]])
        result[name] = replace(schema[name], declared=declared | {"shape": shape})
    return result


def losses(feed: ExportFeed, schema: Schema) -> list[str]:
    """What an export gives up through its options, its choice of fields and its dtypes, in words."""
    settings, found = feed.settings, list(feed.keeper.lossy if feed.keeper else ())
    if removed := [name for name in feed.dataset.fields if name not in schema]:
        found.append(f"what the ops removed or renamed: {', '.join(removed)}")
    for name, stored in schema.items():
        dtype, before = stored.declared["dtype"], feed.dataset.fields.get(name)
        if quality_of(stored, settings):
            found.append(f"{name}: JPEG of quality {settings.quality}")
        if settings.quantize and dtype.kind == "f" and stored.declared["kind"] == "image":
            found.append(f"{name}: floats quantised to 1/{settings.quantize:g} of their noise")
        if before and before.dtype.kind in "iuf" and dtype.kind in "biuf" and not _holds(dtype, before.dtype):
            found.append(f"{name}: {before.dtype} narrowed to {dtype}")
    if not any(stored.headers for stored in schema.values()) and has_headers(feed.dataset):
        found.append("the FITS headers, which go with none of these fields")
    if settings.quality and not any(quality_of(stored, settings) for stored in schema.values()):
        raise ValueError("quality is for uint8 images of one or three channels, and there is none: leave it out")
    if settings.max_side:
        found.append(f"images are shrunk to at most {settings.max_side} pixels a side")
    return found


def _holds(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """Whether a dtype holds all values of another. NumPy calls int64 to float64 safe, though it rounds."""
    return np.can_cast(narrow, wide) and (wide.kind == narrow.kind or wide.itemsize > narrow.itemsize)


def quality_of(stored: StoredField, settings: Settings) -> int | None:
    """The quality of a field's JPEGs, or None if it gets none. JPEG would give a mask classes that it never had."""
    is_photo = stored.encoding == "picture" and stored.declared["kind"] == "image"
    return settings.quality if is_photo and stored.declared["dtype"] == np.uint8 else None


def _encoding(settings: Settings, writer: Writer, field: Field, value: Any) -> str | None:
    """How a writer stores a field, or None if it cannot."""
    if field.has_instances and writer.keeps_planes and field.dtype == np.uint8 and not settings.decoded:
        return "planes"
    if field.has_pixels and writer.keeps_pictures and not settings.decoded:
        wanted = field.encoded or not writer.keeps_arrays or settings.quality
        plain = field.axes in ("HW", "HWC", "CHW") and field.frames is None and len(field.shape or ()) <= 3
        if isinstance(value, bytes) or (wanted and plain and fits_png(field.dtype, math.prod(field.channel_shape))):
            return "picture"
    return writer.encoding(field.kind, field.dtype, field.shape, value)


def _refuse(settings: Settings, name: str, field: Field, value: Any) -> NoReturn:
    able = targets_that(lambda writer: writer.is_general and _encoding(settings, writer, field, value))
    cure = f"Export to {able}" if able else "Turn it into numbers or bytes with an op"
    limits = f"; it takes {settings.writer.limits}" if settings.writer.limits else ""
    raise ValueError(
        f"{settings.to} cannot hold the field {name!r} ({field}){limits}. "
        f"{cure}, or leave it out by choosing the others with --field or fields="
    )


def _decodes_as_it_is(field: Field) -> bool:
    """Whether a picture file of these pixels gives them back without being told their shape."""
    channels = math.prod(field.channel_shape)
    if field.kind == "mask":
        return field.axes == ("HW" if channels == 1 else "HWC")
    return field.axes == "HWC" and (channels == 3 or field.dtype != np.uint8)


def _safe(name: str) -> str:
    """A name that is safe as one step of a path: not hidden, not one of the export's own, and not too long."""
    name = _UNSAFE.sub("_", name)
    return name if name.isascii() and len(name) <= _LONGEST else _shortened(name)


def _shortened(name: str) -> str:
    return name.encode(errors="replace")[:_LONGEST].decode(errors="ignore")


def _folded(name: str) -> str:
    """A name as it is compared by a file system that ignores case and the spelling of accents."""
    return unicodedata.normalize("NFD", name).casefold()


def distinct_folders(names: Sequence[str]) -> list[str]:
    """A safe folder name for each name. If two would be the same, all begin with their number."""
    folders = [_safe(name) for name in names]
    if len(set(map(_folded, folders))) == len(folders):
        return folders
    return [f"{number:0{len(str(len(names) - 1))}}-{folder}" for number, folder in enumerate(folders)]


@dataclass(frozen=True)
class Names:
    """The rule by which an export's samples are named.

    A sample that is a file is named by its path under `root`, without the suffix. If there is no `root`, samples are
    named by their positions. If paths would collide, even by letter case, all end in "-POSITION". With several epochs,
    all end in "-epochN".

    digits: the width of a position, or 0 if the names need none.
    epoch_digits: the width of an epoch's number, or 0 for a single epoch.
    """

    root: str | None
    digits: int
    epoch_digits: int

    @classmethod
    def for_export(cls, dataset: Dataset, length: int, epochs: int, has_class_folders: bool) -> "Names":
        root = _root(dataset)
        names = cls(root, max(len(str(length - 1)), 6), len(str(epochs - 1)) if epochs > 1 else 0)
        if root is None or length > len(dataset):
            return names
        keys, inner_keys = np.empty(len(dataset), np.int64), []
        for first in range(0, len(dataset), _AT_ONCE):
            paths = dataset.places(np.arange(first, min(first + _AT_ONCE, len(dataset)))).paths
            stems = [_folded(names._stem(path)) for path in paths]
            keys[first : first + _AT_ONCE] = list(map(hash, stems))
            if has_class_folders:  # "cat/a" and "a" would both be "cat/a" if both are cats
                inner_keys.append(np.array([hash(stem.partition("/")[2]) for stem in stems], np.int64))
        keys.sort()
        is_taken = (keys[keys[:-1].searchsorted(inner)] == inner for inner in inner_keys)
        collide = (keys[1:] == keys[:-1]).any() or any(map(np.any, is_taken))
        return names if collide else replace(names, digits=0)

    def of(self, dataset: Dataset, picks: Picks) -> list[str]:
        numbers = [f"{position:0{self.digits}}" for position in picks.positions.tolist()]
        epoch = f"-epoch{picks.epoch:0{self.epoch_digits}}" if self.epoch_digits else ""
        if self.root is None:
            return [number + epoch for number in numbers]
        reading = Reading(epoch=picks.epoch)
        stems = (self._stem(dataset.origin(index, None, reading).path or "") for index in picks.indices.tolist())
        if not self.digits:
            return [stem + epoch for stem in stems]
        return [f"{stem}-{number}{epoch}" for stem, number in zip(stems, numbers, strict=True)]

    def _stem(self, path: str) -> str:
        relative = SUFFIX.sub("", os.path.normpath(path).removeprefix(self.root or "").lstrip("/"))
        *folders, name = relative.split("/")
        return "/".join(map(_safe, [*filterfalse(is_named_like_archive, folders), name]))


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
