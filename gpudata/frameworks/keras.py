"""The data adapter that `Loader.keras` returns, which Keras takes as it is.

A `PyDataset` would not do: Keras probes it, permutes its batch numbers, and cannot be told that it has ended.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import keras

from gpudata.frameworks.keras_calls import Call, adapter_class, nearest_call, required_call, unsupported
from gpudata.frameworks.weights import Weigher, weighers
from gpudata.loading.engine import Engine
from gpudata.loading.nests import Batch, arranged, specs_of
from gpudata.ops.base import Trait
from gpudata.runtime.tensors import Nest, leaves, map_nest, to_numpy
from indexers.base.errors import suggestion, warn

_WEIGHTS_OF = "weights of "
_IGNORED = {
    "y": "Name the targets in the loader's output=(inputs, targets)",
    "sample_weight": "Name a field of weights in the loader's output=(inputs, targets, weights)",
    "class_weight": "Pass it as loader.keras(class_weight=...)",
}


class _Serving(NamedTuple):
    """What Keras's present call gets: whose batches, in which structure, and whether only to build the model."""

    engine: Engine
    nest: Nest
    weighers: Mapping[str, Weigher]
    is_probe: bool


class KerasData(adapter_class()):  # type: ignore[misc]
    """A loader's batches as Keras wants them. From its base class it uses only the conversions for each back end."""

    def __init__(self, engine: Engine, model: Any, class_weight: Any) -> None:
        inputs, targets, sample_weights = _parts_of(engine)
        if class_weight is not None and targets is None:
            raise ValueError("class_weight needs targets: give the loader output=(inputs, targets)")
        if model is not None:
            _mirrored(inputs, model, "input")
            _mirrored(targets, model, "output")
        weighs = class_weight is not None or sample_weights is not None
        self._weighers = weighers(engine, targets, sample_weights, class_weight) if weighs else {}
        self._engine, self._model, self._inputs, self._targets = engine, model, inputs, targets
        backend = keras.backend.backend()
        self._framework = backend if engine.device != "cpu" and backend in ("torch", "jax") else None
        self._serving: _Serving | None = None

    @property
    def num_batches(self) -> int | None:
        """The most steps in an epoch. Keras stops at this many, and accepts fewer."""
        if (call := nearest_call()) is not None and call.variables["x"] is self:
            for name, cure in _IGNORED.items():
                if call.variables.get(name) is not None:
                    raise ValueError(f"{call.method} would ignore its {name} here. {cure}")
        epochs = self._engine_for(call).epochs
        if epochs.most_steps is None and not epochs.schedule.repeat and epochs.upcoming().step:
            raise ValueError(
                "Keras would mistake the rest of this epoch for the length of the stream. "
                "Give the loader steps_per_epoch, or resume from the end of an epoch"
            )
        return epochs.most_steps

    def on_epoch_begin(self) -> None:
        self._serve(call := required_call())
        if call.method == "fit" and not call.is_probe:
            if "epoch" not in call.variables:
                raise unsupported("its fit reads data outside any epoch")
            if call.variables["epoch"] == call.variables["initial_epoch"] > 0:
                self._start_at(int(call.variables["epoch"]), call.variables["steps_per_epoch"])

    def on_epoch_end(self) -> None:
        epochs, call = self._engine.epochs, required_call()
        epochs.end_if_delivered()
        by_learnt_length = "epoch" in call.variables and not (epochs.most_steps or call.variables["steps_per_epoch"])
        if by_learnt_length and epochs.place.step:
            warn(
                f"Keras ended epoch {epochs.place.epoch} after {epochs.place.step:,} steps, since the stream was "
                "shorter in its first, and any rest is left out. Give the loader steps_per_epoch and repeat=True",
                UserWarning,
            )

    def _start_at(self, epoch: int, steps_per_epoch: int | None) -> None:
        """Make Keras's first epoch the loader's. If `fit` has its own `steps_per_epoch`, a loaded state decides."""
        epochs = self._engine.epochs
        if steps_per_epoch in (None, epochs.most_steps) or not any(epochs.upcoming()):
            epochs.set_epoch(epoch)

    def get_tf_dataset(self) -> Any:
        from gpudata.frameworks.tfdata import from_batches

        engine, nest, weighers, _ = self._serve(required_call())
        specs = specs_of([self._weighted(batch, weighers) for batch in engine.examples(None)])
        return from_batches(engine, self._get_iterator, specs, nest)

    def _serve(self, call: Call) -> _Serving:
        """Decide what the next iterator gives. It may run in another thread, whose stack does not show Keras's call."""
        inputs, targets = self._inputs, None if call.method == "predict" else self._targets
        mirror, model = (_fitted, call.variables["self"]) if self._model is None else (_mirrored, self._model)
        inputs, targets = mirror(inputs, model, "input"), mirror(targets, model, "output")
        weighers = {} if targets is None else self._weighers
        weights = map_nest(_WEIGHTS_OF.__add__, targets) if weighers else None
        nest = tuple(part for part in (inputs, targets, weights) if part is not None)
        self._serving = _Serving(self._engine_for(call), nest, weighers, call.is_probe)
        return self._serving

    def _get_iterator(self) -> Iterator[Nest]:
        """The batches. This is a generator, so that an iterator which Keras makes and never uses begins no epoch."""
        call = nearest_call()  # JAX probes outside any epoch
        engine, nest, weighers, is_probe = self._serve(call) if call else self._serving or self._serve(required_call())
        for batch in engine.examples(self._framework) if is_probe else self._epoch_of(engine):
            yield arranged(self._weighted(batch, weighers), nest)

    def _epoch_of(self, engine: Engine) -> Iterator[Batch]:
        """One epoch's batches. The pass is not run to its end, since Keras reads ahead and would end it too early."""
        engine.epochs.skip_empty_rest()  # Keras cannot take an epoch without steps
        batches, most = engine.begin(self._framework, None), engine.epochs.most_steps
        batches = islice(batches, most and most - engine.epochs.place.step)
        return _without_empty(batches, engine) if engine.options.on_error == "skip" else batches

    def _weighted(self, batch: Batch, weighers: Mapping[str, Weigher]) -> Batch:
        arrays = batch if self._framework else {name: to_numpy(array) for name, array in batch.items()}
        return {**arrays, **{_WEIGHTS_OF + name: weigh(arrays) for name, weigh in weighers.items()}}

    def _engine_for(self, call: Call | None) -> Engine:
        return self._for_predicting if call and call.method == "predict" else self._engine

    @cached_property
    def _for_predicting(self) -> Engine:
        """An engine that gives each sample once, in stored order, since only that order ties predictions to samples."""
        ops = [op.once_per_sample() for op in self._engine.ops if Trait.MIXES_SAMPLES not in op.traits]
        engine = self._engine.in_record_order(ops=ops, output=self._inputs, on_error="raise")
        self._engine.to_close.callback(engine.close)
        return engine


