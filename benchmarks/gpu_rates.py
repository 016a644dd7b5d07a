"""The GPU check's cases that measure the loader alone."""

import importlib.util
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import gpudata as gd
from benchmarks import data, gil, ours
from benchmarks import workloads as w
from benchmarks.workloads import Batches, Folders
from gpudata.benchmarking.defaults import sample_jpegs
from gpudata.loader import engine_of
from indexers.base.background import compile_in_foreground
from indexers.base.tasks import usable_cores

Record = dict[str, Any]

POINTS = {None: "learnt points", True: "found points", False: "no points"}  # by `seek_points`
TARGET_RATE = 40_000  # pictures a second, for decode="auto" with 16 threads on an H100
_MOST_GIL_MS = {"auto": 2, "cpu": 5, "gpu": 5}  # for a batch of 256, by `decode`
_MOST_CPU_MS = 0.12  # for a picture that our kernels decode
_MEAN_CROP = (256, 340, 3)  # of ImageNet's training crops


@dataclass(frozen=True)
class Inputs:
    """What every case is given. `seconds` is the length of one measurement."""

    folders: Folders
    photos: Path | None
    seconds: float
    batch_size: int = 256
    device: str = "cuda"

    def made(self, name: str) -> Path:
        """The folder of a workload's data. The first case that asks makes it, so none waits for another's."""
        if not (self.folders.data / name).exists():
            photos = (self.photos or self._generated_photos()) if name in data.FROM_PHOTOS else None
            data.make([name], self.folders.data, photos)
        return self.folders.data / name

    def opened(self, source: Path, seek_points: bool | None) -> gd.Dataset:
        """Each kind of seek points gets a cache folder of its own, or later cases would use them unasked."""
        return gd.open(source, seek_points=seek_points, index_dir=self.folders.scratch / POINTS[seek_points])

    def picture_loader(self, seek_points: bool | None = None, **options: Any) -> gd.Loader:
        """ImageNet's training pipeline, without end."""
        self.made("imagenet")
        dataset, ops = gd.preset("imagenet-train", self.opened(self.folders.data / w.PICTURES, seek_points))
        dataset = gd.concat([dataset] * math.ceil(self.batch_size / len(dataset)))
        options |= {"shuffle": True, "repeat": True, "last_batch": "drop", "layout": "NCHW"}
        return gd.Loader(dataset, ops, batch_size=self.batch_size, device=self.device, **options)

    def _generated_photos(self) -> Path:
        folder = self.folders.scratch / "photos"
        folder.mkdir(exist_ok=True)
        for number, jpeg in enumerate(sample_jpegs(max(2 * self.batch_size, w.PICTURE_BATCH))):
            (folder / f"{number}.jpg").write_bytes(jpeg)
        return folder


def fused_kernel(batch_size: int) -> Record:
    """Its time by CUDA events, beside that of moving its input and output once at the device's own copying speed."""
    ops = [gd.Resize((w.SIDE, w.SIDE)), gd.RandomHorizontalFlip(), gd.Normalize(w.MEAN, w.STD), gd.Cast("float16")]
    dataset = gd.synthetic(_MEAN_CROP).select(["image"])
    with gd.Loader(dataset, ops, batch_size=batch_size, layout="NCHW", last_batch="drop", device="cuda") as loader:
        times = []
        for _ in range(15):  # one batch at a time, so that no other's copy or launch falls between its events
            before = engine_of(loader).meter.seconds["gpu_augment"]
            engine_of(loader).pipeline.make(engine_of(loader).order.picks(0, 0))
            engine_of(loader).pipeline.device.synchronize()
            times.append(engine_of(loader).meter.seconds["gpu_augment"] - before)
    nbytes = batch_size * (math.prod(_MEAN_CROP) + 2 * 3 * w.SIDE**2)
    taken, floor = float(np.median(times)), nbytes / device_bandwidth()
    return {"ms": 1000 * taken, "floor_ms": 1000 * floor, "times_the_floor": taken / floor, "met": taken <= 3 * floor}


