"""What is left of a batch's objects after the ops: the boxes in view, with their labels, keypoints and masks."""

import math
from typing import Any

import numpy as np

from gpudata.backends.base import Rendering
from gpudata.datasets.columns import HeldPixels, Silhouettes, raster_as_array
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.plans.boxes import BoxSet
from indexers.base.arena import Arena, Array
from indexers.base.axes import CHW
from indexers.contract import Pixels, Stored


def in_view(draft: Draft, name: str) -> BoxSet:
    """Some boxes, clipped to their image as it is now."""
    if image := draft.images.get(draft.owner_of(name) or ""):
        draft.boxes[name].clip(image.plan.sizes)
    return draft.boxes[name]


def surviving(draft: Draft, name: str) -> tuple[dict[str, Array], Array]:
    """The fields of the boxes in view, their keypoints and labels, with all samples end to end; and their counts."""
    boxes = in_view(draft, name)
    columns, kept = {name: boxes.remaining(), **boxes.remaining_points()}, boxes.kept
    for label in draft.fields[name].labels:
        if label in draft.values:
            columns[label] = all_labels(draft, label, name)[kept]
    return columns, boxes.alive.sum(axis=1)


def box_labels(draft: Draft, label: str) -> list[Array]:
    """The labels of each sample's boxes. As stored, one box may have a bare number, and none a missing feature."""
    dtype = draft.fields[label].dtype
    return [np.array(() if value is None else value, dtype, ndmin=1) for value in draft.values[label]]


def all_labels(draft: Draft, label: str, name: str) -> Array:
    """The labels of all the boxes that the samples began with, one sample after another."""
    rows = box_labels(draft, label)
    draft.check_entries(label, [len(entries) for entries in rows], name)
    return np.concatenate([entries for entries in rows if len(entries)] or rows)


def instance_masks(draft: Draft, image: ImageDraft) -> list[Any]:
    """Each sample's masks as (objects, H, W). Those of boxes that have left the view are not even decoded."""
    if not isinstance(image.pixels, Silhouettes) or image.plan.channels != 1 or image.reshape is not None:
        raise ValueError(
            f"{image.name!r} has a plane for each object, which can only be moved and cast. "
            "Leave it out of other ops with fields="
        )
    instances = image.pixels.instances
    counts = instances.shapes[:, 0].tolist()
    picks = [np.arange(count) for count in counts]
    if (name := draft.boxes_with(image.name)) is not None:
        draft.check_entries(image.name, counts, name)
        picks = [np.flatnonzero(alive) for alive in in_view(draft, name).alive]
    stacks = []
    for row, (own, size) in enumerate(zip(picks, image.plan.sizes.tolist(), strict=True)):
        if len(own):
            pixels, plan = _Channels(instances.planes(row, own)), image.plan.take(np.array([row]))
            plan.channels = plan.working_channels = len(own)
            stacks.append(draft.job.render(Rendering(pixels, plan, True, True)).reshape(len(own), *size))
        else:
            stacks.append(np.empty((0, *size), image.plan.dtype))
    return stacks


class _Channels(Pixels):
    """Planes of one size as the channels of one image, so that a kernel works out each position once for all."""

    def __init__(self, planes: Pixels) -> None:
        self._planes, self.dtype, self.channels, self.sizes = planes, planes.dtype, len(planes.sizes), planes.sizes[:1]

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        size = regions[0, 2:].tolist()
        crop = arena.take(self.channels * math.prod(size) * self.dtype.itemsize).view(self.dtype).reshape(-1, *size)
        for stored in self._planes.read(np.arange(self.channels), regions.repeat(self.channels, axis=0), arena):
            rasters = stored.decode(arena)
            for plane, raster in zip(stored.picks.tolist(), rasters.table.tolist(), strict=True):
                crop[plane] = raster_as_array(raster, (size[0], size[1], 1), self.dtype)[..., 0]
        return HeldPixels([crop], CHW).read(rows, np.array([[0, 0, *size]]), arena)
