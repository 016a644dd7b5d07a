"""`fields=`: a dataset's fields chosen, renamed and declared, each through a binding to its stored features."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpudata.datasets.base import Omissions, Origin, Rare, Reading, Samples, Trace, Wrapper
from gpudata.datasets.bindings import (
    Binding,
    ConstantBinding,
    ImageBinding,
    StackBinding,
    UnequalChannels,
    ValueBinding,
    VolumeBinding,
    as_decoded,
)
from gpudata.datasets.classes import LabelBinding
from gpudata.datasets.columns import Columns, sample_sizes
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.objects import BoxBinding, InstanceBinding, PointBinding, attached, image_of, with_box_labels
from gpudata.datasets.scalars import spread
from gpudata.fields import Boxes, Declaration, Declarations, Field, Image, KeyPoints, Mask, Value
from indexers.base.arena import Array
from indexers.base.axes import Axes
from indexers.base.errors import DataError, despite_damage, suggestion, warn
from indexers.contract import Arrays, Pixels
from indexers.formats.writers import RECORD
from indexers.storage.urls import scrub

_PROBES = 8
_MOST_COMPARED = 2**20


class Selection(Wrapper):
    """The samples of `base` with the fields that were asked for. It turns a format's columns into ordinary ones."""

    def __init__(self, base: Samples, fields: Declarations | None) -> None:
        self.base, self._is_chosen = base, fields is not None
        self.declarations = wanted = with_box_labels(_as_mapping(fields, base), base)
        self._bindings = {name: self._probed(self._bind(name, declaration)) for name, declaration in wanted.items()}
        self.fields = attached(self._bindings)

    def identity(self) -> str:
        return fingerprint("select", self.base, self.declarations)

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        bindings = {name: self._binding(name) for name in names}
        owners = [image_of(name, self.fields) or "" for name, binding in bindings.items() if binding.needs_sizes]
        bindings |= {owner: self._binding(owner) for owner in owners}
        features = dict.fromkeys(feature for binding in bindings.values() for feature in binding.features)
        stored = self.base.read(indices, list(features), reading)
        columns, converted = {}, dict[Hashable, Any]()
        for name, binding in bindings.items():
            if (key := binding.key) not in converted:
                converted[key] = binding.convert(stored, len(indices), self.blame(indices, name, reading), reading)
            columns[name] = converted[key]
        for name, binding in bindings.items():
            if isinstance(pixels := columns.get(owner := image_of(name, self.fields) or ""), Pixels):
                columns[name] = binding.fitted(columns[name], sample_sizes(pixels, self.fields[owner]))
            elif binding.needs_sizes:  # the one sample lacks its image
                columns[name] = [None]
        return {name: columns[name] for name in names}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        binding = self._bindings.get(name or "")
        return self.base.origin(index, binding.features[0] if binding and binding.features else name, reading)

    def field(self, name: str) -> Field | None:
        if name in self.fields:
            return self.fields[name]
        return None if self.base.field(name) is None else self._binding(name).field

    def on_request(self) -> list[str]:
        return [name for name in self.base.on_request() if name not in self.fields]

    def unlisted(self) -> list[str]:
        return [name for name in (*self.base.fields, *self.base.unlisted()) if name not in self.fields]

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        features = self._binding(name).features
        return self.base.headers(features[0], indices, reading) if features else None

    def is_as_stored(self) -> bool:
        whole = Selection(self.base, None)
        same = (repr(self._binding(name)) == repr(whole._binding(name)) for name in whole.fields)
        return self.base.is_as_stored() and self.fields == whole.fields and all(same)

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        if name is None:
            return self.base.trace(indices)
        features = self._binding(name).features
        return self.base.trace(indices, features[0]) if features else iter(())

    def omissions(self) -> Omissions:
        found = self.base.omissions()
        if not self._is_chosen:
            return found
        used = {feature for name in self.fields for feature in self._binding(name).features}
        if RECORD in used:  # a payload has it all
            return Omissions()
        offered = (*found.unchosen, *self.base.fields, *found.on_request, *found.hdus, *found.unread)
        rare = {
            start: Rare(known | {name.removeprefix(start) for name in used}, False)
            for start, (known, _) in found.rare.items()
        }
        return Omissions([name for name in offered if name not in used], rare=rare)

    def _binding(self, name: str) -> Binding:
        """A field's binding. Those that were not chosen stay within reach, so that `where` can filter on them."""
        if name not in self._bindings:
            self._bindings[name] = self._bind(name, name)
        return self._bindings[name]

    def _bind(self, name: str, wanted: str | Declaration) -> Binding:
        if not isinstance(wanted, str | Declaration):
            raise TypeError(
                f"field {name!r} must be a feature's name, Image, Mask, Boxes, KeyPoints or Value, not {wanted!r}"
            )
        feature = wanted if isinstance(wanted, str) else wanted.feature
        if feature is None:
            alone = len(self.base.fields) == 1 and self.base.field(name) is None
            feature = next(iter(self.base.fields)) if alone else name
        features = (feature,) if isinstance(feature, str) else tuple(feature)
        if isinstance(wanted, Value) and wanted.classes not in (False, None) and all(map(self.base.field, features)):
            return LabelBinding.declared(name, features, wanted, self.base)
        sources = {feature: self._source(feature, wanted) for feature in features}
        try:
            return _bound(name, wanted, sources, [*self.base.fields, *self.base.on_request()])
        except UnequalChannels as error:
            raise ValueError(f"{error}{self._odd_sample(error.feature, error.axes)}") from None

    def _odd_sample(self, feature: str, axes: Axes | None) -> str:
        """A further sentence that names a sample with other axes or channels than most, if an index has the shapes."""
        indices, reading = spread(len(self.base), _MOST_COMPARED), Reading()
        with despite_damage():
            for some in (indices[:1], indices):  # the first tells whether reading the rest is cheap
                if not isinstance(column := self.base.read(some, [feature], reading)[feature], Arrays):
                    return ""
            shapes = column.shapes()
            kinds = [len(shape) if axes is None else axes.split(shape)[1] for shape in shapes]
            usual = Counter(kinds).most_common(1)[0][0]
            for index, shape, kind in zip(indices.tolist(), shapes, kinds, strict=True):
                if kind != usual:
                    cause = f"its shape is {shape}, unlike the usual {shapes[kinds.index(usual)]}"
                    return f". Otherwise leave out {self.base.origin(index, feature, reading).error(cause, '')}"
        return ""

    def _source(self, feature: str, wanted: str | Declaration) -> Field | None:
        """A feature's field. If it is declared a volume, every depth counts, and not only the commonest."""
        field = self.base.field(feature)
        if field is None or field.shape is None or not isinstance(wanted, Image) or "DHW" not in (wanted.axes or ""):
            return field
        lengths = zip(wanted.axes or "", field.shape, self.base.shape_of_all(feature) or field.shape, strict=False)
        shape = tuple(of_all if axis in "DHW" else usual for axis, usual, of_all in lengths)
        return replace(field, shape=shape) if len(shape) == len(field.shape) else field

    def _probed(self, binding: Binding) -> Binding:
        """The binding with the dtype and channels of its first picture, where the index does not know those."""
        are_files = binding.field.encoded or isinstance(binding, VolumeBinding)
        if not are_files or self.base.field(binding.features[0]) == binding.field:
            return binding
        for index in range(min(len(self), _PROBES)):
            with despite_damage():  # it is raised again when that sample is read
                reading = Reading(allow_missing=True)
                stored = self.base.read(np.array([index]), binding.features, reading)
                pixels = binding.convert(stored, 1, lambda _, cause, advice: DataError(cause), reading)
                if isinstance(pixels, Pixels):
                    return replace(binding, field=as_decoded(binding.field, pixels))
        return binding


