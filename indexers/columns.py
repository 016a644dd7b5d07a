"""What a table gives for one feature of several samples. Row r of a column belongs to the r-th index asked for."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from indexers.arena import Array, Bytes
from indexers.errors import DataError
from indexers.pixels import Pixels
from indexers.seek.subjects import Entries

if TYPE_CHECKING:
    from indexers.images.large import LargeFile

MOST_CHANNELS = 4  # an axis no longer than this, beside two longer ones, cannot be height or width


class Blame(Protocol):
    def __call__(self, row: int, cause: str, advice: str, /) -> DataError:
        """An error that names the file and record behind a row."""


@dataclass(frozen=True)
class Blobs:
    """One byte string a row: `data[starts[r] : starts[r] + sizes[r]]`. A size of -1 marks a missing one.

    unread: by row, the picture files that are large enough to be read in part. Their size here is 0.
    """

    data: Bytes
    starts: Array
    sizes: Array
    blame: Blame
    seek_points: Entries | None = None  # a row's entry, if these are pictures
    unread: Mapping[int, "LargeFile"] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.starts)

    def tolist(self) -> list[bytes | None]:
        if len(self) > 1 and 0 < (size := int(self.sizes.min())) == self.sizes.max():  # NumPy makes these faster
            everywhere = np.ndarray(len(self.data) - size + 1, f"V{size}", self.data, strides=(1,))
            return everywhere[self.starts].tolist()  # type: ignore[no-any-return]
        view = self.data.data
        spans = zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        strings = [view[start : start + size].tobytes() if size >= 0 else None for start, size in spans]
        for row, file in self.unread.items():
            strings[row] = file.whole()
        return strings


class Arrays(ABC):
    """Stored arrays that are not read yet."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def shapes(self) -> list[tuple[int, ...]]: ...

    @abstractmethod
    def load(self) -> Array | list[Array]:
        """All of every array, in new memory and native byte order: stacked if shapes and dtypes agree."""

    @abstractmethod
    def pixels(self, channels_first: bool) -> Pixels:
        """See them as images: (H, W), else (channels..., H, W) or (H, W, channels...), with several axes as one.

        A DataError names the file whose dtype or channel count is not the feature's.
        """

    def frames(self, channels_first: bool) -> Pixels | None:
        """See each as images along its first axis, a row for each, if they can be read apart. All have one count."""
        return None


# An array is dense, a row on its first axis, in memory of its own. A list holds values of unequal shape (arrays,
# or lists of bytes), and None where one is missing.
Column = Array | list[Any] | Blobs | Arrays


@dataclass(frozen=True)
class Feature:
    """What the index saw of one stored feature.

    kind: "picture" comes as Blobs of encoded pictures, "image" (FITS, npy of two or more axes) as Arrays, and
        "value" as any column.
    dtype: after decoding, in native byte order; `object` for byte strings.
    shape: of one sample after decoding, with None for a length that varies; None if even the axes vary.
    channels_first: whether the format itself says that the last two axes are height and width.
    classes: the names of a label's values, where they are known.
    """

    kind: Literal["picture", "image", "value"]
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    channels_first: bool = False
    classes: tuple[str, ...] | None = None
