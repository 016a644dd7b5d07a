from itertools import islice

import pytest
import torch

from tests.frameworks.checks.trainers import Module, epochs_of, fit, lightning_trainer, loader_of, noted
from tests.makers.guides import run_page
from tests.makers.numbered import numbered, numbered_stream

EACH_STEP = {"every_n_train_steps": 1}


def check_every_checkpoint(folder, make, saving=None, validates=False, **options):
    """Gives the batches of the unbroken run."""

    def run(**more):
        return fit(make(), loader_of(6, shuffle=False) if validates else None, **options, **more).trained

    whole = run(folder=folder, saving=saving)
    steps = sorted(int(path.stem) for path in folder.iterdir())[:-1]
    assert steps
    for step in steps:
        done = step * options.get("accumulate_grad_batches", 1)
        assert run(checkpoint=folder / f"{step}.ckpt") == whole[done:], f"from step {step}"
    return whole


@pytest.mark.parametrize("saving", [None, EACH_STEP], ids=["epochs", "steps"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3},
        {"max_steps": 12},
        {"max_steps": 12, "validates": True},
        {"max_epochs": 3, "validates": True},
        {"max_epochs": 3, "validates": True, "val_check_interval": 2},
        {"max_epochs": 3, "accumulate_grad_batches": 2},
    ],
    ids=str,
)
def test_every_checkpoint_leads_to_the_unbroken_run(tmp_path, saving, options):
    assert check_every_checkpoint(tmp_path, lambda: loader_of(14), saving, **options) == epochs_of(loader_of(14), 3)


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("data", [numbered, numbered_stream])
def test_a_run_with_max_steps_that_is_resumed_again_and_again(tmp_path, data, validates):
    trained, checkpoint = [], None
    for steps in (4, 8, 12, 16):
        val = loader_of(6, shuffle=False) if validates else None
        trained += fit(loader_of(data(14)), val, checkpoint, folder=tmp_path / str(steps), max_steps=steps).trained
        checkpoint = tmp_path / f"{steps}/{steps}.ckpt"
    assert trained == epochs_of(loader_of(data(14)), 4)


def test_epochs_that_lightning_cuts_short(tmp_path):
    whole = check_every_checkpoint(tmp_path, lambda: loader_of(14), EACH_STEP, max_epochs=3, limit_train_batches=2)
    assert whole == [batch for step, batch in enumerate(epochs_of(loader_of(14), 3)) if step % 4 < 2]


@pytest.mark.parametrize("saving", [None, EACH_STEP], ids=["epochs", "steps"])
def test_a_short_loader_that_is_cycled_repeats_no_draw(tmp_path, saving):
    whole = check_every_checkpoint(tmp_path, lambda: [loader_of(20), loader_of(8)], saving, max_epochs=2)
    assert len({sample for _, short in whole for sample in short}) == 40


@pytest.mark.parametrize(
    "make", [lambda: loader_of(14, repeat=True), lambda: loader_of(numbered_stream(14))], ids=["endless", "stream"]
)
def test_the_batch_that_lightning_draws_ahead_is_not_lost(tmp_path, make):
    whole = check_every_checkpoint(tmp_path, make, EACH_STEP, max_steps=10)
    assert whole[:4] == [noted(batch) for batch in islice(make(), 4)]


def test_a_stream_needs_a_length_to_resume_from_the_end_of_an_epoch(tmp_path):
    whole = fit(loader_of(numbered_stream(14)), folder=tmp_path, max_epochs=3).trained
    assert whole == epochs_of(loader_of(numbered_stream(14)), 3)
    resuming = {"checkpoint": tmp_path / "4.ckpt", "max_epochs": 3}
    with pytest.raises(ValueError, match="steps_per_epoch"):
        fit(loader_of(numbered_stream(14)), **resuming)
    assert fit(loader_of(numbered_stream(14), steps_per_epoch=4), **resuming).trained == whole[4:]


def test_loaders_that_are_made_anew_for_each_epoch():
    class Reloading(Module):
        def train_dataloader(self):
            return loader_of(14)

    lightning_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(module := Reloading())
    assert module.trained == epochs_of(loader_of(14), 3)


def test_validating_predicting_and_the_end_of_each_epoch():
    ended, val = [], loader_of(6, shuffle=False)
    train = loader_of(14, on_epoch_end=ended.append)
    module = fit(train, val, max_epochs=2, num_sanity_val_steps=1)
    assert (ended, train.epoch) == ([0, 1], 2)
    assert module.validated[1:] == epochs_of(loader_of(6, shuffle=False), 2)
    lightning_trainer().validate(module := Module(), val, verbose=False)
    assert module.validated == epochs_of(loader_of(6, shuffle=False), 1)
    assert torch.cat(lightning_trainer().predict(module, val)).tolist() == list(range(6))


def test_overfitting_a_loader_in_stored_order():
    trained = fit(loader_of(14, shuffle=False), overfit_batches=1, max_epochs=2).trained
    assert [[number for number, _ in batch] for batch in trained] == [[0, 1, 2, 3]] * 2


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("trainers.md")
    assert names["fitter"].global_step == names["trainer"].state.global_step == 14
    assert names["metrics"]["eval_loss"] > 0
