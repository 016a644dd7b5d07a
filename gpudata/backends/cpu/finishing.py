"""What every kernel does with a row once it has sampled it: run the value steps, and write.

Kernels call this through a pointer. Linked in, it would be compiled again with each of them, for seconds each time.
"""

import functools
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import cgutils

from gpudata.backends.cpu.conversion import ITEMSIZES, write, write_float32
from gpudata.backends.cpu.values import all_steps, scale_only
from indexers.arena import Array
from indexers.compiled import inline, intrinsic, routine


class Pass(NamedTuple):
    """One pass over a column of images. The arrays have a row for each."""

    table: Array  # the steps
    regions: Array  # (top, left, height, width) of the source that the views show
    areas: Array  # the same for what is to be made of the last step's output
    addresses: Array  # where that goes
    finisher: int
    source_code: int
    source_channels: int
    channels: int
    out_code: int
    out_channels: int
    channels_first: bool
    streams: bool  # whether the output is too large to be still in the cache when it is used
    fills: bool  # whether any step can fill a pixel
    plain: bool  # whether the only geometry is the first step's crops, flips and quarter turns


@functools.cache
def finisher(dtype: np.dtype[Any], common: bool) -> int:
    """For `Pass.finisher`. The `common` one, which only scales, clips and writes float32, compiles much sooner."""
    table, integers, planes = np.empty((0, 0, 0)), np.empty((0, 0), np.int64), np.empty((0, 0), dtype)
    work = Pass(table, integers, integers, integers.ravel(), 0, 0, 0, 0, 0, 0, False, False, False, False)
    signature = tuple(map(numba.typeof, (work, 0, 0, planes, integers.ravel(), planes.ravel())))
    function: Any = _finish_common if common else _finish_any
    function.compile(signature)
    compiled = function.overloads[signature]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@intrinsic
def finish_row(_typing: Any, work: Any, _row: Any, _y: Any, planes: Any, stops: Any, pixels: Any) -> Any:
    """Row `y` of the pass's `row` is in `planes`, but for the fills that `stops` marks. `pixels` is scratch."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        convention = context.call_conv
        address = builder.extract_value(args[0], Pass._fields.index("finisher"))
        callee = builder.inttoptr(address, convention.get_function_type(types.none, signature.args).as_pointer())
        status, _ = convention.call_function(builder, callee, types.none, signature.args, args)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)

    return types.none(work, types.int64, types.int64, planes, stops, pixels), build


@routine
def _finish_common(work: Pass, row: int, y: int, planes: Array, stops: Array, pixels: Array) -> None:
    scale_only(work.table[row], planes, work.channels, work.areas[row, 3])
    for run in range(_arrange(work, row, planes, pixels)):
        values, count, address = _run(work, row, y, run, planes, pixels)
        write_float32(values, count, address, work.streams)


@routine
def _finish_any(work: Pass, row: int, y: int, planes: Array, stops: Array, pixels: Array) -> None:
    area = work.areas[row]
    all_steps(work.table[row], planes, work.channels, area[3], stops, area[0] + y, area[1])
    for run in range(_arrange(work, row, planes, pixels)):
        values, count, address = _run(work, row, y, run, planes, pixels)
        write(values, count, address, work.out_code)


@inline
def _arrange(work: Pass, row: int, planes: Array, pixels: Array) -> int:
    """Put the channels side by side in `pixels` if the output has them so. Gives the count of runs to write."""
    channels, width = work.out_channels, work.areas[row, 3]
    if work.channels_first or channels == 1:
        return channels
    if channels == 3:  # a constant stride lets LLVM use shuffles
        red, green, blue = planes[0], planes[1], planes[2]
        for x in range(width):
            at = np.uint64(3 * x)
            pixels[at], pixels[at + np.uint64(1)], pixels[at + np.uint64(2)] = red[x], green[x], blue[x]
    else:
        for x in range(width):
            for channel in range(channels):
                pixels[x * channels + channel] = planes[channel, x]
    return 1


@inline
def _run(work: Pass, row: int, y: int, run: int, planes: Array, pixels: Array) -> tuple[Array, int, int]:
    """Values that lie together in the output, their count, and their address."""
    planar = work.channels_first or work.out_channels == 1
    count = work.areas[row, 3] * (1 if planar else work.out_channels)
    address = work.addresses[row] + (run * work.areas[row, 2] + y) * count * ITEMSIZES[work.out_code]
    return planes[run] if planar else pixels, count, address
