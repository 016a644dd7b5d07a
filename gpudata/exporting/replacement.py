"""Overwriting: the new export is written whole in a folder of its own, and only then takes the old one's place.

The swap starts with a marker that sends readers to that folder, which stays whole until the marker is lifted. So
`gd.open` finds one of the two exports at every moment. A swap that was stopped needs no source to be finished.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace

from gpudata.exporting.folder import Folder
from gpudata.exporting.output import GO_ON
from gpudata.exporting.staging import Claim
from indexers.errors import warn
from indexers.exports.manifest import MANIFEST, MARKER, NEXT, PARTS, Written, replacement_folder, replacement_in


class Replacement:
    """`staged` is where the export with this fingerprint is written, in order to replace what `folder` holds."""

    def __init__(self, folder: Folder, fingerprint: str) -> None:
        self._folder = Folder(replace(folder.claim, fingerprint=fingerprint), folder.checksums)
        self._target, self._name = folder.target, replacement_folder(fingerprint)
        self.staged = Folder(Claim(self._target.within(self._name), fingerprint), folder.checksums)

    @classmethod
    def under_way(cls, folder: Folder) -> "Replacement | None":
        """The swap that was stopped in a folder, if there is one."""
        fingerprint = replacement_in(folder.target.read(MARKER))
        return None if fingerprint is None else cls(folder, fingerprint)

    def is_whole(self) -> bool:
        return self.staged.target.read(MANIFEST) is not None and not any(self.staged.faults())

    def prepare(self, names: Iterable[str], trusted: bool) -> None:
        """Refuse now if one of these names is evidently taken, and clear away what cannot be resumed.

        trusted: whether a staged export with this fingerprint can only have the same samples.
        """
        if not self._has_begun():
            old, (size_of, _) = self._old_files(), self._target.sizes()
            taken = self._target.taken(names)
            self._refuse([name for name in taken if name not in old or old[name].nbytes != size_of(name)], old)
        if self.staged.target.read(MANIFEST) is not None:
            self.staged.target.remove(self.staged.faults()[1] if trusted else [MANIFEST])
        for name in self._target.names_in(NEXT):
            marker, manifest = self._target.read_all([f"{NEXT}/{name}/{MARKER}", f"{NEXT}/{name}/{MANIFEST}"])
            if manifest is None and not self.staged.claim.signed(marker):
                self._target.remove_folder(f"{NEXT}/{name}")
        self.staged.target.sweep()

    def swap(self) -> None:
        """Put the staged export in the old one's place. Every refusal comes before the first change."""
        folder, target = self._folder, self._target
        new, receipts = self.staged.listed([PARTS]), folder.receipts()
        outdated, placed, edited = self._sorted(new)
        target.sweep()
        folder.mark(replacement=True)
        target.sweep()  # which stops the tasks of an unfinished export, if some still run
        if folder.receipts() != receipts:
            outdated, placed, edited = self._sorted(new)
        target.remove(outdated)
        target.copy_from(self.staged.target, [name for name in new if name not in placed])
        folder.confirm(new.values())
        if folder.claim.is_open():
            for name in (PARTS, MANIFEST):
                target.publish(name, [self.staged.target.read(name) or b""])
            folder.lift_marker()
        if edited:
            more = f", and so do {len(edited) - 1:,} more" if edited[1:] else ""
            warn(f"{target.path(edited[0])} was changed after the earlier export wrote it, so it stays{more}.")

    def is_left_over(self) -> bool:
        """Whether a run was stopped before it had removed the staged export, and no other export is staged."""
        return self._target.names_in(NEXT) <= {os.path.basename(self._name)}

    def discard(self) -> None:
        """Remove whatever is staged. The manifest goes first, so that what is left is never taken for whole."""
        if self.staged.target.read(MANIFEST) is not None:
            self.staged.target.remove([MANIFEST])
        self._target.remove_folder(NEXT)

    def _has_begun(self) -> bool:
        return replacement_in(self._target.read(MARKER)) == self._folder.claim.fingerprint

    def _old_files(self) -> dict[str, Written]:
        return self._folder.listed([PARTS, *self._folder.receipts()])

    def _sorted(self, new: Mapping[str, Written]) -> tuple[list[str], set[str], list[str]]:
        """The old files that may go, the new ones that a stopped swap has placed, and the old ones that were edited."""
        old, (size_of, everything) = self._old_files(), self._target.sizes()
        ours = new if self._has_begun() else {}
        sizes = {name: size for name in (*old, *new) if (size := size_of(name)) is not None}
        known = [name for name in sizes if any(name in one and one[name].nbytes == sizes[name] for one in (old, ours))]
        crcs = dict(zip(known, self._folder.checksums(self._target, known), strict=True))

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
