"""Libraries that only some users need, which are installed as extras and imported on use."""

import importlib
import shlex
import sys
from typing import Any

# As in pyproject.toml, which a test holds this to. A checkout that was never installed has no metadata to ask.
LIBRARIES = {
    "cuda12": "cuda-toolkit[cudart,nvrtc]==12.* cupy-cuda12x>=14.2 ml-dtypes nvidia-nvimgcodec-cu12[nvjpeg]>=0.9",
    "cuda13": "cuda-toolkit[cudart,nvrtc]==13.* cupy-cuda13x>=14.2 ml-dtypes nvidia-nvimgcodec-cu13[nvjpeg]>=0.9",
    "dask": "distributed>=2024.8",
    "gcs": "gcsfs>=2025.3",
    "hdf5": "h5py>=3.11 imagecodecs>=2024.9.22",
    "https": "aiohttp>=3.10 fsspec>=2025.3",
    "parquet": "pyarrow>=17",
    "plot": "matplotlib>=3.8.4",
    "s3": "s3fs>=2025.3",
    "tables": "duckdb>=1.2",
    "tiff": "imagecodecs>=2024.9.22",
    "zarr": "imagecodecs>=2024.9.22 zarr>=3.1.2",
}


def how_to_install(extra: str) -> str:
    """A sentence that ends with the command that installs an extra for the Python that is running.

    The command names the libraries, since gpudata is not on PyPI and its name there could be anybody's.
    """
    command = shlex.join([sys.executable, "-m", "pip", "install", *LIBRARIES[extra].split()])
    return f"Install the libraries of gpudata[{extra}]: {command}"


def import_extra(module: str, extra: str, subject: str) -> Any:
    """A module, or an ImportError of one line with the command that installs it. `subject` is like "Parquet files"."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"{subject} need {error.name or module}. {how_to_install(extra)}") from None
