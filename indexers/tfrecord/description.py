"""The features.json of TensorFlow Datasets, in each spelling that TFDS reads.

A feature is a protocol buffer as JSON, which may hold further JSON as text ("jsonFeature"). Or it is the older
{"type": class, "content": ...}, whose content is such a message if there is a "proto_cls", and else plain JSON.
"""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from indexers.limits import RECORD_BYTES
from indexers.tfrecord.schema import BYTE_STRINGS, Shape

Node = dict[str, Any]

_NUMBERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
_DTYPES = {name: np.dtype(name) for name in [*_NUMBERS, "float16", "float32", "float64"]} | {"string": BYTE_STRINGS}
# Each kind of feature, as a message calls it, and the Python classes and messages that are of that kind.
_KINDS = {
    "featuresDict": ("FeaturesDict",),
    "sequence": ("Sequence", "Dataset"),
    "tensor": ("Tensor", "Scalar", "TensorFeature"),
    "audio": ("Audio", "AudioFeature"),
    "boundingBox": ("BBoxFeature", "BoundingBoxFeature"),
    "classLabel": ("ClassLabel",),
    "image": ("Image", "LabeledImage", "ImageFeature"),
    "video": ("Video", "VideoFeature"),
    "text": ("Text", "TextFeature"),
    "translation": ("TranslationVariableLanguages", "TranslationFeature"),
}
_KIND_OF_CLASS = {name: kind for kind, names in _KINDS.items() for name in names}


class Declaration(NamedTuple):
    """path: the keys that lead to the feature. encoding: "none", "bytes", "zlib" or "picture"."""

    path: tuple[str, ...]
    dtype: np.dtype[Any]
    shape: Shape
    encoding: str = "none"

    @property
    def name(self) -> str:
        return "/".join(self.path)

    @property
    def file_stem(self) -> str:
        """How the names of the feature's own files start."""
        return "-".join(key.replace("/", ".") for key in self.path)


def declarations(node: Node, path: tuple[str, ...] = (), outer: Shape = ()) -> Iterator[Declaration]:
    """The features of known kinds under a node. Each sequence around one adds an axis."""
    kind, content, is_message = _opened(node)
    if kind == "featuresDict":
        for key, child in (content.get("features", {}) if is_message else content).items():
            yield from declarations(child, (*path, key), outer)
    elif kind == "sequence":
        yield from declarations(content["feature"], path, (*outer, _length(content.get("length")) or None))
    elif kind == "classLabel":
        yield Declaration(path, _DTYPES["int64"], outer)
    elif kind == "boundingBox":
        yield Declaration(path, _DTYPES["float32"], (*outer, 4))
    elif kind == "video":
        yield Declaration(path, BYTE_STRINGS, (*outer, None))
    elif kind == "translation" and (content.get("variableLanguagesPerExample") or not is_message):
        yield from (Declaration((*path, key), BYTE_STRINGS, (*outer, None)) for key in ("language", "translation"))
    elif kind == "text" or (kind == "image" and outer) or content.get("lazyDecode") or content.get("lazy_decode"):
        yield Declaration(path, BYTE_STRINGS, outer)
    elif kind in ("tensor", "audio", "image") and content.get("dtype") in _DTYPES:
        lengths = content.get("shape", {}).get("dimensions", []) if is_message else content["shape"]
        shape = (*outer, *map(_length, lengths))
        if len(shape) > 32 or math.prod(filter(None, shape)) > RECORD_BYTES.value:
            raise ValueError(f"the shape of {'/'.join(path)} is too large")
        encoding = "picture" if kind == "image" else content.get("encoding", "none").lower()
        yield Declaration(path, _DTYPES[content["dtype"]], shape, encoding)


def _opened(node: Node) -> tuple[str | None, Node, bool]:
    """A feature's kind, its content, and whether that is a message."""
    if "type" in node:
        class_name, content, is_message = node.get("proto_cls") or node["type"], node["content"], node.get("proto_cls")
    elif "jsonFeature" in node:
        class_name, content, is_message = node["pythonClassName"], node["jsonFeature"]["json"], False
    else:
        return next(((kind, node[kind], True) for kind in _KINDS if kind in node), (None, {}, True))
    if not (kind := _KIND_OF_CLASS.get(class_name.rpartition(".")[2])):
        return None, {}, False
    return kind, json.loads(content) if isinstance(content, str) else content, bool(is_message)


def _length(stated: str | int | None) -> int | None:
    return None if stated is None or int(stated) < 0 else int(stated)
