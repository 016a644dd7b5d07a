# mypy: disable-error-code="import-not-found"
"""ImageNet's training pipeline by the peers that decode on the GPU."""

from itertools import islice
from typing import Any

from benchmarks import workloads as w
from benchmarks.peers.pictures import Jpegs
from benchmarks.workloads import Batches, Folders


def torchvision(folders: Folders, batch_size: int, _threads: int, device: str = "cuda") -> Batches:
    """It decodes a batch in one call, but must crop and resize each picture by itself. Files are read beforehand."""
    import torch
    from torchvision.io import ImageReadMode, decode_jpeg
    from torchvision.transforms import v2

    jpegs = Jpegs(folders)
    files = [torch.frombuffer(bytearray(jpegs[index][0]), dtype=torch.uint8) for index in range(len(jpegs))]
    crop, order = v2.RandomResizedCrop(w.SIDE, w.AREAS, w.ASPECTS), w.shuffled(len(files))
    mean, std = (torch.tensor(figures, device=device).view(3, 1, 1) for figures in (w.MEAN, w.STD))
    while True:
        images = decode_jpeg([files[index] for index in islice(order, batch_size)], ImageReadMode.RGB, device)
        batch, flips = torch.stack([crop(image) for image in images]), torch.rand(batch_size, 1, 1, 1, device=device)
        yield (torch.where(flips < 0.5, batch.flip(-1), batch).float().sub_(mean).div_(std),)


def dali(folders: Folders, batch_size: int, threads: int, device: str = "mixed") -> Batches:
    from nvidia.dali import fn, pipeline_def, types

    from benchmarks.peers.dali import read_example

    def graph() -> Any:
        example = read_example(folders)
        region = fn.decoders.image_random_crop(
            example[w.PICTURE], device=device, random_area=list(w.AREAS), random_aspect_ratio=list(w.ASPECTS)
        )
        resized = fn.resize(region, size=[w.SIDE, w.SIDE], interp_type=types.INTERP_LINEAR)
        return fn.crop_mirror_normalize(resized, mirror=fn.random.coin_flip(), mean=w.MEAN, std=w.STD)

    options = {"num_threads": threads, "device_id": None if device == "cpu" else 0}
    pipeline = pipeline_def(graph, batch_size=batch_size, **options)()
    while True:
        yield pipeline.run()
