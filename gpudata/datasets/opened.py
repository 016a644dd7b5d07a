"""The files behind a dataset, and a description of them."""

from collections.abc import Mapping
from typing import Any

from gpudata import text
from gpudata.datasets.base import Dataset, Node
from gpudata.datasets.files import Files
from gpudata.fields import Field
from indexers.indexing.opening import Indexed
from indexers.seek.points import SeekPoints


def opened_sources(dataset: Node) -> list[Indexed]:
    """Each source that a dataset reads from, however it is wrapped, joined or concatenated."""
    return [files.indexed for files in dataset.walk(Files)]


def seek_points_of(dataset: Node) -> list[SeekPoints]:
    return [points for source in opened_sources(dataset) for points in (source.seek_points, *source.more_seek_points)]


def describe(dataset: Dataset) -> dict[str, Any]:
    """What a dataset holds, as JSON."""
    sources = opened_sources(dataset)
    return {
        "samples": len(dataset),
        "files": sum(source.files for source in sources),
        "bytes": sum(source.nbytes for source in sources),
        "formats": list(dict.fromkeys(source.format for source in sources)),
        "fields": {name: _describe_field(field) for name, field in dataset.fields.items()},
    }


def summary(described: Mapping[str, Any]) -> str:
    """A description in one line."""
    formats = " and ".join("image" if name == "images" else name for name in described["formats"])
    files = text.count(described["files"], f"{formats} file")
    samples = text.count(described["samples"], "sample")
    return f"{samples} in {files}, {text.size(described['bytes'])}" if described["files"] else samples


def _describe_field(field: Field) -> dict[str, Any]:
    dtype = "bytes" if field.dtype.kind == "O" else str(field.dtype)
    return {
        "kind": field.kind,
        "dtype": dtype,
        "shape": field.shape,
        "encoded": field.encoded,
        "classes": field.classes,
    }
