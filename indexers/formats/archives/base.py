"""What the formats of archives have in common."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from indexers.contract import Options
from indexers.formats.base import Format, conforms
from indexers.formats.neighbours import without, without_figures
from indexers.storage.urls import parent_of

_NUMBERED = re.compile(r"(?:^|[-_. ]|shard|part|chunk|data|train|val|test)(?!(?:19|20)\d\d$)\d+$", re.IGNORECASE)
_SUFFIX = re.compile(r"(\.\w+)?\.(?:gz|bz2)$|\.\w+$", re.IGNORECASE)


class ArchiveFormat(Format):
    is_archive = True

    def is_sound(self, layout: Any) -> bool:
        def is_kind(kind: list[Any]) -> bool:
            return self.peers[kind[0]].is_sound(kind[1])

        try:
            return super().is_sound(layout) and conforms(layout, {"kinds": [is_kind], "refused": [(int, str)]})
        except (LookupError, TypeError):
            return False

    def choose(self, paths: list[str], options: Options, is_foreign: Callable[[str], bool]) -> list[str]:
        """An archive beside other data is most often what that was unpacked from, and is passed over."""
        endings = tuple(ending for suffix in self.suffixes for ending in (suffix, f"{suffix}.gz", f"{suffix}.bz2"))
        own = dict.fromkeys(path for path in paths if path.lower().endswith(endings))
        if not own:
            return paths
        shards = {os.path.splitext(path)[0] for path in own if self.is_sharded and is_numbered(path)}
        others = [path for path in paths if path not in own and is_foreign(path)]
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
    """A source such as `photos.zip/train` as the archive and the path in it. That is empty for any other source."""
    archives = [format for format in formats if format.is_archive]
    for found in re.finditer(r"\.\w+(?=/[^/])", source):
        outer = source[: found.end()]
        is_host = parent_of(outer) == outer
        if any(format.is_named_like(outer) for format in archives) and not (is_host or os.path.isdir(outer)):
            return outer, source[found.end() :].strip("/")
    return source, ""
