"""From URLs to the objects that they name.

A store's listing gives sizes and ETags too, so no object is asked for its own. A web server's folders are pages of
links.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin

from indexers.base.errors import DataError
from indexers.base.limits import HEADER_BYTES
from indexers.base.names import asks_for_tables, is_side_file, is_side_folder
from indexers.storage import urls
from indexers.storage.listing import (
    MARKER,
    NO_DATA,
    NO_MATCH,
    WHAT_COUNTS,
    refuse_unfinished,
    tail_expression,
    unfinished,
)
from indexers.storage.remote.objects import Access, Version, if_present, whole
from indexers.storage.remote.requests import Denied, NotFound, each, gather, retrying
from indexers.storage.urls import WEB

_DEEPEST_PAGE, _MOST_PAGES = 16, 100_000  # a web server may follow a loop of links

Versions = dict[str, Version]

_WORTH_A_LISTING = 16  # objects of one folder
_KEYSTONE_BYTES = 64


def objects_of(given: Sequence[str], keystones: Sequence[str]) -> list[Versions]:
    """The data that each URL of an object, a folder or a glob names, sorted."""
    accesses = {access.name: access for access in map(Access.to, given)}
    found = dict(zip(accesses, each(partial(_resolve, keystones), list(accesses.values())), strict=True))
    refuse_unfinished({folder for folders, _ in found.values() for folder in folders})
    for name, (_, objects) in found.items():
        if not objects:
            raise DataError(NO_MATCH if _has_wildcards(name) else NO_DATA, path=name, advice=WHAT_COUNTS)
    return [found[urls.name_of(url)][1] for url in given]


def versions_of(names: Iterable[str]) -> dict[str, Version | NotFound]:
    """The version of each object. Where a folder has many of them it is listed, and otherwise each is asked."""
    by_folder = defaultdict(list)
    for name in names:
        by_folder[name.rpartition("/")[0]].append(name)
    crowded = [folder for folder, inside in by_folder.items() if len(inside) >= _WORTH_A_LISTING]

    async def asked(access: Access) -> Version | NotFound:
        try:
            return await access.version() or NotFound("this is a folder", path=access.name)
        except NotFound as error:
            return error

    known: dict[str, Version | NotFound] = {}
    for versions in if_present(_list, [folder for folder in crowded if not folder.startswith(WEB)], or_denied=True):
        known |= versions or {}
    rest = [name for inside in by_folder.values() for name in inside if name not in known]
    return known | dict(zip(rest, each(asked, list(map(Access.to, rest))), strict=True))


def under(folder: str) -> Versions:
    """Every object under a folder, at any depth. A folder that does not exist is empty."""
    (found,) = if_present(_list, [folder])
    return found or {}


async def _resolve(keystones: Sequence[str], access: Access) -> tuple[set[str], Versions]:
    """The folders to check for an unfinished export, and the objects that one URL names.

    The URL is tried as an object, then as a folder with a keystone, and then as a folder or a glob.
    """
    name, refusal = access.name, None
    if not name.endswith("/") and "*" not in name and name.count("/") > 2:
        try:
            version = await access.version()
        except (NotFound, Denied) as error:  # as a store may say of a folder
            version, refusal = None, error
        if version and (version.size or name.startswith(WEB) or not await _has_content(access)):
            return set() if urls.has_query(name) else {name.rpartition("/")[0]}, {name: version}
    if "*" not in name and not urls.has_query(name) and (keystone := await _keystone_in(name, keystones)):
        return {name.rstrip("/")}, keystone  # such a folder may hold millions of objects, and needs no listing
    folders: set[str] = set()
    for base, pattern in _readings(name):
        start = re.split(r"[*?\[]", pattern[0])[0] if pattern else ""
        try:
            folder = Access.to(urls.inside(name, base))
            listed = await _list(folder, start, None if asks_for_tables(name) else keystones)
        except (NotFound, Denied) as error:
            refusal = refusal or error
            continue
        refusal = None if listed or (pattern and not isinstance(refusal, Denied)) else refusal
        folders.add(base)
        if data := _matching(name.rstrip("/"), base, pattern, listed, keystones):
            return folders, {path: listed[path] for path in data}
    if refusal:
        raise refusal
    return folders, {}


async def _keystone_in(folder: str, keystones: Sequence[str]) -> Versions:
    """The first keystone that a folder has, or nothing."""

    async def version_of(name: str) -> Version | None:
        with suppress(NotFound, Denied):
            reply = await Access.to(name).get(0, _KEYSTONE_BYTES)
            return reply.version if reply.data.lstrip().startswith(b"{") else None  # some servers answer anything
        return None

    names = [f"{folder.rstrip('/')}/{name}" for name in keystones]
    found = zip(names, await gather(version_of, names), strict=True)
    return next(({name: version} for name, version in found if version), {})


def _matching(name: str, base: str, pattern: tuple[str, ...], listed: Versions, keystones: Sequence[str]) -> list[str]:
    """The data that a name reaches in a listing of `base`, sorted. An unfinished export among it is refused."""
    if pattern and name in listed:  # as on a disk, what exists is taken as it is spelt
        return [name]
    if pattern and any(path.startswith(f"{name}/") for path in listed):
        base, pattern = name, ()
    wanted, skipped = re.compile(tail_expression(pattern), re.DOTALL), len(base) + 1
    reached = sorted(path for path in listed if path.startswith(f"{base}/") and wanted.fullmatch(f"{path[skipped:]}/"))
    for folder in (path.removesuffix(MARKER) for path in listed if path.endswith(f"/{MARKER}")):
        if (at := bisect_left(reached, folder)) < len(reached) and reached[at].startswith(folder):
            raise unfinished(folder.rstrip("/"))
    claimed = {
        path.removesuffix(keystone): path
        for keystone in reversed(keystones)
        for path in reached
        if path.endswith(f"/{keystone}")
    }
    found, inside = [], None
    for path in reached:
        if inside and path.startswith(inside):
            continue
        folders = (path[: at + 1] for at in range(len(base), len(path)) if path[at] == "/") if claimed else ()
        inside = next((folder for folder in folders if folder in claimed), None)
        if _is_data((inside or path)[skipped:], asks_for_tables(name)):
            found.append(claimed[inside] if inside else path)
    return found


async def _has_content(folder: Access) -> bool:
    """Whether anything lies under a name. Some tools mark a folder with an empty object."""
    with suppress(NotFound, Denied):
        return bool(await _list(folder))
    return False


def _has_wildcards(name: str) -> bool:
    return re.search(r"[*?\[]", "/".join(name.split("/")[3:])) is not None


def _readings(name: str) -> list[tuple[str, tuple[str, ...]]]:
    """Ways to split a name into a folder and a pattern. A bracket is taken as it is spelt first, as in "run [2]"."""
    parts, readings = name.rstrip("/").split("/"), []
    for signs in ("[*?]", r"[*?\[]"):
        at = next((at for at, part in enumerate(parts) if at > 2 and re.search(signs, part)), len(parts))
        readings.append(("/".join(parts[:at]), tuple(parts[at:])))
    return list(dict.fromkeys(readings))


def _is_data(relative: str, tables: bool = False) -> bool:
    *folders, name = relative.split("/")
    return not (any(map(is_side_folder, folders)) or is_side_file(name, tables))


async def _list(folder: Access, start: str = "", keystones: Sequence[str] | None = None) -> Versions:
    """The objects under a folder whose paths in it begin with `start`.

    With `keystones` only data is wanted, so side files and what lies beside a keystone may be left out.
    """
    if folder.name.startswith(WEB):
        return await _crawl(folder.name.rstrip("/") + "/", start, keystones)
    return await folder.objects(start)


async def _crawl(top: str, start: str, keystones: Sequence[str] | None) -> dict[str, Version]:
    """The wanted files under a folder, whose URL ends in a slash, if their paths in it begin with `start`."""
    found: dict[str, Version] = {}
    level, count = [top], 0

    async def wanted_on(folder: str) -> list[str]:
        links = await _links_on(folder)
        if keystones is None:
            return links
        claims = [folder + name for name in keystones if folder + name in links]
        data = claims or [link for link in links if _is_data(link[len(top) :])]
        return data + [link for link in links if link.endswith(MARKER)]

    for _ in range(_DEEPEST_PAGE):
        links = [link for page in await gather(wanted_on, level) for link in page if link.startswith(top + start)]
        folders = {link for link in links if link.endswith("/")}
        files = [link for link in links if link not in folders]
        for name, version in zip(files, await gather(lambda name: Access.to(name).version(), files), strict=True):
            if version:
                found[name] = version
            else:  # some pages leave out a folder's slash
                folders.add(f"{name}/")
        if not (level := sorted(folders)):
            return found
        if (count := count + len(level)) > _MOST_PAGES:
            break
    cause = f"the server's folders go deeper than {_DEEPEST_PAGE} or number over {_MOST_PAGES:,}"
    raise DataError(cause, path=top, advice="Give a narrower folder, or a list of the files' URLs.")


class _Page(HTMLParser):
    """The links in a web page."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.links: list[str] = []
        self.feed(text)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links += (value for name, value in attrs if (tag, name) == ("a", "href") and value)

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        # Some versions of Python fail an assertion on an odd one.
        return self.parse_bogus_comment(i)


