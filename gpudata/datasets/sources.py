"""`gd.source`: a dataset over the user's own indexable object."""

import copy
import operator
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpudata.datasets.base import Node, Origin, Reading, Samples
from gpudata.datasets.columns import Columns, Sample, content, exact_array, field_of, stacked_if_alike
from gpudata.datasets.dataset import Dataset, SelectedDataset
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.given import GivenPicture, declarations_of, from_user, is_pillow_picture
from gpudata.fields import Declaration, Declarations, Field
from gpudata.hints import check_flags
from gpudata.runtime.processes import TURNS, call_each
from gpudata.runtime.tensors import to_numpy

_ABSENT, _TRIALS = object(), 8
_THREAD_SAFE = (list, tuple, range, np.ndarray, np.memmap)  # not their subclasses, which may do anything


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def source(obj: Indexable, fields: Declarations | None = None, *, thread_safe: bool = False) -> Dataset:
    """A dataset of anything that has `__len__` and `__getitem__`, such as a torch Dataset. Sample 0 is read at once.

    A dict or a named tuple gives its keys as fields, with nested ones joined by "/". A tuple gives "0", "1" and so on,
    and anything else gives "data". Every sample must have the same fields, with None for what is missing. Arrays and
    lists are copied, and what a masked array hides becomes NaN.

    fields: as in `gd.open`. If there is one for each entry of a tuple or list, and none names a feature, they name
        those entries in turn. Pillow pictures are images, and give what their files would. Arrays, tensors and encoded
        bytes are values until they are declared.
    thread_safe: whether threads may call it at once, as they do a list, a tuple or a NumPy array. Otherwise a process
        makes one call at a time to all such sources together, so they may seek in a shared file. Decoding and ops use
        every thread in either case.
    """
    check_flags(thread_safe=thread_safe)
    if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")) or isinstance(obj, str | bytes):
        raise TypeError(
            f"gd.source takes an object with __len__ and __getitem__, not a {type(obj).__name__}. "
            "For files use gd.open, and for what can only be iterated, gd.stream"
        )
    if len(obj) == 0:
        raise ValueError("the source has no samples")
    if isinstance(obj, Mapping) and 0 not in obj:
        raise TypeError("gd.source takes samples by number. For a dict of arrays by field, use gd.arrays")
    return SelectedDataset(UsersDataset(obj, fields, thread_safe or type(obj) in _THREAD_SAFE), fields)


@dataclass(frozen=True)
class Flattener:
    """A function that turns what a user's code gives into a flat dict of NumPy values.

    names: what the entries of a tuple are called, if `fields=` names them in turn.
    declared: how entries are going to be read, which decides what becomes of a Pillow picture.
    """

    names: tuple[str, ...]
    declared: Mapping[str, Declaration]

    @classmethod
    def fitting(cls, given: Any, fields: Declarations | None) -> "Flattener":
        """The flattener for samples like the `given` one, under these `fields`."""
        names = () if fields is None else (fields,) if isinstance(fields, str) else tuple(fields)
        declared = fields.values() if isinstance(fields, Mapping) else ()
        names_features = any(isinstance(one, str) or getattr(one, "feature", None) for one in declared)
        own = dict(cls((), {}).entries(given))
        is_row = len(given) == len(own) if isinstance(given, tuple) else isinstance(given, list) and len(given) > 1
        in_turn = is_row and len(names) == len(given) and own.keys().isdisjoint(names)
        if in_turn and not names_features:
            return cls(names, declarations_of(list(names), fields))
        return cls((), declarations_of(list(own), fields))

    def __call__(self, given: Any) -> Sample:
        return {name: _plain(value, self.declared.get(name)) for name, value in self.entries(given)}

    def entries(self, given: Any) -> Iterator[tuple[str, Any]]:
        if self.names and isinstance(given, tuple | list) and len(given) == len(self.names):
            return zip(self.names, given, strict=True)
        return _entries(given, "") if isinstance(given, Mapping | tuple) else iter([("data", given)])

    def fields(self, given: Any) -> dict[str, Field]:
        """What one sample shows of the fields."""
        fields = {name: field_of(value) for name, value in self(given).items()}
        for name, value in self.entries(given):
            if is_pillow_picture(value) and not fields[name].encoded:  # it is an array, and others may differ in size
                fields[name] = replace(fields[name], shape=(None, None, *(fields[name].shape or ())[2:]))
        return fields


