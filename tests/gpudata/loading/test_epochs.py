import inspect
import itertools
from pathlib import Path

import pytest

import gpudata as gd
from gpudata.loader import engine_of
from gpudata.runtime.workers import Workers
from tests.makers.guides import run_page
from tests.makers.numbered import ids_of, numbered, numbered_stream, steps_of

both_kinds = pytest.mark.parametrize("data", [numbered, numbered_stream])


@both_kinds
def test_steps_per_epoch_goes_on_through_the_data(data):
    loader = gd.Loader(data(8), batch_size=2, steps_per_epoch=2)
    assert [ids_of(loader) for _ in range(3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]


@both_kinds
def test_data_that_runs_out_ends_the_epoch_with_a_warning(data):
    loader = gd.Loader(data(5), batch_size=1, steps_per_epoch=3)
    assert ids_of(loader) == [0, 1, 2]
    with pytest.warns(UserWarning, match="ran out after 2 of steps_per_epoch=3.*repeat=True") as caught:
        assert [batch["id"].item() for batch in loader] == [3, 4]
    assert caught[0].filename == __file__
    assert (len(loader), ids_of(loader), len(loader)) == (3, [0, 1, 2], 2)


@both_kinds
def test_repeat_fills_every_epoch_from_laps_with_their_own_order(data):
    plain = gd.Loader(data(10), batch_size=2, shuffle=True)
    laps = [ids_of(plain) for _ in range(3)]
    loader = gd.Loader(data(10), batch_size=2, shuffle=True, steps_per_epoch=3, repeat=True)
    assert [number for _ in range(5) for number in ids_of(loader)] == [number for lap in laps for number in lap]
    assert len(loader) == 3
    assert laps[0] != laps[1]


@both_kinds
def test_repeat_alone_never_ends_and_has_no_length(data):
    loader = gd.Loader(data(20), batch_size=10, shuffle=True, repeat=True)
    first, second = (ids_of(itertools.islice(loader, 6)) for _ in range(2))
    assert sorted(first) == sorted(second) == sorted(3 * list(range(20)))
    assert second[:20] not in (first[:20], first[20:40], first[40:])
    assert loader
    with pytest.raises(TypeError, match="steps_per_epoch"):
        len(loader)


@both_kinds
@pytest.mark.filterwarnings("ignore:the data ran out")
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 3}, {"steps_per_epoch": 3, "repeat": True}])
def test_set_epoch_and_break_lead_where_whole_epochs_do(data, options):
    def make():
        return gd.Loader(data(14), batch_size=2, shuffle=True, **options)

    whole, leaving = make(), make()
    for epoch in range(7):
        expected, jumping = steps_of(whole), make()
        jumping.set_epoch(epoch)
        assert steps_of(jumping) == expected
        assert steps_of(itertools.islice(leaving, 1)) == expected[:1]


@pytest.mark.filterwarnings("ignore:the data ran out")
def test_len_is_that_of_the_epoch_under_way():
    loader = gd.Loader(numbered(5), batch_size=1, steps_per_epoch=3)
    assert [[(step, len(loader)) for step, _ in enumerate(loader)] for _ in range(2)] == [
        [(0, 3), (1, 3), (2, 3)],
        [(0, 2), (1, 2)],
    ]


@both_kinds
def test_the_callback_follows_whole_epochs_only(data):
    events = []
    loader = gd.Loader(data(4), batch_size=2, on_epoch_end=lambda epoch: events.append((epoch, loader.epoch)))
    for _ in loader:
        events.append("step")
    next(iter(loader))
    list(loader)
    assert events == ["step", "step", (0, 1), (2, 3)]


@both_kinds
@pytest.mark.parametrize("numbers_epochs", [False, True])
def test_the_callback_is_not_lost_on_those_who_count_steps(data, numbers_epochs):
    ended = []
    with gd.Loader(data(4), batch_size=2, on_epoch_end=ended.append) as loader:
        list(loader)
        for epoch in range(1, 4):
            if numbers_epochs:
                loader.set_epoch(epoch)
            list(itertools.islice(loader, len(loader)))
    assert ended == [0, 1, 2, 3]


def test_the_callback_does_not_follow_a_last_step_that_failed():
    def train():
        with gd.Loader(numbered(2), batch_size=2, on_epoch_end=ended.append) as loader:
            for _ in loader:
                raise MemoryError

    ended = []
    with pytest.raises(MemoryError):
        train()
    assert ended == []


@both_kinds
def test_a_pass_that_is_never_used_takes_no_epoch(data):
    whole, probed = (gd.Loader(data(8), batch_size=2, shuffle=True) for _ in range(2))
    for _ in range(2):
        unused = iter(probed)
        assert steps_of(probed) == steps_of(whole)
        with pytest.raises(RuntimeError, match="a later pass"):
            next(unused)
    assert probed.epoch == 2


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 2}])
@pytest.mark.parametrize("kind", ["map", "source", "stream"])
def test_users_code_is_not_run_ahead_into_the_next_epoch(kind, options):
    class Stamped:
        epoch = 0

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {"id": self.epoch}

    stamped = Stamped()
    data, ops = {
        "map": (numbered(8), [gd.Map(lambda sample, rng: stamped[0])]),
        "source": (gd.source(stamped), []),
        "stream": (gd.stream(lambda: (stamped[index] for index in range(8)), repeatable=True), []),
    }[kind]
    loader = gd.Loader(data, ops, batch_size=2, prefetch=8, **options)
    for stamped.epoch in range(4):
        assert set(ids_of(loader)) == {stamped.epoch}


def test_delivered_samples_and_waits_are_counted():
    loader = gd.Loader(numbered(9), batch_size=4)
    list(loader)
    assert (loader.stats()["samples"], loader.stats()["skipped"], len(engine_of(loader).meter.waits)) == (9, 0, 2)


def test_the_loaders_page_runs_and_names_every_option():
    assert run_page("loader.md")["batch"]["noise"].shape == (4, 4)
    page = (Path(__file__).parents[3] / "docs" / "reference" / "loader.md").read_text()
    assert [name for name in list(inspect.signature(gd.Loader).parameters)[2:] if f"`{name}`" not in page] == []


@both_kinds
def test_a_stop_iteration_from_users_code_does_not_end_the_epoch(data):
    loader = gd.Loader(
        data(8), [gd.Map(lambda sample, rng: next(iter([sample] * int(sample["id"] < 4))))], batch_size=2
    )
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader)
    assert (loader.epoch, loader.step) == (0, 2)


def test_a_forked_process_is_refused_instead_of_left_waiting(monkeypatch):
    loader = gd.Loader(numbered(8), batch_size=2)
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(RuntimeError, match="fork"):
        iter(loader)


def test_closed_workers_take_no_task_that_would_never_run():
    workers = Workers(1)
    workers.submit(int).result()
    workers.close()
    with pytest.raises(RuntimeError, match="closed"):
        workers.submit(int)
