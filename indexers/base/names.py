"""What the names of files and folders say: whether they are data, and which split they belong to.

Names never decide a file's format. Only its content does.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_SIDE_SUFFIXES = (
    *(".idx", ".tfindex", ".index", ".expanded", ".lock", ".crc", ".md5", ".sha1", ".sha256", ".log", ".cache", "~"),
    *(".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".pbtxt", ".csv", ".tsv"),
    *(".txt", ".md", ".rst", ".pdf", ".html", ".py", ".pyc", ".ipynb", ".sh"),
)
_SIDE_NAMES = {
    *("readme", "license", "licence", "copying", "notice", "citation", "makefile", "md5sums", "sha256sums"),
    *("_success", "thumbs.db"),
}
_SIDE_FOLDERS = {"__macosx", "__pycache__", "lost+found", "@eadir", "gpudata-further"}
_PICTURE_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|png|gif|bmp|tiff?|webp|avif|jp[2x]|j2[kc]|p[bgpn]m|qoi|dds|psd|ico|pcx|sgi|ras)$",
    re.IGNORECASE,
)

ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabelled"),
}
_FOLDER = re.compile(rf"(|.*[^a-z])({'|'.join(ROLES)})((?:set|data|images)?(?:[^a-z].*)?)", re.DOTALL)
_SHARD = re.compile(r"(?<![a-z])(train|validation|valid|val|eval|test)(?![a-z])")


def is_side_file(name: str, tables: bool = False) -> bool:
    """Whether a name is that of a file that lies beside data, such as a README. With `tables`, CSV and TSV are data."""
    name = name.lower()
    if tables and asks_for_tables(name):
        return name.startswith(".")
    return name.startswith(".") or name.endswith(_SIDE_SUFFIXES) or name in _SIDE_NAMES


def asks_for_tables(pattern: str) -> bool:
    """Whether a glob asks for CSV or TSV files, which are otherwise taken for side files."""
    return re.search(r"\.[ct]sv$", pattern, re.IGNORECASE) is not None


def is_side_folder(name: str) -> bool:
    """Whether a folder is hidden, or is one that a tool keeps for itself. A class may well be called "license"."""
    return name.startswith(".") or name.lower() in _SIDE_FOLDERS


def is_named_like_picture(path: str) -> bool:
    return _PICTURE_NAME.search(path) is not None


class Split(NamedTuple):
    """The split that a folder's name stands for, as `train`, `val2017` and `seg_test` do.

    role: "train", "val", "test" or "unlabelled".
    family: the rest of the name without its digits. Splits share it, while the classes `train_station` and `test_tube`
        do not.
    prefix: what comes before the role, which tells `cifar10_train` from `cifar100_train`.
    """

    role: str
    family: tuple[str, str]
    prefix: str


def split_of(name: str) -> Split | None:
    """The split that a folder's name would stand for, or None. Only its neighbours show whether it really is one."""
    match = _FOLDER.fullmatch(name.lower())
    if match is None:
        return None
    prefix, word, suffix = match.groups()
    return Split(ROLES[word], (re.sub(r"\d", "", prefix), re.sub(r"[-_ ]?\d", "", suffix)), prefix)


def splits_among(names: Iterable[str]) -> list[str]:
    """The names, sorted, of the splits among folders that lie side by side. A family must have two roles to count."""
    families: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in names:
        if split := split_of(name):
            families[split.family][name] = split.role
    return sorted(name for roles in families.values() if len(set(roles.values())) > 1 for name in roles)


def splits_with(name: str, neighbours: Iterable[str]) -> dict[str, str]:
    """The role of each split that belongs with a folder, by name. It is empty if the folder is no split.

    They are the neighbours that are named most like it and have a training split. So `cifar10_val` goes with
    `cifar10_train` and not with `cifar100_train`, while a plain `train` goes with any name, such as `test_hard`.
    """
    splits = {other: split for other in neighbours if (split := split_of(other))}
    if (own := splits.get(name)) is None:
        return {}
    family = {other: split.role for other, split in splits.items() if split.family == own.family}
    closest = {other: role for other, role in family.items() if splits[other].prefix == own.prefix}
    plain = {other: split.role for other, split in splits.items() if ("", "") in (split.family, own.family)}
    candidates = [roles for roles in (closest, family, plain | family) if len(set(roles.values())) > 1]
    return max(candidates, key=lambda roles: "train" in roles.values(), default={})


def mixed_folders(paths: Sequence[str]) -> list[str]:
    """The folders of several splits, side by side, that these files lie in. It is empty if there are none."""
    inside: dict[str, set[str]] = defaultdict(set)
    for folder in {path.rpartition(os.sep)[0] for path in paths}:
        while folder:
            folder, _, name = folder.rpartition(os.sep)
            if name in inside[folder]:
                break
            inside[folder].add(name)
    for folder in sorted(inside):
        if len(inside[folder]) > 1 and (names := splits_among(inside[folder])):
            return [f"{folder}{os.sep}{name}" for name in names]
    return []


def mixed_shards(paths: Sequence[str], all_are_shards: bool) -> dict[str, str]:
    """A glob for each split that these files are named for, by the split's word. It is empty unless there are two."""
    globs: dict[str, str] = {}
    for path in paths:
        if all_are_shards or ("-of-" in path and not is_named_like_picture(path)):
            name = path.rpartition(os.sep)[2]
            if found := _SHARD.search(name.lower()):
                globs.setdefault(found[0], f"{'*' if found.start() else ''}{name[found.start() : found.end()]}*")
    return dict(sorted(globs.items())) if len(globs) > 1 else {}
