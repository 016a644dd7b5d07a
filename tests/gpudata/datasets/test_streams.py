import itertools

import numpy as np
import pytest

import gpudata as gd
from tests.makers.numbered import ids_of, numbered_stream, steps_of


@pytest.mark.parametrize(
    ("last_batch", "last"), [("short", [[4]]), ("drop", []), ("pad", [[4, 4]])], ids=["short", "drop", "pad"]
)
def test_the_length_is_learnt_from_the_first_pass(last_batch, last):
    loader = gd.Loader(numbered_stream(5), batch_size=2, last_batch=last_batch)
    with pytest.raises(TypeError, match="first full pass"):
        len(loader)
    assert steps_of(loader) == steps_of(loader) == [[0, 1], [2, 3], *last]
    assert len(loader) == 2 + len(last)


def test_a_later_pass_is_not_cut_to_the_length_of_the_first():
    lengths = iter([2, 5, 3])
    loader = gd.Loader(gd.stream(lambda: range(next(lengths)), {"id": "data"}), batch_size=1)
    assert [ids_of(loader) for _ in range(3)] == [[0, 1], [0, 1, 2, 3, 4], [0, 1, 2]]


def test_looking_at_a_stream_that_comes_only_once_loses_nothing():
    once = iter(range(10))
    loader = gd.Loader(gd.stream(lambda: once, {"id": "data"}), batch_size=3)
    assert loader.spec["id"].shape == (None,)
    assert ids_of(loader) == list(range(10))
    with pytest.raises(gd.DataError, match="new iterator at each call"):
        list(loader)


def test_a_pass_that_was_left_teaches_no_length():
    with gd.Loader(numbered_stream(10**6), batch_size=1000, prefetch=50) as loader:
        next(iter(loader))
    with pytest.raises(TypeError):
        len(loader)


