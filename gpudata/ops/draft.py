"""A batch while ops work on it: plans for its images, coordinates for its boxes, and columns for the rest."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, SupportsInt, TypeVar

import numpy as np

from gpudata.backends.base import Job, Rendered, Rendering
from gpudata.datasets.base import Origin
from gpudata.datasets.columns import (
    Columns,
    HeldPixels,
    Instances,
    MixedPixels,
    Silhouettes,
    decode_whole,
    depths_of,
    sample_sizes,
)
from gpudata.datasets.foreground import Foregrounds
from gpudata.datasets.sharing import LARGEST_SHARED, Stock, reduced_together, shared, stock_of, taken
from gpudata.fields import Field, instance_field
from gpudata.plans import steps
from gpudata.plans.boxes import BoxSet
from gpudata.plans.depth import nearest_planes, taps_for
from gpudata.plans.plan import Plan, most_reduction, reduced, working_dtype
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers
from indexers.base.arena import Array
from indexers.base.axes import CHW, HWC, Axes
from indexers.base.errors import DataError, suggestion
from indexers.contract import Blame, Pixels

T = TypeVar("T")

_FULL_SCALES = {np.dtype(np.uint8): 255.0, np.dtype(np.uint16): 65535.0}
_RESCALING = {
    steps.SHIFT_SCALE,
    steps.VALID,
    steps.SIGNED_LOG,
    steps.ASINH,
    steps.GAMMA,
    steps.LOOK_UP,
    steps.SOLARIZE,
    steps.STRETCH,
    steps.EQUALIZE,
}


class ImageDraft:
    """An image or mask field of a batch in the making: its source pixels, and the plan of what is to be done to them.

    A *pass* runs one plan on its `pixels`. An op that must see the result ends the pass, and the next begins on that.

    field: how the output is laid out if the loader has no layout. Its dtype and size are those of the plan.
    full_scale: the value of white, or None once an op has given the values other units.
    may_have_nan: whether it needs a FillNaN before it can become integers.
    follows: the image whose geometry it shares, even where an op's `fields` names only that one.
    reshape: a function from a sample's shape to its final one, after a Reshape.
    resized: whether this pass has had a Resize.
    was_rescaled: whether an earlier pass has changed the unit of its values.
    is_first_pass: whether its pixels are the dataset's, and not what an op has made of them.
    """

    plan: Plan
    pixels: Pixels
    _channels_first: bool

    def __init__(self, name: str, field: Field, pixels: Pixels) -> None:
        self.name, self.field = name, field
        self.full_scale = 1.0 if pixels.dtype.kind == "f" else _FULL_SCALES.get(pixels.dtype)
        self.may_have_nan = pixels.dtype.kind not in "biu"
        self.follows: str | None = None
        self.reshape: Callable[[tuple[int, ...]], tuple[int, ...]] | None = None
        self.was_rescaled = False
        self._start_pass(pixels, field.channels_first, None)

    @property
    def is_mask(self) -> bool:
        return self.field.kind == "mask"

    @property
    def is_rescaled(self) -> bool:
        """Whether this pass or an earlier one changes the unit of its values."""
        return self.was_rescaled or _rescales(self.plan)

    def twin(self, name: str) -> "ImageDraft":
        """Another field with the same pixels so far."""
        twin = copy.copy(self)
        twin.name, twin.plan = name, copy.deepcopy(self.plan)
        return twin

    def share(self) -> None:
        """Let the images that `take` gives have one decode between them."""
        if not self.field.has_instances:
            self.pixels = shared(self.pixels, self.field)

    def take(self, samples: Array) -> "ImageDraft":
        """A copy with only these samples, which may repeat."""
        image = copy.copy(self)
        image.pixels = taken(self.pixels, self.field, samples)
        image.plan, image._rendered = self.plan.take(samples), None
        return image

    def regrouped(self, name: str, field: Field) -> "ImageDraft":
        """A copy as another field, with another count of frames to a sample. Its pass must have just begun."""
        image = copy.copy(self)
        image.name, image.field, image.was_rescaled = name, field, self.is_rescaled
        is_dense = not isinstance(self._rendered, list)  # in a list, a sample's frames must lie together
        image._start_pass(self.pixels, self._channels_first, self._rendered if is_dense else None)
        return image

    def inherit(self, earlier: "ImageDraft") -> None:
        """Keep what was known of the field before a user's function, as far as that still fits its dtype."""
        self.follows, self.was_rescaled = earlier.follows, earlier.is_rescaled
        if self.pixels.dtype.kind == "f":  # the function may have scaled them
            self.full_scale = 1.0 if earlier.full_scale == 1 else None
        elif self.pixels.dtype == earlier.plan.dtype:
            self.full_scale = earlier.full_scale

    def round_to(self, dtype: np.dtype[Any]) -> None:
        """Round the values to an integer dtype now, so that later ops see them rounded."""
        self.plan.change_values(steps.ROUND)
        self.plan.change_values(steps.CLIP, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
        if self.full_scale in (None, 1) or dtype == np.uint8:
            self.full_scale = _FULL_SCALES.get(dtype)

    def need_axes(self, user: str) -> None:
        """Raise a ValueError, in the name of the op `user`, unless it is known which axes are height and width."""
        if self.field.axes is None:
            raise ValueError(
                f"{user} must know which axes of {self.name!r} ({self.field}) are height and width. "
                f'Say so with fields={{{self.name!r}: gd.Image(axes="CHW")}}, or "HWC"'
            )
        if self.reshape is not None:
            raise ValueError(f"{user} must know the axes of {self.name!r}, so it cannot be applied after a reshape")

    def hold(self) -> HeldPixels:
        """The pass's source images, decoded whole. The pass then starts from them, so none is read twice."""
        pixels, axes = self.pixels, Axes(self._channels_first)
        if isinstance(pixels, HeldPixels) and isinstance(pixels.images, list) and pixels.axes == axes:
            return pixels
        if found := stock_of(pixels):
            stock, rows = found
            images = decode_whole(stock.pixels, axes.channels_first)
            stock.pixels, stock.are_pictures = HeldPixels(images, axes), False
            self.pixels = HeldPixels([images[row] for row in rows.tolist()], axes)
        else:
            self.pixels = HeldPixels(decode_whole(pixels, axes.channels_first), axes)
        self.pixels.depths = pixels.depths
        return self.pixels

    def rendering(self, channels_first: bool) -> Rendering:
        pixels, plan = self.pixels, self.plan
        if plan.moved and plan.depths is not None:
            pixels = _planes_of(pixels, plan)
        return Rendering(pixels, plan, self._channels_first, channels_first)

    def render(self, job: Job, channels_first: bool) -> Rendered:
        """The result of its pass, run alone. `render_shared` runs together those that start from the same images."""
        if found := stock_of(self.pixels):
            _decode_for_others(found[0], job)
        (rendering,) = _renderings([(self, channels_first)])
        in_place = self._rendered is not None and channels_first == self._channels_first and not self.plan.moved
        return self._rendered if in_place and rendering.only_copies else job.render(rendering)

    def continue_from(self, rendered: Rendered, job: Job, channels_first: bool) -> None:
        """Begin a new pass, on the result of the last."""
        axes = Axes(channels_first, depth=self.plan.depths is not None)
        self.was_rescaled = self.is_rescaled
        self._start_pass(job.as_pixels(rendered, axes), channels_first, rendered)

    def end_pass(self, job: Job) -> None:
        """Run the plan so far, without rounding, for an op that must see its result. Channels come first."""
        self._continue_unrounded(self.render_unrounded(job), job)
        self._rendered = None

    def render_unrounded(self, job: Job) -> Rendered:
        """The result of the plan so far, as the floats that its steps compute in, with channels first."""
        dtype, self.plan.dtype = self.plan.dtype, working_dtype(self.pixels.dtype)
        rendered, self.plan.dtype = self.render(job, True), dtype
        return rendered

    def _continue_unrounded(self, rendered: Rendered, job: Job) -> None:
        """Begin a new pass on such floats. The field keeps the dtype that it is to end with."""
        dtype = self.plan.dtype
        self.continue_from(rendered, job, True)
        self.plan.dtype = dtype

    def scale_frames(self, factors: Array, job: Job) -> None:
        """Multiply each frame by its own factor. A plan is the same for all frames, so this takes its own pass."""
        self.end_pass(job)
        sizes = self.plan.full_sizes.repeat(self.field.frames or 1, axis=0)
        self.plan = Plan(sizes, self.plan.channels, self.plan.dtype)
        self.plan.change_values(steps.SHIFT_SCALE, 0, factors)
        self.end_pass(job)

    def look_around(self, job: Job, operations: Array, a: Array, b: Array, margins: float = 0) -> None:
        """Add a step as `Plan.look_around` does. A statistic of a volume takes a pass, with its planes as one image."""
        measures = operations >= steps.FIRST_WITH_STATISTIC
        if self.plan.depths is not None and measures.any():
            volumes = self.render_unrounded(job)
            tall = job.as_pixels([volume.reshape(len(volume), -1, volume.shape[-1]) for volume in volumes], CHW)
            plan = Plan(tall.sizes[:: self.field.frames], tall.channels, tall.dtype)
            plan.look_around(np.where(measures, operations, steps.NOTHING), a, b)
            self.was_rescaled |= _rescales(plan)
            results = zip(job.render(Rendering(tall, plan, True, True)), volumes, strict=True)
            self._continue_unrounded([result.reshape(volume.shape) for result, volume in results], job)
            operations = np.where(measures, steps.NOTHING, operations)
        self.plan.look_around(operations, a, b, margins)

    def resize_depth(self, depths: Array, filter: int, antialias: bool, job: Job) -> None:
        """Resample a volume along its depth. Unless it only picks planes, that is a kernel between two passes."""
        plan, frames = self.plan, self.field.frames or 1
        assert plan.depths is not None
        if filter == steps.NEAREST:
            plan.take_planes(nearest_planes(plan.depths, depths), depths)
            return
        taps = taps_for(plan.depths.repeat(frames), depths.repeat(frames), filter, antialias)
        self._continue_unrounded(job.weigh_planes(self.render_unrounded(job), taps, frames), job)
        self.plan.clip_overshoot(filter)

    def _start_pass(self, pixels: Pixels, channels_first: bool, rendered: Rendered | None) -> None:
        self.pixels, self._channels_first, self._rendered = pixels, channels_first, rendered
        self.plan = Plan(sample_sizes(pixels, self.field), pixels.channels, pixels.dtype)
        self.resized = self.is_first_pass = False


def _rescales(plan: Plan) -> bool:
    return any(_RESCALING.intersection(np.ravel(step.operation).tolist()) for step in plan.steps)


def _planes_of(pixels: Pixels, plan: Plan) -> Pixels:
    """The planes that a plan takes of some volumes, in its order."""
    assert plan.depths is not None
    assert plan.planes is not None
    stored = depths_of(pixels)
    depths, planes = (one.repeat(len(stored) // len(plan.depths), axis=0) for one in (plan.depths, plan.planes))
    rows = (stored.cumsum() - stored)[:, np.newaxis] + planes
    return MixedPixels([pixels], rows[np.arange(rows.shape[1]) < depths[:, np.newaxis]], depths)


def render_shared(job: Job, images: Iterable[tuple[ImageDraft, bool]]) -> None:
    """Run together the passes of those images that have one stock. Each comes with whether its channels go first.

    They then begin a new pass, so that `render` has nothing left to do.
    """
    groups: dict[Stock, list[tuple[ImageDraft, bool]]] = {}
    for image, channels_first in images:
        if found := stock_of(image.pixels):
            groups.setdefault(found[0], []).append((image, channels_first))
    for group in groups.values():
        if len(group) > 1:
            results = job.render_together(_renderings(group))
            for (image, channels_first), rendered in zip(group, results, strict=True):
                image.continue_from(rendered, job, channels_first)


def _renderings(images: Sequence[tuple[ImageDraft, bool]]) -> list[Rendering]:
    """The passes of one image, or of several with one stock. Pictures are decoded as reduced as all of them allow."""
    renderings = [image.rendering(channels_first) for image, channels_first in images]
    if not all(image.field.reduce and len(image.pixels.sizes) == len(image.plan.sizes) for image, _ in images):
        return renderings
    smaller = reduced_together([one.pixels for one in renderings], [most_reduction(one.plan) for one in renderings])
    return [
        replace(one, pixels=pixels, plan=reduced(one.plan, factors))
        for one, (pixels, factors) in zip(renderings, smaller, strict=True)
    ]


def _decode_for_others(stock: Stock, job: Job) -> None:
    """Decode pictures whole and keep them, if one field needs its pixels before the others know their regions."""
    pixels = stock.pixels
    nbytes = pixels.sizes.prod(axis=1).max() * pixels.channels * pixels.dtype.itemsize
    if len(stock.users) > 1 and stock.are_pictures and nbytes <= LARGEST_SHARED:
        whole = job.render(Rendering(pixels, Plan(pixels.sizes, pixels.channels, pixels.dtype), False, False))
        stock.pixels, stock.are_pictures = job.as_pixels(whole, HWC), False


class Draft:
    """A batch while ops work on it. Each field is in `fields`, and in one of `images`, `boxes` and `values`.

    Keypoints are kept with their boxes.

    origin: gives the file and place of a row's field, for errors.
    job: the back end's job that renders pixels at this point of the pipeline.
    layout, ragged, repeats: the loader's options.
    stage: the name under which the meter times the user's function of the present op.
    indices: the samples' numbers in the dataset.
    chosen: the samples that a user's function is to be called for, if it is within a choice.
    foregrounds: the places of masks that `around=` keeps by those numbers, if the samples never change.
    """

    def __init__(
        self,
        count: int,
        origin: Callable[[int, str | None], Origin],
        job: Job,
        workers: Workers,
        meter: Meter,
        layout: str | None,
        ragged: bool | tuple[str, ...],
    ) -> None:
        self.count, self.origin, self.job, self.workers = count, origin, job, workers
        self.meter, self.stage = meter, ""
        self.layout, self.ragged, self.repeats = layout, ragged, 1
        self.indices = np.arange(count)
        self.chosen: Array | None = None
        self.foregrounds: Foregrounds | None = None
        self.fields: dict[str, Field] = {}
        self.images: dict[str, ImageDraft] = {}
        self.boxes: dict[str, BoxSet] = {}
        self.values: dict[str, Any] = {}
        self.rescaled: set[str] = set()  # the values that ops have given other units
        self.views: dict[str, Any] = {}  # by name, the drafts of views that are not yet among the fields
        self.gathered: list[Any] = []  # those that are, and have their own rows again if more ops follow
        self.finished: dict[str, Any] | None = None  # set by MapBatch, which makes the batch itself

    def add(self, columns: Columns, fields: Mapping[str, Field]) -> None:
        """Add fields. Keypoints must come together with their boxes."""
        self.fields |= {name: fields[name] for name in columns}
        for name, column in columns.items():
            if isinstance(column, Pixels):
                self.images[name] = ImageDraft(name, fields[name], column)
            elif fields[name].kind == "boxes":
                self.boxes[name] = BoxSet(column)
            elif fields[name].kind not in ("mask", "keypoints"):
                self.values[name] = column
        for name, column in columns.items():  # these need the others
            if isinstance(column, Instances):
                self._add_instances(name, column)
            elif fields[name].kind == "keypoints":
                self._add_points(name, column)

    def _add_instances(self, name: str, instances: Instances) -> None:
        boxes = self.boxes_with(name)
        owner = self.owner_of(boxes) if boxes else None
        like = self.images.get(owner or "") or next(iter(self.images.values()), None)
        instances = instances.sized(np.ones((self.count, 2), int) if like is None else like.plan.sizes)
        self.fields[name] = instance_field(instances.dtype, boxes)
        self.images[name] = ImageDraft(name, self.fields[name], Silhouettes(instances))
        self.images[name].follows = owner

    def _add_points(self, name: str, column: list[Array]) -> None:
        if (boxes := self.boxes_with(name)) is None:
            self.values[name] = column
        else:
            self.check_entries(name, [len(points) for points in column], boxes)
            self.boxes[boxes].carry(name, column, self.fields[name].flip_pairs)

    def add_image(self, image: ImageDraft) -> None:
        self._check_new(image.name)
        self.images[image.name], self.fields[image.name] = image, image.field

    def add_value(self, name: str, column: Any, field: Field) -> None:
        self._check_new(name)
        self.values[name], self.fields[name] = column, field

    def _check_new(self, name: str) -> None:
        if name in self.fields:
            raise ValueError(f"there is a field named {name!r} already: rename it with fields=")

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            for part in (self.fields, self.images, self.boxes, self.values):
                part.pop(name, None)

    def reorder(self, first: Iterable[str]) -> None:
        """Put these fields first, so that "the first image" stays the same one."""
        self.fields = {name: self.fields[name] for name in first if name in self.fields} | self.fields
        self.images = {name: self.images[name] for name in self.fields if name in self.images}

    def boxes_of(self, image: ImageDraft) -> list[BoxSet]:
        return [boxes for name, boxes in self.boxes.items() if self.owner_of(name) == image.name]

    def owner_of(self, boxes: str) -> str | None:
        """The field that these boxes follow: by default the first image, or else the first mask."""
        return self.fields[boxes].of or min(self.images, key=lambda name: self.images[name].is_mask, default=None)

    def boxes_with(self, label: str) -> str | None:
        """The name of the boxes that this field has an entry for each of, if there are any."""
        return next((name for name in self.boxes if label in self.fields[name].labels), None)

    def check_entries(self, label: str, counts: Sequence[int], boxes: str) -> None:
        """Raise unless a field has as many entries as each sample began with boxes."""
        for row, (found, due) in enumerate(zip(counts, self.boxes[boxes].counts.tolist(), strict=True)):
            if found != due:
                cause = f"{label!r} has {found} entries for the {due} boxes of {boxes!r}"
                raise self.error(label, row, cause, "Each box needs one: check labels= of gd.Boxes, or per=.")

    def with_followers(self, images: list[ImageDraft]) -> list[ImageDraft]:
        """These images, and the fields that share their geometry."""
        names = {image.name for image in images}
        return images + [image for image in self.images.values() if image.follows in names and image.name not in names]

    def set_channels(self, image: ImageDraft, channels: int) -> None:
        """Make an image grey or coloured. One without a channel axis gains it last."""
        image.plan.channels, image.plan.working_channels = channels, max(channels, image.plan.working_channels)
        field = image.field
        if field.channel_shape or channels > 1 or field.axes is None:
            first = bool(field.axes and field.channel_shape) and field.channels_first
            self.fields[image.name] = image.field = field.with_channels(channels, first)

    def timed(self, function: Callable[..., T]) -> Callable[..., T]:
        """The same function, with its time put down to the present stage."""
        stage = self.stage

        def call(*arguments: Any) -> T:
            clock = self.meter.clock()
            result = function(*arguments)
            clock.lap(stage)
            return result

        return call

    def check_names(self, user: str, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.fields:
                raise no_such_field(user, name, self.fields)

    def error(self, name: str | None, row: SupportsInt, cause: str, advice: str) -> DataError:
        """The error for a field of one sample, which names its file and place."""
        return self.origin(int(row), name).error(cause, advice)

    def blame(self, name: str | None) -> Blame:
        return partial(self.error, name)


def no_such_field(user: str, name: str, known: Collection[str]) -> ValueError:
    return ValueError(f"{user} names the field {name!r}, which is not there. {suggestion(name, known)}")
