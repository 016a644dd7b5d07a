"""What gpudata takes from Keras's insides: a base class, and the call that is under way.

Keras tells an adapter nothing of the call that it serves, so that is read from the stack. A version of Keras in which
something is not where it is expected gets an error, never other batches.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras

_OLDEST, _NEWEST = (3, 10), (3, 16)
_VARIABLES = {
    "fit": {"self", "x", "y", "sample_weight", "class_weight", "initial_epoch", "steps_per_epoch"},
    "evaluate": {"self", "x", "y", "sample_weight"},
    "predict": {"self", "x"},
}


def unsupported(cause: str) -> RuntimeError:
    tested = " to ".join(".".join(map(str, version)) for version in (_OLDEST, _NEWEST))
    return RuntimeError(
        f"loader.keras() cannot serve Keras {keras.__version__} here: {cause}. It works in fit, evaluate and predict "
        f"of Keras {tested}. Install one of those, or loop over the loader and call train_on_batch"
    )


def adapter_class() -> Any:
    if tuple(map(int, keras.__version__.split(".")[:2])) < _OLDEST:
        raise unsupported("it is too old")
    try:
        from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter
    except ImportError as error:
        raise unsupported("its data adapters have moved") from error
    return PyDatasetAdapter


class Call(NamedTuple):
    """A call of Keras's with its local variables, and whether it wants a batch only to build the model."""

    method: str
    variables: Mapping[str, Any]
    is_probe: bool


def nearest_call() -> Call | None:
    """The `fit`, `evaluate` or `predict` of Keras's that this thread is in."""
    frame, is_probe = inspect.currentframe(), False
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("keras."):
            if (method := frame.f_code.co_name) in _VARIABLES:
                if absent := _VARIABLES[method] - frame.f_locals.keys():
                    raise unsupported(f"its {method} has no {min(absent)}")
                return Call(method, frame.f_locals, is_probe)
            is_probe |= method.endswith("_symbolic_build")
        frame = frame.f_back
    return None


def required_call() -> Call:
    if (call := nearest_call()) is None:
        raise unsupported("none of its calls is under way")
    return call
