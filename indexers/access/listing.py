"""One level of a folder in a store, for when all that lies under it would be too much to list."""

from contextlib import suppress

from indexers.remote.access import Access
from indexers.remote.failures import Denied, NotFound, retrying_async
from indexers.remote.pages import links_on
from indexers.remote.urls import WEB
from indexers.remote.waiting import each


def entries_of(folder: str) -> list[tuple[str, bool]]:
    """Each name directly in a folder, and whether it is a folder's. There are none if it cannot be listed."""
    with suppress(NotFound, Denied):
        (entries,) = each(_on_page if folder.startswith(WEB) else _in_bucket, [Access.to(folder)])
        return entries
    return []


async def _on_page(folder: Access) -> list[tuple[str, bool]]:
    top = folder.name.rstrip("/") + "/"
    return [(link[len(top) :].rstrip("/"), link.endswith("/")) for link in await links_on(top)]


async def _in_bucket(folder: Access) -> list[tuple[str, bool]]:
    path = folder.path.rstrip("/")
    found = await retrying_async(folder.name, lambda: folder.system._ls(path, detail=True, refresh=True), "listed")
    entries = ((info["name"][len(path) :].strip("/"), info["type"] == "directory") for info in found)
    return [(name, is_folder) for name, is_folder in entries if name]  # some tools mark a folder with an empty object
