"""The real nvImageCodec, on its CPU back end, with the ways of its nvJPEG back ends before nvJPEG 13.2.

What it decodes reaches the device when the stream comes to it.
"""

import threading
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tests.cuda.emulation import stand_in
from tests.cuda.emulation.machine import bytes_at


class Codec:
    """refuses: says by its shape whether a region is one that the GPU will not decode.

    has_engines: whether the hardware decoder works. Without it, nvImageCodec goes on with the other back ends.
    during_decode: is called inside each call of a decoder.
    """

    def __init__(self) -> None:
        from nvidia import nvimgcodec

        self._real, self.refuses, self.has_engines = nvimgcodec, lambda shape: False, True
        self.during_decode = lambda: None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def CodeStream(self, data: Any) -> "_CodeStream":
        real = self._real.CodeStream(data)
        subsampled = real.chroma_subsampling not in (self._real.CSS_444, self._real.CSS_GRAY)
        return _CodeStream(real, real.height, real.width, subsampled)

    def as_images(self, sources: list[Any], cuda_stream: int = 0) -> list[Any]:
        interfaces = [source.__cuda_array_interface__ for source in sources]
        stand_in.machine.require({one["stream"] for one in interfaces} == {cuda_stream}, "each image would synchronise")
        hosts = [np.zeros(one["shape"], one["typestr"]) for one in interfaces]
        images = self._real.as_images(hosts, cuda_stream=0)
        return list(zip(images, hosts, [one["data"][0] for one in interfaces], strict=True))

    def Decoder(self, device_id: int, max_num_cpu_threads: int, backends: list[Any], options: str) -> "_Decoder":
        real = self._real
        stand_in.machine.require(device_id == stand_in.machine.device, "the decoder is for another device")
        kinds = {backend.backend_kind for backend in backends}
        stand_in.machine.require(kinds and real.BackendKind.CPU_ONLY not in kinds, "it could fall back unannounced")
        on_cpu = [real.Backend(real.BackendKind.CPU_ONLY)]
        same = {"max_num_cpu_threads": max_num_cpu_threads, "options": options}
        decoder = real.Decoder(device_id=real.NVIMGCODEC_DEVICE_CPU_ONLY, backends=on_cpu, **same)
        return _Decoder(self, decoder, options, works=self.has_engines or kinds != {real.BackendKind.HW_GPU_ONLY})


@dataclass
class _CodeStream:
    real: Any
    height: int
    width: int
    subsampled: bool
    region: Any = None

    def get_sub_code_stream(self, *, region: Any) -> "_CodeStream":
        inside = min(region.start) >= 0 and region.end[0] <= self.height and region.end[1] <= self.width
        stand_in.machine.require(inside, "the region leaves its picture")
        return replace(self, real=self.real.get_sub_code_stream(region=region), region=region)

    @property
    def is_delicate(self) -> bool:
        return self.subsampled and self.region is not None

    def spoil(self, pixels: np.ndarray) -> None:
        """Get the outermost pixels wrong wherever the picture goes on beyond them."""
        (top, left), (bottom, right) = self.region.start, self.region.end
        wrong = np.zeros(pixels.shape[:2], bool)
        wrong[0] |= top > 0
        wrong[-1] |= bottom < self.height
        wrong[:, 0] |= left > 0
        wrong[:, -1] |= right < self.width
        pixels[wrong] ^= 0x80


class _Decoder:
    def __init__(self, codec: Codec, real: Any, options: str, works: bool) -> None:
        self._codec, self._real, self._works, self._busy = codec, real, works, threading.Lock()
        given = Counter({name: int(value) for name, value in (one[1:].split("=") for one in options.split())})
        self._takes_delicate = given["enable_roi_fancy_upsampling"] or not given["fancy_upsampling"]
        self._room = (
            given["preallocate_batch_size"] * given["preallocate_width_hint"] * given["preallocate_height_hint"]
        )

    def decode(self, srcs: list[_CodeStream], *, images: list[Any], params: Any, cuda_stream: int) -> list[Any]:
        machine = stand_in.machine
        machine.require(self._busy.acquire(blocking=False), "two threads are in one decoder")
        self._codec.during_decode()
        self._make_room(sum(source.height * source.width for source in srcs))
        targets = [image for image, _, _ in images]
        results = self._real.decode([source.real for source in srcs], images=targets, params=params, cuda_stream=0)
        self._busy.release()
        decoded = []
        for place, (source, (_, host, address)) in enumerate(zip(srcs, images, strict=True)):
            if not self._works or self._codec.refuses(host.shape) or (source.is_delicate and not self._takes_delicate):
                results[place] = None
            if results[place] is not None:
                if source.is_delicate:
                    source.spoil(host)
                decoded.append((host, address))

        def run() -> list[tuple[int, int, bool]]:
            for host, address in decoded:
                machine.buffer_of(address, address + host.nbytes, queue.device)
                bytes_at(address, host.nbytes)[:] = host.ravel()
            return [(address, address + host.nbytes, True) for host, address in decoded]

        with machine.lock:
            machine.enqueue("nvImageCodec", queue := machine.queue(cuda_stream), run)
        return results

    def _make_room(self, pixels: int) -> None:
        """Its buffers grow by being freed."""
        if pixels > self._room:
            self._room = pixels
            stand_in.machine.calls["free"] += 1
