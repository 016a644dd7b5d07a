"""An export must neither lie around the files that it reads, nor where their source would find it."""

import glob
import itertools
import os
from fnmatch import fnmatchcase
from pathlib import Path

from gpudata.exporting.target import Target, lies_inside
from indexers.indexing.opening import Indexed
from indexers.remote import is_url


def refuse_own_input(target: Target, sources: list[Indexed], to: str) -> None:
    if target.is_local:
        _refuse_folder(Path(target.root), sources, to)
    else:
        _refuse_url(target.root, sources, to)


def _refuse_folder(out: Path, sources: list[Indexed], to: str) -> None:
    real = Path(os.path.realpath(out))
    around = {str(folder) for folder in (real, out) for folder in (folder, *folder.parents)}
    for source in sources:
        paths = list(itertools.filterfalse(is_url, source.table.files.paths)) if real.exists() else []
        for folder in set(map(os.path.dirname, paths)):
            if lies_inside(Path(folder), real):
                raise ValueError(f"{out} holds the input, in {folder}: export to another folder")
        for path in paths:
            if os.path.islink(path) and lies_inside(Path(path), real):
                raise ValueError(f"{out} holds the input that {path} links to: export to another folder")
        for text in (text for text in source.origins if not (is_url(text) or os.path.isfile(text))):
            found = os.path.realpath(text.partition("**")[0]) in around
            if source.format == to and glob.has_magic(os.path.dirname(text)):  # as in data/*/*.fits
                found |= out.match(os.path.dirname(text))
            if found or any(Path(folder).match(text) for folder in around):
                raise ValueError(f"{out} lies in the input, {text}: export to a folder outside it")


def _refuse_url(out: str, sources: list[Indexed], to: str) -> None:
    steps = out.split("/")
    for source in sources:
        for path in source.table.files.paths:
            if path.startswith(f"{out}/"):
                raise ValueError(f"{out} holds the input, such as {path}: export to another folder")
        for text in source.origins:
            pattern = text.partition("**")[0].rstrip("/").split("/")
            reaches = len(pattern) <= len(steps) + (source.format == to)  # as data/*/*.fits does
            if reaches and all(
                step == wanted or fnmatchcase(step, wanted) for step, wanted in zip(steps, pattern, strict=False)
            ):
                raise ValueError(f"{out} lies in the input, {text}: export to a folder outside it")