def test_an_endless_stream_is_not_replayed_to_reach_an_epoch():
    loader = gd.Loader(gd.stream(itertools.count, {"id": "data"}), batch_size=2, steps_per_epoch=2)
    loader.set_epoch(10**9)
    assert [ids_of(loader) for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_the_shuffle_buffer_is_seeded_and_bounded():
    def epochs(**options):
        loader = gd.Loader(numbered_stream(200), batch_size=32, shuffle_buffer=20, **options)
        return [ids_of(loader) for _ in range(2)]

    first, second = epochs(threads=1)
    assert sorted(first) == sorted(second) == list(range(200)) != first != second
    assert max(np.array(first) - np.arange(200)) == 19
    assert epochs(threads=3) == [first, second] != epochs(seed=1)


def test_streams_are_zipped_and_selected():
    def pictures():
        buffer = np.empty((4, 4), np.uint8)
        for buffer[:] in range(5):
            yield buffer, b"unused"

    zipped = gd.stream(pictures).select({"image": gd.Image("0")}).zip(numbered_stream(5))
    assert [sample["id"] for sample in zipped.select("id")] == list(range(5))
    (batch,) = gd.Loader(zipped, [gd.RandomCrop(2)], batch_size=5, shuffle=True)
    assert (list(batch), batch["image"].shape) == (["image", "id"], (5, 2, 2))
    assert batch["image"][:, 0, 0].tolist() == batch["id"].tolist()


def test_zipped_streams_must_end_together():
    short, long = numbered_stream(2), numbered_stream(3).select({"other": "id"})
    with pytest.raises(gd.DataError, match="stream of id ends after 2 samples"):
        list(short.zip(long))
    assert len(list(short.zip(long, strict=False))) == 2
    with pytest.raises(ValueError, match="Rename one"):
        short.zip(short)


def test_a_generators_error_is_not_taken_for_its_end():
    failures = [OSError("the cable fell out")]

    def samples():
        for number in range(8):
            if number == 5 and failures:
                raise failures.pop()
            yield {"id": number}

    loader = gd.Loader(gd.stream(samples, repeatable=True), batch_size=2, prefetch=4)
    with pytest.raises(OSError, match="sample 5 of the stream"):
        ids_of(loader)
    with pytest.raises(TypeError):
        len(loader)
    loader.load_state_dict(loader.state_dict())
    assert ids_of(loader) == [4, 5, 6, 7]


def test_bad_samples_are_skipped_by_their_number():
    data = gd.stream(lambda: ({"id": None if at in (4, 6) else at} for at in range(8)))
    loader = gd.Loader(data, batch_size=1, on_error="skip")
    with pytest.warns(gd.DataWarning):
        assert steps_of(loader) == [[0], [1], [2], [3], [], [5], [], [7]]
    assert [error.place for error in loader.errors] == ["sample 4 of the stream", "sample 6 of the stream"]
    assert (loader.stats()["samples"], loader.stats()["skipped"]) == (6, 2)


def test_a_wrong_call_names_its_cure():
    with pytest.raises(TypeError, match="Pass the function"):
        gd.stream(number for number in range(3))
    with pytest.raises(ValueError, match="no samples"):
        gd.stream(list)
    with pytest.raises(ValueError, match="repeatable=True"):
        gd.Loader(numbered_stream(4, repeatable=False), batch_size=1, shard=(0, 2))
    with pytest.raises(ValueError, match='"pad" or "drop"'):
        gd.Loader(numbered_stream(4), batch_size=1, shard=(0, 2))
    with pytest.raises(ValueError, match="leaves nothing of 4 samples"):
        list(gd.Loader(numbered_stream(4), batch_size=5, last_batch="drop"))


@pytest.mark.filterwarnings("ignore:left out")
def test_a_map_that_writes_in_place_changes_a_sample_once_despite_trials_errors_and_padding():
    def add_one(sample, rng):
        sample["x"] += 1
        if sample["id"] == 3:
            raise gd.DataError("bad")
        return sample

    stream = gd.stream(lambda: ({"id": number, "x": np.zeros((2, 2))} for number in range(6)))
    loader = gd.Loader(stream, [gd.Map(add_one)], batch_size=4, last_batch="pad", on_error="skip")
    assert loader.spec["x"].shape == (None, 2, 2)
    assert [np.unique(batch["x"]).tolist() for batch in loader] == [[1], [1]]


def test_a_list_that_its_maker_fills_again_is_copied():
    def words():
        held = [""]
        for held[0] in "abc":
            yield {"id": held}

    assert steps_of(gd.Loader(gd.stream(words), batch_size=3)) == [[["a"], ["b"], ["c"]]]


def test_a_stream_that_is_not_as_repeatable_as_declared_warns():
    starts = itertools.count(0, 10)
    stream = gd.stream(lambda: [0, *range(start := next(starts), start + 4)], {"id": "data"}, repeatable=True)
    with pytest.warns(UserWarning, match="sample 1 of the stream differs") as caught:
        assert ids_of(gd.Loader(stream, batch_size=2)) == [0, 10, 11, 12, 13]
    assert len(caught) == 1


def counted_runs(runs):
    def samples():
        runs.append(0)
        for k in range(6):
            runs[-1] += 1
            yield {"k": k, "image": np.full((2, 2), k), "parts": [np.zeros(1), np.zeros(2)]}

    return gd.stream(samples, {"k": "k", "image": gd.Image(), "parts": "parts"})


def test_a_cached_stream_runs_once_and_is_shuffled_anew():
    def spoil(sample, rng):
        sample["image"] += 1
        sample["parts"][0] += 1
        return {"k": sample["k"], "sum": sample["image"][0, 0] + sample["parts"][0][0]}

    runs = []
    with gd.Loader(counted_runs(runs).cache(), [gd.Map(spoil)], batch_size=6, shuffle=True) as loader:
        epochs = [batch for _ in range(3) for batch in loader]
    assert runs == [6]
    assert len({tuple(batch["k"]) for batch in epochs}) == 3
    for batch in epochs:
        assert sorted(batch["k"]) == list(range(6))
        assert batch["sum"].tolist() == (batch["k"] + 2).tolist()


def test_a_run_that_was_left_early_or_is_too_large_is_not_kept():
    runs = []
    cached = counted_runs(runs).cache()
    next(iter(cached))
    assert [len(list(cached)) for _ in range(2)] == [6, 6]
    assert runs[1:] == [6]
    small = counted_runs(runs := []).cache(1000)
    with pytest.warns(UserWarning, match="not cached.*1,000 bytes"):
        assert len(list(small)) == 6
    assert (len(list(small)), runs) == (6, [6, 6])
