"""`gd.stream`: samples that can only be had one after another."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, count, islice, zip_longest
from typing import Any, NamedTuple

from gpudata.datasets.base import Node, Origin, Reading, Samples, SideBySide
from gpudata.datasets.cache import held_bytes
from gpudata.datasets.columns import Columns, Sample, content
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.selection import Selection
from gpudata.datasets.sources import Flattener, UsersSamples
from gpudata.fields import Declarations, Field
from gpudata.hints import check_flags
from indexers.base.arena import Array
from indexers.base.errors import DataError, warn
from indexers.base.limits import size_in_bytes

_PROBES = 3

Factory = Callable[[], Iterable[Any]] | Iterable[Any]


def stream(factory: Factory, fields: Declarations | None = None, *, repeatable: bool = False) -> "Stream":
    """A stream of samples that can only be had in turn. The first three are drawn at once, and none is lost.

    A loader draws the rest in a thread, and knows its length after the first full pass.

    factory: a function that returns an iterator, such as a generator function, or what can be iterated many times, such
        as a tf.data dataset. It is begun anew for each epoch.
    fields: as in `gd.source`, which also says how samples become fields.
    repeatable: a promise that every run gives the same samples in the same order. Resuming and sharding need it. If the
        first three samples differ between the first two runs, there is a warning.
    """
    if isinstance(factory, Iterator) or not (callable(factory) or isinstance(factory, Iterable)):
        raise TypeError(
            f"gd.stream starts afresh for each epoch, which a {type(factory).__name__} cannot. "
            "Pass the function that makes it, as in gd.stream(samples) or gd.stream(lambda: samples(folder))"
        )
    check_flags(repeatable=repeatable)
    return _Selected(_Generated(factory, fields, repeatable), fields)


class Item(NamedTuple):
    """A sample as it was drawn, and its number in its run.

    name: the path of the file that it stands for, by which an export names it.
    header: the FITS cards that an export gives its first field.
    """

    number: int
    content: Any
    name: str = ""
    header: str = ""


class Stream(Node):
    """Samples that come only in turn, as `gd.stream` gives them. It can be iterated, and a `gd.Loader` takes it.

    `fields` has a `gd.Field` for each name. The public methods are `select`, `cache` and `zip`. The rest are internal.
    """

    repeatable: bool
    first_items: list[Item]

    @abstractmethod
    def items(self) -> Iterator[Item]:
        """The items of a new run, which is one time through the stream."""

    @abstractmethod
    def view(self, items: Sequence[Item]) -> Samples:
        """Some items as samples by index, with this stream's fields."""

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        return self.view(self.first_items).fields

    def __iter__(self) -> Iterator[Sample]:
        return (self.view([item]).sample(0) for item in self.items())

    def __repr__(self) -> str:
        return f"<gpudata stream: {', '.join(f'{name!r}: {field}' for name, field in self.fields.items())}>"

    def select(self, fields: Declarations) -> "Stream":
        """The same samples with some fields kept, renamed or declared, as by `fields=` of `gd.open`."""
        return _Selected(self, fields)

    def cache(self, budget: float | str = "2GB") -> "Stream":
        """The same samples, kept in memory during the first whole run and replayed in every later one.

        Ops and shuffling come after the cache, so they stay random.

        budget: the most memory to use, in bytes or as text such as "8GB". A larger run is not kept, with a warning.
        """
        return _Cached(self, size_in_bytes("budget", budget))

    def zip(self, *others: "Stream", strict: bool = True) -> "Stream":
        """A stream with the fields of this one and of others side by side. No two may have a field of the same name.

        strict: whether it is a DataError if one ends before the others. Otherwise the result ends with the shortest.
        """
        check_flags(strict=strict)
        return _Zipped((self, *others), strict)


class _Generated(Stream):
    """What the user's factory gives, run after run."""

    def __init__(self, factory: Factory, fields: Declarations | None, repeatable: bool) -> None:
        self._factory, self.repeatable = factory, repeatable
        run = self._givens()
        if (first := next(run, run)) is run:
            raise ValueError("the stream has no samples")
        self._flattener = Flattener.fitting(first, fields)
        self._first_fields = self._flattener.fields(first)
        items = self._numbered(chain([first], run))
        self.first_items = list(islice(items, _PROBES))
        # Samples that would not come again are kept for the first run.
        self._begun = [] if repeatable else [chain(self.first_items, items)]
        self._is_unproven = repeatable

    def identity(self) -> str:
        return fingerprint("stream", self._factory, self._flattener.names)

    def items(self) -> Iterator[Item]:
        items = self._begun.pop() if self._begun else self._numbered(self._givens())
        return self._compared(items) if self._is_unproven else items

    def view(self, items: Sequence[Item]) -> Samples:
        return Drawn(items, self._first_fields)

    def _compared(self, items: Iterator[Item]) -> Iterator[Item]:
        """The items of the second run, with a warning if its first few differ from those of the first run."""
        self._is_unproven = False
        for first, item in zip(self.first_items, items, strict=False):
            if differs := content([*first.content.values()]) != content([*item.content.values()]):
                warn(
                    f"{_origin(item.number)} differs from run to run, although it is declared repeatable. Ranks would "
                    "get some samples twice and others never, and resuming would differ. Seed or remove its randomness",
                    UserWarning,
                )
            yield item
            if differs:
                break
        yield from items

    def _givens(self) -> Iterator[Any]:
        given = self._factory() if callable(self._factory) else self._factory
        yield from given.as_numpy_iterator() if hasattr(given, "as_numpy_iterator") else given

    def _numbered(self, givens: Iterator[Any]) -> Iterator[Item]:
        for number in count():
            try:
                item = Item(number, self._flattener(next(givens)))
            except StopIteration:
                return
            except Exception as error:
                _origin(number).add_to(error, "while drawing")
                raise
            yield item


