"""The local disk cache: blocks of objects, under a size limit that all processes keep to together.

In a shuffled epoch every block is as likely to come next, so replacing one by another would gain nothing. The first
blocks to be read stay, and once the cache is full the rest is read from the store. Only blocks of other data make way,
when they have been idle for IDLE_SECONDS. Only its owner may read the cache, since an object may have needed
credentials.

A block is the file `XX/HASH.SIZE.TAG-START.block`: a big-endian CRC-32C, and BLOCK_BYTES of the object from START on.
The name ties it to one version of the object, so it is not checked against the store until the dataset is next opened.
The file `bytes` counts the bytes of all blocks, and is the lock for changing them.
"""

import fcntl
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from crc32c import crc32c

from indexers.base.errors import warn
from indexers.storage.cache import digest, user_cache
from indexers.storage.remote import objects
from indexers.storage.remote.objects import Range, Version

BLOCK_BYTES = 2**18
IDLE_SECONDS = 600  # after which another dataset's block may make way

_SUFFIX, _CHECKSUM_BYTES, _PAGE_BYTES = ".block", 4, 4096
_BLOCKS, _DRAFT = f"[0-9a-f][0-9a-f]/*{_SUFFIX}", "draft"
_Block = tuple[str, Version, int]  # of an object, by the offset at which it starts


class _Objects(Protocol):
    def objects(self) -> Iterator[tuple[str, Version]]: ...


_in_use: "weakref.WeakSet[_Objects]" = weakref.WeakSet()


