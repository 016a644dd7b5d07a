"""`fields=`: a dataset's fields chosen, renamed and declared."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gpudata.datasets.base import Dataset, Origin, Places, Reading, Trace
from gpudata.datasets.bindings import Binding, bind
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.samples import Columns
from gpudata.fields import Boxes, Declaration, Declarations, Field, Value
from indexers.arena import Array
from indexers.errors import DataError, despite_damage, suggestion
from indexers.pixels import Pixels

_PROBES = 8


class Selection(Dataset):
    def __init__(self, base: Dataset, fields: Declarations | None) -> None:
        self.base, self.chosen = base, fields is not None
        self.declarations = wanted = _with_optional_box_labels(_as_mapping(fields, base), base)
        self._bindings = {name: self._probed(self._bind(name, declaration)) for name, declaration in wanted.items()}
        self.fields = {name: binding.field for name, binding in self._bindings.items()}
        for name, field in self.fields.items():
            if field.kind == "boxes":
                self.fields[name] = self._attach_boxes(name, field)

    def __len__(self) -> int:
        return len(self.base)

    def children(self) -> Sequence[Dataset]:
        return [self.base]

    def identity(self) -> str:
        return fingerprint("select", self.base, self.declarations)

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        bindings = {name: self.binding(name) for name in names}
        owners = {name: self.fields[name].of or "" for name, binding in bindings.items() if binding.normalized}
        bindings |= {owner: self.binding(owner) for owner in owners.values()}
        features = dict.fromkeys(feature for binding in bindings.values() for feature in binding.features)
        stored = self.base.read(indices, list(features), reading)

        def blame(name: str, row: int, cause: str, advice: str) -> DataError:
            return self.origin(int(indices[row]), name, reading).error(cause, advice)

        columns = {
            name: binding.convert(stored, len(indices), partial(blame, name), reading)
            for name, binding in bindings.items()
        }
        for name, owner in owners.items():
            if not isinstance(columns[owner], Pixels):  # the one sample lacks its image, so its boxes have no size
                columns[name] = [None]
                continue
            scales = columns[owner].sizes[:: self.fields[owner].frames, [1, 0, 1, 0]].astype("float32")
            columns[name] = [boxes * scale for boxes, scale in zip(columns[name], scales, strict=True)]
        return {name: columns[name] for name in names}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        binding = self._bindings.get(name or "")
        return self.base.origin(index, binding.features[0] if binding and binding.features else name, reading)

    def field(self, name: str) -> Field | None:
        if name in self.fields:
            return self.fields[name]
        return None if self.base.field(name) is None else self.binding(name).field

    def unlisted(self) -> list[str]:
        return [name for name in (*self.base.fields, *self.base.unlisted()) if name not in self.fields]

    def places(self, indices: Array) -> Places:
        return self.base.places(indices)

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        features = self.binding(name).features
        return self.base.headers(features[0], indices, reading) if features else None

    def is_as_stored(self) -> bool:
        whole = Selection(self.base, None)
        same = (repr(self.binding(name)) == repr(whole.binding(name)) for name in whole.fields)
        return self.base.is_as_stored() and self.fields == whole.fields and all(same)

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        if name is None:
            return self.base.trace(indices)
        features = self.binding(name).features
        return self.base.trace(indices, features[0]) if features else iter(())

    def binding(self, name: str) -> Binding:
        """Fields that were not chosen stay within reach, so that `where` can filter on them."""
        if name not in self._bindings:
            self._bindings[name] = self._bind(name, name)
        return self._bindings[name]

    def _bind(self, name: str, wanted: str | Declaration) -> Binding:
        if not isinstance(wanted, str | Declaration):
            raise TypeError(f"field {name!r} must be a feature's name, Image, Mask, Boxes or Value, not {wanted!r}")
        feature = wanted if isinstance(wanted, str) else wanted.feature
        if feature is None:
            alone = len(self.base.fields) == 1 and self.base.field(name) is None
            feature = next(iter(self.base.fields)) if alone else name
        features = (feature,) if isinstance(feature, str) else tuple(feature)
        return bind(name, wanted, {feature: self.base.field(feature) for feature in features}, self.base.fields)

    def _probed(self, binding: Binding) -> Binding:
        """What a picture decodes to as a mask, or where the index took it for bytes, only a picture can say."""
        if not binding.field.encoded or self.base.field(binding.features[0]) == binding.field:
            return binding
        for index in range(min(len(self), _PROBES)):
            with despite_damage():  # it is raised again when that sample is read
                reading = Reading(allow_missing=True)
                stored = self.base.read(np.array([index]), binding.features, reading)
                pixels = binding.convert(stored, 1, lambda _, cause, advice: DataError(cause), reading)
                if isinstance(pixels, Pixels):
                    return replace(binding, field=_as_decoded(binding.field, pixels))
        return binding

    def _attach_boxes(self, name: str, field: Field) -> Field:
        """Settle which image the boxes follow and which fields are their labels, under today's names."""
        binding = self._bindings[name]
        if binding.inherited:
            new_names = {old: new for new, other in reversed(self._bindings.items()) for old in other.features}
            labels = tuple(new_names[label] for label in field.labels if label in new_names)
            if field.of not in (None, *new_names) and any(other.kind == "image" for other in self.fields.values()):
                raise ValueError(f"boxes {name!r} are in the pixels of {field.of!r}: select that image too")
            field = replace(field, of=new_names.get(field.of or ""), labels=labels)
        images = [other for other, candidate in self.fields.items() if candidate.kind == "image"]
        for other, known in [(field.of, images), *((label, list(self.fields)) for label in field.labels)]:
            if other is not None and other not in known:
                raise ValueError(
                    f"boxes {name!r} name the field {other!r}, which is not there. {suggestion(other, known)}"
                )
        if binding.normalized and not images:
            raise ValueError(f"boxes {name!r} are normalized, so they need their image among the fields")
        return replace(field, of=field.of or next(iter(images), None))


def _as_decoded(field: Field, pixels: Pixels) -> Field:
    flat = field.kind == "mask" and pixels.channels == 1
    frames, channels = () if field.frames is None else (field.frames,), () if flat else (pixels.channels,)
    return replace(field, dtype=pixels.dtype, shape=(*frames, None, None, *channels), axes="HW" if flat else "HWC")


def _as_mapping(fields: Declarations | None, base: Dataset) -> Mapping[str, str | Declaration]:
    if fields is not None and not fields:
        raise ValueError(f"fields is empty. {suggestion('', base.fields)}")
    if isinstance(fields, Mapping):
        return fields
    return {name: name for name in (base.fields if fields is None else [fields] if isinstance(fields, str) else fields)}


def _with_optional_box_labels(wanted: Mapping[str, str | Declaration], base: Dataset) -> dict[str, str | Declaration]:
    """Where no sample has a box, the labels' features are absent too."""
    result = dict(wanted)
    for boxes in (declaration for declaration in wanted.values() if isinstance(declaration, Boxes)):
        features = [boxes.feature] if isinstance(boxes.feature, str) else list(boxes.feature or ())
        for label in boxes.label_names if features and base.field(features[0]) is None else ():
            if isinstance(feature := wanted.get(label), str) and base.field(feature) is None:
                result[label] = Value(feature, default=np.empty(0, np.int64))
    return result
