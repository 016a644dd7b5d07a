"""NumPy arrays as a framework's own."""

import importlib
from typing import Any

import numpy as np

FRAMEWORKS = ("torch", "jax", "tensorflow")


def from_numpy(value: Any, framework: str) -> Any:
    """Bytes and text stay as they are."""
    if isinstance(value, list):
        return [from_numpy(one, framework) for one in value]
    if not isinstance(value, np.ndarray) or value.dtype.kind in "OSU":
        return value
    library = importlib.import_module(framework)
    if framework == "torch":
        return library.from_numpy(value)
    return library.numpy.asarray(value) if framework == "jax" else library.convert_to_tensor(value)
