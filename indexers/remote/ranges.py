"""Ranges of objects, in as few requests as pays, all at once."""

from collections.abc import Iterable
from typing import NamedTuple

from indexers.errors import Unavailable
from indexers.remote.access import Access, Version
from indexers.remote.waiting import each

WIDEST_GAP = 2**16  # a request costs about as much as this many bytes more in another
LARGEST_REQUEST = 2**23

_REOPEN = "Open the dataset again to index it as it is now, and leave its objects alone while they are read."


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
