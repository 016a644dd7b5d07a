"""From `device=` to a back end."""

import re

from gpudata.backends.base import Backend
from gpudata.backends.cuda.opening import NoGpu, UnusableGpu, open_gpu
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers
from indexers.base.errors import warn

_DEVICE = re.compile(r"cpu|auto|cuda(?::([0-9]+))?")


def open_backend(device: str, decode: str, host: Backend, workers: Workers, meter: Meter, prefetch: int) -> Backend:
    """The back end for a loader's `device` and `decode`. That is `host` for the CPU, and where "auto" finds no GPU."""
    if not (parts := _DEVICE.fullmatch(device := str(device))):  # a torch.device prints as its name
        raise ValueError(f'device must be "cpu", "cuda", "cuda:N" or "auto", not {device!r}')
    if decode not in ("auto", "cpu", "gpu"):
        raise ValueError(f'decode must be "auto", "cpu" or "gpu", not {decode!r}')
    if device == "cpu":
        if decode == "gpu":
            raise ValueError('decode="gpu" needs device="cuda" or "auto"')
        return host
    try:
        return open_gpu(int(parts[1]) if parts[1] else None, decode, workers, meter, prefetch)
    except UnusableGpu as error:
        if device != "auto":
            raise
        if not isinstance(error, NoGpu):
            warn(f"using the CPU, because {error}", RuntimeWarning)
        return host
