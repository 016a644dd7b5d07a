"""Which files of a source are passed over, where those of one format lie beside others."""

from collections.abc import Collection

from indexers.base.errors import warn
from indexers.base.names import is_named_like_picture

_MOST_FIGURES = 8


def without(paths: list[str], unwanted: Collection[str], why: str) -> list[str]:
    """The other paths, after a warning that ends with `why`."""
    more = f" (and {len(unwanted) - 1:,} more)" if len(unwanted) > 1 else ""
    warn(f"{next(iter(unwanted))}{more}: passed over, {why}")
    dropped = set(unwanted)
    return [path for path in paths if path not in dropped]


def without_figures(paths: list[str], others: list[str]) -> list[str] | None:
    """The paths without the `others` beside some shards, if those are a few pictures, as a README has. Else None."""
    if 0 < len(others) <= _MOST_FIGURES and all(map(is_named_like_picture, others)):
        return without(paths, others, "being a picture beside shards. Name it or its folder to read it.")
    return None