class DiskCache:
    """The blocks in the folder `home`, which take at most `limit` bytes."""

    def __init__(self, home: Path, limit: int) -> None:
        self.home, self.limit = home, limit
        self._full_until = 0.0
        self._unswept: weakref.WeakSet[_Objects] = weakref.WeakSet()  # whose outdated blocks may still be here

    @classmethod
    def of_size(cls, limit: int) -> "DiskCache":
        home = os.environ.get("GPUDATA_DISK_CACHE_DIR") or user_cache() / "objects"
        return cls(Path(home).expanduser().absolute(), limit)

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskCache.of_size, (self.limit,)  # on another node, in that node's folder

    def protect(self, files: _Objects) -> None:
        """Have this process drop none of the blocks of `files` to make room, for as long as that lives."""
        _in_use.add(files)
        self._unswept.add(files)

    def fill(self, wanted: Sequence[Range]) -> None:
        """Fill ranges from the blocks that are here, and fetch the rest."""
        missing = {block: parts for block, parts in _by_block(wanted).items() if not self._load(block, parts)}
        if time.monotonic() < self._full_until:
            objects.fill(part for parts in missing.values() for part in parts)
            return
        blocks = {block: memoryview(bytearray(_length(block))) for block in missing}
        objects.fill(Range(*block, data) for block, data in blocks.items())
        for block, data in blocks.items():
            _hand_out(block, data, missing[block])
        try:
            self._store(blocks)
        except OSError as error:
            self._full_until = time.monotonic() + IDLE_SECONDS
            advice = "Set GPUDATA_DISK_CACHE_DIR to a folder with room."
            warn(f"cannot add to the disk cache in {self.home} ({error.strerror}). {advice}")

    def forget(self, files: _Objects) -> None:
        """Drop all blocks of these objects."""
        keys = {_key(*one) for one in files.objects()}
        with suppress(OSError), self._ledger() as used:
            used[0] = 0
            for _, path, nbytes in self._blocks():
                if _key_in(path) in keys:
                    os.unlink(path)
                else:
                    used[0] += nbytes
        self._full_until = 0.0

    def _path_of(self, block: _Block) -> str:
        name, version, start = block
        key = _key(name, version)
        return f"{self.home}/{(int(key[:2], 16) + start // BLOCK_BYTES) % 256:02x}/{key}-{start}{_SUFFIX}"

    def _load(self, block: _Block, parts: list[Range]) -> bool:
        try:
            with open(self._path_of(block), "rb", buffering=0) as file:
                stored = memoryview(file.read(BLOCK_BYTES + _CHECKSUM_BYTES))
                with suppress(OSError):
                    os.utime(file.fileno())
        except OSError:
            return False
        data = stored[_CHECKSUM_BYTES:]
        if len(data) != _length(block) or crc32c(data) != int.from_bytes(stored[:_CHECKSUM_BYTES]):
            return False
        _hand_out(block, data, parts)
        return True

    def _store(self, blocks: dict[_Block, memoryview]) -> None:
        if not blocks:
            return
        with self._ledger() as used:
            if self._unswept:  # an object that has changed is sure to be missed, so only a miss needs to look
                used[0] -= self._drop_outdated()
            for block, data in blocks.items():
                path = Path(self._path_of(block))
                growth = 0 if path.exists() else _on_disk(len(data) + _CHECKSUM_BYTES)
                if used[0] + growth > self.limit and time.monotonic() >= self._full_until:
                    used[0] = self._make_room()
                    if used[0] + growth > self.limit:
                        self._full_until = time.monotonic() + IDLE_SECONDS
                if used[0] + growth > self.limit:
                    return
                used[0] += growth
                self._write(path, data)

    def _write(self, path: Path, data: memoryview) -> None:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        draft = self.home / _DRAFT
        try:
            with open(draft, "xb", opener=_private) as out:
                out.writelines((crc32c(data).to_bytes(_CHECKSUM_BYTES), data))
            draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def _drop_outdated(self) -> int:
        """Drop blocks of other versions of the objects in use, and those that name no version. Gives their bytes."""
        current = {_key(*one) for files in self._unswept for one in files.objects()}
        names, dropped = {key.partition(".")[0] for key in current}, 0
        for path in self.home.glob(_BLOCKS):
            name, _, version = (key := _key_in(path.name)).partition(".")
            if not version or (name in names and key not in current):
                dropped += _on_disk(path.stat().st_size)
                path.unlink()
        self._unswept.clear()
        return dropped

    def _make_room(self) -> int:
        """Drop idle blocks of other data, the oldest first, until a tenth is free. Gives the bytes that are left."""
        own = {_key(*one) for files in list(_in_use) for one in files.objects()}
        blocks = sorted((_key_in(path) in own, used_at, path, nbytes) for used_at, path, nbytes in self._blocks())
        total = sum(block[-1] for block in blocks)
        for is_own, used_at, path, nbytes in blocks:
            spare = not is_own and used_at < time.time() - IDLE_SECONDS
            if total <= (max(min(0.9 * self.limit, self.limit - 2 * BLOCK_BYTES), 0) if spare else self.limit):
                break
            os.unlink(path)
            total -= nbytes
        return total

    def _blocks(self) -> Iterator[tuple[float, str, int]]:
        for path in self.home.glob(_BLOCKS):
            status = path.stat()
            yield status.st_mtime, str(path), _on_disk(status.st_size)

    @contextmanager
    def _ledger(self) -> Iterator[list[int]]:
        """Take the lock for adding and dropping blocks, and give the count of their bytes, in a list to be updated.

        The stored count is blank meanwhile. So after a holder has been killed, the next one counts the blocks again.
        """
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(self.home / "bytes", os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                (self.home / _DRAFT).unlink(missing_ok=True)  # of a holder that was killed
                text = file.read(20).strip()
                os.pwrite(file.fileno(), b" " * 20, 0)
                used = [int(text) if text.isdigit() else sum(block[-1] for block in self._blocks())]
                yield used
                os.pwrite(file.fileno(), b"%20d" % used[0], 0)
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked child must not keep it


def _by_block(wanted: Sequence[Range]) -> dict[_Block, list[Range]]:
    blocks: dict[_Block, list[Range]] = {}
    for name, version, start, out in wanted:
        for first in range(start - start % BLOCK_BYTES, start + len(out), BLOCK_BYTES) if len(out) else ():
            part = Range(name, version, max(first, start), out[max(first - start, 0) : first + BLOCK_BYTES - start])
            blocks.setdefault((name, version, first), []).append(part)
    return blocks


def _hand_out(block: _Block, data: memoryview, parts: list[Range]) -> None:
    for part in parts:
        part.out[:] = data[part.start - block[2] :][: len(part.out)]


def _length(block: _Block) -> int:
    return min(BLOCK_BYTES, block[1].size - block[2])


def _key(name: str, version: Version) -> str:
    return f"{digest(name)}.{version.size:x}.{version.tag:x}"


def _key_in(path: str) -> str:
    return os.path.basename(path).partition("-")[0]


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _on_disk(nbytes: int) -> int:
    return nbytes + -nbytes % _PAGE_BYTES
