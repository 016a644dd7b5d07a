"""Order and memory on the emulated GPU, where work runs as late as it may and every race is a fault."""

import ast
import gc
import sys
import threading
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import gpudata as gd
import gpudata.backends.cuda
from gpudata.loader import engine_of
from tests.cuda.emulation import consumers, stand_in
from tests.cuda.emulation.installing import PACKAGE, emulated
from tests.cuda.helpers import decoded, files_of, grainy_picture, load, picture, rice_files, shard_of
from tests.makers import fits
from tests.makers.batches import dataset_of, noise
from tests.makers.jpeg_writer import SAMPLINGS, written

IMAGES = noise((12, 8, 8, 3))
ONE_AT_A_TIME = {"batch_size": 1, "threads": 1, "prefetch": 1, "device": "cuda"}


def train(machine, patch, framework=None, ops=(), dataset=None, **options):
    """The user queues a read of each batch on a stream of their own and lets go of it at once, as training does."""
    stream, reads = stand_in.Stream(non_blocking=True), []
    if framework:
        patch.setitem(sys.modules, framework, getattr(consumers, framework)())
    dataset = dataset_of(IMAGES) if dataset is None else dataset
    with gd.Loader(dataset, ops, framework=framework, **ONE_AT_A_TIME | options) as loader, stream:
        for batch in loader:
            reads.append(batch["image"].read() if framework else batch["image"].read_on(stream.ptr))
    machine.drain()
    return np.concatenate(reads)


def by_framework(framework):
    return lambda machine, patch, _: np.testing.assert_array_equal(train(machine, patch, framework), IMAGES)


def after_a_function(machine, patch, _folder):
    found = train(machine, patch, ops=[gd.MapBatch(lambda batch: {"image": batch["image"] + 1})])
    np.testing.assert_array_equal(found, IMAGES + 1)


def from_rice(machine, patch, folder):
    dataset, images = rice_files(folder)
    np.testing.assert_array_equal(train(machine, patch, dataset=dataset), images)


def from_jpeg(machine, patch, folder):
    found = train(machine, patch, dataset=shard_of(folder, [picture(0)] * 4), decode="gpu")
    np.testing.assert_array_equal(found, [decoded(picture(0))] * 4)


def from_seek_points(machine, patch, folder):
    files = [grainy_picture(0), written(48, 150, SAMPLINGS[0], largest=1000, step=16)] * 2  # its values overflow
    found = train(machine, patch, dataset=shard_of(folder, files, seek_points=True))
    np.testing.assert_array_equal(found, list(map(decoded, files)))


def too_wide_for_jax(machine, patch, _folder):
    with np.testing.assert_raises_regex(ValueError, "JAX would turn"):
        train(machine, patch, "jax", dataset=dataset_of(IMAGES.astype(np.int64) << 32), ops=[gd.RandomVerticalFlip(1)])


def fetched_on_a_side_stream(machine, patch, _folder):
    """The usual prefetcher for torch: fetch on one stream, and compute on the default one."""
    side, reads = stand_in.Stream(non_blocking=True), []
    with gd.Loader(dataset_of(IMAGES), **ONE_AT_A_TIME) as loader, side:
        for batch in loader:
            arrived = side.record(stand_in.Event())
            stand_in.runtime.streamWaitEvent(0, arrived.ptr)
            reads.append(batch["image"].read_on(0))
    machine.drain()
    np.testing.assert_array_equal(np.concatenate(reads), IMAGES)


