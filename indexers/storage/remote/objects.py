"""Objects in stores and on web servers: their versions, ranges of their bytes, and small ones as a whole.

fsspec's `cat_file` drops a reply's status and headers. So it can tell neither a range from a whole object, nor one
version from the next, and requests for bytes are made one level below it, with the file system's own session.
"""

import hashlib
import re
import string
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

from indexers.base import limits
from indexers.base.errors import Unavailable
from indexers.base.tasks import GRACE_SECONDS
from indexers.storage.remote.requests import (
    Denied,
    NotFound,
    R,
    Refused,
    each,
    filesystem,
    retrying,
    status_of,
    web_system,
)
from indexers.storage.urls import WEB, name_of

_WIDEST_GAP = 2**16  # a request costs about as much as this many bytes more in another
LARGEST_REQUEST = 2**23

_REOPEN = "Open the dataset again to index it as it is now, and leave its objects alone while they are read."

_TRIES = 3  # at an object that is replaced between two of its pieces
_FIRST_BYTES = 64
_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_SIGNED_SECONDS, _MOST_SIGNED = 900, 2**14


class Version(NamedTuple):
    """An object's size and a hash of its ETag. The hash stands where a file has its mtime, and has a like range.

    A web server without ETags is judged by Last-Modified, and without that by the size alone.
    """

    size: int
    tag: int

    @classmethod
    def of(cls, size: int, etag: object) -> "Version":
        text = str(etag or "").removeprefix("W/").strip('"') if size else ""
        hashed = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
        return cls(size, int.from_bytes(hashed) >> 5 | 1 << 59)


class Reply(NamedTuple):
    """The bytes of a reply, which start where they were asked to and may end early.

    is_folder: whether they are of a web server's page for a folder.
    """

    data: bytes
    version: Version
    is_folder: bool = False


class Access(ABC):
    """The requests for one object or folder. `Access.to` gives the kind for S3, Cloud Storage or a web server."""

    def __init__(self, name: str, system: Any, path: str) -> None:
        self.name, self.system, self.path = name, system, path

    @staticmethod
    def to(url: str) -> "Access":
        name = name_of(url)
        kind: type[Access] = _OnWeb if name.startswith(WEB) else _OnS3 if name.startswith("s3://") else _OnGoogle
        return kind(name, *filesystem(url))

    async def get(self, start: int, end: int) -> Reply:
        return await retrying(self.name, lambda: self._get(start, end))

    @abstractmethod
    async def version(self) -> Version | None:
        """The object's version, or None for a folder."""

    async def objects(self, start: str = "") -> dict[str, Version]:
        """The objects at any depth in this folder of a store, by name, whose paths in it begin with `start`."""
        scheme, path = self.name.partition("://")[0], self.path.rstrip("/")
        return {
            f"{scheme}://{key}": version
            for key, version in (await self._listed(path, start)).items()
            if key.startswith(f"{path}/") and not key.endswith("/")
        }

    async def _listed(self, path: str, start: str) -> dict[str, Version]:
        """The objects by bucket and key. Each page has its own retries. A web server is crawled instead."""
        raise NotImplementedError

    @abstractmethod
    async def _get(self, start: int, end: int) -> Reply: ...


class _OnGoogle(Access):
    """An object in Cloud Storage. The `info` of gcsfs is avoided: it lists the bucket, which needs a further right."""

    async def version(self) -> Version:
        return await retrying(self.name, self._version)

    async def _version(self) -> Version:
        facts = await self.system._call("GET", "b/{}/o/{}", *self.path.split("/", 1), json_out=True)
        return Version.of(int(facts["size"]), facts["generation"])

    async def _listed(self, path: str, start: str) -> dict[str, Version]:
        bucket, _, prefix = f"{path}/{start}".partition("/")
        request = partial(self.system._call, "GET", "b/{}/o", bucket, prefix=prefix, json_out=True)
        found: dict[str, Version] = {}
        while True:
            page = await retrying(self.name, request, "listed")
            for one in page.get("items", ()):
                found[f"{bucket}/{one['name']}"] = Version.of(int(one["size"]), one["generation"])
            if not (token := page.get("nextPageToken")):
                return found
            if token == request.keywords.get("pageToken"):
                raise _stuck_listing(self.name)
            request = partial(request, pageToken=token)

    async def _get(self, start: int, end: int) -> Reply:
        try:
            data = await self.system._cat_file(self.path, start=start, end=end)
        except Exception as error:
            if status_of(error) != 416:  # the object ends before `start`
                raise
            data = b""
        version = await self._version()  # afterwards, so that a change is never missed
        if len(data) != min(end, version.size) - start and start < version.size:
            raise EOFError(f"{len(data):,} bytes came, where {min(end, version.size) - start:,} were asked for")
        return Reply(data, version)


