"""Bounds on what a file may claim, so that a damaged length is refused before memory is spent on it."""

import os
import re
from dataclasses import dataclass

from indexers.errors import DataError

_UNITS = {"": 1} | {unit: 1000**power for power, unit in enumerate("kmgt", 1)}
_UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("kmgt", 1)}


@dataclass(frozen=True)
class Limit:
    what: str
    variable: str
    default: int

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable)
        if text is None:
            return self.default
        try:
            return int(float(text))
        except (ValueError, OverflowError):
            raise ValueError(f"{self.variable} must be a number, not {text!r}") from None

    def check(self, amount: int, *, path: str | None = None, place: str | None = None) -> None:
        if amount > self.value:
            raise DataError(
                f"{amount:,} {self.what} is over the limit of {self.value:,}",
                path=path,
                place=place,
                advice=f"If the file is sound, set {self.variable} higher.",
            )


def bytes_in(text: str) -> float | None:
    """What a size such as "256MB" or "1.5 GiB" comes to. None if it is no such size."""
    found = re.fullmatch(r"(\d+\.?\d*) *([kmgt]i?|)b", text.strip().lower())
    return found and float(found[1]) * _UNITS[found[2]]


def disk_cache_bytes(size: int | str | None) -> int:
    """The limit of the disk cache: `size`, else GPUDATA_DISK_CACHE. 0 for no cache."""
    name, text = ("disk_cache", size) if size is not None else ("GPUDATA_DISK_CACHE", os.getenv("GPUDATA_DISK_CACHE"))
    if text is None or text == "":
        return 0
    if (nbytes := bytes_in(f"{text}B" if str(text).strip().isdecimal() else str(text))) is None:
        raise ValueError(f"{name} is a size such as 20GB or 512MiB, or 0 for no cache, not {text!r:.80}")
    return int(nbytes)


RECORD_BYTES = Limit("bytes in one record", "GPUDATA_MAX_RECORD_BYTES", 2**31)
HEADER_BYTES = Limit("bytes of header", "GPUDATA_MAX_HEADER_BYTES", 2**24)
PIXELS = Limit("pixels in one compressed image", "GPUDATA_MAX_PIXELS", 2**30)
EXPANDED_BYTES = Limit("decompressed bytes", "GPUDATA_MAX_EXPANDED_BYTES", 2**36)
STORE_ATTEMPTS = Limit("attempts at one request", "GPUDATA_STORE_ATTEMPTS", 8)
STORE_TIMEOUT = Limit("seconds of silence from a store", "GPUDATA_STORE_TIMEOUT", 20)
UNRANGED_BYTES = Limit("bytes of a file whose server ignores Range", "GPUDATA_MAX_UNRANGED_BYTES", 2**26)
