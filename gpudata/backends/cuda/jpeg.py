"""Decoding regions of JPEGs on the GPU, with nvImageCodec."""

import os
import threading
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import cupy
import numpy as np
from nvidia import nvimgcodec

from gpudata.backends.cuda.device import Device
from gpudata.backends.cuda.fetching import dense_views
from gpudata.backends.cuda.schedule import DECODE, Schedule
from gpudata.backends.cuda.stored import scratch_for
from indexers.arena import Array, Bytes
from indexers.images.pictures import EncodedPixels

_HARDWARE_SHARE = 0.65  # of a batch, where there is a hardware decoder; CUDA kernels decode the rest meanwhile
_END_MARKER = (0xFF, 0xD9)


class JpegDecoder:
    """It has no CPU back end: what the GPU refuses comes back, to be counted and decoded as with decode="cpu"."""

    def __init__(self, device: Device, threads: int) -> None:
        kinds = nvimgcodec.BackendKind
        threads = max(min(threads, (os.cpu_count() or 1) - 1), 1)  # it warns unless a core is left over
        backends = [
            nvimgcodec.Backend(kinds.HW_GPU_ONLY, load_hint=_HARDWARE_SHARE),
            nvimgcodec.Backend(kinds.HYBRID_CPU_GPU),
            nvimgcodec.Backend(kinds.GPU_ONLY),
        ]
        self._decoder = nvimgcodec.Decoder(
            device_id=device.index, max_num_cpu_threads=threads, backends=backends, options=":fancy_upsampling=1"
        )
        self._params = nvimgcodec.DecodeParams(apply_exif_orientation=False, color_spec=nvimgcodec.ColorSpec.SRGB)
        self._stream, self._lock = cupy.cuda.Stream(non_blocking=True), threading.Lock()

    def decode(self, schedule: Schedule, parts: Sequence[EncodedPixels]) -> Array:
        """Views of all the parts' regions, on the device, with an address of 0 for each that was not decoded."""
        regions, stream = np.concatenate([part.regions for part in parts]), self._stream.ptr
        pictures = [picture for part in parts for picture in _plain_jpegs(part)]
        offered = list(map(_code_stream, pictures, regions.tolist()))
        tried, addresses = np.flatnonzero([one is not None for one in offered]), np.zeros(len(regions), np.int64)
        if len(tried):
            heights, widths = regions[tried, 2:].T
            places = scratch_for(schedule, 3 * heights * widths)
            targets = list(map(_Target, places.tolist(), heights.tolist(), widths.tolist(), repeat(stream)))
            sources, images = [offered[k] for k in tried], nvimgcodec.as_images(targets, cuda_stream=stream)
            schedule.slot.in_use += sources, images
            with self._lock, schedule.slot.timed(DECODE, self._stream) as decoded:  # a decoder is for one thread
                results = self._decoder.decode(sources, images=images, params=self._params, cuda_stream=stream)
            schedule.wait_for(decoded)
            addresses[tried] = places * [result is not None for result in results]
        return dense_views(addresses, regions[:, 2:], 3, channels_first=False)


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


def _plain_jpegs(part: EncodedPixels) -> list[Bytes | None]:
    """The bytes of each picture that the GPU may be given. It would not notice that one is truncated."""
    data, starts = part.blobs.data, part.blobs.starts[part.rows]
    ends = starts + part.blobs.sizes[part.rows]
    whole = (data[ends - 2] == _END_MARKER[0]) & (data[ends - 1] == _END_MARKER[1]) & (not part.mask)
    pictures = zip(starts.tolist(), ends.tolist(), (whole & part.is_upright_jpeg).tolist(), strict=True)
    return [data[start:end] if plain else None for start, end, plain in pictures]


def _code_stream(data: Bytes | None, region: list[int]) -> Any:
    top, left, height, width = region
    try:
        area = nvimgcodec.Region(top, left, top + height, left + width)
        return None if data is None else nvimgcodec.CodeStream(data).get_sub_code_stream(region=area)
    except RuntimeError:  # its parser does not take the header
        return None
