"""Whether there is a GPU to use, and if not, what is missing. The driver is asked first, since CuPy imports slowly."""

import ctypes
import importlib
from types import ModuleType
from typing import NamedTuple

_OLDEST_CUDA = 12
_NOT_INITIALISED, _NO_DEVICE = 3, 100  # the driver's codes
_OR_THE_CPU = 'or use device="cpu"'


class Unavailable(ValueError):
    """The GPU cannot be used. One line says what is missing and how to get it."""


class NoGpu(Unavailable):
    """Nothing is amiss: this process has no GPU."""


class Driver(NamedTuple):
    cuda: tuple[int, int]  # the newest version that it runs
    device_count: int

    @property
    def install(self) -> str:
        return f"pip install 'gpudata[cuda{min(self.cuda[0], 13)}]'"


def find_driver() -> Driver:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        cure = "Install one (in a container, start it with --gpus all)"
        raise NoGpu(f"there is no NVIDIA driver: libcuda.so.1 was not found. {cure}, {_OR_THE_CPU}") from None
    version, count = ctypes.c_int(), ctypes.c_int()
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    if status == _NOT_INITIALISED:
        cause = "the NVIDIA driver did not start (CUDA error 3), as happens in a fork of a process that has used it"
        raise Unavailable(f'{cause}. Start processes with "spawn", {_OR_THE_CPU}')
    if status not in (0, _NO_DEVICE):
        raise Unavailable(f"the NVIDIA driver did not start (CUDA error {status}). See nvidia-smi, {_OR_THE_CPU}")
    if not count.value:
        raise NoGpu(f"the NVIDIA driver sees no device. Check nvidia-smi and CUDA_VISIBLE_DEVICES, {_OR_THE_CPU}")
    library.cuDriverGetVersion(ctypes.byref(version))
    driver = Driver((version.value // 1000, version.value % 1000 // 10), count.value)
    if driver.cuda[0] < _OLDEST_CUDA:
        raise Unavailable(
            f"the NVIDIA driver is for CUDA {driver.cuda[0]}, not {_OLDEST_CUDA}. Update it, {_OR_THE_CPU}"
        )
    return driver


def check_libraries(driver: Driver, decode: str) -> None:
    cupy = _imported("cupy", "CuPy", driver)
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        cause = f"CuPy does not suit this driver, which is for CUDA {driver.cuda[0]} ({one_line(error)})"
        raise Unavailable(f"{cause}. Uninstall it, and run {driver.install}") from error
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        raise Unavailable(f"NVRTC, which compiles the kernels, was not found. Run {driver.install}") from error
    if decode == "gpu":
        _imported("nvidia.nvimgcodec", 'nvImageCodec, which decode="gpu" needs,', driver)


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


def _imported(module: str, name: str, driver: Driver) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        state = "is not installed" if isinstance(error, ModuleNotFoundError) else f"does not load ({one_line(error)})"
        raise Unavailable(f"{name} {state}. Run {driver.install}") from error
