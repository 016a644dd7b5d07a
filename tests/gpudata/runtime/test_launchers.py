import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gpudata as gd
from gpudata.benchmarking.defaults import loader_for
from gpudata.runtime.launchers import local_rank
from tests.makers.numbered import ids_of, numbered, numbered_stream, saved, steps_of
from tests.makers.sources import open_examples


@pytest.fixture
def launch(monkeypatch):
    monkeypatch.setattr(os, "environ", {"GPUDATA_INDEX_DIR": os.environ["GPUDATA_INDEX_DIR"]})
    return lambda variables: os.environ.update(pair.split("=") for pair in variables.split())


@pytest.fixture
def form_group(monkeypatch):
    """What gpudata asks of torch.distributed. tests/frameworks has the real one."""

    def form(rank, world_size):
        group = SimpleNamespace(get_rank=lambda: rank, get_world_size=lambda: world_size)
        group.is_available = group.is_initialized = lambda: True
        monkeypatch.setitem(sys.modules, "torch.distributed", group)

    return form


@pytest.fixture
def become_worker(monkeypatch):
    def become(number, count, seed=0, dataset=()):
        info = SimpleNamespace(id=number, num_workers=count, seed=seed + number, dataset=dataset)
        data = SimpleNamespace(get_worker_info=lambda: info, IterableDataset=tuple)
        monkeypatch.setitem(sys.modules, "torch.utils.data", data)

    return become


@pytest.mark.parametrize(
    ("variables", "shard", "local"),
    [
        ("", (0, 1), 0),
        ("RANK=2 WORLD_SIZE=4 LOCAL_RANK=1", (2, 4), 1),
        ("HOROVOD_RANK=2 HOROVOD_SIZE=4 HOROVOD_LOCAL_RANK=1", (2, 4), 1),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1", (2, 4), 1),
        ("PMI_RANK=2 PMI_SIZE=4", (2, 4), 0),
        ("SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1", (2, 4), 1),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", (0, 1), 0),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 RANK=3 WORLD_SIZE=4 LOCAL_RANK=1", (3, 4), 1),
    ],
)
def test_auto_reads_the_launcher(launch, variables, shard, local):
    launch(variables)
    loader = gd.Loader(numbered(8), batch_size=1, shard="auto")
    assert (loader.shard, local_rank(), ids_of(loader)) == (shard, local, list(range(shard[0], 8, shard[1])))


def test_the_first_rank_says_what_it_found(launch, capsys):
    launch("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4")
    gd.Loader(numbered(8), batch_size=1, shard="auto")
    assert "4 ranks, from srun's SLURM_PROCID" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "message"),
    [("RANK=1", "only RANK is set"), ("RANK=x WORLD_SIZE=2", "RANK must be"), ("RANK=2 WORLD_SIZE=2", "rank <")],
)
def test_variables_that_make_no_sense_are_refused(launch, variables, message):
    launch(variables)
    with pytest.raises(ValueError, match=message):
        gd.Loader(numbered(8), batch_size=1, shard="auto")


@pytest.mark.parametrize(
    ("data", "order"),
    [(numbered, {"shuffle": True}), (numbered, {"balance": "id"}), (numbered_stream, {"shuffle_buffer": 4})],
)
def test_a_shuffled_loader_without_a_shard_is_refused_among_ranks(launch, data, order):
    launch("RANK=1 WORLD_SIZE=2")
    options = {"batch_size": 1, "last_batch": "drop"}
    with pytest.raises(ValueError, match=r'one of 2 ranks.*shard="auto".*shard=\(0, 1\)'):
        gd.Loader(data(8), **options, **order)
    assert len(ids_of(gd.Loader(data(8), **options, **order, shard="auto"))) == 4
    assert len(ids_of(gd.Loader(data(8), **options, **order, shard=(0, 1)))) == 8
    assert ids_of(gd.Loader(data(8), **options)) == list(range(8))


@pytest.mark.parametrize(
    ("variables", "local"),
    [
        ("WORLD_SIZE=2 NODE_RANK=0 LOCAL_RANK=1", 1),
        ("SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=3", 0),
        ("RANK=0 WORLD_SIZE=1", 0),
    ],
)
def test_a_group_outranks_the_variables(launch, form_group, variables, local):
    launch(variables)
    form_group(1, 2)
    assert (gd.Loader(numbered(8), batch_size=1, shard="auto").shard, local_rank()) == ((1, 2), local)


