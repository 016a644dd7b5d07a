"""The field names of `output=`, arranged as a Keras model's inputs or outputs are."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gpudata.loading.nests import Nest, leaves, map_nest
from indexers.errors import suggestion


def mirrored(nest: Nest, model: Any, side: str) -> Nest:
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


def fitted(nest: Nest, model: Any, side: str) -> Nest:
    """`mirrored` for a model that nobody asked to check: what does not match is left to Keras.

    A lone field suits a lone input or output under any name. A subclass may have its own use for the nest.
    """
    if type(model).__module__.startswith("keras."):
        for attempt in (nest, leaves(nest)) if len(leaves(nest)) == 1 else (nest,):
            with suppress(ValueError):
                return mirrored(attempt, model, side)
    return nest


def _output_names(model: Any) -> list[str]:
    return list(getattr(model, "output_names", None) or [model.layers[-1].name])
