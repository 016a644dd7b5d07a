"""Class weights and sample weights, as one array of weights for each target."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpudata.datasets.dataset import Dataset
from gpudata.loading.engine import Engine
from gpudata.ops.base import Trait
from gpudata.runtime.tensors import Nest, leaves, to_numpy
from indexers.base.arena import Array
from indexers.base.errors import suggestion

_COUNTING_BATCH = 1024


@dataclass(frozen=True)
class Weigher:
    """A function that gives the weights of one target in a batch. A class that `by_class` does not list weighs 1.

    sample_weight: the field that multiplies the class weights.
    pixel_axes: how many of the target's axes are those of its pixels, if it is a mask.
    """

    target: str
    sample_weight: str | None
    by_class: Mapping[int, float] | None
    pixel_axes: int

    def __call__(self, batch: Mapping[str, Any]) -> Array:
        target = batch[self.target]
        factors = [np.ones(len(target))]
        if self.by_class is not None:
            factors.append(self._class_weights(_on_host(target), self.by_class))
        if self.sample_weight is not None:
            factors.append(_without_channel(_on_host(batch[self.sample_weight])))
        rank = max(_rank_of_weights(target), *(factor.ndim for factor in factors))
        weights: Array = np.ones((), np.float32)
        for factor in factors:
            weights = weights * factor.reshape(factor.shape + (1,) * (rank - factor.ndim)).astype(np.float32)
        return weights

    def _class_weights(self, target: Array, by_class: Mapping[int, float]) -> Array:
        classes = np.array(sorted(by_class))
        table = np.array([by_class[number] for number in classes.tolist()], np.float32)

        def weights_of(labels: Array) -> Array:
            at = classes.searchsorted(labels).clip(max=len(classes) - 1)
            return np.where(classes[at] == labels, table[at], np.float32(1))

        labels, is_one_hot = _labels(self.target, target, self.pixel_axes)
        return labels @ weights_of(np.arange(labels.shape[-1])) if is_one_hot else weights_of(labels)


def weighers(engine: Engine, targets: Nest, sample_weights: Nest, class_weight: Any) -> dict[str, Weigher]:
    """A weigher for each target, since Keras wants weights for all or for none. `targets` has field names."""
    names = leaves(targets)
    keys = {name: name for name in names}
    if isinstance(targets, Mapping):
        keys |= {key: name for key, name in targets.items() if isinstance(name, str)}
    by_class = {}
    for key, given in _by_target(class_weight, names).items():
        if key not in keys:
            raise ValueError(f"class_weight names {key!r}, which is no target. {suggestion(key, keys)}")
        by_class[keys[key]] = _balanced(engine, keys[key]) if given == "balanced" else _checked(given)
    fields = _paired(targets, sample_weights, keys)
    return {name: Weigher(name, fields.get(name), by_class.get(name), _pixel_axes(engine, name)) for name in names}


def _by_target(class_weight: Any, names: list[str]) -> Mapping[str, Any]:
    if class_weight is None or (isinstance(class_weight, Mapping) and all(isinstance(k, str) for k in class_weight)):
        return class_weight or {}
    if len(names) != 1:
        raise ValueError(
            f"with several targets, say which to weigh, as in class_weight={{{names[0]!r}: {class_weight!r:.60}}}"
        )
    return {names[0]: class_weight}


def _checked(by_class: Any) -> Mapping[int, float]:
    pairs = by_class.items() if isinstance(by_class, Mapping) else ()
    if not pairs or not all(isinstance(k, Integral) and isinstance(weight, Real) for k, weight in pairs):
        raise ValueError(f'class_weight must be "balanced" or like {{0: 1.0, 1: 5.0}}, not {by_class!r:.80}')
    return dict(pairs)


def _paired(targets: Nest, sample_weights: Nest, keys: Mapping[str, str]) -> Mapping[str, str | None]:
    """The sample-weight field of each target that has one."""
    names = leaves(targets)
    if sample_weights is None or isinstance(sample_weights, str):
        return dict.fromkeys(names, sample_weights)
    if isinstance(sample_weights, Mapping):
        if unknown := [key for key in sample_weights if key not in keys]:
            raise ValueError(
                f"output has weights for {unknown[0]!r}, which is no target. {suggestion(unknown[0], keys)}"
            )
        return {keys[key]: name for key, name in sample_weights.items()}
    if isinstance(targets, Mapping) or len(leaves(sample_weights)) != len(names):
        raise ValueError("the weights in output must be one field, or mirror the targets")
    return dict(zip(names, leaves(sample_weights), strict=True))


def _balanced(engine: Engine, name: str) -> dict[int, float]:
    """Weights by scikit-learn's rule: labels / (classes * labels of the class). Every rank counts all the data."""
    counts: Counter[int] = Counter()
    pixel_axes = _pixel_axes(engine, name)
    with closing(_counting_engine(engine, name)) as counting:
        for batch in counting.batches():
            for target in [one[np.newaxis] for one in batch] if isinstance(batch, list) else [batch]:
                labels, is_one_hot = _labels(name, np.asarray(target), pixel_axes)
                classes, found = np.unique(labels.argmax(-1) if is_one_hot else labels, return_counts=True)
                counts.update(dict(zip(classes.astype(int).tolist(), found.tolist(), strict=True)))
    return {number: counts.total() / (len(counts) * count) for number, count in counts.items()}


