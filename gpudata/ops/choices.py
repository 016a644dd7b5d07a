"""Ops that choose among other ops."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from gpudata.ops import arguments as arg
from gpudata.ops.base import Op, Trait, checked_ops, rewritten
from gpudata.ops.branches import choose, no_change
from gpudata.ops.draft import Draft
from gpudata.ops.functions import reopen
from indexers.base.arena import Array

if TYPE_CHECKING:
    from gpudata.randomness import Draws


@dataclass(frozen=True, repr=False)
class _Choice(Op):
    """The base of the choices. A subclass lists its branches, and each sample or batch gets one of them."""

    ops: Op | Sequence[Op | Sequence[Op]]

    @property
    @abstractmethod
    def _branches(self) -> list[tuple[float, tuple[Op, ...]]]:
        """The weight and the ops of each branch."""

    @property
    def children(self) -> tuple[Op, ...]:
        return tuple(op for _, ops in self._branches for op in ops)

    @property
    def traits(self) -> Trait:
        traits = super().traits
        if traits & (Trait.REORIENTS | Trait.PADS) and sum(weight > 0 for weight, _ in self._branches) > 1:
            return traits | Trait.MOVES_AT_RANDOM
        return traits

    def check(self) -> None:
        if Trait.MAKES_VIEWS in self.traits:
            raise ValueError("every sample must have the same views. Put the choice among the ops of Views")
        if self.names:  # the ops have the fields from here on, so that they can be narrowed one by one
            ops = rewritten(self.ops, lambda op: op if op.names else replace(op, fields=self.fields))
            object.__setattr__(self, "ops", ops)
            object.__setattr__(self, "fields", None)

    def once_per_sample(self) -> Op:
        return replace(self, ops=rewritten(self.ops, lambda op: op.once_per_sample()))

    def in_stored_units(self, planes: Array) -> Array | None:
        return planes if all(op.in_stored_units(planes) is planes for op in self.children) else None

    def skip(self, draft: Draft) -> None:
        for weight, ops in self._branches:
            for op in ops if weight else ():
                op.skip(draft)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        numbered = [(number, weight, ops) for number, (weight, ops) in enumerate(self._branches) if weight]
        branches = [[(op, draws.child(number, place)) for place, op in enumerate(ops)] for number, _, ops in numbered]
        bounds = np.cumsum([weight for _, weight, _ in numbered])
        picks = bounds[:-1].searchsorted(self._places(draws, bounds[-1]), "right")
        if Trait.WHOLE_BATCH in self.traits:
            for op in (op for number, branch in enumerate(branches) if number != picks[0] for op, _ in branch):
                op.skip(draft)
            _apply_all(branches[picks[0]], draft)
        elif Trait.USERS_CODE in self.traits:
            self._apply_in_turn(branches, picks, draft)
        elif len(branches) == 1:
            _apply_all(branches[0], draft)
        else:
            choose(self.name, draft, [partial(_apply_all, branch) for branch in branches], picks)

    def _places(self, draws: "Draws", total: float) -> Array:
        """A random number for each sample, from 0 to the total of the weights."""
        return draws.uniform(1)[:, 0] * total

    def _apply_in_turn(self, branches: list[list[tuple[Op, "Draws"]]], picks: Array, draft: Draft) -> None:
        """Apply branches that hold a user's function, which must be called only for the samples that drew it."""
        outer = draft.chosen
        for number, branch in enumerate(branches):
            chosen = (picks == number) & (True if outer is None else outer)
            for is_users, run in groupby(branch, lambda pair: Trait.USERS_CODE in pair[0].traits):
                if is_users:
                    draft.chosen = chosen if len(branches) > 1 else outer
                    _apply_all(list(run), draft)
                elif len(branches) == 1 and outer is None:
                    _apply_all(list(run), draft)
                else:
                    choose(self.name, draft, [no_change, partial(_apply_all, list(run))], chosen.astype(np.int64))
        draft.chosen = outer


def _apply_all(ops: Sequence[tuple[Op, "Draws"]], draft: Draft) -> None:
    for op, draws in ops:
        reopen(draft)
        op.apply(draft, draws)


@dataclass(frozen=True, repr=False)
class RandomApply(_Choice):
    """Apply all of `ops`, in order, with probability `p`. The rules are those of `RandomChoice`."""

    p: float = 0.5

    def check(self) -> None:
        object.__setattr__(self, "ops", _listed(self.ops))
        arg.number("p", self.p, 0, 1)
        super().check()

    @property
    def _branches(self) -> list[tuple[float, tuple[Op, ...]]]:
        return [(self.p, checked_ops(self.ops)), (1 - self.p, ())]


@dataclass(frozen=True, repr=False)
class RandomChoice(_Choice):
    """Apply one of `ops`. An entry may be a list of ops, which are applied in order.

    p: a weight for each entry. They need not add up to 1, and by default all are equal.
    fields: it goes to the ops within that have none of their own.

    Each sample draws for itself, and pays only for what it drew. Choices nest. One that holds `MixUp`, `CutMix`,
    `MapBatch` or `PadBatch` is made once for each batch, and a batch that is not mixed still gets one-hot labels and
    the dtype of a mixed one. A `Map` is called only for the samples that drew it, and must keep their fields and their
    images' dtypes.

    All samples must still fit into one batch. Where branches end in different dtypes, all get one that holds them all.
    A branch that alone changes the fields, their channels or their axes is an error. Every branch must suit every
    sample, drawn or not, so a crop that is too large for a picture is always an error.
    """

    p: Sequence[float] | None = None

    def check(self) -> None:
        entries = [checked_ops(entry) for entry in _listed(self.ops, of_lists=True)]
        object.__setattr__(self, "ops", tuple(ops[0] if len(ops) == 1 else ops for ops in entries))
        if self.p is not None:
            weights = [arg.number("p", weight, 0) for weight in self._weights]
            if len(weights) != len(entries) or not 0 < sum(weights) < math.inf:
                raise ValueError(f"p must have a weight for each of the {len(entries)} ops, not all 0, not {self.p!r}")
        super().check()

    @property
    def _branches(self) -> list[tuple[float, tuple[Op, ...]]]:
        return [(weight, checked_ops(entry)) for weight, entry in zip(self._weights, self._entries, strict=True)]

    @property
    def _entries(self) -> tuple[Any, ...]:
        return arg.as_tuple(cast(Any, self.ops))

    @property
    def _weights(self) -> tuple[Any, ...]:
        return (1,) * len(self._entries) if self.p is None else arg.as_tuple(cast(Any, self.p))


class _Rota(RandomChoice):
    """A choice that goes by a sample's position, and not by chance."""

    def _places(self, draws: "Draws", total: float) -> Array:
        return draws.positions % total


def by_turns(counts: Sequence[int], branches: Sequence[Sequence[Op]]) -> Op:
    """An op that gives the first `counts[0]` positions the first branch, and so on, in a cycle."""
    return _Rota(branches, counts)


def _listed(ops: Any, of_lists: bool = False) -> tuple[Any, ...]:
    entries = arg.as_tuple(ops)
    if not entries:
        raise ValueError("give at least one op")
    for entry in entries:
        checked_ops(entry if of_lists and isinstance(entry, tuple) else [entry])
    return entries
