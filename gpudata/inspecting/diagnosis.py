"""What `gpudata doctor` reports: versions, cores, GPUs and their self-checks, as JSON data."""

import importlib
import os
import platform
import warnings
from importlib import metadata

from gpudata.backends.cuda.opening import (
    NoGpu,
    UnusableGpu,
    check_libraries,
    decoder_problem,
    engine_problem,
    find_driver,
    open_gpu,
)
from gpudata.inspecting.op_check import op_problem
from gpudata.loading.stats import Record
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers
from gpudata.version import VERSION
from indexers.base.tasks import usable_cores

_PACKAGES = ("numpy", "numba", "pillow", "tifffile", "imagecodecs", "simplejpeg", "astropy")
_FRAMEWORKS = ("torch", "jax", "tensorflow", "tensorflow-cpu", "tensorflow-macos", "tf-nightly", "keras")
_REMOTE_PACKAGES = ("fsspec", "s3fs", "gcsfs", "aiohttp", "distributed")
_CUDA_PACKAGES = ("cupy", "nvidia-cuda-nvrtc", "nvidia-nvimgcodec", "nvidia-nvjpeg")  # each with any suffix


def diagnose() -> Record:
    """The report. A machine without a GPU is healthy, and one whose GPU cannot be used is not."""
    cuda, healthy = _cuda()
    return {
        "healthy": healthy,
        "system": platform.platform(),
        "versions": {"python": platform.python_version(), "gpudata": VERSION, **_versions()},
        "cpu": {"cores": usable_cores(), "machine_cores": os.cpu_count()},
        "cuda": cuda,
    }


def _versions() -> dict[str, str]:
    installed = {(one.name or "").lower().replace("_", "-"): one.version for one in metadata.distributions()}
    for_cuda = sorted(name for name in installed if name.startswith(_CUDA_PACKAGES))
    names = [*_PACKAGES, *_FRAMEWORKS, *_REMOTE_PACKAGES, *for_cuda]
    return {name: installed[name] for name in names if name in installed}


def _cuda() -> tuple[Record, bool]:
    cuda: Record = {"driver": None, "problem": None, "devices": []}
    try:
        driver = find_driver()
        cuda["driver"] = "{}.{}".format(*driver.cuda)
        check_libraries(driver, "cpu")
    except UnusableGpu as error:
        return cuda | {"problem": str(error)}, isinstance(error, NoGpu)
    cuda["devices"] = [_device(index) for index in range(driver.device_count)]
    return cuda, not any(device["op_check"] for device in cuda["devices"])


def _device(index: int) -> Record:
    """The record of one GPU.

    `self_check` has, for each value of `decode`, what went wrong or None. So have `op_check` and `jpeg_engines`.
    """
    properties = importlib.import_module("cupy").cuda.runtime.getDeviceProperties(index)
    checks = {decode: _problem(index, decode) for decode in ("cpu", "auto", "gpu")}
    return {
        "device": f"cuda:{index}",
        "name": properties["name"].decode(),
        "compute_capability": "{major}.{minor}".format(**properties),
        "memory_bytes": properties["totalGlobalMem"],
        "self_check": checks,
        "op_check": "not tried, since the self-check failed" if checks["cpu"] else op_problem(index),
        "jpeg_engines": 'not tried, since decode="gpu" does not work' if checks["gpu"] else engine_problem(index),
    }


def _problem(index: int, decode: str) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # what it warns of is asked for apart
            open_gpu(index, decode, Workers(1), Meter(), 1).close()
    except UnusableGpu as error:
        return str(error)
    return decoder_problem(index) if decode == "auto" else None
