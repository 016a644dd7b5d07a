"""Decoding regions of JPEGs on the GPU with nvImageCodec, for `decode="gpu"` and pictures without seek points.

Its pixels differ from the CPU's by a few levels, and it may pass damage that the CPU would report. It is not given CMYK
pictures, masks, EXIF turns, pictures that are to be reduced, or files that lack their end marker.

The buffers of the JPEG engines are sized from the first batch. Those of nvJPEG's CUDA kernels cannot be sized from
Python, and grow whenever a thread meets its largest picture so far.
"""

import math
import os
import queue
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import cupy
import numpy as np
from nvidia import nvimgcodec

from gpudata.backends.cuda.device import Device
from gpudata.backends.cuda.fetching import BY_LIBRARY, dense_rasters, scratch_for
from gpudata.backends.cuda.schedule import DECODE, Schedule
from gpudata.datasets.columns import cropped
from gpudata.runtime.meter import Meter
from indexers.base.arena import Array, Bytes
from indexers.codecs.pictures.column import JpegPixels
from indexers.codecs.pictures.headers import HEIGHT, WIDTH
from indexers.contract import ADDRESS

_HARDWARE_SHARE = 0.65  # of a batch, where there is a hardware decoder; CUDA kernels decode the rest meanwhile
_LANES = 2  # a call takes the GIL again for each picture, and the other lane keeps the GPU busy meanwhile
_HEADROOM = 1.5  # over the first batch's pixels, for the hardware decoder's buffers
_END_MARKER = (0xFF, 0xD9)
# Without the second, nvJPEG before 13.2 refuses regions of subsampled pictures. `_with_margins` makes it safe.
_UPSAMPLING = ":fancy_upsampling=1 :enable_roi_fancy_upsampling=1"


@dataclass
class _Lane:
    """A decoder and its stream, for one thread at a time. The decoder is made when the first batch shows its sizes."""

    stream: Any
    decoder: Any = None


class LibraryDecoder:
    """nvImageCodec without its CPU back end, so that what the GPU refuses is counted and decoded by ours.

    engines_only: leave out the CUDA kernels too, which shows whether the GPU's JPEG engines work.
    """

    def __init__(self, device: Device, meter: Meter, threads: int, engines_only: bool = False) -> None:
        kinds, backend = nvimgcodec.BackendKind, nvimgcodec.Backend
        self._index, self._meter = device.index, meter
        self._threads = max(min(threads, (os.cpu_count() or 1) - 1), 1)  # it warns unless a core is left over
        self._backends = [backend(kinds.HW_GPU_ONLY, load_hint=1.0 if engines_only else _HARDWARE_SHARE)]
        if not engines_only:
            self._backends += backend(kinds.HYBRID_CPU_GPU), backend(kinds.GPU_ONLY)
        self._params = nvimgcodec.DecodeParams(apply_exif_orientation=False, color_spec=nvimgcodec.ColorSpec.SRGB)
        self._idle: queue.LifoQueue[_Lane] = queue.LifoQueue()
        for _ in range(_LANES):
            self._idle.put(_Lane(cupy.cuda.Stream(non_blocking=True)))

    def decode(self, schedule: Schedule, parts: Sequence[JpegPixels], wanted: Array | None = None) -> Array:
        """Rasters of all the parts' regions, on the device, with an address of 0 for each that was not decoded.

        wanted: whether to try each. By default all are tried.
        """
        regions = np.concatenate([part.regions for part in parts])
        sizes = np.concatenate([part.facts[:, HEIGHT : WIDTH + 1] for part in parts])
        boxes = _with_margins(regions, sizes)
        pictures = [picture for part in parts for picture in _plain_jpegs(part)]
        if wanted is not None:
            pictures = [picture if is_wanted else None for picture, is_wanted in zip(pictures, wanted, strict=True)]
        offered = list(map(_code_stream, pictures, boxes.tolist(), sizes.tolist()))
        tried, addresses = np.flatnonzero([one is not None for one in offered]), np.zeros(len(regions), np.int64)
        if len(tried):
            with self._lane(sizes[tried]) as lane:
                addresses[tried] = self._decode_on(lane, schedule, [offered[k] for k in tried], boxes[tried, 2:])
            self._meter.count(BY_LIBRARY, int(np.count_nonzero(addresses)))
        rasters = cropped(dense_rasters(addresses, boxes[:, 2:], 3, channels_first=False), regions - boxes, 1)
        rasters[addresses == 0, ADDRESS] = 0
        return rasters

    def _decode_on(self, lane: _Lane, schedule: Schedule, sources: list[Any], sizes: Array) -> Array:
        """The address of each source's pixels, or 0."""
        places, stream = scratch_for(schedule, 3 * sizes.prod(axis=1)), lane.stream.ptr
        targets = list(map(_Target, places.tolist(), *sizes.T.tolist(), repeat(stream)))
        images = nvimgcodec.as_images(targets, cuda_stream=stream)
        schedule.slot.in_use += sources, images
        with schedule.slot.timed(DECODE, lane.stream) as decoded:
            results = lane.decoder.decode(sources, images=images, params=self._params, cuda_stream=stream)
        schedule.wait_for(decoded)
        return np.where([result is None for result in results], 0, places)

    @contextmanager
    def _lane(self, sizes: Array) -> Iterator[_Lane]:
        """A lane that no other thread is using. A new decoder gets room for pictures of these sizes."""
        lane = self._idle.get()
        try:
            if lane.decoder is None:
                options = f"{_UPSAMPLING} {_size_hints(sizes)}"
                lane.decoder = nvimgcodec.Decoder(
                    device_id=self._index, max_num_cpu_threads=self._threads, backends=self._backends, options=options
                )
            yield lane
        finally:
            self._idle.put(lane)


