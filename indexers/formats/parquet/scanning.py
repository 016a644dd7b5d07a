"""What the index keeps of a Parquet file: its columns, and the sizes of its rows and row groups.

A column is a leaf of the schema, named by its way through the structs, as in "objects/bbox". The numbers are the bytes
that a decoded row takes, and then the rows of each group.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from indexers.base.errors import DataError
from indexers.base.limits import EXPANDED_BYTES, RECORD_BYTES, TABLE_COLUMNS
from indexers.codecs.pictures.headers import describe_picture
from indexers.contract import Scan
from indexers.formats.base import COPY_AGAIN
from indexers.formats.columnar.rows import distinct_names
from indexers.formats.parquet.arrow import arrow, bare, dtype_of, explained, is_binary, is_list
from indexers.storage.files import File

MAGIC = b"PAR1"
STREAM_BYTES = 2**16  # the least that is read at a time, where not all of a row group is wanted

_PROBES = 8  # rows


class _Leaf(NamedTuple):
    """A column as the schema has it. `described` is Hugging Face's feature for it, or for the struct around it."""

    path: tuple[str, ...]
    kind: Any
    shape: tuple[int | None, ...]
    described: dict[str, Any]


def read_footer(file: File) -> Any:
    """pyarrow's metadata of a file."""
    tail = file.read(max(file.size - 8, 0), 8)
    if not tail.endswith(MAGIC) or (nbytes := int.from_bytes(tail[:4], "little")) + 12 > file.size:
        raise DataError("the Parquet file is cut short: it lacks its footer", path=file.path, advice=COPY_AGAIN)
    RECORD_BYTES.check(nbytes, path=file.path, place="footer")
    footer = MAGIC + file.read(file.size - 8 - nbytes, nbytes + 8)
    with explained(file.path, "footer"):
        return arrow(".parquet").read_metadata(arrow().BufferReader(footer))


