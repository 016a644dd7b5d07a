"""How Examples are encoded, and a plain parser that spares a few large records the wait for compiled code.

The numbers are protobuf's field numbers:

    Example          {1 Features {1 entry {1 key, 2 Feature}}}
    SequenceExample  the same, and {2 FeatureLists {1 entry {1 key, 2 FeatureList {1 Feature}}}}
    Feature          one of {1 BytesList, 2 FloatList, 3 Int64List}, each {1 value}
"""

from dataclasses import dataclass
from typing import NamedTuple

SOUND, BAD_LENGTH, OTHER_LENGTH, BAD_PAYLOAD = range(4)  # verdicts on a record's frame
BROKEN, NO_KIND, BYTES, FLOATS, INTEGERS = range(-1, 4)  # kinds of Feature
FIRST, SECOND, THIRD = (number << 3 | 2 for number in (1, 2, 3))  # tags of fields that have a length

_TOP_BITS = bytes(byte >> 7 for byte in range(256))
_ENDLESS_NUMBER = b"\1" * 10


class Key(NamedTuple):
    """A feature's stored name, and whether it is one of a SequenceExample's feature lists."""

    name: str
    stepped: bool


class Outline(NamedTuple):
    """A Feature's kind and count of values, and its value if that is one byte string."""

    kind: int
    length: int
    string: memoryview | None = None


@dataclass
class Allowance:
    """How many more headers and fields this process may take in Python. All of them cost less than importing numba."""

    steps: int = 50_000

    def spend(self) -> bool:
        """Take a step, if one is left."""
        self.steps -= 1
        return self.steps >= 0


ALLOWANCE = Allowance()


class Declined(Exception):
    """A message is left to compiled code: it is not as protobuf's own writers make it, or the allowance is spent."""


def outline(payload: memoryview) -> dict[Key, list[Outline]]:
    """The Features of an Example by key: one for each step of a feature list, and otherwise one."""
    found: dict[Key, list[Outline]] = {}
    for tag, entries in _fields(payload, FIRST, SECOND):
        for _, entry in _fields(entries, FIRST):
            parts = dict(fields := _fields(entry, FIRST, SECOND))
            if not len(fields) == len(parts) == 2:
                raise Declined
            key = Key(str(parts[FIRST], "utf-8", "backslashreplace"), tag == SECOND)
            if key in found:
                raise Declined
            features = [step for _, step in _fields(parts[SECOND], FIRST)] if key.stepped else [parts[SECOND]]
            found[key] = [_outline_of(feature) for feature in features]
    return found


def _outline_of(feature: memoryview) -> Outline:
    if not feature:
        return Outline(NO_KIND, 0)
    (tag, listed), *others = _fields(feature, FIRST, SECOND, THIRD)
    kind, values = tag >> 3, [value for _, value in _fields(listed, FIRST)]
    if others or (kind != BYTES and len(values) > 1):
        raise Declined
    if kind == BYTES:
        return Outline(kind, len(values), values[0] if len(values) == 1 else None)
    if kind == FLOATS and (nbytes := sum(map(len, values))) % 4 == 0:
        return Outline(kind, nbytes // 4)
    continued = b"".join(values).translate(_TOP_BITS)
    if kind == FLOATS or continued.endswith(b"\1") or _ENDLESS_NUMBER in continued:
        raise Declined
    return Outline(kind, continued.count(0))


def _fields(message: memoryview, *tags: int) -> list[tuple[int, memoryview]]:
    """The tag and the value of each field, all of which must have one of `tags`."""
    fields, at = [], 0
    while at < len(message):
        tag, size, byte = message[at], 0, 128
        for count, byte in enumerate(message[at + 1 : at + 6]):
            size, start = size | (byte & 127) << 7 * count, at + count + 2
            if byte < 128:
                break
        if byte >= 128 or tag not in tags or (at := start + size) > len(message) or not ALLOWANCE.spend():
            raise Declined
        fields.append((tag, message[start:at]))
    return fields
