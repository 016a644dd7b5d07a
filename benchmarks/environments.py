"""A virtual environment for each group of peers, since they do not all install side by side."""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

OWN = "gpudata"  # the running interpreter, which has astropy too
OWN_PACKAGES = (
    "gpudata",
    "astropy",
    "h5py",
    "zarr",
    "pyarrow",
    "duckdb",
    "imagecodecs",
    "numba",
    "numpy",
    "simplejpeg",
)
PEER_PACKAGES = {
    "tensorflow": ("tensorflow-cpu", "numpy"),
    "dali": ("nvidia-dali-cuda130", "numpy"),
    "pytorch": ("torch", "torchvision", "webdataset", "datasets", "pillow", "numpy"),
    "loaders": ("tensorpack", "grain", "opencv-python-headless", "simplejpeg", "numpy"),
}


class Failure(Exception):
    """A contestant could not be installed or run. The message goes into the results."""


class Environments:
    def __init__(self, folder: Path, given: Mapping[str, str]) -> None:
        self._folder, self._pythons = folder, {OWN: sys.executable, **given}
        self._failures: dict[str, str] = {}

    def python(self, group: str) -> str:
        """The group's interpreter, installed on first use."""
        if group not in self._pythons and group not in self._failures:
            try:
                self._pythons[group] = _install(self._folder / group, PEER_PACKAGES[group])
            except subprocess.CalledProcessError as error:
                self._failures[group] = f"did not install: {last_line(error.output)}"
        if group in self._failures:
            raise Failure(self._failures[group])
        return self._pythons[group]


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2].strip() or "no message"


def _install(folder: Path, packages: tuple[str, ...]) -> str:
    python, receipt = str(folder / "bin" / "python"), folder / "installed.txt"
    if not receipt.exists() or receipt.read_text().split() != list(packages):
        print(f"Installing {', '.join(packages)} into {folder}", file=sys.stderr)
        for command in [sys.executable, "-m", "venv", str(folder)], [python, "-m", "pip", "install", *packages]:
            subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        receipt.write_text("\n".join(packages))
    return python
