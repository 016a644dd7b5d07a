"""An export's hold on its folder: claiming it, putting parts in their places, and replacing an earlier export.

The *marker* is a file that says which export is being written to a folder. It is written first and removed last. A
*receipt* lists the files of one part, with their sizes and checksums.

A task may be stopped, run twice or outlive its export. So it writes its files under temporary names, then publishes the
part's receipt, and only then the files. Whatever an export has put in its folder is therefore on a receipt, and a part
is done when everything on its receipt is there. For an object store, the files are made locally and then uploaded.

To overwrite, the new export is first written whole in a folder of its own. The swap starts with a marker that sends
readers to that folder, which stays whole until the marker is removed. So `gd.open` finds one of the two exports at
every moment, and a swap that was stopped can be finished without the source.
"""

import json
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Self

from gpudata.runtime.cluster import unseen
from indexers.base.errors import DataError, Unavailable, warn
from indexers.index.exports.manifest import (
    MANIFEST,
    PARTS,
    VERSION,
    Manifest,
    Part,
    Written,
    read_parts,
    replacement_folder,
    replacement_in,
    understood,
)
from indexers.storage.folder import WORK, Folder, Output
from indexers.storage.listing import MARKER, NEXT, holding

Checksums = Callable[[Folder, Sequence[str]], list[int]]
Describe = Callable[[Iterable[Part], int], Manifest]  # given the parts, and the checksum of their list

_CHEAP_BYTES = 2**28  # so little that every run may read it again for its checksums
_OPENING_BYTES = 2**16  # what opening a file costs, counted in bytes

GO_ON = "When that is put right, the same export goes on from where it stopped"
_OVERWRITE = "Choose another folder, or add --overwrite (overwrite=True), which removes only what an export wrote"


class Displaced(ValueError):
    """The folder is no longer this export's."""


@dataclass(frozen=True)
class Claim:
    """An export's right to a folder, which lasts while the marker there has its fingerprint.

    crowded: whether the folder may hold files that are on no receipt.
    """

    target: Folder
    fingerprint: str
    crowded: bool = True

    def receipt(self, number: int) -> str:
        return f"{WORK}/{self.fingerprint[:16]}-{number}.json"

    def signed(self, text: bytes | None) -> bool:
        """Whether the text of a marker or a manifest has this export's fingerprint."""
        return _fingerprint_in(text) == self.fingerprint

    def refusal(self) -> ValueError:
        """The error for a folder that holds another export."""
        what = "an export" if self.target.read(MARKER) is None else "an unfinished export"
        why = "of other data, or with other code, options or version of gpudata"
        return ValueError(f"{self.target.root} holds {what} {why}. {_OVERWRITE}")

    def is_open(self) -> bool:
        """Whether the export is still being written. It raises if the folder is not this export's."""
        marker = self.target.read(MARKER)
        if self.signed(state := self.target.read(MANIFEST) if marker is None else marker):
            return marker is not None
        if state is None:
            raise unseen(f"a task on {socket.gethostname()}", self.target.path(MARKER))
        raise Displaced(f"another export has taken over {self.target.root}: wait for it, or choose another folder")


