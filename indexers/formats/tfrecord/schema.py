"""What records were seen to hold, and what that makes of each feature."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from indexers.contract import Feature
from indexers.formats.tfrecord import wire
from indexers.formats.tfrecord.wire import Key

Shape = tuple[int | None, ...]

DTYPES: dict[int, np.dtype[Any]] = {wire.FLOATS: np.dtype(np.float32), wire.INTEGERS: np.dtype(np.int64)}
BYTE_STRINGS = np.dtype(object)
VARIES = -1


class Content(NamedTuple):
    """What a byte string decodes to."""

    encoding: Literal["bytes", "picture", "tensor"]
    dtype: str = "object"
    shape: Shape | None = ()

    def merged(self, other: "Content") -> "Content":
        if self.encoding != other.encoding:  # a damaged picture is still a picture, but a tensor must be beyond doubt
            return next((one for one in (self, other) if one.encoding == "picture"), Content("bytes"))
        if self.encoding == "picture":  # a field has one kind of pixels, and a picture of another is an error
            return self
        if self.encoding == "tensor" and self.dtype != other.dtype:
            return Content("bytes")
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return self._replace(shape=None)
        return self._replace(shape=tuple(a if a == b else None for a, b in zip(self.shape, other.shape, strict=True)))


class Seen(NamedTuple):
    """One feature over some records. A count is 0 while there was nothing to count, and VARIES once two differ."""

    kind: int = wire.NO_KIND
    length: int = 0  # of the lists that hold something
    empty: bool = False  # whether a list held nothing
    steps: int = 0
    content: Content | None = None

    def merged(self, other: "Seen") -> "Seen":
        # An empty list says little about the kind, since writers make them of any.
        kind = self.kind if self.length or (self.kind and not other.length) else other.kind
        content = self.content.merged(other.content) if self.content and other.content else None
        length, steps = _common(self.length, other.length), _common(self.steps, other.steps)
        return Seen(kind, length, self.empty or other.empty, steps, content or self.content or other.content)


def _common(first: int, second: int) -> int:
    """The count of two sets of records together, where 0 is no count yet."""
    if first and second and first != second:
        return VARIES
    return first or second


Schema = dict[Key, Seen]


def note(schema: Schema, key: Key, seen: Seen) -> None:
    schema[key] = schema[key].merged(seen) if key in schema else seen


def to_json(schema: Schema) -> list[Any]:
    return [[*key, *seen[:-1], seen.content and _content_json(seen.content)] for key, seen in sorted(schema.items())]


def _content_json(content: Content) -> list[Any]:
    return [content.encoding, content.dtype, None if content.shape is None else list(content.shape)]


def from_json(shards: Iterable[list[Any]]) -> Schema:
    schema: Schema = {}
    for shard in shards:
        for name, stepped, kind, length, empty, steps, content in shard:
            if content:
                encoding, dtype, shape = content
                content = Content(encoding, dtype, None if shape is None else tuple(shape))
            note(schema, Key(name, stepped), Seen(kind, length, empty, steps, content))
    return schema


@dataclass(frozen=True)
class FeatureSpec:
    """How to read one feature.

    shape: of one stored list (of one step's, in a feature list), with at most one None.
    encoding: of a byte string. "raw" and "zlib" hold an array's bytes, and the list is that array's first axes.
        "bands" is a picture that TFDS declares with alpha, or as floats.
    declared: whether the shape is a promise by the dataset, and not only what the index saw.
    """

    key: Key
    kind: int
    shape: Shape
    feature: Feature
    encoding: Literal["bytes", "picture", "tensor", "raw", "zlib", "bands"] = "bytes"
    declared: bool = False


def specs_of(schema: Schema) -> dict[str, FeatureSpec]:
    """Each feature's spec under its stored name, unless a feature list shares that with a context feature."""
    return {
        f"feature_lists/{key.name}" if key.stepped and Key(key.name, False) in schema else key.name: _spec(key, seen)
        for key, seen in sorted(schema.items())
    }


def _spec(key: Key, seen: Seen) -> FeatureSpec:
    shape = _list_shape(key, seen)
    dtype = DTYPES.get(seen.kind, BYTE_STRINGS)
    if key.stepped:
        steps = seen.steps if seen.steps > 0 else None
        return FeatureSpec(key, seen.kind, shape, Feature("value", dtype, (steps, *shape)))
    if seen.kind == wire.BYTES and seen.content and shape == ():
        encoding, decoded_dtype, decoded_shape = seen.content
        feature = Feature("picture" if encoding == "picture" else "value", np.dtype(decoded_dtype), decoded_shape)
        return FeatureSpec(key, seen.kind, shape, feature, encoding)
    return FeatureSpec(key, seen.kind, shape, Feature("value", dtype, shape))


def _list_shape(key: Key, seen: Seen) -> Shape:
    # The ImageNet and Object Detection layouts keep a value for each object here, even if every picture has one.
    if key.name.startswith("image/object/"):
        return (None,)
    if seen.kind == wire.NO_KIND or (seen.length == 1 and not (key.stepped and seen.empty)):
        return ()
    return (seen.length if seen.length > 1 and not seen.empty else None,)