class _OnWeb(Access):
    """A file on a web server."""

    async def version(self) -> Version | None:
        reply = await self.get(0, 1)  # a presigned URL allows no HEAD
        return None if reply.is_folder else reply.version

    async def _get(self, start: int, end: int) -> Reply:
        from yarl import URL

        # A signature holds only for the URL as it is spelt, so no more is escaped than must be.
        url = URL(quote(self.path, string.punctuation), encoded=True) if "?" in self.path else URL(self.path)
        return await _web_get(self.name, self.system, url, start, end)


class _OnS3(Access):
    """An object in S3, which is fetched by a signed URL.

    botocore takes several times as long to make a request as aiohttp does, all of it holding the GIL. So it signs each
    object's URL once, and is left the buckets for which a signed URL turns out not to work.
    """

    async def version(self) -> Version | None:
        info = await retrying(self.name, lambda: self.system._info(self.path))
        return Version.of(info["size"], info.get("ETag")) if info["type"] == "file" else None

    async def _listed(self, path: str, start: str) -> dict[str, Version]:
        # The `find` of s3fs takes time by the square of the count of folders.
        bucket, _, prefix = f"{path}/{start}".partition("/")
        request = partial(self.system._call_s3, "list_objects_v2", Bucket=bucket, Prefix=prefix, **self.system.req_kw)
        found: dict[str, Version] = {}
        while True:
            page = await retrying(self.name, request, "listed")
            for one in page.get("Contents", ()):
                found[f"{bucket}/{one['Key']}"] = Version.of(one["Size"], one.get("ETag"))
            if not page.get("IsTruncated"):
                return found
            if (token := page.get("NextContinuationToken")) in (None, request.keywords.get("ContinuationToken")):
                raise _stuck_listing(self.name)
            request = partial(request, ContinuationToken=token)

    async def _get(self, start: int, end: int) -> Reply:
        system, bucket = self.system, self.path.partition("/")[0]
        takes_urls: dict[str, bool] = vars(system).setdefault("_gpudata_takes_urls", {})
        if takes_urls.get(bucket) is False or system.req_kw or system.s3_additional_kwargs:
            return await self._get_object(start, end)
        try:
            reply = await _web_get(self.name, web_system(), await self._signed(), start, end)
        except Exception as error:
            status = status_of(error)
            misdirected = status is not None and status < 404  # another region, or a token that has expired
            unreachable = hasattr(error, "os_error") and bucket not in takes_urls  # botocore knows more certificates
            if not (misdirected or unreachable):
                raise
        else:
            takes_urls[bucket] = True
            return reply
        self._signed_urls().pop(self.path, None)
        reply = await self._get_object(start, end)
        takes_urls.setdefault(bucket, False)
        return reply

    def _signed_urls(self) -> dict[str, tuple[float, Any]]:
        return vars(self.system).setdefault("_gpudata_signed_urls", {})  # type: ignore[no-any-return]

    async def _signed(self) -> Any:
        from yarl import URL

        known, now = self._signed_urls(), time.time()
        if self.path not in known or known[self.path][0] < now:
            url = URL(await self.system._url(self.path, expires=_SIGNED_SECONDS), encoded=True)
            if len(known) >= _MOST_SIGNED:
                known.clear()
            known[self.path] = now + _SIGNED_SECONDS / 3, url
        return known[self.path][1]

    async def _get_object(self, start: int, end: int) -> Reply:
        bucket, _, key = self.path.partition("/")
        try:
            reply = await self.system._call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{end - 1}")
        except OSError as error:
            if status_of(error) != 416:
                raise
            return Reply(b"", Version.of(0, None))
        facts = reply["ResponseMetadata"]
        try:
            pieces = reply["Body"].iter_chunks(2**20)
            return await _received(self.name, facts["HTTPStatusCode"], facts["HTTPHeaders"], pieces, start, end)
        finally:
            reply["Body"].close()


def _stuck_listing(name: str) -> Unavailable:
    advice = "Give a list of the objects' URLs."
    return Unavailable("the store does not go on with its listing", path=name, advice=advice)