def _fingerprint_in(text: bytes | None) -> str:
    """The fingerprint in a marker or a manifest, or "" if there is none."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(text or b"")["fingerprint"])
    return ""


class Staging:
    """The files of one part while they are written. Any that are unpublished when its block ends are removed."""

    def __init__(self, claim: Claim, number: int) -> None:
        self._claim, self._target, self._receipt = claim, claim.target, claim.receipt(number)
        self._outputs: dict[str, Output] = {}
        self._roles: dict[str, tuple[str, str | None]] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._scratch = self._stack.enter_context(self._target.scratch())
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for output in self._outputs.values():
                output.discard()

    def create(self, name: str, role: str, field: str | None, gzip: bool = False) -> Output:
        if name in self._outputs:
            raise ValueError(f"two samples would be written to {self._target.path(name)}: rename the file of one")
        self._outputs[name] = Output(self._target, name, self._scratch, gzip)
        self._roles[name] = role, field
        return self._outputs[name]

    def publish(self, part: Part) -> None:
        """Add the closed files to `part`, and put them in their places. Another run of the task may do so too."""
        target, outputs = self._target, self._outputs
        part.files += self.written()
        in_the_way = target.taken(outputs) if self._claim.crowded else []
        in_the_way = [] if in_the_way and target.taken([self._receipt]) else in_the_way
        target.settle(outputs)
        if not self._claim.is_open():
            return
        if in_the_way:
            path = target.path(in_the_way[0])
            raise ValueError(f"{path} is in the way, and is not this export's to replace: move it away")
        target.publish(self._receipt, [part.to_line()])
        target.put(outputs)
        if target.remote:  # on a disk, whoever ends the claim removes the temporary files, so no rename follows
            self._undo_if_late()
        outputs.clear()

    def restore(self, listed: Part) -> None:
        """Put back those files of a finished part that are missing. The others stay as they are."""
        target = self._target
        taken = set(target.taken(self._outputs))
        if self.written() != listed.files:
            raise ValueError(
                f"{target.root} lacks files, and its source no longer gives the bytes that they had. "
                "Copy the folder again, or write it all again with --overwrite (overwrite=True)"
            )
        missing = {name: output for name, output in self._outputs.items() if name not in taken}
        target.settle(missing)
        if not self._claim.is_open():  # which raises if another export has taken over
            target.put(missing)

    def written(self) -> list[Written]:
        return [Written(name, one.nbytes, one.crc, *self._roles[name]) for name, one in self._outputs.items()]

    def _undo_if_late(self) -> None:
        """Take back uploads that arrived after the claim ended, or another export would hold files that are wrong."""
        try:
            if not self._claim.is_open():
                self._target.clear([self._receipt])
        except Displaced:
            self._target.clear([*self._outputs, self._receipt])
            raise


class Site:
    """An export's folder as a whole: what it holds, and how the export is begun and declared finished.

    checksums: a function that gives the checksums of files, which it reads wherever the export's tasks run.
    """

    def __init__(self, claim: Claim, checksums: Checksums) -> None:
        self.claim, self.target, self.checksums = claim, claim.target, checksums

    def held(self) -> set[str]:
        """The names in the folder, except for an export's temporary folders."""
        return self.target.names_in() - {WORK, NEXT}

    def check(self, overwrite: bool) -> None:
        """Raise a ValueError if the export may not be written here."""
        out, parents = self.target.root, list(self.target.parents())
        if self.target.is_file():
            raise ValueError(f"{out} is not a folder: choose another place for the export")
        held = self.held()
        if around := holding(parents, MARKER) + holding(parents, MANIFEST):
            raise ValueError(f"{out} lies in the export {around[0]}: choose a folder outside it")
        state = MARKER if MARKER in held else MANIFEST if MANIFEST in held else None
        if overwrite or not held or (state and self.claim.signed(self.target.read(state))):
            return
        if state is None:
            raise ValueError(f"{out} is not empty: it holds {min(held)}. {_OVERWRITE}")
        if self.lookalike() is None:
            raise self.claim.refusal()

    def lookalike(self) -> "Site | None":
        """The export that the folder holds, if it differs from this one only in its source's files or its code.

        `chmod`, `touch` or a copy of the source makes such a difference, so its bytes may well be the same.
        """
        marker, manifest = self.target.read_all([MARKER, MANIFEST])
        found, own = _fingerprint_in(marker or manifest), self.claim.fingerprint
        if found == own or found[32:] != own[32:] or replacement_in(marker):
            return None
        return Site(Claim(self.target, found), self.checksums)

    def written_parts(self, count: int) -> dict[int, Part]:
        """The parts that earlier runs have made, by number, even if their files are lost."""
        if self.claim.signed(self.target.read(MANIFEST)):
            return dict(enumerate(self.parts()))
        receipts = set(self.receipts())
        numbers = [number for number in range(count) if self.claim.receipt(number) in receipts]
        return {number: part for number, _, part in self._read_receipts(numbers)}

    def adopt(self, other: "Site", parts: Mapping[int, Part], describe: Describe) -> None:
        """Put this export's fingerprint on a lookalike whose parts proved equal, so that no later run compares them."""
        self.target.sweep()
        if other.claim.signed(self.target.read(MANIFEST)):
            crc = Manifest.read(self.target.root).parts["crc32c"]
            self.target.publish(MANIFEST, [describe(parts.values(), crc).to_text().encode()])
            self.lift_marker()
            return
        for number, part in parts.items():
            self.target.publish(self.claim.receipt(number), [part.to_line()])
        self.mark()

    @contextmanager
    def claimed(self, overwrite: bool) -> Iterator[None]:
        """Check that the export may be written here, and keep other exports out. An object store has no lock."""
        if not self.target.remote:  # locking would make the folder, so a refusal comes first
            self.check(overwrite)
        with self.target.locked():
            self.check(overwrite)
            yield

    def begin(self) -> bool:
        """Mark the folder as this export's, unless the export is finished. Return whether it is still to be written."""
        marker, manifest = self.target.read_all([MARKER, MANIFEST])
        if self.claim.signed(manifest):
            if marker is not None:
                self.lift_marker()
            return False
        self.target.sweep()
        if not self.claim.signed(marker):
            self.target.clear(self.receipts())
        self.mark()
        return True

    def done_parts(self, count: int) -> dict[int, bytes]:
        """The receipts of the parts that earlier runs have finished. This also notes whether other files are there."""
        size_of, everything = self.target.sizes()
        numbers = [number for number in range(count) if size_of(self.claim.receipt(number))]
        done, strangers = {}, {name for name in everything or () if not name.startswith((WORK, "gpudata-"))}
        for number, line, part in self._read_receipts(numbers):
            strangers.difference_update(file.path for file in part.files)
            if all(size_of(file.path) == file.nbytes for file in part.files):
                done[number] = line
        self.claim = replace(self.claim, crowded=everything is None or bool(strangers))
        return done

    def finish(self, receipts: Mapping[int, bytes], describe: Describe) -> None:
        """Write the list of parts and the manifest that `describe` makes of them, and remove the marker."""
        if not self.claim.is_open():  # an object store has no lock, so the same export may have run beside this one
            return
        lines = [receipts[number] for number in range(len(receipts))]
        self.confirm(file for line in lines for file in Part.from_line(line).files)
        crc = self.target.publish(PARTS, lines)
        self.target.publish(MANIFEST, [describe(map(Part.from_line, lines), crc).to_text().encode()])
        self.lift_marker()

    def confirm(self, files: Iterable[Written]) -> None:
        """Raise if one of the files that were just written is not there in full."""
        size_of, _ = self.target.sizes()
        for file in files:
            if size_of(file.path) != file.nbytes:
                advice = f"Find out what else changes this folder. {GO_ON}."
                cause = "it has gone or changed since it was written"
                raise Unavailable(cause, path=self.target.path(file.path), advice=advice)

    def parts(self) -> Iterator[Part]:
        """The parts of the finished export."""
        return read_parts(self.target.path(PARTS), Manifest.read(self.target.root).parts["crc32c"])

    def faults(self) -> tuple[set[str], list[str]]:
        """The files of the finished export that are missing, and those that have changed.

        All sizes are compared, but checksums only for the files that were touched since the last run.
        """
        files, (size_of, _) = {file.path: file for part in self.parts() for file in part.files}, self.target.sizes()
        sizes = {name: size_of(name) for name in files}
        changed = [name for name, size in sizes.items() if size not in (None, files[name].nbytes)]
        doubted = self.target.newer_than(PARTS, [name for name in files if sizes[name] == files[name].nbytes])
        found = zip(doubted, self.checksums(self.target, doubted), strict=True)
        changed += [name for name, crc in found if crc != files[name].crc32c]
        if not changed and sum(files[name].nbytes + _OPENING_BYTES for name in doubted) > _CHEAP_BYTES:
            self.target.touch(PARTS)  # so that the next run need not read them again
        return {name for name, size in sizes.items() if size is None}, changed

    def receipts(self) -> list[str]:
        return sorted(f"{WORK}/{name}" for name in self.target.names_in(WORK) if name.endswith(".json"))

    def listed(self, listings: Sequence[str]) -> dict[str, Written]:
        """The files on these receipts or lists of parts, by name."""
        files: dict[str, Written] = {}
        for listing, text in zip(listings, self.target.read_all(listings), strict=True):
            try:
                with understood(self.target.path(listing)):
                    parts = map(Part.from_line, (text or b"").splitlines())
                    files |= {file.path: file for part in parts for file in part.files}
            except DataError as error:
                error.advice = "Without it nobody can tell which files that export wrote: empty the folder yourself."
                raise
        return files

    def mark(self, **more: object) -> None:
        marker = {"version": VERSION, "fingerprint": self.claim.fingerprint, **more}
        self.target.publish(MARKER, [json.dumps(marker).encode()])

    def lift_marker(self) -> None:
        self.target.remove_folder(WORK)
        self.target.clear([MARKER])

    def _read_receipts(self, numbers: Sequence[int]) -> Iterator[tuple[int, bytes, Part]]:
        """The number, the text and the part of each of these receipts that can be read."""
        names = list(map(self.claim.receipt, numbers))
        for number, name, line in zip(numbers, names, self.target.read_all(names), strict=True):
            with suppress(DataError), understood(name):
                yield number, line or b"", Part.from_line(line or b"")