def device_bandwidth(nbytes: int = 1 << 28, repeats: int = 10) -> float:
    """Bytes read and written in a second."""
    cuda = importlib.import_module("cupy").cuda
    stream, (source, target) = cuda.Stream(non_blocking=True), (cuda.Memory(nbytes) for _ in range(2))
    events = []
    for _ in range(repeats + 1):
        cuda.runtime.memcpyAsync(target.ptr, source.ptr, nbytes, cuda.runtime.memcpyDeviceToDevice, stream.ptr)
        events.append(stream.record(cuda.Event(block=True)))
    events[-1].synchronize()
    return float(2 * nbytes * repeats / (cuda.get_elapsed_time(events[0], events[-1]) / 1000))


def arrays(inputs: Inputs, name: str) -> Record:
    """The ladder of `gpudata bench` on joined npy files or a set of FITS files."""
    folder = inputs.made(name)
    dataset: gd.Dataset
    if name == "npy":
        dataset, batch_size = gd.join({part: folder / part for part in w.PARTS}), 4 * w.PART_BATCH
    else:
        dataset, batch_size = gd.open(folder), 4 * w.FITS_SETS[name].batch_size
    ops = [gd.RandomHorizontalFlip()]
    with gd.Loader(dataset, ops, batch_size=batch_size, shuffle=True, device=inputs.device) as loader:
        return _against_limit(loader, inputs.seconds)


def volumes(inputs: Inputs) -> Record:
    """The same on crops of volumes and their masks, with three flips."""
    with ours.volume_loader(inputs.made("volumes"), device=inputs.device) as loader:
        return _against_limit(loader, inputs.seconds)


def _against_limit(loader: gd.Loader, seconds: float) -> Record:
    result = _ladder_of(loader, seconds)
    rates = result["samples_per_s"]
    share = rates["pipeline"] / min(rates["synthetic_copy"], rates["read"])
    return result | {"share_of_limit": share, "met": share >= 0.8}


def ladder(inputs: Inputs) -> Record:
    """The same ladder on pictures, which shows the stage that limits them."""
    with inputs.picture_loader() as loader:
        return _ladder_of(loader, inputs.seconds)


def _ladder_of(loader: gd.Loader, seconds: float) -> Record:
    report = gd.bench(loader, seconds=seconds)
    return {"samples_per_s": {rung["name"]: rung["samples_per_s"] for rung in report["rungs"]}, "report": report}


def rice_crops(inputs: Inputs) -> Record:
    """Crops of Rice images, with seek points and without."""
    folder, images, rates = inputs.made("fits_rice"), w.FITS_SETS["fits_rice"], {}
    for name, seek_points in {"without": False, "with": True}.items():
        dataset, ops = gd.concat([inputs.opened(folder, seek_points)] * 4), [gd.RandomCrop(images.crop)]
        with gd.Loader(dataset, ops, batch_size=32, shuffle=True, repeat=True, device=inputs.device) as loader:
            rates[name] = _rate_of(loader, "data", inputs.seconds)
    return {"samples_per_s": rates}


def imagenet(inputs: Inputs, decode: str, threads: int, seek_points: bool | None) -> Record:
    with inputs.picture_loader(seek_points, decode=decode, threads=threads) as loader:
        learn(loader)
        found, stats = _rate_of(loader, "image", inputs.seconds), loader.stats()
    result = {"samples_per_s": found, "pictures": "photographs" if inputs.photos else "generated"}
    target = {"met": found >= TARGET_RATE} if decode == "auto" and threads >= 16 else {}
    return result | target | {"jpeg_paths": stats["jpeg_paths"], "fallbacks": stats["fallbacks"], "report": stats}


def learn(loader: gd.Loader) -> None:
    """Go through the data once, so that what follows is a later epoch, whose seek points are stored."""
    compile_in_foreground()  # or libjpeg would decode meanwhile, and learn nothing
    with closing(engine_of(loader).in_record_order()) as first_epoch:
        deque(first_epoch.batches(), maxlen=0)


def augmented(inputs: Inputs) -> Record:
    """A crop, a flip, TrivialAugmentWide, normalising and erasing."""
    return _recipe(inputs, "augmented", ours.policy_ops(), "image", inputs.batch_size, margin=3.5)


