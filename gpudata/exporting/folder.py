"""The folder of an export: claiming it, emptying it of an earlier export, and declaring it finished."""

import fcntl
import glob
import itertools
import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpudata.exporting.staging import WORK, flush, lies_inside, publish, receipt_path, writing
from indexers.errors import DataError
from indexers.exports.manifest import MANIFEST, MARKER, PARTS, VERSION, Manifest, Part, read_parts
from indexers.indexing import Indexed

_OVERWRITE = "Choose another folder, or add --overwrite (overwrite=True), which removes only what an export wrote"


def refuse_own_input(out: Path, sources: list[Indexed], to: str) -> None:
    """An export must neither lie around the files that it reads, nor where their source would find it."""
    real = Path(os.path.realpath(out))
    around = {str(folder) for folder in (real, out) for folder in (folder, *folder.parents)}
    for source in sources:
        for folder in {os.path.dirname(path) for path in source.table.files.paths} if real.exists() else ():
            if lies_inside(Path(folder), real):
                raise ValueError(f"{out} holds the input, in {folder}: export to another folder")
        for path in source.table.files.paths if real.exists() else ():
            if os.path.islink(path) and lies_inside(Path(path), real):
                raise ValueError(f"{out} holds the input that {path} links to: export to another folder")
        for text in itertools.filterfalse(os.path.isfile, source.origins):
            found = os.path.realpath(text.partition("**")[0]) in around
            if source.format == to and glob.has_magic(os.path.dirname(text)):  # as in data/*/*.fits
                found |= out.match(os.path.dirname(text))
            if found or any(Path(folder).match(text) for folder in around):
                raise ValueError(f"{out} lies in the input, {text}: export to a folder outside it")


class Folder:
    def __init__(self, out: Path, fingerprint: str) -> None:
        self.out, self._fingerprint = out, fingerprint

    def check(self, overwrite: bool) -> None:
        """Raise a ValueError if the export may not be written here."""
        if os.path.lexists(self.out) and not self.out.is_dir():
            raise ValueError(f"{self.out} is not a folder: choose another place for the export")
        for parent in Path(os.path.realpath(self.out)).parents:
            if (parent / MARKER).exists() or (parent / MANIFEST).exists():
                raise ValueError(f"{self.out} lies in the export {parent}: choose a folder outside it")
        held = set(os.listdir(self.out)) - {WORK, "lost+found"} if self.out.exists() else set()
        state = MARKER if MARKER in held else MANIFEST if MANIFEST in held else None
        if overwrite or not held or (state and self._is_ours(state)):
            return
        what = {MARKER: "an unfinished export", MANIFEST: "an export"}.get(state or "")
        if what:
            raise ValueError(f"{self.out} holds {what} of other data or with other options. {_OVERWRITE}")
        raise ValueError(f"{self.out} is not empty: it holds {min(held)}. {_OVERWRITE}")

    @contextmanager
    def claimed(self, overwrite: bool) -> Iterator[bool]:
        """Keep other exports out. Gives whether there is anything left to write."""
        self.check(overwrite)
        with writing(self.out):
            self.out.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.out, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(
                    f"another export is writing to {self.out}: wait for it, or choose another folder"
                ) from None
            except OSError:  # no locks here: the marker still keeps out exports that differ
                pass
            self.check(overwrite)
            yield self._prepare(overwrite)
        finally:
            os.close(descriptor)

    def is_done(self, number: int) -> bool:
        with suppress(DataError, OSError):
            return all(os.stat(self.out / file.path).st_size == file.nbytes for file in self.part(number).files)
        return False

    def part(self, number: int) -> Part:
        (part,) = read_parts(str(receipt_path(self.out, number)))
        return part

    def finish(self, count: int, describe: Callable[[int], Manifest]) -> None:
        """List the parts, write the manifest that `describe` makes from that list's checksum, and lift the marker."""
        crc = publish(self.out, self.out / PARTS, (self.part(number).to_line() for number in range(count)))
        publish(self.out, self.out / MANIFEST, [describe(crc).to_text().encode()])
        self._lift_marker()

    def _prepare(self, overwrite: bool) -> bool:
        resuming = self._is_ours(MARKER)
        if self._is_ours(MANIFEST) and (resuming or not (overwrite or (self.out / MARKER).exists())):
            self._lift_marker()
            return False
        with writing(self.out):
            (self.out / WORK).mkdir(exist_ok=True)
            for leftover in (self.out / WORK).glob("*.partial"):
                leftover.unlink()
            if not resuming:
                if any((self.out / name).exists() for name in (MARKER, MANIFEST)):
                    self._remove_earlier()
                for receipt in (self.out / WORK).glob("*.json"):
                    receipt.unlink()
        self._mark(self._fingerprint)
        return True

    def _mark(self, fingerprint: str | None) -> None:
        publish(self.out, self.out / MARKER, [json.dumps({"version": VERSION, "fingerprint": fingerprint}).encode()])

    def _lift_marker(self) -> None:
        if (self.out / MARKER).exists():
            with writing(self.out):
                shutil.rmtree(self.out / WORK, ignore_errors=True)
                (self.out / MARKER).unlink()
                flush(self.out)

    def _is_ours(self, name: str) -> bool:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return bool(json.loads((self.out / name).read_bytes())["fingerprint"] == self._fingerprint)
        return False

    def _remove_earlier(self) -> None:
        listings = [str(path) for path in (self.out / PARTS, *(self.out / WORK).glob("*.json")) if path.exists()]
        try:
            deque(itertools.chain.from_iterable(map(read_parts, listings)), maxlen=0)
        except DataError as error:
            error.advice = "Without it nobody can tell which files that export wrote: empty the folder yourself."
            raise
        self._mark(None)  # whatever happens next, the folder is nobody's finished export
        for part in itertools.chain.from_iterable(map(read_parts, listings)):
            paths = [self.out / file.path for file in part.files]
            folders = {folder for folder in {path.parent for path in paths} if lies_inside(folder, self.out)}
            for path in paths:
                if path.parent in folders:
                    path.unlink(missing_ok=True)
            for folder in folders:
                with suppress(OSError):  # it holds more
                    while folder != self.out:
                        folder.rmdir()
                        folder = folder.parent
        for name in (MANIFEST, PARTS):
            (self.out / name).unlink(missing_ok=True)
