# mypy: disable-error-code="import-not-found"
"""FFCV, which reads only its own format. The pictures are converted once, at their full size, and the file is kept."""

import io
from pathlib import Path

import numpy as np
from ffcv.fields import IntField, RGBImageField, decoders
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import NormalizeImage, RandomHorizontalFlip
from ffcv.writer import DatasetWriter
from PIL import Image

from benchmarks import workloads as w
from benchmarks.peers.pictures import Jpegs
from benchmarks.workloads import Batches, Folders

_REPEATS = 1000  # of each picture in an epoch, since FFCV starts a thread and allocates its batches for every epoch
_PAGE_BYTES = 2**26  # a decoded picture must fit in a page


def pictures(folders: Folders, train: bool, stored_as: str) -> Batches:
    """`stored_as` is "jpg" or "raw". A loader for each core uses as much CPU time as this one does."""
    jpegs, path = Jpegs(folders), (folders.data / w.PICTURES).with_name(f"{stored_as}.beton")
    if not path.exists():
        _convert(jpegs, stored_as, path)
    size = w.SIDE, w.SIDE
    if train:
        ops = [decoders.RandomResizedCropRGBImageDecoder(size, w.AREAS, w.ASPECTS), RandomHorizontalFlip()]
    else:
        ops = [decoders.CenterCropRGBImageDecoder(size, w.SIDE / w.RESIZED_SIDE)]
    ops.append(NormalizeImage(np.array(w.MEAN), np.array(w.STD), np.float32))
    loader = Loader(
        str(path),
        w.PICTURE_BATCH,
        num_workers=w.THREADS,
        os_cache=True,
        order=OrderOption.RANDOM,
        indices=np.tile(np.arange(len(jpegs), dtype=np.uint64), _REPEATS),
        pipelines={"image": ops, "label": [decoders.IntDecoder()]},
    )
    while True:
        yield from loader


class _Decoded:
    def __init__(self, jpegs: Jpegs) -> None:
        self._jpegs = jpegs

    def __len__(self) -> int:
        return len(self._jpegs)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        jpeg, label = self._jpegs[index]
        return Image.open(io.BytesIO(jpeg)).convert("RGB"), label


def _convert(jpegs: Jpegs, stored_as: str, path: Path) -> None:
    fields, unfinished = {"image": RGBImageField(stored_as), "label": IntField()}, path.with_suffix(".unfinished")
    DatasetWriter(str(unfinished), fields, _PAGE_BYTES, w.THREADS).from_indexed_dataset(_Decoded(jpegs))
    unfinished.rename(path)
