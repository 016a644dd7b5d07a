"""How torch, JAX and TensorFlow take a DLPack array and use their streams. Their CPU builds refuse CUDA arrays."""

from contextlib import nullcontext
from types import SimpleNamespace

from tests.cuda.emulation import stand_in


class Tensor:
    """As in all three, work on it is only queued, and does not keep it alive."""

    device = "gpu"

    def __init__(self, array, stream):
        self.array, self._stream = array, stream

    def read(self):
        return self.array.read_on(self._stream.ptr)


class _Scalar:
    device = "gpu"

    def __init__(self, stream):
        self._stream, self._done = stream, stream.record(stand_in.Event(block=True))

    def __add__(self, other):
        return _Scalar(self._stream)

    def block_until_ready(self):
        self._done.synchronize()

    numpy = block_until_ready


def torch():
    module = SimpleNamespace(stream=stand_in.Stream(non_blocking=True))

    def from_dlpack(source):
        assert source.__dlpack_device__()[0] == 2
        return Tensor(source.__dlpack__(stream=module.stream.ptr or 1, max_version=(1, 0)).array, module.stream)

    module.from_dlpack = from_dlpack
    return module


def jax():
    compute, arrivals = stand_in.Stream(non_blocking=True), stand_in.Stream(non_blocking=True)

    def from_dlpack(source):
        array = source.__dlpack__(stream=arrivals.ptr).array
        compute.wait_event(arrivals.record(stand_in.Event()))
        return Tensor(array, compute)

    return SimpleNamespace(numpy=SimpleNamespace(from_dlpack=from_dlpack), device_put=lambda *_: _Scalar(compute))


def tensorflow():
    compute = stand_in.Stream(non_blocking=True)
    dlpack = SimpleNamespace(from_dlpack=lambda capsule: Tensor(capsule.array, compute))
    return SimpleNamespace(
        experimental=SimpleNamespace(dlpack=dlpack),
        device=lambda _name: nullcontext(),
        identity=lambda _value: _Scalar(compute),
        convert_to_tensor=lambda values: SimpleNamespace(read=lambda: values),
    )
