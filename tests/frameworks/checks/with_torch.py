import numpy as np
import PIL.Image
import pytest
import torch

import gpudata as gd
from tests.frameworks.checks.tensors import check_tensors
from tests.makers.batches import coordinates, one_batch
from tests.makers.guides import run_page, write_science_data
from tests.makers.numbered import ids_of, numbered


def test_tensors():
    check_tensors("torch", torch.Tensor, lambda tensor: tensor.float().numpy())


def test_the_page():
    names = run_page("pytorch.md")
    assert (names["images"].shape, names["checkpoint"]["loader"]["epoch"]) == ((4, 3, 32, 32), 2)
    assert names["loss"].isfinite()


def test_the_science_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_science_data()
    names = run_page("science.md")
    sharpened = gd.open("sharpened", ["data", "header/CDELT1"])
    assert len(sharpened) == len(names["test"])
    assert all(disc["data"].shape == (512, 512) and disc["header/CDELT1"] == 0.125 for disc in sharpened)
    for disc, source in zip(sharpened, names["test"], strict=True):
        assert (np.isnan(disc["data"][::4, ::4]) == np.isnan(source["hmi"])).all()


@pytest.mark.filterwarnings("error")
def test_an_inverse_keeps_the_gradient():
    values = torch.ones(2, requires_grad=True)
    gd.Normalize(1, 3).inverse(values).sum().backward()
    assert values.grad.tolist() == [3, 3]


def test_torch_datasets_are_sources_and_streams():
    class Pictures(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return PIL.Image.fromarray(coordinates(6 + 2 * index, 8)), torch.tensor(index)

    class Counting(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.arange(3.0, requires_grad=True))

    batch = one_batch(gd.source(Pictures(), ["image", "label"]), [gd.CenterCrop(6)])
    np.testing.assert_array_equal(batch["image"][:, 0, 0, 0], batch["label"])
    assert [batch.tolist() for batch in gd.Loader(gd.stream(Counting()), batch_size=2, output="data")] == [[0, 1], [2]]


def test_the_workers_of_a_data_loader_give_each_sample_once_in_a_new_order():
    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(gd.Loader(numbered(24), batch_size=4, shuffle=True, shard="auto"))

    workers = torch.utils.data.DataLoader(Batches(), batch_size=None, num_workers=2, multiprocessing_context="fork")
    first, second = ids_of(workers), ids_of(workers)
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second


def test_worker_processes_do_not_repeat_the_draws_of_torch():
    own = torch.Generator().manual_seed(0)
    draw = gd.Map(lambda sample, rng: {"id": torch.randint(2**62, (), generator=own).item()})
    with gd.Loader(numbered(16), [draw], batch_size=2, processes=2) as loader:
        assert len(set(ids_of(loader))) == 16
