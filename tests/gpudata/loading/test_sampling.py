import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudata as gd
from gpudata.loading.order import Blocks, Order
from tests.makers.numbered import ids_of, numbered, numbered_stream
from tests.makers.sources import open_examples


def test_weights_set_how_often_samples_come():
    weights = np.array([0, 1, 2, 3, 0, 40, 0.5, 3.5, 0])
    loader, wanted = gd.Loader(numbered(9), batch_size=9, weights=weights), weights / weights.sum() * 9
    counts = np.array([np.bincount(ids_of(loader), minlength=9) for _ in range(400)])
    assert np.abs(counts - wanted).max() < 2
    np.testing.assert_allclose(counts.mean(axis=0), wanted, atol=0.1)
    assert not counts[:, weights == 0].any()


def test_weights_may_be_a_field():
    assert ids_of(gd.Loader(numbered(2), batch_size=2, weights="id")) == [1, 1]


def test_balance_draws_classes_equally_and_reaches_every_sample(tmp_path):
    kinds = ["rare" if at % 10 == 0 else "odd" if at % 2 else "even" for at in range(60)]
    data = open_examples(tmp_path, [{"id": at, "kind": kind} for at, kind in enumerate(kinds)])
    loader = gd.Loader(data, batch_size=16, balance="kind")
    epochs = [np.ravel(ids_of(loader)) for _ in range(12)]
    for ids in epochs:
        assert np.unique(np.array(kinds)[ids], return_counts=True)[1].tolist() == [20, 20, 20]
    assert set(np.concatenate(epochs)) == set(range(60))


@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 3))
def test_a_block_shuffle_gives_each_sample_once_in_runs(count, size, epoch):
    indices = Order(count, count, Blocks(size)).picks(epoch, 0).indices
    assert sorted(indices) == list(range(count))
    assert (np.flatnonzero(np.diff(indices) % count != 1) % size == size - 1).all()


def test_blocks_change_order_and_edges_with_the_epoch():
    loader = gd.Loader(numbered(1000), batch_size=500, shuffle_block=10)
    starts = [np.array(ids_of(loader)[::10]) for _ in range(4)]
    assert all((np.diff(one) != 10).mean() > 0.9 for one in starts)
    assert len({one[0] % 10 for one in starts}) > 1


@pytest.mark.parametrize("options", [{"weights": "id"}, {"balance": "id"}, {"shuffle_block": 4}])
def test_ranks_share_out_the_same_order(options):
    ranks = [gd.Loader(numbered(24), batch_size=2, shard=(rank, 3), **options) for rank in range(3)]
    together = [number for step in zip(*ranks, strict=True) for number in ids_of(step)]
    assert together == ids_of(gd.Loader(numbered(24), batch_size=6, **options))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (numbered(3), {"weights": [1, 2]}, "each of 3 samples"),
        (numbered(3), {"weights": [1, -1, 2]}, "sample 1 has -1"),
        (numbered(3), {"weights": [1, 1, np.nan]}, "sample 2 has nan"),
        (numbered(3), {"weights": [0, 0, 0]}, "all zero"),
        (numbered(3), {"balance": "idd"}, "Did you mean 'id'"),
        (numbered(3), {"balance": True}, "must name the field"),
        (gd.arrays({"y": np.eye(3)}), {"balance": "y"}, "a single 'y'"),
        (numbered(3), {"balance": "id", "shuffle_block": 2}, "choose one"),
        (numbered(3), {"shuffle_buffer": 2}, "for streams"),
        (numbered_stream(3), {"balance": "id"}, "a stream cannot"),
    ],
)
def test_a_wrong_call_names_its_cure(data, options, message):
    with pytest.raises(ValueError, match=message):
        gd.Loader(data, batch_size=1, **options)


@pytest.mark.filterwarnings("ignore:left out")
def test_a_sample_without_weight_replaces_no_other():
    def all_but_the_first(sample, rng):
        if sample["id"] == 0:
            raise gd.DataError("bad")
        return sample

    options = {"batch_size": 20, "weights": [1, 1, 1] + [0] * 17, "on_error": "replace"}
    assert set(ids_of(gd.Loader(numbered(20), [gd.Map(all_but_the_first)], **options))) == {1, 2}
