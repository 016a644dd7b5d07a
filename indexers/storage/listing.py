"""From a local file, folder or glob to the data files that it names, and the rules that listings of stores share.

A folder that an export is still writing has a marker, and is refused: its files would be only some of the data.

A folder that is one piece of data, as a Zarr store is, has a *keystone*: a file whose name tells so. A listing gives
the first of `keystones` that a folder has, and nothing else from it.
"""

import errno
import fnmatch
import glob
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from indexers.base.errors import DataError, Unavailable
from indexers.base.names import asks_for_tables, is_side_file, is_side_folder
from indexers.storage.files import unreadable
from indexers.storage.urls import WEB, has_query, is_url, name_of, parent_of, urls_among

MARKER = "gpudata-unfinished.json"
NEXT = ".gpudata-next"  # where an export is written that is to replace another

NO_DATA, NO_MATCH = "the folder holds no data files", "no data file matches this pattern"
WHAT_COUNTS = (
    "Check the path. Hidden files and side files, such as .json, .txt and .idx, do not count. "
    "To read CSV files, name them or give a glob that ends in .csv."
)


def files_of(text: str, keystones: Sequence[str] = ()) -> list[str]:
    """The absolute paths of the data files that a local file, folder or glob names, sorted.

    A path that exists is never a glob, and neither is the part of a glob that exists. A folder stands for all files
    under it, also where a glob matches it. Links are followed, and side files and side folders are passed over.
    """
    if not os.path.lexists(text):
        text = os.path.expanduser(text)
    path = str(Path(text).absolute())
    if os.path.isdir(path):
        found, nothing = _walk([path], keystones), NO_DATA
    elif os.path.lexists(path):
        return [path]
    elif glob.escape(text) != text:
        found, nothing = _matches(Path(path), keystones), NO_MATCH
    else:
        raise DataError("no such file or folder", path=path, advice="Check the spelling and the working folder.")
    if not found:
        refuse_unfinished([path])
        raise DataError(nothing, path=path, advice=WHAT_COUNTS)
    return sorted(found)


def _matches(pattern: Path, keystones: Sequence[str]) -> list[str]:
    # The part that exists is taken as it is spelt: "run [2]/train-*" has one wildcard.
    base = next(parent for parent in pattern.parents if os.path.isdir(parent))
    rest, tables = pattern.relative_to(base).parts, asks_for_tables(pattern.name)
    if "**" not in rest:
        paths = _glob(str(base), rest)
        folders = set(filter(os.path.isdir, paths))
        files = [path for path in paths if path not in folders and not is_side_file(os.path.basename(path), tables)]
        return files + _walk(sorted(folders), keystones)
    # Our own walk stands in for "**", since glob's follows loops of links.
    at = rest.index("**")
    tops = [os.path.join(top, "") for top in _glob(str(base), rest[:at]) if _is_folder(top)]
    wanted = re.compile(tail_expression(rest[at:]), re.DOTALL)
    below = ((path, path[len(top) :]) for top in tops for path in _walk([top], keystones, tables))
    return [path for path, relative in below if wanted.fullmatch(f"{relative}/")]


def _glob(base: str, parts: tuple[str, ...]) -> list[str]:
    """The paths under `base` that match. `glob.glob` would pass over a folder that it cannot list, and lose samples."""
    paths = [base]
    for part in parts:
        folders = filter(_is_folder, paths)
        paths = [os.path.join(folder, name) for folder in folders for name in _names_like(part, folder)]
    return paths


def _is_folder(path: str) -> bool:
    """`os.path.isdir`, but a DataError if that cannot be told, as for a mount that has gone dead."""
    try:
        return stat.S_ISDIR(os.stat(path).st_mode)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return False
        raise unreadable(path, error) from error


def _names_like(pattern: str, folder: str) -> list[str]:
    try:
        if glob.escape(pattern) == pattern:
            os.lstat(os.path.join(folder, pattern))
            return [pattern]
        names = fnmatch.filter(os.listdir(folder), pattern)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise unreadable(folder, error) from error
    return names if pattern.startswith(".") else [name for name in names if not is_side_folder(name)]


def tail_expression(parts: tuple[str, ...]) -> str:
    """A regular expression for relative paths, with a final slash, that match `parts` or lie in a folder that does."""

    def translate(wildcard: re.Match[str]) -> str:
        text = wildcard[0]
        if len(text) > 1:
            negated = text[1] == "!"
            members = re.escape(text[2 if negated else 1 : -1]).replace(r"\-", "-")
            return f"[^/{members}]" if negated else f"[{members}]"
        return {"*": "[^/]*", "?": "[^/]"}.get(text, re.escape(text))

    steps = ("(?:[^/]+/)*" if part == "**" else re.sub(r"\[!?[^\]]+\]|.", translate, part) + "/" for part in parts)
    return "".join(steps) + ".*"


