"""The folder of an export: claiming it, emptying it of an earlier export, and declaring it finished."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from gpudata.exporting.output import GO_ON
from gpudata.exporting.staging import Claim
from gpudata.exporting.target import WORK
from indexers.errors import DataError, Unavailable
from indexers.exports.access import holding
from indexers.exports.manifest import MANIFEST, MARKER, PARTS, VERSION, Manifest, Part, understood

_OVERWRITE = "Choose another folder, or add --overwrite (overwrite=True), which removes only what an export wrote"


class Folder:
    def __init__(self, claim: Claim) -> None:
        self.claim, self._target = claim, claim.target

    def check(self, overwrite: bool) -> None:
        """Raise a ValueError if the export may not be written here."""
        out, parents = self._target.root, list(self._target.parents())
        if self._target.is_file():
            raise ValueError(f"{out} is not a folder: choose another place for the export")
        held = self._target.names_in() - {WORK}
        for parent in holding(parents, MARKER) + holding(parents, MANIFEST):
            raise ValueError(f"{out} lies in the export {parent}: choose a folder outside it")
        state = MARKER if MARKER in held else MANIFEST if MANIFEST in held else None
        if overwrite or not held or (state and self.claim.signed(self._target.read(state))):
            return
        what = {MARKER: "an unfinished export", MANIFEST: "an export"}.get(state or "")
        if what:
            raise ValueError(f"{out} holds {what} of other data or with other options. {_OVERWRITE}")
        raise ValueError(f"{out} is not empty: it holds {min(held)}. {_OVERWRITE}")

    @contextmanager
    def claimed(self, overwrite: bool) -> Iterator[bool]:
        """Keep other exports out. Gives whether there is anything left to write."""
        if self._target.is_local:  # where locking makes the folder
            self.check(overwrite)
        with self._target.locked():
            self.check(overwrite)
            yield self._prepare(overwrite)

    def done_parts(self, count: int) -> dict[int, bytes]:
        """The receipts of the parts that earlier runs have finished. This also learns if the folder holds more."""
        size_of, everything = self._target.sizes()
        numbers = [number for number in range(count) if size_of(self.claim.receipt(number))]
        done, strangers = {}, {name for name in everything or () if not name.startswith((WORK, "gpudata-"))}
        for number, line in zip(numbers, self._target.read_all(list(map(self.claim.receipt, numbers))), strict=True):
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
        if not self._target.is_local:
            self._confirm(map(Part.from_line, lines))
        crc = self._target.publish(PARTS, lines)
        self._target.publish(MANIFEST, [describe(map(Part.from_line, lines), crc).to_text().encode()])
        self._lift_marker()

    def _confirm(self, parts: Iterable[Part]) -> None:
        size_of, _ = self._target.sizes()
        for file in (file for part in parts for file in part.files):
            if size_of(file.path) != file.nbytes:
                advice = f"Find out what else changes this folder. {GO_ON}."
                raise Unavailable(
                    "it has gone or changed since its upload", path=self._target.path(file.path), advice=advice
                )

    def _prepare(self, overwrite: bool) -> bool:
        marker, manifest = self._target.read_all([MARKER, MANIFEST])
        resuming = self.claim.signed(marker)
        if self.claim.signed(manifest) and (resuming or (marker is None and not overwrite)):
            if resuming:
                self._lift_marker()
            return False
        self._target.sweep()
        if not resuming:
            if (marker, manifest) != (None, None):
                self._remove_earlier()
            self._target.remove(self._receipts())
        self._mark(self.claim.fingerprint)
        return True

    def _mark(self, fingerprint: str | None) -> None:
        self._target.publish(MARKER, [json.dumps({"version": VERSION, "fingerprint": fingerprint}).encode()])

    def _lift_marker(self) -> None:
        self._target.remove_work()
        self._target.remove([MARKER])

    def _receipts(self) -> list[str]:
        return [f"{WORK}/{name}" for name in self._target.names_in(WORK) if name.endswith(".json")]

    def _remove_earlier(self) -> None:
        known = self._listed([PARTS, *(receipts := self._receipts())])
        self._mark(None)  # whatever happens next, the folder is nobody's finished export
        self._target.sweep()  # which stops those of its tasks that still run
        self._target.remove(known + self._listed(list(set(self._receipts()).difference(receipts))))
        self._target.remove([MANIFEST])
        self._target.remove([PARTS])

    def _listed(self, listings: list[str]) -> list[str]:
        names: list[str] = []
        for listing, text in zip(listings, self._target.read_all(listings), strict=True):
            try:
                with understood(self._target.path(listing)):
                    names += (file.path for line in (text or b"").splitlines() for file in Part.from_line(line).files)
            except DataError as error:
                error.advice = "Without it nobody can tell which files that export wrote: empty the folder yourself."
                raise
        return names
