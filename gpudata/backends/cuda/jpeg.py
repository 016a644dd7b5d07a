"""Decoding regions of JPEGs on the GPU with our own kernels, from seek points."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cupy
import numpy as np

from gpudata.backends.cuda.device import Device, runtime
from gpudata.backends.cuda.fetching import BY_CPU, BY_KERNELS, DECODERS, JPEG_ON_CPU, Decoder
from gpudata.backends.cuda.jpeg_tasks import BLOCK_BYTES, QUICK_BITS, TABLE_BYTES, TASK, Needs, Wanted, check, place
from gpudata.backends.cuda.memory import Slot, Stack
from gpudata.backends.cuda.schedule import DECODE, Schedule
from gpudata.runtime.meter import Meter
from indexers.base.arena import Array, Bytes
from indexers.base.jit import routine
from indexers.codecs.jpeg.decoder import Strings
from indexers.codecs.pictures.column import JpegPixels
from indexers.codecs.raw_kernels import copy
from indexers.contract import ADDRESS, Blobs, Entries

if TYPE_CHECKING:
    from gpudata.backends.cuda.nvjpeg import LibraryDecoder

_WARP = 32  # a block of runs: a batch has so few that larger blocks would leave multiprocessors idle
_MOST_TURNS = 16  # of a thread in the largest picture of a batch

_Column = tuple[Blobs, Entries, Array]  # pictures, their seek points, and which of a batch's regions lie in them


class KernelDecoder:
    """The kernels of jpeg.cu, on a stream of their own, since the compute stream may be waiting for the user's work.

    Batches take turns on it, and so share the memory for tables and coefficients.

    library: it is offered what the kernels leave.
    """

    def __init__(self, device: Device, meter: Meter, library: "LibraryDecoder | None") -> None:
        self._device, self._meter, self._library = device, meter, library
        self._stream, self._memory = cupy.cuda.Stream(non_blocking=True), Stack(device, pinned=False)

    def decode(self, schedule: Schedule, parts: Sequence[JpegPixels]) -> Array:
        """Rasters of all the parts' regions, on the device, with an address of 0 for each that was not decoded."""
        slot, channels, columns = schedule.slot, parts[0].channels, _columns_with_points(parts)
        tasks = self._tasks(slot, parts, columns)
        rasters, needs = place(tasks, channels)
        if needs.pictures:
            out, flags = slot.scratch(needs.pixel_bytes), slot.take(len(tasks))
            flags[:] = tasks["runs"] == 0
            self._run(slot, tasks, needs, channels, out, flags)
            rasters[:, ADDRESS] = np.where(flags, 0, rasters[:, ADDRESS] + out)
            for _, entries, chosen in columns:
                entries.tally.add(count := len(chosen) - int(np.count_nonzero(flags[chosen])), 0)
                self._meter.count(BY_KERNELS, count)
        if self._library and (left := rasters[:, ADDRESS] == 0).any():
            rasters[left] = self._library.decode(schedule, parts, left)[left]
        return rasters

    def _tasks(self, slot: Slot, parts: Sequence[JpegPixels], columns: list[_Column]) -> Array:
        """A task for each region, with the addresses that its picture and its entry will have on the device."""
        clock, fields = (
            self._meter.clock(),
            zip(*((part.rows, part.regions, part.facts) for part in parts), strict=True),
        )
        rows, regions, facts = (np.concatenate(arrays, dtype=np.int64) for arrays in fields)
        tasks = np.zeros(len(rows), TASK)
        for blobs, entries, chosen in columns:
            if check(blobs, entries, chosen, Wanted(rows, regions, facts, parts[0].channels), tasks):
                tasks["address"][chosen] = _sent(blobs, rows[chosen], tasks["nbytes"][chosen], slot)
                tasks["entry_address"][chosen] = _sent(entries, rows[chosen], tasks["entry_bytes"][chosen], slot)
        clock.lap("decode")
        return tasks

    def _run(self, slot: Slot, tasks: Array, needs: Needs, channels: int, out: int, flags: Bytes) -> None:
        """Decode, and wait for the flags: only the kernels can tell that values overflow, which needs libjpeg."""
        device, stream, count = self._device, self._stream, len(tasks)
        given, flagged = (slot.send(tasks.view(np.int64)), count), slot.send(flags)
        drawing = max(needs.blocks // needs.pictures, -(-needs.most_blocks // _MOST_TURNS))
        painting = max(needs.strips // needs.pictures, -(-needs.most_strips // _MOST_TURNS))
        with device.launching, stream:
            self._memory.reset()
            tables, blocks = self._memory.address(count * TABLE_BYTES), self._memory.address(needs.blocks * BLOCK_BYTES)
            stream.wait_event(slot.upload())
            with slot.timed(DECODE, stream) as decoded:
                runtime.memsetAsync(blocks, 0, needs.blocks * BLOCK_BYTES, stream.ptr)
                device.launcher("jpeg::build_tables", 4 << QUICK_BITS, count)((*given, tables, flagged))
                device.launcher("jpeg::read_runs", needs.most_runs, count, _WARP)((*given, tables, blocks, flagged))
                device.launcher("jpeg::draw_blocks", drawing, count)((*given, tables, blocks, flagged))
                device.launcher("jpeg::paint", painting, count)((*given, blocks, channels, out))
                slot.download(flags, stream)
        decoded.synchronize()


def jpeg_decoder(decode: str, device: Device, meter: Meter, threads: int) -> Decoder:
    """The decoder for a loader's `decode`, or for "nvimgcodec" or "engines": that library alone, or its hardware."""
    if decode == "cpu":
        return DECODERS["jpeg"]
    if decode == "auto":
        return Decoder(KernelDecoder(device, meter, None).decode, (BY_CPU,))
    from gpudata.backends.cuda.nvjpeg import LibraryDecoder

    library = LibraryDecoder(device, meter, threads, engines_only=decode == "engines")
    if decode == "gpu":
        return Decoder(KernelDecoder(device, meter, library).decode, (BY_CPU, JPEG_ON_CPU))
    return Decoder(library.decode, (BY_CPU, JPEG_ON_CPU))


def _columns_with_points(parts: Sequence[JpegPixels]) -> list[_Column]:
    """The parts of one column are checked in one call, since the Python around each takes the GIL."""
    columns = {id(part.blobs): part.blobs for part in parts}
    keys = np.repeat([id(part.blobs) for part in parts], [len(part.rows) for part in parts])
    return [(one, one.seek_points, np.flatnonzero(keys == key)) for key, one in columns.items() if one.seek_points]


def _sent(strings: Strings, rows: Array, sizes: Array, slot: Slot) -> Array:
    """The addresses that some strings have on the device after the next upload. Those from elsewhere are copied in."""
    starts = strings.starts[rows]
    if address := slot.inbox.send(strings.data):
        return np.asarray(address + starts)
    out, places = slot.take(int(sizes.sum())), sizes.cumsum() - sizes
    _gather(strings.data, starts, sizes, out, places)
    return np.asarray(slot.send(out) + places)


@routine
def _gather(data: Bytes, starts: Array, sizes: Array, out: Bytes, places: Array) -> None:
    for k in range(len(starts)):
        if sizes[k]:
            copy(data, starts[k], out, places[k], sizes[k])
