"""The `gpudata bench` command that does the work of a PyTorch DataLoader over a folder, to compare the two."""

import os
import shlex
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpudata.benchmarking.torchvision_ops import Translation, words_for
from gpudata.datasets import files
from gpudata.datasets.dataset import Dataset
from gpudata.fields import Field
from gpudata.loader import Loader
from gpudata.loading.stats import Record
from gpudata.ops.base import Op
from gpudata.ops.values import Cast
from gpudata.recipes.spelling import op_flags
from indexers.base.errors import DataError
from indexers.base.names import is_side_file

_SHUFFLES = {"SequentialSampler": False, "RandomSampler": True}
_DEEPEST = 8  # datasets within datasets


def counterpart(loader: Any, report: Record) -> Record | None:
    """The `command`, and in words what it does not carry over (`left_out`). None unless the data is such a folder.

    Only the folder's first file is opened, since indexing all of it could take minutes.
    """
    if not _is_a(loader, "torch.", "DataLoader") or not (chain := _down_to_folder(loader.dataset)):
        return None
    folder = chain[-1]
    first = os.path.abspath(folder.samples[0][0])
    with tempfile.TemporaryDirectory() as index_dir, warnings.catch_warnings(action="ignore"):
        try:
            probe = files.open(first, index_dir=index_dir, seek_points=False)
        except (DataError, ImportError):
            return None
        if len(probe) != 1 or is_side_file(os.path.basename(first)):  # the command would take other samples
            return None
        image = next((field for field in probe.fields.values() if field.kind == "image"), None)
        white = 255 if image and image.dtype == np.uint8 else 1
        transforms = [getattr(dataset, "transform", None) for dataset in reversed(chain)]
        translation = Translation(transforms, white, partial(_can_run, probe))

    left_out = [*translation.missing, *_beyond_folder(chain, image), *_beyond_loader(loader)]
    words = ["gpudata", "bench", os.path.abspath(getattr(folder, "split_folder", folder.root))]
    words += _loader_flags(loader, report)
    if image and image.axes == "HWC":
        words += ["--layout", "NCHW"]
    if left_out and not translation.is_sized:  # what is left out may be what gives the samples one size
        words.append("--ragged")
    if step := report["step"]:
        words += ["--step-ms", f"{step['ms'] or 1000 / step['synthetic']['batches_per_s']:.4g}"]
        left_out += [] if step["simulated"] else ["your step, which --step-ms only simulates"]
    ops = translation.ops or ([Cast("uint8")] if white == 255 else [])  # with no op, bench would choose a preset
    return {"command": shlex.join(words + op_flags(ops)), "left_out": list(dict.fromkeys(left_out))}


def _is_a(thing: Any, package: str, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in type(thing).__mro__)


def _down_to_folder(dataset: Any) -> list[Any]:
    """A dataset and those within it, as far as a torchvision DatasetFolder with samples. Empty if there is none."""
    chain = []
    for _ in range(_DEEPEST):
        chain.append(dataset)
        if _is_a(dataset, "torchvision.", "DatasetFolder"):
            return chain if getattr(dataset, "samples", None) else []
        if _is_a(dataset, "torch.", "ConcatDataset"):
            dataset = dataset.datasets[0]
        else:  # a Subset, or a class of the user's that gives one its transform
            dataset = next((one for one in getattr(dataset, "__dict__", {}).values() if _is_dataset(one)), None)
    return []


def _is_dataset(thing: Any) -> bool:
    return _is_a(thing, "torch.", "Dataset")


def _can_run(probe: Dataset, ops: list[Op]) -> bool:
    try:
        Loader(probe, ops, batch_size=1, threads=1).close()
    except (ValueError, TypeError, ImportError, DataError):
        return False
    return True


def _loader_flags(loader: Any, report: Record) -> list[str]:
    sampler = _sampler(loader)
    shuffles = getattr(sampler, "shuffle", _SHUFFLES.get(type(sampler).__name__, True))
    size = getattr(loader.batch_sampler, "batch_size", None) or report["loader"]["batch_size"]
    words = ["--batch-size", str(size), "--shuffle" if shuffles else "--no-shuffle"]
    if getattr(loader.batch_sampler, "drop_last", False):
        words += ["--last-batch", "drop"]
    return [*words, "--threads", str(max(loader.num_workers, 1)), "--device", "cpu", "--framework", "torch"]


def _sampler(loader: Any) -> Any:
    """What chooses the samples: the sampler within torch's BatchSampler, or else the user's own batch sampler."""
    batches = loader.batch_sampler
    return (
        loader.sampler if batches is None else batches.sampler if _is_a(batches, "torch.", "BatchSampler") else batches
    )


def _beyond_loader(loader: Any) -> Iterator[str]:
    if (name := type(_sampler(loader)).__name__) not in _SHUFFLES:
        yield f"the choice of samples by {name}"
    if not _comes_from(loader.collate_fn, "torch."):
        yield f"the collate_fn {words_for(loader.collate_fn)}"


def _beyond_folder(chain: list[Any], image: Field | None) -> Iterator[str]:
    """What the datasets do besides reading the whole folder and applying their `transform`."""
    folder = chain[-1]
    for dataset in chain:
        if not _comes_from(getattr(type(dataset), "__getitem__", None), "torch.", "torchvision."):
            yield f"whatever else {type(dataset).__name__} does to a sample"
        if _is_a(dataset, "torch.", "ConcatDataset") and dataset.datasets[1:]:
            yield "all but the first dataset of the ConcatDataset"
        if _is_a(dataset, "torch.", "Subset"):
            yield f"the Subset, so all {len(folder):,} samples of the folder are read"
    if folder.extensions is None or len(folder.samples) != len(folder.targets):
        yield "your choice among the files, so all in the folder are read"
    if folder.target_transform is not None:
        yield "the target_transform"
    if not _comes_from(folder.loader, "torchvision.", "numpy"):
        yield f"the reading of files by {words_for(folder.loader)}"
    elif image and image.encoded and image.dtype != np.uint8:
        yield f"the conversion of {image.dtype} pictures to 8-bit RGB"


def _comes_from(function: Any, *packages: str) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(packages)
