"""A folder in an object store. Outputs are made on the local disk and uploaded, since an object appears only whole."""

import glob
import io
import itertools
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from fnmatch import fnmatchcase
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, TypeVar

from crc32c import crc32c

from indexers.base.errors import DataError, Unavailable
from indexers.storage.files import File, Stamp
from indexers.storage.folder import Folder, Output
from indexers.storage.remote import objects
from indexers.storage.remote.files import opened
from indexers.storage.remote.listing import under
from indexers.storage.remote.objects import Access, Version, whole
from indexers.storage.remote.requests import Denied, NotFound, each, filesystem, in_threads, retrying
from indexers.storage.urls import WEB

T = TypeVar("T")
R = TypeVar("R")

_PIECE_BYTES, _PIECES_AT_ONCE, _MOST_PIECES = 2**24, 4, 9000  # of a large file; S3 takes 10,000
_REMOVED_AT_ONCE = 1000


class RemoteFolder(Folder):
    """A folder in a store. One on a web server can only be read."""

    remote = True

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return in_threads(work, list(items))

    def open(self, name: str, stamp: Stamp) -> AbstractContextManager[File]:
        return opened(self.path(name), Version(stamp.size, stamp.mtime_ns))

    def passing_over_refusals(self) -> AbstractContextManager[None]:
        return suppress(NotFound, Denied)

    def stamps_in(self, folders: Sequence[str]) -> list[dict[str, Stamp]]:
        found: dict[str, dict[str, Stamp]] = {folder: {} for folder in folders}
        with suppress(Denied):  # one listing costs less than one for each
            versions = under(self.path(folders[0]).rstrip("/") if len(found) == 1 else self.root)
            for url in sorted(versions):
                name = url[len(self.root) + 1 :]
                found.get(name.rpartition("/")[0], {})[name] = Stamp(*versions[url], 0)
        return [found[folder] for folder in folders]

    def first_inside(self, paths: Iterable[str]) -> str | None:
        return next((path for path in paths if path.startswith(f"{self.root}/")), None)

    def lies_in(self, source: str, named_alike: bool) -> bool:
        steps, pattern = self.root.split("/"), source.partition("**")[0].rstrip("/").split("/")
        reaches = len(pattern) <= len(steps) + (1 if named_alike else 0)  # as data/*/*.fits does
        pairs = zip(steps, pattern, strict=False)
        return reaches and all(step == wanted or fnmatchcase(step, wanted) for step, wanted in pairs)

    def create(self, fill: Callable[[BinaryIO], str | None], mode: int) -> str | None:
        if name := fill(held := io.BytesIO()):
            objects.write(self.path(name), held.getvalue())
        return name

    def read_all(self, names: Sequence[str]) -> list[bytes | None]:
        return self._each(names, "read", lambda _system, _key, name: whole(Access.to(self.path(name))))

    def checksum(self, name: str) -> int:
        access, crc, done = Access.to(self.path(name)), 0, 0
        while True:
            (reply,) = each(lambda start: access.get(start, start + _PIECE_BYTES), [done])
            crc, done = crc32c(reply.data, crc), done + len(reply.data)
            if done >= reply.version.size or not reply.data:
                return crc

    def names_in(self, folder: str = "") -> set[str]:
        # Where it finds nothing, the `ls` of s3fs lists the folder above, which may be vast or forbidden.
        def request(system: Any, key: str, _name: str) -> Any:
            return system._lsdir(key) if self.root.startswith("s3:") else system._ls(key, detail=True)

        (found,) = self._each([folder], "listed", request)
        start = f"{filesystem(self.root)[1]}/{folder}".rstrip("/") + "/"
        kinds = {info["name"][len(start) :].strip("/"): info["type"] for info in found or ()}
        kinds.pop("", None)
        # Some stores go on listing a folder after its last object has gone.
        inner = (self._listing(f"{folder}/{name}") for name in kinds if not name.startswith(".gpudata-"))
        return set(kinds) if "file" in kinds.values() or any(inner) else set()

    def is_file(self) -> bool:
        # An empty object is how some tools mark a folder.
        (info,) = self._each([""], "listed", lambda system, key, _name: system._info(key))
        return bool(info and info["type"] == "file" and info["size"])

    def taken(self, names: Iterable[str]) -> list[str]:
        # A refusal is an error: it is also how an object answers that is archived, or under another's key.
        names = list(names)
        replies = self._each(names, "read", lambda _system, _key, name: Access.to(self.path(name)).get(0, 1))
        return list(itertools.compress(names, replies))

    def sizes(self) -> tuple[Callable[[str], int | None], Collection[str]]:
        listing = self._listing("")
        return listing.get, listing

    def scratch(self) -> AbstractContextManager[str]:
        return TemporaryDirectory(prefix="gpudata-export-")

    def put(self, outputs: Mapping[str, Output]) -> None:
        def upload(system: Any, key: str, name: str) -> Awaitable[None]:
            options = {"max_concurrency": _PIECES_AT_ONCE} if self.root.startswith("s3:") else {}
            options["chunksize"] = _PIECE_BYTES * (outputs[name].nbytes // (_MOST_PIECES * _PIECE_BYTES) + 1)
            uploading: Awaitable[None] = system._put_file(outputs[name].temporary, key, **options)
            return uploading

        self._each(list(outputs), "written", upload)

    def copy_from(self, other: Folder, names: Sequence[str]) -> None:
        top = filesystem(other.root)[1]
        self._each(names, "copied", lambda system, key, name: system._cp_file(f"{top}/{name}", key))

    def remove(self, names: Iterable[str]) -> None:
        waiting = iter(() if self.root.startswith(WEB) else names)
        while some := list(itertools.islice(waiting, _REMOVED_AT_ONCE)):
            self._remove_some(some)

    def _remove_some(self, names: list[str]) -> None:
        # `rm` takes many names at once, but expands wildcards and hides a refusal. So the last name goes by itself.
        top = filesystem(self.root)[1]
        if (keys := [f"{top}/{name}" for name in names[:-1]]) and not any(map(glob.has_magic, keys)):
            self._each([""], "emptied", lambda system, _key, _name: system._rm(keys))
            names = names[-1:]
        self._each(names, "removed", lambda system, key, _name: system._rm_file(key))

    def remove_folder(self, folder: str) -> None:
        self.remove(self._listing(folder))

    def _advised(self, advice: str | None) -> str | None:
        return f"{advice} {self.advice}." if self.advice else advice

    def _listing(self, folder: str) -> dict[str, int]:
        """The size of each object at any depth under an inner folder, by its name from `root`."""
        name = folder.strip("/")
        (found,) = self._each([name], "listed", lambda *_: Access.to(self.path(name)).objects())
        return {url[len(self.root) + 1 :]: version.size for url, version in (found or {}).items()}

    def _each(
        self, names: Sequence[str], doing: str, request: Callable[[Any, str, str], Awaitable[T]]
    ) -> list[T | None]:
        """The results of `request(system, key, name)` for many names at once, with None for what is absent."""
        system, top = filesystem(self.root)

        async def one(name: str) -> T | None:
            url, key = self.path(name).rstrip("/"), f"{top}/{name}".rstrip("/")
            try:
                return await retrying(url, lambda: request(system, key, name), doing)
            except NotFound:
                if doing == "written":
                    advice = self._advised("Check its name, or make it.")
                    raise Unavailable("cannot be written: there is no such bucket", path=url, advice=advice) from None
            except DataError as error:
                error.advice = self._advised(error.advice)
                raise
            return None

        return each(one, names)
