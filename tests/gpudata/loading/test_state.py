import json
import shutil

import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import noise
from tests.makers.numbered import ids_of, numbered, numbered_stream, saved

COUNT = 14
IMAGES, FIELDS = noise((COUNT, 8, 8, 3)), {"image": gd.Image(), "id": "id"}
OPS = [gd.RandomCrop(4), gd.RandomHorizontalFlip()]


def pictures():
    return gd.arrays({"image": IMAGES, "id": np.arange(COUNT)}, FIELDS)


def picture_stream():
    return gd.stream(lambda: ({"image": IMAGES[at], "id": at} for at in range(COUNT)), FIELDS, repeatable=True)


def contents(batch):
    return batch["id"].tolist(), batch["image"].tobytes()


@pytest.mark.filterwarnings("ignore:the data ran out")
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (pictures, {"shuffle": True}),
        (pictures, {"shuffle": True, "steps_per_epoch": 3}),
        (pictures, {"shuffle": True, "steps_per_epoch": 3, "repeat": True}),
        (pictures, {"weights": np.arange(COUNT)}),
        (pictures, {"shuffle_block": 3}),
        (picture_stream, {"shuffle_buffer": 5}),
        (picture_stream, {"shuffle": True, "steps_per_epoch": 3}),
        (picture_stream, {"shuffle": True, "steps_per_epoch": 3, "repeat": True}),
    ],
)
def test_resuming_anywhere_gives_the_uninterrupted_batches(data, options):
    def run(loader, first_epoch):
        for epoch in range(first_epoch, 3):
            loader.set_epoch(epoch)
            for batch in loader:
                yield epoch, contents(batch)
            yield epoch, "end"

    loader = gd.Loader(data(), OPS, batch_size=4, threads=1, **options)
    events, states = zip(*((event, saved(loader)) for event in run(loader, 0)), strict=True)
    for at, state in enumerate(states):
        with gd.Loader(data(), OPS, batch_size=4, threads=3, **options) as resumed:
            resumed.load_state_dict(state)
            assert saved(resumed) == state
            assert tuple(run(resumed, resumed.epoch)) == events[at + 1 :]


@pytest.mark.parametrize("data", [pictures, picture_stream])
def test_resuming_on_another_number_of_ranks(data):
    def rank(number, world_size):
        shard = (number, world_size)
        return gd.Loader(data(), OPS, batch_size=6 // world_size, shuffle=True, last_batch="pad", shard=shard)

    first = rank(1, 2)
    next(iter(first))
    ranks = [rank(number, 3) for number in range(3)]
    for loader in ranks:
        loader.load_state_dict(saved(first))
    steps = [{name: np.concatenate([b[name] for b in step]) for name in FIELDS} for step in zip(*ranks, strict=True)]
    assert list(map(contents, steps)) == list(map(contents, rank(0, 1)))[1:]


def test_the_state_is_small_and_counts_only_what_was_delivered():
    loader = gd.Loader(numbered(100), batch_size=2, prefetch=8)
    for step, _ in enumerate(loader):
        if step == 2:
            break
    state = saved(loader)
    assert (state["version"], state["epoch"], state["step"], loader.step) == (1, 0, 3, 3)
    assert len(json.dumps(state)) < 400
    loader.load_state_dict(state)
    assert (len(loader), ids_of(loader)) == (50, list(range(6, 100)))


def test_an_endless_epoch_resumes():
    loaders = [gd.Loader(numbered(6), batch_size=4, shuffle=True, repeat=True) for _ in range(2)]
    batches = iter(loaders[0])
    ids_of(next(batches) for _ in range(5))
    loaders[1].load_state_dict(saved(loaders[0]))
    resumed = iter(loaders[1])
    assert ids_of(next(resumed) for _ in range(5)) == ids_of(next(batches) for _ in range(5))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (numbered(11), {}, "other data"),
        (numbered(11)[1:], {}, "other data"),
        (numbered_stream(10), {}, "other data"),
        (numbered(10), {"seed": 1}, "another seed: 0, where this loader has 1"),
        (numbered(10), {"shard": (0, 2)}, "global_batch_size"),
        (numbered(10), {"balance": "id"}, "shuffle"),
        (numbered(10), {"last_batch": "drop"}, "drop_last"),
    ],
)
def test_the_state_of_another_loader_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        gd.Loader(data, batch_size=2, **options).load_state_dict(saved(gd.Loader(numbered(10), batch_size=2)))


def test_files_may_move_but_not_change(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(3):
        np.save(tmp_path / "a" / f"{number}.npy", noise((6, 6), seed=number))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    state = saved(gd.Loader(gd.open(tmp_path / "a"), batch_size=2))
    gd.Loader(gd.open(tmp_path / "b"), batch_size=2).load_state_dict(state)
    np.save(tmp_path / "b" / "1.npy", noise((6, 6), seed=9))
    with pytest.raises(ValueError, match="other data"):
        gd.Loader(gd.open(tmp_path / "b"), batch_size=2).load_state_dict(state)


@pytest.mark.parametrize(("damage", "message"), [({"version": 2}, "version 2"), ({"step": -1}, "damaged")])
def test_a_damaged_state_is_refused(damage, message):
    loader = gd.Loader(numbered(4), batch_size=2)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(saved(loader) | damage)


def test_a_stream_must_be_declared_repeatable():
    loader = gd.Loader(numbered_stream(4, repeatable=False), batch_size=2)
    with pytest.warns(UserWarning, match="cannot be loaded"):
        state = loader.state_dict()
    with pytest.raises(ValueError, match="repeatable=True"):
        loader.load_state_dict(state)


def state_of(dataset):
    with gd.Loader(dataset, batch_size=2, threads=1) as loader:
        return saved(loader)


def resume(dataset, state):
    with gd.Loader(dataset, batch_size=2, threads=1) as loader:
        loader.load_state_dict(state)


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda files: files,
        lambda files: gd.windows(files[:190], 2, time="position"),
        lambda files: gd.concat([files[100:], files[:100]]).cache(),
        lambda files: gd.join({"first": numbered(200), "second": files}, on="position"),
        lambda files: gd.join({"first": numbered(9), "second": files}, on="random"),
    ],
)
def test_a_state_is_refused_when_a_few_files_have_shifted(tmp_path, wrapped):
    for number in range(200):
        np.save(tmp_path / f"{2 * number:03}.npy", np.array([0]))
    state = state_of(wrapped(gd.open(tmp_path)))
    (tmp_path / "004.npy").rename(tmp_path / "007.npy")
    with pytest.raises(ValueError, match="samples have moved to other indices"):
        resume(wrapped(gd.open(tmp_path)), state)
    del state["samples"]
    resume(wrapped(gd.open(tmp_path)), state)


def test_a_state_is_refused_when_rows_or_labels_have_shifted():
    order = [0, 2, 1, *range(3, 200)]
    for shifted in (gd.arrays({"id": np.arange(200)})[order], gd.arrays({"id": np.array(order)})):
        with pytest.raises(ValueError, match="samples have moved"):
            resume(shifted, state_of(gd.arrays({"id": np.arange(200)})))


def test_a_state_outlasts_new_files_that_are_not_among_its_samples(tmp_path):
    for number in range(4):
        np.save(tmp_path / f"{number + 1}.npy", np.array([number]))
    state = state_of(gd.open(tmp_path))
    np.save(tmp_path / "0.npy", np.array([9]))
    with gd.Loader(gd.open(tmp_path)[1:], batch_size=2) as loader:
        loader.load_state_dict(state | {"step": 1, "lap_step": 1})
        assert [batch["data"].ravel().tolist() for batch in loader] == [[2, 3]]
