"""Batches of any framework, in any nest of dicts and tuples."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def columns(batch: Any, outermost: bool = True) -> Iterator[Any]:
    """The arrays of a batch. A list within it has an entry for each sample, and counts as one array."""
    if isinstance(batch, Mapping | tuple) or (outermost and isinstance(batch, list)):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from columns(part, outermost=False)
    else:
        yield batch


def samples_in(batch: Any) -> int:
    for column in columns(batch):
        if isinstance(column, list):
            return len(column)
        if len(getattr(column, "shape", ())):
            return int(column.shape[0])
    return 1


def bytes_in(batch: Any) -> int:
    return sum(map(_nbytes, columns(batch)))


def _nbytes(column: Any) -> int:
    if isinstance(column, list) or (isinstance(column, np.ndarray) and column.dtype.kind == "O"):
        return sum(map(_nbytes, column))
    if isinstance(column, bytes | str):
        return len(column)
    return int(column.nbytes) if hasattr(column, "nbytes") else np.asarray(column).nbytes * hasattr(column, "shape")


def described(batch: Any) -> str:
    """Its nest, with the library, dtype and shape of each array."""
    if isinstance(batch, Mapping):
        return "{" + ", ".join(f"{name!r}: {described(part)}" for name, part in batch.items()) + "}"
    if isinstance(batch, tuple):
        return f"({', '.join(map(described, batch))})"
    if not (hasattr(batch, "shape") and hasattr(batch, "dtype")):
        return type(batch).__name__
    library, dtype = type(batch).__module__.partition(".")[0], getattr(batch.dtype, "name", batch.dtype)
    return f"{library} {str(dtype).removeprefix('torch.')} {'x'.join(map(str, batch.shape))}"


def finish(result: Any) -> None:
    """Wait for what a step has left running on a device."""
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        sys.modules["torch"].cuda.synchronize()
    if "tensorflow" in sys.modules:
        sys.modules["tensorflow"].test.experimental.sync_devices()
