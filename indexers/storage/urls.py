"""URLs and their credentials.

A URL's *name* is the URL without user, password and query, and is all that may be stored or shown. So a URL that is
signed again keeps its index. Its *address* is the URL as it was given, which this process remembers by its name.

Addresses go to worker processes, and into no other pickle. A pickle is for a worker if `multiprocessing` makes it, as
for a DataLoader or a process pool, or if it is made inside `for_workers`. Any other may be stored, as in a checkpoint.
"""

import hashlib
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, Generic, TypeVar, cast
from urllib.parse import quote, unquote

T = TypeVar("T")

WEB = ("http://", "https://")

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# A password may hold a slash, if it was pasted as it is. What follows a host's colon is a port.
_USER = re.compile(r"[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$))[^@]*@")
# The parameters with which S3, Cloud Storage, CloudFront and Azure sign a URL. They differ each time it is signed.
_SIGNING = re.compile(r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|sig(nature)?|access_token)=", re.I)
# Only beside one of those: alone, they may be what chooses the file.
_TERMS = re.compile(r"(expires|policy|key-pair-id|s([ertpvs]|pr|rt|k(oid|tid|[tesv])))=", re.I)
# Any other parameter may be a key under a name of the server's own.
_HARMLESS = re.compile(r"(download|dl|raw|inline|alt|export|format|generation|versionid|version|ref)(=|$)", re.I)
_QUERY_HASH = re.compile(r"#[0-9a-f]{16}$")
_SPOILT = re.compile(r"(?<![\w.+-])(https?:|s3:|gs:)/+", re.I)  # as pathlib leaves the start of a URL
_SPECIAL = re.compile("[%#?]")
_URL_IN_TEXT = re.compile(_SCHEME.pattern + r"(?:[^\s/]*@)?[^\s'\"<>]+")
_SPOILT_SECRET = re.compile(r"\b(https?:|s3:|gs:)/(?=[^/\s]\S*[@?])", re.I)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

_addresses: dict[str, str] = {}  # by name: the URLs that this process was given, where they hold more than their names
_sending = ContextVar("sending", default=False)


def is_url(text: object) -> bool:
    return isinstance(text, str) and "://" in text and _SCHEME.match(text) is not None


def path_text(path: str | os.PathLike[str]) -> str:
    """The text of a path. A URL of which pathlib has dropped a slash is refused, or its password would be shown."""
    text = os.fspath(path)
    if (
        ":/" in text
        and not is_url(text)
        and (start := _SPOILT.search(text))
        and not os.path.lexists(text[: start.end()])
    ):
        raise ValueError(
            f"{name_of(f'{start[1]}//{text[start.end() :]}')} was given as a local path. Give a URL as a string that "
            f"starts with {start[1]}//, and not as a pathlib.Path, which drops one of the slashes"
        )
    return text


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """The path of something that must lie on this machine, such as "a config file". A URL is a ValueError."""
    if is_url(text := path_text(path)):
        raise ValueError(f"{name_of(text)}: {what} must be local. Download it first")
    return Path(text).expanduser()


def located(text: str, folder: Path) -> str:
    """The source that a file in `folder` means by `text`. A relative path starts from that folder."""
    return text if "://" in text or not text else str(folder / os.path.expanduser(text))


def without_query(path: str) -> str:
    """A URL up to its query, or a local path as it is."""
    return path.partition("?")[0] if is_url(path) else path


def urls_among(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if "://" in path and is_url(path)]  # no call for each of a million files


def name_of(url: str) -> str:
    """A URL without its user, password and query. Any other text is returned as it is.

    A query that is more than a signature may be what tells two files apart, so a hash of it follows a "#". A `token=`
    counts as more.
    """
    scheme = _SCHEME.match(url)
    if not scheme:
        return url
    start, rest = scheme[0].lower(), url[scheme.end() :]
    if user := _USER.match(rest):
        rest = rest[user.end() :]
    path, _, query = rest.partition("?")
    parameters = query.partition("#")[0].split("&")
    signed = any(map(_SIGNING.match, parameters))
    if start not in WEB:  # "?" is a wildcard there
        return start + (path if signed else rest)
    telling = [one for one in parameters if one and not (signed and (_SIGNING.match(one) or _TERMS.match(one)))]
    return start + path + (f"#{hashlib.sha256(os.fsencode('&'.join(telling))).hexdigest()[:16]}" if telling else "")


def is_public(url: str) -> bool:
    """Whether a URL, or any other text, surely holds no credential."""
    if name_of(url) == url:
        return True
    base, _, query = url.partition("?")
    return name_of(base).lower() == base.lower() and all(map(_HARMLESS.match, filter(None, query.split("&"))))


def lacks_query(name: str) -> bool:
    """Whether a name stands for a URL with a query that this process was never given."""
    return "#" in name and name.startswith(WEB) and _QUERY_HASH.search(name) is not None and name not in _addresses


