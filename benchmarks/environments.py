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
    "spdl": ("spdl", "opencv-python-headless", "simplejpeg", "numpy"),
    "ffcv": ("ffcv", "numba", "numpy"),
}
_LENDERS = {"ffcv": "pytorch"}  # whose packages a group sees beside its own, so that torch is installed only once
_SYSTEM_NEEDS = {"ffcv": "a C++ compiler, pkg-config, libopencv-dev and libturbojpeg0-dev"}
_PRINT_SITE = "import sysconfig; print(sysconfig.get_path('purelib'))"


class Failure(Exception):
    """A contestant could not be installed or run. The message goes into the results."""


class Environments:
    def __init__(self, folder: Path, given: Mapping[str, str]) -> None:
        self._folder, self._pythons = folder, {OWN: sys.executable, **given}
        self._failures: dict[str, str] = {}

    def python(self, group: str) -> str:
        """The group's interpreter, installed on first use."""
        if group not in self._pythons and group not in self._failures:
            lender = self.python(_LENDERS[group]) if group in _LENDERS else None
            try:
                self._pythons[group] = _install(self._folder / group, PEER_PACKAGES[group], lender)
            except subprocess.CalledProcessError as error:
                needs = f" (it needs {_SYSTEM_NEEDS[group]})" if group in _SYSTEM_NEEDS else ""
                self._failures[group] = f"did not install{needs}: {last_line(error.output)}"
        if group in self._failures:
            raise Failure(self._failures[group])
        return self._pythons[group]


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2].strip() or "no message"


def _install(folder: Path, packages: tuple[str, ...], lender: str | None) -> str:
    python, receipt = str(folder / "bin" / "python"), folder / "installed.txt"
    if not receipt.exists() or receipt.read_text().split() != list(packages):
        print(f"Installing {', '.join(packages)} into {folder}", file=sys.stderr)
        _run(sys.executable, "-m", "venv", str(folder))
        if lender:
            Path(_run(python, "-c", _PRINT_SITE).strip(), "lent.pth").write_text(_run(lender, "-c", _PRINT_SITE))
        _run(python, "-m", "pip", "install", *packages)
        receipt.write_text("\n".join(packages))
    return python


def _run(*command: str) -> str:
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
