"""What `gd.export` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    """What an export holds. After a dry run, `bytes` is an estimate and `files` is None.

    lossy: what was given up, in words.
    skipped: how many files and samples were left out, being damaged or in no known format.
    resumed: the samples that an earlier run had written.
    left_out: each of those that were skipped, with its cause.
    further: what is kept beyond the fields, such as rare features. `fields=` of `gd.open` takes these names.
    """

    out: str
    format: str
    layout: str
    fields: tuple[str, ...]
    samples: int
    files: int | None
    bytes: int
    lossy: tuple[str, ...]
    skipped: int = 0
    resumed: int = 0
    verified: bool = False
    left_out: tuple[str, ...] = ()
    further: tuple[str, ...] = ()
