"""The fsspec file system for a URL, with time-outs, and without retries or a memory of its own."""

import functools
import importlib
import inspect
import logging
import os
import threading
from typing import Any

from indexers import limits
from indexers.errors import Unavailable
from indexers.remote.failures import GIVE_WHOLE_URL
from indexers.remote.urls import WEB, address_of, lacks_query, name_of, remember, scrub

MOST_CONNECTIONS = 256  # which leaves room under the usual limit of 1,024 descriptors

_EXTRAS = {"s3": ("s3", "s3fs"), "gs": ("gcs", "gcsfs"), "https": ("https", "aiohttp"), "http": ("https", "aiohttp")}
# A file system reads these once, so it is made anew when one changes.
_VARIABLES = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_DEFAULT_REGION", "AWS_SHARED_CREDENTIALS_FILE"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "GOOGLE_APPLICATION_CREDENTIALS"),
)
_KEYS_FILE = "~/.aws/credentials"
_making: dict[int, threading.Lock] = {}  # by process, since a fork may come while another thread holds one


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
