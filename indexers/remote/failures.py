"""What a failed request means, and when it is made again."""

import random
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from indexers import limits
from indexers.errors import DataError, Unavailable
from indexers.remote.urls import WEB, address_of, name_of, scrub

T = TypeVar("T")

GIVE_WHOLE_URL = "Pickles and printed commands leave out a URL's password and query: open it again by its whole URL."

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_MISTAKES = (AttributeError, LookupError, MemoryError, NameError, NotImplementedError, TypeError)
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "DefaultCredentialsError")
# What S3 says, with a 400 or a 409, of an upload that stalled, was spoilt on its way or met another.
_PASSING = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "OperationAborted")
_jitter = random.Random()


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
