"""Small runs of Lightning and of Hugging Face's Trainer that note the batches which reach the model."""

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import gpudata as gd
from gpudata.huggingface import Trainer
from tests.makers.numbered import numbered

DRAW = gd.Map(lambda sample, rng: sample | {"draw": rng.integers(2**40)})


def loader_of(data, **options):
    """Its batches show their order and their random draws, and that the ops have run."""
    data = numbered(data) if isinstance(data, int) else data
    return gd.Loader(data, [DRAW], **{"batch_size": 4, "shuffle": True, "framework": "torch", "threads": 1} | options)


def noted(batch):
    if isinstance(batch, list):
        return [noted(part) for part in batch]
    return list(zip(batch["id"].tolist(), batch["draw"].tolist(), strict=True))


def epochs_of(loader, count):
    return [noted(batch) for _ in range(count) for batch in loader]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.validated = torch.nn.Parameter(torch.ones(())), [], []

    def training_step(self, batch):
        self.trained.append(noted(batch))
        return self.weight**2

    def validation_step(self, batch):
        self.validated.append(noted(batch))

    def predict_step(self, batch):
        return batch["id"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def lightning_trainer(folder=None, saving=None, **options):
    """saving: the options of its ModelCheckpoint, whose files are named for their step."""
    names = {"filename": "{step}", "auto_insert_metric_name": False, "save_top_k": -1}
    callbacks = [] if folder is None else [ModelCheckpoint(folder, **names, **saving or {})]
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(
        accelerator="cpu", callbacks=callbacks, enable_checkpointing=bool(callbacks), **quiet, **options
    )


def fit(train, val=None, checkpoint=None, **options):
    module = Module()
    lightning_trainer(**options).fit(module, train, val, ckpt_path=checkpoint)
    return module


class Model(torch.nn.Module):
    """Its loss is the mean of a batch's ids, and it predicts them."""

    def __init__(self):
        super().__init__()
        self.weight, self.trained = torch.nn.Parameter(torch.ones(())), []

    def forward(self, id, draw, labels):
        if self.training:
            self.trained.append(noted({"id": id, "draw": draw}))
        return {"loss": id.float().mean() + 0 * self.weight, "logits": id}


def named_loader_of(data, **options):
    return loader_of(data, output={"id": "id", "draw": "draw", "labels": "id"}, **options)


def hugging_face_trainer(folder, train, val=None, trainer=Trainer, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, **{"num_train_epochs": 3, "save_steps": 1} | quiet | options)
    return trainer(Model(), arguments, train_dataset=train, eval_dataset=val)


def trained_by(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return trainer.model.trained
