"""The loader's promises, on real files."""

import gc
import inspect
import io
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from astropy.io import fits
from PIL import Image

import gpudata as gd
from gpudata.loader import engine_of
from tests.makers.batches import coordinates, dataset_of, magnetogram, noise, one_batch
from tests.makers.tfrecord import example, write_shard


def jpeg(height, width):
    file = io.BytesIO()
    Image.fromarray(coordinates(height, width)).save(file, "JPEG", quality=90)
    return file.getvalue()


def write_pictures(path, pictures):
    records = [
        {"image/encoded": data, "image/class/label": [label], "image/height": [1]}
        for label, data in enumerate(pictures)
    ]
    write_shard(path, map(example, records))
    return path


@pytest.fixture
def shard(tmp_path):
    return write_pictures(tmp_path / "train-0", [jpeg(260 + 9 * k, 330 - 7 * k) for k in range(9)])


def training(source, **options):
    return gd.Loader(*gd.preset("imagenet-train", gd.open(source)), **{"batch_size": 4, "shuffle": True} | options)


def labels_of(loader):
    return [batch["label"].tolist() for batch in loader]


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name == "gpudata"}


def test_nine_samples_give_eight_and_one_in_every_epoch(shard):
    with training(shard, batch_size=8) as loader:
        epochs = [labels_of(loader) for _ in range(4)]
        assert len(loader) == 2
    assert all([len(batch) for batch in epoch] == [8, 1] for epoch in epochs)
    assert all(sorted(epoch[0] + epoch[1]) == list(range(9)) for epoch in epochs)
    assert len({str(epoch) for epoch in epochs}) == 4


def test_batches_are_identical_for_any_thread_count(shard, monkeypatch):
    monkeypatch.setattr("gpudata.backends.program._CHUNK_BYTES", 1)  # so that threads share every batch

    def stream(**options):
        with training(shard, **options) as loader:
            return [batch["image"].tobytes() for _ in range(2) for batch in loader]

    assert stream(threads=1) == stream(threads=2) == stream(threads=7, prefetch=1)
    assert stream(threads=1) != stream(threads=1, seed=1)


def test_the_eval_preset_matches_pillow(shard):
    dataset, ops = gd.preset("imagenet-eval", gd.open(shard))
    batch = one_batch(dataset, ops)
    assert list(batch) == ["image", "label"]
    expected = np.asarray(Image.open(io.BytesIO(jpeg(260, 330))).resize((324, 256), Image.BILINEAR))[16:240, 50:274]
    assert np.abs(ops[-1].inverse(batch["image"][0]) - expected).max() <= 1.01


