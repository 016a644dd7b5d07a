"""Requests to a store: its fsspec file system, time-outs and retries, and many requests at once."""

import asyncio
import functools
import hashlib
import importlib
import inspect
import logging
import os
import random
import re
import string
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from indexers.base import limits
from indexers.base.errors import DataError, Unavailable
from indexers.base.tasks import abandoned_on, is_abandoned
from indexers.storage.urls import WEB, address_of, lacks_query, name_of, remember, scrub

T = TypeVar("T")

GIVE_WHOLE_URL = "Pickles and printed commands leave out a URL's password and query: open it again by its whole URL."

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_MISTAKES = (AttributeError, LookupError, MemoryError, NameError, NotImplementedError, TypeError)
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "DefaultCredentialsError")
# What S3 says, with a 400 or a 409, of an upload that stalled, was spoilt on its way or met another.
_PASSING = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "OperationAborted")
_jitter = random.Random()

MOST_CONNECTIONS = 256  # which leaves room under the usual limit of 1,024 descriptors

_EXTRAS = {"s3": ("s3", "s3fs"), "gs": ("gcs", "gcsfs"), "https": ("https", "aiohttp"), "http": ("https", "aiohttp")}
# A file system reads these once, so it is made anew when one changes.
_VARIABLES = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_DEFAULT_REGION", "AWS_SHARED_CREDENTIALS_FILE"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "GOOGLE_APPLICATION_CREDENTIALS"),
)
_KEYS_FILE = "~/.aws/credentials"
_making: dict[int, threading.Lock] = {}  # by process, since a fork may come while another thread holds one

_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_SIGNED_SECONDS, _MOST_SIGNED = 900, 2**14

R = TypeVar("R")

_MOST_AT_ONCE, _MOST_THREADS = 128, 32
_WAKE_SECONDS = 0.1

# What a failed request means, and when it is made again.


class NotFound(DataError):
    """The store says that there is no such object."""


class Denied(Unavailable):
    """The store does not allow the request, or does not understand it."""