@pytest.mark.parametrize("variables", ["", "WORLD_SIZE=2 NODE_RANK=0 LOCAL_RANK=1"])
def test_a_loader_follows_a_group_that_is_formed_after_it(launch, form_group, variables):
    launch(variables)
    early, unsharded, expected = (
        gd.Loader(numbered(8), batch_size=2, shuffle=True, shard=shard) for shard in ("auto", None, (1, 2))
    )
    early.set_epoch(3)
    expected.set_epoch(3)
    form_group(1, 2)
    assert (len(early), early.shard, steps_of(early)) == (2, (1, 2), steps_of(expected))
    with pytest.raises(ValueError, match="one of 2 ranks, from torch"):
        iter(unsharded)


def test_bench_and_export_take_all_the_data_under_a_launcher(launch, tmp_path):
    launch("RANK=1 WORLD_SIZE=2")
    measured, _ = loader_for(gd.Recipe(options={"device": "cpu"}), numbered(8))
    gd.export(numbered(8), tmp_path / "out", to="tfrecord", shuffle=True)
    exported = gd.Loader(gd.open(tmp_path / "out"), batch_size=8)
    assert sorted(ids_of(measured)) == sorted(ids_of(exported)) == list(range(8))


def test_a_state_of_one_rank_is_not_carried_into_a_group(launch, form_group):
    loader = gd.Loader(numbered(8), batch_size=2, shard="auto")
    next(iter(loader))
    loader.load_state_dict(saved(loader))
    form_group(1, 2)
    with pytest.raises(ValueError, match="global_batch_size"):
        iter(loader)


def test_a_loader_does_not_wait_for_a_group_that_nobody_will_form(launch):
    launch("WORLD_SIZE=2 NODE_RANK=1")
    loader = gd.Loader(numbered(8), batch_size=1, shard="auto")
    with pytest.raises(ValueError, match="only WORLD_SIZE is set"):
        iter(loader)


def test_the_workers_of_every_rank_have_their_own_samples(launch, become_worker):
    ids = []
    for rank, worker in np.ndindex(2, 3):
        launch(f"RANK={rank} WORLD_SIZE=2")
        become_worker(worker, 3, seed=100 * rank)
        ids += ids_of(gd.Loader(numbered(24), batch_size=2, shuffle=True, shard="auto"))
    assert sorted(ids) == list(range(24))


def test_workers_shuffle_anew_for_each_pass_unless_the_epoch_is_set(launch, become_worker):
    def ids(seed, epoch=None):
        found = []
        for worker in range(2):
            become_worker(worker, 2, seed)
            loader = gd.Loader(numbered(24), batch_size=4, shuffle=True, shard="auto")
            if epoch is not None:
                loader.set_epoch(epoch)
            found += ids_of(loader)
        assert sorted(found) == list(range(24))
        return found

    assert ids(seed=1) != ids(seed=2)
    assert ids(seed=1, epoch=0) == ids(seed=2, epoch=0)


def test_a_shard_that_workers_would_share_is_refused(launch, become_worker):
    become_worker(1, 2)
    for shard in [None, (0, 2), (0, 3)]:
        with pytest.raises(ValueError, match=r'DataLoader.*shard="auto"'):
            gd.Loader(numbered(12), batch_size=1, shard=shard)
    for shard in [(0, 1), (1, 2), (1, 4), (2, 4)]:
        assert gd.Loader(numbered(12), batch_size=1, shard=shard).shard == shard
    become_worker(1, 2, dataset=["by index"])
    assert len(gd.Loader(numbered(12), batch_size=1)) == 12


@pytest.mark.parametrize("world_size", [1, 3, 8])
@pytest.mark.parametrize("kind", ["file", "stream"])
def test_a_score_weighted_by_valid_is_the_same_on_any_ranks(tmp_path, kind, world_size):
    data = open_examples(tmp_path, [{"id": at} for at in range(37)]) if kind == "file" else numbered_stream(37)
    options = {"batch_size": 4, "shuffle": True, "last_batch": "pad"}
    ranks = [list(gd.Loader(data, shard=(rank, world_size), **options)) for rank in range(world_size)]
    assert {len(batches) for batches in ranks} == {-(-37 // (4 * world_size))}
    ids, valid = (np.concatenate([batch[name].ravel() for rank in ranks for batch in rank]) for name in ("id", "valid"))
    assert np.average(ids**2, weights=valid) == np.mean(np.arange(37) ** 2)


def test_a_shard_may_be_numpy_numbers():
    assert ids_of(gd.Loader(numbered(4), batch_size=2, shard=tuple(np.array([1, 2])))) == [2, 3]