def _is_side(entry: os.DirEntry[str], tables: bool) -> bool:
    if is_side_file(entry.name, tables):
        return is_side_folder(entry.name) or not os.path.isdir(entry.path)
    return not entry.is_file(follow_symlinks=False) and is_side_folder(entry.name)


def _walk(tops: list[str], keystones: Sequence[str], tables: bool = False) -> list[str]:
    """The files under some folders. Each real folder is entered once, by its own name rather than by a link."""
    found: list[str] = []
    seen: set[str] = set()
    pending = deque((top, os.path.realpath(top)) for top in tops)
    above = {str(parent) for _, real in pending for parent in Path(real).parents} - {real for _, real in pending}
    while pending:
        folder, real = pending.popleft()
        if real in seen or real in above:
            continue
        seen.add(real)
        if os.path.exists(os.path.join(real, MARKER)) and not real.endswith(f"/{NEXT}"):  # it may have no data file yet
            raise unfinished(real)
        if keystone := next(filter(os.path.lexists, (os.path.join(folder, name) for name in keystones)), None):
            found.append(keystone)
            continue
        try:
            with os.scandir(folder) as listing:
                entries = [entry for entry in listing if not _is_side(entry, tables)]
        except OSError as error:
            raise unreadable(folder, error) from error
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_file(follow_symlinks=False):
                found.append(entry.path)
            elif entry.is_dir(follow_symlinks=False):
                pending.appendleft((entry.path, os.path.join(real, entry.name)))
            elif os.path.isdir(entry.path):
                pending.append((entry.path, os.path.realpath(entry.path)))
            elif entry.is_symlink():  # a broken one too: it is named when it cannot be read
                found.append(entry.path)
    return found


class Unfinished(DataError):
    """An export has not ended."""


def unfinished(folder: str) -> DataError:
    advice = "Run the same export again to finish it, or wait for it if it is still running."
    return Unfinished("this export is unfinished, so samples are missing", path=folder, advice=advice)


def refuse_unfinished(folders: Iterable[str]) -> None:
    """Raise a DataError if one of these folders, or one around them, is an export that has not ended.

    Each distinct URL among them costs one request.
    """
    seen: dict[str, None] = {}
    for folder in folders:
        folder = name_of(folder).rstrip("/") if is_url(folder) else os.path.realpath(folder)
        while folder not in seen and not folder.endswith(f"/{NEXT}"):  # what lies there has a marker of its own
            seen[folder] = None
            folder = parent_of(folder)
    if marked := holding(list(seen), MARKER):
        raise unfinished(marked[0])


def exports_among(sources: Sequence[str], manifest: str, is_named_like_data: Callable[[str], bool]) -> list[str]:
    """Those of some absolute files, folders and globs that are exports: folders with a manifest of this name."""
    urls = [url for url in urls_among(sources) if not has_query(url)]
    globbed = [url.partition("*")[0].rpartition("/")[0] for url in urls if "*" in url]
    # Each URL in a long list of files would cost a request.
    asked = dict.fromkeys(url for url in urls if "*" not in url and not (len(sources) > 1 and is_named_like_data(url)))
    try:
        refuse_unfinished([*globbed, *asked])  # before a listing too: an export that ends during it would be cut short
        return holding([source for source in sources if source in asked or not is_url(source)], manifest)
    except Unavailable as error:  # these are the first requests, and the user never named the manifest
        server = "/".join((error.path or "").split("/")[:3])
        error.path = error.path and next((url for url in urls if url.startswith(server)), error.path)
        raise


def holding(folders: Sequence[str], name: str) -> list[str]:
    """Those of the folders that have a JSON file of this name, such as an export's marker."""
    urls, found = urls_among(folders), set[str]()
    if urls:
        from indexers.storage.remote import objects

        for url, start in zip(urls, objects.first_bytes([f"{url}/{name}" for url in urls]), strict=True):
            # Some web servers answer any request with a page, or with the file whatever its name.
            if start is not None and (start.lstrip().startswith(b"{") or not url.startswith(WEB)):
                found.add(url)
    return [one for one in folders if (one in found if is_url(one) else os.path.exists(os.path.join(one, name)))]
