"""What a URL holds besides its name goes to worker processes, and into no other pickle.

A pickle is for a worker if `multiprocessing` makes it, as for a DataLoader or a process pool, or if it is made inside
`for_workers`. Any other may be stored, as in a checkpoint.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any

from indexers.remote import urls

_sending = ContextVar("sending", default=False)


@contextmanager
def for_workers() -> Iterator[None]:
    """Pickles that this thread makes meanwhile keep their credentials, and so must never be stored."""
    token = _sending.set(True)
    try:
        yield
    finally:
        _sending.reset(token)


class Addresses:
    """Stands in a pickle for `urls.addresses(names)`, and comes out of it as that."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_name = urls.addresses(names)

    def __reduce__(self) -> tuple[Any, ...]:
        if _sending.get():
            return self.reduce_whole()
        return dict, ({name: url for name, url in self._by_name.items() if urls.is_public(url)},)

    def reduce_whole(self) -> tuple[Any, ...]:
        return dict, (self._by_name,)


class Url(str):
    """A URL as it was given, whose repr and pickle have only its name."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(urls.name_of(str(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        if _sending.get():
            return self.reduce_whole()
        return str, (urls.remember(str(self)),)  # so that a copy still works in this process

    def reduce_whole(self) -> tuple[Any, ...]:
        return Url, (str(self),)


def guarded(source: Any) -> Any:
    """A path, or a list or mapping of them, with each URL that may hold a secret as a `Url`."""
    if isinstance(source, str | os.PathLike):
        text = urls.path_text(source)
        return source if urls.is_public(text) else Url(text)
    if isinstance(source, Mapping):
        return {name: guarded(part) for name, part in source.items()}
    if type(source) in (list, tuple):
        return type(source)(map(guarded, source))
    return source


ForkingPickler.register(Addresses, Addresses.reduce_whole)
ForkingPickler.register(Url, Url.reduce_whole)
