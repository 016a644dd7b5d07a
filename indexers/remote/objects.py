"""Small objects that are read and written whole: side files, indexes and seek points."""

from collections.abc import Sequence
from contextlib import suppress

from indexers import limits
from indexers.errors import Unavailable
from indexers.remote.access import Access
from indexers.remote.failures import Denied, NotFound, retrying_async
from indexers.remote.ranges import LARGEST_REQUEST
from indexers.remote.stopping import GRACE_SECONDS
from indexers.remote.systems import filesystem
from indexers.remote.urls import WEB, name_of
from indexers.remote.waiting import each

_TRIES = 3  # at an object that is replaced between two of its pieces
_FIRST_BYTES = 64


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
