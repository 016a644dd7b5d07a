"""`annotations=`: pictures with the boxes, classes, masks and keypoints of their objects."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpudata.datasets.base import Omissions, Origin, Reading, Samples, Trace, Wrapper
from gpudata.datasets.columns import Columns, Instances, MixedPixels
from gpudata.datasets.fingerprints import fingerprint
from gpudata.fields import Boxes, Field, instance_field
from indexers.base.arena import Array
from indexers.base.errors import suggestion
from indexers.contract import Blame, Pixels
from indexers.formats.annotations.matching import matched
from indexers.formats.annotations.objects import SHARE_UNIT, Objects

_NAMES = ("image", "boxes", "classes")  # the other fields come on request


class Annotated(Wrapper):
    """The annotated pictures of `base`, turned as they were annotated, and their objects. Only a Selection reads it.

    version: a digest of the annotations' files.
    classes: the names of the classes in the order of their numbers, if the user gave them.
    damage: what `skip_bad` has left out.
    """

    def __init__(
        self, base: Samples, objects: Objects, version: str, classes: Sequence[str] | None, skip_bad: bool
    ) -> None:
        self.base, self._objects, self._version = base, objects, version
        self._picture = next((name for name, field in base.fields.items() if field.encoded), "")
        if not self._picture:
            found = ", ".join(f"{name!r} ({field})" for name, field in base.fields.items())
            raise ValueError(f"annotations= is for picture files, but the source has {found}")
        paths = base.places(np.arange(len(base))).paths.tolist()
        self._indices, self._entries, self.damage = matched(objects, paths, skip_bad)
        firsts = objects.arrays["firsts"]
        self._spans = np.column_stack((firsts[self._entries], firsts[self._entries + 1]))
        self._spans[self._entries < 0] = 0
        names, self._classes = _numbered(objects, classes)
        self._offered = self._all_fields(names)
        self.fields = {name: self._offered[name] for name in _NAMES}

    def _all_fields(self, classes: tuple[str, ...]) -> dict[str, Field]:
        objects, picture = self._objects, self.base.fields[self._picture]
        arrays, most = objects.arrays, max(int(np.diff(self._spans).max()), Boxes.max_count)
        fields = {
            "image": replace(picture, shape=(None, None, *(picture.shape or ())[2:])),  # a turn may swap the sides
            "boxes": Field("boxes", np.dtype(np.float32), (None, 4), of="image", labels=("classes",), max_count=most),
            "classes": Field("value", np.dtype(np.int64), (None,), classes=classes, per="boxes"),
        }
        if len(arrays["parts"]):
            fields["masks"] = instance_field(np.dtype(np.uint8), "boxes")
        if "keypoints" in arrays:
            shape, pairs = (None, *arrays["keypoints"].shape[1:]), tuple((a, b) for a, b in objects.flip_pairs)
            fields["keypoints"] = Field("keypoints", np.dtype(np.float32), shape, per="boxes", flip_pairs=pairs)
        fields |= {name: Field("value", arrays[name].dtype, (None,), per="boxes") for name in objects.by_object}
        return fields | {name: Field("value", arrays[name].dtype, ()) for name in objects.by_entry}

    def __len__(self) -> int:
        return len(self._indices)

    def identity(self) -> str:
        return fingerprint("annotated", self.base, self._version, self.fields["classes"].classes, self._indices)

    def _in_base(self, indices: int | Array) -> Any:
        return self._indices[indices]

    def field(self, name: str) -> Field | None:
        return self._offered.get(name) or self.base.field(name)

    def on_request(self) -> list[str]:
        return [name for name in self._offered if name not in self.fields]

    def unlisted(self) -> list[str]:
        return self.on_request()

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        return super().origin(index, self._picture if name in self._offered else name, reading)

    def headers(self, name: str, indices: Array, reading: Reading) -> None:
        return None

    def is_as_stored(self) -> bool:
        return False

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        if name == "image":
            return super().trace(indices, self._picture)
        return iter(()) if name in self._offered else super().trace(indices, name)

    def omissions(self) -> Omissions:
        found = self.base.omissions()
        found.on_request = self.on_request()
        found.unread += [name for name in self.base.fields if name not in (self._picture, "label")]
        bare = np.cumsum([0, *(np.diff(self._objects.arrays["outlines"])[:, 0] == 0).tolist()])
        if "masks" in found.on_request and np.diff(bare[self._spans]).any():
            found.on_request.remove("masks")
            found.unread.append("the masks of those objects that have one")
        return found

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        blame = self.blame(indices, None, reading)
        scaled = {"boxes", "keypoints"} if self._objects.normalized else set()
        needs_picture = not {"image", "masks", *scaled}.isdisjoint(names)
        stored = [name for name in names if name not in self._offered]
        columns = self.base.read(self._indices[indices], [*stored, self._picture] if needs_picture else stored, reading)
        sizes = self._objects.arrays["sizes"][self._entries[indices]]
        if needs_picture:
            columns["image"] = self._upright(columns[self._picture], sizes, blame, reading.allow_missing)
            sizes = columns["image"].sizes
        for name in self._offered.keys() & set(names) - {"image"}:
            columns[name] = (
                self._masks(indices, sizes, blame) if name == "masks" else self._values(name, indices, sizes)
            )
        return {name: columns[name] for name in names}

    def _upright(self, files: Any, sizes: Array, blame: Blame, alone: bool) -> Pixels:
        """The pictures turned as their EXIF orientation says, but for those that were annotated as they are stored."""
        from gpudata.datasets.encoded import as_pictures

        turned = as_pictures(files, "image", self.fields["image"], blame, exif=True, alone=alone)
        if not (differs := (turned.sizes != sizes).any(axis=1) & sizes.all(axis=1)).any():
            return turned
        stored = as_pictures(files, "image", self.fields["image"], blame, exif=False, alone=alone)
        if (wrong := differs & (stored.sizes != sizes).any(axis=1)).any():
            row = int(wrong.argmax())
            cause = "the picture is {}x{}, but {} gives it as {}x{}, so its objects would lie elsewhere"
            advice = 'Use the pictures that were annotated, or load with on_error="skip".'
            raise blame(row, cause.format(*turned.sizes[row], self._objects.path, *sizes[row]), advice)
        return MixedPixels([turned, stored], np.arange(len(sizes)) + len(sizes) * differs)

    def _values(self, name: str, indices: Array, sizes: Array) -> Array | list[Array]:
        values = self._classes if name == "classes" else self._objects.arrays[name]
        if name in self._objects.by_entry:
            return values[self._entries[indices]]
        column = [values[first:end].copy() for first, end in self._spans[indices].tolist()]
        if self._objects.normalized and name in ("boxes", "keypoints"):
            for own, (height, width) in zip(column, sizes.tolist(), strict=True):
                own *= (width, height, width, height) if name == "boxes" else (width, height, 1)[: own.shape[-1]]
        return [own.astype(self._offered[name].dtype, copy=False) for own in column]

    def _masks(self, indices: Array, sizes: Array, blame: Blame) -> Instances:
        from indexers.codecs.outlines import OutlinePixels

        arrays, path, unit = self._objects.arrays, self._objects.path, SHARE_UNIT if self._objects.normalized else 0
        stacks: list[Array | Pixels] = []
        for row, ((first, end), size) in enumerate(zip(self._spans[indices].tolist(), sizes.tolist(), strict=True)):
            outlines = arrays["outlines"][first:end]
            if (bare := outlines[:, 0] == outlines[:, 1]).any():
                cause = f"its object {bare.argmax() + 1} of {len(bare)} has no polygon or mask in {path}"
                raise blame(row, cause, 'Give it one, leave out the field masks, or load with on_error="skip".')
            for shape in (arrays["parts"][start:stop, 2:].tolist() for start, stop in outlines.tolist()):
                if odd := next((one for one in shape if one not in ([0, 0], size)), None):
                    cause = "the picture is {}x{}, but one of its masks in {} is {}x{}".format(*size, path, *odd)
                    raise blame(row, cause, "Use the pictures that were annotated.")
            drawn = OutlinePixels(outlines, arrays["parts"], arrays["corners"], arrays["runs"], size, unit)
            stacks.append(drawn if len(outlines) else np.empty((0, *size), np.uint8))
        return Instances(stacks, np.dtype(np.uint8))


def _numbered(objects: Objects, given: Sequence[str] | None) -> tuple[tuple[str, ...], Array]:
    """The names of the classes, and each object's number among them. Classes without names go by their numbers."""
    numbers, known = objects.arrays["classes"], objects.classes
    count = int(numbers.max(initial=-1)) + 1
    if given is None:
        return tuple(known or map(str, range(count))), numbers
    if max(Counter(given).values(), default=0) != 1:
        raise ValueError("classes= must name each class once")
    if not known:
        if count > len(given):
            raise ValueError(f"classes= has {len(given)} names, but {objects.path} has a class {count - 1}")
        return tuple(given), numbers
    places = {name: place for place, name in enumerate(given)}
    for name in (known[number] for number in np.unique(numbers[numbers >= 0]).tolist()):
        if name not in places:
            raise ValueError(f"classes= lacks {name!r}, a class of {objects.path}. {suggestion(name, given)}")
    return tuple(given), np.array([places.get(name, -1) for name in known], np.int64)[numbers]
