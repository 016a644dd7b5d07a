"""New seeds for the random generators of a worker process, which starts with the same ones as every other."""

import gc
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np


def reseed(functions: Iterable[Any]) -> None:
    """Give copies of a user's functions draws of their own. Those with `warm_up` first do what they do on first use."""
    for function in functions:
        if hasattr(function, "warm_up"):
            function.warm_up()
    _reseed_generators()


def _reseed_generators() -> None:
    """Seed every generator of Python's, NumPy's and torch's in this process from the system's entropy.

    A user's code may hold one anywhere: in an attribute, a closure, a default argument or a module that seeds it on
    import. So they are looked for among all objects.
    """
    kinds: tuple[type, ...] = (random.Random, np.random.BitGenerator, np.random.RandomState)
    if (torch := sys.modules.get("torch")) is not None:
        kinds += (torch.Generator,)
    found = {id(one): one for one in _all_objects() if issubclass(type(one), kinds)}
    for generator in found.values():
        if isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)().state
        elif isinstance(generator, np.random.RandomState):  # it keeps a normal draw beside its bit generator
            generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 0})
        else:
            generator.seed()


def _all_objects() -> Iterator[Any]:
    """The collector lists only objects that may be in a cycle, so the rest are reached through those."""
    objects, seen = gc.get_objects(), set[int]()
    while objects:
        yield from objects
        reached = {id(one): one for one in gc.get_referents(*objects) if not gc.is_tracked(one)}
        objects = [reached[address] for address in reached.keys() - seen]
        seen.update(reached)
