"""One contestant's process. It reads and answers lines of JSON: first what to be, then how to play each round."""

import importlib
import json
import os
import platform
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import window
from benchmarks.workloads import Batches, Folders


def answers(request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    module, function = request["entry"].split(":")
    folders = Folders(Path(request["data"]), Path(request["scratch"]))
    made = getattr(importlib.import_module(f"benchmarks.{module}"), function)(folders, **request["options"])
    is_loader = isinstance(made, Iterator)
    yield {"versions": _versions(request["packages"]), "batch": _describe(made) if is_loader else None}
    for line in sys.stdin:
        yield window(made, **json.loads(line)) if is_loader else made()


def _describe(batches: Batches) -> dict[str, Any]:
    first = np.asarray(next(batches)[0])
    return {"shape": first.shape, "dtype": str(first.dtype), "mean": float(first.mean()), "std": float(first.std())}


def _versions(packages: list[str]) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):  # a given environment may have it under another name
            versions[package] = metadata.version(package)
    return versions


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a peer prints goes to the log
    try:
        for answer in answers(json.loads(sys.stdin.readline())):
            print(json.dumps(answer), file=replies, flush=True)
    except Exception as error:
        traceback.print_exc()
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=replies, flush=True)
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # workers too, which would outlive a contest that was killed


if __name__ == "__main__":
    main()
