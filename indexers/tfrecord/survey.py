"""Learn the schema from records."""

import functools

import numpy as np

from indexers.arena import Array, Bytes
from indexers.errors import DataError
from indexers.images.describe import describe_picture
from indexers.tfrecord import framing, wire
from indexers.tfrecord.examples import Examples, Key, read_lists
from indexers.tfrecord.schema import VARIES, Content, Schema, Seen, note
from indexers.tfrecord.tensor import parse_tensor

MAX_FEATURES = 2**16  # past this, the keys are data
_STRINGS_OPENED = 8  # of each feature, to see whether they are pictures or tensors


class Survey:
    """Damaged records are passed over here, and named when they are read."""

    def __init__(self) -> None:
        self._schema: Schema = {}
        self._contents: dict[Key, list[Content]] = {}
        self._examples = self._others = 0

    def schema(self) -> Schema:
        """Empty unless most records are Examples."""
        if self._others > self._examples:
            return {}
        return {key: seen._replace(content=_verdict(self._contents.get(key, []))) for key, seen in self._schema.items()}

    def add(self, data: Bytes, bounds: Array) -> None:
        examples = Examples(data, bounds, len(self._schema) + 1)
        intact = framing.verdicts_of(data, bounds) == framing.SOUND
        sound = intact & ~examples.broken
        self._examples += int(np.count_nonzero(sound))
        self._others += int(np.count_nonzero(intact & examples.broken))
        keys, numbers, spans = examples.keys, examples.key_numbers, examples.spans
        if not sound.all():
            kept = sound[examples.rows]
            numbers, spans = numbers[kept], spans[:, kept]
        if any(key.stepped for key in keys):
            numbers, spans = self._open_steps(data, keys, numbers, spans)
        lists = read_lists(data, spans, wire.NO_KIND)
        for number, kind, count in _distinct(numbers, lists.kinds, lists.counts):
            self._note(keys[number], Seen(kind, count, empty=kind != wire.NO_KIND and count == 0))
        self._open_strings(data, keys, numbers, spans, (lists.kinds == wire.BYTES) & (lists.counts == 1))

    def _note(self, key: Key, seen: Seen) -> None:
        if key in self._schema or len(self._schema) < MAX_FEATURES:
            note(self._schema, key, seen)

    def _open_steps(self, data: Bytes, keys: list[Key], numbers: Array, spans: Array) -> tuple[Array, Array]:
        """Put the Features of each FeatureList in its place."""
        stepped = np.array([key.stepped for key in keys])[numbers]
        steps = read_lists(data, spans[:, stepped], wire.BYTES, steps=True)
        for number, _, count in _distinct(numbers[stepped], steps.kinds, steps.counts):
            self._note(keys[number], Seen(steps=count or VARIES))
        step_numbers = numbers[stepped].repeat(steps.counts)
        return np.concatenate([numbers[~stepped], step_numbers]), np.hstack([spans[:, ~stepped], steps.values.T])

    def _open_strings(self, data: Bytes, keys: list[Key], numbers: Array, spans: Array, single: Array) -> None:
        room = np.array([self._room(key) for key in keys], np.int64)
        if not room.any():
            return
        places = np.flatnonzero(single & (room[numbers] > 0))
        strings = read_lists(data, spans[:, places], wire.BYTES, expected=len(places)).values
        filled = strings[:, 1] > strings[:, 0]
        numbers, strings = numbers[places][filled], strings[filled]
        order = numbers.argsort(kind="stable")
        ranks = np.arange(len(order)) - numbers[order].searchsorted(numbers[order])
        for place in order[ranks < room[numbers[order]]].tolist():
            start, end = strings[place]
            self._contents.setdefault(keys[numbers[place]], []).append(_content(data[start:end].tobytes()))

    def _room(self, key: Key) -> int:
        """How many more of a feature's strings to open."""
        wanted = not key.stepped and self._schema.get(key, Seen()).kind == wire.BYTES
        return _STRINGS_OPENED - len(self._contents.get(key, [])) if wanted else 0


def _distinct(numbers: Array, kinds: Array, counts: Array) -> list[tuple[int, int, int]]:
    """Each (key number, kind, count) that occurs among sound lists; where kinds differ, the commonest comes first."""
    base = int(counts.max(initial=0)) + 1
    codes, times = np.unique((numbers * base + counts) * 8 + (kinds - wire.BROKEN), return_counts=True)
    found = [divmod(code, 8) for code in codes[(-times).argsort(kind="stable")].tolist()]
    return [(rest // base, kind + wire.BROKEN, rest % base) for rest, kind in found if kind]


def _content(string: bytes) -> Content:
    if picture := describe_picture(string):
        return Content("picture", picture.dtype.name, picture.shape)
    try:
        array = parse_tensor(string)
    except DataError:
        return Content("bytes")
    return Content("tensor", array.dtype.name, array.shape)


def _verdict(contents: list[Content]) -> Content | None:
    """Pictures must be at least half, since some formats have a signature that other bytes match by chance."""
    if 2 * sum(content.encoding == "picture" for content in contents) < len(contents):
        contents = [Content("bytes") if content.encoding == "picture" else content for content in contents]
    commonest_first = sorted(contents, key=contents.count, reverse=True)
    return functools.reduce(Content.merged, commonest_first) if contents else None


def spread(count: int, nbytes: int, budget: int) -> Array:
    """Evenly spaced places among `count` records of `nbytes` in all: as many as `budget` bytes hold, and both ends."""
    chosen = min(count, max(2, count * budget // max(1, nbytes)))
    return np.arange(chosen, dtype=np.int64) * (count - 1) // max(1, chosen - 1)
