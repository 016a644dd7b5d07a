"""Bounds on what a file may claim, so that a damaged length is refused before memory is spent on it."""

import os
from dataclasses import dataclass

from indexers.errors import DataError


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


RECORD_BYTES = Limit("bytes in one record", "GPUDATA_MAX_RECORD_BYTES", 2**31)
HEADER_BYTES = Limit("bytes of header", "GPUDATA_MAX_HEADER_BYTES", 2**24)
PIXELS = Limit("pixels in one compressed image", "GPUDATA_MAX_PIXELS", 2**30)
EXPANDED_BYTES = Limit("decompressed bytes", "GPUDATA_MAX_EXPANDED_BYTES", 2**36)
STORE_ATTEMPTS = Limit("attempts at one request", "GPUDATA_STORE_ATTEMPTS", 8)
STORE_TIMEOUT = Limit("seconds of silence from a store", "GPUDATA_STORE_TIMEOUT", 20)
