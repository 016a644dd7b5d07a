import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import coordinates

COUNT = 20
DATASET = gd.arrays(
    {"image": [coordinates(40, 40)] * COUNT, "label": np.arange(COUNT)}, {"image": gd.Image(), "label": "label"}
)


def loader(ops=(gd.RandomCrop(4),), dataset=DATASET, **options):  # noqa: B008
    return gd.Loader(dataset, ops, **{"batch_size": 6, "repeats": 3, "shuffle": True} | options)


def epoch(batches, name="image"):
    return np.concatenate([batch[name] for batch in batches])


@pytest.mark.parametrize("order", [{}, {"shuffle_block": 2}, {"weights": np.ones(COUNT)}])
def test_each_chosen_sample_comes_three_times_and_the_epoch_keeps_its_length(order):
    batches = loader(**order)
    first, second = epoch(batches, "label"), epoch(batches, "label")
    assert len(batches) == 4
    assert first.tolist() == first[::3].repeat(3)[:COUNT].tolist()
    assert len(set(first)) == 7
    assert set(first) != set(second)


def test_each_has_its_own_draws():
    assert len(np.unique(epoch(loader()), axis=0)) == COUNT


def test_without_shuffling_each_epoch_goes_on_from_the_last():
    batches = loader(shuffle=False)
    assert [epoch(batches, "label")[::3].tolist() for _ in range(3)] == (np.arange(21) % COUNT).reshape(3, 7).tolist()


def test_threads_ranks_and_batch_sizes_change_nothing():
    whole = list(loader(batch_size=4, threads=1))
    np.testing.assert_array_equal(epoch(loader(batch_size=7, threads=3)), epoch(whole))
    ranks = zip(*(loader(batch_size=2, shard=(rank, 2)) for rank in range(2)), strict=True)
    np.testing.assert_array_equal(epoch(batch for step in ranks for batch in step), epoch(whole))


def test_a_state_resumes_exactly_and_only_with_the_same_repeats():
    first, second = loader(batch_size=4), loader(batch_size=4)
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    second.load_state_dict(state)
    np.testing.assert_array_equal(epoch(second), epoch(batches))
    with pytest.raises(ValueError, match="another repeats"):
        loader(batch_size=4, repeats=1).load_state_dict(state)


@pytest.mark.parametrize("mix", [gd.MixUp, gd.CutMix])
def test_a_mix_takes_another_sample_and_not_a_repeat(mix):
    shades = gd.arrays(
        {"image": np.arange(6.0).repeat(900).reshape(6, 30, 30), "label": np.arange(6)},
        {"image": gd.Image(), "label": "label"},
    )
    (batch,) = loader([mix(50, num_classes=6)], shades)
    assert (np.count_nonzero(batch["label"], axis=1) == 2).all()
    np.testing.assert_allclose(batch["image"].mean(axis=(1, 2)), batch["label"] @ np.arange(6), atol=1e-5)


@pytest.mark.filterwarnings("ignore::gpudata.DataWarning")
def test_a_source_is_asked_once_and_a_bad_sample_has_one_stand_in():
    asked = []

    class Source:
        def __len__(self):
            return 60

        def __getitem__(self, index):
            asked.append(index)
            if index == 1:
                raise gd.DataError("it is bad")
            return {"label": index}

    dataset = gd.source(Source())
    labels = next(iter(loader((), dataset, shuffle=False, on_error="replace", batch_size=60)))["label"]
    assert labels[3] == labels[4] == labels[5] != 1
    with loader((), dataset[2:8], shuffle=False, prefetch=1) as batches:
        asked.clear()
        list(batches)
    assert asked == [2, 3]


def test_what_cannot_be_repeated_is_refused():
    with pytest.raises(ValueError, match="repeats must be a whole number"):
        loader(repeats=True)
    with pytest.raises(ValueError, match="choose one"):
        loader([gd.RandomCrop(4, patches=2)])
    with pytest.raises(ValueError, match="repeats needs samples by index"):
        loader((), gd.stream(lambda: iter([{"x": 1}])))
