"""How each field is stored in a target, or why it cannot be."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpudata.datasets.samples import common_shape
from gpudata.exporting.feed import Chunk, Feed
from gpudata.exporting.naming import distinct_folders
from gpudata.exporting.settings import Settings
from gpudata.exporting.tracing import has_headers
from gpudata.fields import Field, Shape
from indexers.exports.manifest import StoredField
from indexers.exports.records import storage_in
from indexers.fits import writing as fits
from indexers.images.writing import fits_png
from indexers.tfrecord.writing import TENSOR_CODES

Schema = dict[str, StoredField]


def schema_of(feed: Feed, probes: Sequence[Chunk]) -> Schema:
    """From a few chunks. The shapes are settled when all samples have been seen."""
    with_headers = {name for chunk in probes for name in chunk.headers}
    if feed.records is not None:
        storages = {name: storage_in(feed.records.table, name) for name in feed.dataset.fields}
        return {
            name: StoredField(vars(feed.dataset.fields[name]), encoding, "", feature, name in with_headers)
            for name, (encoding, feature) in storages.items()
        }
    settings, planned = feed.settings, {}
    for name in probes[0].samples.fields:
        present = [chunk.samples for chunk in probes if name in chunk.samples.shapes] or [probes[0].samples]
        field, value = present[0].fields[name], present[0].columns[name][0]
        if feed.ops or settings.max_side:
            field = replace(field, shape=common_shape(one.shapes.get(name, field.shape) for one in present))
        encoding = _encoding(settings, field, value) or _refuse(settings, name, field, value)
        encoded = encoding == "picture" and (isinstance(value, bytes) or _decodes_as_it_is(field))
        planned[name] = replace(field, encoded=encoded), encoding
    labels = [name for name, (_, encoding) in planned.items() if encoding == "folder"]
    if labels[1:] or len(labels) == len(planned):
        name = next(name for name in labels if name != "label" or not labels[1:])
        _refuse(settings, name, planned[name][0], 0)
    filed = [name for name in planned if name not in labels and settings.layout != "shards"]
    folders = dict(zip(filed, distinct_folders(filed), strict=True)) if filed[1:] else {}
    return {
        name: StoredField(
            vars(field),
            encoding,
            folders.get(name, ""),
            _feature(name, field, encoding) if settings.layout == "shards" else None,
            name in with_headers,
        )
        for name, (field, encoding) in planned.items()
    }


def settled(schema: Schema, shapes: Mapping[str, Shape | None], as_planned: bool) -> Schema:
    """With what the shapes of all samples have in common. `as_planned` leaves free what the source left free."""
    result = dict(schema)
    for name, shape in shapes.items():
        declared = schema[name].declared
        if as_planned or declared["kind"] == "boxes":
            shape = common_shape([shape, declared["shape"]])
        result[name] = replace(schema[name], declared=declared | {"shape": shape})
    return result


def losses(feed: Feed, schema: Schema) -> list[str]:
    """What the options and the choice of fields give up, beyond what ops are for."""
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
        raise ValueError("quality is for uint8 images of one or three channels, and here is none: leave it out")
    if settings.max_side:
        found.append(f"images are shrunk to at most {settings.max_side} pixels a side")
    return found


def _holds(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """NumPy calls int64 to float64 safe, though it rounds."""
    return np.can_cast(narrow, wide) and (wide.kind == narrow.kind or wide.itemsize > narrow.itemsize)


def quality_of(stored: StoredField, settings: Settings) -> int | None:
    """JPEG would give a mask classes that it never had."""
    is_photo = stored.encoding == "picture" and stored.declared["kind"] == "image"
    return settings.quality if is_photo and stored.declared["dtype"] == np.uint8 else None


def _encoding(settings: Settings, field: Field, value: Any, to: str | None = None) -> str | None:
    """None if the target cannot hold the field."""
    to, dtype = to or settings.to, field.dtype
    if field.has_pixels and to in ("tfrecord", "images") and not settings.decoded:
        wanted = field.encoded or to == "images" or settings.quality
        plain = field.axes is not None and field.frames is None and len(field.shape or ()) <= 3
        if isinstance(value, bytes) or (wanted and plain and fits_png(dtype, math.prod(field.channel_shape))):
            return "picture"
    if to == "images":
        return "folder" if field.kind == "value" and dtype.kind in "iu" and field.shape == () else None
    if dtype.hasobject or (to == "tfrecord" and dtype.kind in "SU" and field.shape == ()):
        if to != "fits" and field.shape == () and isinstance(value, bytes | str | None):
            return "text" if isinstance(value, str) else "bytes"
        strings = isinstance(value, list | np.ndarray) and all(isinstance(one, bytes) for one in value)
        return "list" if to == "tfrecord" and (strings or (value is None and len(field.shape or ()) == 1)) else None
    if to == "tfrecord":
        listed = dtype == np.float32 or (dtype.kind in "biu" and dtype != np.uint64)
        if listed and field.shape is not None and len(field.shape) <= 1:
            return "list"
        return "tensor" if dtype in TENSOR_CODES else None
    if to == "fits":
        return None if not fits.holds(dtype) else "scalar" if field.shape == () else "array"
    return "array" if dtype.isbuiltin != 2 and dtype.kind != "T" else None  # another package's dtype has no spelling


def _refuse(settings: Settings, name: str, field: Field, value: Any) -> str:
    able = [to for to in ("npy", "tfrecord") if to != settings.to and _encoding(settings, field, value, to)]
    cure = f"Export to {' or '.join(able)}" if able else "Turn it into numbers or bytes with an op"
    what = "uint8 of 1 or 3 channels, grey uint16, and one class number" if settings.to == "images" else ""
    raise ValueError(
        f"{settings.to} cannot hold the field {name!r} ({field}){what and f'; it takes {what}'}. "
        f"{cure}, or leave it out by choosing the others with --field or fields="
    )


def _decodes_as_it_is(field: Field) -> bool:
    """Whether a picture file of these pixels gives them back without being told their shape."""
    channels = math.prod(field.channel_shape)
    if field.kind == "mask":
        return field.axes == ("HW" if channels == 1 else "HWC")
    return field.axes == "HWC" and (channels == 3 or field.dtype != np.uint8)


def _feature(name: str, field: Field, encoding: str) -> dict[str, Any]:
    kind = "bytes" if encoding != "list" or field.dtype.hasobject else "float" if field.dtype.kind == "f" else "int64"
    several = encoding == "list" and (field.shape != () or field.dtype.hasobject)
    return {"key": name, "stepped": False, "list": kind, "shape": [None] * several}
