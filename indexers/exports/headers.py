"""The FITS headers that go with an export's fields: "header", "header/KEYWORD", and both after "FIELD/"."""

import functools
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from indexers.arena import Array
from indexers.columns import Feature
from indexers.exports.access import opened
from indexers.exports.manifest import StoredField, understood
from indexers.fits.header import Header
from indexers.fits.keywords import as_column
from indexers.remote import is_url

_KEPT_BYTES = 2**26
_TEXT = Feature("value", np.dtype(object), ())


def header_feature(name: str, fields: Mapping[str, StoredField]) -> tuple[str, str] | None:
    """The field whose header a name is about, and the name without that field."""
    owners = [owner for owner, stored in fields.items() if stored.headers]
    for owner, prefix in [*((owner, f"{owner}/") for owner in owners), *((owner, "") for owner in owners[:1])]:
        if f"{name}/".startswith(f"{prefix}header/"):
            return owner, name.removeprefix(prefix)
    return None


@dataclass
class SideHeaders:
    """Headers that lie beside the data. Sample i has line `positions[i]` of the files, laid end to end."""

    fields: Mapping[str, StoredField]
    paths: Sequence[str]
    first_lines: Array
    positions: Array | None = None
    _keywords: dict[str, tuple[Feature, Array] | None] = field(default_factory=dict)
    _line_starts: dict[int, Array] = field(default_factory=dict)
    _kept: dict[str, bytes] = field(default_factory=dict)

    def feature(self, name: str) -> Feature | None:
        if (found := header_feature(name, self.fields)) is None:
            return None
        owner, inner = found
        if inner == "header":
            return _TEXT
        if name not in self._keywords:
            keyword = inner.removeprefix("header/").strip().upper().removeprefix("HIERARCH ")
            texts = map(functools.partial(self._text, owner), range(self.first_lines[-1]))
            values = [Header(text.encode(), "", None).get(keyword) for text in texts]
            self._keywords[name] = as_column(values) if any(value is not None for value in values) else None
        return column[0] if (column := self._keywords[name]) else None

    def read(self, name: str, indices: Array) -> Array | list[Any]:
        found, lines = header_feature(name, self.fields), indices if self.positions is None else self.positions[indices]
        if found is None or self.feature(name) is None:
            raise KeyError(name)
        if column := self._keywords.get(name):
            values: Array = column[1][lines]
            return list(values) if values.dtype.hasobject else values
        return [self._text(found[0], line) for line in lines.tolist()]

    def _text(self, owner: str, line: int) -> str:
        number = int(self.first_lines.searchsorted(line, "right")) - 1
        path, place = self.paths[number], line - self.first_lines[number]
        with understood(path), io.BytesIO(self._fetched(path)) if is_url(path) else open(path, "rb") as file:
            if number not in self._line_starts:
                self._line_starts[number] = np.cumsum([0, *map(len, file)])
            file.seek(self._line_starts[number][place])
            return str(json.loads(file.readline())[owner])

    def _fetched(self, url: str) -> bytes:
        """The last files that were needed are kept, so that a line does not cost a request."""
        if (text := self._kept.get(url)) is None:
            with opened(url) as file:
                text = file.read()
            kept = list(self._kept.items())
            while kept and sum(len(other) for _, other in kept) > _KEPT_BYTES:
                del kept[0]
            self._kept = dict([*kept, (url, text)])
        return text
