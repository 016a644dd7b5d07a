"""How torch, JAX and TensorFlow take a DLPack array and use their streams. Their CPU builds refuse CUDA arrays."""

from collections.abc import Mapping
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from tests.cuda.emulation import stand_in
from tests.cuda.emulation.machine import DEVICE_COUNT


class Tensor:
    """As in all three, work on it is only queued, and does not keep it alive."""

    def __init__(self, array: Any, stream: Any, device: str = "gpu", dtype: Any = None) -> None:
        self.array, self._stream, self.device, self.dtype = array, stream, device, dtype or array.dtype

    def read(self) -> np.ndarray:
        return self.array.read_on(self._stream.ptr, self.dtype)

    def record_stream(self, stream: Any) -> None:
        """torch ignores it for memory that it did not allocate."""


class _Scalar:
    device = "gpu"

    def __init__(self, stream: Any) -> None:
        self._stream, self._done = stream, stream.record(stand_in.Event(block=True))

    def __add__(self, other: "_Scalar") -> "_Scalar":
        return _Scalar(self._stream)

    def is_ready(self) -> bool:
        return self._done.done

    def block_until_ready(self) -> None:
        stand_in.machine.while_held_up()
        self._done.synchronize()

    numpy = block_until_ready


def torch() -> SimpleNamespace:
    module = SimpleNamespace(stream=stand_in.Stream(non_blocking=True))

    def from_dlpack(source: Any) -> Tensor:
        assert source.__dlpack_device__()[0] == 2
        return Tensor(source.__dlpack__(stream=module.stream.ptr or 1, max_version=(1, 0)).array, module.stream)

    module.from_dlpack = from_dlpack
    return module


def jax(x64: bool = False) -> SimpleNamespace:
    """Without `x64`, it casts 64-bit arrays to 32 bits, whatever their values."""
    compute, arrivals = stand_in.Stream(non_blocking=True), stand_in.Stream(non_blocking=True)

    def canonicalize_dtype(dtype: np.dtype) -> np.dtype:
        return dtype if x64 or dtype.kind not in "iuf" or dtype.itemsize < 8 else np.dtype(f"{dtype.kind}4")

    def from_dlpack(source: Any) -> Tensor:
        array = source.__dlpack__(stream=arrivals.ptr).array
        compute.wait_event(arrivals.record(stand_in.Event()))
        return Tensor(array, compute, dtype=canonicalize_dtype(array.dtype))

    return SimpleNamespace(
        numpy=SimpleNamespace(from_dlpack=from_dlpack),
        dtypes=SimpleNamespace(canonicalize_dtype=canonicalize_dtype),
        device_put=lambda *_, **__: _Scalar(compute),
    )


def tensorflow(visible: Mapping[int, int] | None = None) -> SimpleNamespace:
    """visible: the GPUs that it uses, by CUDA's numbers, and how many logical devices each is split into."""
    compute = stand_in.Stream(non_blocking=True)
    counts = dict.fromkeys(range(DEVICE_COUNT), 1) if visible is None else visible
    logical = [ordinal for ordinal in sorted(counts) for _ in range(counts[ordinal])]

    def from_dlpack(capsule: Any) -> Tensor:
        array, machine = capsule.array, stand_in.machine
        number = array.__dlpack_device__()[1]  # which it takes for its own
        machine.require(number < len(logical), f"TensorFlow has no GPU:{number}")
        machine.buffer_of(array.data.ptr, array.data.ptr + array.nbytes, logical[number])
        return Tensor(array, compute, f"GPU:{number}")

    config = SimpleNamespace(
        list_physical_devices=lambda _kind: list(range(DEVICE_COUNT)),
        get_visible_devices=lambda _kind: list(counts),
        get_logical_device_configuration=lambda gpu: [object()] * counts[gpu] if counts[gpu] > 1 else None,
    )
    return SimpleNamespace(
        config=config,
        experimental=SimpleNamespace(dlpack=SimpleNamespace(from_dlpack=from_dlpack)),
        device=lambda _name: nullcontext(),
        identity=lambda _value: _Scalar(compute),
        convert_to_tensor=lambda values: SimpleNamespace(read=lambda: values, device="CPU:0"),
    )