async def _web_get(name: str, system: Any, url: Any, start: int, end: int) -> Reply:
    options = dict(system.kwargs) if name.startswith(WEB) else {}  # the user's headers are not meant for S3
    headers = {**options.pop("headers", {}), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    async with (await system.set_session()).get(url, headers=headers, **options) as response:
        if response.status == 416:  # the object ends before `start`, which is 0 unless it has changed
            return Reply(b"", Version.of(0, None))
        if response.status not in (200, 206):
            raise Refused(response.status)
        reply = await _received(name, response.status, response.headers, response.content.iter_any(), start, end)
        return reply._replace(is_folder=True) if response.url.raw_path.endswith("/") else reply


async def _received(
    name: str, status: int, headers: Mapping[str, str], body: AsyncIterable[bytes], start: int, end: int
) -> Reply:
    """The bytes from `start` up to at most `end`, whichever bytes the server chose to send."""
    at, stop, size = 0, None, None
    if status == 206:
        span = _RANGE.fullmatch(headers.get("content-range", ""))
        if not (span and int(span[1]) <= start <= int(span[2])):
            raise EOFError(f"the reply has the range {headers.get('content-range')!r:.60}, not the one asked for")
        at, stop, size = int(span[1]), int(span[2]) + 1, int(span[3])
    elif "content-length" in headers:
        stop = size = int(headers["content-length"])
    pieces = []
    async for piece in body:
        if status != 206 and max(size or 0, at) > max(end - start, limits.UNRANGED_BYTES.value):
            cause = f"the server ignores Range requests, and the file has over {limits.UNRANGED_BYTES.value:,} bytes"
            raise Unavailable(cause, path=name, advice="Download it, or use a server that sends ranges.")
        if at + len(piece) > start and at < end:
            pieces.append(piece[max(start - at, 0) : end - at])
        at += len(piece)
        if stop is not None and at > stop:  # as when something on the way has compressed a range
            raise EOFError("the reply is longer than the range that it claims to hold")
        if stop is not None and end <= at < stop:
            break
    if stop is not None and at < min(end, stop):
        raise EOFError(f"the reply ended at byte {at:,}, not at {min(end, stop):,}")
    version = Version.of(at if size is None else size, headers.get("etag") or headers.get("last-modified"))
    return Reply(b"".join(pieces), version)


class Range(NamedTuple):
    """The bytes of an object from `start` on, which are to fill `out`."""

    name: str
    version: Version
    start: int
    out: memoryview


class _Request:
    """Ranges of one object that are near enough to be fetched as one."""

    def __init__(self, access: Access, first: Range) -> None:
        self.access, self.version, self.ranges = access, first.version, [first]
        self.start, self.end = first.start, first.start + len(first.out)

    def takes(self, other: Range) -> bool:
        """Add a range if it is near enough, and tell whether it was added. Ranges must come in order."""
        end = max(self.end, other.start + len(other.out))
        if other.name != self.access.name or other.start > self.end + _WIDEST_GAP or end - self.start > LARGEST_REQUEST:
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
    """Fetch ranges all at once, in as few requests as pays.

    Only the calling thread writes to `out`, so a request that outlives an error can spoil nothing.
    """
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


async def whole(access: Access, limit: limits.Limit | None = None) -> bytes:
    """All the bytes of one version of an object."""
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


def if_present(
    request: Callable[[Access], Awaitable[R]], names: Sequence[str], or_denied: bool = False
) -> list[R | None]:
    """The result of a request for each object, or None if it is absent.

    or_denied: whether a refusal counts as absence, which is how S3 answers those who may not list the bucket.
    """
    absences = (NotFound, Denied) if or_denied else (NotFound,)

    async def ask(access: Access) -> R | None:
        with suppress(*absences):
            return await request(access)
        return None

    return each(ask, list(map(Access.to, names)))


def read_all(names: Sequence[str], limit: limits.Limit | None = None) -> list[bytes | None]:
    """The bytes of each object, or None if it is absent or refused."""
    return if_present(lambda access: whole(access, limit), names, or_denied=True)


def first_bytes(names: Sequence[str]) -> list[bytes | None]:
    """The start of each object, or None if it is absent, refused or a folder."""
    replies = if_present(lambda access: access.get(0, _FIRST_BYTES), names, or_denied=True)
    return [None if reply is None or reply.is_folder else reply.data for reply in replies]


def write(name: str, data: bytes) -> None:
    """Write a small object. Readers see the old one or the new one, and never a part."""
    if name.startswith(WEB):
        cause = "cannot be written: a web server is only read"
        raise Unavailable(cause, path=name_of(name), advice="Use s3:// or gs://.")
    system, path = filesystem(name)
    each(lambda url: retrying(url, lambda: system._pipe_file(path, data), "written"), [name], GRACE_SECONDS)