async def _links_on(folder: str) -> list[str]:
    """What a folder's page links to, directly inside it."""
    page = _Page((await whole(Access.to(folder), HEADER_BYTES)).decode(errors="replace"))
    names, plain = {}, unquote(folder)
    for link in page.links:
        with suppress(ValueError):
            target = urljoin(folder, re.split("[?#]", link)[0])
            last = target.rstrip("/").rpartition("/")[2]
            if unquote(target.rstrip("/").removesuffix(last)) == plain and unquote(last) not in (".", ".."):
                spelt = last if re.search("[%#?/\ufffd]", unquote(last)) else unquote(last)
                names[folder + spelt + ("/" if target.endswith("/") else "")] = True
    return list(names)


def entries_of(folder: str) -> list[tuple[str, bool]]:
    """Each name directly in a folder, and whether it is a folder's. There are none if it cannot be listed."""
    (entries,) = if_present(_on_page if folder.startswith(WEB) else _in_bucket, [folder], or_denied=True)
    return entries or []


async def _on_page(folder: Access) -> list[tuple[str, bool]]:
    top = folder.name.rstrip("/") + "/"
    return [(link[len(top) :].rstrip("/"), link.endswith("/")) for link in await _links_on(top)]


async def _in_bucket(folder: Access) -> list[tuple[str, bool]]:
    path = folder.path.rstrip("/")
    found = await retrying(folder.name, lambda: folder.system._ls(path, detail=True, refresh=True), "listed")
    entries = ((info["name"][len(path) :].strip("/"), info["type"] == "directory") for info in found)
    return [(name, is_folder) for name, is_folder in entries if name]  # some tools mark a folder with an empty object