def _entries(nest: Mapping[Any, Any] | tuple[Any, ...], prefix: str) -> Iterator[tuple[str, Any]]:
    keys = nest.keys() if isinstance(nest, Mapping) else getattr(nest, "_fields", range(len(nest)))
    for key, value in zip(keys, nest.values() if isinstance(nest, Mapping) else nest, strict=True):
        if isinstance(value, Mapping | tuple):
            yield from _entries(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _plain(value: Any, declared: Declaration | None) -> Any:
    """A value as NumPy's or Python's. Arrays and lists are copied, since their maker may fill them again."""
    if isinstance(value, bytes | str | int | float | np.generic | None):
        return value
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return value.copy()
    if isinstance(value := from_user(value, declared), GivenPicture):
        return value
    try:
        array = exact_array(value) if isinstance(value, list) else np.array(to_numpy(value))
    except ValueError:  # a ragged list
        return copy.deepcopy(value)
    if array.dtype.kind in "OSU":
        return copy.deepcopy(value) if isinstance(value, list) else array.tolist()
    return array.astype(array.dtype.newbyteorder("="), copy=False)


class UsersSamples(Samples):
    """Samples that a user's code gave. Only a Selection reads it."""

    def columns(self, samples: Sequence[Sample], indices: Any, names: Sequence[str], reading: Reading) -> Columns:
        """Some flat samples as columns. They must all have the fields of the first."""
        for index, sample in zip(indices, samples, strict=True):
            if sample.keys() != self.fields.keys():
                cause = f"it has the fields {list(sample)}, but the first sample has {list(self.fields)}"
                advice = "Give every sample the same fields, with None for what is missing."
                raise self.origin(int(index), None, reading).error(cause, advice)
        values = {name: [self._as_listed(sample[name], name) for sample in samples] for name in names}
        return {name: stacked_if_alike(column) if self._is_small(name) else column for name, column in values.items()}

    def _as_listed(self, value: Any, name: str) -> Any:
        """The value itself, or a Pillow picture as an array if the first sample had no picture in this field."""
        return value.array(mask=False) if isinstance(value, GivenPicture) and not self.fields[name].encoded else value

    def _is_small(self, name: str) -> bool:
        """Whether a field is worth stacking here. Images are read where they lie, and a batch stacks the rest."""
        return len(self.fields[name].shape or ()) < 2


class UsersDataset(UsersSamples):
    """The user's indexable object, whose `fetch` gives one flat sample."""

    def __init__(self, obj: Indexable, fields: Declarations | None, thread_safe: bool) -> None:
        self.thread_safe = thread_safe
        with self._turn():
            before, first, after = _attributes(obj), obj[0], _attributes(obj)
            unused = {name: before.get(name, _ABSENT) for name in after if before.get(name, _ABSENT) is not after[name]}
            flattener = Flattener.fitting(first, fields)
            self.fetch = _Fetch(obj, flattener, unused, is_lazy=bool(unused))
            self._count, self.fields = len(obj), flattener.fields(first)

    def _turn(self) -> AbstractContextManager[None]:
        return nullcontext() if self.thread_safe else TURNS.taken()

    def check_cacheable(self) -> None:
        for index in range(min(len(self), _TRIALS)):
            with self._turn():
                contents = {content(list(self.fetch(index).values())) for _ in range(2)}
            if len(contents) > 1:
                raise ValueError(
                    f"{self.origin(index, None, Reading())} differs from call to call, and a cache would freeze it. "
                    "Move the random transforms from the source to the loader's ops"
                )

    def __len__(self) -> int:
        return self._count

    def identity(self) -> str:
        return fingerprint("source", self.fetch.obj, self.fetch.flattener.names, self._count)

    def read(self, indices: Any, names: Sequence[str], reading: Reading) -> Columns:
        def blame(error: Exception, row: int) -> None:
            self.origin(int(indices[row]), None, reading).add_to(error, "while reading")

        numbers = indices.tolist()
        samples = call_each(self.fetch, len(numbers), lambda row: (numbers[row],), blame, self.thread_safe)
        return self.columns(samples, indices, names, reading)

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        return Origin(None, f"sample {index} of the {type(self.fetch.obj).__name__}")


@dataclass(frozen=True, eq=False)
class _Fetch:
    """The function from an index to a flat sample, which may be copied to worker processes.

    unused: the attributes that reading the first sample has set, such as an open file, with their earlier values. A
        copy gets those earlier values, so that it opens its own.
    is_lazy: whether there were any such attributes. A copy needs to know, as its `unused` is empty.
    """

    obj: Indexable
    flattener: Flattener
    unused: Mapping[str, Any]
    is_lazy: bool

    def __call__(self, index: int) -> Sample:
        return self.flattener(self.obj[index])

    def warm_up(self) -> None:
        """Let the object set itself up. A worker seeds its generators after this, since it may make or use one."""
        if self.is_lazy:
            self.obj[0]

    def __reduce__(self) -> tuple[Any, ...]:
        obj = _AsUnused(self.obj, self.unused) if self.unused else self.obj
        return _Fetch, (obj, self.flattener, {}, self.is_lazy)


class _AsUnused(NamedTuple):
    """Pickles as `obj` without what it opened on first use, so that each worker process opens its own."""

    obj: Any
    attributes: Mapping[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        make, arguments, *rest = self.obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if rest and isinstance(rest[0], dict):
            state = {name: self.attributes.get(name, value) for name, value in rest[0].items()}
            rest[0] = {name: value for name, value in state.items() if value is not _ABSENT}
        return operator.call, (make, *arguments), *rest


def _attributes(obj: object) -> dict[str, Any]:
    return dict(getattr(obj, "__dict__", {}))


def sources_in(dataset: Node) -> list[UsersDataset]:
    """Each object that was given to `gd.source`, however the dataset wraps it."""
    return dataset.walk(UsersDataset)
