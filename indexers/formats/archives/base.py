"""What the formats of archives have in common."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from indexers.contract import Options
from indexers.formats.base import Format
from indexers.formats.neighbours import own_and_foreign, without, without_figures
from indexers.storage.urls import parent_of

LISTING = {"kinds": [(str, dict)], "refused": [(int, str)]}  # the pattern of the layout of any archive

_NUMBERED = re.compile(r"(?:^|[-_. ]|shard|part|chunk|data|train|val|test)(?!(?:19|20)\d\d$)\d+$", re.IGNORECASE)
_SUFFIX = re.compile(r"(\.\w+)?\.(?:gz|bz2)$|\.\w+$", re.IGNORECASE)


class ArchiveFormat(Format):
    """A format whose files hold other files. Their members are read where they lie, each by its own format."""

    is_archive = True
    pattern = LISTING

    def is_sound(self, layout: Any) -> bool:
        """Whether the layout is sound, and so is that of each kind of member, as its own format judges it."""
        return super().is_sound(layout) and all(
            name in self.peers and self.peers[name].is_sound(inner) for name, inner in layout["kinds"]
        )

    def choose(self, paths: list[str], options: Options, is_foreign: Callable[[str], bool]) -> list[str]:
        """The paths without the archives, if most are other data, which was probably unpacked from them.

        Otherwise they are the paths without the tables and the few pictures that lie beside shards.
        """
        own, others = own_and_foreign(paths, self.suffixes, is_foreign)
        if not own:
            return paths
        shards = {os.path.splitext(path)[0] for path in own if self.is_sharded and is_numbered(path)}
        if len(shards) < len(others):
            return without(paths, own, "being an archive beside other data. Open it alone to read it.")
        # As img2dataset leaves them, shards may each have a table of the same name.
        kept = [path for path in paths if path in own or os.path.splitext(path)[0] not in shards]
        return without_figures(kept, [path for path in others if os.path.splitext(path)[0] not in shards]) or kept


def stem_of(archive: str) -> str:
    """An archive's name without its folder and suffixes."""
    return _SUFFIX.sub("", archive.rpartition("/")[2].partition("#")[0])


def is_numbered(archive: str) -> bool:
    """Whether an archive is named as one of a series is. A year is no such number."""
    return _NUMBERED.search(stem_of(archive)) is not None


def into_archive(source: str, formats: Iterable[Format]) -> tuple[str, str]:
    """A source such as `photos.zip/train` cut into the archive and the path inside it.

    For a source that does not lead into an archive, the second part is empty.
    """
    archives = [format for format in formats if format.is_archive]
    for found in re.finditer(r"\.\w+(?=/[^/])", source):
        outer = source[: found.end()]
        is_host = parent_of(outer) == outer
        if any(format.is_named_like(outer) for format in archives) and not (is_host or os.path.isdir(outer)):
            return outer, source[found.end() :].strip("/")
    return source, ""
