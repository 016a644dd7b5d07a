"""The user's own functions as ops."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gpudata.datasets.columns import Sample, exact_array, field_of, to_column
from gpudata.datasets.given import GivenPicture, is_pillow_picture, unmasked
from gpudata.fields import Field, Image, Mask, evident_axes, instance_field, parse_axes, with_labels
from gpudata.ops.base import Op, Trait
from gpudata.ops.collating import collate, sample_columns
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.runtime.processes import call_each
from indexers.base.arena import Array
from indexers.base.errors import suggestion
from indexers.contract import holds_pixels

if TYPE_CHECKING:
    from gpudata.randomness import Draws


@dataclass(frozen=True, repr=False)
class _Function(Op):
    fn: Callable[..., Mapping[str, Any]]
    passes: ClassVar[Mapping[str, str]] = {"batch": "a dict of arrays"}
    own_traits: ClassVar[Trait] = Trait.ENDS_PASS | Trait.USERS_CODE

    def check(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"fn must be a function, not {self.fn!r}")
        try:
            with suppress(ValueError):  # some built-ins have no signature
                inspect.signature(self.fn, follow_wrapped=False).bind(*self.passes)
        except TypeError:
            call = f"fn({', '.join(self.passes)})"
            meanings = " and ".join(f"{name} is {meaning}" for name, meaning in self.passes.items())
            raise ValueError(f"its function is called as {call}, where {meanings}. Define it as def {call}") from None

    @property
    def function(self) -> Callable[..., Any]:
        return self.fn

    def in_stored_units(self, planes: Array) -> None:
        return None

    def _as_dict(self, result: Any) -> dict[str, Any]:
        if not isinstance(result, Mapping):
            raise TypeError(f"the function of {self.name} must return a dict of fields, not {type(result).__name__}")
        return dict(result)


@dataclass(frozen=True, repr=False)
class Map(_Function):
    """Call `fn(sample, rng)` for each sample, on the host. It takes and returns a dict of fields.

    fn: it is called from several threads, or in the loader's `processes`. Images come in their stored order of axes,
        and boxes without padding. `rng` is a NumPy generator that depends on the seed, the epoch and the sample's
        position alone.
    fields: give it only these, and leave the rest as they are. Boxes come with their labels, masks and keypoints.
    declare: the kinds of new images and masks, such as `{"edges": gd.Image()}`. Other new fields are values, and old
        ones keep their kinds by name.

    Lists of numbers become arrays. A Pillow picture may be returned for an image or a mask, and what a masked array
    hides becomes NaN. An image keeps its order of axes unless its new shape shows another, as (3, H, W) does after (H,
    W, 3). Where the shape leaves doubt, declare it, as in `{"image": gd.Image(axes="CHW")}`. Boxes follow their image
    by its name, so geometry after a function that renames it is an error.

    With a GPU, every op up to the last `Map` runs on the CPU.
    """

    _: KW_ONLY
    declare: Mapping[str, Image] | None = None
    passes: ClassVar[Mapping[str, str]] = {"sample": "a dict of fields", "rng": "a NumPy random generator"}
    own_traits: ClassVar[Trait] = _Function.own_traits | Trait.ON_HOST

    @property
    def task(self) -> Callable[..., Any]:
        return self.call

    def check(self) -> None:
        super().check()
        if not all(isinstance(kind, Image) for kind in dict(self.declare or {}).values()):
            raise ValueError("declare must map names to gd.Image() or gd.Mask()")

    def apply(self, draft: Draft, draws: "Draws") -> None:
        draft.check_names(self.name, self.names)
        handed, untouched = _with_objects(draft, self.names or list(draft.fields), self.declare or {})
        columns = sample_columns(draft, [*handed, *untouched])

        rows = list(range(draft.count)) if draft.chosen is None else np.flatnonzero(draft.chosen).tolist()

        def sample(row: int) -> Sample:
            return {name: columns[name][row] for name in handed}

        def arguments(number: int) -> tuple[Sample, tuple[int, int]]:
            return sample(rows[number]), (int(draws.key), int(draws.positions[rows[number]]))

        def blame(error: Exception, number: int) -> None:
            draft.origin(rows[number], None).add_to(error, "while Map worked on")

        if getattr(draft.workers, "processes", None):  # they know only the task itself
            results = call_each(self.call, len(rows), arguments, blame)
            draft.meter.resumed_clock().lap(draft.stage)
        else:
            results = call_each(draft.timed(self.call), len(rows), arguments, blame)
        if draft.chosen is not None:
            made = {row: self._like(draft, sample(row), result) for row, result in zip(rows, results, strict=True)}
            results = [made.get(row) or sample(row) for row in range(draft.count)]
        for row, result in enumerate(results):
            if result.keys() != results[0].keys():
                cause = f"the function of Map gave the fields {list(result)}, but {list(results[0])} for another sample"
                raise draft.error(None, row, cause, "Return the same fields for every sample.")
        given = {name: [self._as_array(draft, name, result[name]) for result in results] for name in results[0]}
        _replace_fields(draft, list(columns), {name: columns[name] for name in untouched} | given, self.declare or {})

    def call(self, sample: Sample, seed: tuple[int, int]) -> Sample:
        """The result for one sample. It takes a seed, which reaches a worker process far faster than a generator."""
        result = self._as_dict(self.fn(sample, np.random.default_rng(seed)))
        return {name: unmasked(value) for name, value in result.items()}

    def _like(self, draft: Draft, sample: Sample, result: Sample) -> Sample:
        """The result for a chosen sample, which must be able to share a batch with those that are left alone."""
        result = {name: self._as_array(draft, name, value) for name, value in result.items()}
        found, due = (
            {name: str(getattr(value, "dtype", "")) if name in draft.images else "" for name, value in one.items()}
            for one in (result, sample)
        )
        if odd := [name for name in due | found if found.get(name) != due.get(name)]:
            name = odd[0]
            change = f"makes {name!r} {found[name]}" if name in found and name in due else f"adds or drops {name!r}"
            raise ValueError(
                f"{self.label} {change}, but only for the samples that drew it. "
                "Within a choice, return the same fields, and images of the dtype that they came in"
            )
        return {name: result[name] for name in sample}

    def _as_array(self, draft: Draft, name: str, value: Any) -> Any:
        """A returned value as an array, if it can be one. A Pillow picture gives what its file would."""
        declared = (self.declare or {}).get(name)
        if not is_pillow_picture(value) or (declared is None and name not in draft.images):
            return _lists_as_arrays(value)
        is_mask = draft.fields[name].kind == "mask" if declared is None else isinstance(declared, Mask)
        return GivenPicture.of(value).array(is_mask)


def _with_objects(draft: Draft, names: Sequence[str], declared: Mapping[str, Image]) -> tuple[list[str], list[str]]:
    """The fields that a function gets, and those that it does not get but whose dropped objects must go now too.

    Boxes come with every field that has an entry for each box.
    """
    handed, touched = set(names), set(names)
    for boxes in draft.boxes:
        group = {boxes, *draft.fields[boxes].labels}
        if boxes in names:
            handed |= group
        gains_masks = any(isinstance(kind, Mask) and kind.per == boxes for kind in declared.values())
        if gains_masks or (group & set(names)) - draft.values.keys():
            touched |= group
    unseen = touched - handed
    return [name for name in draft.fields if name in handed], [name for name in draft.fields if name in unseen]


def _lists_as_arrays(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and not isinstance(value[0], bytes | str):
        with suppress(ValueError):  # it is ragged
            if (array := exact_array(value)).dtype.kind in "biuf":
                return array
    return value


def _replace_fields(
    draft: Draft, old_names: Sequence[str], results: Mapping[str, list[Any]], declared: Mapping[str, Image]
) -> None:
    if lacking := declared.keys() - results.keys():
        name = min(lacking)
        raise ValueError(f"Map declares {name!r}, which its function does not give. {suggestion(name, results)}")
    fields = {name: _field_after(draft, name, values, declared.get(name)) for name, values in results.items()}
    order = [name for name in draft.fields if name in results or name not in old_names]
    for name, kind in declared.items():
        if (per := fields[name].per) and (per not in draft.boxes or per in set(old_names) - results.keys()):
            raise ValueError(f"Map declares {name!r} as {kind}, but there are no boxes {per!r}")
    fields = with_labels(fields)
    was = dict(draft.images)
    draft.remove([*old_names, *results])
    columns = {name: to_column(values, name, fields[name], draft.blame(name)) for name, values in results.items()}
    draft.add(columns, fields)
    for name in results.keys() & was.keys() & draft.images.keys():
        draft.images[name].inherit(was[name])
    draft.reorder(order)


def _field_after(draft: Draft, name: str, values: list[Any], declared: Image | None) -> Field:
    """What a field is after a Map, going by its declaration, its earlier kind and its new values."""
    before = draft.fields.get(name)
    per, is_flat = draft.boxes_with(name), getattr(values[0], "ndim", None) == 2
    if isinstance(declared, Mask) and (declared.per or (per and not is_flat)):
        return _instances_after(values, declared.per or per, np.dtype(np.uint8))
    if declared is None and before is not None and before.has_instances and not is_flat:
        return _instances_after(values, per, draft.images[name].plan.dtype)
    if declared is None and before is not None and before.kind == "keypoints":
        shapes = (np.shape(points)[1:] for points in values if np.ndim(points) == 3 and np.shape(points)[2] in (2, 3))
        return _points_after(name, before, next(shapes, None))
    if declared is not None or name in draft.images:
        return _image_after(name, values[0], draft.images.get(name), declared)
    if before is not None and before.kind == "boxes":
        for row, boxes in enumerate(values):
            if boxes is not None and np.size(boxes) and np.shape(boxes)[-1:] != (4,):
                cause = f"Map gave the boxes {name!r} with the shape {np.shape(boxes)}"
                raise draft.error(name, row, cause, "Return a row of (x0, y0, x1, y1) for each box.")
        return before
    return next(map(field_of, filter(_shows_dtype, values)), before or field_of(values[0]))


def _instances_after(values: list[Any], per: str | None, usual: np.dtype[Any]) -> Field:
    arrays = sorted((value for value in values if isinstance(value, np.ndarray)), key=lambda array: not array.size)
    dtypes = (array.dtype.newbyteorder("=") for array in arrays if _shows_dtype(array))
    return instance_field(next(filter(holds_pixels, dtypes), usual), per)


def _points_after(name: str, before: Field, shape: tuple[int, ...] | None) -> Field:
    if shape is None:
        return before
    if before.flip_pairs and shape[0] != (before.shape or ())[1]:
        raise ValueError(f"Map changed the count of points in {name!r}, so its flip_pairs do not fit. Use a new name")
    return replace(before, shape=(None, *shape))


def _shows_dtype(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > 0 or value.dtype != np.float64  # NumPy takes [] for floats
    return len(value) > 0 if isinstance(value, list | tuple) else value is not None


def _image_after(name: str, value: Any, before: ImageDraft | None, declared: Image | None) -> Field:
    if not isinstance(value, np.ndarray) or value.ndim < 2 or not holds_pixels(value.dtype):
        found = f"{value.dtype} of shape {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__
        raise TypeError(f"{name!r} is an image, but Map gave {found} for it. Return a NumPy array, or use a new name")
    dtype = value.dtype.newbyteorder("=")
    if declared is None and before is not None:
        field = replace(before.field, dtype=dtype)
        return with_shape(field if before.reshape is None else replace(field, shape=()), value.shape)
    axes, frames = evident_axes(value.shape), None
    if declared is not None and declared.axes is not None:
        axes, frames = parse_axes(name, declared.axes, value.shape)
    return Field("mask" if isinstance(declared, Mask) else "image", dtype, value.shape, axes=axes, frames=frames)


def with_shape(given: Field, shape: tuple[int, ...]) -> Field:
    """An image as a function returned it. Its axes stay, unless the shape shows that the function moved them."""
    if len(shape) != len(given.shape or ()):
        return replace(given, shape=shape, axes=evident_axes(shape), frames=None)
    field = replace(given, shape=shape, frames=given.frames and shape[0])
    if field.channel_shape == given.channel_shape:
        return field
    return replace(field, axes=evident_axes(shape[field.frames is not None :]) or field.axes)


@dataclass(frozen=True, repr=False)
class MapBatch(_Function):
    """Call `fn(batch)` on the device. It takes and returns a dict of arrays, as the loader would deliver them.

    fn: it is called from several threads. With a GPU it gets CuPy arrays, must work on the current stream, and returns
        CuPy or NumPy arrays. Before a `Map` it runs on the host, and gets NumPy arrays.
    fields: give it only these, and leave the rest as they are.

    More ops may follow, and fields keep their kinds by name for those.
    """

    own_traits: ClassVar[Trait] = _Function.own_traits | Trait.WHOLE_BATCH

    def apply(self, draft: Draft, draws: "Draws") -> None:
        draft.check_names(self.name, self.names)
        batch = draft.job.deliver(collate(draft))
        given = {name: batch[name] for name in self.names or batch}
        result = self._as_dict(draft.timed(self.fn)(dict(given)))
        draft.finished = {name: array for name, array in batch.items() if name in result or name not in given} | result


def on_host(draft: Draft, column: Any) -> Any:
    """A delivered array, or a list of them, as NumPy's."""
    if isinstance(column, list):
        return [draft.job.to_host(one) if hasattr(one, "__dlpack__") else one for one in column]
    return draft.job.to_host(column)