def test_the_eval_preset_matches_pillow_on_photographs(photos):
    dataset, ops = gd.preset("imagenet-eval", gd.open(photos)[::10])
    for got, path in zip(one_batch(dataset, ops[:-1])["image"], sorted(photos.glob("*.JPEG"))[::10], strict=True):
        picture = Image.open(path).convert("RGB")
        width, height = (256 * side // min(picture.size) for side in picture.size)
        top, left = round((height - 224) / 2), round((width - 224) / 2)
        expected = np.asarray(picture.resize((width, height), Image.BILINEAR))[top : top + 224, left : left + 224]
        assert np.abs(got.astype(int) - expected).max() <= 1


def test_a_preset_does_not_guess_between_labels():
    columns = {"x": noise((1, 8, 8, 3)), "coarse_label": np.arange(1), "fine_label": np.arange(1)}
    dataset = gd.arrays(columns, {"x": gd.Image(), "coarse_label": "coarse_label", "fine_label": "fine_label"})
    with pytest.raises(ValueError, match=r"any of \['coarse_label', 'fine_label'\]"):
        gd.preset("imagenet-train", dataset)


def test_a_kept_batch_is_never_overwritten_and_others_are_reused(shard):
    with training(shard, last_batch="drop", threads=2, prefetch=4) as loader:
        view = next(iter(loader))["image"][1, 5:9]
        copy = view.copy()
        addresses = {batch["image"].ctypes.data for _ in range(12) for batch in loader}
        held = [batch["image"] for _ in range(6) for batch in loader]
    np.testing.assert_array_equal(view, copy)
    assert len(addresses) <= loader.prefetch + 3
    assert len({batch.ctypes.data for batch in held}) == 12


def test_prefetching_is_bounded():
    made = threading.Semaphore(0)
    op = gd.MapBatch(lambda batch: made.release() or batch)
    with gd.Loader(gd.arrays({"x": np.arange(99)}), [op], batch_size=1, prefetch=3) as loader:
        next(iter(loader))
        assert all(made.acquire(timeout=60) for _ in range(4))
        assert not made.acquire(timeout=0.2)


def test_break_gives_up_the_rest_of_the_epoch(shard):
    with training(shard) as loader, training(shard) as other:
        for _ in loader:
            break
        other.set_epoch(1)
        assert labels_of(loader) == labels_of(other)


def test_closing_or_dropping_a_loader_ends_its_threads(shard):
    before = our_threads()
    closed, dropped = training(shard), training(shard)
    next(iter(closed)), next(iter(dropped))
    assert our_threads() - before
    closed.close()
    del dropped
    gc.collect()
    assert not our_threads() - before
    with pytest.raises(RuntimeError, match="closed"):
        next(iter(closed))


def test_a_workers_exception_arrives_in_its_turn():
    op = gd.Map(lambda sample, rng: {"x": 1 // (5 - int(sample["x"]))})
    with gd.Loader(gd.arrays({"x": np.arange(9)}), [op], batch_size=2) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        with pytest.raises(ZeroDivisionError):
            next(batches)


STUCK = """
import pickle
import signal, sys, threading, time, numpy as np, gpudata as gd
signal.signal(signal.SIGINT, signal.default_int_handler)
began = threading.Event()
def stuck(sample, rng):
    if sample["x"]:
        began.wait()
        time.sleep(0.2)
        if sys.argv[1] == "interrupt":  # to this thread, where it does not wake the main one
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        time.sleep(600)
    return sample
for batch in (loader := gd.Loader(gd.arrays({"x": np.arange(9)}), [gd.Map(stuck)], batch_size=1, prefetch=1)):
    began.set()
    if sys.argv[1] == "exit":
        break
"""


@pytest.mark.parametrize(("how", "code"), [("exit", 0), ("interrupt", -signal.SIGINT)])
def test_the_interpreter_ends_while_a_worker_is_stuck(how, code):
    assert subprocess.run([sys.executable, "-c", STUCK, how], capture_output=True, timeout=100).returncode == code


def bytes_read(dataset, ops):
    """In one epoch. The MapBatch keeps the loader from reading ahead into the next."""
    with gd.Loader(dataset, [*ops, gd.MapBatch(dict)], batch_size=2, threads=2) as loader:
        for _ in loader:  # compiling reads files too
            pass
        before = read_by_this_process()
        batches = list(loader)
        return read_by_this_process() - before, np.concatenate([batch["data"] for batch in batches])


def read_by_this_process():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the kernel does not count bytes")
@pytest.mark.parametrize("kind", ["npy", "fits", "rice"])
def test_a_crop_reads_only_the_rows_under_it(tmp_path, kind):
    image = noise((512, 512), np.int32)
    for name in "abcd":
        if kind == "npy":
            np.save(tmp_path / name, image)
        else:
            (fits.CompImageHDU if kind == "rice" else fits.PrimaryHDU)(image).writeto(tmp_path / f"{name}.fits")
    whole, _ = bytes_read(gd.open(tmp_path), [])
    cropped, crops = bytes_read(
        gd.open(tmp_path), [gd.CenterCrop(32), gd.RandomVerticalFlip(1), gd.RandomHorizontalFlip(1)]
    )
    np.testing.assert_array_equal(crops, [image[271:239:-1, 271:239:-1]] * 4)
    assert 4 * 32 * 32 <= cropped <= whole * 32 / 512 * 1.2


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4", ">f8"])
@pytest.mark.parametrize(
    ("shape", "size"), [((7, 5), (7, 5)), ((2, 6, 9), (1, 4)), ((300, 500), (290, 99)), ((3, 20_000), (2, 19_000))]
)
def test_crops_and_flips_read_straight_into_the_batch(tmp_path, shape, size, dtype):
    image = noise(shape, dtype)
    for number in range(12):
        np.save(tmp_path / f"{number}", image)
    ops = [gd.RandomHorizontalFlip(), gd.RandomCrop(size), gd.RandomVerticalFlip()]
    in_memory = gd.arrays({"data": [image] * 12}, {"data": gd.Image()})
    np.testing.assert_array_equal(one_batch(gd.open(tmp_path), ops)["data"], one_batch(in_memory, ops)["data"])


def test_patches_come_from_one_read_and_spread_over_batches(tmp_path):
    for number in range(6):
        np.save(
            tmp_path / f"{number}",
            np.where(np.isnan(magnetogram(64)), np.nan, number + coordinates(64, 64)[..., 2] / 256),
        )
    ops = [gd.RandomCrop(16, patches=5, min_valid=0.9), gd.MapBatch(dict)]
    with gd.Loader(gd.open(tmp_path), ops, batch_size=4, shuffle=True, threads=3) as loader:
        batches = [batch["data"] for batch in loader]
        assert (len(loader), engine_of(loader).meter.counts["nbytes"]) == (8, 6 * 64 * 64 * 8)
    sources = [np.nanmin(batch, axis=(1, 2)).astype(int).tolist() for batch in batches]
    assert np.bincount(np.concatenate(sources)).tolist() == [5] * 6
    assert all(len(set(batch)) == 4 for batch in sources[:5])
    patches = np.concatenate(batches)
    assert np.isfinite(patches).mean(axis=(1, 2)).min() >= 0.9
    assert len({patch.tobytes() for patch in patches}) >= 28


def test_unequal_shapes_name_the_file_and_both_shapes(tmp_path):
    for name, shape in {"a": (4, 4), "b": (4, 5), "c": (4, 4)}.items():
        np.save(tmp_path / name, np.zeros(shape))
    with pytest.raises(gd.DataError, match=r"b\.npy.*shape \(4, 5\), but \(4, 4\) in .*a\.npy.*ragged=\['data'\]"):
        one_batch(gd.open(tmp_path))
    assert [image.shape for image in one_batch(gd.open(tmp_path), ragged=["data"])["data"]] == [(4, 4), (4, 5), (4, 4)]
    with pytest.warns(gd.DataWarning, match=r"b\.npy"):
        assert one_batch(gd.open(tmp_path), on_error="skip")["data"].shape == (2, 4, 4)


def test_a_missing_feature_needs_a_default(tmp_path):
    write_shard(tmp_path / "shard", [example({"a": [1], "b": [2]}), example({"a": [3]})])
    with pytest.raises(gd.DataError, match=r"shard, record 1: the field 'b' is missing.*default"):
        one_batch(gd.open(tmp_path))
    assert one_batch(gd.open(tmp_path, {"b": gd.Value(default=-1)}))["b"].tolist() == [2, -1]


@pytest.fixture
def damaged(tmp_path):
    pictures = [jpeg(64, 64)] * 9
    pictures[2] = pictures[4] = pictures[5] = pictures[0][:700]
    return write_pictures(tmp_path / "damaged", pictures)


def test_bad_data_names_file_record_and_cause(damaged):
    with (
        training(damaged, shuffle=False) as loader,
        pytest.raises(gd.DataError, match=r"damaged, record 2: .*(cut|trunc)"),
    ):
        list(loader)


def test_skipping_loses_only_the_bad_and_keeps_the_step_count(damaged):
    with training(damaged, batch_size=2, shuffle=False, on_error="skip") as loader, pytest.warns(gd.DataWarning):
        batches = list(loader)
    assert [batch["label"].tolist() for batch in batches] == [[0, 1], [3], [], [6, 7], [8]]
    assert batches[2]["image"].shape == (0, 224, 224, 3)
    assert [error.place for error in loader.errors] == ["record 2", "record 4", "record 5"]


def test_replacing_keeps_batches_full(damaged):
    with training(damaged, batch_size=3, shuffle=False, on_error="replace") as loader, pytest.warns(gd.DataWarning):
        labels = np.array(labels_of(loader)).ravel()
    assert labels[[0, 1, 3, 6, 7, 8]].tolist() == [0, 1, 3, 6, 7, 8]
    assert not {2, 4, 5} & set(labels)


@pytest.mark.filterwarnings("ignore::indexers.base.errors.DataWarning")
def test_skipping_stops_past_its_budget(damaged):
    with training(damaged, on_error="skip", max_errors=2) as loader, pytest.raises(gd.DataError, match="max_errors=2"):
        list(loader)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be a whole number"),
        ({"shuffle": "False"}, ValueError, "shuffle must be True or False"),
        ({"ragged": None}, ValueError, "ragged must be True, False or the names of fields"),
        ({"layout": "nchw"}, ValueError, "Did you mean 'NCHW'"),
        ({"ops": [gd.RandomHorizontalFlip]}, TypeError, r"gd.RandomHorizontalFlip\(...\)"),
        ({"ops": [abs]}, TypeError, "gd.Map"),
        ({"ops": type("Compose", (), {"__call__": abs})()}, TypeError, "as a plain list"),
        ({"num_workers": 4}, TypeError, "Use threads="),
        ({"drop_last": True}, TypeError, 'last_batch="drop"'),
        ({"shufle": True}, TypeError, "Did you mean 'shuffle'"),
        ({"dataset": "train-*"}, TypeError, "gd.open"),
    ],
)
def test_a_wrong_call_names_its_cure(arguments, error, message):
    with pytest.raises(error, match=message):
        gd.Loader(**{"dataset": dataset_of([noise((4, 4))]), "batch_size": 1} | arguments)


def test_habits_from_other_libraries_get_their_cure():
    with pytest.raises(AttributeError, match='framework="torch"'):
        gd.ToTensor()
    with gd.Loader(dataset_of([noise((4, 4))]), batch_size=1) as loader:
        assert ".keras()" in str(loader)


def test_importing_gpudata_brings_in_nothing_heavy():
    code = "import sys, gpudata; print(*{'numba', 'astropy', 'PIL', 'cupy', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""


def test_numpy_integers_serve_as_counts():
    with gd.Loader(gd.arrays({"x": np.arange(4)}), batch_size=np.int64(2), seed=np.uint8(1)) as loader:
        assert json.loads(json.dumps(loader.state_dict())) == loader.state_dict()
        assert len(loader) == 2


def test_arrays_read_as_values_count_their_bytes(tmp_path):
    np.save(tmp_path / "a", np.zeros(100))
    with gd.Loader(gd.open(tmp_path), [gd.MapBatch(dict)], batch_size=1) as loader:
        before = engine_of(loader).meter.counts["nbytes"]
        list(loader)
        assert engine_of(loader).meter.counts["nbytes"] - before == 800


def test_pickling_a_loader_says_what_to_save_instead():
    with gd.Loader(gd.arrays({"x": np.arange(4)}), batch_size=2) as loader, pytest.raises(TypeError, match="state_d"):
        pickle.dumps(loader)


def test_a_short_last_batch_takes_the_memory_of_a_full_one():
    dataset = gd.arrays({"image": np.zeros((11, 128, 128, 3), np.uint8)}, {"image": gd.Image()})
    with gd.Loader(dataset, [gd.Normalize(0, 2), gd.MapBatch(dict)], batch_size=8, threads=1, prefetch=1) as loader:
        blocks = {len(batch["image"]): batch["image"].base.base.nbytes for batch in loader}
    assert blocks[3] == blocks[8]


@pytest.mark.parametrize("public", [gd.Loader, gd.export])
def test_help_explains_every_option(public):
    heads = re.findall(r"^([a-z_, ]+): ", inspect.getdoc(public), re.MULTILINE)
    assert {name for head in heads for name in head.split(", ")} == set(inspect.signature(public).parameters)
