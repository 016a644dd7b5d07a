"""What every device promises. It runs on the CPU, on the emulation and, marked `gpu`, on real hardware.

A new format adds a line to FORMATS. `load` asserts that nothing fell back to the CPU unannounced.
"""

import gc
import io

import numpy as np
import pytest
from astropy.io import fits

import gpudata as gd
from tests import reference
from tests.cuda.helpers import (
    assert_alike,
    assert_as_on_cpu,
    decoded,
    files_of,
    grainy_picture,
    load,
    on_host,
    picture,
    rice_files,
    shard_of,
)
from tests.makers import fits as writing
from tests.makers.batches import dataset_of, magnetogram, noise

COUNT = 5


def pictures(folder, **options):
    files = [picture(number, **options) for number in range(COUNT)]
    return shard_of(folder, files), [decoded(file) for file in files]


def pictures_with_points(folder):
    files = [grainy_picture(number) for number in range(COUNT)]
    return shard_of(folder, files, seek_points=True), [decoded(file) for file in files]


def npy(folder, convert):
    images = [convert(noise((30, 33), np.float32, seed)) for seed in range(COUNT)]
    for number, image in enumerate(images):
        np.save(folder / f"{number}.npy", image)
    return gd.open(folder, {"image": "data"}), images


def by_astropy(folder, write):
    files = [write(magnetogram(40, seed)[4:-4]) for seed in range(COUNT)]
    return files_of(folder, files), [fits.getdata(io.BytesIO(file)) for file in files]


def in_memory(_folder):
    images = [noise((30 + seed, 40, 3), seed=seed) for seed in range(COUNT)]
    return dataset_of(images), images


def exported(folder, **options):
    (folder / "in").mkdir()
    dataset, images = rice_files(folder / "in", COUNT)
    gd.export(dataset, folder / "out", **options)
    return gd.open(folder / "out"), images


def streamed(folder):
    _, images = in_memory(folder)
    return gd.stream(lambda: ({"image": image} for image in images), {"image": gd.Image()}), images


def scaled(image):
    stored = np.nan_to_num(image, nan=-32768).astype(np.int16)
    return writing.plain(stored, ("BSCALE", 0.1), ("BZERO", 3.3), ("BLANK", -32768))


FORMATS = {
    "memory": in_memory,
    "jpeg": pictures,
    "jpeg with seek points": pictures_with_points,
    "png": lambda folder: pictures(folder, format="PNG"),
    "npy": lambda folder: npy(folder, np.asarray),
    "npy, big-endian by columns": lambda folder: npy(folder, lambda image: image.astype(">i2", order="F")),
    "fits": lambda folder: by_astropy(folder, writing.plain),
    "fits, scaled": lambda folder: by_astropy(folder, scaled),
    "rice": lambda folder: rice_files(folder, COUNT),
    "rice, dithered": lambda folder: by_astropy(folder, lambda image: writing.compressed(image, quantize_method=1)),
    "export to tfrecord": lambda folder: exported(folder, to="tfrecord"),
    "export to stacked npy": lambda folder: exported(folder, to="npy", stack=True),
    "stream": streamed,
}


def images_in(batches):
    return [image for batch in batches for image in batch["image"]]


@pytest.mark.parametrize("format", FORMATS)
def test_crops_have_the_bits_of_the_files(device, format, tmp_path):
    dataset, images = FORMATS[format](tmp_path)
    ops = [gd.RandomCrop((17, 21)), gd.RandomHorizontalFlip(), gd.RandomVerticalFlip()]
    for position, found in enumerate(images_in(load(dataset, ops, device=device, batch_size=2))):
        assert found.dtype == images[position].dtype.newbyteorder("=")
        np.testing.assert_array_equal(found, reference.run(images[position], ops, position=position))
    assert position == COUNT - 1


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_training_batches_are_the_references(device, format, layout, tmp_path):
    dataset, images = FORMATS[format](tmp_path)
    ops = [gd.RandomResizedCrop(16), gd.RandomHorizontalFlip(), gd.Normalize(100, 50)]
    found = np.array(images_in(load(dataset, ops, device=device, batch_size=3, layout=layout)))
    expected = np.array([np.atleast_3d(reference.run(image, ops, position=k)) for k, image in enumerate(images)])
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected if layout == "NHWC" else expected.transpose(0, 3, 1, 2), atol=1e-4)


def test_threads_and_prefetch_change_no_bit(device, tmp_path):
    dataset, _ = pictures(tmp_path)
    ops = [gd.RandomResizedCrop(12), gd.ColorJitter(0.3, 0.3, 0.3, 0.1)]
    options = {"device": device, "batch_size": 2, "shuffle": True, "last_batch": "pad"}
    batches = load(dataset, ops, **options)
    assert_alike(load(dataset, ops, **options, threads=3, prefetch=4), batches)
    labels, valid = (np.concatenate([batch[name] for batch in batches]) for name in ("label", "valid"))
    assert sorted(labels[valid]) == list(range(COUNT))


