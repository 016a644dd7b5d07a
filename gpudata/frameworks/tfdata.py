"""`Loader.tf_dataset`: a loader's batches as a `tf.data.Dataset`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from gpudata.loading.engine import Engine
from gpudata.loading.nests import Spec, specs_of
from gpudata.runtime.tensors import Nest, map_nest, to_numpy


def tf_dataset(engine: Engine) -> Any:
    output = engine.options.output
    dataset = from_batches(engine, lambda: engine.begin(None, output), specs_of(engine.examples(None)), output)
    steps = _cardinality(engine)
    return dataset if steps is None else dataset.apply(tf.data.experimental.assert_cardinality(steps))


def from_batches(engine: Engine, batches: Callable[[], Iterator[Nest]], specs: Mapping[str, Spec], nest: Nest) -> Any:
    """A dataset of what `batches` gives. tf.data holds its elements on the host, and need not prefetch them."""
    names = _without_lists({name: name for name in specs} if nest is None else nest)
    dataset = tf.data.Dataset.from_generator(
        lambda: (_without_lists(map_nest(to_numpy, batch)) for batch in batches()),
        output_signature=map_nest(lambda name: _tensor_spec(name, specs[name]), names),
    )
    options, policies = tf.data.Options(), tf.data.experimental.AutoShardPolicy
    options.experimental_distribute.auto_shard_policy = policies.OFF if engine.shard[1] > 1 else policies.DATA
    options.experimental_warm_start = False  # an iterator that is never used must not begin an epoch
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def _cardinality(engine: Engine) -> int | None:
    """The length that every pass is sure to have."""
    epochs = engine.epochs
    wanted, lap_steps = epochs.schedule.steps_per_epoch, epochs.feed.steps
    if epochs.schedule.repeat and wanted is None:
        return int(tf.data.INFINITE_CARDINALITY)
    if epochs.upcoming().step:  # the rest of a saved epoch comes first
        return None
    if epochs.schedule.repeat:
        return wanted
    if lap_steps is None or not engine.resumable or (wanted and lap_steps > wanted and lap_steps % wanted):
        return None
    return epochs.steps


def _tensor_spec(name: str, spec: Spec) -> Any:
    if spec.ragged:
        raise ValueError(
            f"tf.data cannot take the ragged field {name!r}. Crop or pad it to one size, or loop over the loader"
        )
    return tf.TensorSpec(spec.shape, tf.string if np.dtype(spec.dtype).kind in "OSU" else tf.as_dtype(spec.dtype))


def _without_lists(nest: Nest) -> Nest:
    """The nest with tuples for its lists, each of which tf.data would take for one tensor."""
    if isinstance(nest, Mapping):
        return {key: _without_lists(part) for key, part in nest.items()}
    return tuple(map(_without_lists, nest)) if type(nest) in (tuple, list) else nest
