"""Seek points that loaders learn as they decode.

A decoder notes an entry for a *part*: a picture, or a band of a Rice image's rows. Notes are held in memory, where they
serve at once, and become a pack every few seconds, after each epoch and when a loader closes. Processes take turns to
write. Each first takes in the others' packs, so that nothing is stored twice, and merges small packs.

The points of a source take at most 1.5% of its data, and less if they would not fit into LEARNT_BYTES. That bounds all
learnt packs of a cache together. They belong to one user, and always lie on this machine.

An entry is checked against its data at every use. So whatever goes wrong here, such as a full disk or a deleted pack,
costs only time, and raises no error.
"""

import os
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.errors import Unavailable
from indexers.base.limits import Limit
from indexers.contract import NOT_LOOKED_AT, Directory, Tally
from indexers.index import packs
from indexers.storage.cache import POLL_SECONDS, remove_abandoned_drafts, turn
from indexers.storage.files import FileSet
from indexers.storage.privacy import PRIVATE

LEARNT_BYTES = Limit("bytes of learnt seek points", "GPUDATA_MAX_SEEK_BYTES", 2 * 10**9)
FOLDER = "learnt"

_SHARES = (15, 12, 9, 6)  # per mille. The last still gives most JPEGs a point for each row of MCUs
_MOST_OF_LIMIT = 0.8  # for one source, which leaves room for its validation set

_HELD, _UNCUT = -2, -3  # in place of a pack's number: the entry is in memory, or the part can have no points

_ROUND_SECONDS, _ROUND_BYTES = 5, 2**24  # either brings on a round of saving
_REST_A_ROUND, _MOST_REST_SECONDS = 50, 300  # the pause after a round is so many times its length, up to a bound
_MOST_HELD_BYTES = 2**26  # in a process, while saving fails
_TURN_SECONDS = 2
_SMALL_PACK_BYTES, _MOST_SMALL_PACKS = 2**25, 12

_lock = threading.RLock()  # for the tables in memory. A finaliser may ask for it in a thread that holds it
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def share_for(nbytes: int) -> int:
    """The thousandths of so many bytes of data that their learnt points may take."""
    room = _MOST_OF_LIMIT * LEARNT_BYTES.value
    return next((share for share in _SHARES if nbytes * share / 1000 <= room), _SHARES[-1])


@dataclass(frozen=True)
class _Seen:
    """A pack that holds entries of a subject."""

    path: str
    size: int
    mtime_ns: int


