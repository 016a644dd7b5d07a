"""The calls that trainers make, without the trainers. tests/frameworks has the real ones."""

from itertools import islice

import pytest

import gpudata as gd
from tests.makers.numbered import numbered, numbered_stream, saved, steps_of


def make(data=numbered, **options):
    return gd.Loader(data(16), batch_size=4, shuffle=True, **options)


def unbroken(data=numbered):
    loader = make(data)
    return [steps_of(loader) for _ in range(4)]


def trainers_epoch(loader, epoch, steps=4):
    loader.sampler.set_epoch(epoch)
    return steps_of(islice(loader, steps))


def restored(loader, data=numbered, **options):
    resumed = make(data, **options)
    resumed.load_state_dict(saved(loader))
    return resumed


def test_an_epoch_may_be_named_after_its_pass_is_made():
    loader = make()
    batches = iter(loader)
    loader.sampler.set_epoch(2)
    assert steps_of(batches) == unbroken()[2]


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_state_serves_its_own_epoch_and_no_other(steps):
    loader = make()
    trainers_epoch(loader, 1, steps)
    assert trainers_epoch(restored(loader), 2) == unbroken()[2]
    if steps < 4:
        assert trainers_epoch(restored(loader), 1) == unbroken()[1][steps:]


@pytest.mark.parametrize("steps", [0, 1])
def test_an_epoch_that_a_resumed_trainer_counts_and_does_not_run_is_not_lost(steps):
    loader = make()
    trainers_epoch(loader, 0)
    resumed = restored(loader)
    assert trainers_epoch(resumed, 1, steps) + trainers_epoch(resumed, 2) == unbroken()[1]
    assert trainers_epoch(restored(resumed), 3) == trainers_epoch(resumed, 3) == unbroken()[2]


def test_further_passes_in_a_trainers_epoch_repeat_no_order_and_resume():
    loader = make()
    passes = [trainers_epoch(loader, 0), steps_of(loader), steps_of(islice(loader, 2))]
    resumed, rest = restored(loader), make()
    rest.load_state_dict(saved(loader))
    assert trainers_epoch(resumed, 0) == steps_of(rest) != []
    passes += [trainers_epoch(loader, 1), steps_of(loader)]
    assert passes[3] == unbroken()[1]
    assert len({str(one[:2]) for one in passes}) == 5


def test_a_batch_that_was_drawn_ahead_is_not_counted():
    loader = make(repeat=True)
    batches = iter(loader)
    next(batches)
    loader.sampler.set_epoch(0)
    in_reserve = steps_of(islice(batches, 2))[-1]
    assert (loader.step, next(iter(restored(loader, repeat=True)))["id"].tolist()) == (2, in_reserve)
    next(iter(loader))
    assert loader.step == 1


def test_a_batch_that_was_drawn_from_another_epoch_is_refused():
    loader = make(numbered_stream)
    batches = iter(loader)
    next(batches)
    loader.sampler.set_epoch(1)
    with pytest.raises(ValueError, match="steps_per_epoch"):
        next(batches)
    assert trainers_epoch(make(numbered_stream, steps_per_epoch=4), 1) == unbroken(numbered_stream)[1]


def test_a_trainers_last_epoch_ends_when_it_drops_the_pass():
    ended = []
    loader = make(on_epoch_end=ended.append)
    trainers_epoch(loader, 0, 3)
    trainers_epoch(loader, 1)
    assert ended == [1]


def test_skipped_steps_are_never_made():
    made = []
    loader = gd.Loader(numbered(16), [gd.Map(lambda sample, rng: made.append(1) or sample)], batch_size=4, shuffle=True)
    loader.batch_sampler.set_epoch(1)
    assert steps_of(map(loader.collate_fn, islice(loader.batch_sampler, 3, None))) == unbroken()[1][3:]
    assert (len(made), steps_of(loader)) == (4, unbroken()[2])
