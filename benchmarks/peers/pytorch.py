# mypy: disable-error-code="import-not-found"
"""PyTorch's DataLoader with Pillow. Workers send uint8 and the main process normalises, which is the faster way."""

import io
from typing import Any

import torch
from PIL import Image
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

from benchmarks import workloads as w
from benchmarks.peers.pictures import Jpegs, central_box
from benchmarks.workloads import Batches, Folders

_MEAN, _SCALE = torch.tensor(w.MEAN).view(3, 1, 1), 1 / torch.tensor(w.STD).view(3, 1, 1)


class _Pictures:
    def __init__(self, jpegs: Any, train: bool) -> None:
        self._jpegs, self._train = jpegs, train
        self._crop, self._flip = v2.RandomResizedCrop(w.SIDE, w.AREAS, w.ASPECTS), v2.RandomHorizontalFlip()

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transformed(*self._jpegs[index])

    def transformed(self, jpeg: bytes, label: int) -> tuple[torch.Tensor, int]:
        image: Image.Image = Image.open(io.BytesIO(jpeg))
        if image.mode != "RGB":
            image = image.convert("RGB")
        if self._train:
            image = self._flip(self._crop(image))
        else:
            image = v2.functional.resized_crop(image, *central_box(image.height, image.width), [w.SIDE, w.SIDE])
        return v2.functional.pil_to_tensor(image).contiguous(), label


def pictures(folders: Folders, train: bool) -> Batches:
    jpegs = Jpegs(folders)
    return _with_labels(_loader(_Pictures(jpegs, train), w.PICTURE_BATCH, len(jpegs)))


class _Rows:
    """Pictures stay bytes until Pillow gets them, which spares the turning and copying that `datasets` would do."""

    def __init__(self, folders: Folders) -> None:
        import datasets

        rows = datasets.Dataset.from_parquet(folders.files(f"{w.PARQUET}/*"), cache_dir=str(folders.scratch))
        self.rows = rows.cast_column("image", datasets.Image(decode=False))

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        row = self.rows[index]
        return row["image"]["bytes"], row["label"]


def hugging_face(folders: Folders) -> Batches:
    """`datasets` first copies the Parquet files into Arrow files, which it maps. That is not timed."""
    jpegs = _Rows(folders)
    return _with_labels(_loader(_Pictures(jpegs, train=True), w.PICTURE_BATCH, len(jpegs.rows)))


def web_dataset(folders: Folders) -> Batches:
    """Its workers make the batches, as its guide advises. It shuffles shards and a buffer, and not fully."""
    import webdataset

    pictures = _Pictures(None, train=True)
    shards = webdataset.WebDataset(folders.files(w.TAR_PICTURES), resampled=True, shardshuffle=False)
    samples = shards.shuffle(folders.shuffle_buffer()).map(
        lambda one: pictures.transformed(one["jpg"], int(one["cls"]))
    )
    return _with_labels(_loader(samples.batched(w.PICTURE_BATCH), None))


def _loader(dataset: Any, batch_size: int | None, count: int | None = None, workers: int = w.THREADS) -> Any:
    """A DataLoader that draws among `count` samples without end, or else iterates over the dataset."""
    torch.set_num_threads(1)
    sampler = w.shuffled(count) if count else None
    return torch.utils.data.DataLoader(
        dataset, batch_size, sampler=sampler, num_workers=workers, in_order=False, multiprocessing_context="fork"
    )


def _with_labels(loader: Any) -> Batches:
    for images, labels in loader:
        yield _normalised(images), labels


def _normalised(images: torch.Tensor) -> torch.Tensor:
    return images.float().sub_(_MEAN).mul_(_SCALE)


class _Augmented:
    """torchvision's own decoder and tensor ops, which are faster here than Pillow's."""

    def __init__(self, jpegs: Jpegs) -> None:
        self._jpegs = jpegs
        self._transform = v2.Compose(
            [
                v2.RandomResizedCrop(w.SIDE, w.AREAS, w.ASPECTS),
                v2.RandomHorizontalFlip(),
                v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR),
                v2.RandomErasing(w.ERASING),
            ]
        )

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        jpeg, label = self._jpegs[index]
        image = decode_jpeg(torch.frombuffer(bytearray(jpeg), dtype=torch.uint8), mode="RGB")
        return self._transform(image).contiguous(), label


def augmented(folders: Folders, workers: int = w.THREADS) -> Batches:
    jpegs = Jpegs(folders)
    return _with_labels(_loader(_Augmented(jpegs), w.PICTURE_BATCH, len(jpegs), workers))


class _Views:
    def __init__(self, jpegs: Jpegs) -> None:
        tail = [
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(*w.JITTER)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(*w.BLUR)], 0.5),
            v2.PILToTensor(),
        ]
        self._jpegs = jpegs
        self._kinds = [
            (count, v2.Compose([v2.RandomResizedCrop(side, areas), *tail])) for count, side, areas in w.VIEWS.values()
        ]

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        image = Image.open(io.BytesIO(self._jpegs[index][0])).convert("RGB")
        return [torch.stack([transform(image) for _ in range(count)]) for count, transform in self._kinds]


def views(folders: Folders, workers: int = w.THREADS) -> Batches:
    jpegs = Jpegs(folders)
    for batch in _loader(_Views(jpegs), w.VIEWS_BATCH, len(jpegs), workers):
        yield list(map(_normalised, batch))