class LearntPoints:
    """The learnt entries of one subject, as `indexers.contract.Learnt`. It takes 32 bytes of memory for each part.

    home: the folder of its packs, which sources with other files may share. None keeps the notes in memory.
    rows: a pack's row for each part, with its hashes.
    per_mille: the share of a part's bytes that its entry may take.
    """

    def __init__(self, home: Path | None, rows: Array, per_mille: int) -> None:
        self.home, self.per_mille, self.tally, self.part_count = home, per_mille, Tally(), len(rows)
        self.loaders = 0  # that are open, and may take notes
        self.noted = 0  # entries, by this process
        self.saves, self.forgets = True, False  # for measuring: it may store nothing, or use a note at most once

        # The tables are in the order of the keys. A file that is listed twice has one place in them.
        self._keys, firsts, places = np.unique(rows["key"], return_index=True, return_inverse=True)
        self._places, self._names, self._files = places.astype(np.uint32), rows["name"][firsts], rows["file"][firsts]
        self._numbers = np.full(len(firsts), NOT_LOOKED_AT, np.int32)
        self._offsets, self._sizes = np.zeros((2, len(firsts)), np.uint32)

        self._held: Bytes = np.empty(0, np.uint8)
        self.held_bytes = 0
        self._packs: list[_Seen] = []
        self._file_set = FileSet([], np.empty(0, np.int64), np.empty(0, np.int64))
        self._listed: set[str] = set()
        self._flawed: set[str] = set()  # packs that are damaged, or have entries that are stale or replaced
        with _lock:
            _rounds.members.add(self)

    @property
    def takes_notes(self) -> bool:
        return self.loaders > 0 and _rounds.held_bytes < _MOST_HELD_BYTES

    def sizes(self, parts: Array) -> Array:
        return np.zeros(len(parts), np.int64) if self.forgets else self._sizes[self._places[parts]].astype(np.int64)

    def lacks(self, parts: Array) -> Array:
        return np.asarray(self._numbers[self._places[parts]] == NOT_LOOKED_AT)

    def read_into(self, parts: Array, offsets: Array, sizes: Array, out: Bytes, starts: Array) -> None:
        _rounds.run_if_due()
        if not self._read(self._places[parts], offsets, sizes, out, starts):
            self.refresh()  # another process has merged or removed a pack
            self._read(self._places[parts], offsets, sizes, out, starts)
        if self.forgets:
            self._forget(self._places[parts])

    def keep(self, parts: Array, data: Bytes, starts: Array, sizes: Array, replace: Array | bool = False) -> None:
        places = self._places[parts]
        with _lock:
            numbers = self._numbers[places]
            new = (numbers == NOT_LOOKED_AT) | (replace & (numbers >= 0))
            if np.count_nonzero(replace):
                self._flawed.update(self._packs[number].path for number in set(numbers[new].tolist()) if number >= 0)
            self._hold(places[new], data, starts[new], sizes[new])
            self.noted += int(np.count_nonzero(sizes[new]))

    def refresh(self) -> None:
        """Take in the packs that have appeared, and forget those that are gone."""
        with _lock:
            listed = set(packs.paths_in(self.home)) if self.home else set()
            if listed == self._listed:
                return
            for path in sorted(listed - self._listed, key=_age):  # so that a later entry replaces an earlier one
                try:
                    self._take_in(path, packs.load(path))
                except (OSError, Unavailable):
                    listed.remove(path)
            self._listed, self._flawed = listed, self._flawed & listed
            self._forget_unlisted()

    def drop_unsaved(self) -> None:
        """Forget the notes that are only in memory."""
        with _lock:
            is_held = self._numbers == _HELD
            self._numbers[is_held], self._sizes[is_held] = NOT_LOOKED_AT, 0
            self._release_saved()

    def stored(self) -> tuple[int, int]:
        """How many parts have an entry, and the bytes of those."""
        return int(np.count_nonzero(self._sizes)), int(self._sizes.sum(dtype=np.int64))

    def _read(self, places: Array, offsets: Array, sizes: Array, out: Bytes, starts: Array) -> bool:
        with _lock:
            directory = Directory(
                self._file_set, self._numbers[places], self._offsets[places], self._sizes[places], self.tally
            )
            held = self._held
        sizes = np.where(offsets + sizes <= directory.sizes, sizes, 0)
        if np.count_nonzero(is_held := directory.pack_numbers == _HELD):
            _copy(held, (directory.offsets + offsets)[is_held], sizes[is_held], out, starts[is_held])
            sizes[is_held] = 0
        return directory.read_into(np.arange(len(places)), offsets, sizes, out, starts)

    def _hold(self, places: Array, data: Bytes, starts: Array, sizes: Array) -> None:
        """Add entries to those in memory. Bytes in `_held` are never overwritten, so reading them needs no lock."""
        nbytes = int(sizes.sum())
        if self.held_bytes + nbytes > len(self._held):
            larger = np.empty(2 * self.held_bytes + nbytes, np.uint8)
            larger[: self.held_bytes] = self._held[: self.held_bytes]
            self._held = larger
        offsets = sizes.cumsum() + (self.held_bytes - sizes)
        _copy(data, starts, sizes, self._held, offsets)
        self._numbers[places] = np.where(sizes, _HELD, _UNCUT)
        self._offsets[places], self._sizes[places] = offsets, sizes
        self.held_bytes += nbytes
        _rounds.held_bytes += nbytes

    def _forget(self, places: Array) -> None:
        with _lock:
            self._numbers[places], self._sizes[places] = NOT_LOOKED_AT, 0
            if self.held_bytes > _ROUND_BYTES:
                self.drop_unsaved()

    def _locate(self, rows: Array) -> tuple[Array, Array]:
        """Each row's place in the tables, and whether it has one."""
        if not len(self._keys):
            return np.zeros(len(rows), np.int64), np.zeros(len(rows), bool)
        order, places = rows["key"].argsort(), np.empty(len(rows), np.int64)  # a search is faster in order
        places[order] = self._keys.searchsorted(rows["key"][order]).clip(max=len(self._keys) - 1)
        return places, self._keys[places] == rows["key"]

    def _are_stale(self, others: Array) -> Array:
        """Whether each of some rows that have no place is of an earlier version of one of our files."""
        if not len(others):
            return np.zeros(0, bool)
        return np.isin(others["name"], self._names) & ~np.isin(others["file"], self._files)

    def _take_in(self, path: str, pack: packs.Pack | None) -> None:
        """Point the tables at a pack's entries. Packs that are damaged or have useless entries are noted as flawed."""
        if pack is None:
            self._flawed.add(path)
            return
        places, known = self._locate(pack.rows)
        if self._are_stale(pack.rows[~known]).any():
            self._flawed.add(path)
        if known.any():
            places, sizes = places[known], pack.rows["nbytes"]
            replaced = np.unique(self._numbers[places])
            self._flawed.update(self._packs[number].path for number in replaced[replaced >= 0].tolist())
            self._numbers[places] = len(self._packs)
            self._offsets[places], self._sizes[places] = (sizes.cumsum() - sizes)[known], sizes[known]
            self._packs.append(_Seen(path, pack.size, pack.mtime_ns))

    def _forget_unlisted(self) -> None:
        """Forget the packs that are gone, and number the others anew."""
        stays = np.array([pack.path in self._listed for pack in self._packs], bool)
        if not stays.all():
            renumbered = np.append(np.where(stays, stays.cumsum() - 1, NOT_LOOKED_AT), [_UNCUT, _HELD, NOT_LOOKED_AT])
            self._numbers = renumbered.astype(np.int32)[self._numbers]
            self._sizes[self._numbers == NOT_LOOKED_AT] = 0
            self._packs = [pack for pack in self._packs if pack.path in self._listed]
        stamps = np.array([(pack.size, pack.mtime_ns) for pack in self._packs], np.int64).reshape(-1, 2)
        self._file_set = FileSet([pack.path for pack in self._packs], *stamps.T)

    # What follows is for whoever has the turn to write.

    @property
    def has_work(self) -> bool:
        return bool(self.saves and self.loaders and (self.held_bytes or self._to_merge()))

    @property
    def paths(self) -> list[str]:
        """The paths of the packs that it uses."""
        return [pack.path for pack in self._packs]

    def save(self, home: Path, space: "_Space") -> None:
        """Store as many of the held entries as there is room for, and merge packs. An OSError may be raised."""
        self.refresh()
        remove_abandoned_drafts(home)
        with _lock:
            places = np.flatnonzero(self._numbers == _HELD)
            held, offsets, sizes = self._held, self._offsets[places], self._sizes[places].astype(np.int64)
        needs = (sizes + packs.ROW.itemsize).cumsum() + packs.FOOTER_BYTES
        count = int(needs.searchsorted(space.make_room(int(needs.max(initial=0))), "right"))
        if count:
            places, offsets, sizes = places[:count], offsets[:count], sizes[:count]
            rows, data = np.empty(count, packs.ROW), np.empty(sizes.sum(), np.uint8)
            rows["key"], rows["name"], rows["file"] = self._keys[places], self._names[places], self._files[places]
            rows["nbytes"] = sizes
            _copy(held, offsets, sizes, data, sizes.cumsum() - sizes)
            space.add(int(needs[count - 1]))
            packs.write(home, [(rows, data)], PRIVATE)
            self.refresh()
        self._release_saved()
        if paths := self._to_merge():
            packs.replace(paths, self._still_wanted, PRIVATE)
            self.refresh()

    def _release_saved(self) -> None:
        """Free the memory of the notes that are no longer held, by moving the others into a new block."""
        with _lock:
            places, held = np.flatnonzero(self._numbers == _HELD), self._held
            offsets, sizes = self._offsets[places], self._sizes[places].astype(np.int64)
            if sizes.sum() < self.held_bytes:
                _rounds.held_bytes -= self.held_bytes
                self._held, self.held_bytes = np.empty(0, np.uint8), 0
                self._hold(places, held, offsets, sizes)

    def _to_merge(self) -> list[str]:
        """The packs to merge next: the flawed ones, and the small ones once they are many, up to a moderate size."""
        with _lock:
            sizes = {pack.path: pack.size for pack in self._packs}
            small = sorted((path for path in sizes if sizes[path] < _SMALL_PACK_BYTES), key=sizes.__getitem__)
            paths = list(dict.fromkeys([*self._flawed, *(small if len(small) > _MOST_SMALL_PACKS else [])]))
        ends = np.cumsum([sizes.get(path, 0) for path in paths])
        return paths[: ends.searchsorted(_SMALL_PACK_BYTES) + 1]

    def _still_wanted(self, pack: packs.Pack) -> Array:
        """Which rows of a pack are in use here, or may be in use by a source with other files."""
        places, known = self._locate(pack.rows)
        wanted = np.zeros_like(known)
        with _lock:
            if pack.path in self.paths:
                wanted[known] = self._numbers[places[known]] == self.paths.index(pack.path)
        wanted[~known] = ~self._are_stale(pack.rows[~known])
        return wanted