def test_patches_of_compressed_files(device, tmp_path):
    dataset, _ = FORMATS["rice, dithered"](tmp_path)
    batches = assert_as_on_cpu(dataset, [gd.RandomCrop(8, patches=3, min_valid=0.9)], device=device, batch_size=4)
    assert len(images_in(batches)) == 3 * COUNT


def test_windows_of_compressed_files(device, tmp_path):
    dataset, images = rice_files(tmp_path, COUNT)
    batches = load(gd.windows(dataset, 3, time="position"), [gd.CenterCrop(10)], device=device, batch_size=2)
    np.testing.assert_array_equal(images_in(batches), [np.array(images)[k : k + 3, 7:17, 10:20] for k in range(3)])


def test_values_come_along(device):
    values = {
        "label": np.arange(4),
        "weight": np.linspace(0, 1, 8).astype(">f4").reshape(4, 2),
        "flag": np.array([True, False, True, True]),
        "nothing": np.zeros((4, 0), np.int16),
        "name": [b"a", b"bb", b"", b"d"],
        "words": [np.arange(length) for length in (3, 1, 0, 2)],
    }
    (batch,) = load(gd.arrays(values), device=device, ragged="words")
    assert_alike(batch, values | {"weight": values["weight"].astype("f4"), "name": np.array(values["name"], object)})


def test_a_view_keeps_its_batch_while_the_loader_goes_on_and_after_it_closes(device):
    images = noise((24, 160, 160, 3))
    with gd.Loader(dataset_of(images), [gd.CenterCrop(150)], batch_size=1, device=device, prefetch=2) as loader:
        held = [batch["image"][0][7] for step, batch in enumerate(loader) if step % 5 == 0]
    gc.collect()
    np.testing.assert_array_equal(on_host(held), images[::5, 12, 5:-5])


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_damaged_tile_is_named_and_can_be_skipped(device, batch_size, tmp_path):
    images = [writing.noise((24, 30), np.int16, seed=seed) for seed in range(4)]
    files = [bytearray(writing.compressed(image)) for image in images]
    start, nbytes = writing.tile_spans(bytes(files[2]))[0][9]
    files[2][start : start + nbytes] = bytes(nbytes)
    dataset = files_of(tmp_path, files)
    with pytest.raises(gd.DataError, match=rf"02\.fits, .*tile \d+: the tile is damaged: its {nbytes} bytes"):
        load(dataset, device=device, batch_size=batch_size)
    with pytest.warns(gd.DataWarning, match=r"02\.fits"):
        batches = load(dataset, device=device, batch_size=batch_size, on_error="skip")
    assert len(batches) == 4 // batch_size
    np.testing.assert_array_equal(images_in(batches), np.delete(images, 2, axis=0))


def test_a_codec_that_only_the_cpu_has_is_counted(device, tmp_path):
    image = writing.noise((20, 20), np.int16)
    dataset = files_of(tmp_path, [writing.compressed(image, codec="GZIP_2"), writing.compressed(image)])
    (batch,) = load(dataset, [gd.CenterCrop(10)], device=device, fallbacks=["arrays_on_cpu"])
    np.testing.assert_array_equal(batch["image"], [image[5:15, 5:15]] * 2)


def test_functions_run_between_the_passes(device):
    images, seen = noise((4, 12, 12, 3), np.float32), []

    def double(batch):
        seen.append(isinstance(batch["image"], np.ndarray))
        return {"image": batch["image"][:, ::-1] * 2, "label": batch["label"] + 1, "count": np.full(2, 7)}

    ops = [
        gd.MapBatch(lambda batch: {"image": np.negative(batch["image"]), "label": batch["label"]}),  # before a Map
        gd.Map(lambda sample, _: sample | {"image": sample["image"] + 1}),
        gd.CenterCrop(8),
        gd.MapBatch(double),
        gd.CenterCrop(4),
        gd.MapBatch(lambda batch: batch | {"other": batch["image"][:, 1:], "more": batch["image"] + 1}),
    ]
    dataset = gd.arrays({"image": images, "label": np.arange(4)}, {"image": gd.Image(), "label": "label"})
    batches = load(dataset, ops, device=device, batch_size=2)
    expected = (1 - images[:, 7:3:-1, 4:8]) * 2
    wanted = {
        "image": expected,
        "other": expected[:, 1:],
        "more": expected + 1,
        "label": [1, 2, 3, 4],
        "count": [7] * 4,
    }
    for name, values in wanted.items():
        np.testing.assert_array_equal(np.concatenate([batch[name] for batch in batches]), values)
    assert set(seen) == {device == "cpu"}
