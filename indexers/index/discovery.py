"""The parts of a source, and whether its sets of files named like `train-00002-of-00008` are complete."""

import fnmatch
import glob
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from indexers.base.errors import DataError, warn
from indexers.base.names import is_named_like_picture
from indexers.storage.paths import may_lie_beside
from indexers.storage.urls import path_text, scrub

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_NAME = re.compile(r"(.*?)([0-9]{1,9})([-_]of[-_]([0-9]{1,9})(?![0-9])[^?]*)")
_BRACES = re.compile(r"\{(?:(?P<first>[0-9]{1,18})\.\.(?P<last>[0-9]{1,18})|(?P<list>[^{}]*,[^{}]*))\}")
_MOST_IN_BRACES = 10**6
_SUBSET_SHARE = 1 / 4  # a part that is no larger was taken on purpose
_MOST_HOLES = 100_000  # that are held against the globs
_ADVICE = 'Finish the download or copy, or open it with on_error="skip" to go on without the missing shards.'


def parts_of(source: Source) -> list[str]:
    """The files, folders and globs of a source, with braces expanded as in a shell."""
    parts = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    if not all(isinstance(part, str | os.PathLike) for part in parts):
        found = f"{type(source).__name__} {scrub(repr(source)):.80}"
        raise TypeError(f"a source is a path, a glob or a list of them, not {found}")
    if not parts:
        raise ValueError("the list of sources is empty: give at least one file, folder or glob")
    if "" in parts:
        raise ValueError("a source is an empty string: give a file, folder or glob")
    return [one for part in parts for one in _without_braces(path_text(part))]


def _without_braces(part: str) -> list[str]:
    """The paths that `train-{0000..0146}.tar` or `{a,b}.tar` stands for. A name that exists keeps its braces."""
    choices, at = list[Sequence[str]](), 0
    for braces in _BRACES.finditer(part):
        if not os.path.lexists(part[: braces.end()] + part[braces.end() :].partition("/")[0]):
            choices += [[part[at : braces.start()]], braces["list"].split(",") if braces["list"] else _counted(braces)]
            at = braces.end()
    if math.prod(map(len, choices)) > _MOST_IN_BRACES:
        raise ValueError(f"{scrub(part)} stands for over {_MOST_IN_BRACES:,} files: use a glob, or fewer numbers")
    return ["".join(chosen) + part[at:] for chosen in product(*choices)]


def _counted(braces: re.Match[str]) -> list[str]:
    first, last = braces["first"], braces["last"]
    width = max(len(first), len(last)) if any(len(end) > 1 and end[0] == "0" for end in (first, last)) else 0
    step = 1 if int(first) <= int(last) else -1
    return [f"{number:0{width}}" for number in range(int(first), int(last) + step, step)[: _MOST_IN_BRACES + 1]]


class _Set(NamedTuple):
    """What the names of a set share: the text before each one's number, the text after it, and the count."""

    before: str
    after: str
    total: int


def missing_shards(paths: Sequence[str], origins: Sequence[str], skip_bad: bool) -> list[DataError]:
    """An error for each shard that is missing from a set. Without `skip_bad` the first is raised.

    A set may be numbered from 0 or from 1, and spread over several folders. A source that leaves out shards that exist
    has chosen a subset, which lacks only the gaps that its globs would match. If all that exists is at most a quarter
    of the set, that is taken for a subset too, with a warning.
    """
    damage = []
    for names, shards in _sets(paths):
        if len(shards) >= names.total:
            continue
        count = f"{len(shards):,} of {names.total:,} shards"
        lacking: Iterable[str] = islice(_absent(names, shards), names.total - len(shards))
        if _has_others_on_disk(names, shards):
            lacking = _holes(names, shards, origins)
        elif len(shards) <= names.total * _SUBSET_SHARE:
            warn(
                f"{shards[min(shards)]}: its set has only {count} here. They are taken for a subset that was made on "
                "purpose. If they are not, finish the download or copy."
            )
            continue
        cause = f"this shard is missing: the source has {count}"
        damage += [DataError(cause, path=path, advice=_ADVICE) for path in lacking]
    if damage and not skip_bad:
        raise damage[0]
    return damage


def _sets(paths: Sequence[str]) -> Iterator[tuple[_Set, dict[int, str]]]:
    """Each set, with the paths of its shards by number. Folders that share no number hold parts of one set."""
    found: dict[_Set, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for path in paths:
        if "-of-" in path or "_of_" in path:  # far cheaper than the pattern, for a million files
            folder, _, name = path.rpartition(os.sep)
            if (match := _NAME.fullmatch(name)) and not is_named_like_picture(name):  # as in page-1-of-3.png
                found[_Set(match[1], match[3], int(match[4]))][folder][int(match[2])] = path
    for names, folders in found.items():
        merged = {number: path for shards in folders.values() for number, path in shards.items()}
        spread = len(merged) == sum(map(len, folders.values()))
        yield from ((names, shards) for shards in ([merged] if spread else folders.values()))


def _absent(names: _Set, shards: dict[int, str]) -> Iterator[str]:
    """The paths of the other shards. Numbers start at 0 or at 1, so where neither end is there, both are given."""
    folder, _, name = shards[min(shards)].rpartition(os.sep)
    width = len(name) - len(names.before) - len(names.after)
    first, last = int(names.total in shards), names.total - int(0 in shards)
    for number in range(first, last + 1):
        if number not in shards:
            yield f"{folder}{os.sep}{names.before}{number:0{width}}{names.after}"


def _has_others_on_disk(names: _Set, shards: dict[int, str]) -> bool:
    """Whether shards of the set exist that the source leaves out."""
    path = shards[min(shards)]
    if may_lie_beside(path, _absent(names, shards)):
        return True
    real = os.path.realpath(path)  # a folder of links may choose among the shards of another
    is_link = os.path.islink(path) and os.path.basename(real) == os.path.basename(path)
    return is_link and _has_others_on_disk(names, shards | {min(shards): real})


def _holes(names: _Set, shards: dict[int, str], origins: Sequence[str]) -> list[str]:
    """The shards between the first and the last that a glob would have given, if they were there."""
    first, last = shards[min(shards)], shards[max(shards)]
    globs = list(filter(glob.has_magic, origins))
    between = (path for path in islice(_absent(names, shards), _MOST_HOLES if globs else 0) if first < path < last)
    matched = (path for path in between if any(fnmatch.fnmatchcase(path, one) for one in globs))
    return [path for path in matched if not may_lie_beside(first, [path])]
