"""A plan made ready to run: its table of steps, and the parts of each source image that it needs."""

import math
from collections.abc import Callable

import numpy as np

from gpudata.backends.base import Rendering
from gpudata.datasets.columns import depths_of
from gpudata.plans.plan import working_dtype
from gpudata.plans.steps import (
    BORDER,
    FILTER,
    FILTER_RADII,
    FIRST_WITH_MARGIN,
    FIRST_WITH_STATISTIC,
    GRAIN,
    LEVELS_AT,
    LOOK_UP,
    MATRIX,
    NEAREST,
    NOTHING,
    OPERATION,
    PAIRS,
    RECTANGLE,
    REFLECT,
    SUPPORT,
    WARP,
)
from indexers.base.arena import Array
from indexers.base.axes import places_within
from indexers.base.jit import brief, inline

_CHUNK_BYTES = 1 << 24  # the most that stays in the last cache between decoding and the kernel


class Program:
    """A plan, ready to run. Every array has a row for each row of the pixels.

    table: the steps, as `gpudata.plans.steps` lays them out.
    sizes: (height, width) of each output.
    channel_strides: how many values lie between its channels, if they come first.
    regions: (top, left, height, width) of the source pixels that can reach the output.
    inputs, areas: the same for the input of each step, and for the whole output.
    spans: where its steps start and stop, among those of all rows.
    """

    def __init__(self, rendering: Rendering) -> None:
        pixels, plan = rendering.pixels, rendering.plan
        self.table, self.sizes = plan.table(), np.ascontiguousarray(plan.sizes, np.int64)
        self._rendering, self._planes = rendering, None if pixels.depths is None else places_within(pixels.depths)
        if len(pixels.sizes) > len(plan.sizes) or pixels.depths is not None:
            samples = np.arange(len(plan.sizes)).repeat(len(rendering.shapes) // len(plan.sizes))
            samples = samples.repeat(depths_of(pixels))
            self.table, self.sizes = self.table[samples], self.sizes[samples]
            for place, step in enumerate(plan.steps):
                if step.planes is not None:
                    self.table[~step.planes[samples, self._planes], place, OPERATION] = NOTHING
            rows, places = np.nonzero(self.table[..., OPERATION] == GRAIN)  # each frame and plane has its own noise
            self.table[rows, places, PAIRS + 1] += (rows - samples.searchsorted(samples[rows])) * plan.working_channels
        self.channel_strides = self.sizes[:, 0] * self.sizes[:, 1]
        if pixels.depths is not None:
            self.channel_strides *= pixels.depths.repeat(pixels.depths)
        count, length = self.table.shape[:2]
        self.spans = np.arange(0, count * length, length)[:, np.newaxis] + (0, length)
        self.regions, self.areas = np.zeros((2, count, 4), np.int64)
        self.areas[:, 2:], self.inputs = self.sizes, np.empty((count, length, 4), np.int64)
        _find_regions(self.table, self.sizes, np.ascontiguousarray(pixels.sizes, np.int64), self.regions, self.inputs)
        pixels.check_limits(self.regions)
        self.working_dtype, self._levels = working_dtype(pixels.dtype), plan.levels()

    def place_levels(self, address_of: Callable[[Array], int]) -> None:
        """Tell the LOOK_UP steps where the back end has their levels."""
        if self._levels is not None:
            self.table[..., LEVELS_AT] += address_of(self._levels) * (self.table[..., OPERATION] == LOOK_UP)

    def addresses(self, starts: Array) -> Array:
        """Where each row's output goes, if the images or volumes of `Rendering.shapes` start at these addresses."""
        rendering = self._rendering
        if (depths := rendering.pixels.depths) is None:
            return starts
        pixel_bytes = rendering.plan.dtype.itemsize * (1 if rendering.channels_first else rendering.plan.channels)
        addresses: Array = starts.repeat(depths) + self._planes * self.sizes.prod(axis=1) * pixel_bytes
        return addresses


def chunks(count: int, nbytes: int, threads: int, together: int = 1) -> list[slice]:
    """Slices for threads to share, of `count` rows that decode to `nbytes` in all.

    A chunk should be large, to hide the Python around it, and yet stay in the cache. It has `together` rows where
    memory allows, and two batches must still have a chunk for every thread.
    """
    most = min(max(together * nbytes // count, _CHUNK_BYTES), 8 * _CHUNK_BYTES)
    chunk_bytes = min(max(2 * nbytes // threads, _CHUNK_BYTES // 8), most)
    size = -(-count // max(round(nbytes / chunk_bytes), 1))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


@inline
def _input_span(step: Array, axis: int, top: float, left: float, bottom: float, right: float) -> tuple[float, float]:
    """The first and last position, along one axis of a WARP's input, that output positions in a rectangle read."""
    per_y, per_x, shift = step[MATRIX + 3 * axis], step[MATRIX + 3 * axis + 1], step[MATRIX + 3 * axis + 2]
    first = min(per_y * top, per_y * bottom) + min(per_x * left, per_x * right) + shift
    last = max(per_y * top, per_y * bottom) + max(per_x * left, per_x * right) + shift
    low, high = step[RECTANGLE + axis] + 0.5, step[RECTANGLE + 2 + axis] - 0.5
    if step[BORDER] >= REFLECT and (first < low or last > high):
        return low, high
    if step[FILTER] > NEAREST:
        reach = FILTER_RADII[int(step[FILTER])] * step[SUPPORT + axis]
        first, last = min(first, high + 0.5), max(last, low - 0.5)
        first, last = math.floor(first - reach + 0.5) + 0.5, math.floor(last + reach + 0.5) - 0.5
    elif step[FILTER] == NEAREST:
        first, last = math.floor(first) + 0.5, math.floor(last) + 0.5
    return min(max(first, low), high), min(max(last, low), high)


@brief
def _find_regions(table: Array, sizes: Array, source_sizes: Array, regions: Array, inputs: Array) -> None:
    """Fill in `regions` and `inputs`, by following each output's rectangle back through its steps."""
    for row in range(len(table)):
        top, left, bottom, right = 0.5, 0.5, sizes[row, 0] - 0.5, sizes[row, 1] - 0.5
        for place in range(table.shape[1] - 1, -1, -1):
            step = table[row, place]
            operation = step[OPERATION]
            if operation == WARP:
                ys, xs = _input_span(step, 0, top, left, bottom, right), _input_span(step, 1, top, left, bottom, right)
                (top, bottom), (left, right) = ys, xs
            elif operation >= FIRST_WITH_MARGIN:
                beyond = math.inf if operation >= FIRST_WITH_STATISTIC else 0.0
                down, across = step[SUPPORT] + beyond, step[SUPPORT + 1] + beyond
                top, bottom = max(top - down, 0.5), min(bottom + down, step[RECTANGLE + 2] - 0.5)
                left, right = max(left - across, 0.5), min(right + across, step[RECTANGLE + 3] - 0.5)
            inputs[row, place, 0], inputs[row, place, 2] = int(top), int(bottom) - int(top) + 1
            inputs[row, place, 1], inputs[row, place, 3] = int(left), int(right) - int(left) + 1
        # Readers trust these, so they are held inside the image whatever the steps say.
        for axis, first, last in ((0, top, bottom), (1, left, right)):
            start = max(min(int(first), source_sizes[row, axis] - 1), 0)
            regions[row, axis] = start
            regions[row, axis + 2] = max(min(int(last) + 1, source_sizes[row, axis]) - start, 1)
