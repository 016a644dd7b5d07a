"""One pass over one image field of a batch: which kernels run, and on what tables."""

from typing import Any, NamedTuple

import numpy as np

from gpudata.backends.base import Rendering
from gpudata.backends.cpu.conversion import DTYPE_NAMES
from gpudata.backends.cuda.fetching import dense_views
from gpudata.backends.cuda.schedule import Schedule
from gpudata.backends.cuda.sources import LANES, SUMS, THREADS, TILE_HEIGHT, TILE_WIDTH
from gpudata.backends.cuda.stored import scratch_for
from gpudata.backends.program import Program
from indexers.arena import Array

C_NAMES = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}
_FILTERED = {
    np.dtype(np.uint8): "u8, float, float",
    np.dtype(np.float32): "float, float, double",
    np.dtype(np.float64): "double, double, double",
}


class Side(NamedTuple):
    """The images that a launch reads or writes. `boxes` has the (top, left, height, width) that each one covers."""

    places: Array  # views to read, or addresses to write to
    boxes: Array
    dtype: np.dtype[Any]
    channels: int

    @property
    def format(self) -> tuple[int, int, int]:
        return DTYPE_NAMES.index(self.dtype.name), self.dtype.itemsize, self.channels


class Renderer:
    def __init__(self, schedule: Schedule, rendering: Rendering, program: Program) -> None:
        self._schedule, self._rendering, self._program = schedule, rendering, program
        self._table = schedule.slot.send(program.table)
        self._count, self._step_count, self._columns = program.table.shape

    def set_mean_grey(self, views: Array, frames: Array) -> None:
        """For the CONTRAST steps, from views of whole images."""
        schedule, slot, pixels, count = self._schedule, self._schedule.slot, self._rendering.pixels, self._count
        sums = slot.scratch(8 * SUMS * count)
        args = (slot.send(views), slot.send(frames), count, pixels.channels, sums)
        schedule.launch(f"sum_grey<{C_NAMES[pixels.dtype]}>", SUMS, count, *args)
        schedule.launch("set_mean_grey", count, 1, sums, count, self._table, self._step_count, self._columns)

    def render(self, views: Array, addresses: Array) -> None:
        pixels, plan, program = self._rendering.pixels, self._rendering.plan, self._program
        source = Side(views, program.regions, pixels.dtype, pixels.channels)
        out = Side(addresses, frames_of(program.sizes), plan.dtype, plan.channels)
        exact, first = f"Exact<{C_NAMES[program.working_dtype]}>", self._rendering.channels_first
        if plan.only_copies and (plan.dtype, plan.channels) == (pixels.dtype, pixels.channels):
            args = (self._table, self._columns, plan.channels, int(first))
            self._launch(f"copy<u{8 * plan.dtype.itemsize}>", source, out, plan.channels, *args)
        elif program.resampler is None:
            self._run_steps(exact, range(self._step_count), source, out, first)
        else:
            if program.resampler or pixels.dtype not in _FILTERED:
                source = self._prepared(exact, range(program.resampler), source)
            steps = range(program.resampler, self._step_count)
            self._run_steps(f"Filtered<{_FILTERED[source.dtype]}>", steps, source, out, first)

    def _prepared(self, sampler: str, steps: range, source: Side) -> Side:
        """Run the steps before the filter once for each pixel that it weighs, into scratch memory."""
        boxes, dtype = self._program.weighed, self._program.working_dtype
        channels = self._rendering.plan.working_channels
        addresses = scratch_for(self._schedule, boxes[:, 2] * boxes[:, 3] * (channels * dtype.itemsize))
        self._run_steps(sampler, steps, source, Side(addresses, boxes, dtype, channels), channels_first=True)
        return Side(dense_views(addresses, boxes[:, 2:], channels, channels_first=True), boxes, dtype, channels)

    def _run_steps(self, sampler: str, steps: range, source: Side, out: Side, channels_first: bool) -> None:
        channels, columns = self._rendering.plan.working_channels, self._columns
        table = (self._table + 8 * steps.start * columns, self._step_count * columns, len(steps), columns)
        args = (*table, *source.format, channels, *out.format, int(channels_first))
        self._launch(f"render<{sampler}>", source, out, channels, *args)

    def _launch(self, name: str, source: Side, out: Side, channels: int, *args: int) -> None:
        images = np.column_stack((source.places, source.boxes, out.boxes, out.places))
        tiles = int((-(-out.boxes[:, 2:] // (TILE_HEIGHT, TILE_WIDTH))).prod(axis=1).max()) * -(-channels // LANES)
        self._schedule.launch(name, tiles * THREADS, self._count, self._schedule.slot.send(images), self._count, *args)


def frames_of(sizes: Array) -> Array:
    """The boxes that cover whole images."""
    return np.hstack((np.zeros_like(sizes), sizes))
