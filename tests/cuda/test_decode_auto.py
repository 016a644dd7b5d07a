"""decode="auto" as a loader's user sees it. test_jpeg_kernels.py has the pixels of every kind of picture."""

import importlib

import numpy as np
import pytest

import gpudata as gd
from gpudata.benchmarking import remedies
from gpudata.datasets.files import opened_sources
from gpudata.loader import engine_of
from indexers.codecs.pictures.column import Pictures
from tests.cuda.emulation import stand_in
from tests.cuda.helpers import assert_alike, grainy_picture, load, on_host, picture, shard_of
from tests.makers.archives import saved, tar_of

FILES = [grainy_picture(number) for number in range(4)]
OPS = [gd.RandomCrop((30, 41)), gd.RandomHorizontalFlip(), gd.MapBatch(dict)]  # the last makes no batch ahead
OPTIONS = {"batch_size": 4, "threads": 1, "prefetch": 1}


def folder_of(folder, files, fields=None, **options):
    for number, data in enumerate(files):
        (folder / f"{number}.jpg").write_bytes(data)
    return gd.open(folder, fields, **options)


def epochs(dataset, count=1, ops=OPS, **options):
    """Each epoch's batches, and `stats()` after each."""
    with gd.Loader(dataset, ops, **OPTIONS | options) as loader:
        results = [(on_host(list(loader)), loader.stats()) for _ in range(count)]
    return [batches for batches, _ in results], [stats for _, stats in results]


@pytest.mark.parametrize("source", [shard_of, folder_of])
def test_the_second_epoch_is_decoded_on_the_gpu_and_no_pixel_shows_it(cuda, tmp_path, source):
    found, stats = epochs(dataset := source(tmp_path, FILES), 2, device=cuda)
    assert [one["jpeg_paths"] for one in stats] == [{"cpu": 4}, {"cpu": 4, "kernels": 4}]
    assert "jpeg_on_cpu" not in stats[1]["fallbacks"]
    expected, stats = epochs(dataset, 2, device=cuda, decode="cpu")
    assert stats[1]["jpeg_paths"] == {"cpu": 8}
    assert_alike(found, expected)
    assert_alike(found, epochs(dataset, 2, device="cpu")[0])


def test_a_batch_may_mix_all_paths(libraries, cuda, tmp_path):
    files = [*FILES[:2], picture(0, progressive=True), picture(1, "PNG"), picture(2, mode="CMYK"), FILES[2]]
    dataset, options = folder_of(tmp_path, files, seek_points=True), {"batch_size": 6, "threads": 3}
    found, (stats,) = epochs(dataset, device=cuda, **options)
    assert stats["jpeg_paths"] == {"cpu": 2, "kernels": 3}
    assert_alike(found, epochs(dataset, device="cpu", **options)[0])
    ((batch,),), (stats,) = epochs(dataset, device=cuda, decode="gpu", **options)
    assert stats["jpeg_paths"] == {"cpu": 1, "kernels": 3, "nvimgcodec": 1}
    assert stats["fallbacks"]["jpeg_on_cpu"] == 1
    np.testing.assert_array_equal(np.delete(batch["image"], 2, 0), np.delete(found[0][0]["image"], 2, 0))


@pytest.mark.parametrize(
    "wrapped", [gd.Dataset.cache, lambda dataset: gd.concat([dataset, dataset])], ids=["cache", "concat"]
)
def test_datasets_that_are_made_of_others_keep_their_points(cuda, tmp_path, wrapped):
    dataset = wrapped(folder_of(tmp_path, FILES, seek_points=True))
    found, stats = epochs(dataset, 2, device=cuda, shuffle=True)
    assert stats[1]["jpeg_paths"] == {"kernels": 2 * len(dataset)}
    assert_alike(found, epochs(dataset, 2, device="cpu", shuffle=True)[0])


