"""Starting on a GPU: find it, check it once, and make its back end."""

import functools
from concurrent.futures import ThreadPoolExecutor

from gpudata.backends.base import Backend
from gpudata.backends.cuda.availability import Unavailable, check_libraries, find_driver, one_line
from gpudata.runtime.launchers import local_rank
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers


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

    with ThreadPoolExecutor(
        1, "gpudata"
    ) as thread:  # the user's thread keeps its device, and device 0 gets no stray context
        return thread.submit(start).result()


@functools.cache
def _check_once(index: int, decode: str) -> None:
    from gpudata.backends.cuda.selfcheck import self_check

    self_check(index, decode)
