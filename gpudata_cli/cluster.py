"""The flag --scheduler."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import click

from gpudata.runtime import cluster


def scheduler_option(function: Callable[..., None]) -> Callable[..., None]:
    """Add --scheduler ADDRESS. The function gets `executor`, which is None without it."""

    @click.option("--scheduler", metavar="ADDRESS", help="Run on a Dask cluster: tcp://HOST:PORT or a scheduler file.")
    @functools.wraps(function)
    def with_executor(scheduler: str | None, **arguments: Any) -> None:
        if scheduler == "":  # as an unset variable gives; Dask would start a cluster of its own
            raise click.BadParameter("it is empty: give an address such as tcp://HOST:8786.", param_hint="--scheduler")
        with nullcontext() if scheduler is None else cluster.connect(scheduler) as executor:
            function(executor=executor, **arguments)

    return with_executor
