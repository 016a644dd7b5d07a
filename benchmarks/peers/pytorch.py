# mypy: disable-error-code="import-not-found"
"""PyTorch's DataLoader with Pillow. Workers send uint8 and the main process normalises, which is the faster way."""

import io

import torch
from PIL import Image
from torchvision.transforms import v2

from benchmarks import workloads as w
from benchmarks.peers.pictures import Jpegs, central_box
from benchmarks.workloads import Batches, Folders


class _Pictures:
    def __init__(self, jpegs: Jpegs, train: bool) -> None:
        self._jpegs, self._train = jpegs, train
        self._crop, self._flip = v2.RandomResizedCrop(w.SIDE, w.AREAS, w.ASPECTS), v2.RandomHorizontalFlip()

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        jpeg, label = self._jpegs[index]
        image: Image.Image = Image.open(io.BytesIO(jpeg))
        if image.mode != "RGB":
            image = image.convert("RGB")
        if self._train:
            image = self._flip(self._crop(image))
        else:
            image = v2.functional.resized_crop(image, *central_box(image.height, image.width), [w.SIDE, w.SIDE])
        return v2.functional.pil_to_tensor(image).contiguous(), label


def pictures(folders: Folders, train: bool) -> Batches:
    torch.set_num_threads(1)
    jpegs = Jpegs(folders)
    mean, scale = torch.tensor(w.MEAN).view(3, 1, 1), 1 / torch.tensor(w.STD).view(3, 1, 1)
    loader = torch.utils.data.DataLoader(
        _Pictures(jpegs, train),
        w.PICTURE_BATCH,
        sampler=w.shuffled(len(jpegs)),
        num_workers=w.THREADS,
        in_order=False,
        multiprocessing_context="fork",
    )
    for images, labels in loader:
        yield images.float().sub_(mean).mul_(scale), labels
