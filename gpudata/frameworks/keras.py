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
from gpudata.frameworks.weights import Weigher, weighers
from gpudata.nests import Nest, arranged, leaves, map_nest, specs_of
from indexers.errors import suggestion

if TYPE_CHECKING:
    from gpudata.loader import Loader

_WEIGHTS_OF = "weights of "


class KerasData(PyDatasetAdapter):  # type: ignore[misc]
    """From its base it takes only the conversions for each back end."""

    def __init__(self, loader: "Loader", model: Any, class_weight: Any) -> None:
        inputs, targets, sample_weights = _parts_of(loader)
        self._loader = self._serving = loader
        self._probing = False
        self._weighers: dict[str, Weigher] = {}
        if class_weight is not None and targets is None:
            raise ValueError("class_weight needs targets: give the loader output=(inputs, targets)")
        if class_weight is not None or sample_weights is not None:
            self._weighers = weighers(loader, targets, sample_weights, class_weight)
        if model is not None:
            inputs, targets = _mirrored(inputs, model, "input"), _mirrored(targets, model, "output")
        weights = map_nest(_WEIGHTS_OF.__add__, targets) if self._weighers else None
        self._nest = tuple(part for part in (inputs, targets, weights) if part is not None)
        backend = keras.backend.backend()
        self._framework = backend if loader.device != "cpu" and backend in ("torch", "jax") else None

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
        call = _keras_call()
        self._serving, self._probing = self._loader_for(call), call.is_probe
        initial_epoch = call.variables.get("initial_epoch")
        if initial_epoch and call.variables.get("epoch") == initial_epoch:
            self._loader.set_epoch(int(initial_epoch))

    def on_epoch_end(self) -> None:
        self._serving._epochs.end_if_delivered()

    def get_tf_dataset(self) -> Any:
        from gpudata.frameworks.tfdata import from_batches

        self._serving = self._loader_for(_keras_call())
        return from_batches(self._serving, self._get_iterator, specs_of(self._examples()), self._served_nest)

    def _get_iterator(self) -> Iterator[Nest]:
        """A generator, so that an iterator which Keras makes and never uses begins no epoch."""
        if self._probing:
            yield from (arranged(batch, self._served_nest) for batch in self._examples())
            return
        epochs, batches = self._serving._epochs, self._serving._pass(self._framework, None)
        # Keras reads ahead. It must not see the end, or on_epoch_end would be called before the last steps.
        for batch in islice(batches, epochs.most_steps and epochs.most_steps - epochs.place.step):
            yield arranged(self._weighted(batch), self._served_nest)

    def _examples(self) -> list[dict[str, Any]]:
        return [self._weighted(batch) for batch in self._serving._examples(self._framework)]

    @property
    def _served_nest(self) -> tuple[Nest, ...]:
        return self._nest if self._serving is self._loader else self._nest[:1]

    def _weighted(self, batch: dict[str, Any]) -> dict[str, Any]:
        wanted = self._weighers if self._serving is self._loader else {}
        weights = {_WEIGHTS_OF + name: weigh(batch) for name, weigh in wanted.items()}
        return {**(batch if self._framework else {name: to_numpy(array) for name, array in batch.items()}), **weights}

    def _loader_for(self, call: "_Call") -> "Loader":
        return self._for_predicting if call.method == "predict" else self._loader

    @cached_property
    def _for_predicting(self) -> "Loader":
        """Predictions are matched to records by their order alone, so each record comes once, in its turn."""
        return self._loader._in_record_order(output=self._nest[0])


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


def _mirrored(nest: Nest, model: Any, side: str) -> Nest:
    """Field names in the structure of the model's "input" or "output". A subclassed model has none to go by."""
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
    for key in nest.keys() - set(names):
        raise ValueError(f"the model has no {side} {key!r}. {suggestion(key, names)}")
    if absent := [name for name in names if name not in nest]:
        if side == "input":
            raise ValueError(f"output gives nothing for the model's input {absent[0]!r}. Add {absent[0]!r}: FIELD")
        return nest  # an output may have no loss
    if isinstance(structure, Mapping):
        return {name: nest[name] for name in names}
    in_turn = iter(names)
    return map_nest(lambda _: nest[next(in_turn)], structure)


def _output_names(model: Any) -> list[str]:
    return list(getattr(model, "output_names", None) or [model.layers[-1].name])
