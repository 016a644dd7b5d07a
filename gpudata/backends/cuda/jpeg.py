"""Decoding regions of JPEGs on the GPU with our own kernels, from seek points."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cupy
import numpy as np

from gpudata.backends.cuda.device import Device, runtime
from gpudata.backends.cuda.fetching import BY_CPU, BY_KERNELS, DECODERS, JPEG_ON_CPU, Decoder, joined
from gpudata.backends.cuda.jpeg_tasks import BLOCK_BYTES, QUICK_BITS, TABLE_BYTES, CheckedJpegs, Needs, checked, place
from gpudata.backends.cuda.memory import Slot, Stack
from gpudata.backends.cuda.schedule import DECODE, Schedule
from gpudata.runtime.meter import Meter
from indexers.base.arena import Array, Bytes
from indexers.base.jit import routine
from indexers.codecs.jpeg.decoder import Strings
from indexers.codecs.raw_kernels import copy
from indexers.contract import ADDRESS

if TYPE_CHECKING:
    from gpudata.backends.cuda.nvjpeg import LibraryDecoder

_WARP = 32  # a block of runs: a batch has so few that larger blocks would leave multiprocessors idle
_MOST_TURNS = 16  # of a thread in the largest picture of a batch


class KernelDecoder:
    """The kernels of jpeg.cu, on a stream of their own, since the compute stream may be waiting for the user's work.

    Batches take turns on it, and so share the memory for tables and coefficients.

    library: it is offered what the kernels leave.
    """

    def __init__(self, device: Device, meter: Meter, library: "LibraryDecoder | None") -> None:
        self._device, self._meter, self._library = device, meter, library
        self._stream, self._memory = cupy.cuda.Stream(non_blocking=True), Stack(device, pinned=False)

    def decode(self, schedule: Schedule, parts: Sequence[CheckedJpegs]) -> Array:
        """Rasters of all the parts' regions, on the device, with an address of 0 for each that was not decoded."""
        rasters = self._from_points(schedule.slot, parts)
        self._count(parts, rasters[:, ADDRESS])
        if self._library and (left := rasters[:, ADDRESS] == 0).any():
            rasters[left] = self._library.decode(schedule, [one.part for one in parts], left)[left]
        return rasters

    def _from_points(self, slot: Slot, parts: Sequence[CheckedJpegs]) -> Array:
        for part, tasks in parts:
            if (entries := part.blobs.seek_points) and np.count_nonzero(tasks["runs"]):
                tasks["address"] = _sent(part.blobs, part.rows, tasks["nbytes"], slot)
                tasks["entry_address"] = _sent(entries, part.rows, tasks["entry_bytes"], slot)
        tasks, channels = joined([one.tasks for one in parts]), parts[0].part.channels
        rasters, needs = place(tasks, channels)
        if not needs.pictures:
            return rasters
        out, flags = slot.scratch(needs.pixel_bytes), slot.take(len(tasks))
        flags[:] = tasks["runs"] == 0
        self._run(slot, tasks, needs, channels, out, flags)
        rasters[:, ADDRESS] = np.where(flags, 0, rasters[:, ADDRESS] + out)
        return rasters

    def _run(self, slot: Slot, tasks: Array, needs: Needs, channels: int, out: int, flags: Bytes) -> None:
        """Decode, and wait for the flags: only the kernels can tell that values overflow, which needs libjpeg."""
        device, stream, count = self._device, self._stream, len(tasks)
        given, flagged = (slot.send(tasks), count), slot.send(flags)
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

    def _count(self, parts: Sequence[CheckedJpegs], addresses: Array) -> None:
        for part, tasks in parts:
            count, addresses = int(np.count_nonzero(addresses[: len(tasks)])), addresses[len(tasks) :]
            if count and (entries := part.blobs.seek_points):
                entries.tally.add(count, 0)
                self._meter.count(BY_KERNELS, count)


def jpeg_decoder(decode: str, device: Device, meter: Meter, threads: int) -> Decoder:
    """The decoder for a loader's `decode`, or for "nvimgcodec" or "engines": that library alone, or its hardware."""
    if decode == "cpu":
        return DECODERS["jpeg"]
    if decode == "auto":
        return Decoder(KernelDecoder(device, meter, None).decode, (BY_CPU,), checked)
    from gpudata.backends.cuda.nvjpeg import LibraryDecoder

    library = LibraryDecoder(device, meter, threads, engines_only=decode == "engines")
    if decode == "gpu":
        return Decoder(KernelDecoder(device, meter, library).decode, (BY_CPU, JPEG_ON_CPU), checked)
    return Decoder(library.decode, (BY_CPU, JPEG_ON_CPU))


def _sent(strings: Strings, rows: Array, sizes: Array, slot: Slot) -> Array:
    """The addresses that some strings have on the device after the next upload. Those from elsewhere are copied in."""
    starts = strings.starts[rows]
    if address := slot.inbox.send(strings.data):
        return np.asarray(address + starts)
    out, places = slot.take(int(sizes.sum())), sizes.cumsum() - sizes
    _gather(strings.data, starts, np.ascontiguousarray(sizes), out, places)
    return np.asarray(slot.send(out) + places)


@routine
def _gather(data: Bytes, starts: Array, sizes: Array, out: Bytes, places: Array) -> None:
    for k in range(len(starts)):
        if sizes[k]:
            copy(data, starts[k], out, places[k], sizes[k])
