"""NumPy arrays as a framework's own and back, and the nests of dicts, tuples and lists that hold them.

A tensor shares its array's memory wherever the framework can, and keeps the array alive meanwhile. So the memory of a
batch is not reused while a framework still holds it.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from indexers.base.arena import ALIGNMENT, Array, address_of

Nest = Any
_CONTAINERS = (Mapping, tuple, list)


def map_nest(change: Callable[[Any], Any], nest: Nest, into: Any = _CONTAINERS) -> Nest:
    """A nest of the same structure, with each leaf changed. Containers that are not among `into` count as leaves."""
    if not isinstance(nest, into):
        return change(nest)
    if isinstance(nest, tuple | list):
        parts = [map_nest(change, part, into) for part in nest]
        return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)
    return {key: map_nest(change, part, into) for key, part in nest.items()}


def leaves(nest: Nest, into: Any = _CONTAINERS) -> list[Any]:
    """The leaves of a nest, in the order in which `map_nest` visits them."""
    if not isinstance(nest, into):
        return [nest]
    parts: Any = nest.values() if isinstance(nest, Mapping) else nest
    return [leaf for part in parts for leaf in leaves(part, into)]


def from_numpy(value: Any, framework: str) -> Any:
    """An array, or a list of them, as a framework's own. Bytes, text and times stay as they are."""
    if isinstance(value, list):
        return [from_numpy(one, framework) for one in value]
    if not isinstance(value, np.ndarray | np.generic) or not (value.dtype.kind in "biufc" or _is_bfloat16(value)):
        return value
    try:
        return _CONVERSIONS[framework](np.require(value, value.dtype.newbyteorder("="), ["C_CONTIGUOUS", "WRITEABLE"]))
    except ModuleNotFoundError as error:
        error.add_note(f"which the framework {framework!r} needs. Install it beside gpudata, which brings none")
        raise


def to_numpy(value: Any) -> Any:
    """A torch or CuPy array, from whichever device, as a NumPy array. Anything else is left for NumPy to convert."""
    if hasattr(value, "detach"):
        return value.numpy(force=True)
    cupy = sys.modules.get("cupy")
    return value.get() if cupy is not None and isinstance(value, cupy.ndarray) else value


def _is_bfloat16(array: Array | np.generic) -> bool:
    return array.dtype.name == "bfloat16"


def _to_torch(array: Array) -> Any:
    import torch

    if _is_bfloat16(array):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _to_jax(array: Array) -> Any:
    """A JAX array. DLPack is not used, since it would tie the array to the CPU, and with it the step that takes it."""
    import jax

    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype and narrow.kind in "iu" and (lost := array[array.astype(narrow) != array]).size:
        raise ValueError(
            f"JAX would turn {lost[0]} into another number, as it uses {narrow} for {array.dtype}. "
            'Call jax.config.update("jax_enable_x64", True), or leave that field out with fields='
        )
    return jax.device_put(array, may_alias=True)


def _to_tensorflow(array: Array) -> Any:
    import tensorflow as tf

    if address_of(array) % ALIGNMENT or not array.size:  # its kernels abort on memory that is not aligned
        return tf.convert_to_tensor(array)
    if _is_bfloat16(array):
        return tf.bitcast(_to_tensorflow(array.view(np.int16)), tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


_CONVERSIONS: dict[str, Callable[[Array], Any]] = {"torch": _to_torch, "jax": _to_jax, "tensorflow": _to_tensorflow}
FRAMEWORKS = tuple(_CONVERSIONS)
