"""An open folder, by which a running job finds its files after the folder has been moved."""

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress

_MOST_ANCHORS = 32  # each takes a descriptor

_anchors: "weakref.WeakValueDictionary[tuple[str, int], Anchor]" = weakref.WeakValueDictionary()


class Anchor:
    """The folder that holds all files of a source. `now` is where it was last seen. Both paths end in a slash."""

    def __init__(self, folder: str) -> None:
        self.folder = self.now = folder
        self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # threads may still be reading

    def locate(self, path: str) -> str:
        if self.now is self.folder or not path.startswith(self.folder):
            return path
        return self.now + path[len(self.folder) :]

    def follow(self) -> None:
        """Look where the folder is now. Only Linux tells."""
        with suppress(OSError):
            self.now = os.path.join(os.readlink(f"/proc/self/fd/{self._descriptor}"), "")


def anchor_of(paths: Sequence[str]) -> Anchor | None:
    """The anchor for some local files, which sources in one folder share. None if there is no room for it."""
    try:
        folder = os.path.join(os.path.commonpath([os.path.dirname(min(paths)), os.path.dirname(max(paths))]), "")
        key = folder, os.stat(folder).st_ino
        anchor = _anchors.get(key)
        if anchor is None and len(_anchors) < _MOST_ANCHORS:
            anchor = _anchors[key] = Anchor(folder)
    except OSError:
        return None
    return anchor
