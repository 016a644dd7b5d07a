"""Bounds on what a file may claim, so that a damaged length is refused before memory is spent on it."""

import math
import os
import re
from dataclasses import dataclass

from indexers.base.errors import DataError

_UNITS = {"": 1, "b": 1} | {f"{unit}b": 1000**power for power, unit in enumerate("kmgt", 1)}
_UNITS |= {f"{unit}ib": 1024**power for power, unit in enumerate("kmgt", 1)}


@dataclass(frozen=True)
class Limit:
    """A bound that an environment variable can change. `what` names the things that are counted, for messages."""

    what: str
    variable: str
    default: int

    @property
    def value(self) -> int:
        """The bound as it is set now. A variable for bytes takes a size such as 4GB, and others take a number."""
        text = os.environ.get(self.variable)
        if text is None:
            return self.default
        if self.variable.endswith("_BYTES"):
            return size_in_bytes(self.variable, text)
        try:
            return math.ceil(float(text))  # a timeout of 0.5 must not become 0, which means none
        except (ValueError, OverflowError):
            raise ValueError(f"{self.variable} must be a number, not {text!r}") from None

    def check(self, amount: int, *, path: str | None = None, place: str | None = None) -> None:
        """Raise a DataError, which names the variable, if the amount is over the bound."""
        if amount > self.value:
            raise DataError(
                f"{amount:,} {self.what} is over the limit of {self.value:,}",
                path=path,
                place=place,
                advice=f"If the file is sound, set {self.variable} higher.",
            )


def size_in_bytes(option: str, size: float | str) -> int:
    """The bytes in a size such as "256MB", "1.5 GiB" or 4e9. `option` names it in the error."""
    found = re.fullmatch(r"(\d{1,30}(?:\.\d*)?(?:e\+?\d\d?)?) *([a-z]*)", str(size).strip().lower())
    if not found or found[2] not in _UNITS:
        raise ValueError(f"{option} is a size such as 256MB or 1.5GiB, or a plain number, not {size!r:.80}")
    return int(float(found[1]) * _UNITS[found[2]])


def disk_cache_bytes(size: int | str | None) -> int:
    """The limit of the disk cache: `size`, else GPUDATA_DISK_CACHE. 0 for no cache."""
    name, text = ("disk_cache", size) if size is not None else ("GPUDATA_DISK_CACHE", os.getenv("GPUDATA_DISK_CACHE"))
    return size_in_bytes(name, text) if text else 0


RECORD_BYTES = Limit("bytes in one record", "GPUDATA_MAX_RECORD_BYTES", 2**31)
HEADER_BYTES = Limit("bytes of header", "GPUDATA_MAX_HEADER_BYTES", 2**24)
ANNOTATION_BYTES = Limit("bytes of annotations in one file", "GPUDATA_MAX_ANNOTATION_BYTES", 2**32)
PIXELS = Limit("pixels in one compressed image", "GPUDATA_MAX_PIXELS", 2**30)
EXPANDED_BYTES = Limit("decompressed bytes", "GPUDATA_MAX_EXPANDED_BYTES", 2**36)
TABLE_BYTES = Limit("bytes of text in one table", "GPUDATA_MAX_TABLE_BYTES", 2**30)
TABLE_COLUMNS = Limit("columns in one table", "GPUDATA_MAX_TABLE_COLUMNS", 2**15)
ROW_CACHE_BYTES = Limit("bytes of decoded row groups", "GPUDATA_MAX_ROW_CACHE_BYTES", 2**28)
STORE_ATTEMPTS = Limit("attempts at one request", "GPUDATA_STORE_ATTEMPTS", 8)
STORE_TIMEOUT = Limit("seconds of silence from a store", "GPUDATA_STORE_TIMEOUT", 20)
UNRANGED_BYTES = Limit("bytes of a file whose server ignores Range", "GPUDATA_MAX_UNRANGED_BYTES", 2**26)
