"""The user's own functions as ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpudata.calling import call_each, say_where
from gpudata.collating import channels_first, collate, rendered, surviving
from gpudata.datasets.samples import Sample, field_of, to_column
from gpudata.draft import Draft
from gpudata.fields import Field, Image, Mask, evident_axes, holds_pixels
from gpudata.ops.base import Op

if TYPE_CHECKING:
    from gpudata.randomness import Draws


@dataclass(frozen=True, repr=False)
class _Function(Op):
    fn: Callable[..., Mapping[str, Any]]

    def check(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"fn must be a function, not {self.fn!r}")

    @property
    def sees_pixels(self) -> bool:
        return True

    def _as_dict(self, result: Any) -> dict[str, Any]:
        if not isinstance(result, Mapping):
            raise TypeError(f"the function of {self.name} must return a dict of fields, not {type(result).__name__}")
        return dict(result)


@dataclass(frozen=True, repr=False)
class Map(_Function):
    """Call `fn(sample, rng)` on the host, from several threads. It takes and returns a dict.

    Images come in their stored order of axes and boxes without padding. `rng` is a NumPy generator that depends on
    the seed, the epoch and the sample's position alone. Fields keep their kinds by name, and new ones are values.

    fields: hand over only these, and leave the rest alone.
    declare: kinds for new fields, such as `{"edges": gd.Image()}`.
    """

    _: KW_ONLY
    declare: Mapping[str, Image] | None = None

    def check(self) -> None:
        super().check()
        if not all(isinstance(kind, Image) for kind in dict(self.declare or {}).values()):
            raise ValueError("declare must map names to gd.Image() or gd.Mask()")

    def apply(self, draft: Draft, draws: "Draws") -> None:
        draft.check_names(self.name, self.names)
        columns = self._columns(draft)

        def arguments(row: int) -> tuple[Sample, tuple[int, int]]:
            return {name: column[row] for name, column in columns.items()}, (int(draws.key), int(draws.positions[row]))

        def blame(error: Exception, row: int) -> None:
            say_where(error, draft.origin(row, None), "while Map worked on")

        results = call_each(self.call, draft.count, arguments, blame)
        for row, result in enumerate(results):
            if result.keys() != results[0].keys():
                cause = f"the function of Map gave the fields {list(result)}, but {list(results[0])} for another sample"
                raise draft.error(None, row, cause, "Return the same fields for every sample.")
        _replace_fields(
            draft,
            list(columns),
            {name: [result[name] for result in results] for name in results[0]},
            self.declare or {},
        )

    def call(self, sample: Sample, seed: tuple[int, int]) -> Sample:
        """A seed reaches a worker process far faster than a generator."""
        return self._as_dict(self.fn(sample, np.random.default_rng(seed)))

    def _columns(self, draft: Draft) -> dict[str, Any]:
        names = list(self.names or draft.fields)
        columns = {name: draft.values[name] for name in names if name in draft.values}
        for name in [name for name in names if name in draft.boxes]:
            flat, counts = surviving(draft, name)
            columns |= {key: np.split(entries, counts.cumsum()[:-1]) for key, entries in flat.items()}
        columns |= {name: rendered(draft, draft.images[name], None) for name in names if name in draft.images}
        return {name: columns[name] for name in draft.fields if name in columns}


def _replace_fields(
    draft: Draft, old_names: Sequence[str], results: Mapping[str, list[Any]], declared: Mapping[str, Image]
) -> None:
    fields = {name: _field_after(draft, name, values[0], declared.get(name)) for name, values in results.items()}
    order = [name for name in draft.fields if name in results or name not in old_names]
    was = dict(draft.images)
    draft.remove([*old_names, *results])
    draft.add(
        {name: to_column(values, name, fields[name], draft.blame(name)) for name, values in results.items()}, fields
    )
    for name in results.keys() & was.keys() & draft.images.keys():
        draft.images[name].inherit(was[name])
    draft.reorder(order)


def _field_after(draft: Draft, name: str, value: Any, declared: Image | None) -> Field:
    before = draft.fields.get(name)
    if declared is None and (before is None or not before.has_pixels):
        return before if before is not None and before.kind == "boxes" else field_of(value)
    if not isinstance(value, np.ndarray) or value.ndim < 2 or not holds_pixels(value.dtype):
        found = f"{value.dtype} of shape {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__
        raise TypeError(f"{name!r} is an image, but Map gave {found} for it. Return a NumPy array, or use a new name")
    dtype = value.dtype.newbyteorder("=")
    if (
        declared is None
        and before is not None
        and len(before.shape or ()) == value.ndim
        and draft.images[name].reshape is None
    ):
        return replace(before, dtype=dtype, shape=value.shape, frames=before.frames and len(value))
    kind = before.kind if declared is None and before is not None else "mask" if isinstance(declared, Mask) else "image"
    return Field(kind, dtype, value.shape, axes=(declared and declared.axes) or evident_axes(value.shape))


@dataclass(frozen=True, repr=False)
class MapBatch(_Function):
    """Call `fn(batch)` on the device, from several threads. It takes and returns a dict of arrays.

    Fields keep their kinds by name, for the ops that follow. With `fields`, it gets only those.
    """

    def apply(self, draft: Draft, draws: "Draws") -> None:
        draft.check_names(self.name, self.names)
        batch = draft.job.deliver(collate(draft))
        given = {name: batch[name] for name in self.names or batch}
        result = self._as_dict(self.fn(dict(given)))
        draft.finished = {name: array for name, array in batch.items() if name in result or name not in given} | result


def _on_host(draft: Draft, column: Any) -> Any:
    if isinstance(column, list):
        return [draft.job.to_host(one) if hasattr(one, "__dlpack__") else one for one in column]
    return draft.job.to_host(column)


def reopen(draft: Draft) -> None:
    """Take a finished batch apart again, for the ops after a MapBatch."""
    batch, draft.finished = draft.finished or {}, None
    fields, images = dict(draft.fields), dict(draft.images)
    draft.remove(fields)
    host = {name: _on_host(draft, array) for name, array in batch.items() if name not in images}
    for name, field in fields.items():
        if field.kind == "boxes" and name in host:
            counts = host.pop(f"{name}_count")
            for key in host.keys() & {name, *field.labels}:
                host[key] = [entries[:count] for entries, count in zip(host[key], counts, strict=True)]
            draft.add({name: host.pop(name)}, fields)
    for name, column in host.items():
        draft.add({name: column}, {name: field_of(column[0])})
    for name in images.keys() & batch.keys():
        image, array = images[name], batch[name]
        first, frames = channels_first(image, draft.layout), image.field.frames
        axes = array[0].shape[frames is not None :]
        if len(array) != draft.count or len(axes) < 2 or image.reshape is not None:
            raise ValueError(
                f"ops cannot follow a MapBatch that gives the image {name!r} as {len(array)} of {array[0].shape}"
            )
        order = "HW" if len(axes) == 2 else image.field.axes and ("CHW" if first else "HWC")
        if frames is not None:
            array = (
                [frame for sample in array for frame in sample] if isinstance(array, list) else array.reshape(-1, *axes)
            )
        field = replace(image.field, axes=order, shape=batch[name][0].shape)
        draft.add({name: draft.job.as_pixels(array, field.channels_first)}, {name: field})
        draft.images[name].inherit(image)
    draft.reorder(list(batch))
