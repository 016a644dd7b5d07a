"""The real nvImageCodec, on its CPU back end. What it decodes reaches the device when the stream comes to it."""

import threading

import numpy as np

from tests.cuda.emulation import stand_in
from tests.cuda.emulation.machine import bytes_at


class Codec:
    """refuses: says by its shape whether a region is one that the GPU will not decode."""

    def __init__(self):
        from nvidia import nvimgcodec

        self._real, self.refuses = nvimgcodec, lambda shape: False

    def __getattr__(self, name):
        return getattr(self._real, name)

    def as_images(self, sources, cuda_stream=0):
        interfaces = [source.__cuda_array_interface__ for source in sources]
        stand_in.machine.require({one["stream"] for one in interfaces} == {cuda_stream}, "each image would synchronise")
        hosts = [np.zeros(one["shape"], one["typestr"]) for one in interfaces]
        images = self._real.as_images(hosts, cuda_stream=0)
        return list(zip(images, hosts, [one["data"][0] for one in interfaces], strict=True))

    def Decoder(self, device_id, max_num_cpu_threads, backends, options):
        real = self._real
        stand_in.machine.require(device_id == stand_in.machine.device, "the decoder is for another device")
        kinds = {backend.backend_kind for backend in backends}
        stand_in.machine.require(kinds and real.BackendKind.CPU_ONLY not in kinds, "it could fall back unannounced")
        on_cpu = [real.Backend(real.BackendKind.CPU_ONLY)]
        same = {"max_num_cpu_threads": max_num_cpu_threads, "options": options}
        return _Decoder(self, real.Decoder(device_id=real.NVIMGCODEC_DEVICE_CPU_ONLY, backends=on_cpu, **same))


class _Decoder:
    def __init__(self, codec, real):
        self._codec, self._real, self._busy = codec, real, threading.Lock()

    def decode(self, srcs, *, images, params, cuda_stream):
        machine = stand_in.machine
        machine.require(self._busy.acquire(blocking=False), "two threads are in one decoder")
        results = self._real.decode(srcs, images=[image for image, _, _ in images], params=params, cuda_stream=0)
        self._busy.release()
        results = [
            None if self._codec.refuses(host.shape) else one for one, (_, host, _) in zip(results, images, strict=True)
        ]
        decoded = [(host, address) for one, (_, host, address) in zip(results, images, strict=True) if one is not None]

        def run():
            for host, address in decoded:
                machine.buffer_of(address, address + host.nbytes, queue.device)
                bytes_at(address, host.nbytes)[:] = host.ravel()
            return [(address, address + host.nbytes, True) for host, address in decoded]

        with machine.lock:
            machine.enqueue("nvImageCodec", queue := machine.queue(cuda_stream), run)
        return results
