# mypy: disable-error-code="import-not-found"
"""TensorFlow: tf.data, and its TFRecord writer."""

from pathlib import Path

import tensorflow as tf

from benchmarks import workloads as w
from benchmarks.peers.pictures import ROW_SCALE, ROW_SHIFT
from benchmarks.timing import job
from benchmarks.workloads import Batches, Folders, Trial

_FEATURES = {w.PICTURE: tf.io.FixedLenFeature([], tf.string), w.LABEL: tf.io.FixedLenFeature([], tf.int64)}
_READ_BUFFER_BYTES = 2**20


def pictures(folders: Folders, train: bool) -> Batches:
    def prepare(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        example = tf.io.parse_single_example(record, _FEATURES)
        box = (_random_box if train else _central_box)(tf.image.extract_jpeg_shape(example[w.PICTURE]))
        region = tf.image.decode_and_crop_jpeg(example[w.PICTURE], box, channels=3, dct_method="INTEGER_FAST")
        resized = tf.image.resize(region, [w.SIDE, w.SIDE], antialias=False)
        image = (
            tf.cond(tf.random.uniform([]) < 0.5, lambda: tf.reverse(resized, [1]), lambda: resized)
            if train
            else resized
        )
        rows = tf.reshape(image, [w.SIDE, -1]) * ROW_SCALE + ROW_SHIFT
        return tf.reshape(rows, [w.SIDE, w.SIDE, 3]), example[w.LABEL]

    paths = folders.files(w.PICTURES)
    shards = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths)).repeat()
    mixed = shards.interleave(tf.data.TFRecordDataset, cycle_length=4).shuffle(folders.shuffle_buffer())
    return _batches(mixed.map(prepare, w.THREADS).batch(w.PICTURE_BATCH, drop_remainder=True))


def _random_box(shape: tf.Tensor) -> tf.Tensor:
    corner, size, _ = tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros([1, 0, 4]),
        min_object_covered=0,
        aspect_ratio_range=w.ASPECTS,
        area_range=w.AREAS,
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    return tf.concat([corner[:2], size[:2]], 0)


def _central_box(shape: tf.Tensor) -> tf.Tensor:
    side = tf.minimum(shape[0], shape[1]) * w.SIDE // w.RESIZED_SIDE
    return tf.stack([(shape[0] - side) // 2, (shape[1] - side) // 2, side, side])


def triples(folders: Folders) -> Batches:
    """With graph ops alone, which are faster than `np.load`."""

    def load(path: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
        values = tf.io.decode_raw(tf.io.read_file(path), tf.float32)[w.NPY_HEADER_BYTES // 4 :]
        image = tf.reshape(values, [w.PART_SIDE, w.PART_SIDE])
        return tf.cond(tf.size(axes) > 0, lambda: tf.reverse(image, axes), lambda: image)

    def prepare(paths: tf.Tensor) -> tuple[tf.Tensor, ...]:
        axes = tf.where(tf.random.uniform([2]) < 0.5)[:, 0]
        return tuple(load(path, axes) for path in tf.unstack(paths))

    paths = tf.data.Dataset.from_tensor_slices(list(map(list, folders.triples())))
    return _batches(paths.shuffle(len(paths)).repeat().map(prepare, w.THREADS).batch(w.PART_BATCH, drop_remainder=True))


def records(folders: Folders) -> Batches:
    def parse(batch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        examples = tf.io.parse_example(batch, _FEATURES)
        return examples[w.LABEL], examples[w.PICTURE]

    return _batches(_reader(folders, w.SMALL_RECORDS).repeat().batch(w.RECORD_BATCH).map(parse, w.THREADS))


def copy(folders: Folders, source: str, records_ahead: int, in_graph: bool) -> Trial:
    """One thread reads while another writes, in a loop of Python's or in TensorFlow's graph."""
    reader = _reader(folders, source)
    next(iter(reader))  # starts TensorFlow's runtime

    def work(out: Path) -> None:
        path = str(out / "copy.tfrecord")
        if in_graph:
            tf.data.experimental.TFRecordWriter(path).write(reader.prefetch(records_ahead))
            return
        with tf.io.TFRecordWriter(path) as writer:
            for batch in reader.batch(records_ahead).prefetch(2).as_numpy_iterator():
                for record in batch:
                    writer.write(record)

    return job(folders, work, flush=True)


def _reader(folders: Folders, source: str) -> tf.data.Dataset:
    return tf.data.TFRecordDataset(str(folders.data / source), buffer_size=_READ_BUFFER_BYTES)


def _batches(dataset: tf.data.Dataset) -> Batches:
    options = tf.data.Options()
    options.deterministic = False
    options.threading.private_threadpool_size = w.THREADS
    options.threading.max_intra_op_parallelism = 1
    yield from dataset.prefetch(2).with_options(options)
