"""The arrays of a Zarr store, of version 2 or 3. Its documents are fetched here, and zarr says what they mean."""

import base64
import functools
import json
import math
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from indexers.base.errors import DataError
from indexers.base.extras import import_extra
from indexers.base.limits import HEADER_BYTES
from indexers.contract import Scan
from indexers.formats.base import COPY_AGAIN
from indexers.formats.chunked.conventions import ATTRIBUTES
from indexers.formats.chunked.series import CHUNKS, ChunkedArray, check_value_size, scan_of
from indexers.formats.chunked.steps import NAMES
from indexers.storage.files import File
from indexers.storage.paths import entries_in, read_small, real
from indexers.storage.urls import below

DOCUMENT, GROUP, ARRAY = KEYSTONES = ("zarr.json", ".zgroup", ".zarray")

Document = dict[str, Any]

_ATTRIBUTES, _CONSOLIDATED = ".zattrs", ".zmetadata"
_FAILURES = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError, AssertionError)
_OWN_CODECS = ("gzip", "zstd", "blosc", "crc32c", "vlen-utf8", "vlen-bytes")  # which numcodecs knows by these names
_OF_VALUES = ("delta", "fixedscaleoffset", "astype", "packbits")
_ROUNDING = ("bitround", "quantize")  # after which there is nothing to undo


def library() -> Any:
    return import_extra("zarr", "zarr", "Zarr stores")


def scan_store(file: File) -> Scan:
    """The scan of the store whose keystone this is."""
    store, _, keystone = file.path.rpartition("/")
    try:
        nodes = _nodes(store, keystone, file.remote)
        documents = {path: node for path, node in nodes.items() if "shape" in node}
        attributes = {name for node in nodes.values() for name in node.get("attributes") or ()}
    except _FAILURES as error:
        raise DataError(f"its description is damaged: {error!r:.200}", path=store, advice=COPY_AGAIN) from None
    arrays, unread = [], {}
    for path, document in sorted(documents.items()):
        try:
            arrays.append(_array(path, document))
        except _FAILURES as error:
            unread[path or "data"] = f"{error!s:.300}" if type(error) is ValueError else f"zarr says {error!r:.300}"
    return scan_of(arrays, unread, map(str, attributes), store)


def _nodes(store: str, keystone: str, is_remote: bool) -> dict[str, Document]:
    """The document of each array and group by its path, with its attributes in it."""
    (root,) = _read_nodes(store, [""], keystone == DOCUMENT)
    if not root:
        raise ValueError(f"{keystone} is empty")
    if "shape" in root:
        return {"": root}
    # On a disk the folders are quickly listed, and they may be newer than the summary.
    nodes = _summary(store, root) if is_remote else None
    if nodes is None:
        nodes, level, seen = {}, [""], {real(store)}
        while level:
            paths = [group + name for group in level for name in _folders_in(below(store, group))]
            documents = zip(paths, _read_nodes(store, paths, keystone == DOCUMENT), strict=True)
            found = {path: node for path, node in documents if node}
            groups = {real(below(store, path)): f"{path}/" for path, node in found.items() if "shape" not in node}
            nodes, level = nodes | found, [path for place, path in groups.items() if place not in seen]
            seen |= groups.keys()
        if not nodes and is_remote:
            advice = "Open an array by its own URL, or run zarr.consolidate_metadata on the store."
            raise DataError("its arrays cannot be listed, and it has no summary of them", path=store, advice=advice)
    return nodes | {"": root}


def _folders_in(folder: str) -> list[str]:
    return [name for name, is_folder in entries_in(folder) if is_folder]


def _read_nodes(store: str, paths: Sequence[str], is_version_3: bool) -> list[Document | None]:
    """The document of the array or group at each path, or None."""
    names = [DOCUMENT] if is_version_3 else [ARRAY, GROUP, _ATTRIBUTES]
    found = _read_json([below(store, f"{path}/{name}".lstrip("/")) for path in paths for name in names])
    return found if is_version_3 else list(map(_joined, found[::3], found[1::3], found[2::3]))


