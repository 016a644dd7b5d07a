"""From a draft to the arrays of a batch."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudata.datasets.columns import stacked_if_alike
from gpudata.ops.draft import Draft, ImageDraft, render_shared
from gpudata.ops.objects import in_view, instance_masks, surviving
from indexers.base.arena import Array
from indexers.base.errors import DataError


class UnequalShapes(DataError):
    """Samples that cannot be stacked. `by_row` has an error for each row whose shape is not the commonest."""

    by_row: dict[int, DataError]


def collate(draft: Draft) -> dict[str, Any]:
    """The arrays of a batch, with every image rendered. `Job.deliver` must follow before they are used."""
    if draft.finished is not None:
        return draft.finished
    arrays = {name: column for boxes in draft.boxes for name, column in _objects(draft, boxes).items()}
    arrays |= {name: _values(draft, name) for name in draft.values if name not in arrays}
    for image in draft.images.values():
        if not _may_be_ragged(draft, image.name):
            check_sizes(draft, image)
    render_shared(draft.job, ((image, channels_first(image, draft.layout)) for image in draft.images.values()))
    for name, image in draft.images.items():
        images = _instances(draft, image) if image.field.has_instances else rendered(draft, image, draft.layout)
        arrays[name] = list(images) if _may_be_ragged(draft, name) else images
    return {name: arrays[name] for name in draft.fields} | arrays


def names_after_collating(draft: Draft) -> list[str]:
    """The names of the arrays that `collate` will give."""
    return [*draft.fields, *(f"{name}_count" for name in draft.boxes)]


def sample_columns(draft: Draft, names: Sequence[str]) -> dict[str, Any]:
    """Some fields with an entry for each sample: images in their stored order of axes, and boxes without padding."""
    columns = {name: draft.values[name] for name in names if name in draft.values}
    for name in [name for name in names if name in draft.boxes]:
        flat, counts = surviving(draft, name)
        columns |= {key: _by_sample(entries, counts) for key, entries in flat.items()}
    images = [draft.images[name] for name in names if name in draft.images]
    render_shared(draft.job, ((image, channels_first(image, None)) for image in images))
    columns |= {image.name: rendered(draft, image, None) for image in images}
    return {name: columns[name] for name in draft.fields if name in columns}


def channels_first(image: ImageDraft, layout: str | None) -> bool:
    """Whether an image is rendered with its channels first. A reshape starts from the stored order."""
    return image.field.channels_first if layout is None or image.reshape else layout == "NCHW"


def rendered(draft: Draft, image: ImageDraft, layout: str | None) -> Any:
    """An image field as one array with a sample on its first axis, or as a list of samples."""
    if image.field.has_instances:
        return instance_masks(draft, image)
    if layout is not None and image.reshape is None:
        image.need_axes(f"layout={layout!r}")
    images = image.render(draft.job, channels_first(image, layout))
    if not isinstance(images, list):
        return images.reshape(draft.count, *sample_shape(image, layout, *image.plan.full_sizes[0].tolist()))
    if frames := image.field.frames:
        images = [draft.job.stack(images[first : first + frames]) for first in range(0, len(images), frames)]
    return [
        one.reshape(sample_shape(image, layout, *size))
        for one, size in zip(images, image.plan.full_sizes.tolist(), strict=True)
    ]


def sample_shape(image: ImageDraft, layout: str | None, *size: int) -> tuple[int, ...]:
    """The delivered shape of one sample of this size."""
    if image.reshape is not None:
        return image.reshape(image.field.shape_at(*size))
    if layout is None:
        return image.field.shape_at(*size)
    frames, channels = () if image.field.frames is None else (image.field.frames,), image.plan.channels
    return (*frames, channels, *size) if layout == "NCHW" else (*frames, *size, channels)


def check_sizes(draft: Draft, image: ImageDraft) -> None:
    """Raise UnequalShapes unless the image has one size in all samples."""
    if np.count_nonzero((sizes := image.plan.full_sizes) != sizes[0]):
        shapes = [tuple(size) if image.field.has_instances else image.field.shape_at(*size) for size in sizes.tolist()]
        cure = "Crop or resize it to one size (Resize(224) sets only the shorter side, and Resize((224, 224)) both)"
        if image.plan.depths is not None:
            cure = "Crop or resize it to one size, with three numbers for (depth, height, width)"
        raise _unequal(draft, image.name, shapes, cure)


def _objects(draft: Draft, name: str) -> dict[str, Any]:
    """The fields of some boxes, their keypoints and labels, each padded or as a list, and the boxes' counts."""
    columns, counts = surviving(draft, name)
    batch = {
        key: _by_sample(entries, counts) if _may_be_ragged(draft, key) else _padded(entries, counts, _room(draft, name))
        for key, entries in columns.items()
    }
    return batch | {f"{name}_count": counts}