def scan_file(file: File) -> Scan:
    metadata = read_footer(file)
    TABLE_COLUMNS.check(metadata.num_columns, path=file.path)
    with explained(file.path):
        reader = arrow(".parquet").ParquetFile(
            file.stream(), metadata=metadata, buffer_size=STREAM_BYTES, pre_buffer=False
        )
        described = _hugging_face(reader.schema_arrow.metadata or {})
        leaves = [
            leaf
            for field in reader.schema_arrow
            for leaf in _leaves((field.name,), field.type, (), described.get(field.name))
        ]
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        counts = [group.num_rows for group in groups]
        is_whole = all(group.num_columns == len(leaves) and group.num_rows >= 0 for group in groups)
        if not (is_whole and leaves and len(leaves) == metadata.num_columns and sum(counts) == metadata.num_rows):
            raise ValueError("its footer contradicts itself")
        stored = _stored_row_bytes(groups, file.path)
        probes = [_probe(reader, counts, number, leaf) for number, leaf in enumerate(leaves)]
        columns = [_column(number, leaf, probes[number]) for number, leaf in enumerate(leaves)]
    # A dictionary stores what many rows share only once, so they may take far more when they are decoded.
    decoded = sum(probe.nbytes // len(probe) + 1 if probe else 8 for probe in probes)
    _name(columns, leaves, probes)
    arrow().default_memory_pool().release_unused()  # or each scanning thread would keep its largest page
    return Scan({"columns": columns}, np.array([max(stored, decoded), *counts], np.int64))


def _hugging_face(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    """The features that `datasets` has noted, by column."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    return {}


def _leaves(path: tuple[str, ...], kind: Any, shape: tuple[int | None, ...], described: Any) -> Iterator[_Leaf]:
    types = arrow().types
    described = {"feature": described[0]} if isinstance(described, list) and described else described
    described = described if isinstance(described, dict) else {}
    if hasattr(kind, "storage_type"):
        is_tensor = kind.extension_name == "arrow.fixed_shape_tensor" and not _is_permuted(kind)
        for leaf in _leaves(path, kind.storage_type, shape, described):
            yield leaf._replace(shape=(*shape, *kind.shape)) if is_tensor else leaf
    elif types.is_dictionary(kind):
        yield from _leaves(path, kind.value_type, shape, described)
    elif types.is_struct(kind):
        for field in kind:
            inner = described if described.get("_type") == "Image" else described.get(field.name)
            if inner is None and isinstance(members := described.get("feature"), dict):  # a Sequence of a dict
                inner = {"feature": members.get(field.name)}
            yield from _leaves((*path, field.name), field.type, shape, inner)
    elif is_list(kind):
        entry = arrow().struct([kind.key_field, kind.item_field]) if types.is_map(kind) else kind.value_type
        stated = described.get("shape") if str(described.get("_type")).startswith("Array") else None
        length, inner = getattr(kind, "list_size", None), described.get("feature")
        if isinstance(stated, list) and stated:
            length = stated[0] if type(stated[0]) is int and 0 <= stated[0] < 2**31 else None
            inner = described | {"shape": stated[1:]}
        yield from _leaves(path, entry, (*shape, length), inner)
    else:
        yield _Leaf(path, kind, shape, described)


def _is_permuted(kind: Any) -> bool:
    return list(kind.permutation or ()) != sorted(kind.permutation or ())


def _stored_row_bytes(groups: list[Any], path: str) -> int:
    """The largest mean size of a group's rows. A column's share is not asked for: damage there aborts pyarrow."""
    most = 0
    for at, group in enumerate(groups):
        EXPANDED_BYTES.check(max(group.total_byte_size, group.num_rows), path=path, place=f"row group {at}")
        most = max(most, math.ceil(group.total_byte_size / max(group.num_rows, 1)))
        RECORD_BYTES.check(most, path=path, place=f"row group {at}")
    return most


def _probe(reader: Any, counts: list[int], number: int, leaf: _Leaf) -> Any:
    """The first rows of a column of strings or lists, or None for any other."""
    if not ((leaf.shape or dtype_of(leaf.kind).hasobject) and any(counts)):
        return None
    group = next(at for at, count in enumerate(counts) if count)
    batch = next(reader.reader.iter_batches(_PROBES, [group], [number], use_threads=False), None)
    return batch and bare(batch.column(0))


def _column(number: int, leaf: _Leaf, probe: Any) -> dict[str, Any]:
    dtype, shape, names = dtype_of(leaf.kind), leaf.shape, leaf.described.get("names")
    content = "bytes" if is_binary(leaf.kind) else "text" if dtype.hasobject else "numbers"
    if arrow().types.is_null(leaf.kind):
        content = "nothing"
    elif content == "bytes" and not shape:
        strings = [string for string in (probe.to_pylist() if probe else ()) if string is not None]
        pictures = Counter(filter(None, map(describe_picture, strings)))
        if pictures and (2 * pictures.total() >= len(strings) or leaf.described.get("_type") == "Image"):
            picture = pictures.most_common(1)[0][0]
            content, dtype, shape = "picture", picture.dtype, picture.shape or ()
        elif leaf.described.get("_type") == "Image":
            content, dtype, shape = "picture", np.dtype(np.uint8), (None, None, 3)
    has_classes = dtype.kind in "iu" and isinstance(names, list) and bool(names)
    classes = list(map(str, names or ())) if has_classes else None
    described = {"leaf": number, "content": content, "dtype": dtype.name, "shape": list(shape)}
    return described | {"classes": classes, "unread": False}


def _name(columns: list[dict[str, Any]], leaves: list[_Leaf], probes: list[Any]) -> None:
    """Name the columns. A struct of a picture's bytes and path is the picture, and its path is there on request."""
    numbers = {leaf.path: number for number, leaf in enumerate(leaves)}
    names, unlisted = ["/".join(leaf.path) for leaf in leaves], set[int]()
    for number, (*struct, last) in enumerate(leaf.path for leaf in leaves):
        path = numbers.get((*struct, "path"))
        if struct and last == "bytes" and path is not None and columns[number]["content"] == "picture":
            has_bytes, has_paths = (
                bool(probes[at] and probes[at].null_count < len(probes[at])) for at in (number, path)
            )
            names[number] = "/".join(struct)
            unlisted.add(left := number if has_paths and not has_bytes else path)
            columns[left]["unread"] = has_bytes and has_paths
    order = sorted(range(len(names)), key=unlisted.__contains__)  # so that a listed one keeps its name
    for number, name in zip(order, distinct_names(names[number] for number in order), strict=True):
        columns[number] |= {"name": name, "listed": number not in unlisted}
