"""`Loader.keras`: a data adapter, which Keras takes as it is.

A `PyDataset` would not do: Keras probes it, permutes its batch numbers, and cannot learn of its end. Keras tells an
adapter nothing of the call that it serves either, so that is read from the stack.
"""

import inspect
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

from gpudata.frameworks.arrays import to_numpy
from gpudata.frameworks.mirroring import fitted, mirrored
from gpudata.frameworks.weights import Weigher, weighers
from gpudata.nests import Nest, arranged, leaves, map_nest, specs_of

if TYPE_CHECKING:
    from gpudata.loader import Loader
    from gpudata.pipeline import Batch

_WEIGHTS_OF = "weights of "


class KerasData(PyDatasetAdapter):  # type: ignore[misc]
    """From its base it takes only the conversions for each back end."""

    def __init__(self, loader: "Loader", model: Any, class_weight: Any) -> None:
        inputs, targets, sample_weights = _parts_of(loader)
        if class_weight is not None and targets is None:
            raise ValueError("class_weight needs targets: give the loader output=(inputs, targets)")
        if model is not None:
            mirrored(inputs, model, "input")
            mirrored(targets, model, "output")
        weighs = class_weight is not None or sample_weights is not None
        self._weighers = weighers(loader, targets, sample_weights, class_weight) if weighs else {}
        self._loader, self._model, self._inputs, self._targets = loader, model, inputs, targets
        backend = keras.backend.backend()
        self._framework = backend if loader.device != "cpu" and backend in ("torch", "jax") else None
        self._serve(_Call(None, {}, False))

    @property
    def num_batches(self) -> int | None:
        """Keras stops at this many, and accepts fewer."""
        call = _keras_call()
        if call.method == "fit" and call.variables.get("class_weight") is not None:
            raise ValueError("fit would ignore its class_weight here. Pass it as loader.keras(class_weight=...)")
        epochs = self._loader_for(call)._epochs
        if epochs.most_steps is None and not epochs.schedule.repeat and epochs.upcoming().step:
            raise ValueError(
                "Keras would take the rest of this epoch for the length of the stream. "
                "Give the loader steps_per_epoch, or resume from the end of an epoch"
            )
        return epochs.most_steps

    def on_epoch_begin(self) -> None:
        self._serve(call := _keras_call())
        initial_epoch = call.variables.get("initial_epoch")
        if initial_epoch and call.variables.get("epoch") == initial_epoch:
            self._loader.set_epoch(int(initial_epoch))

    def on_epoch_end(self) -> None:
        self._loader._epochs.end_if_delivered()

    def get_tf_dataset(self) -> Any:
        from gpudata.frameworks.tfdata import from_batches

        self._serve(_keras_call())
        loader, nest, weighers, _ = self._serving
        specs = specs_of([self._weighted(batch, weighers) for batch in loader._examples(None)])
        return from_batches(loader, self._get_iterator, specs, nest)

    def _serve(self, call: "_Call") -> None:
        """Settle what the next iterator gives, since that may run in a thread with no call on its stack."""
        inputs, targets = self._inputs, None if call.method == "predict" else self._targets
        mirror, model = (fitted, call.variables.get("self")) if self._model is None else (mirrored, self._model)
        inputs, targets = mirror(inputs, model, "input"), mirror(targets, model, "output")
        weighers = {} if targets is None else self._weighers
        weights = map_nest(_WEIGHTS_OF.__add__, targets) if weighers else None
        nest = tuple(part for part in (inputs, targets, weights) if part is not None)
        self._serving = self._loader_for(call), nest, weighers, call.is_probe

    def _get_iterator(self) -> Iterator[Nest]:
        """A generator, so that an iterator which Keras makes and never uses begins no epoch."""
        if (call := _keras_call()).is_probe:  # JAX probes outside any epoch
            self._serve(call)
        loader, nest, weighers, is_probe = self._serving
        for batch in loader._examples(self._framework) if is_probe else self._epoch_of(loader):
            yield arranged(self._weighted(batch, weighers), nest)

    def _epoch_of(self, loader: "Loader") -> Iterator["Batch"]:
        """Keras reads ahead. It must not reach the end, or on_epoch_end would be called before the last steps."""
        batches, most = loader._pass(self._framework, None), loader._epochs.most_steps
        if loader._epochs.is_delivered:
            batches = loader._pass(self._framework, None)  # Keras cannot take an empty rest of an epoch
        return islice(batches, most and most - loader.step)

    def _weighted(self, batch: "Batch", weighers: Mapping[str, Weigher]) -> "Batch":
        arrays = batch if self._framework else {name: to_numpy(array) for name, array in batch.items()}
        return {**arrays, **{_WEIGHTS_OF + name: weigh(arrays) for name, weigh in weighers.items()}}

    def _loader_for(self, call: "_Call") -> "Loader":
        return self._for_predicting if call.method == "predict" else self._loader

    @cached_property
    def _for_predicting(self) -> "Loader":
        """Predictions are matched to records by their order alone, so each record comes once, in its turn."""
        return self._loader._in_record_order(output=self._inputs)


class _Call(NamedTuple):
    method: str | None
    variables: Mapping[str, Any]
    is_probe: bool


def _keras_call() -> _Call:
    """The nearest `fit`, `evaluate` or `predict` of Keras's, and whether it wants a batch only to build the model."""
    frame, is_probe = inspect.currentframe(), False
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("keras."):
            if frame.f_code.co_name in ("fit", "evaluate", "predict"):
                return _Call(frame.f_code.co_name, frame.f_locals, is_probe)
            is_probe |= frame.f_code.co_name.endswith("_symbolic_build")
        frame = frame.f_back
    return _Call(None, {}, False)


def _parts_of(loader: "Loader") -> tuple[Nest, Nest, Nest]:
    output = loader._parts.output
    if output is None or (isinstance(output, tuple | list) and len(output) > 3):
        raise ValueError(
            "Keras needs to know inputs from targets: give the loader output=(inputs, targets), as in "
            f'output=("image", "label"), or output=inputs for predict. The fields are {list(loader.dataset.fields)}'
        )
    inputs, targets, weights = (*output, None, None)[:3] if isinstance(output, tuple | list) else (output, None, None)
    if loader._parts.last_batch == "pad" and targets is not None and "valid" not in leaves(output):
        raise ValueError(
            'Keras would count the padding of last_batch="pad" as samples. '
            'Use "short" or "drop", or weigh by it: output=(inputs, targets, "valid")'
        )
    return inputs, targets, weights
