"""What a TFDS folder declares about its features: dtypes and shapes in features.json, class names in text files."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from indexers.access.paths import exists, read_texts
from indexers.columns import Feature
from indexers.errors import DataError
from indexers.limits import RECORD_BYTES
from indexers.remote.urls import is_url
from indexers.tfrecord import wire
from indexers.tfrecord.schema import BYTE_STRINGS, Shape, Spec
from indexers.tfrecord.tfds import ADVICE, INFO, parse_json

_NUMBERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
_DTYPES = {name: np.dtype(name) for name in [*_NUMBERS, "float16", "float32", "float64"]} | {"string": BYTE_STRINGS}


class _Declaration(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape
    encoding: str = "none"


def with_declarations(specs: dict[str, Spec], paths: Sequence[str]) -> dict[str, Spec]:
    """Add what the first shard's folder declares, if it is a TFDS folder."""
    folder = os.path.dirname(paths[0]) if len(paths) else ""
    if not specs or not exists(os.path.join(folder, INFO)):
        return specs
    path = os.path.join(folder, "features.json")
    try:
        declarations = dict(_declarations(parse_json(read_texts([path])[0], path), "", ()))
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"is not a description of TFDS features: {error!r}", path=path, advice=ADVICE) from None
    labels = {name: f"{name.replace('/', '-')}.labels.txt" for name in specs}
    if not is_url(folder):  # a feature's name may be one that no file can have
        side_files = set(os.listdir(folder or os.curdir))
        labels = {name: file for name, file in labels.items() if file in side_files}
    texts = dict(zip(labels, read_texts([os.path.join(folder, file) for file in labels.values()]), strict=True))
    specs = dict(specs)
    for name, spec in specs.items():
        if name in declarations and not spec.key.stepped:
            spec = specs[name] = _declared(spec, declarations[name])
        if (text := texts.get(name)) is not None:
            classes = tuple(line.strip() for line in text.split("\n") if line.strip())
            specs[name] = replace(spec, feature=replace(spec.feature, classes=classes))
    return specs


def _declarations(node: dict[str, Any], name: str, outer: Shape) -> Iterator[tuple[str, _Declaration]]:
    """TFDS joins nested names with a slash, and each sequence around a feature adds an axis."""
    if members := node.get("featuresDict", node.get("content", {})):
        for member, child in members.get("features", {}).items() if isinstance(members, dict) else ():
            yield from _declarations(child, f"{name}/{member}" if name else member, outer)
    elif sequence := node.get("sequence"):
        yield from _declarations(sequence["feature"], name, (*outer, _length(sequence.get("length", 0)) or None))
    elif "classLabel" in node:
        yield name, _Declaration(_DTYPES["int64"], outer)
    elif "text" in node or ("image" in node and outer):
        yield name, _Declaration(BYTE_STRINGS, outer)
    elif (tensor := node.get("tensor") or node.get("boundingBoxFeature")) and tensor.get("dtype") in _DTYPES:
        shape = (*outer, *map(_length, tensor.get("shape", {}).get("dimensions", [])))
        if len(shape) > 32 or math.prod(filter(None, shape)) > RECORD_BYTES.value:
            raise ValueError(f"the shape of {name} is too large")
        yield name, _Declaration(_DTYPES[tensor["dtype"]], shape, tensor.get("encoding", "none").lower())


def _length(stated: str | int) -> int | None:
    return int(stated) if int(stated) >= 0 else None


def _declared(spec: Spec, declaration: _Declaration) -> Spec:
    """The spec as declared, or as it was where the declaration cannot be about what is stored."""
    dtype, shape, encoding = declaration
    feature = Feature("value", dtype, shape)
    if shape.count(None) > 1:
        return spec
    if encoding in ("bytes", "zlib") and spec.kind == wire.BYTES and not dtype.hasobject:
        return Spec(spec.key, spec.kind, (None,), feature, "zlib" if encoding == "zlib" else "raw", declared=True)
    kind = {"O": wire.BYTES, "f": wire.FLOATS}.get(dtype.kind, wire.INTEGERS)
    if spec.kind not in (kind, wire.NO_KIND) or (dtype.hasobject and len(shape) != 1):
        return spec
    return Spec(spec.key, kind, shape, feature, declared=True)