def _copy(data: Bytes, starts: Array, sizes: Array, out: Bytes, out_starts: Array) -> None:
    """Copy spans of whole words, which need not be aligned."""
    if nbytes := int(sizes.sum()):
        steps, before, words = np.arange(0, nbytes, 8), sizes.cumsum() - sizes, sizes // 8
        source, target = (np.ndarray(len(array) - 7, np.uint64, array, strides=(1,)) for array in (data, out))
        target[steps + (out_starts - before).repeat(words)] = source[steps + (starts - before).repeat(words)]


def _age(path: str) -> int:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0


class _Space:
    """The room that all learnt packs of a cache share. To stay within the limit, the oldest are removed first.

    in_use: the packs that this process reads. They are not removed for new ones: each sample comes once an epoch, so
        they serve as well as any others would.
    """

    def __init__(self, folder: Path, in_use: set[str]) -> None:
        found = []
        for path in folder.glob("*/*"):  # drafts too, which a killed process may have left
            with suppress(OSError):
                status = path.stat()
                found.append((str(path) in in_use, status.st_mtime_ns, status.st_size, path))
        self._packs, self._nbytes = sorted(found, reverse=True), sum(size for _, _, size, _ in found)

    def make_room(self, nbytes: int) -> int:
        """Try to free so many bytes, and give those that are free."""
        limit = LEARNT_BYTES.value
        while self._packs and self._nbytes + (0 if self._packs[-1][0] else nbytes) > limit:
            _, _, size, path = self._packs.pop()
            with suppress(OSError):
                path.unlink()
                self._nbytes -= size
                path.parent.rmdir()
        return limit - self._nbytes

    def add(self, nbytes: int) -> None:
        self._nbytes += nbytes


