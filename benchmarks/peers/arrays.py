"""astropy and plain reads, in workers that fill batches in shared memory, so that nothing is pickled or stacked."""

import math
import mmap
import multiprocessing
import os
import queue
import random
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray

from benchmarks import workloads as w
from benchmarks.timing import job
from benchmarks.workloads import Batches, Folders, Trial

_FORK = multiprocessing.get_context("fork")


def plain_reads(folders: Folders) -> Batches:
    """The limit for joined npy files: their bytes into ready batches, and nothing else."""
    triples = folders.triples()

    def fill(index: int, planes: NDArray[Any]) -> None:
        for path, plane in zip(triples[index], planes, strict=True):
            descriptor = os.open(path, os.O_RDONLY)
            if os.preadv(descriptor, [plane], w.NPY_HEADER_BYTES) != plane.nbytes:
                raise EOFError(path)
            os.close(descriptor)

    shape = w.PART_BATCH, len(w.PARTS), w.PART_SIDE, w.PART_SIDE
    return ([batch[0][:, 0]] for batch in _filled(fill, len(triples), shape, "float32", processes=False))


def mapped_volumes(folders: Folders) -> Batches:
    """NumPy's memory maps, copied into ready batches. A sample's float32 crop lies before its uint8 one."""
    pairs, side = list(zip(*map(folders.volumes, w.VOLUME_PARTS), strict=True)), w.VOLUME_CROP

    def fill(index: int, out: NDArray[Any]) -> None:
        corner = [random.randint(0, w.VOLUME_SIDE - side) for _ in range(3)]
        box, axes = (0, *(slice(at, at + side) for at in corner)), [axis for axis in range(3) if random.random() < 0.5]
        image, mask = (np.flip(np.load(path, mmap_mode="r")[box], axes) for path in pairs[index])
        out[: 4 * side**3].view(np.float32).reshape(image.shape)[...] = image
        out[4 * side**3 :].reshape(mask.shape)[...] = mask

    batches = _filled(fill, len(pairs), (w.VOLUME_BATCH, 5 * side**3), "uint8", processes=True)
    return ([batch[:, : 4 * side**3].view(np.float32).reshape(-1, 1, side, side, side)] for (batch,) in batches)


def astropy_images(folders: Folders, name: str, cropped: bool, kept_open: bool) -> Batches:
    images, paths = w.FITS_SETS[name], folders.files(f"{name}/*")
    scaled, tiled = name == "fits_i16", name == "fits_rice"

    def open_file(index: int) -> fits.HDUList:
        return fits.open(paths[index], do_not_scale_image_data=scaled)  # scaling by hand keeps the memory map

    @cache
    def open_all() -> list[fits.HDUList]:
        """Once in each worker, and with every page touched, so that no window pays for a first use."""
        files = [open_file(index) for index in range(len(paths))]
        for file in [] if tiled else files:
            file[images.hdu].data.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].sum()
        return files

    def fill(index: int, out: NDArray[Any]) -> None:
        top, left = (random.randint(0, images.side - side) for side in out.shape)
        file = open_all()[index] if kept_open else open_file(index)
        hdu = file[images.hdu]
        out[:] = (hdu.section if tiled and cropped else hdu.data)[top : top + len(out), left : left + len(out)]
        if scaled:
            out *= hdu.header["BSCALE"]
            out += hdu.header["BZERO"]
        if not kept_open:
            file.close()

    return _filled(fill, len(paths), images.batch_shape(cropped), images.dtype, processes=True)


def astropy_stamps(folders: Folders) -> Batches:
    sources, half = folders.catalogue(), w.STAMP // 2
    section = cache(lambda path: fits.open(path)[1].section)

    def fill(row: int, out: NDArray[Any]) -> None:
        path, y, x = sources[row]
        out[:] = section(path)[y - half : y + half, x - half : x + half]

    return _filled(fill, len(sources), (w.STAMP_BATCH, w.STAMP, w.STAMP), "int32", processes=True)


def chunked_crops(folders: Folders, kind: str, processes: bool) -> Batches:
    """h5py or zarr, with the array kept open. HDF5's cache is off, since crops do not come back to its few chunks."""
    import h5py
    import zarr

    path, (count, *size) = folders.data / w.CHUNKED[kind], w.CHUNKED_SHAPE
    array = cache(lambda: (h5py.File(path, rdcc_nbytes=0) if kind == "hdf5" else zarr.open_group(path, mode="r"))["x"])

    def fill(index: int, out: NDArray[Any]) -> None:
        top, left = (random.randint(0, whole - side) for whole, side in zip(size, out.shape, strict=True))
        crop = np.s_[index, top : top + out.shape[0], left : left + out.shape[1]]
        if kind == "hdf5":
            array().read_direct(out, crop)
        else:
            out[:] = array()[crop]

    return _filled(fill, count, w.CHUNKED_BATCH, "float32", processes=processes)


def astropy_to_npy(folders: Folders, source: str) -> Trial:
    """A process for each core, started before the clock is."""
    paths, pool = folders.files(f"{source}/*"), _FORK.Pool(w.THREADS)
    trial = job(folders, lambda out: pool.starmap(_to_npy, [(path, out) for path in paths], chunksize=1), flush=True)
    trial()
    return trial


def _to_npy(path: str, out: Path) -> None:
    with (out / Path(path).with_suffix(".npy").name).open("wb") as file:
        np.save(file, fits.getdata(path))
        file.flush()
        os.fsync(file.fileno())  # here, so that the other process decodes meanwhile


def _filled(
    fill: Callable[[int, NDArray[Any]], None], count: int, shape: tuple[int, ...], dtype: str, *, processes: bool
) -> Batches:
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    slots = [np.frombuffer(mmap.mmap(-1, nbytes), dtype).reshape(shape) for _ in range(2 * w.THREADS)]
    free, ready = (_FORK.Queue() if processes else queue.Queue[Any]() for _ in range(2))

    def work(seed: int) -> None:
        order = w.shuffled(count, seed)
        try:
            while True:
                slot = free.get()
                for out in slots[slot]:
                    fill(next(order), out)
                ready.put(slot)
        except Exception as error:
            ready.put(error)

    for seed in range(w.THREADS):
        (_FORK.Process if processes else threading.Thread)(target=work, args=(seed,), daemon=True).start()
    for slot in range(len(slots)):
        free.put(slot)
    while not isinstance(slot := ready.get(), Exception):
        yield [slots[slot]]
        free.put(slot)
    raise slot
