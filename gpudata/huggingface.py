"""Hugging Face's Trainer, with gpudata's loaders in the place of datasets."""

from collections.abc import Iterator, Mapping
from itertools import chain, pairwise
from typing import Any

import transformers
from accelerate.data_loader import DataLoaderStateMixin

from gpudata.datasets.streams import Stream
from gpudata.loader import Loader, engine_of
from gpudata.loading.engine import Engine
from gpudata.loading.nests import arranged

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that takes a `gd.Loader` wherever that takes a dataset.

    The loader's batch size and order replace those of the arguments, and no data collator is used. The model is called
    with a batch as its keywords, so the loader needs `framework="torch"`, and an `output` that names the model's
    arguments. On several ranks, the training loader needs a `shard`.

    `evaluate` and `predict` split the samples among the ranks, and give each once, in stored order. For another trainer
    of the family, write `class Mine(Trainer, transformers.Seq2SeqTrainer)`.
    """

    def get_train_dataloader(self) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        engine = _checked(loader)
        if self.args.world_size > 1 and engine.options.shard is None:
            raise ValueError(
                f"each of the {self.args.world_size} ranks would train on the same batches. "
                'Give the loader shard="auto", or shard=(0, 1) if each is meant to read all samples'
            )
        if self.args.auto_find_batch_size:
            raise ValueError("auto_find_batch_size cannot change a loader's batch_size. Turn it off")
        self.args.per_device_train_batch_size = self._train_batch_size = loader.batch_size  # for the logs
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = self.eval_dataset[given] if isinstance(given, str) else given
        return self._evaluation(loader) if isinstance(loader, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        return self._evaluation(test_dataset)

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        result = super().train(*arguments, **keywords)
        if isinstance(self.train_dataset, Loader):  # the Trainer counts steps, and never asks for one more
            engine_of(self.train_dataset).epochs.end_if_delivered()
        return result

    def _evaluation(self, loader: Loader) -> "_Evaluation":
        self.args.per_device_eval_batch_size = loader.batch_size  # each batch's loss is weighed by it
        return _Evaluation(_checked(loader), self.accelerator, self.args.eval_batch_size)


def _checked(loader: Loader) -> Engine:
    """The engine of a loader whose batches the Trainer can use, or else a ValueError."""
    engine = engine_of(loader)
    if engine.options.framework != "torch" or not isinstance(engine.options.output, Mapping | None):
        raise ValueError(
            "the Trainer calls model(**batch), so a batch must be a dict of tensors. Give the loader "
            'framework="torch", and the names of the model\'s arguments, as in '
            'output={"pixel_values": "image", "labels": "label"}'
        )
    return engine


class _Evaluation(DataLoaderStateMixin):  # type: ignore[misc]
    """The batches for `evaluate` and `predict`: every sample once and in stored order, split among the ranks.

    Ranks can gather only batches of one size, so the last is padded. accelerate then cuts what it has gathered from
    that step down to `remainder` samples.
    """

    def __init__(self, engine: Engine, accelerator: Any, batch_size: int) -> None:
        self.dataset, self.gradient_state = engine.dataset, accelerator.gradient_state
        self._accelerator, self._output = accelerator, engine.options.output
        shard = accelerator.process_index, accelerator.num_processes
        if shard[1] > 1 and engine.options.on_error == "skip":
            raise ValueError('ranks cannot gather batches that have lost samples. Use on_error="raise" or "replace"')
        self._is_padded = shard[1] > 1
        steps = engine.options.steps_per_epoch if isinstance(self.dataset, Stream) else None  # it may be endless
        self._engine = engine.in_record_order(
            shard=shard,
            batch_size=batch_size,
            last_batch="pad" if self._is_padded else "short",
            output=None,
            steps_per_epoch=steps,
        )

    def __len__(self) -> int:
        return self._engine.epochs.length()

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = chain(self._engine.batches(), [None])
        self.begin()
        try:
            for batch, following in pairwise(batches):
                if following is None:
                    self.end_of_dataloader, self.remainder = True, self._samples_in_step(batch)
                if self._is_padded and self._output is None:
                    del batch["valid"]
                yield arranged(batch, self._output)
        finally:
            self.end()

    def _samples_in_step(self, batch: dict[str, Any]) -> int:
        if not self._is_padded:
            return len(next(iter(batch.values())))
        own = batch["valid"].sum().to(self._accelerator.device)
        return int(self._accelerator.gather(own).sum())
