"""Fast, exact loading and augmentation of TFRecord, npy and FITS data."""

from gpudata.datasets.base import Dataset
from gpudata.datasets.concatenation import concat
from gpudata.datasets.files import open
from gpudata.datasets.joining import join
from gpudata.datasets.memory import arrays
from gpudata.datasets.synthetic import synthetic
from gpudata.datasets.windowing import windows
from gpudata.fields import Boxes, Field, Image, Mask, Value
from indexers.errors import DataError, DataWarning

__all__ = [
    "Boxes",
    "DataError",
    "DataWarning",
    "Dataset",
    "Field",
    "Image",
    "Mask",
    "Value",
    "arrays",
    "concat",
    "join",
    "open",
    "synthetic",
    "windows",
]
