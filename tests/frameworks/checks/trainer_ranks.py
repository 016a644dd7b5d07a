"""Two ranks of Lightning, whose launcher runs this again for the second, and then of Hugging Face's Trainer."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.frameworks.checks.loopback import keep_groups_local
from tests.frameworks.checks.trainers import (
    epochs_of,
    fit,
    hugging_face_trainer,
    loader_of,
    named_loader_of,
    trained_by,
)

folder = Path(sys.argv[1])
keep_groups_local(folder)
ddp = {"strategy": "ddp", "devices": 2, "max_epochs": 3}

train, unsharded = loader_of(22, shard="auto"), loader_of(22)  # before there is a group
val = loader_of(6, shuffle=False, shard="auto")
module = fit(train, val, folder=folder / "steps", saving={"every_n_train_steps": 1}, num_sanity_val_steps=0, **ddp)
rank = torch.distributed.get_rank()
whole = epochs_of(loader_of(22, shard=(rank, 2)), 3)
assert module.trained == whole
assert module.validated == epochs_of(loader_of(6, shuffle=False, shard=(rank, 2)), 3)
for step in (3, 4):
    assert fit(loader_of(22, shard="auto"), checkpoint=folder / f"steps/{step}.ckpt", **ddp).trained == whole[step:]
fit(train, folder=folder / "epochs", **ddp)
assert fit(train, checkpoint=folder / "epochs/3.ckpt", **ddp).trained == whole[3:]
with pytest.raises(ValueError, match="one of 2 ranks"):
    fit(unsharded, **ddp)

os.environ.update(RANK=str(rank), LOCAL_WORLD_SIZE="2")  # which torchrun would have set
trainer = hugging_face_trainer(folder, named_loader_of(22, shard="auto"), ddp_backend="gloo")
assert trained_by(trainer) == whole
for count in (9, 11, 16):
    assert trainer.predict(named_loader_of(count, shuffle=False)).predictions.tolist() == list(range(count))
torch.distributed.barrier()
for step in (3, 4):
    trainer = hugging_face_trainer(folder, named_loader_of(22, shard="auto"), ddp_backend="gloo", save_strategy="no")
    assert trained_by(trainer, folder / f"checkpoint-{step}") == whole[step:]
with pytest.raises(ValueError, match="each of the 2 ranks"):
    hugging_face_trainer(folder, named_loader_of(22, shuffle=False), ddp_backend="gloo").train()

(folder / f"{rank}.passed").touch()
torch.distributed.barrier()