def reopen(draft: Draft) -> None:
    """Take a finished batch apart again, for the ops after a MapBatch."""
    if draft.finished is None:
        return
    batch, draft.finished = {name: unmasked(column) for name, column in draft.finished.items()}, None
    fields = dict(draft.fields)
    images = {name: image for name, image in draft.images.items() if not image.field.has_instances}
    draft.remove(fields)
    for name, column in batch.items():
        if ((len(column),) if isinstance(column, list) else np.shape(column)[:1]) != (draft.count,):
            raise ValueError(f"ops cannot follow a MapBatch whose {name!r} has no entry for each sample. Put it last")
    host = {name: on_host(draft, array) for name, array in batch.items() if name not in images}
    for name in images.keys() & batch.keys():
        _reopen_image(draft, images[name], batch[name])
    add_collated(draft, host, fields)
    draft.reorder(list(batch))


def add_collated(draft: Draft, columns: Mapping[str, Any], before: Mapping[str, Field]) -> None:
    """Add fields that are no images to a draft, from their form in a batch. `before` has their earlier kinds."""
    columns = dict(columns)
    for name, field in before.items():
        if field.kind == "boxes" and name in columns:
            if (counts := columns.pop(f"{name}_count", None)) is None:
                raise ValueError(f"ops cannot follow a function that gives {name!r} without '{name}_count'")
            for key in columns.keys() & {name, *field.labels}:
                columns[key] = [entries[:count] for entries, count in zip(columns[key], counts, strict=True)]
    after = {name: _field_reopened(before.get(name), column) for name, column in columns.items()}
    draft.add({name: _column_reopened(draft, name, column, after[name]) for name, column in columns.items()}, after)


def _field_reopened(before: Field | None, column: Any) -> Field:
    if before is None or before.kind in ("value", "image"):
        return field_of(column[0])
    return _instances_after(list(column), before.per, before.dtype) if before.has_instances else before


def _column_reopened(draft: Draft, name: str, column: Any, field: Field) -> Any:
    return column if field.kind == "value" else to_column(column, name, field, draft.blame(name))


def _reopen_image(draft: Draft, image: ImageDraft, array: Any) -> None:
    if not hasattr(array[0], "flags"):
        found = type(array[0]).__name__
        raise TypeError(f"for ops to follow, MapBatch must give {image.name!r} as NumPy or CuPy arrays, not as {found}")
    shape, given = array[0].shape, image.field
    if len(shape) < 2 or image.reshape is not None:
        cause = f"ops cannot follow a MapBatch that gives the image {image.name!r} with the shape {shape}"
        raise ValueError(f"{cause}. Put it last")
    if draft.layout is not None:
        given = given.with_channels(image.plan.channels, first=draft.layout == "NCHW")
    field = with_shape(given, shape)
    draft.add({image.name: draft.job.as_pixels(array, field.stored_axes)}, {image.name: field})
    draft.images[image.name].inherit(image)
