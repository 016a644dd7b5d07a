"""The choice of CPU kernels for one pass over an image field.

- `render_copy` moves bits, for a plan of only crops, flips and quarter turns.
- `render_exact` runs steps without a filter.
- `render_upright` runs a filter under which rows stay rows, and `render_turned` one under any other matrix.

A plan with several stages takes one image after another through all of them, which keeps the image in the cache.
"""

import functools
import math
from typing import Any

import numpy as np

from gpudata.backends.base import Rendering
from gpudata.backends.cpu.conversion import DTYPE_NAMES
from gpudata.backends.cpu.kernels import render_copy, render_exact, render_turned, render_upright
from gpudata.backends.cpu.neighbours import measure, smooth
from gpudata.backends.cpu.pointers import address_for, call_at
from gpudata.backends.cpu.rows import Pass, blank_pass, finisher
from gpudata.backends.program import Program
from gpudata.backends.stages import Stages
from gpudata.plans.steps import LEVELS, MATRIX
from indexers.base.arena import ALIGNMENT, Arena, Array, address_of
from indexers.base.intrinsics import array_at
from indexers.base.jit import kernel
from indexers.codecs.records import STREAM_BYTES
from indexers.contract import ADDRESS, CHANNEL_STRIDE, COLUMN_STRIDE, ROW_STRIDE

_CODES = {np.dtype(name): code for code, name in enumerate(DTYPE_NAMES) if name != "bfloat16"}
_OFF_DIAGONAL = slice(MATRIX + 1, MATRIX + 4, 2)
# Columns of a stage's calls. Each has the address of a function, or 0.
_LOOK, _EXACT, _FILTER = range(3)