def views(inputs: Inputs) -> Record:
    """DINO's ten views."""
    return _recipe(inputs, "views", ours.view_ops(), "big", inputs.batch_size // 4, margin=6)


def _recipe(inputs: Inputs, name: str, ops: list[gd.Op], field: str, batch_size: int, margin: float) -> Record:
    """Its rate, beside that of torchvision's DataLoader with a worker on each core, where that is installed."""
    inputs.made("imagenet")
    theirs = None
    if importlib.util.find_spec("torchvision"):  # first, since its workers are forks, which CUDA does not survive
        workers, make = math.ceil(usable_cores()), getattr(importlib.import_module("benchmarks.peers.pytorch"), name)
        with closing(make(inputs.folders, workers)) as batches:
            theirs = rate(batches, inputs.seconds, lambda: None, burst=workers)
    dataset = gd.open(inputs.folders.data / w.PICTURES, {"image": w.PICTURE})
    dataset = gd.concat([dataset] * math.ceil(batch_size / len(dataset)))
    options: Record = {"shuffle": True, "repeat": True, "last_batch": "drop", "layout": "NCHW", "device": inputs.device}
    with gd.Loader(dataset, ops, batch_size=batch_size, **options) as loader:
        found = _rate_of(loader, field, inputs.seconds)
    return {"samples_per_s": found} | ({"torchvision": theirs, "met": found >= margin * theirs} if theirs else {})


def peer(inputs: Inputs, name: str) -> Record:
    importlib.import_module({"dali": "nvidia.dali"}.get(name, name))  # without it, the case is skipped
    inputs.made("imagenet")
    make = getattr(importlib.import_module("benchmarks.peers.on_gpu"), name)
    batches = make(inputs.folders, inputs.batch_size, math.ceil(usable_cores()))
    synchronize = importlib.import_module("cupy").cuda.runtime.deviceSynchronize
    return {"samples_per_s": rate(batches, inputs.seconds, synchronize)}


def gil_held(inputs: Inputs, decode: str, threads: int | None = None) -> Record:
    if not Path(sys.executable).with_name("py-spy").exists():
        return {"skipped": "py-spy is not installed"}
    with inputs.picture_loader(usual_points(decode), decode=decode, threads=threads) as loader:
        learn(loader)
        rate(batches := _column(loader, "image"), 1, engine_of(loader).pipeline.device.synchronize)
        held = gil.held(batches)["microseconds"] * inputs.batch_size / 1000
    return {"ms_a_batch": held, "met": held <= _MOST_GIL_MS[decode]}


def host_cpu(inputs: Inputs, decode: str, threads: int | None = None) -> Record:
    """The CPU time of the whole process for a picture, in the median of five stretches."""
    with inputs.picture_loader(usual_points(decode), decode=decode, threads=threads) as loader:
        learn(loader)
        batches, synchronize = _column(loader, "image"), engine_of(loader).pipeline.device.synchronize
        rates = [rate(batches, inputs.seconds / 4, synchronize, clock=time.process_time) for _ in range(5)]
        taken, paths = 1000 / float(np.median(rates)), loader.stats()["jpeg_paths"]
    return {"ms_a_picture": taken, "jpeg_paths": paths} | ({"met": taken <= _MOST_CPU_MS} if decode == "auto" else {})


def usual_points(decode: str) -> bool | None:
    """The `seek_points` that a decoder is measured with. Under "gpu" it takes none to leave all to nvImageCodec."""
    return False if decode == "gpu" else None


def _rate_of(loader: gd.Loader, field: str, seconds: float) -> float:
    engine = engine_of(loader)
    burst = min(engine.threads, engine.prefetch)
    return rate(_column(loader, field), 1.5 * seconds, engine.pipeline.device.synchronize, burst)


def _column(batches: Iterable[dict[str, Any]], field: str) -> Batches:
    return ((batch[field],) for batch in batches)


def rate(
    batches: Batches,
    seconds: float,
    synchronize: Callable[[], object],
    burst: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """Samples a second, after half as long to warm up. The device is idle whenever the clock is read.

    burst: how many batches are made side by side and so arrive together. Only whole bursts are counted.
    """
    next(batches)
    for length in (seconds / 2, seconds):
        synchronize()
        start, samples = clock(), 0
        while not samples or clock() - start < length:
            samples += sum(len(next(batches)[0]) for _ in range(burst))
    synchronize()
    return samples / (clock() - start)