@pytest.mark.parametrize("repeats", [1, 2])
def test_the_views_and_repeats_of_a_picture_in_a_tar_file_come_from_one_decode(cuda, tmp_path, repeats):
    shard = saved(tmp_path / "a-0.tar", tar_of({f"{number}.jpg": data for number, data in enumerate(FILES)}))
    dataset = gd.open(shard, {"image": gd.Image()}, seek_points=True)
    views = gd.Views({"big": (2, [gd.RandomResizedCrop(16), gd.TrivialAugmentWide()]), "small": (3, OPS[:2])})
    options = {"ops": [views, OPS[2]], "device": cuda, "repeats": repeats}
    found, (stats,) = epochs(dataset, **options)
    assert stats["jpeg_paths"] == {"kernels": sum(len(batch["big"]) for batch in found[0]) // repeats}
    assert_alike(found, epochs(dataset, decode="cpu", **options)[0])


def test_jpegs_are_handed_to_the_gpu_in_one_piece_and_to_the_cpu_in_chunks(machine, monkeypatch, tmp_path):
    counts, read = [], Pictures.read
    monkeypatch.setattr(Pictures, "read", lambda self, rows, *rest: counts.append(len(rows)) or read(self, rows, *rest))
    monkeypatch.setattr("gpudata.backends.reads.chunks", lambda *_: [slice(0, 2), slice(2, 4)])
    epochs(folder_of(tmp_path, FILES), 2, device="cuda")
    assert counts == [4, 2, 2, 4]


def test_a_picture_that_was_damaged_after_it_got_its_points_is_the_cpus_error(cuda, tmp_path):
    dataset, errors = folder_of(tmp_path, FILES, seek_points=True), []
    table = opened_sources(dataset)[0].table
    read = table.read

    def spoilt(indices, names, arena):
        columns, nbytes = read(indices, names, arena)
        blobs = columns["image"]
        for row in np.flatnonzero(indices == 2):
            blobs.data[blobs.starts[row] + 1000 : blobs.starts[row] + blobs.sizes[row]] = 0
        return columns, nbytes

    table.read = spoilt
    for device in (cuda, "cpu"):
        with pytest.raises(gd.DataError, match=r"2\.jpg.*truncated") as error:
            epochs(dataset, device=device)
        errors.append(str(error.value))
    assert errors[0] == errors[1]
    with pytest.warns(gd.DataWarning, match=r"2\.jpg"):
        assert len(epochs(dataset, device=cuda, on_error="skip")[0][0][0]["image"]) == 3


def test_a_state_resumes_under_any_decoder(cuda, tmp_path):
    dataset, options = folder_of(tmp_path, FILES, seek_points=True), OPTIONS | {"batch_size": 2, "shuffle": True}
    with gd.Loader(dataset, OPS, decode="cpu", **options) as loader:
        next(batches := iter(loader))
        state, expected = loader.state_dict(), list(batches)
    with gd.Loader(dataset, OPS, device=cuda, **options) as loader:
        loader.load_state_dict(state)
        assert_alike(on_host(list(loader)), expected)


def test_files_are_read_into_pinned_memory_and_cross_the_bus_once(machine, monkeypatch, tmp_path):
    dataset = folder_of(tmp_path, FILES, seek_points=True)
    monkeypatch.setattr(importlib.import_module("gpudata.backends.cuda.jpeg"), "gather", None)  # which would copy them
    epochs(dataset, device="cuda")
    assert 1 < machine.calls["copied", stand_in.H2D] / sum(map(len, FILES)) < 1.15


def test_files_without_points_do_not_cross_the_bus(machine, tmp_path):
    epochs(folder_of(tmp_path, FILES, seek_points=False), device="cuda")
    assert machine.calls["copied", stand_in.H2D] < sum(map(len, FILES)) / 3
    assert not machine.calls["jpeg::read_runs"]


def test_files_that_the_host_decodes_take_no_room_on_the_device(machine, tmp_path):
    dataset = shard_of(tmp_path, [picture(number, "PNG") for number in range(4)])
    (_, (auto,)), (_, (cpu,)) = (epochs(dataset, device="cuda", decode=decode) for decode in ("auto", "cpu"))
    assert auto["peak_device_bytes"] == cpu["peak_device_bytes"]


def test_calls_do_not_grow_with_the_batch_and_memory_is_kept_until_the_end(machine, tmp_path):
    machine.runs_kernels, dataset, found = False, folder_of(tmp_path, FILES, seek_points=True), []
    for size in (1, 8):
        options = OPTIONS | {"batch_size": 4 * size, "device": "cuda"}
        with gd.Loader(gd.concat([dataset] * size), [gd.CenterCrop(40), gd.MapBatch(dict)], **options) as loader:
            for _ in range(5):
                before = machine.calls.copy()
                assert sum(1 for _ in loader) == 1
            found.append({name: count for name, count in (machine.calls - before).items() if name[0] != "copied"})
        assert machine.nbytes() == machine.nbytes(pinned=True) == 0
    assert found[0] == found[1]
    assert found[0]["RawKernel.__call__"] == 5
    assert not found[0].keys() & {"Memory", "PinnedMemory", "free"}


@pytest.mark.parametrize(
    ("decode", "seek_points", "advised"),
    [("cpu", True, ["auto"]), ("auto", True, []), ("auto", False, ["gpu"])],
)
def test_bench_advises_a_decoder_that_would_use_the_gpu(machine, tmp_path, decode, seek_points, advised):
    dataset = folder_of(tmp_path, FILES, seek_points=seek_points)
    with gd.Loader(dataset, OPS, device="cuda", decode=decode, **OPTIONS) as loader:
        next(iter(loader))
        ideas = remedies.for_jpegs({"usage": loader.stats(), "epochs": None}, engine_of(loader), 0.5)
        assert [(idea.options["decode"], idea.lossy) for idea in ideas] == [(one, one == "gpu") for one in advised]


def test_threads_share_the_decoder(cuda, tmp_path):
    dataset = gd.concat([folder_of(tmp_path, FILES, seek_points=True)] * 4)
    options = {"batch_size": 2, "threads": 4, "prefetch": 4}
    assert_alike(load(dataset, OPS[:2], device=cuda, **options), load(dataset, OPS[:2], device="cpu", **options))