def _counting_engine(engine: Engine, name: str) -> Engine:
    """An engine for counting a field's classes. It reads no other field, unless the user's code may change this one."""
    dataset = engine.dataset
    if not isinstance(dataset, Dataset):
        raise ValueError('"balanced" counts the classes beforehand, which a stream does not allow. Give the weights')
    options = {"output": name, "framework": None, "device": "cpu", "decode": "cpu"}
    functions = [op for op in engine.ops if Trait.USERS_CODE in op.traits and name in (op.names or [name])]
    if functions or name not in dataset.fields:
        unmixed = [op for op in engine.ops if Trait.MIXES_SAMPLES not in op.traits]
        return engine.in_record_order(ops=unmixed, **options)
    has_pixels = dataset.fields[name].has_pixels
    ops = [op for op in engine.ops if Trait.RECODES_LABELS in op.traits and name in (op.names or ["label"])]
    return engine.in_record_order(
        dataset=dataset.select([name]),
        ops=[replace(op, fields=name) for op in ops],
        batch_size=engine.options.batch_size if has_pixels else _COUNTING_BATCH,
        ragged=has_pixels,
        processes=engine.options.processes if engine.options.sources else 0,
        **options,
    )


def _pixel_axes(engine: Engine, name: str) -> int:
    """How many axes a field has for its height, width, depth and frames. A field without pixels has none."""
    field = engine.dataset.fields.get(name)
    return field.stored_axes.sides + field.stored_axes.frames if field is not None and field.has_pixels else 0


def _rank_of_weights(target: Any) -> int:
    """How many axes a target's weights need: those of its loss, or one more, which Keras squeezes.

    With fewer, they would be broadcast along the wrong axis.
    """
    if "float" not in str(target.dtype):  # each class number has a loss of its own
        return len(_without_channel(target).shape)
    rank = len(target.shape)
    return 1 if rank < 3 else rank - (rank > 3)


def _labels(name: str, target: Array, pixel_axes: int) -> tuple[Array, bool]:
    """A target as class numbers or as rows with a share for each class, and whether it is the latter."""
    labels = _without_channel(target)
    is_whole = target.dtype.kind in "biu"
    if labels.ndim > 1 + pixel_axes and (pixel_axes or (labels is target and not is_whole)):
        return labels.astype(np.float32), True
    if not is_whole and (labels != np.rint(labels)).any():
        raise ValueError(f"class_weight needs class numbers or one-hot rows, but {name!r} holds fractions")
    return labels, False


def _without_channel(array: Array) -> Array:
    if array.ndim > 1 and array.shape[-1] == 1:
        return array[..., 0]
    return array[:, 0] if array.ndim in (4, 5) and array.shape[1] == 1 else array


def _on_host(array: Any) -> Array:
    return np.asarray(to_numpy(array))
