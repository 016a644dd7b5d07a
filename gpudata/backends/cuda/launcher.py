"""One pass over an image field: which kernels are queued for which rows."""

from typing import Any, NamedTuple

import numpy as np

from gpudata.backends.base import Rendering
from gpudata.backends.cpu.conversion import DTYPE_NAMES
from gpudata.backends.cuda.fetching import dense_rasters, scratch_for
from gpudata.backends.cuda.schedule import Schedule
from gpudata.backends.cuda.sources import LANES, SUMS, THREADS, TILE_HEIGHT, TILE_WIDTH
from gpudata.backends.program import Program
from gpudata.backends.stages import Stages
from gpudata.plans.steps import LEVELS
from indexers.base.arena import Array

C_NAMES = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}
_FILTERED = {
    np.dtype(np.uint8): "u8, float, float",
    np.dtype(np.float32): "float, float, double",
    np.dtype(np.float64): "double, double, double",
}


class _Format(NamedTuple):
    """What the images that a launch reads or writes are made of."""

    dtype: np.dtype[Any]
    channels: int

    @property
    def numbers(self) -> tuple[int, int, int]:
        return DTYPE_NAMES.index(self.dtype.name), self.dtype.itemsize, self.channels


class Launcher:
    """Queues the kernels of a pass. A launch takes those images whose stage at one depth is of one kind."""

    def __init__(self, schedule: Schedule, rendering: Rendering, program: Program) -> None:
        pixels, plan = rendering.pixels, rendering.plan
        self._schedule, self._rendering, self._stages = schedule, rendering, Stages(program)
        self._source, self._out = _Format(pixels.dtype, pixels.channels), _Format(plan.dtype, plan.channels)
        self._scratch = _Format(program.working_dtype, plan.working_channels)
        self._real = C_NAMES[program.working_dtype]
        self._columns, (starts, stops) = program.table.shape[2], self._stages.spans.T
        steps = schedule.slot.send(program.table) + 8 * self._columns * starts
        self._tails = np.column_stack((self._stages.channel_strides, steps, stops - starts))  # of the kernels' `Image`

    def render(self, rasters: Array, addresses: Array) -> None:
        stages, rendering = self._stages, self._rendering
        if rendering.only_copies:
            images = np.column_stack((rasters, stages.regions, stages.areas, addresses, self._tails))
            args = (self._out.channels, int(rendering.channels_first))
            self._launch(f"copy<u{8 * self._out.dtype.itemsize}>", images, stages.areas, self._out.channels, *args)
            return
        skipped = stages.is_idle & (self._source.dtype in _FILTERED)
        on_source = (stages.depths == 0) | np.roll(skipped, 1)
        sources, targets = rasters[stages.rows], addresses[stages.rows]
        if (kept := np.flatnonzero(~stages.is_last & ~skipped)).size:
            targets[kept] = self._room_for(stages.areas[kept])
            sources[kept + 1] = dense_rasters(targets[kept], stages.areas[kept, 2:], self._scratch.channels, True)
        images = np.column_stack((sources, stages.regions, stages.areas, targets, self._tails))
        kinds = 4 * on_source + 2 * stages.weighs + stages.is_last
        for depth in range(stages.depths.max() + 1):
            here = (stages.depths == depth) & ~skipped
            for chosen, look in ((here & stages.smooths, self._smooth), (here & stages.measures, self._measure)):
                if chosen.any():
                    look(images[chosen], stages.regions[chosen])
            for kind in np.unique(kinds[here]).tolist():
                chosen = np.flatnonzero(here & (kinds == kind))
                self._run_steps(images, chosen, self._source if on_source[chosen[0]] else self._scratch)

    def _run_steps(self, images: Array, chosen: Array, source: _Format) -> None:
        """Queue stages that are all of one kind."""
        stages, channels = self._stages, self._scratch.channels
        sampler = f"Filtered<{_FILTERED[source.dtype]}>" if stages.weighs[chosen[0]] else f"Exact<{self._real}>"
        out, first = (self._out, self._rendering.channels_first) if stages.is_last[chosen[0]] else (self._scratch, True)
        args = (self._columns, *source.numbers, channels, *out.numbers, int(first))
        self._launch(f"render<{sampler}>", images[chosen], stages.areas[chosen], channels, *args)

    def _smooth(self, images: Array, regions: Array) -> None:
        slot, channels = self._schedule.slot, self._scratch.channels
        args = (slot.send(images), len(images), slot.send(self._room_for(regions)), channels)
        for down in (0, 1):
            pixels = int(regions[:, 2:].prod(axis=1).max())
            self._schedule.launch(f"smooth<{self._real}>", pixels, len(images), *args, down)

    def _measure(self, images: Array, regions: Array) -> None:
        slot, count, channels = self._schedule.slot, len(images), self._scratch.channels
        levels = slot.send(np.zeros((count, channels, LEVELS), np.int32))
        args = (slot.send(images), count, channels, slot.scratch(16 * SUMS * channels * count), levels)
        self._schedule.launch(f"measure<{self._real}>", SUMS, count, *args)
        self._schedule.launch(f"settle<{self._real}>", count, 1, *args, self._columns)

    def _room_for(self, boxes: Array) -> Array:
        pixel_bytes = self._scratch.channels * self._scratch.dtype.itemsize
        return scratch_for(self._schedule, boxes[:, 2] * boxes[:, 3] * pixel_bytes)

    def _launch(self, name: str, images: Array, areas: Array, channels: int, *args: int) -> None:
        tiles = int((-(-areas[:, 2:] // (TILE_HEIGHT, TILE_WIDTH))).prod(axis=1).max()) * -(-channels // LANES)
        self._schedule.launch(name, tiles * THREADS, len(images), self._schedule.slot.send(images), len(images), *args)
