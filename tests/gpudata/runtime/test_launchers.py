import os
import warnings

import numpy as np
import pytest

import gpudata as gd
from gpudata.runtime.launchers import local_rank
from tests.gpudata.datasets.making import open_examples
from tests.gpudata.numbered import ids_of, numbered, numbered_stream


@pytest.fixture
def launch(monkeypatch):
    monkeypatch.setattr(os, "environ", {"GPUDATA_INDEX_DIR": os.environ["GPUDATA_INDEX_DIR"]})
    return lambda variables: os.environ.update(pair.split("=") for pair in variables.split())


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


def test_only_a_shuffled_loader_without_a_shard_warns(launch):
    launch("RANK=1 WORLD_SIZE=2")
    with pytest.warns(UserWarning, match='shard="auto"') as caught:
        gd.Loader(numbered(8), batch_size=1, shuffle=True)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        gd.Loader(numbered(8), batch_size=1)
        gd.Loader(numbered(8), batch_size=1, shuffle=True, shard=(0, 1))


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
