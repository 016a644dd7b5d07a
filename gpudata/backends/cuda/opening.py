"""Starting on a GPU: find it or say what is missing, check it once, and make its back end.

The driver is asked first, since CuPy imports slowly. A GPU that fails its self-check is not used. If only our JPEG
kernels fail theirs, the loader warns and goes on without them.
"""

import ctypes
import functools
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import NamedTuple, TypeVar

from gpudata.backends.base import Backend
from gpudata.runtime.launchers import local_rank
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers
from indexers.base.errors import warn
from indexers.base.extras import how_to_install

_OLDEST_CUDA = 12
_NOT_INITIALISED, _NO_DEVICE = 3, 100  # the driver's codes
_OR_THE_CPU = 'or use device="cpu"'
_WITHOUT_OUR_DECODER = {"cpu": "cpu", "auto": "cpu", "gpu": "nvimgcodec"}  # by `decode`

T = TypeVar("T")

_WITH_ENGINES = {(8, 0), (9, 0), (10, 0)}  # compute capabilities of the A100 and A30, the H100 and H200, and the B200


class UnusableGpu(ValueError):
    """The GPU cannot be used. One line says what is missing and how to get it."""


class NoGpu(UnusableGpu):
    """This process has no GPU at all, which is no reason for `device="auto"` to warn."""


class GpuDriver(NamedTuple):
    cuda: tuple[int, int]  # the newest version that it runs
    device_count: int

    @property
    def install(self) -> str:
        return how_to_install(f"cuda{min(self.cuda[0], 13)}")


def find_driver() -> GpuDriver:
    """The NVIDIA driver, or an UnusableGpu that says what is wrong with it."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        cure = "Install one (in a container, start it with --gpus all)"
        raise NoGpu(f"there is no NVIDIA driver: libcuda.so.1 was not found. {cure}, {_OR_THE_CPU}") from None
    version, count = ctypes.c_int(), ctypes.c_int()
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    if status == _NOT_INITIALISED:
        cause = "the NVIDIA driver did not start (CUDA error 3), as happens in a fork of a process that has used it"
        raise UnusableGpu(f'{cause}. Start processes with "spawn", {_OR_THE_CPU}')
    if status not in (0, _NO_DEVICE):
        raise UnusableGpu(f"the NVIDIA driver did not start (CUDA error {status}). See nvidia-smi, {_OR_THE_CPU}")
    if not count.value:
        raise NoGpu(f"the NVIDIA driver sees no device. Check nvidia-smi and CUDA_VISIBLE_DEVICES, {_OR_THE_CPU}")
    library.cuDriverGetVersion(ctypes.byref(version))
    driver = GpuDriver((version.value // 1000, version.value % 1000 // 10), count.value)
    if driver.cuda[0] < _OLDEST_CUDA:
        raise UnusableGpu(
            f"the NVIDIA driver is for CUDA {driver.cuda[0]}, not {_OLDEST_CUDA}. Update it, {_OR_THE_CPU}"
        )
    return driver


def check_libraries(driver: GpuDriver, decode: str) -> None:
    """Raise UnusableGpu unless CuPy, NVRTC and whatever `decode` needs are there and suit the driver."""
    cupy = _imported("cupy", "CuPy", driver)
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        cause = f"CuPy does not suit this driver, which is for CUDA {driver.cuda[0]} ({one_line(error)})"
        raise UnusableGpu(f"{cause}. Uninstall it first. {driver.install}") from error
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        raise UnusableGpu(f"NVRTC, which compiles the kernels, was not found. {driver.install}") from error
    if decode == "gpu":
        _imported("nvidia.nvimgcodec", 'nvImageCodec, which decode="gpu" needs,', driver)


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


def _imported(module: str, name: str, driver: GpuDriver) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        state = "is not installed" if isinstance(error, ModuleNotFoundError) else f"does not load ({one_line(error)})"
        raise UnusableGpu(f"{name} {state}. {driver.install}") from error


def open_gpu(index: int | None, decode: str, workers: Workers, meter: Meter, prefetch: int) -> Backend:
    """A GPU's back end. Without an `index` it is the local rank's GPU, or else this thread's current one."""
    driver = find_driver()
    if index is not None and index >= driver.device_count:
        raise UnusableGpu(
            f"there is no cuda:{index}, as this process sees {driver.device_count} GPU(s), from cuda:0 on"
        )
    check_libraries(driver, decode)
    from gpudata.backends.cuda.backend import CudaBackend
    from gpudata.backends.cuda.device import runtime

    if index is None:  # a scheduler may show each rank its own GPU alone
        index = local_rank() % driver.device_count or runtime.getDevice()

    def start() -> tuple[Backend, str | None]:
        try:
            runtime.setDevice(index)
            _check_once(index, _WITHOUT_OUR_DECODER[decode])
            problem = None if decode == "cpu" else _try_decoder(index)
        except Exception as error:
            raise UnusableGpu(f"cuda:{index} failed its self-check: {one_line(error)}") from error
        usable = _WITHOUT_OUR_DECODER[decode] if problem else decode
        return CudaBackend(index, usable, workers, meter, prefetch), problem

    backend, problem = _in_a_thread(start)
    if problem:
        instead = "nvImageCodec" if decode == "gpu" else "the CPU"
        warn(f"{instead} will decode JPEG for cuda:{index}, because {problem}", RuntimeWarning)
    if decode == "gpu" and _has_engines(index) and (problem := engine_problem(index)):
        warn(f'decode="gpu" cannot use the JPEG engines of cuda:{index}: {problem}', RuntimeWarning)
    return backend


def decoder_problem(index: int) -> str | None:
    """Why our JPEG kernels cannot be used on a GPU that has passed its self-check, or None if they can."""
    return on_gpu(index, functools.partial(_try_decoder, index))


def engine_problem(index: int) -> str | None:
    """Why a GPU's JPEG engines do not decode, or None if they do. nvImageCodec goes on without them in silence."""
    return on_gpu(index, functools.partial(_try_engines, index))


def on_gpu(index: int, work: Callable[[], T]) -> T:
    """The result of work in a thread whose current device is this one."""
    from gpudata.backends.cuda.device import runtime

    def run() -> T:
        runtime.setDevice(index)
        return work()

    return _in_a_thread(run)


def _in_a_thread(work: Callable[[], T]) -> T:
    """The result of work in a new thread. The user's keeps its device that way, and device 0 gets no stray context."""
    with ThreadPoolExecutor(1, "gpudata") as thread:
        return thread.submit(work).result()


def _has_engines(index: int) -> bool:
    from gpudata.backends.cuda.device import runtime

    properties = runtime.getDeviceProperties(index)
    return (properties["major"], properties["minor"]) in _WITH_ENGINES


@functools.cache
def _try_decoder(index: int) -> str | None:
    from gpudata.backends.cuda.selfcheck import self_check

    try:
        _check_once(index, "auto")
    except Exception as error:
        self_check(index, "cpu")  # a kernel's fault may have ruined the context
        return f"our JPEG kernels failed their self-check: {one_line(error)}"
    return None


@functools.cache
def _try_engines(index: int) -> str | None:
    try:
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
    from gpudata.backends.cuda.selfcheck import check_jpeg_kernels, self_check

    if decode == "auto":
        check_jpeg_kernels(index)
    else:
        self_check(index, decode)
