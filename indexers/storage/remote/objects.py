"""Reading ranges of objects, and reading and writing small ones whole."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from indexers.base import limits
from indexers.base.errors import Unavailable
from indexers.base.tasks import GRACE_SECONDS
from indexers.storage.remote.requests import Access, Denied, NotFound, Version, each, filesystem, retrying_async
from indexers.storage.urls import WEB, name_of

WIDEST_GAP = 2**16  # a request costs about as much as this many bytes more in another
LARGEST_REQUEST = 2**23

_REOPEN = "Open the dataset again to index it as it is now, and leave its objects alone while they are read."

_TRIES = 3  # at an object that is replaced between two of its pieces
_FIRST_BYTES = 64

# Ranges of objects, in as few requests as pays, all at once.


class Range(NamedTuple):
    """The bytes of an object from `start` on, which are to fill `out`."""

    name: str
    version: Version
    start: int
    out: memoryview


class _Request:
    def __init__(self, access: Access, first: Range) -> None:
        self.access, self.version, self.ranges = access, first.version, [first]
        self.start, self.end = first.start, first.start + len(first.out)

    def takes(self, other: Range) -> bool:
        end = max(self.end, other.start + len(other.out))
        if other.name != self.access.name or other.start > self.end + WIDEST_GAP or end - self.start > LARGEST_REQUEST:
            return False
        self.ranges.append(other)
        self.end = end
        return True

    async def send(self) -> list[bytes | memoryview]:
        """The bytes of each range."""
        pieces, at = [], self.start
        while at < self.end:  # a server may send less than it is asked for, and say so
            reply = await self.access.get(at, self.end)
            if reply.version != self.version or not reply.data:
                raise Unavailable("the object changed after it was indexed", path=self.access.name, advice=_REOPEN)
            pieces.append(reply.data)
            at += len(reply.data)
        data = b"".join(pieces)
        # A view would hold the gaps too until the last request ends, and those may be many times the ranges.
        source = memoryview(data) if len(data) <= 2 * sum(len(one.out) for one in self.ranges) else data
        return [source[start - self.start : start - self.start + len(out)] for _, _, start, out in self.ranges]


def fill(ranges: Iterable[Range]) -> None:
    """Only the calling thread writes to `out`, so a request that outlives an error can spoil nothing."""
    parts = [
        Range(name, version, start + at, out[at : at + LARGEST_REQUEST])
        for name, version, start, out in ranges
        for at in range(0, len(out), LARGEST_REQUEST)
    ]
    accesses = {name: Access.to(name) for name in {part.name for part in parts}}
    requests: list[_Request] = []
    for part in sorted(parts, key=lambda part: (part.name, part.start)):
        if not (requests and requests[-1].takes(part)):
            requests.append(_Request(accesses[part.name], part))
    for request, found in zip(requests, each(_Request.send, requests), strict=True):
        for part, data in zip(request.ranges, found, strict=True):
            part.out[:] = data


# Small objects that are read and written whole: side files, indexes and seek points.


async def whole(access: Access, limit: limits.Limit | None = None) -> bytes:
    for _ in range(_TRIES):
        first = reply = await access.get(0, LARGEST_REQUEST)
        if limit:
            limit.check(first.version.size, path=access.name)
        data = bytearray(first.data)
        while reply.data and reply.version == first.version and len(data) < first.version.size:
            reply = await access.get(len(data), first.version.size)
            data += reply.data
        if reply.version == first.version and len(data) == first.version.size:
            return bytes(data)
    raise Unavailable("the object keeps changing", path=access.name, advice="Wait until it is written.")


def read_all(names: Sequence[str], limit: limits.Limit | None = None) -> list[bytes | None]:
    """None for one that is absent. A store that may not be listed refuses the request for such a one."""

    async def read(access: Access) -> bytes | None:
        with suppress(NotFound, Denied):
            return await whole(access, limit)
        return None

    return each(read, list(map(Access.to, names)))


def first_bytes(names: Sequence[str]) -> list[bytes | None]:
    """None for one that is absent, as above, or a folder."""

    async def first(access: Access) -> bytes | None:
        with suppress(NotFound, Denied):
            reply = await access.get(0, _FIRST_BYTES)
            return None if reply.is_folder else reply.data
        return None

    return each(first, list(map(Access.to, names)))


def write(name: str, data: bytes) -> None:
    """Readers see the old object or the new one, and never a part."""
    if name.startswith(WEB):
        raise Unavailable(
            "cannot be written: a web server is only read", path=name_of(name), advice="Use s3:// or gs://."
        )
    system, path = filesystem(name)
    each(lambda url: retrying_async(url, lambda: system._pipe_file(path, data), "written"), [name], GRACE_SECONDS)


def remove(name: str) -> None:
    if not name.startswith(WEB):
        system, path = filesystem(name)
        with suppress(NotFound):
            each(lambda url: retrying_async(url, lambda: system._rm_file(path), "removed"), [name])
