"""The option `output=`, which arranges a batch in dicts, tuples and lists, and the shapes that `loader.spec` shows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpudata.datasets.columns import common_shape, field_of
from gpudata.fields import Shape
from gpudata.runtime.tensors import Nest, leaves, map_nest
from indexers.base.errors import suggestion

Batch = dict[str, Any]


@dataclass(frozen=True)
class Spec:
    """The description of one array in a batch.

    shape: it begins with the batch axis, and has None for each length that may vary.
    dtype: NumPy's, whatever the framework.
    ragged: whether the field is a list of samples, of which only the number of axes is known.
    """

    shape: Shape
    dtype: np.dtype[Any]
    ragged: bool = False


def names_in(output: Nest) -> list[str]:
    """The field names in `output=`, or a ValueError if it holds anything else."""
    names = [] if output is None else leaves(output)
    if output is not None and not (names and all(isinstance(name, str) for name in names)):
        raise ValueError(f'output must be field names in dicts and tuples, such as ("image", "label"), not {output!r}')
    return names


def check_names(option: str, names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            raise ValueError(f"{option} names the field {name!r}, which is not there. {suggestion(name, known)}")


def arranged(batch: Mapping[str, Any], output: Nest) -> Nest:
    """A batch in the structure of `output=`."""
    return batch if output is None else map_nest(batch.__getitem__, output)


def specs_of(batches: Sequence[Mapping[str, Any]]) -> dict[str, Spec]:
    """The spec of each field, with the lengths that all these batches agree on."""
    return {name: _spec([batch[name] for batch in batches]) for name in batches[0]}


def _spec(arrays: Sequence[Any]) -> Spec:
    if isinstance(arrays[0], list):
        sample = next((sample for samples in arrays for sample in samples if sample is not None), None)
        seen: Any = sample if hasattr(sample, "dtype") else field_of(sample)
        return Spec((None,) * (1 + len(seen.shape or ())), seen.dtype, ragged=True)
    arrays = [array if hasattr(array, "shape") else np.asarray(array) for array in arrays]
    shape = common_shape(tuple(array.shape) for array in arrays) or ()
    return Spec((None, *shape[1:]) if shape else (), arrays[0].dtype)
