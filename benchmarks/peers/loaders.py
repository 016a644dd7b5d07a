# mypy: disable-error-code="import-not-found"
"""tensorpack, Grain and SPDL, driving libjpeg-turbo and OpenCV. A task is a whole batch, which saves stacking it."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import cv2
import numpy as np
import simplejpeg

from benchmarks import workloads as w
from benchmarks.peers.pictures import ROW_SCALE, ROW_SHIFT, Jpegs, central_box, random_box
from benchmarks.workloads import Batches, Folders

_BATCHES_AHEAD = 4

cv2.setNumThreads(0)


def tensorpack(folders: Folders, train: bool) -> Batches:
    from tensorpack import dataflow

    jpegs = Jpegs(folders)
    picks = dataflow.DataFromGenerator(_picks(jpegs))
    flow = dataflow.MultiThreadMapData(picks, w.THREADS, partial(_read_batch, train, jpegs), buffer_size=_BATCHES_AHEAD)
    flow.reset_state()
    yield from flow


def grain(folders: Folders, train: bool) -> Batches:
    from grain import MapDataset, ReadOptions

    samples = MapDataset.source(Jpegs(folders)).shuffle(seed=0).repeat()
    batches = samples.batch(w.PICTURE_BATCH, batch_fn=partial(_batch, train))
    yield from batches.to_iter_dataset(ReadOptions(num_threads=w.THREADS, prefetch_buffer_size=_BATCHES_AHEAD))


def spdl(folders: Folders, train: bool) -> Batches:
    """Its own decoder, which is FFmpeg's, is slower than this one."""
    from spdl.pipeline import PipelineBuilder

    jpegs = Jpegs(folders)
    stages = PipelineBuilder().add_source(_picks(jpegs)).pipe(partial(_read_batch, train, jpegs), concurrency=w.THREADS)
    pipeline = stages.add_sink(_BATCHES_AHEAD).build(num_threads=w.THREADS)
    with pipeline.auto_stop():
        yield from pipeline


def _picks(jpegs: Jpegs) -> Iterator[list[int]]:
    """The indices of each batch."""
    order = w.shuffled(len(jpegs))
    while True:
        yield list(islice(order, w.PICTURE_BATCH))


def _read_batch(train: bool, jpegs: Jpegs, indices: list[int]) -> list[Any]:
    return _batch(train, [jpegs[index] for index in indices])


def _batch(train: bool, samples: Sequence[tuple[bytes, int]]) -> list[Any]:
    images = np.empty((len(samples), w.SIDE, w.SIDE, 3), np.float32)
    for (jpeg, _), rows in zip(samples, images.reshape(len(samples), w.SIDE, -1), strict=True):
        whole = simplejpeg.decode_jpeg(jpeg, fastdct=True, fastupsample=True, strict=False)
        top, left, height, width = (random_box if train else central_box)(*whole.shape[:2])
        region = whole[top : top + height, left : left + width]
        image = cv2.resize(region, (w.SIDE, w.SIDE), interpolation=cv2.INTER_LINEAR)
        if train and random.random() < 0.5:
            image = cv2.flip(image, 1)
        np.multiply(image.reshape(w.SIDE, -1), ROW_SCALE, out=rows)
        rows += ROW_SHIFT
    return [images, np.array([label for _, label in samples])]
