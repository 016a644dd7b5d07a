"""Errors for common slips in a call: names from PyTorch and torchvision, and text in place of True or False."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec

from indexers.base.errors import suggestion

_Arguments = ParamSpec("_Arguments")

INSTEAD = {
    "Compose": "Give the ops as a plain list",
    "ToTensor": 'Give the loader framework="torch" and layout="NCHW", and gd.Normalize scale=1/255',
    "DataLoader": "Use gd.Loader",
    "num_workers": "Use threads=, or leave it out for one on each core",
    "drop_last": 'Use last_batch="drop"',
    "pin_memory": 'Use device="cuda", which delivers batches on the GPU',
    "collate_fn": "Add the op gd.MapBatch, or use ragged= for shapes that differ",
    "sampler": 'Use shard="auto", weights= or balance=',
}


def explain_keywords(init: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """An unknown keyword gets its cure, and the signature stays as it is."""
    known = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def checked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> None:
        if wrong := next((name for name in keywords if name not in known), None):
            raise TypeError(f"there is no option {wrong!r}. {INSTEAD.get(wrong) or suggestion(wrong, known)}")
        init(*arguments, **keywords)

    return checked


def check_flags(**flags: object) -> None:
    """Raise a ValueError for an option that only looks like a truth value. The text "False" would count as true."""
    for name, value in flags.items():
        if value not in (True, False, None):
            raise ValueError(f"{name} must be True or False, not {value!r}")
