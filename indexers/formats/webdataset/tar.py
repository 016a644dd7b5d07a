"""The listing of a tar archive, and the damage that a walk through it meets."""

import os
import re
import tarfile
from concurrent.futures import CancelledError

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.base.limits import HEADER_BYTES
from indexers.base.tasks import is_abandoned, report
from indexers.formats.archives.listing import Listing
from indexers.formats.archives.records import DAMAGED, MEMBER
from indexers.formats.webdataset import kernels
from indexers.formats.webdataset.kernels import AT, BLOCK, COUNT, HELD_AT, HELD_END, NAME_BYTES, WANTED
from indexers.storage.files import File

_READ_BYTES, _AT_ONCE, _NAME_ROOM = 2**18, 2**14, 2**20
_END_BYTES, _RECORD_BYTES = 2 * BLOCK, 20 * BLOCK
_ADVICE = 'Copy or download the file again, or open it with on_error="skip" to keep what is sound.'


def list_tar(file: File, salvage: bool) -> tuple[Listing, Array]:
    """An archive's members, and the kernel's facts of each. With `salvage`, what is unsound is listed as damage."""
    walk = _Walk(file)
    while True:
        try:
            if walk.advance():
                break
        except _Broken as error:
            if not salvage:
                raise
            walk.damage.append(error.with_traceback(None))
            if not walk.find_header():
                break
    members, facts = np.concatenate(walk.members).view(MEMBER), np.concatenate(walk.facts)
    details = facts[:, kernels.FIRST : kernels.SECOND + 1].ravel()
    members["details_at"], members["details"] = np.arange(0, len(details), 2), 2
    listing = Listing(members, b"".join(walk.names), details, damage=walk.damage)
    for number in np.flatnonzero(facts[:, kernels.TYPE] == kernels.SPARSE).tolist():
        members["kind"][number], listing.refused[number] = DAMAGED, "it is stored as a sparse file, with holes"
    links = np.flatnonzero(facts[:, kernels.TYPE] == kernels.LINK).tolist()
    listing.follow({number: _target(file, int(facts[number, kernels.HEADER_AT])) for number in links})
    return listing, facts


def _target(file: File, offset: int) -> str:
    """The name of the member that the link at an offset leads to. The standard library reads these rare headers."""
    with file.stream() as stream:
        stream.seek(offset)
        try:
            link = tarfile.TarFile(fileobj=stream).next()
        except (tarfile.TarError, ValueError, OSError, RecursionError):
            link = None
    return "" if link is None else os.path.join(os.path.dirname(link.name) if link.issym() else "", link.linkname)


class _Broken(DataError):
    """The archive is cut or damaged where the walk stands."""


