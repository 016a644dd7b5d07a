"""How a task puts a part's files in their places, although it may be stopped, run twice or outlive its export.

The files are written under temporary names. Then the part's receipt is published, and then they are. So whatever an
export has put in its folder is on a receipt, and a part is done when all on its receipt is there.
"""

import json
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Self

from gpudata.exporting.output import Output
from gpudata.exporting.target import WORK, Target
from gpudata.runtime.cluster import unseen
from indexers.exports.manifest import MANIFEST, MARKER, Part, Written


class Displaced(ValueError):
    """The folder is no longer this export's."""


@dataclass(frozen=True)
class Claim:
    """An export's right to a folder, which lasts while the marker there has its fingerprint.

    crowded: whether the folder may hold files that are on no receipt.
    """

    target: Target
    fingerprint: str
    crowded: bool = True

    def receipt(self, number: int) -> str:
        return f"{WORK}/{self.fingerprint[:16]}-{number}.json"

    def signed(self, text: bytes | None) -> bool:
        """Whether a marker or a manifest is this export's."""
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return bool(json.loads(text or b"")["fingerprint"] == self.fingerprint)
        return False

    def is_open(self) -> bool:
        """False once the export is finished. Raises if the folder is not this export's."""
        marker = self.target.read(MARKER)
        if self.signed(state := self.target.read(MANIFEST) if marker is None else marker):
            return marker is not None
        if state is None:
            raise unseen(f"a task on {socket.gethostname()}", self.target.path(MARKER))
        raise Displaced(f"another export has taken over {self.target.root}: wait for it, or choose another folder")


class Staging:
    """The files of one part. Those that are not published when its `with` block ends are removed."""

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
        path = self._target.path(name)
        if name in self._outputs:
            raise ValueError(f"two samples would be written to {path}: rename the file of one")
        self._outputs[name] = Output(self._scratch, path, self._target.is_local, self._target.mode, gzip)
        self._roles[name] = role, field
        return self._outputs[name]

    def publish(self, part: Part) -> None:
        """Add the closed files to `part`, and put them in their places. It does no harm if a twin task has done so."""
        target, outputs = self._target, self._outputs
        part.files += self._written()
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
        if not target.is_local:  # where whoever ends the claim removes the temporary files, so that no rename follows
            self._undo_if_late()
        outputs.clear()

    def restore(self, listed: Part) -> None:
        """Put back those files of a finished part that are missing. The others stay as they are."""
        target = self._target
        taken = set(target.taken(self._outputs))
        if self._written() != listed.files:
            raise ValueError(
                f"{target.root} lacks files, and its source no longer gives the bytes that they had. "
                "Copy the folder again, or write it all again with --overwrite (overwrite=True)"
            )
        missing = {name: output for name, output in self._outputs.items() if name not in taken}
        target.settle(missing)
        if not self._claim.is_open():  # which raises if another export has taken over
            target.put(missing)

    def _written(self) -> list[Written]:
        return [Written(name, one.nbytes, one.crc, *self._roles[name]) for name, one in self._outputs.items()]

    def _undo_if_late(self) -> None:
        """Nothing can stop an upload. Another export had better miss a file than take one of ours for its own."""
        try:
            if not self._claim.is_open():
                self._target.remove([self._receipt])
        except Displaced:
            self._target.remove([*self._outputs, self._receipt])
            raise