def _origin(number: int) -> Origin:
    return Origin(None, f"sample {number} of the stream")


class Drawn(UsersSamples):
    """Some items of a stream, by index. Each has a flat dict of NumPy values, and only a selection reads them."""

    def __init__(self, items: Sequence[Item], fields: Mapping[str, Field]) -> None:
        self._items, self.fields = items, fields

    def __len__(self) -> int:
        return len(self._items)

    def identity(self) -> str:
        return fingerprint("drawn", [item.content for item in self._items])

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        return self.columns([self._items[index].content for index in indices.tolist()], indices, names, reading)

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        item = self._items[index]
        return _origin(item.number)._replace(path=item.name or None)


class _Unshared(Selection):
    """A selection that copies values, since a Map may write to them and an item may be read again, as from a cache."""

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        columns = super().read(indices, names, reading)
        lists = {name: column for name, column in columns.items() if isinstance(column, list)}
        return columns | {name: list(map(copy.deepcopy, column)) for name, column in lists.items()}


class _Selected(Stream):
    """The stream that `select` returns."""

    def __init__(self, base: Stream, fields: Declarations | None) -> None:
        self._base, self.repeatable, self.first_items = base, base.repeatable, base.first_items
        self._selection = _Unshared(base.view(base.first_items), fields)

    def children(self) -> Sequence[Stream]:
        return [self._base]

    def identity(self) -> str:
        return fingerprint("select", self._base, self._selection.declarations)

    def items(self) -> Iterator[Item]:
        return self._base.items()

    def view(self, items: Sequence[Item]) -> Samples:
        selection = copy.copy(self._selection)
        selection.base = self._base.view(items)
        return selection


class _Cached(Stream):
    """The stream that `cache` returns."""

    def __init__(self, base: Stream, budget: int) -> None:
        self._base, self._budget, self.repeatable, self.first_items = base, budget, base.repeatable, base.first_items
        self._held: list[Item] | None = None
        self._is_too_large = False

    def children(self) -> Sequence[Stream]:
        return [self._base]

    def identity(self) -> str:
        return self._base.identity()

    def items(self) -> Iterator[Item]:
        if self._held is not None:
            return iter(self._held)
        return self._base.items() if self._is_too_large else self._kept(self._base.items())

    def view(self, items: Sequence[Item]) -> Samples:
        return self._base.view(items)

    def _kept(self, items: Iterator[Item]) -> Iterator[Item]:
        """The items of a run, kept as they pass. One that is left early or fails keeps nothing: it would be short."""
        held, nbytes = [], 0
        for item in items:
            held.append(item)
            nbytes += held_bytes(item)
            yield item
            if nbytes > self._budget:
                warn(
                    f"the stream is not cached, since its first {len(held):,} samples take more than the budget of "
                    f"{self._budget:,} bytes. Give cache() a larger one, or leave it out",
                    UserWarning,
                )
                self._is_too_large, held = True, []
                yield from items
                return
        if self._held is None:
            self._held = held


class _Zipped(Stream):
    """The stream that `zip` returns. The content of an item is a tuple with an item of each part."""

    def __init__(self, parts: Sequence[Stream], strict: bool) -> None:
        if not all(isinstance(part, Stream) for part in parts):
            raise TypeError("zip takes streams. Wrap each of the others in gd.stream")
        names = [name for part in parts for name in part.fields]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two streams have a field {twice[0]!r}. Rename one: .select({{'other': {twice[0]!r}}})")
        self._parts, self._strict, self.repeatable = parts, strict, all(part.repeatable for part in parts)
        firsts = zip(*(part.first_items for part in parts), strict=False)
        self.first_items = [row[0]._replace(content=row) for row in firsts]

    def children(self) -> Sequence[Stream]:
        return self._parts

    def identity(self) -> str:
        return fingerprint("zip", *self._parts)

    def items(self) -> Iterator[Item]:
        for number, row in enumerate(zip_longest(*(part.items() for part in self._parts))):
            if ended := [part for part, item in zip(self._parts, row, strict=True) if item is None]:
                if self._strict:
                    cause = (
                        f"the stream of {', '.join(ended[0].fields)} ends after {number:,} samples, but others go on"
                    )
                    raise DataError(cause, advice="To stop with the shortest, zip with strict=False.")
                return
            yield row[0]._replace(content=row)

    def view(self, items: Sequence[Item]) -> Samples:
        return _Beside([part.view([item.content[at] for item in items]) for at, part in enumerate(self._parts)])


class _Beside(SideBySide):
    """The fields of several views of zipped streams, side by side."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        self.parts = {str(number): part for number, part in enumerate(parts)}
        self.fields = {name: field for part in parts for name, field in part.fields.items()}

    def __len__(self) -> int:
        return len(self.parts["0"])

    def children(self) -> Sequence[Samples]:
        return list(self.parts.values())

    def identity(self) -> str:
        return fingerprint("zip", *self.children())

    def _route(self, name: str) -> tuple[str, str]:
        return next(((key, name) for key, part in self.parts.items() if name in part.fields), ("0", ""))
