"""Reading an export's own small files, by path or by URL."""

import errno
import io
import os
from collections.abc import Sequence
from typing import BinaryIO

from indexers.remote import is_url


def opened(path: str) -> BinaryIO:
    """A URL is fetched whole."""
    if not is_url(path):
        return open(path, "rb")
    (data,) = _fetched([path])
    if data is None:
        raise FileNotFoundError(errno.ENOENT, "there is no such object, or access is denied")
    return io.BytesIO(data)


def holds(folder: str, name: str) -> bool:
    return bool(holding([folder], name))


def holding(folders: Sequence[str], name: str) -> list[str]:
    """Those of the folders that have an export's marker or manifest."""
    urls = list(filter(is_url, folders))
    texts = zip(urls, _fetched([f"{url}/{name}" for url in urls]) if urls else (), strict=True)
    # Some web servers answer any request with a page.
    found = {url for url, text in texts if text is not None and not text.lstrip().startswith(b"<")}
    return [one for one in folders if (one in found if is_url(one) else os.path.exists(os.path.join(one, name)))]


def parent_of(folder: str) -> str:
    """The root, a bucket and a server are their own parents."""
    if not is_url(folder):
        return os.path.dirname(folder)
    return folder.rpartition("/")[0] if folder.count("/") > 2 else folder


def _fetched(urls: list[str]) -> list[bytes | None]:
    from indexers.remote import objects

    return objects.read_all(urls)