class _Rounds:
    """The schedule by which a process saves its notes. All subjects go together, so that an idle one is saved too."""

    def __init__(self) -> None:
        self.members: weakref.WeakSet[LearntPoints] = weakref.WeakSet()
        self.held_bytes = 0
        self._due_bytes, self._due_at = _ROUND_BYTES, 0.0
        self._running = threading.Lock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_running", threading.Lock()))

    def run_if_due(self) -> None:
        if time.monotonic() > self._due_at or self.held_bytes > self._due_bytes:
            self.run(patience=0)

    def run(self, patience: float = _TURN_SECONDS) -> None:
        """Save the notes, and take in what others have saved. It waits `patience` seconds for a turn, or gives up."""
        if not self._running.acquire(timeout=patience):
            return
        try:
            began = time.monotonic()
            with _lock:
                members = [member for member in self.members if member.loaders]
            in_use: set[str] = set()
            for member in members:
                member.refresh()
                in_use.update(member.paths)
            work = [(member.home, member) for member in members if member.home and member.has_work]
            had_turns = [_save(folder, work, in_use, patience) for folder in {home.parent for home, _ in work}]
            ended = time.monotonic()
            with _lock:
                self.held_bytes = sum(member.held_bytes for member in members)
            self._due_bytes = self.held_bytes + _ROUND_BYTES
            least = _ROUND_SECONDS if all(had_turns) else POLL_SECONDS
            self._due_at = ended + min(max(least, _REST_A_ROUND * (ended - began)), _MOST_REST_SECONDS)
        finally:
            self._running.release()


_rounds = _Rounds()
save_notes = _rounds.run


def _save(folder: Path, work: list[tuple[Path, LearntPoints]], in_use: set[str], patience: float) -> bool:
    """Save the subjects that have their packs under `folder`. False if another process has kept the turn."""
    with turn(folder / "lock", patience) as has_turn:
        if has_turn:
            space = _Space(folder, in_use)
            for home, member in (pair for pair in work if pair[0].parent == folder):
                with suppress(OSError, Unavailable):  # the notes stay in memory until the next round
                    member.save(home, space)
    return has_turn