def _as_mapping(fields: Declarations | None, base: Samples) -> Mapping[str, str | Declaration]:
    if fields is not None and not fields:
        raise ValueError(f"fields is empty. {suggestion('', base.fields)}")
    if isinstance(fields, Mapping):
        return fields
    return {name: name for name in (base.fields if fields is None else [fields] if isinstance(fields, str) else fields)}


def _alternatives(absent: str, known: Iterable[str]) -> str:
    """A sentence that says what may be meant: the members of a group, or that name in any group, or a similar one."""
    names, bare = list(known), absent.strip("/")
    if members := [name for name in names if name.startswith(f"{bare}/")]:
        return f"It is a group, whose members each need a field. {suggestion('', members)}"
    namesakes = [name for name in names if name.endswith(f"/{bare}")]
    if len(namesakes) == 1:
        return f"Did you mean {namesakes[0]!r}?"
    return suggestion("", namesakes) if namesakes else suggestion(absent, names)


def _bound(name: str, wanted: str | Declaration, sources: Mapping[str, Field | None], known: Iterable[str]) -> Binding:
    """The binding for a declaration. `sources` has its features, with None for those that are not there."""
    if isinstance(wanted, Image | Value) and not isinstance(wanted.feature, str | None):
        parts = [_bound(name, replace(wanted, feature=one), {one: sources[one]}, known) for one in wanted.feature]
        return StackBinding.declared(name, parts)
    features, absent = tuple(sources), [feature for feature, found in sources.items() if found is None]
    if absent:
        problem = f"there is no feature {absent[0]!r} for the field {name!r}"
        optional = isinstance(wanted, Boxes) or (isinstance(wanted, Value) and wanted.default is not None)
        swapped = f"{name!r} is stored: if the two are swapped, write { {absent[0]: name} }"
        advice = swapped if isinstance(wanted, str) and name in known else _alternatives(absent[0], known)
        if not optional or len(absent) < len(features):
            raise ValueError(scrub(f"{problem}. {advice}"))  # as in gd.open(url, other_url)
        message = f"{problem}, so every sample goes without. {advice}"
        warn(message)
    if isinstance(wanted, Boxes):
        return BoxBinding.declared(name, wanted, sources)
    source = sources[features[0]]
    if source is None:
        assert isinstance(wanted, Value)
        return ConstantBinding.declared(name, wanted)
    if isinstance(wanted, str) and source.kind == "boxes":
        return BoxBinding(name, features, source, inherited=True)
    if isinstance(wanted, str) and source.kind == "keypoints":
        return PointBinding(name, features, source, inherited=True)
    if isinstance(wanted, KeyPoints):
        return PointBinding.declared(name, features, wanted, source)
    if isinstance(wanted, str):
        wanted = Mask() if source.kind == "mask" else Image() if source.kind == "image" else Value()
    if isinstance(wanted, Value):
        return ValueBinding.declared(name, features, wanted, source)
    if isinstance(wanted, Mask) and InstanceBinding.suits(wanted, source):
        return InstanceBinding.declared(name, features, wanted, source)
    return ImageBinding.declared(name, features, wanted, source)
