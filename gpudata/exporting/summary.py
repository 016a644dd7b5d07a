"""What `gd.export` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    """What an export holds.

    out: its folder or URL.
    format: what `to=` named.
    layout: "files" for a file for each sample, "shards", "stacks" for stacked npy, or "grids" for Zarr.
    fields: the names of its fields, in order.
    samples, files, bytes: its size. After a dry run, `bytes` is an estimate and `files` is None.
    lossy: what was given up, in words.
    skipped: how many files and samples were left out because they are damaged or in no known format.
    resumed: how many samples an earlier run had already written.
    verified: whether this run has compared it with its source.
    left_out: the place and the cause of each that was skipped.
    further: the names of what is kept beyond the fields, such as "hdu/ERR". `fields=` of `gd.open` takes them.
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