def below(folder: str, path: str) -> str:
    """The path or name of a file under a folder. In a web URL, the signs %, # and ? are escaped."""
    return f"{folder}/{_SPECIAL.sub(lambda sign: quote(sign[0]), path) if folder.startswith(WEB) else path}"


def unescaped(name: str) -> str:
    """A path or a name, with its folders and its file spelled as they are on a disk."""
    return unquote(name.partition("#")[0]) if name.startswith(WEB) else name


def parent_of(folder: str) -> str:
    """The folder around a path or a name. The root, a bucket and a server are their own parents."""
    if not is_url(folder):
        return os.path.dirname(folder)
    return folder.rpartition("/")[0] if folder.count("/") > 2 else folder


def depth_of(folder: str) -> int:
    """How many levels a path or a name lies below its root, bucket or server."""
    return folder.count("/") - (2 if is_url(folder) else 0)


def remember(url: str) -> str:
    """Note a URL's address, and give the name by which this process can reach it from now on."""
    name = name_of(url)
    if name != url:
        _addresses[name] = url
        folder, own = name.rpartition("/")[0], url.partition("?")[0].rpartition("/")[0]
        if name.count("/") > 2 and name_of(own) == folder != own:  # for the side files, as a browser would
            _addresses[folder] = own
    return name


def inside(name: str, folder: str) -> str:
    """The name of a folder around `name`, which can then be reached with the same credentials."""
    if (address := address_of(name)) != name and name != folder:
        base, mark, query = address.partition("?")
        _addresses[folder] = base.rsplit("/", name.count("/") - folder.count("/"))[0] + mark + query
    return folder


def address_of(name: str) -> str:
    """The URL to ask the server for, with its credentials. Those of a folder also serve for what lies in it."""
    if not _addresses or name in _addresses:
        return _addresses.get(name, name)
    folder = name
    while (folder := folder.rpartition("/")[0]).count("/") >= 2:
        if address := _addresses.get(folder) or _addresses.get(folder + "/"):
            base, mark, query = address.partition("?")
            return base.rstrip("/") + name[len(folder) :] + mark + query
    return name


def has_query(name: str) -> bool:
    """Whether the address of a name has a query. A signature for one file is no good for those beside it."""
    return name.startswith(WEB) and "?" in address_of(name)


def addresses(names: Iterable[str]) -> dict[str, str]:
    """What another process must `adopt` to reach these names. It holds credentials, so it must never be stored."""
    return {name: address for name in (names if _addresses else ()) if (address := address_of(name)) != name}


def adopt(given: dict[str, str]) -> None:
    _addresses.update(given)


def scrub(text: str) -> str:
    """Text from a library or a server, without the credentials that it may quote."""
    text = _SPOILT_SECRET.sub(r"\1//", text)
    text = _URL_IN_TEXT.sub(lambda url: name_of(url[0]), text)
    for variable in _SECRET_VARIABLES:
        if len(secret := os.environ.get(variable, "")) >= 6:
            text = text.replace(secret, "...")
    return text


class Sealed(Generic[T]):
    """A value for workers, pickled once and with the credentials that other pickles leave out. Never store it."""

    def __init__(self, value: T) -> None:
        import cloudpickle  # which `gpudata --help` should not wait for

        with for_workers():
            self.data: bytes = cloudpickle.dumps(value)

    def open(self) -> T:
        return cast(T, pickle.loads(self.data))


@contextmanager
def for_workers() -> Iterator[None]:
    """Have the pickles that this thread makes meanwhile keep their credentials. They must never be stored."""
    token = _sending.set(True)
    try:
        yield
    finally:
        _sending.reset(token)


class Addresses:
    """An object that unpickles as `addresses(names)`. Only a pickle for a worker keeps those with credentials."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_name = addresses(names)

    def __reduce__(self) -> tuple[Any, ...]:
        if _sending.get():
            return self.reduce_whole()
        return dict, ({name: url for name, url in self._by_name.items() if is_public(url)},)

    def reduce_whole(self) -> tuple[Any, ...]:
        return dict, (self._by_name,)


class Url(str):
    """A URL as it was given, whose repr and pickle have only its name."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(name_of(str(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        if _sending.get():
            return self.reduce_whole()
        return str, (remember(str(self)),)  # so that a copy still works in this process

    def reduce_whole(self) -> tuple[Any, ...]:
        return Url, (str(self),)


def guarded(source: Any) -> Any:
    """A path, or a list or mapping of them, with each URL that may hold a secret as a `Url`."""
    if isinstance(source, str | os.PathLike):
        text = path_text(source)
        return source if is_public(text) else Url(text)
    if isinstance(source, Mapping):
        return {name: guarded(part) for name, part in source.items()}
    if type(source) in (list, tuple):
        return type(source)(map(guarded, source))
    return source


ForkingPickler.register(Addresses, Addresses.reduce_whole)
ForkingPickler.register(Url, Url.reduce_whole)
