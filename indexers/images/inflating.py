"""A zlib stream that is read from its start, a bounded piece at a time."""

import zlib
from collections.abc import Iterator

from indexers.images.errors import BadPicture

PIECE_BYTES = 2**20


class Inflater:
    """`pieces` are the compressed bytes, and `name` is the picture's format."""

    def __init__(self, pieces: Iterator[bytes], name: str) -> None:
        self._pieces, self._name, self._stream = pieces, name, zlib.decompressobj()

    def read(self, nbytes: int) -> bytes:
        data = self._up_to(nbytes)
        if len(data) < nbytes:
            raise BadPicture(f"the {self._name} is damaged: its pixels end before its last row")
        return data

    def skip(self, nbytes: int) -> None:
        for at in range(0, nbytes, PIECE_BYTES):
            self.read(min(PIECE_BYTES, nbytes - at))

    def finish(self) -> None:
        """Go on to the stream's checksum, and through the pieces, which may have their own."""
        self._up_to(PIECE_BYTES)
        for _ in self._pieces:
            pass

    def _up_to(self, nbytes: int) -> bytes:
        parts = []
        while nbytes and not self._stream.eof:
            compressed = self._stream.unconsumed_tail or next(self._pieces, None)
            try:
                part = self._stream.decompress(compressed or b"", nbytes)
            except zlib.error as error:
                raise BadPicture(f"the {self._name} is damaged: its pixels do not inflate ({error})") from error
            if compressed is None and not part:
                break
            parts.append(part)
            nbytes -= len(part)
        return b"".join(parts)