def _by_sample(entries: Array, counts: Array) -> list[Array]:
    return [own.copy() for own in np.split(entries, counts.cumsum()[:-1])]


def _room(draft: Draft, name: str) -> int:
    """The count that some boxes are padded to."""
    counts, most = in_view(draft, name).alive.sum(axis=1), draft.fields[name].max_count or 0
    if counts.max() > most:
        cause = f"{name!r} has {counts.max()} boxes, and a batch has room for {most}"
        raise draft.error(name, counts.argmax(), cause, "Raise max_count of gd.Boxes, or ask for lists with ragged=.")
    return most


def _padded(entries: Array, counts: Array, most: int) -> Array:
    padding = {"i": -1, "O": b""}.get(entries.dtype.kind, 0)
    padded = np.full((len(counts), most, *entries.shape[1:]), padding, entries.dtype)
    padded[np.arange(most) < counts[:, np.newaxis]] = entries
    return padded


def _instances(draft: Draft, image: ImageDraft) -> Any:
    """Masks with a plane for each object, as a list or padded like their boxes."""
    boxes, stacks = draft.boxes_with(image.name), instance_masks(draft, image)
    if boxes is None and image.field.per is None and draft.layout == "NHWC":
        raise ValueError(
            f"the count of planes in {image.name!r} varies, so they cannot be the channels of layout='NHWC'. "
            "Declare it with gd.Mask(per=...), or leave out layout="
        )
    if _may_be_ragged(draft, image.name):
        return stacks
    if boxes is None and len({len(stack) for stack in stacks}) > 1:
        cure = "Give it boxes, and declare it with gd.Mask(per=...)"
        raise _unequal(draft, image.name, [stack.shape for stack in stacks], cure)
    room = len(stacks[0]) if boxes is None else _room(draft, boxes)
    return draft.job.padded(stacks, (draft.count, room, *stacks[0].shape[1:]))


def _values(draft: Draft, name: str) -> Any:
    if _may_be_ragged(draft, name):
        return list(draft.values[name])
    return dense_values(draft, name)


def dense_values(draft: Draft, name: str) -> Array:
    """A value field as one array; bytes and text as an array of objects."""
    column = draft.values[name]
    if isinstance(column, np.ndarray):
        return column
    kinds = set(map(type, column))
    if type(None) in kinds:
        row = next(row for row, value in enumerate(column) if value is None)
        advice = "Give it a default with gd.Value(..., default=...), or leave it out with fields=."
        raise draft.error(name, row, f"the field {name!r} is missing", advice)
    if not kinds <= {bytes, str}:
        if isinstance(stacked := stacked_if_alike(column), np.ndarray):
            return stacked
        shapes = [(len(value),) if isinstance(value, list) else getattr(value, "shape", ()) for value in column]
        if len(set(shapes)) > 1:
            raise _unequal(draft, name, shapes, "Leave it out with fields=")
        if kinds == {list} and any(isinstance(entry, np.ndarray) for value in column for entry in value):
            entries = [entry for value in column for entry in value]  # NumPy would try to stack them
            return np.fromiter(entries, object, len(entries)).reshape(len(column), -1)
        if kinds == {list}:
            return np.array(column, object)
    return np.fromiter(column, object, len(column))


def _may_be_ragged(draft: Draft, name: str) -> bool:
    return draft.ragged if isinstance(draft.ragged, bool) else name in draft.ragged


def _unequal(draft: Draft, name: str, shapes: list[tuple[int, ...]], cure: str) -> UnequalShapes:
    usual = Counter(shapes).most_common(1)[0][0]
    rest = f"but {usual} in {draft.origin(shapes.index(usual), name)}"
    advice = cure + ("." if _may_be_ragged(draft, name) else f", or ask for a list per batch with ragged=[{name!r}].")
    odd = {row: shape for row, shape in enumerate(shapes) if shape != usual}
    by_row = {row: draft.error(name, row, f"the field {name!r} has shape {odd[row]}, {rest}", advice) for row in odd}
    first = by_row[min(odd)]
    error = UnequalShapes(first.cause, path=first.path, place=first.place, advice=advice)
    error.by_row = by_row
    return error
