"""Fast, exact loading, augmentation and conversion of training data.

`open` gives a dataset of files, `Loader` makes batches of it through a list of ops, `bench` finds what limits their
rate, and `export` writes the samples in another format. The names in `__all__` are public, and submodules are not,
except for `gpudata.huggingface`.
"""

import typing as _typing

from gpudata import hints, version
from gpudata.benchmarking.ladder import bench
from gpudata.benchmarking.synthetic import synthetic
from gpudata.datasets.concatenation import concat
from gpudata.datasets.cutouts import cutouts
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import open
from gpudata.datasets.join import join
from gpudata.datasets.memory import arrays
from gpudata.datasets.sources import source
from gpudata.datasets.streams import Stream, stream
from gpudata.datasets.tiles import tiles
from gpudata.datasets.windows import windows
from gpudata.exporting.api import export
from gpudata.fields import Boxes, Field, Image, KeyPoints, Mask, Value
from gpudata.loader import Loader
from gpudata.ops.base import Op
from gpudata.ops.choices import RandomApply, RandomChoice
from gpudata.ops.colour import ColorJitter, Grayscale, RandomErasing, RandomGrayscale
from gpudata.ops.crops import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomDepthFlip,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomRot90,
    RandomVerticalFlip,
)
from gpudata.ops.degrading import GaussianBlur, GaussianNoise, RandomGamma
from gpudata.ops.detection import (
    PadBatch,
    RandomIoUCrop,
    RandomShortestSize,
    RandomZoomOut,
    SanitizeBoundingBoxes,
    ScaleJitter,
)
from gpudata.ops.functions import Map, MapBatch
from gpudata.ops.labels import CutMix, LabelOffset, MixUp, OneHot
from gpudata.ops.policies import AutoAugment, RandAugment, TrivialAugmentWide
from gpudata.ops.presets import preset
from gpudata.ops.resampling import BlockMean, RandomAffine, RandomRotation, Resize
from gpudata.ops.stacking import Stack
from gpudata.ops.tones import (
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from gpudata.ops.values import Asinh, Cast, Clip, DivideBy, ExpandDims, FillNaN, Normalize, Reshape, SignedLog
from gpudata.ops.views import Views
from gpudata.recipes.recipe import Recipe
from indexers.base.errors import DataError, DataWarning

__version__ = version.VERSION

__all__ = [
    "Asinh",
    "AutoAugment",
    "BlockMean",
    "Boxes",
    "Cast",
    "CenterCrop",
    "Clip",
    "ColorJitter",
    "CutMix",
    "DataError",
    "DataWarning",
    "Dataset",
    "DivideBy",
    "ExpandDims",
    "Field",
    "FillNaN",
    "GaussianBlur",
    "GaussianNoise",
    "Grayscale",
    "Image",
    "KeyPoints",
    "LabelOffset",
    "Loader",
    "Map",
    "MapBatch",
    "Mask",
    "MixUp",
    "Normalize",
    "OneHot",
    "Op",
    "Pad",
    "PadBatch",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomCrop",
    "RandomDepthFlip",
    "RandomEqualize",
    "RandomErasing",
    "RandomGamma",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomIoUCrop",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRot90",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Recipe",
    "Reshape",
    "Resize",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "SignedLog",
    "Stack",
    "Stream",
    "TrivialAugmentWide",
    "Value",
    "Views",
    "arrays",
    "bench",
    "concat",
    "cutouts",
    "export",
    "join",
    "open",
    "preset",
    "source",
    "stream",
    "synthetic",
    "tiles",
    "windows",
]

if not _typing.TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> _typing.NoReturn:
        cure = f". {hints.INSTEAD[name]}" if name in hints.INSTEAD else ""
        raise AttributeError(f"module 'gpudata' has no attribute {name!r}{cure}")