SCENARIOS = {
    **{name or "cupy": by_framework(name) for name in (None, "torch", "jax", "tensorflow")},
    **{
        one.__name__: one
        for one in (
            after_a_function,
            from_rice,
            from_jpeg,
            from_seek_points,
            too_wide_for_jax,
            fetched_on_a_side_stream,
        )
    },
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_batches_are_read_neither_too_early_nor_too_late(libraries, machine, monkeypatch, tmp_path, name):
    SCENARIOS[name](machine, monkeypatch, tmp_path)


FOLDER = Path(gpudata.backends.cuda.__file__).parent
WAITS = {"wait_event", "streamWaitEvent", "eventRecord", "synchronize", "block_until_ready", "numpy"}


def is_wait(node):
    return isinstance(node, ast.Attribute) and node.attr in WAITS and ast.unparse(node) != "jax.numpy"


def every_wait():
    for path in sorted(FOLDER.glob("*.py")):
        for node in filter(is_wait, ast.walk(ast.parse(path.read_text()))):
            yield pytest.param(path, (node.lineno, node.col_offset), id=f"{path.stem}:{node.lineno}:{node.attr}")


class TakeOut(ast.NodeTransformer):
    def __init__(self, place):
        self.place = place

    def visit_Attribute(self, node):
        if is_wait(node) and (node.lineno, node.col_offset) == self.place:
            return ast.parse("lambda *_: None", mode="eval").body
        return self.generic_visit(node)


@pytest.mark.parametrize(("path", "place"), [*every_wait(), pytest.param(FOLDER / "schedule.py", None, id="none")])
def test_taking_out_any_one_wait_fails_a_scenario(libraries, compiler, monkeypatch, tmp_path_factory, path, place):
    tree = ast.fix_missing_locations(TakeOut(place).visit(ast.parse(path.read_text())))
    for scenario in SCENARIOS.values():
        try:
            with emulated(rewritten=(f"{PACKAGE}.{path.stem}", tree)) as machine:
                scenario(machine, monkeypatch, tmp_path_factory.mktemp("data"))
        except (AssertionError, gd.DataError):
            assert place is not None
            return
    assert place is None, "no scenario noticed"


def calls_a_batch(machine, dataset, ops, batch_size, **options):
    """Once the ring and the pool are full."""
    with gd.Loader(dataset, ops, **ONE_AT_A_TIME | {"batch_size": batch_size} | options) as loader:
        for epoch in range(3):
            if epoch == 2:
                before = machine.calls.copy()
            for _ in loader:
                pass
        during = machine.calls - before
    batches = during["copies", stand_in.H2D]
    return {name: round(count / batches) for name, count in during.items() if name[0] != "copied"}, during


def test_calls_do_not_grow_with_the_batch_and_nothing_is_allocated(machine):
    ops, found = [gd.RandomResizedCrop(4), gd.Normalize(3, 2)], []
    for size in (1, 16):
        dataset = gd.arrays(
            {"image": noise((20 * size, 8, 8, 3)), "label": np.arange(20 * size)},
            {"image": gd.Image(), "label": "label"},
        )
        each, total = calls_a_batch(machine, dataset, ops, size)
        assert not total.keys() & {"Memory", "PinnedMemory", "free", "RawModule.get_function"}
        assert abs(total["copies", stand_in.H2D] - 20) <= 2  # one for each batch, give or take those made ahead
        found.append(each)
    assert found[0] == found[1]
    assert found[0]["RawKernel.__call__"] == 1


def test_a_slot_that_is_outgrown_frees_nothing_and_stops_growing(machine):
    """Freeing would wait for all the training that is queued."""
    images = [np.zeros((side, 1500), np.uint8) for side in (900, 1000, 1100, 4000, 1000, 1500) * 2]
    machine.runs_kernels = False
    with gd.Loader(dataset_of(images), **ONE_AT_A_TIME | {"batch_size": 2, "ragged": True}) as loader:
        for _ in range(3):
            before = machine.calls.copy()
            assert sum(1 for _ in loader) == 6
        assert "PinnedMemory" not in machine.calls - before
        assert machine.nbytes(pinned=True) < 2 * 2.5 * 5100 * 1500
        assert not machine.calls["free"]


def test_stored_bytes_cross_the_bus_and_only_those_under_the_crop(machine, tmp_path):
    image = fits.noise((400, 400), np.int16, spread=4)
    dataset = files_of(tmp_path, [fits.compressed(image, ("BSCALE", 0.5))] * 2)
    with gd.Loader(dataset, [gd.CenterCrop((40, 400))], **ONE_AT_A_TIME | {"batch_size": 2}) as loader:
        batch = next(iter(loader))
    launches = machine.calls["expand_rice"]
    assert launches == machine.calls["copies", stand_in.H2D]
    assert machine.calls["copied", stand_in.H2D] / launches < batch["image"].nbytes / 3


def test_memory_is_reported_grows_with_held_batches_and_is_released(machine):
    images = noise((30, 160, 160, 3))
    machine.runs_kernels = False
    with gd.Loader(dataset_of(images), **ONE_AT_A_TIME) as loader:
        for _ in loader:
            pass
        streaming, held = engine_of(loader).pipeline.device.memory()["device"], list(loader)
        assert streaming < 8 * images[0].nbytes + 2 * 1.3 * 2**20
        assert (
            20 * images[0].nbytes
            < engine_of(loader).pipeline.device.memory()["device"] - streaming
            < 35 * images[0].nbytes
        )
    del held[1:], _
    gc.collect()
    assert engine_of(loader).pipeline.device.memory()["device"] == machine.nbytes() < 1.2 * images[0].nbytes
    assert machine.nbytes(pinned=True) == 0
    held.clear()
    assert machine.nbytes() == 0


def test_running_out_of_memory_names_the_cure(machine):
    machine.capacity = 3 * 2**20
    with pytest.raises(MemoryError, match="Lower batch_size or prefetch, hold fewer batches"):
        load(dataset_of(noise((30, 160, 160, 3))), device="cuda", batch_size=1)


def test_abandoned_jobs_leave_nothing_behind(machine):
    def fussy(batch):
        if 5 in batch["label"].get():
            raise gd.DataError("not five")
        return batch

    dataset = gd.arrays({"image": IMAGES, "label": np.arange(12)}, {"image": gd.Image(), "label": "label"})
    ops = [gd.RandomVerticalFlip(1), gd.MapBatch(fussy)]
    with warnings.catch_warnings(action="ignore", category=gd.DataWarning):
        batches = load(dataset, ops, device="cuda", batch_size=4, threads=2, prefetch=2, on_error="skip")
    np.testing.assert_array_equal(
        np.concatenate([batch["image"] for batch in batches]), np.delete(IMAGES, 5, 0)[:, ::-1]
    )
    gc.collect()
    assert machine.nbytes() == machine.nbytes(pinned=True) == 0


def test_a_job_that_outlasts_close_frees_its_slot(machine, monkeypatch):
    monkeypatch.setattr("gpudata.runtime.workers._PATIENCE_SECONDS", 0)
    began, may_end, threads = threading.Event(), threading.Event(), []

    def slow(batch):
        if threads.append(threading.current_thread()) or len(threads) == 2:
            began.set()
            may_end.wait()
        return batch

    with gd.Loader(dataset_of(IMAGES), [gd.MapBatch(slow)], **ONE_AT_A_TIME) as loader:
        next(iter(loader))
        began.wait()
    may_end.set()
    threads[0].join()
    gc.collect()
    assert machine.nbytes() == machine.nbytes(pinned=True) == 0


def test_a_function_cannot_return_what_nothing_would_order(machine):
    class Foreign:
        __dlpack__ = None

    with pytest.raises(TypeError, match="must return CuPy or NumPy arrays, not Foreign"):
        load(dataset_of(IMAGES), [gd.MapBatch(lambda batch: {"image": Foreign()})], device="cuda")


def test_ragged_values_after_a_function_return_to_the_host_for_later_ops(machine):
    dataset = gd.arrays(
        {"image": IMAGES[:2], "words": [np.arange(2), np.arange(3)]}, {"image": gd.Image(), "words": "words"}
    )
    (batch,) = load(dataset, [gd.MapBatch(dict), gd.CenterCrop(2)], device="cuda", ragged="words")
    assert [words.tolist() for words in batch["words"]] == [[0, 1], [0, 1, 2]]


def test_tensorflow_gets_int32_in_host_memory(machine, monkeypatch):
    found = train(machine, monkeypatch, "tensorflow", [gd.Cast("int32")])
    np.testing.assert_array_equal(found, IMAGES)
    assert not machine.calls["ndarray.__dlpack__"]


@pytest.mark.parametrize(
    ("until", "kernels"), [("read", set()), ("decode", {"expand_rice"}), (None, {"expand_rice", "copy<u16>"})]
)
def test_the_ladder_stops_where_it_is_told(machine, tmp_path, until, kernels):
    with (
        gd.Loader(rice_files(tmp_path)[0], **ONE_AT_A_TIME) as loader,
        closing(engine_of(loader).variant(until)) as variant,
    ):
        assert len(list(variant.batches())) == 4
        variant.pipeline.device.synchronize()
        seconds = variant.meter.seconds
    assert machine.calls.keys() & {"expand_rice", "copy<u16>"} == kernels
    assert bool(machine.calls["copied", stand_in.H2D]) == bool(kernels)
    assert seconds["copy"] >= 4 * 0.25e-3
    assert ("gpu_decode" in seconds) == bool(kernels)


def test_copy_in_sends_pinned_bytes(machine):
    with gd.Loader(dataset_of(IMAGES), **ONE_AT_A_TIME) as loader:
        for _ in range(5):
            engine_of(loader).pipeline.device.copy_in(100_000)
        engine_of(loader).pipeline.device.synchronize()
        assert engine_of(loader).meter.seconds["copy"] == pytest.approx(5 * 0.25e-3)
    assert machine.calls["copied", stand_in.H2D] == pytest.approx(500_000, rel=0.01)
