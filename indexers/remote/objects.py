"""Small objects that are read and written whole: side files, indexes and seek points."""

from collections.abc import Sequence
from contextlib import suppress

from indexers import limits
from indexers.errors import Unavailable
from indexers.remote.access import Access
from indexers.remote.failures import Denied, NotFound, retrying
from indexers.remote.ranges import LARGEST_REQUEST
from indexers.remote.systems import filesystem
from indexers.remote.urls import WEB, name_of
from indexers.remote.waiting import each

_TRIES = 3  # at an object that is replaced between two of its pieces


def read_all(names: Sequence[str], limit: limits.Limit | None = None) -> list[bytes | None]:
    """None for one that is absent. A store that may not be listed refuses the request for such a one."""

    async def read(access: Access) -> bytes | None:
        with suppress(NotFound, Denied):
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
        return None

    return each(read, list(map(Access.to, names)))


def exist(names: Sequence[str]) -> list[bool]:
    async def exists(access: Access) -> bool:
        with suppress(NotFound, Denied):
            return not (await access.get(0, 1)).is_folder
        return False

    return each(exists, list(map(Access.to, names)))


def write(name: str, data: bytes) -> None:
    """Readers see the old object or the new one, and never a part."""
    if name.startswith(WEB):
        raise Unavailable(
            "cannot be written: a web server is only read", path=name_of(name), advice="Use s3:// or gs://."
        )
    system, path = filesystem(name)
    retrying(name, lambda: system.pipe_file(path, data), doing="written")


def remove(name: str) -> None:
    if not name.startswith(WEB):
        system, path = filesystem(name)
        with suppress(NotFound):
            retrying(name, lambda: system.rm_file(path), doing="removed")
