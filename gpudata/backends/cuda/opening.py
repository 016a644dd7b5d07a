"""Starting on a GPU: find it, check it once, and make its back end."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gpudata.backends.base import Backend
from gpudata.backends.cuda.availability import Unavailable, check_libraries, find_driver, one_line
from gpudata.runtime.launchers import local_rank
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers
from indexers.errors import warn

T = TypeVar("T")

_WITH_ENGINES = {(8, 0), (9, 0), (10, 0)}  # compute capabilities of the A100 and A30, the H100 and H200, and the B200


def open_gpu(index: int | None, decode: str, workers: Workers, meter: Meter, prefetch: int) -> Backend:
    """Without an `index`, the local rank's GPU; with no rank either, this thread's current one."""
    driver = find_driver()
    if index is not None and index >= driver.device_count:
        raise Unavailable(
            f"there is no cuda:{index}, as this process sees {driver.device_count} GPU(s), from cuda:0 on"
        )
    check_libraries(driver, decode)
    from gpudata.backends.cuda.backend import CudaBackend
    from gpudata.backends.cuda.device import runtime

    if index is None:  # a scheduler may show each rank its own GPU alone
        index = local_rank() % driver.device_count or runtime.getDevice()

    def start() -> Backend:
        try:
            runtime.setDevice(index)
            _check_once(index, decode)
        except Exception as error:
            raise Unavailable(f"cuda:{index} failed its self-check: {one_line(error)}") from error
        return CudaBackend(index, decode, workers, meter, prefetch)

    backend = _in_a_thread(start)
    if decode == "gpu" and _has_engines(index) and (problem := engine_problem(index)):
        warn(f'decode="gpu" cannot use the JPEG engines of cuda:{index}: {problem}', RuntimeWarning)
    return backend


def engine_problem(index: int) -> str | None:
    """Why a GPU's JPEG engines do not decode, or None if they do. nvImageCodec goes on without them in silence."""
    return _in_a_thread(functools.partial(_try_engines, index))


def _in_a_thread(work: Callable[[], T]) -> T:
    """The user's thread keeps its device that way, and device 0 gets no stray context."""
    with ThreadPoolExecutor(1, "gpudata") as thread:
        return thread.submit(work).result()


def _has_engines(index: int) -> bool:
    from gpudata.backends.cuda.device import runtime

    properties = runtime.getDeviceProperties(index)
    return (properties["major"], properties["minor"]) in _WITH_ENGINES


@functools.cache
def _try_engines(index: int) -> str | None:
    from gpudata.backends.cuda.device import runtime

    try:
        runtime.setDevice(index)
        _check_once(index, "engines")
    except RuntimeError:
        if not _has_engines(index):
            return "nvJPEG finds none on this GPU, so it decodes with CUDA kernels and the CPU"
        return (
            "they do not decode, so nvJPEG uses CUDA kernels and the CPU. They need the driver's "
            "libnvcuvid.so.1: in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
        )
    return None


@functools.cache
def _check_once(index: int, decode: str) -> None:
    from gpudata.backends.cuda.selfcheck import self_check

    self_check(index, decode)