class _Walk:
    """A walk through an archive's headers. `members`, `facts` and `names` have what it has found so far, in pieces."""

    def __init__(self, file: File) -> None:
        self._file, self._state = file, np.zeros(kernels.STATE_WORDS, np.int64)
        self._state[kernels.LONGEST] = HEADER_BYTES.value
        self._data, self._names = np.empty(_READ_BYTES, np.uint8), np.empty(_NAME_ROOM, np.uint8)
        self._members = np.zeros(min(file.size // BLOCK + 1, _AT_ONCE), MEMBER)
        self._facts = np.zeros((len(self._members), kernels.FACT_WORDS), np.int64)
        self.members: list[Array] = [np.empty(0, np.int64)]
        self.facts: list[Array] = [self._facts[:0]]
        self.names: list[bytes] = []
        self.damage: list[DataError] = []
        self._name_bytes = self._reported = 0

    def advance(self) -> bool:
        """Walk on until the kernel stops, and return whether the archive has ended. Damage raises `_Broken`."""
        file, state = self._file, self._state
        if is_abandoned():
            raise CancelledError
        reason = kernels.walk(file.descriptor, file.size, self._data, state, self._members, self._facts, self._names)
        at, wanted, name_at = int(state[AT]), int(state[WANTED]), int(state[NAME_BYTES])
        report(at - self._reported)
        self._reported = at
        if reason == kernels.HUNGRY:
            self._refill(at, wanted)
            return False
        had_some = self._take()
        if reason == kernels.FULL:
            self._names = self._names if had_some else np.empty(2 * len(self._names), np.uint8)
            return False
        if reason == kernels.ZEROS:
            return self._pass_zeros(at)
        if reason == kernels.CUT_MEMBER:
            name = os.fsdecode(self._names[name_at:].tobytes().partition(b"\0")[0])
            state[AT] = file.size
            cause = f"the archive is cut short: expected at least {wanted:,} bytes, found {file.size:,}"
            raise _Broken(cause, path=file.path, place=f"member {name!r}", advice=_ADVICE)
        if reason == kernels.CUT_HEADER:
            raise self._broken(f"the archive is cut short: it stops at byte {file.size:,}, without its end mark")
        if reason == kernels.TOO_LONG:
            error = self._broken(f"{wanted - at:,} bytes of header is over the limit of {HEADER_BYTES.value:,}")
            error.advice = f"If the file is sound, set {HEADER_BYTES.variable} higher."
            raise error
        raise self._broken(f"the tar header at byte {max(wanted - BLOCK, at):,} is damaged")

    def find_header(self) -> bool:
        """Move on to the next block that looks like a header, if there is one."""
        for at in range(int(self._state[AT]) + BLOCK, self._file.size, _READ_BYTES):
            for found in re.finditer(b"ustar", self._file.read(at, _READ_BYTES)):
                if found.start() % BLOCK == 257:
                    self._state[AT] = at + found.start() - 257
                    return True
        return False

    def _refill(self, at: int, wanted: int) -> None:
        """Fill the kernel's buffer where it cannot do so itself: from a store, or with more than the buffer holds."""
        is_hopping = self._state[kernels.HOP] > _READ_BYTES
        nbytes = max(wanted - at + BLOCK, 2 * BLOCK + kernels.LOOK_BYTES if is_hopping else _READ_BYTES)
        if (nbytes := min(nbytes, self._file.size - at)) > len(self._data):
            self._data = np.empty(2 * nbytes, np.uint8)
        self._file.read_into(at, self._data[:nbytes])
        self._state[HELD_AT], self._state[HELD_END] = at, at + nbytes

    def _take(self) -> bool:
        """Empty the kernel's tables, and say whether they held anything."""
        count, nbytes = self._state[COUNT], int(self._state[NAME_BYTES])
        if count:
            self._facts[:count, kernels.DOT] += self._name_bytes
            self.members.append(self._members[:count].view(np.int64).copy())
            self.facts.append(self._facts[:count].copy())
            self.names.append(self._names[:nbytes].tobytes())
            self._name_bytes += nbytes
        self._state[COUNT] = self._state[NAME_BYTES] = 0
        return bool(count)

    def _pass_zeros(self, start: int) -> bool:
        """Go past an end mark, and say whether the file ends there. Archives may have been put end to end."""
        end, size = start, self._file.size
        while end < size and not (rest := self._file.read(end, 2 * _RECORD_BYTES).lstrip(b"\0")):
            end = min(end + 2 * _RECORD_BYTES, size)
        if end < size:
            end = (min(end + 2 * _RECORD_BYTES, size) - len(rest)) // BLOCK * BLOCK
        # An end mark is filled up to a whole record. More zeros are a hole, as an unfinished download leaves.
        padding = end - start - _END_BYTES
        is_filled = padding < _RECORD_BYTES or end % 2 ** (padding - 1).bit_length() == 0 < start
        is_aligned = end == size or padding == 0 or (padding > 0 and end % _RECORD_BYTES == 0)
        if not (is_filled and is_aligned):
            self._state[AT] = end - BLOCK
            raise self._broken(f"the archive has {end - start:,} zeros at byte {start:,}, where a header should be")
        self._state[AT] = end
        return end == size

    def _broken(self, cause: str) -> _Broken:
        last = os.fsdecode(self.names[-1][:-1].rpartition(b"\0")[2]) if self.names else None
        return _Broken(cause, path=self._file.path, place=last and f"after member {last!r}", advice=_ADVICE)
