# mypy: disable-error-code="import-not-found"
"""NVIDIA DALI on the CPU, with planar output, which is its faster layout."""

from typing import Any

import numpy as np
from nvidia.dali import fn, math, pipeline_def, tfrecord, types
from nvidia.dali.auto_aug.trivial_augment import trivial_augment_wide

from benchmarks import workloads as w
from benchmarks.timing import job, run_tool
from benchmarks.workloads import Batches, Folders, Trial


def pictures(folders: Folders, train: bool, policy: bool = False) -> Batches:
    pipeline = pipeline_def(
        _graph, batch_size=w.PICTURE_BATCH, num_threads=w.THREADS, device_id=None, seed=1, enable_conditionals=policy
    )(folders, train, policy)
    while True:
        outputs = pipeline.run()
        yield [np.asarray(batch.as_tensor()) if batch.is_dense_tensor() else batch.as_array() for batch in outputs]


def read_example(folders: Folders) -> Any:
    """The node of a graph that reads and parses shuffled picture records."""
    return fn.readers.tfrecord(
        path=folders.files(w.PICTURES),
        index_path=folders.files(w.PICTURES.replace(".tfrecord", ".idx")),
        features={
            w.PICTURE: tfrecord.FixedLenFeature((), tfrecord.string, ""),
            w.LABEL: tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
        },
        random_shuffle=True,
        initial_fill=folders.shuffle_buffer(),
    )


def _graph(folders: Folders, train: bool, policy: bool) -> tuple[Any, Any]:
    example = read_example(folders)
    jpeg, decoding = example[w.PICTURE], {"device": "cpu", "output_type": types.RGB, "use_fast_idct": True}
    if train:
        region = fn.decoders.image_random_crop(
            jpeg, random_area=list(w.AREAS), random_aspect_ratio=list(w.ASPECTS), num_attempts=10, **decoding
        )
    else:
        shape = fn.peek_image_shape(jpeg, dtype=types.FLOAT)
        side = math.ceil(math.min(shape[0], shape[1]) * (w.SIDE / w.RESIZED_SIDE))
        region = fn.decoders.image_crop(jpeg, crop_h=side, crop_w=side, **decoding)
    resized = fn.resize(region, size=[w.SIDE, w.SIDE], interp_type=types.INTERP_LINEAR, antialias=False)
    image = fn.crop_mirror_normalize(
        trivial_augment_wide(resized, interp_type=types.INTERP_LINEAR) if policy else resized,
        mirror=fn.random.coin_flip() if train else 0,
        mean=w.MEAN,
        std=w.STD,
        dtype=types.FLOAT,
        output_layout="CHW",
    )
    return image, example[w.LABEL]


def volumes(folders: Folders) -> Batches:
    """Its numpy reader takes only the region, from a memory map. Samples stay apart, which spares a copy."""

    def graph() -> tuple[Any, ...]:
        corner = fn.random.uniform(range=[0, w.VOLUME_SIDE - w.VOLUME_CROP], shape=[3], dtype=types.INT32)
        region = {"roi_start": corner, "roi_shape": [w.VOLUME_CROP] * 3, "roi_axes": [1, 2, 3]}
        flips = {axis: fn.random.coin_flip() for axis in ("depthwise", "vertical", "horizontal")}
        parts = [
            fn.readers.numpy(files=folders.volumes(part), shuffle_after_epoch=True, seed=1, **region)
            for part in w.VOLUME_PARTS
        ]
        return tuple(fn.flip(fn.reshape(part, layout="CDHW"), **flips) for part in parts)

    pipeline = pipeline_def(graph, batch_size=w.VOLUME_BATCH, num_threads=w.THREADS, device_id=None)()
    while True:
        images, masks = pipeline.run()
        yield [np.asarray(sample) for sample in images], masks


def index(folders: Folders, source: str, tool: str = "tfrecord2idx") -> Trial:
    return job(folders, lambda out: run_tool(tool, folders.data / source, out / "records.idx"))
