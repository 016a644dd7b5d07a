"""The folder of an export: claiming it, finding what it holds, and declaring it finished."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from gpudata.exporting.output import GO_ON
from gpudata.exporting.staging import Claim
from gpudata.exporting.target import WORK, Target
from indexers.errors import DataError, Unavailable
from indexers.exports.access import holding
from indexers.exports.manifest import (
    MANIFEST,
    MARKER,
    NEXT,
    PARTS,
    VERSION,
    Manifest,
    Part,
    Written,
    read_parts,
    understood,
)

Checksums = Callable[[Target, Sequence[str]], list[int]]

OVERWRITE = "Choose another folder, or add --overwrite (overwrite=True), which removes only what an export wrote"


class Folder:
    """`checksums` reads files through, wherever the export's tasks run."""

    def __init__(self, claim: Claim, checksums: Checksums) -> None:
        self.claim, self.target, self.checksums = claim, claim.target, checksums

    def held(self) -> set[str]:
        """The names in it, but for an export's temporary folders."""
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
            raise ValueError(f"{out} is not empty: it holds {min(held)}. {OVERWRITE}")
        what = "an unfinished export" if state == MARKER else "an export"
        raise ValueError(
            f"{out} holds {what} of other data, or with other code, options or version of gpudata. {OVERWRITE}"
        )

    @contextmanager
    def claimed(self, overwrite: bool) -> Iterator[None]:
        """Keep other exports out."""
        if self.target.is_local:  # where locking makes the folder
            self.check(overwrite)
        with self.target.locked():
            self.check(overwrite)
            yield

    def begin(self) -> bool:
        """Mark the folder as this export's, unless that is finished. Gives whether it is still to be written."""
        marker, manifest = self.target.read_all([MARKER, MANIFEST])
        if self.claim.signed(manifest):
            if marker is not None:
                self.lift_marker()
            return False
        self.target.sweep()
        if not self.claim.signed(marker):
            self.target.remove(self.receipts())
        self.mark()
        return True

    def done_parts(self, count: int) -> dict[int, bytes]:
        """The receipts of the parts that earlier runs have finished. This also learns if the folder holds more."""
        size_of, everything = self.target.sizes()
        numbers = [number for number in range(count) if size_of(self.claim.receipt(number))]
        done, strangers = {}, {name for name in everything or () if not name.startswith((WORK, "gpudata-"))}
        for number, line in zip(numbers, self.target.read_all(list(map(self.claim.receipt, numbers))), strict=True):
            with suppress(DataError), understood(self.claim.receipt(number)):
                files = Part.from_line(line or b"").files
                strangers.difference_update(file.path for file in files)
                if line and all(size_of(file.path) == file.nbytes for file in files):
                    done[number] = line
        self.claim = replace(self.claim, crowded=everything is None or bool(strangers))
        return done

    def finish(self, receipts: Mapping[int, bytes], describe: Callable[[Iterable[Part], int], Manifest]) -> None:
        """List the parts, write the manifest that `describe` makes of them and their checksum, and lift the marker."""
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
        """The files of the finished export that are missing, and those that are seen to have changed."""
        files, (size_of, _) = {file.path: file for part in self.parts() for file in part.files}, self.target.sizes()
        sizes = {name: size_of(name) for name in files}
        changed = [name for name, size in sizes.items() if size not in (None, files[name].nbytes)]
        doubted = self.target.newer_than(MANIFEST, [name for name in files if sizes[name] == files[name].nbytes])
        found = zip(doubted, self.checksums(self.target, doubted), strict=True)
        changed += [name for name, crc in found if crc != files[name].crc32c]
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
        self.target.remove([MARKER])