class _Target:
    """Device memory for one region. It costs a fraction of what a CuPy array does."""

    __slots__ = ("__cuda_array_interface__",)

    def __init__(self, address: int, height: int, width: int, stream: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (height, width, 3),
            "typestr": "|u1",
            "data": (address, False),
            "strides": None,
            "stream": stream,
            "version": 3,
        }


def _plain_jpegs(part: JpegPixels) -> list[Bytes | None]:
    """The bytes of each picture that the GPU may be given. It would not notice that one is truncated."""
    data, starts = part.blobs.data, part.blobs.starts[part.rows]
    ends = starts + part.blobs.sizes[part.rows]
    whole = (data[ends - 2] == _END_MARKER[0]) & (data[ends - 1] == _END_MARKER[1])
    pictures = zip(starts.tolist(), ends.tolist(), (whole & part.is_plain).tolist(), strict=True)
    return [data[start:end] if plain else None for start, end, plain in pictures]


def _with_margins(regions: Array, sizes: Array) -> Array:
    """The boxes to ask for, since nvJPEG before 13.2 may get a region's outermost pixels wrong.

    They reach at least a pixel further on each side, to a whole chroma sample, but stay inside the picture.
    """
    starts = np.maximum(regions[:, :2] - 1, 0) & ~1
    ends = np.minimum((regions[:, :2] + regions[:, 2:] + 2) & ~1, sizes)
    return np.hstack((starts, ends - starts))


def _size_hints(sizes: Array) -> str:
    """Options that size the hardware decoder's buffers ahead, since regrowing them waits for the whole device.

    They describe a mean picture: a batch of the largest one could take gigabytes.
    """
    side = math.ceil(math.sqrt(_HEADROOM * sizes.prod(axis=1).mean()))
    return f":preallocate_batch_size={len(sizes)} :preallocate_width_hint={side} :preallocate_height_hint={side}"


def _code_stream(data: Bytes | None, box: list[int], size: list[int]) -> Any:
    if data is None:
        return None
    top, left, height, width = box
    try:
        whole = nvimgcodec.CodeStream(data)
        if [height, width] == size:
            return whole
        return whole.get_sub_code_stream(region=nvimgcodec.Region(top, left, top + height, left + width))
    except RuntimeError:  # its parser does not take the header
        return None