class Refused(Exception):
    """A reply with an HTTP status that is no success."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status


async def retrying_async(url: str, request: Callable[[], Awaitable[T]], doing: str = "read") -> T:
    """The result of `request()`, which is made again after a failure that may pass.

    Raises NotFound or Unavailable, which say that `url` "cannot be {doing}". Neither is chained to the library's own
    exception, which may quote a credential.
    """
    import asyncio

    attempt = 0
    while True:
        try:
            return await request()
        except Exception as error:
            outcome = _judge(error, url, doing, attempt)
        if isinstance(outcome, DataError):
            raise outcome
        await asyncio.sleep(outcome)
        attempt += 1


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an exception of aiohttp, botocore or gcsfs."""
    if type(error.__cause__).__module__ == "aiohttp.http_exceptions":  # a broken reply, which aiohttp calls a 400
        return None
    status = _s3_reply(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = status or getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(status, int) and 300 <= status < 600:
        return status
    if isinstance(error, PermissionError) or (type(error) is OSError and str(error).startswith("Forbidden")):  # gcsfs's
        return 403
    return 404 if isinstance(error, FileNotFoundError) else None


def _s3_reply(error: BaseException) -> dict[str, Any]:
    reply = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return reply if isinstance(reply, dict) else {}


def _judge(error: Exception, url: str, doing: str, attempt: int) -> DataError | float:
    """The error to raise, or the seconds to wait before the next attempt."""
    if isinstance(error, DataError):
        return error
    if isinstance(error, _MISTAKES):
        raise error
    name, status, kind = name_of(url), status_of(error), type(error).__name__
    if status in (404, 410):
        return NotFound("no such object (HTTP 404)", path=name, advice="Check the spelling, and the bucket or server.")
    said = f"HTTP {status}" if status else scrub(f"{kind}: {error}").rstrip(":. ")[:300]
    code = _s3_reply(error).get("Error", {}).get("Code")
    if status in (401, 403) or code == "ExpiredToken":
        advice = "Check the credentials, their rights and whether they have expired."
        if name.startswith(WEB) and address_of(name) == name:
            advice = f"The URL came without credentials. {GIVE_WHOLE_URL}"
        return Denied(f"cannot be {doing}: access is denied ({said})", path=name, advice=advice)
    if status and status < 500 and status not in (408, 429) and code not in _PASSING:
        advice = "Check the URL, the endpoint and the region."
        return Denied(f"cannot be {doing}: the request is refused ({said})", path=name, advice=advice)
    if kind in _NO_CREDENTIALS:
        cause = f"no credentials were found ({said})"
        advice = "Set the store's usual variables, or FSSPEC_S3_ANON=true or FSSPEC_GS_TOKEN=anon for public data."
    elif kind == "ParamValidationError" or isinstance(error, ValueError):  # as a wrong URL or certificate is
        cause, advice = f"the request failed ({said})", "Check the URL and the server's certificate."
    elif attempt + 1 < limits.STORE_ATTEMPTS.value:
        return min(_FIRST_PAUSE * 2.0 ** min(attempt, 20), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
    else:
        cause = f"the store failed on each of {attempt + 1} attempts ({said})"
        advice = f"Check the network and the endpoint. To wait longer, set {limits.STORE_ATTEMPTS.variable} higher."
    return Unavailable(f"cannot be {doing}: {cause}", path=name, advice=advice)


# The fsspec file system for a URL, with time-outs, and without retries or a memory of its own.


def filesystem(url: str) -> tuple[Any, str]:
    """The file system, and its path for a URL or a name. A web path holds credentials: show `name_of(url)`."""
    name = remember(url)
    scheme, _, path = name.partition("://")
    if scheme not in _EXTRAS:
        advice = "Give an s3://, gs://, https:// or http:// URL, or a local path."
        raise Unavailable(f"{scheme}:// URLs are not supported", path=name, advice=advice)
    if not name.startswith(WEB) and name_of(url) != scheme + url[len(scheme) :]:
        advice = "Leave them out, and set the store's usual variables, such as AWS_ACCESS_KEY_ID."
        raise Unavailable(f"{scheme}:// URLs cannot carry credentials", path=name, advice=advice)
    if scheme == "s3" and "?versionId=" in path:  # s3fs would leave it out, and read the latest
        advice = "Give a presigned https:// URL of that version."
        raise Unavailable("s3:// URLs cannot name a version", path=name, advice=advice)
    if lacks_query(name):
        raise Unavailable("the URL's query is not known to this process", path=name, advice=GIVE_WHOLE_URL)
    return _current(scheme), address_of(name) if name.startswith(WEB) else path


def web_system() -> Any:
    return _current("https")


def _current(scheme: str) -> Any:
    circumstances = os.getpid(), *map(os.environ.get, _VARIABLES), _keys_written() if scheme == "s3" else 0
    with _making.setdefault(os.getpid(), threading.Lock()):
        return _system(scheme, limits.STORE_TIMEOUT.value, circumstances)


def _keys_written() -> int:
    """botocore reads its file of keys once, while tools that fetch short-lived keys rewrite it as a run goes on."""
    try:
        status = os.stat(os.path.expanduser(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", _KEYS_FILE)))
    except OSError:
        return 0
    return status.st_mtime_ns if status.st_size else 0  # as /dev/null's time may change


@functools.lru_cache(16)
def _system(scheme: str, seconds: int, _circumstances: tuple[object, ...]) -> Any:
    extra, module = _EXTRAS[scheme]
    try:
        fsspec, library = importlib.import_module("fsspec"), importlib.import_module(module)
    except ImportError as error:
        advice = f"Install it: pip install 'gpudata[{extra}]'"
        raise Unavailable(f"{scheme}:// URLs need {error.name or module}, which is missing", advice=advice) from None
    common = {"skip_instance_cache": True, "use_listings_cache": False}
    if scheme == "gs":
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=seconds, sock_read=seconds)  # a number would bound the whole reply
        system = fsspec.filesystem("gs", requests_timeout=timeout, **common)
        # gcsfs has no setting for its six attempts, which take half a minute.
        system._request = functools.partial(inspect.unwrap(type(system)._request), system)
        return system
    if scheme == "s3":
        config: dict[str, Any] = {"retries": {"total_max_attempts": 1}, "signature_version": "s3v4"}
        config |= {"connect_timeout": seconds, "read_timeout": seconds, "max_pool_connections": MOST_CONNECTIONS}
        config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        system = fsspec.filesystem("s3", config_kwargs=config, **common)
        system.retries = 1
        return system

    logging.getLogger("fsspec.http").addFilter(_scrubbed)

    async def session(**options: Any) -> Any:
        timeout = library.ClientTimeout(sock_connect=seconds, sock_read=seconds)
        defaults = {"connector": library.TCPConnector(limit=MOST_CONNECTIONS), "timeout": timeout}
        return library.ClientSession(**defaults | {"auto_decompress": False, "trust_env": _has_settings()} | options)

    return fsspec.filesystem(scheme, get_client=session, simple_links=False, **common)


def _scrubbed(record: logging.LogRecord) -> bool:
    """fsspec logs each URL as it is given."""
    record.msg, record.args = scrub(record.getMessage()), None
    return True


def _has_settings() -> bool:
    """Whether there is a proxy or a .netrc. If aiohttp is told to heed them, it looks again for every request."""
    proxied = any(name.lower() in ("http_proxy", "https_proxy") for name in os.environ)
    return proxied or os.path.exists(os.environ.get("NETRC") or os.path.expanduser("~/.netrc"))


# One request for an object's bytes, which also tells which version of the object they are from.
#
# fsspec's `cat_file` drops a reply's status and headers. So it can tell neither a range from a whole object, nor one
# version from the next, and the request is made one level below it, with the file system's own session.


class Version(NamedTuple):
    """`tag` is a hash of the ETag. It stands where a local file has its mtime, so it is in the range of such times."""

    size: int
    tag: int

    @classmethod
    def of(cls, size: int, etag: object) -> "Version":
        text = str(etag or "").removeprefix("W/").strip('"') if size else ""
        hashed = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
        return cls(size, int.from_bytes(hashed) >> 5 | 1 << 59)

    @classmethod
    def listed(cls, info: Mapping[str, Any]) -> "Version":
        return cls.of(info["size"], info.get("ETag") or info.get("generation") or info.get("etag"))


class Reply(NamedTuple):
    """`data` starts where it was asked to, and may end early. A web server's page for a folder `is_folder`."""

    data: bytes
    version: Version
    is_folder: bool = False


class Access(ABC):
    """An object, or a folder, in a store or on a web server."""

    def __init__(self, name: str, system: Any, path: str) -> None:
        self.name, self.system, self.path = name, system, path

    @staticmethod
    def to(url: str) -> "Access":
        name = name_of(url)
        kind: type[Access] = _OnWeb if name.startswith(WEB) else _OnS3 if name.startswith("s3://") else _OnGoogle
        return kind(name, *filesystem(url))

    async def get(self, start: int, end: int) -> Reply:
        return await retrying_async(self.name, lambda: self._get(start, end))

    async def version(self) -> Version | None:
        """None for a folder."""
        info = await retrying_async(self.name, lambda: self.system._info(self.path))
        return Version.listed(info) if info["type"] == "file" else None

    async def objects(self, start: str = "") -> dict[str, Version]:
        """By name, at any depth: the objects in this folder of a store whose paths in it begin with `start`."""
        scheme, path = self.name.partition("://")[0], self.path.rstrip("/")
        return {
            f"{scheme}://{key}": version
            for key, version in (await self._listed(path, start)).items()
            if key.startswith(f"{path}/") and not key.endswith("/")
        }

    async def _listed(self, path: str, start: str) -> dict[str, Version]:
        """By bucket and key. A web server has no listing, and is crawled instead."""
        raise NotImplementedError

    @abstractmethod
    async def _get(self, start: int, end: int) -> Reply: ...


class _OnGoogle(Access):
    """The `info` of gcsfs also lists the bucket, which needs a further right and costs more than a read."""

    async def version(self) -> Version:
        return await retrying_async(self.name, self._version)

    async def _version(self) -> Version:
        facts = await self.system._call("GET", "b/{}/o/{}", *self.path.split("/", 1), json_out=True)
        return Version.of(int(facts["size"]), facts["generation"])

    async def _listed(self, path: str, start: str) -> dict[str, Version]:
        """Each page has its own retries."""
        bucket, _, prefix = f"{path}/{start}".partition("/")
        request = partial(self.system._call, "GET", "b/{}/o", bucket, prefix=prefix, json_out=True)
        found: dict[str, Version] = {}
        while True:
            page = await retrying_async(self.name, request, "listed")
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
    async def version(self) -> Version | None:
        reply = await self.get(0, 1)  # a presigned URL allows no HEAD
        return None if reply.is_folder else reply.version

    async def _get(self, start: int, end: int) -> Reply:
        from yarl import URL

        # A signature holds only for the URL as it is spelt, so no more is escaped than must be.
        url = URL(quote(self.path, string.punctuation), encoded=True) if "?" in self.path else URL(self.path)
        return await _web_get(self.name, self.system, url, start, end)


class _OnS3(Access):
    """botocore takes several times as long to make a request as aiohttp does, all of it holding the GIL.

    So it signs each object's URL once, and is left the buckets for which a signed URL turns out not to work.
    """

    async def _listed(self, path: str, start: str) -> dict[str, Version]:
        """Each page has its own retries. The `find` of s3fs also takes time by the square of the count of folders."""
        bucket, _, prefix = f"{path}/{start}".partition("/")
        request = partial(self.system._call_s3, "list_objects_v2", Bucket=bucket, Prefix=prefix, **self.system.req_kw)
        found: dict[str, Version] = {}
        while True:
            page = await retrying_async(self.name, request, "listed")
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


# Making many requests at once on fsspec's event loop, from ordinary threads.


async def gather(request: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    """The results in the order of `items`. The first failure ends all the other requests."""
    if len(items) == 1:
        return [await request(items[0])]
    results: list[Any] = [None] * len(items)
    places = iter(range(len(items)))

    async def work() -> None:
        for place in places:
            results[place] = await request(items[place])

    workers = [asyncio.ensure_future(work()) for _ in range(min(len(items), _MOST_AT_ONCE))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return results


def each(request: Callable[[T], Awaitable[R]], items: Sequence[T], grace_seconds: float = 0) -> list[R]:
    """Wait for `gather`. Ctrl-C ends the requests too, as does `abandoned_on` after `grace_seconds`."""
    if not items:
        return []
    from fsspec.asyn import get_loop

    future = asyncio.run_coroutine_threadsafe(gather(request, items), get_loop())
    try:
        return _result(future, grace_seconds)
    finally:
        future.cancel()


def in_threads(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map`, for work that makes its requests one after another. The earliest item's error is raised."""
    if len(items) < 2:
        return list(map(work, items))
    stop, places, futures = threading.Event(), iter(range(len(items))), [Future[R]() for _ in items]

    def serve() -> None:
        with abandoned_on(stop):
            while not stop.is_set() and (place := next(places, None)) is not None:
                try:
                    futures[place].set_result(work(items[place]))
                except BaseException as error:
                    futures[place].set_exception(error)

    # Python would wait at its exit for a pool's threads, and so for the store.
    threads = [threading.Thread(target=serve, name="gpudata-request", daemon=True) for _ in futures[:_MOST_THREADS]]
    try:
        for thread in threads:
            thread.start()
        return [_result(future) for future in futures]
    finally:
        stop.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


def _result(future: Future[R], grace_seconds: float = 0) -> R:
    while wait([future], _WAKE_SECONDS).not_done:
        if is_abandoned() and wait([future], grace_seconds).not_done:
            raise CancelledError
    return future.result()