def _joined(array: Document | None, group: Document | None, attributes: Document | None) -> Document | None:
    """The document of an array or a group of version 2 with its attributes in it, as version 3 has them."""
    return (node := array or group) and node | {"attributes": attributes or {}}


def _read_json(paths: Sequence[str]) -> list[Document | None]:
    documents: list[Document | None] = []
    for path, data in zip(paths, read_small(paths, HEADER_BYTES), strict=True):
        try:
            documents.append(None if data is None else {**json.loads(data)})
        except _FAILURES as error:
            raise DataError(f"this is no JSON object: {error}", path=path, advice=COPY_AGAIN) from None
    return documents


def _summary(store: str, root: Document) -> dict[str, Document] | None:
    """The consolidated documents by path, if there are any."""
    if root["zarr_format"] == 3:
        return (root.get("consolidated_metadata") or {}).get("metadata")
    (summary,) = _read_json([below(store, _CONSOLIDATED)])
    if summary is None:
        return None
    files = summary["metadata"]
    paths = [name.removesuffix(f"/{ARRAY}") for name in files if name.endswith(f"/{ARRAY}")]
    return {path: files[f"{path}/{ARRAY}"] | {"attributes": files.get(f"{path}/{_ATTRIBUTES}", {})} for path in paths}


def _array(path: str, document: Document) -> ChunkedArray:
    """An array, or an error whose text says why it is not read."""
    if path and ("\0" in path or not {"", ".", ".."}.isdisjoint(path.replace("\\", "/").split("/"))):
        raise ValueError("its path leads out of the store")
    given = document.get("attributes") or {}
    array, fill = _described(json.dumps(document | {"attributes": {}}))
    attributes = {name: given[name] for name in ATTRIBUTES if name in given}
    dimensions = document.get("dimension_names") or given.get("_ARRAY_DIMENSIONS") or ()
    if len(dimensions) != len(array.shape):
        dimensions = [None] * len(array.shape)
    if document["zarr_format"] == 2 and "_ARRAY_DIMENSIONS" in given and fill is not None:  # as xarray has it
        attributes["_FillValue"] = fill
    elif isinstance(attributes.get("_FillValue"), str):
        attributes["_FillValue"] = _spelt_float(attributes["_FillValue"])
    own = array.own | {"folder": f"{path}/".lstrip("/")}
    names = [name if isinstance(name, str) else None for name in dimensions]
    return replace(array, name=path or "data", dimensions=names, attributes=attributes, own=own)


def _spelt_float(text: str) -> float | None:
    """The float in a text, which spells it or, as xarray writes it, has its bytes in Base64. None for any other."""
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError, struct.error):
        return float(struct.unpack("<d", base64.standard_b64decode(text))[0])
    return None


