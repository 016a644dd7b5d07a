"""One pass over one image field of a batch: which kernel runs on which rows."""

import math
from typing import Any

import numpy as np

from gpudata.backends.base import Rendering
from gpudata.backends.cpu.conversion import DTYPE_NAMES
from gpudata.backends.cpu.copying import render_copy
from gpudata.backends.cpu.finishing import Pass, finisher
from gpudata.backends.cpu.kernels import render_exact, render_turned, render_upright
from gpudata.backends.program import Program
from gpudata.datasets.held import HeldPixels
from gpudata.plans import steps
from indexers.arena import Arena, Array, address_of
from indexers.arrays.raw import STREAM_BYTES
from indexers.pixels import CHANNEL_STRIDE, COLUMN_STRIDE

_CODES = {np.dtype(name): code for code, name in enumerate(DTYPE_NAMES) if name != "bfloat16"}
_OFF_DIAGONAL = slice(steps.MATRIX + 1, steps.MATRIX + 4, 2)


class Renderer:
    """Writes to `addresses`, one for each row. Threads may render different rows at once."""

    def __init__(self, rendering: Rendering, program: Program, addresses: Array) -> None:
        pixels, plan = rendering.pixels, rendering.plan
        self._program, self._source_dtype = program, pixels.dtype
        self._like = np.empty(0, program.working_dtype)
        areas = np.zeros((len(addresses), 4), np.int64)
        areas[:, 2:] = program.sizes
        fills = any(step.fills for step in plan.steps)
        plain = plan.steps[0].plain and not any(step.rectangle is not None for step in plan.steps[1:])
        self._copies = rendering.only_copies
        common = plan.dtype == np.float32 and not fills and all(step.is_warp or step.is_linear for step in plan.steps)
        common &= program.working_dtype == np.float32
        self._work = Pass(
            program.table,
            program.regions,
            areas,
            addresses,
            0 if self._copies else finisher(program.working_dtype, common),
            _code(pixels.dtype),
            pixels.channels,
            plan.working_channels,
            _code(plan.dtype),
            plan.channels,
            rendering.channels_first,
            len(areas) * math.prod(program.sizes[0].tolist()) * plan.channels * plan.dtype.itemsize >= STREAM_BYTES,
            fills,
            plain,
        )
        slants = program.table[:, program.resampler or 0 :, _OFF_DIAGONAL]
        self._turned: Any = slants.any(axis=(1, 2)) if np.count_nonzero(slants) else np.zeros(len(areas), bool)
        if plan.needs_mean_grey:
            self._set_mean_grey(rendering)

    def render(self, views: Array, rows: Array, arena: Arena) -> None:
        if self._copies:
            render_copy(self._work, views, rows, np.empty(0, f"u{self._source_dtype.itemsize}"))
        elif self._program.resampler is None:
            render_exact(self._work, views, rows, self._like)
        else:
            self._resample(views, rows, arena)

    def _resample(self, views: Array, rows: Array, arena: Arena) -> None:
        work, source_dtype, first = self._work, self._source_dtype, self._program.resampler
        if first or not self._can_weigh(views):
            views, source_dtype = self._prepare(views, rows, arena), self._like.dtype
            table = np.ascontiguousarray(work.table[rows, first:])
            work = work._replace(
                table=table, regions=self._program.weighed[rows], areas=work.areas[rows], addresses=work.addresses[rows]
            )
            turned, rows = self._turned[rows], np.arange(len(rows))
        else:
            turned = self._turned[rows]
        source_like = np.empty(0, source_dtype)
        if not np.count_nonzero(turned):
            render_upright(work, views, rows, source_like, self._like)
            return
        render_turned(work, views[turned], rows[turned], source_like, self._like)
        if not turned.all():
            render_upright(work, views[~turned], rows[~turned], source_like, self._like)

    def _can_weigh(self, views: Array) -> bool:
        channels = self._work.channels
        most = views.max(axis=0)
        side_by_side = most[COLUMN_STRIDE] <= channels + 1 and (channels == 1 or most[CHANNEL_STRIDE] == 1)
        return bool(
            side_by_side
            and channels == self._work.source_channels
            and self._source_dtype in (np.uint8, self._like.dtype)
        )

    def _prepare(self, views: Array, rows: Array, arena: Arena) -> Array:
        """Run the steps before the filter once for each pixel that it weighs, into scratch memory."""
        work, areas = self._work, self._program.weighed[rows]
        nbytes = areas[:, 2] * areas[:, 3] * (work.channels * self._like.itemsize)
        addresses = address_of(arena.take(int(nbytes.sum()))) + nbytes.cumsum() - nbytes
        before = work._replace(
            table=np.ascontiguousarray(work.table[rows, : self._program.resampler]),
            regions=work.regions[rows],
            areas=areas,
            addresses=addresses,
            out_code=_code(self._like.dtype),
            out_channels=work.channels,
            channels_first=False,
            streams=False,
            plain=False,
        )
        render_exact(before, views, np.arange(len(rows)), self._like)
        ones = np.ones_like(addresses)
        return np.column_stack((addresses, areas[:, 3] * work.channels, ones * work.channels, ones))

    def _set_mean_grey(self, rendering: Rendering) -> None:
        """The source is a pass's result, with channels first."""
        assert isinstance(rendering.pixels, HeldPixels)
        images = rendering.pixels.images
        means = (
            images.mean(axis=(2, 3))
            if isinstance(images, np.ndarray)
            else np.array([image.mean(axis=(1, 2)) for image in images])
        )
        greys = (means * steps.GREY_WEIGHTS).sum(axis=1) if means.shape[1] == 3 else means[:, 0]
        table = self._program.table
        rows, places = np.nonzero(table[:, :, steps.OPERATION] == steps.CONTRAST)
        table[rows, places, steps.PAIRS + 1] = greys[rows]


def _code(dtype: np.dtype[np.generic]) -> int:
    return _CODES[dtype] if dtype in _CODES else DTYPE_NAMES.index(dtype.name)
