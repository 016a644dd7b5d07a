"""Decoding regions of JPEGs on the GPU with our own kernels, from seek points. Their pixels equal the CPU's.

Files are read straight into pinned memory, and cross the bus once. The host parses each header and compares the
picture's checksum with its entry's, so one that has changed or is damaged goes to the CPU, which reports it. Four
launches then decode all regions of a batch, or as many at a time as have 512 MiB of coefficients:

- `build_tables` expands each picture's Huffman tables, with a thread for each entry.
- `read_runs` does the Huffman decoding, unstuffing and restart markers, with a thread for each run from one seek point
  to the next.
- `draw_blocks` does the inverse DCT, at full or reduced size, with a thread for each block of 8x8 values.
- `paint` does upsampling, colour and the EXIF turn, with a thread for each column of 8 pixels.

They flag a picture if a run does not end on its next point, or if its values overflow, which no encoder's do. The CPU
then decodes it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cupy
import numpy as np

from gpudata.backends.cuda.device import Device, runtime
from gpudata.backends.cuda.fetching import BY_CPU, BY_KERNELS, DECODERS, JPEG_ON_CPU, Decoder
from gpudata.backends.cuda.jpeg_tasks import (
    BLOCK_BYTES,
    QUICK_BITS,
    TABLE_BYTES,
    TASK,
    Round,
    check,
    gather,
    place,
)
from gpudata.backends.cuda.memory import Slot, Stack
from gpudata.backends.cuda.schedule import DECODE, Schedule
from gpudata.runtime.meter import Meter
from indexers.base.arena import Array, Bytes
from indexers.codecs.jpeg.decoder import Strings, unpacked
from indexers.codecs.pictures.column import JpegPixels
from indexers.contract import ADDRESS, Blobs, Entries

if TYPE_CHECKING:
    from gpudata.backends.cuda.nvjpeg import LibraryDecoder

_WARP = 32  # a block of runs: a batch has so few that larger blocks would leave multiprocessors idle
_TABLE_THREADS = 4 << QUICK_BITS  # most pictures have four Huffman tables

_Column = tuple[Blobs, Entries, Array]  # pictures, their seek points, and which of a batch's regions lie in them


class KernelDecoder:
    """Runs the kernels of jpeg.cu on their own stream, since the compute stream may be waiting for the user's work.

    Batches take turns on that stream, and so share the memory for tables and coefficients. A `library` is offered the
    pictures that the kernels leave.
    """

    def __init__(self, device: Device, meter: Meter, library: "LibraryDecoder | None") -> None:
        self._device, self._meter, self._library = device, meter, library
        self._stream, self._memory = cupy.cuda.Stream(non_blocking=True), Stack(device, pinned=False)

    def decode(self, schedule: Schedule, parts: Sequence[JpegPixels]) -> Array:
        """Rasters of all the parts' regions, on the device, with an address of 0 for each that was not decoded."""
        slot, channels, columns = schedule.slot, parts[0].channels, _columns_with_points(parts)
        tasks = self._tasks(slot, parts, columns)
        rasters, nbytes, rounds = place(tasks, channels)
        if rounds:
            out, flags = slot.scratch(nbytes), slot.take(len(tasks))
            flags[:] = 0
            self._run(slot, tasks, rounds, channels, out, flags)
            is_done = (tasks["runs"] > 0) & (flags == 0)
            rasters[:, ADDRESS] = np.where(is_done, rasters[:, ADDRESS] + out, 0)
            for _, entries, chosen in columns:
                count = int(np.count_nonzero(is_done[chosen]))
                entries.tally.add(count, 0)
                self._meter.count(BY_KERNELS, count)
        if self._library and (left := rasters[:, ADDRESS] == 0).any():
            rasters[left] = self._library.decode(schedule, parts, left)[left]
        return rasters

    def _tasks(self, slot: Slot, parts: Sequence[JpegPixels], columns: list[_Column]) -> Array:
        """A task for each region, with the addresses that its picture and its entry will have on the device."""
        clock = self._meter.clock()
        fields = zip(*((part.rows, part.regions, part.facts) for part in parts), strict=True)
        wanted = tuple(np.concatenate(arrays, dtype=np.int64) for arrays in fields)
        rows, tasks = wanted[0], np.zeros(len(wanted[0]), TASK)
        for blobs, entries, chosen in columns:
            if check(unpacked(blobs), unpacked(entries), chosen, wanted, parts[0].channels, tasks):
                tasks["address"][chosen] = _sent(blobs, rows[chosen], tasks["nbytes"][chosen], slot)
                tasks["entry_address"][chosen] = _sent(entries, rows[chosen], tasks["entry_bytes"][chosen], slot)
        clock.lap("decode")
        return tasks

    def _run(self, slot: Slot, tasks: Array, rounds: list[Round], channels: int, out: int, flags: Bytes) -> None:
        """Decode, and wait for the flags: only the kernels can tell that values overflow, which needs libjpeg."""
        launcher, stream = self._device.launcher, self._stream
        tasks_at, flags_at = slot.send(tasks.view(np.int64)), slot.send(flags)
        with self._device.launching, stream:
            self._memory.reset()
            tables = self._memory.address(len(tasks) * TABLE_BYTES)
            blocks = self._memory.address(max(one.blocks for one in rounds) * BLOCK_BYTES)
            stream.wait_event(slot.upload())
            with slot.timed(DECODE, stream) as decoded:
                for one in rounds:
                    count, flagged = one.end - one.first, flags_at + one.first
                    given = tasks_at + one.first * TASK.itemsize, count
                    runtime.memsetAsync(blocks, 0, one.blocks * BLOCK_BYTES, stream.ptr)
                    launcher("jpeg::build_tables", _TABLE_THREADS, count)((*given, tables, flagged))
                    launcher("jpeg::read_runs", one.runs, count, _WARP)((*given, tables, blocks, flagged))
                    launcher("jpeg::draw_blocks", one.drawers, count)((*given, tables, blocks, flagged))
                    launcher("jpeg::paint", one.painters, count)((*given, blocks, channels, out))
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
    """The columns of these parts that have seek points. Each is checked in one call, which spares the GIL."""
    columns = {id(part.blobs): part.blobs for part in parts}
    keys = np.repeat([id(part.blobs) for part in parts], [len(part.rows) for part in parts])
    return [(one, one.seek_points, np.flatnonzero(keys == key)) for key, one in columns.items() if one.seek_points]


def _sent(strings: Strings, rows: Array, sizes: Array, slot: Slot) -> Array:
    """The addresses that some strings have on the device after the next upload. Those from elsewhere are copied in."""
    starts = strings.starts[rows]
    if address := slot.inbox.send(strings.data):
        return np.asarray(address + starts)
    out, places = slot.take(int(sizes.sum())), sizes.cumsum() - sizes
    gather(strings.data, starts, sizes, out, places)
    return np.asarray(slot.send(out) + places)