@functools.lru_cache(256)  # the stores of a folder are mostly alike
def _described(text: str) -> tuple[ChunkedArray, Any]:
    """The array of a document without attributes, and its fill value."""
    zarr, document = library(), json.loads(text)
    if 'pickle"' in text:  # which is in the form that `json.dumps` gives it
        raise ValueError("it holds Python objects, which could run any code")
    with warnings.catch_warnings(action="ignore"):  # of what other programs might not read
        metadata = zarr.Array.from_dict(zarr.storage.StorePath(zarr.storage.MemoryStore()), json.loads(text)).metadata
    dtype, fill = metadata.dtype.to_native_dtype(), metadata.fill_value
    dtype = np.dtype(object) if dtype.kind == "T" else dtype
    check_value_size(dtype)
    if document["zarr_format"] == 2:
        codecs = [*(document.get("filters") or ()), *filter(None, [document.get("compressor")])]
        chunks, order = metadata.chunks, list(range(len(metadata.shape)))[:: -1 if metadata.order == "F" else 1]
        own: Document = {"guide": ARRAY, "prefix": "", "separator": metadata.dimension_separator}
    else:
        own = {"guide": DOCUMENT, "separator": metadata.chunk_key_encoding.separator}
        own["prefix"] = {"default": "c", "v2": ""}[metadata.chunk_key_encoding.name]
        chunks, listed = document["chunk_grid"]["configuration"]["chunk_shape"], document["codecs"]
        if len(listed) == 1 and listed[0]["name"] == "sharding_indexed":
            sharding = listed[0]["configuration"]
            own["shard"] = _shard(sharding, chunks)
            chunks, listed = sharding["chunk_shape"], sharding["codecs"]
        codecs, order, dtype = _as_in_version_2(listed, dtype, len(chunks))
    codecs = [codec for codec in reversed(codecs) if codec["id"] not in _ROUNDING]
    names = [codec["id"] for codec in codecs]
    if dtype.hasobject and names[-1:] not in (["vlen-utf8"], ["vlen-bytes"]):
        raise ValueError("it holds objects other than strings")
    steps = [[codec["id"], codec.get("elementsize", 4)] for codec in codecs]
    is_compiled = all(name in NAMES and type(size) is int and 0 < size < 2**31 for name, size in steps)
    is_compiled &= all(codec.get("location", "end") in ("end", None) and codec["id"] != "lzf" for codec in codecs)
    if dtype.hasobject:
        stored_fill = fill.encode(errors="surrogatepass") if isinstance(fill, str) else fill
        stored_fill = stored_fill if isinstance(stored_fill, bytes) else b""
    else:
        stored_fill = b"" if fill is None else np.asarray(fill, dtype).tobytes()
    own |= {"codecs": codecs, "order": order}
    shape, chunks = list(map(int, metadata.shape)), list(map(int, chunks))
    return ChunkedArray("", dtype, shape, chunks, stored_fill, steps if is_compiled else None, [], {}, own), fill


def _shard(sharding: Document, shape: Sequence[int]) -> Document:
    """How many chunks a shard has along each axis, and where and how it lists them."""
    first, *others = sharding["index_codecs"]
    is_plain = first["name"] == "bytes" and first.get("configuration", {}).get("endian") != "big"
    if not is_plain or [codec["name"] for codec in others] not in ([], ["crc32c"]):
        raise ValueError("the index of its shards has an unusual encoding")
    counts = [whole // part for whole, part in zip(shape, sharding["chunk_shape"], strict=True)]
    if not 0 < (count := math.prod(counts)) <= CHUNKS.value:
        raise ValueError(f"its shards claim {count:,} chunks each, and {CHUNKS.variable} is {CHUNKS.value:,}")
    return {"counts": counts or [1], "has_sum": bool(others), "at_end": sharding.get("index_location", "end") == "end"}


def _as_in_version_2(
    listed: Sequence[Document], dtype: np.dtype[Any], ndim: int
) -> tuple[list[Document], list[int], np.dtype[Any]]:
    """The codecs of version 3 as numcodecs takes them, the order of a chunk's axes, and the stored dtype."""
    codecs, order, is_big = [], list(range(ndim)), False
    for codec in listed:
        name, options = codec["name"], codec.get("configuration", {})
        if name == "transpose":
            order = [order[axis] for axis in options["order"]]
        elif name == "bytes":
            is_big = options.get("endian") == "big"
        elif name in _OWN_CODECS:
            codecs.append({"id": name})
        elif name.startswith("numcodecs."):
            codecs.append(options | {"id": name.removeprefix("numcodecs.")})
        else:
            raise ValueError(f"its codec {name!r} is not supported")
    is_turned = is_big or order != list(range(ndim))
    if sorted(order) != list(range(ndim)) or (is_turned and any(codec["id"] in _OF_VALUES for codec in codecs)):
        raise ValueError("its filters are not supported with its order of axes or bytes")
    return codecs, order, dtype.newbyteorder(">" if is_big else "<")
