"""From URLs to the objects that they name. A listing gives sizes and ETags too, so no object is asked for its own."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from indexers.errors import DataError
from indexers.exports.manifest import MARKER, refuse_unfinished, unfinished
from indexers.indexing.discovery import NO_DATA, NO_MATCH, WHAT_COUNTS, tail_expression
from indexers.names import is_side_file, is_side_folder
from indexers.remote import urls
from indexers.remote.access import Access, Version
from indexers.remote.failures import Denied, NotFound
from indexers.remote.pages import crawl
from indexers.remote.waiting import each

Versions = dict[str, Version]

_WORTH_A_LISTING = 16  # objects of one folder


def objects_of(given: Sequence[str]) -> list[Versions]:
    """For each URL of an object, a folder or a glob: the data that it names, sorted."""
    accesses = {access.name: access for access in map(Access.to, given)}
    found = dict(zip(accesses, each(_resolve, list(accesses.values())), strict=True))
    refuse_unfinished({folder for folders, _ in found.values() for folder in folders})
    for name, (_, objects) in found.items():
        if not objects:
            raise DataError(NO_MATCH if _wildcards(name) else NO_DATA, path=name, advice=WHAT_COUNTS)
    return [found[urls.name_of(url)][1] for url in given]


def versions_of(names: Iterable[str]) -> dict[str, Version | NotFound]:
    """Where a folder has many of them it is listed, and otherwise each is asked."""
    by_folder = defaultdict(list)
    for name in names:
        by_folder[name.rpartition("/")[0]].append(name)
    crowded = [Access.to(folder) for folder, inside in by_folder.items() if len(inside) >= _WORTH_A_LISTING]

    async def listed(folder: Access) -> Versions:
        with suppress(NotFound, Denied):
            return {} if folder.name.startswith(urls.WEB) else await _list(folder)
        return {}

    async def asked(access: Access) -> Version | NotFound:
        try:
            return await access.version() or NotFound("this is a folder", path=access.name)
        except NotFound as error:
            return error

    known: dict[str, Version | NotFound] = {}
    for versions in each(listed, crowded):
        known |= versions
    rest = [name for inside in by_folder.values() for name in inside if name not in known]
    return known | dict(zip(rest, each(asked, list(map(Access.to, rest))), strict=True))


def under(folders: Sequence[str]) -> list[Versions]:
    """Everything under each folder, at any depth. A folder that does not exist is empty."""

    async def listed(folder: Access) -> Versions:
        with suppress(NotFound):
            return await _list(folder)
        return {}

    return each(listed, list(map(Access.to, folders)))


async def _resolve(access: Access) -> tuple[set[str], Versions]:
    """The folders that may lie in unfinished exports, and the objects."""
    name, refusal = access.name, None
    if not name.endswith("/") and "*" not in name and name.count("/") > 2:
        try:
            version = await access.version()
        except (NotFound, Denied) as error:  # as a store may say of a folder
            version, refusal = None, error
        if version and (version.size or name.startswith(urls.WEB) or not await _has_content(access)):
            return set() if urls.has_query(name) else {name.rpartition("/")[0]}, {name: version}
    folders: set[str] = set()
    for base, pattern in _readings(name):
        try:
            start = re.split(r"[*?\[]", pattern[0])[0] if pattern else ""
            listed = await _list(Access.to(urls.inside(name, base)), start, data_only=True)
        except (NotFound, Denied) as error:
            refusal = refusal or error
            continue
        refusal = None if listed or (pattern and not isinstance(refusal, Denied)) else refusal
        folders.add(base)
        if data := _matching(name.rstrip("/"), base, pattern, listed):
            return folders, {path: listed[path] for path in data}
    if refusal:
        raise refusal
    return folders, {}


def _matching(name: str, base: str, pattern: tuple[str, ...], listed: Versions) -> list[str]:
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
    return [path for path in reached if _is_data(path[skipped:])]


async def _has_content(folder: Access) -> bool:
    """Some tools mark a folder with an empty object."""
    with suppress(NotFound, Denied):
        return bool(await _list(folder))
    return False


def _wildcards(name: str) -> bool:
    return re.search(r"[*?\[]", name.split("/", 3)[-1] * (name.count("/") > 2)) is not None


def _readings(name: str) -> list[tuple[str, tuple[str, ...]]]:
    """Ways to split a name into a folder and a pattern. A bracket is taken as it is spelt first, as in "run [2]"."""
    parts, readings = name.rstrip("/").split("/"), []
    for signs in ("[*?]", r"[*?\[]"):
        at = next((at for at, part in enumerate(parts) if at > 2 and re.search(signs, part)), len(parts))
        readings.append(("/".join(parts[:at]), tuple(parts[at:])))
    return list(dict.fromkeys(readings))


def _is_data(relative: str) -> bool:
    *folders, name = relative.split("/")
    return not (any(map(is_side_folder, folders)) or is_side_file(name))


def _is_data_or_marker(relative: str) -> bool:
    return _is_data(relative) or relative.endswith(MARKER)


async def _list(folder: Access, start: str = "", *, data_only: bool = False) -> Versions:
    """The objects under a folder whose paths in it begin with `start`. With `data_only`, side files may be left out."""
    if folder.name.startswith(urls.WEB):
        return await crawl(folder.name.rstrip("/") + "/", start, _is_data_or_marker if data_only else bool)
    return await folder.objects(start)