class Replacement:
    """An export that replaces what a folder holds. It is first written to `staged`, a folder within that one."""

    def __init__(self, site: Site, fingerprint: str) -> None:
        self._site = Site(replace(site.claim, fingerprint=fingerprint), site.checksums)
        self._target, self._name = site.target, replacement_folder(fingerprint)
        self.staged = Site(Claim(self._target.within(self._name), fingerprint), site.checksums)

    @classmethod
    def under_way(cls, site: Site) -> "Replacement | None":
        """The swap that was stopped in a folder, if there is one."""
        fingerprint = replacement_in(site.target.read(MARKER))
        return None if fingerprint is None else cls(site, fingerprint)

    def is_whole(self) -> bool:
        return self.staged.target.read(MANIFEST) is not None and not any(self.staged.faults())

    def prepare(self, names: Iterable[str], trusted: bool) -> None:
        """Clear away what cannot be resumed. If one of the new files' `names` is plainly taken, refuse before any work.

        trusted: whether a staged export with this fingerprint is sure to have the same samples.
        """
        if not self._has_begun():
            old, (size_of, _) = self._old_files(), self._target.sizes()
            taken = self._target.taken(names)
            self._refuse([name for name in taken if name not in old or old[name].nbytes != size_of(name)], old)
        if self.staged.target.read(MANIFEST) is not None:
            self.staged.target.clear(self.staged.faults()[1] if trusted else [MANIFEST])
        for name in self._target.names_in(NEXT):
            marker, manifest = self._target.read_all([f"{NEXT}/{name}/{MARKER}", f"{NEXT}/{name}/{MANIFEST}"])
            if manifest is None and not self.staged.claim.signed(marker):
                self._target.remove_folder(f"{NEXT}/{name}")
        self.staged.target.sweep()

    def swap(self) -> None:
        """Put the staged export in the old one's place. Every refusal comes before the first change."""
        site, target = self._site, self._target
        new, receipts = self.staged.listed([PARTS]), site.receipts()
        outdated, placed, edited = self._sorted(new)
        target.sweep()
        site.mark(replacement=True)
        target.sweep()  # which stops the tasks of an unfinished export, if some still run
        if site.receipts() != receipts:
            outdated, placed, edited = self._sorted(new)
        target.clear(outdated)
        target.copy_from(self.staged.target, [name for name in new if name not in placed])
        site.confirm(new.values())
        if site.claim.is_open():
            for name in (PARTS, MANIFEST):
                target.publish(name, [self.staged.target.read(name) or b""])
            site.lift_marker()
        if edited:
            more = f", and so do {len(edited) - 1:,} more" if edited[1:] else ""
            warn(f"{target.path(edited[0])} was changed after the earlier export wrote it, so it stays{more}.")

    def is_left_over(self) -> bool:
        """Whether nothing is staged but this export, which a run may have been stopped from removing."""
        return self._target.names_in(NEXT) <= {os.path.basename(self._name)}

    def discard(self) -> None:
        """Remove whatever is staged. The manifest goes first, so that what is left is never taken for whole."""
        if self.staged.target.read(MANIFEST) is not None:
            self.staged.target.clear([MANIFEST])
        self._target.remove_folder(NEXT)

    def _has_begun(self) -> bool:
        return replacement_in(self._target.read(MARKER)) == self._site.claim.fingerprint

    def _old_files(self) -> dict[str, Written]:
        return self._site.listed([PARTS, *self._site.receipts()])

    def _sorted(self, new: Mapping[str, Written]) -> tuple[list[str], set[str], list[str]]:
        """The old files that may go, the new ones that a stopped swap has placed, and the old ones that were edited."""
        old, (size_of, everything) = self._old_files(), self._target.sizes()
        ours = new if self._has_begun() else {}
        sizes = {name: size for name in (*old, *new) if (size := size_of(name)) is not None}
        known = [name for name in sizes if any(name in one and one[name].nbytes == sizes[name] for one in (old, ours))]
        crcs = dict(zip(known, self._site.checksums(self._target, known), strict=True))

        def intact(files: Mapping[str, Written]) -> set[str]:
            return {name for name, file in files.items() if (sizes.get(name), crcs.get(name)) == file[1:3]}

        placed = intact(ours)
        outdated = intact(old) - placed
        taken = self._target.taken(new) if everything is None else [name for name in new if name in sizes]
        self._refuse([name for name in taken if name not in outdated and name not in placed], old)
        self._target.check_folders(set(map(os.path.dirname, new)))
        return sorted(outdated), placed, [name for name in sizes if name not in outdated and name not in new]

    def _refuse(self, names: list[str], old: Mapping[str, Written]) -> None:
        if not names:
            return
        why = "was changed after the earlier export wrote it" if names[0] in old else "is not an export's to replace"
        more = f", like {len(names) - 1:,} more" if names[1:] else ""
        raise ValueError(
            f"{self._target.path(names[0])} is in the way{more}, and {why}: move it away or delete it. {GO_ON}"
        )
