"""Requests to a store: what a failure means, the fsspec file system that makes them, and many of them at once.

A file system here has time-outs, and neither retries nor a memory of its own. Requests run on fsspec's event loop, and
ordinary threads wait for them.
"""

import asyncio
import functools
import importlib
import inspect
import logging
import os
import random
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import CancelledError, Future, wait
from typing import Any, TypeVar

from indexers.base import limits
from indexers.base.errors import DataError, Unavailable
from indexers.base.extras import how_to_install
from indexers.base.tasks import abandoned_on, is_abandoned
from indexers.storage.urls import WEB, address_of, lacks_query, name_of, remember, scrub

T = TypeVar("T")
R = TypeVar("R")

_GIVE_WHOLE_URL = "Pickles and printed commands leave out a URL's password and query: open it again by its whole URL."

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_MISTAKES = (AttributeError, LookupError, MemoryError, NameError, NotImplementedError, TypeError)
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "DefaultCredentialsError")
# What S3 says, with a 400 or a 409, of an upload that stalled, was spoilt on its way or met another.
_PASSING = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "OperationAborted")
_jitter = random.Random()

_MOST_CONNECTIONS = 256  # which leaves room under the usual limit of 1,024 descriptors

_EXTRAS = {"s3": ("s3", "s3fs"), "gs": ("gcs", "gcsfs"), "https": ("https", "aiohttp"), "http": ("https", "aiohttp")}
# A file system reads these once, so it is made anew when one changes.
_VARIABLES = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_DEFAULT_REGION", "AWS_SHARED_CREDENTIALS_FILE"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "GOOGLE_APPLICATION_CREDENTIALS"),
)
_KEYS_FILE = "~/.aws/credentials"
_making: dict[int, threading.Lock] = {}  # by process, since a fork may come while another thread holds one

_MOST_AT_ONCE, _MOST_THREADS = 128, 32
_WAKE_SECONDS = 0.1


class NotFound(DataError):
    """The store says that there is no such object."""


class Denied(Unavailable):
    """The store does not allow the request, or does not understand it."""


class Refused(Exception):
    """A reply with an HTTP status that is no success."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status


async def retrying(url: str, request: Callable[[], Awaitable[T]], doing: str = "read") -> T:
    """The result of `request()`, which is made again after a failure that may pass.

    Such failures are a broken or silent connection, a short reply, 408, 429, 5xx and a stalled upload. The pauses
    double from 0.1 to 10 seconds, for up to GPUDATA_STORE_ATTEMPTS attempts.

    It raises NotFound or Unavailable, which say that `url` "cannot be {doing}". Neither is chained to the library's own
    exception, which may quote a credential.
    """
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
            advice = f"The URL came without credentials. {_GIVE_WHOLE_URL}"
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
        raise Unavailable("the URL's query is not known to this process", path=name, advice=_GIVE_WHOLE_URL)
    return _current(scheme), address_of(name) if name.startswith(WEB) else path


def web_system() -> Any:
    """The file system for web servers, whose session also fetches signed URLs."""
    return _current("https")


def _current(scheme: str) -> Any:
    """The file system for a scheme. It is made anew after a fork, and when the credentials or the endpoint change."""
    circumstances = os.getpid(), *map(os.environ.get, _VARIABLES), _keys_written() if scheme == "s3" else 0
    with _making.setdefault(os.getpid(), threading.Lock()):
        return _system(scheme, limits.STORE_TIMEOUT.value, circumstances)


def _keys_written() -> int:
    """When the file of keys was written. botocore reads it once, while tools for short-lived keys rewrite it."""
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
        advice = how_to_install(extra)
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
        config |= {"connect_timeout": seconds, "read_timeout": seconds, "max_pool_connections": _MOST_CONNECTIONS}
        config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        system = fsspec.filesystem("s3", config_kwargs=config, **common)
        system.retries = 1
        return system

    logging.getLogger("fsspec.http").addFilter(_scrubbed)

    async def session(**options: Any) -> Any:
        timeout = library.ClientTimeout(sock_connect=seconds, sock_read=seconds)
        defaults = {"connector": library.TCPConnector(limit=_MOST_CONNECTIONS), "timeout": timeout}
        return library.ClientSession(**defaults | {"auto_decompress": False, "trust_env": _has_settings()} | options)

    return fsspec.filesystem(scheme, get_client=session, simple_links=False, **common)


def _scrubbed(record: logging.LogRecord) -> bool:
    """Take the credentials out of a log record, since fsspec logs each URL as it is given."""
    record.msg, record.args = scrub(record.getMessage()), None
    return True


def _has_settings() -> bool:
    """Whether there is a proxy or a .netrc. If aiohttp is told to heed them, it looks again for every request."""
    proxied = any(name.lower() in ("http_proxy", "https_proxy") for name in os.environ)
    return proxied or os.path.exists(os.environ.get("NETRC") or os.path.expanduser("~/.netrc"))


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
    """Run `gather` on the event loop, and wait for its results.

    Ctrl-C ends the requests. So does `abandoned_on`, after `grace_seconds`.
    """
    if not items:
        return []
    from fsspec.asyn import get_loop

    future = asyncio.run_coroutine_threadsafe(gather(request, items), get_loop())
    try:
        return _result(future, grace_seconds)
    finally:
        future.cancel()


def in_threads(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The results of work that makes its requests one after another. The earliest item's error is raised."""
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

    # Not `run_tasks`: a loader's thread may be here at Python's exit, which would wait for a pool and so for the store.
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