class Renderer:
    """Writes each row of a pass to its place among `addresses`. Threads may render different rows at once.

    Plans of one stage go straight to their kernel. They are the commonest, and so compile and prepare the least.
    """

    def __init__(self, rendering: Rendering, program: Program, addresses: Array) -> None:
        pixels, plan, (count, _, columns) = rendering.pixels, rendering.plan, program.table.shape
        self._program, self._source_dtype = program, pixels.dtype
        self._like, self._copies = np.empty(0, program.working_dtype), rendering.only_copies
        program.place_levels(address_of)
        common = not plan.has_seals and plan.dtype == program.working_dtype == np.float32
        common = common and all(step.is_linear or (step.is_warp and not step.fills) for step in plan.steps)
        self._work = Pass(
            program.table.reshape(-1, columns),
            program.spans,
            program.regions,
            program.areas,
            addresses,
            program.channel_strides,
            0 if self._copies else finisher(program.working_dtype, common),
            _code(pixels.dtype),
            pixels.channels,
            plan.working_channels,
            _code(plan.dtype),
            plan.channels,
            rendering.channels_first,
            count * math.prod(program.sizes[0].tolist()) * plan.channels * plan.dtype.itemsize >= STREAM_BYTES,
        )
        self._is_exact = not plan.has_seals and plan.resampler is None
        self._is_upright = not plan.has_seals and plan.resampler == 0
        self._is_upright &= not np.count_nonzero(program.table[..., _OFF_DIAGONAL])
        self._staged: dict[bool, tuple[Pass, Array, Array, int]] = {}

    def render(self, rasters: Array, rows: Array, arena: Arena) -> None:
        if self._copies:
            render_copy(self._work, rasters, rows, np.empty(0, f"u{self._source_dtype.itemsize}"))
        elif self._is_exact:
            render_exact(self._work, rasters, rows, self._like)
        elif (can_weigh := self._can_weigh(rasters)) and self._is_upright:
            render_upright(self._work, rasters, rows, np.empty(0, self._source_dtype), self._like)
        else:
            if can_weigh not in self._staged:
                self._staged[can_weigh] = self._in_stages(can_weigh)
            work, firsts, calls, room = self._staged[can_weigh]
            scratch = arena.take(2 * room).view(self._like.dtype)
            _render_stages(work, firsts, calls, rasters, rows, scratch, _code(self._like.dtype))

    def _can_weigh(self, rasters: Array) -> bool:
        """Whether a filter can take the source as it lies."""
        channels = self._work.channels
        is_taken = channels == self._work.source_channels and self._source_dtype in (np.uint8, self._like.dtype)
        return is_taken and _lie_side_by_side(rasters, channels)

    def _in_stages(self, can_weigh: bool) -> tuple[Pass, Array, Array, int]:
        """The arguments of `_render_stages`: its Pass, `firsts` and `calls`, and the bytes of the largest scratch."""
        stages, real = Stages(self._program), self._like.dtype
        skipped = stages.is_idle & can_weigh
        on_source, calls = np.roll(skipped, 1), np.zeros((len(skipped), 3), np.int64)
        for chosen, column, function, source in (
            (stages.smooths, _LOOK, smooth, real),
            (stages.measures, _LOOK, measure, real),
            (~stages.weighs & ~skipped, _EXACT, render_exact, real),
            (stages.weighs & ~stages.turns & ~on_source, _FILTER, render_upright, real),
            (stages.weighs & stages.turns & ~on_source, _FILTER, render_turned, real),
            (on_source & ~stages.turns, _FILTER, render_upright, self._source_dtype),
            (on_source & stages.turns, _FILTER, render_turned, self._source_dtype),
        ):
            if np.count_nonzero(chosen):
                calls[chosen, column] = _address(function, column, source, real)
        work = self._work._replace(
            spans=stages.spans,
            regions=stages.regions,
            areas=stages.areas,
            addresses=self._work.addresses[stages.rows],
            channel_strides=stages.channel_strides,
        )
        most = (stages.areas[:, 2] * stages.areas[:, 3]).max(initial=0, where=~stages.is_last & ~skipped)
        return work, stages.firsts, calls, -(-int(most) * work.channels * real.itemsize // ALIGNMENT) * ALIGNMENT


def compile_resampler() -> None:
    """Put the resampler of 8-bit pictures into the cache."""
    _address(render_upright, _FILTER, np.dtype(np.uint8), np.dtype(np.float32))


@functools.cache
def _address(function: Any, column: int, source: np.dtype[Any], real: np.dtype[Any]) -> int:
    """The address of a kernel for this column of `calls`, compiled for these dtypes."""
    work, like = blank_pass(), np.empty(0, real)
    if column == _LOOK:
        return address_for(function, work.table, np.empty((0, 0, 0), real), np.empty(0, np.int32))
    source_like = [np.empty(0, source)] if column == _FILTER else []
    return address_for(function, work, work.regions, work.addresses, *source_like, like)


@kernel
def _render_stages(
    work: Pass, firsts: Array, calls: Array, rasters: Array, rows: Array, scratch: Array, scratch_code: int
) -> None:
    """Take one image after another through its stages. They write to the halves of `scratch` by turns."""
    channels, levels = work.channels, np.empty(work.channels * LEVELS, np.int32)
    made, own = np.empty((1, 4), np.int64), np.empty(1, np.int64)
    for k in range(len(rows)):
        raster, code, source_channels = rasters[k : k + 1], work.source_code, work.source_channels
        last = firsts[rows[k] + 1] - 1
        for stage in range(firsts[rows[k]], last + 1):
            if calls[stage, _LOOK]:
                height, width = work.regions[stage, 2], work.regions[stage, 3]
                planes = array_at(raster[0, ADDRESS], channels * height * width, scratch.dtype)
                steps = work.table[work.spans[stage, 0] : work.spans[stage, 1]]
                call_at(calls[stage, _LOOK], (steps, planes.reshape(channels, height, width), levels))
            is_last = stage == last
            planar = work.channels_first if is_last else calls[stage + 1, _FILTER] == 0
            if not is_last:
                work.addresses[stage] = np.int64(scratch.ctypes.data) + stage % 2 * (scratch.nbytes // 2)
            own[0] = stage
            part = Pass(
                work.table,
                work.spans,
                work.regions,
                work.areas,
                work.addresses,
                work.channel_strides,
                work.finisher,
                code,
                source_channels,
                channels,
                work.out_code if is_last else scratch_code,
                work.out_channels if is_last else channels,
                planar,
                work.streams and is_last,
            )
            if calls[stage, _EXACT]:
                call_at(calls[stage, _EXACT], (part, raster, own, scratch))
            elif calls[stage, _FILTER]:
                call_at(calls[stage, _FILTER], (part, raster, own, scratch, scratch))
            else:
                continue
            width, pixel = work.areas[stage, 3], 1 if planar else channels
            made[0, ADDRESS], made[0, ROW_STRIDE], made[0, COLUMN_STRIDE] = work.addresses[stage], width * pixel, pixel
            made[0, CHANNEL_STRIDE] = work.channel_strides[stage] if planar else 1
            raster, code, source_channels = made, scratch_code, channels


def _lie_side_by_side(rasters: Array, channels: int) -> bool:
    """Whether each raster has a pixel's channels together, with at most one more between pixels."""
    widest = rasters.max(axis=0).tolist()
    return bool(widest[COLUMN_STRIDE] <= channels + 1 and (channels == 1 or widest[CHANNEL_STRIDE] == 1))


def _code(dtype: np.dtype[np.generic]) -> int:
    return _CODES[dtype] if dtype in _CODES else DTYPE_NAMES.index(dtype.name)
