"""One rank of two: the example of the PyTorch page, and then a score over padded batches."""

import json
import sys
from pathlib import Path

import torch

import gpudata as gd
from tests.frameworks.checks.loopback import keep_groups_local
from tests.makers.guides import run_page
from tests.makers.numbered import numbered

keep_groups_local(sys.argv[1])
checkpoint = run_page("pytorch.md")["checkpoint"]
ids, sums = [], torch.zeros(2)
for batch in gd.Loader(numbered(21), batch_size=5, shuffle=True, last_batch="pad", shard="auto", framework="torch"):
    step = torch.stack([(batch["id"] * batch["valid"]).sum(), batch["valid"].sum()])
    torch.distributed.all_reduce(step)
    sums += step
    ids += batch["id"][batch["valid"]].tolist()
weights = [tensor.tolist() for tensor in checkpoint["model"].values()]
report = {"weights": weights, "state": checkpoint["loader"], "ids": ids, "score": float(sums[0] / sums[1])}
Path(sys.argv[1], f"{torch.distributed.get_rank()}.json").write_text(json.dumps(report))
torch.distributed.destroy_process_group()
