"""Taking a draft apart into the samples of an export. Untouched pictures stay undecoded."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gpudata.datasets.concatenation import MixedPixels
from gpudata.datasets.encoded import KeptPictures, as_bytes
from gpudata.datasets.samples import common_shape
from gpudata.fields import Field, Shape
from gpudata.ops.canvas import Canvas
from gpudata.ops.collating import rendered, sample_columns
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.plans import steps
from indexers.arena import Array
from indexers.pixels import Pixels

_RESCALING = (steps.SHIFT_SCALE, steps.VALID, steps.SIGNED_LOG, steps.ASINH)


class Picture(NamedTuple):
    """The file that an image was decoded from.

    turned: whether its EXIF orientation was applied.
    is_traced: whether the image is known to be a view of this file, and not what some function made of it.
    """

    data: bytes
    turned: bool
    is_traced: bool


@dataclass
class Collected:
    """Samples after the ops, on the host.

    columns: an array or a list, with an entry for each sample. A picture that is kept as it was stored is bytes.
    shapes: what the entries of a column have in common; absent if all are missing.
    changed: the images that ops have touched, each with its matrices to the source if those are known.
    rescaled: the images whose values are no longer in the source's unit.
    pictures: for the images that were decoded from picture files, those files.
    """

    fields: dict[str, Field] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)
    shapes: dict[str, Shape | None] = field(default_factory=dict)
    changed: dict[str, Array | None] = field(default_factory=dict)
    rescaled: set[str] = field(default_factory=set)
    pictures: dict[str, list[Picture | None]] = field(default_factory=dict)


@dataclass(frozen=True)
class Collector:
    """Makes samples of drafts. `copies_pictures` says whether the target can take a picture's bytes."""

    copies_pictures: bool
    max_side: int | None

    def collect(self, draft: Draft) -> Collected:
        untouched = {name: np.full(draft.count, self._is_untouched(image)) for name, image in draft.images.items()}
        if self.max_side is not None:
            self._shrink(draft, self.max_side, untouched)
        result = Collected(dict(draft.fields), sample_columns(draft, [*draft.values, *draft.boxes]))
        for name, column in result.columns.items():
            if shapes := _shapes_in(column):
                result.shapes[name] = common_shape(shapes)
                first = next(value for value in column if value is not None)
                if isinstance(column, np.ndarray) or isinstance(first, np.ndarray | np.generic):
                    dtype = column.dtype if isinstance(column, np.ndarray) else first.dtype
                    result.fields[name] = replace(draft.fields[name], dtype=dtype)
        self._add_images(draft, untouched, result)
        return result

    def _add_images(self, draft: Draft, untouched: dict[str, Array], result: Collected) -> None:
        copied = {name for name, image in draft.images.items() if self.copies_pictures and _is_stored(image)}
        pending = {
            name: rendered(draft, image, None)
            for name, image in draft.images.items()
            if not (name in copied and untouched[name].all())
        }
        for name, images in draft.job.deliver(pending).items():
            to_host = draft.job.to_host
            result.columns[name] = list(map(to_host, images)) if isinstance(images, list) else to_host(images)
        for name, image in draft.images.items():
            shapes = _shapes_in(result.columns[name]) if name in pending else set()
            result.shapes[name] = common_shape(
                shapes or (image.field.shape_at(*size) for size in image.plan.sizes.tolist())
            )
            result.fields[name] = replace(image.field, dtype=image.plan.dtype)
            if image.reshape is not None:  # nobody has said what its axes are now
                result.fields[name] = Field("value", image.plan.dtype, None)
            if name in copied and untouched[name].any():
                stored = as_bytes(image.pixels, name)
                rows = zip(untouched[name], stored, result.columns.get(name, stored), strict=True)
                result.columns[name] = [picture if kept else pixels for kept, picture, pixels in rows]
            if name in pending and image.reshape is None and (found := pictures_in(image.pixels, image.field.frames)):
                result.pictures[name] = found
            if any(step.is_one_of(*_RESCALING) for step in image.plan.steps):
                result.rescaled.add(name)
            if not untouched[name].all():
                known = image.is_first_pass and image.field.axes != "HWC" and image.reshape is None
                result.changed[name] = np.broadcast_to(image.plan.to_source(), (draft.count, 3, 3)) if known else None

    def _is_untouched(self, image: ImageDraft) -> bool:
        plan, pixels = image.plan, image.pixels
        same = plan.only_copies and not plan.moved and (plan.dtype, plan.channels) == (pixels.dtype, pixels.channels)
        return same and image.reshape is None and image.is_first_pass

    def _shrink(self, draft: Draft, side: int, untouched: dict[str, Array]) -> None:
        if not draft.images:
            raise ValueError(f"max_side finds no image among {', '.join(draft.fields)}: declare one with gd.Image")
        for name, image in draft.images.items():
            canvas, sizes = Canvas("max_side", draft, [image], image), image.plan.sizes
            longer = np.maximum(sizes.max(axis=1, keepdims=True), side)
            untouched[name] &= longer[:, 0] == side
            if (longer > side).any():
                canvas.resize(np.maximum((sizes * side + longer // 2) // longer, 1), steps.BILINEAR, antialias=True)


def pictures_in(pixels: Pixels, frames: int | None = None, is_traced: bool = True) -> list[Picture | None]:
    """The file behind each image of a column, or None. Empty if there is no file behind any."""
    is_traced = is_traced and frames is None
    if isinstance(pixels, MixedPixels):
        columns = [pictures_in(one, frames, is_traced) or [None] * len(one.sizes) for one in pixels.columns]
        found = [picture for column in columns for picture in column]
        return [found[place] for place in pixels.places.tolist()] if any(found) else []
    if not isinstance(pixels, KeptPictures):
        return []
    return [Picture(data, pixels.turned, is_traced) if data else None for data in pixels.source.tolist()]


def _is_stored(image: ImageDraft) -> bool:
    """Whether its pixels are those of picture files, with no turn that a reader would have to be told of."""

    def plain(pixels: Pixels) -> bool:
        if isinstance(pixels, MixedPixels):
            return all(map(plain, pixels.columns))
        return isinstance(pixels, KeptPictures) and not pixels.turned

    return image.field.frames is None and plain(image.pixels)


def _shapes_in(column: Any) -> set[tuple[int, ...]]:
    if isinstance(column, np.ndarray):
        return {column.shape[1:]}
    present = (value for value in column if value is not None)
    return {(len(value),) if isinstance(value, list) else getattr(value, "shape", ()) for value in present}
