"""What each framework does to a batch that it takes by DLPack, and how the loader makes up for it."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np
import pytest

import gpudata as gd
from gpudata.loader import engine_of
from tests.cuda.emulation import consumers, stand_in
from tests.cuda.emulation.machine import Fault, Machine
from tests.makers.batches import dataset_of, noise

IMAGES = noise((12, 8, 8, 3))
ONE_AT_A_TIME = {"batch_size": 1, "threads": 1, "prefetch": 1, "device": "cuda"}


def _added_in_place(batch: dict[str, Any]) -> dict[str, Any]:
    stand_in.copyto(batch["x"], batch["x"] + batch["x"].dtype.type(1))
    return batch


def for_jax(machine: Machine, values: np.ndarray, made: str) -> np.ndarray:
    """What JAX makes of these values, when they are uploaded, rendered, or written by a MapBatch."""
    if made == "uploaded":
        dataset, ops = gd.arrays({"x": values[np.newaxis]}, {"x": gd.Value()}), []
    elif made == "rendered":
        dataset, ops = gd.arrays({"x": values.reshape(1, 1, -1)}, {"x": gd.Image()}), [gd.RandomVerticalFlip(1)]
    else:
        dataset, ops = gd.arrays({"x": values[np.newaxis] - 1}, {"x": gd.Value()}), [gd.MapBatch(_added_in_place)]
    with gd.Loader(dataset, ops, framework="jax", **ONE_AT_A_TIME) as loader:
        (found,) = [batch["x"].read() for batch in loader]
    machine.drain()
    return found.ravel()


@pytest.mark.parametrize("made", ["uploaded", "rendered", "written"])
@pytest.mark.parametrize(
    ("dtype", "fitting", "lost"),
    [("int64", -(2**31), -(2**31) - 1), ("int64", 2**31 - 1, 2**31), ("uint64", 2**32 - 1, 2**64 - 1)],
)
def test_jax_gets_integers_unchanged_or_not_at_all(
    machine: Machine, monkeypatch: pytest.MonkeyPatch, made: str, dtype: str, fitting: int, lost: int
) -> None:
    monkeypatch.setitem(sys.modules, "jax", consumers.jax())
    good, bad = (np.array([5] * 3000 + [last], dtype) for last in (fitting, lost))
    assert for_jax(machine, good, made).tolist() == good.tolist()
    assert bool(machine.calls["find_outside"]) == (made != "uploaded")
    with pytest.raises(ValueError, match=f"JAX would turn {lost} into another number"):
        for_jax(machine, bad, made)
    monkeypatch.setitem(sys.modules, "jax", consumers.jax(x64=True))
    assert for_jax(machine, bad, made).tolist() == bad.tolist()


def test_an_empty_field_does_not_vouch_for_the_next_one(machine: Machine, monkeypatch: pytest.MonkeyPatch) -> None:
    """They have the same address."""
    monkeypatch.setitem(sys.modules, "jax", consumers.jax())
    dataset = gd.arrays({"empty": np.zeros((1, 0), np.int64), "id": np.array([2**40])})
    with gd.Loader(dataset, framework="jax", **ONE_AT_A_TIME) as loader, pytest.raises(ValueError, match="JAX would"):
        list(loader)


@pytest.mark.parametrize(("visible", "name"), [({0: 1, 1: 1}, "GPU:1"), ({1: 1}, "GPU:0"), ({0: 3, 1: 1}, "GPU:3")])
def test_tensorflow_gets_batches_under_its_own_number(
    machine: Machine, monkeypatch: pytest.MonkeyPatch, visible: dict[int, int], name: str
) -> None:
    machine.local.device = 1
    monkeypatch.setitem(sys.modules, "tensorflow", consumers.tensorflow(visible))
    with gd.Loader(dataset_of(IMAGES), framework="tensorflow", **ONE_AT_A_TIME) as loader:
        reads, names = zip(*[(batch["image"].read(), batch["image"].device) for batch in loader], strict=True)
    machine.drain()
    np.testing.assert_array_equal(np.concatenate(reads), IMAGES)
    assert set(names) == {name}


def test_tensorflow_gets_copies_from_a_gpu_that_it_does_not_use(
    machine: Machine, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(sys.modules, "tensorflow", consumers.tensorflow({1: 1}))
    with (
        gd.Loader(dataset_of(IMAGES), framework="tensorflow", **ONE_AT_A_TIME) as loader,
        pytest.warns(RuntimeWarning, match="does not use cuda:0.*CUDA_VISIBLE_DEVICES") as caught,
    ):
        reads = [batch["image"].read() for batch in loader]
    np.testing.assert_array_equal(np.concatenate(reads), IMAGES)
    assert len(caught) == 1


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_a_worker_that_waits_for_a_training_step_holds_up_no_other(
    machine: Machine, monkeypatch: pytest.MonkeyPatch, framework: str
) -> None:
    monkeypatch.setitem(sys.modules, framework, getattr(consumers, framework)())
    with gd.Loader(dataset_of(IMAGES), framework=framework, **ONE_AT_A_TIME) as loader:
        launching, locked = engine_of(loader).pipeline.device._device.launching, []
        machine.while_held_up = lambda: locked.append(launching.locked())
        for batch in loader:
            batch["image"].read()
    assert set(locked) == {False}


def test_a_block_whose_readers_are_done_is_reused_first(machine: Machine) -> None:
    from gpudata.backends.cuda.device import Device
    from gpudata.backends.cuda.handover import StreamReader
    from gpudata.backends.cuda.memory import Pool

    pool, streams = Pool(Device(0)), [stand_in.Stream(non_blocking=True) for _ in range(2)]
    blocks, leases = map(list, zip(pool.take(100), pool.take(100), strict=True))
    for block, stream in zip(blocks, streams, strict=True):
        block.readers.add(StreamReader(stream.ptr))
        stand_in.ndarray((1,), np.uint8, stand_in.MemoryPointer(leases.pop(0), 0)).read_on(stream.ptr)
    pool.recycle()
    streams[1].record(stand_in.Event(block=True)).synchronize()
    first, _lease = pool.take(100)
    assert (first, pool.take(100)[0]) == (blocks[1], blocks[0])


def read_on_a_third_stream(machine: Machine, torch: Any, joins: bool) -> np.ndarray:
    third, reads = stand_in.Stream(non_blocking=True), []
    with gd.Loader(dataset_of(IMAGES), framework="torch", **ONE_AT_A_TIME) as loader:
        for batch in loader:
            third.wait_event(torch.stream.record(stand_in.Event()))
            reads.append(batch["image"].array.read_on(third.ptr))
            batch["image"].record_stream(third)
            if joins:
                torch.stream.wait_event(third.record(stand_in.Event()))
    machine.drain()
    return np.concatenate(reads)


def test_a_third_stream_is_safe_if_the_fetching_one_waits_for_it_and_not_by_record_stream(
    machine: Machine, monkeypatch: pytest.MonkeyPatch
) -> None:
    """As docs/reference/cuda.md says."""
    monkeypatch.setitem(sys.modules, "torch", torch := consumers.torch())
    np.testing.assert_array_equal(read_on_a_third_stream(machine, torch, joins=True), IMAGES)
    with suppress(Fault):  # which may come from any thread, or from the last wait
        read_on_a_third_stream(machine, torch, joins=False)
    assert "nothing orders" in machine.faults[0]
    with suppress(Fault):
        machine.drain()
    machine.faults.clear()
