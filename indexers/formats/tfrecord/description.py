"""What a TFDS folder declares: dtypes and shapes in features.json, and class names in text files.

A feature is a protocol buffer as JSON, which may hold further JSON as text ("jsonFeature"). Or it is the older
{"type": class, "content": ...}, whose content is such a message if there is a "proto_cls", and else plain JSON.
"""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from indexers.base.errors import DataError
from indexers.base.limits import RECORD_BYTES
from indexers.contract import Feature
from indexers.formats.tfrecord import wire
from indexers.formats.tfrecord.schema import BYTE_STRINGS, FeatureSpec, Shape
from indexers.formats.tfrecord.tfds import ADVICE, INFO, parse_json
from indexers.storage.paths import exists, read_texts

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
    """A feature as TFDS declares it.

    path: the keys that lead to it.
    encoding: "none", "bytes", "zlib" or "picture".
    """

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


def with_declarations(specs: dict[str, FeatureSpec], paths: Sequence[str]) -> dict[str, FeatureSpec]:
    """The specs with what the first shard's folder declares, if it is a TFDS folder."""
    folder = os.path.dirname(paths[0]) if len(paths) else ""
    if not specs or not exists(os.path.join(folder, INFO)):
        return specs
    path = os.path.join(folder, "features.json")
    try:
        declared = {one.name: one for one in declarations(parse_json(read_texts([path])[0], path))}
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"is not a description of TFDS features: {error!r}", path=path, advice=ADVICE) from None
    classes = _class_names(folder, {name: declared.get(name) for name in specs})
    specs = dict(specs)
    for name, spec in specs.items():
        if name in declared and not spec.key.stepped:
            spec = specs[name] = _declared(spec, declared[name])
        if name in classes:
            specs[name] = replace(spec, feature=replace(spec.feature, classes=classes[name]))
    return specs


def _class_names(folder: str, features: dict[str, Declaration | None]) -> dict[str, tuple[str, ...]]:
    """The names of each feature's classes. Without a declaration, a slash may be of nesting or of the key itself."""
    files = [
        (name, f"{stem}.labels.txt")
        for name, declared in features.items()
        for stem in ([declared.file_stem] if declared else dict.fromkeys(name.replace("/", sign) for sign in ".-"))
    ]
    texts = read_texts([os.path.join(folder, file) for _, file in files])
    return {
        name: tuple(line.strip() for line in text.split("\n") if line.strip())
        for (name, _), text in zip(files, texts, strict=True)
        if text is not None
    }


def _declared(spec: FeatureSpec, declaration: Declaration) -> FeatureSpec:
    """The spec as declared, or as it was where the declaration cannot be about what is stored."""
    _, dtype, shape, encoding = declaration
    if encoding == "picture":
        return _declared_picture(spec, declaration)
    feature = Feature("value", dtype, shape)
    if shape.count(None) > 1:
        return spec
    if encoding in ("bytes", "zlib") and spec.kind == wire.BYTES and not dtype.hasobject:
        return FeatureSpec(
            spec.key, spec.kind, (None,), feature, "zlib" if encoding == "zlib" else "raw", declared=True
        )
    kind = {"O": wire.BYTES, "f": wire.FLOATS}.get(dtype.kind, wire.INTEGERS)
    if spec.kind not in (kind, wire.NO_KIND) or (dtype.hasobject and len(shape) != 1):
        return spec
    return FeatureSpec(spec.key, kind, shape, feature, declared=True)


def _declared_picture(spec: FeatureSpec, declaration: Declaration) -> FeatureSpec:
    """The spec of a declared picture. One with floats or alpha, which a picture column lacks, is decoded when read."""
    _, dtype, shape, _ = declaration
    if spec.encoding != "picture" or len(shape) != 3:
        return spec
    if (dtype.name, shape[2]) in (("float32", 1), ("uint8", 2), ("uint8", 4)):
        return FeatureSpec(spec.key, spec.kind, (), Feature("image", dtype, shape), "bands", declared=True)
    return spec
