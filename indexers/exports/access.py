"""Reading an export's own small files, by path or by URL."""

import errno
import io
import os
from collections.abc import Sequence
from typing import BinaryIO

from indexers.remote.urls import WEB, is_url


def opened(path: str) -> BinaryIO:
    """A URL is fetched whole."""
    if not is_url(path):
        return open(path, "rb")
    from indexers.remote import objects

    (data,) = objects.read_all([path])
    if data is None:
        raise FileNotFoundError(errno.ENOENT, "there is no such object, or access is denied")
    return io.BytesIO(data)


def holding(folders: Sequence[str], name: str) -> list[str]:
    """Those of the folders that have an export's marker or manifest."""
    urls, found = list(filter(is_url, folders)), set[str]()
    if urls:
        from indexers.remote import objects

        for url, start in zip(urls, objects.first_bytes([f"{url}/{name}" for url in urls]), strict=True):
            # Some web servers answer any request with a page, or with the file whatever its name.
            if start is not None and (start.lstrip().startswith(b"{") or not url.startswith(WEB)):
                found.add(url)
    return [one for one in folders if (one in found if is_url(one) else os.path.exists(os.path.join(one, name)))]


def parent_of(folder: str) -> str:
    """The root, a bucket and a server are their own parents."""
    if not is_url(folder):
        return os.path.dirname(folder)
    return folder.rpartition("/")[0] if folder.count("/") > 2 else folder