def _without_empty(batches: Iterator[Batch], engine: Engine) -> Iterator[Batch]:
    """The batches that have samples, since Keras cannot train on one without."""
    for batch in batches:
        if len(next(iter(batch.values()))):
            yield batch
        elif engine.shard[1] > 1:
            raise ValueError('a batch lost all its samples, and a rank cannot miss a step. Use on_error="replace"')


def _parts_of(engine: Engine) -> tuple[Nest, Nest, Nest]:
    """The inputs, targets and weights that the loader's `output` names."""
    output = engine.options.output
    if output is None or (isinstance(output, tuple | list) and len(output) > 3):
        raise ValueError(
            "Keras needs to know inputs from targets: give the loader output=(inputs, targets), as in "
            f'output=("image", "label"), or output=inputs for predict. The fields are {list(engine.dataset.fields)}'
        )
    inputs, targets, weights = (*output, None, None)[:3] if isinstance(output, tuple | list) else (output, None, None)
    if engine.options.last_batch == "pad" and targets is not None and "valid" not in leaves(output):
        raise ValueError(
            'Keras would count the padding of last_batch="pad" as samples. '
            'Use "short" or "drop", or weigh by it: output=(inputs, targets, "valid")'
        )
    return inputs, targets, weights


def _mirrored(nest: Nest, model: Any, side: str) -> Nest:
    """The field names in the structure of the model's "input" or "output". A subclassed model has no such structure."""
    try:
        structure = getattr(model, side)
    except (AttributeError, ValueError):
        return nest
    if nest is None:
        return nest
    count = len(leaves(structure))
    if isinstance(structure, Mapping):
        names = list(structure)
    else:
        names = [tensor.name for tensor in leaves(structure)] if side == "input" else _output_names(model)
    if not isinstance(nest, Mapping):
        if len(leaves(nest)) != count or (isinstance(structure, Mapping) and count > 1):
            raise ValueError(f"the model's {side}s are {names}, but output gives {nest!r}. Give a dict by those names")
        nest = dict(zip(names, leaves(nest), strict=True))
    if unknown := [key for key in nest if key not in names]:
        raise ValueError(f"the model has no {side} {unknown[0]!r}. {suggestion(unknown[0], names)}")
    if absent := [name for name in names if name not in nest]:
        if side == "input":
            raise ValueError(f"output gives nothing for the model's input {absent[0]!r}. Add {absent[0]!r}: FIELD")
        return nest  # an output may have no loss
    if isinstance(structure, Mapping):
        return {name: nest[name] for name in names}
    in_turn = iter(names)
    return map_nest(lambda _: nest[next(in_turn)], structure)


def _fitted(nest: Nest, model: Any, side: str) -> Nest:
    """The same as `_mirrored` for a model that was not given to be checked, so that a mismatch is left to Keras.

    A single field suits a single input or output under any name. A subclassed model gets the nest as it is.
    """
    if type(model).__module__.startswith("keras."):
        for attempt in (nest, leaves(nest)) if len(leaves(nest)) == 1 else (nest,):
            with suppress(ValueError):
                return _mirrored(attempt, model, side)
    return nest


def _output_names(model: Any) -> list[str]:
    return list(getattr(model, "output_names", None) or [model.layers[-1].name])
