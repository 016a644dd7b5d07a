"""Which files of a source are passed over, where those of one format lie beside others."""

from collections.abc import Callable, Collection

from indexers.base.errors import warn
from indexers.base.names import is_named_like_picture

_MOST_FIGURES = 8


def own_and_foreign(
    paths: list[str], suffixes: tuple[str, ...], is_foreign: Callable[[str], bool]
) -> tuple[dict[str, None], list[str]]:
    """The paths with one of a format's suffixes, in order, and if there are any, those named like another format's."""
    endings = tuple(suffix + packed for suffix in suffixes for packed in ("", ".gz", ".bz2"))
    own = dict.fromkeys(path for path in paths if path.lower().endswith(endings))
    return own, [path for path in paths if path not in own and is_foreign(path)] if own else []


def without(paths: list[str], unwanted: Collection[str], why: str) -> list[str]:
    """The paths that are not `unwanted`. A warning names the first of those, and ends with `why`."""
    more = f" (and {len(unwanted) - 1:,} more)" if len(unwanted) > 1 else ""
    warn(f"{next(iter(unwanted))}{more}: passed over, {why}")
    dropped = set(unwanted)
    return [path for path in paths if path not in dropped]


def without_figures(paths: list[str], others: list[str]) -> list[str] | None:
    """The paths of some shards without the `others`, if those are a few pictures such as a README has. Else None."""
    if 0 < len(others) <= _MOST_FIGURES and all(map(is_named_like_picture, others)):
        return without(paths, others, "being a picture beside shards. Name it or its folder to read it.")
    return None
