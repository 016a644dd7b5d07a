import pytest
import transformers
from accelerate import skip_first_batches

from tests.frameworks.checks.trainers import (
    epochs_of,
    hugging_face_trainer,
    loader_of,
    named_loader_of,
    noted,
    trained_by,
)
from tests.makers.numbered import numbered_stream


class OwnTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        return self.train_dataset


@pytest.mark.parametrize("options", [{}, {"trainer": OwnTrainer}, {"gradient_accumulation_steps": 2}], ids=str)
def test_every_checkpoint_leads_to_the_unbroken_run(tmp_path, options):
    whole = trained_by(hugging_face_trainer(tmp_path, named_loader_of(14), **options))
    assert whole == epochs_of(loader_of(14), 3)
    each = options.get("gradient_accumulation_steps", 1)
    for step in range(1, 12 // each):
        resumed = hugging_face_trainer(tmp_path, named_loader_of(14), save_strategy="no", **options)
        assert trained_by(resumed, tmp_path / f"checkpoint-{step}") == whole[step * each :], f"from step {step}"


def test_a_stream_needs_a_length_to_resume_past_its_first_epoch(tmp_path):
    def run(step=None, **options):
        trainer = hugging_face_trainer(tmp_path, named_loader_of(numbered_stream(14), **options), max_steps=12)
        return trained_by(trainer, step and tmp_path / f"checkpoint-{step}")

    whole = run()
    assert whole == epochs_of(loader_of(numbered_stream(14)), 3)
    assert run(3) == whole[3:]
    with pytest.raises(ValueError, match="that many steps_per_epoch"):
        run(6)
    assert run(6, steps_per_epoch=4) == whole[6:]


def test_evaluating_weighs_each_sample_once(tmp_path):
    ended, val = [], named_loader_of(11)
    train = named_loader_of(14, on_epoch_end=ended.append)
    trainer = hugging_face_trainer(tmp_path, train, {"val": val}, eval_strategy="epoch", save_strategy="no")
    assert trained_by(trainer) == epochs_of(loader_of(14), 3)
    assert ended == [0, 1, 2]
    assert trainer.evaluate()["eval_val_loss"] == pytest.approx(5)
    assert trainer.predict(val).predictions.tolist() == list(range(11))


def test_skipped_steps_keep_their_ops():
    loader = loader_of(14)
    loader.set_epoch(1)
    rest = skip_first_batches(loader, 3)
    assert (len(rest), [noted(batch) for batch in rest] + epochs_of(loader, 1)) == (1, epochs_of(loader_of(14), 3)[7:])


def test_mistakes_get_their_cure(tmp_path):
    with pytest.raises(TypeError, match=r"gpudata\.huggingface\.Trainer"):
        hugging_face_trainer(tmp_path, named_loader_of(14), trainer=transformers.Trainer).train()
    with pytest.raises(ValueError, match="dict of tensors"):
        hugging_face_trainer(tmp_path, loader_of(14, output=("id", "draw"))).train()
