"""`gpudata doctor`."""

from collections.abc import Iterator
from typing import Any

import click

from gpudata import text
from gpudata_cli import console
from gpudata_cli.command import FAILED, command


@command
def doctor() -> None:
    """Check this machine and this installation: versions, cores, GPUs, and tiny batches on each GPU.

    It exits with 1 if there is a GPU that cannot be used.

    \b
    Example:
      gpudata doctor
    """
    from gpudata.inspecting.diagnosis import diagnose

    record = diagnose()
    console.report(record, _lines(record))
    if not record["healthy"]:
        click.get_current_context().exit(FAILED)


def _lines(record: dict[str, Any]) -> Iterator[str]:
    cpu, cuda = record["cpu"], record["cuda"]
    yield f"System  {record['system']}"
    yield f"CPU     this process may use {cpu['cores']:g} of {text.count(cpu['machine_cores'], 'core')}"
    if cuda["driver"]:
        yield f"Driver  for CUDA {cuda['driver']}"
    if cuda["problem"]:
        yield f"GPU     {cuda['problem']}"
    for one in cuda["devices"]:
        memory = text.size(one["memory_bytes"])
        yield f"{one['device']:7} {one['name']}, {memory}, compute capability {one['compute_capability']}"
        for decode, problem in one["self_check"].items():
            yield f'        decode="{decode}": {problem or "passed its self-check"}'
        yield f"        ops: {one['op_check'] or 'they agree with the CPU'}"
        yield f"        JPEG engines: {one['jpeg_engines'] or 'they decode'}"
    yield ""
    width = max(map(len, record["versions"]))
    yield from (f"{name:{width}}  {version}" for name, version in record["versions"].items())
