"""`split=`: which files belong to a split, as the names of their folders or their own names say."""

import os
import re
from collections.abc import Sequence

from indexers.base.errors import suggestion
from indexers.base.names import ROLES, is_named_like_picture, split_of, splits_among

_WORD = re.compile(rf"(?<![a-z])({'|'.join(ROLES)})(?:set|data)?(?![a-z])")
_LEVELS_ABOVE = 2  # how far above its files' common folder a source's only split may be named


def of_split(paths: Sequence[str], split: str, required: bool = False, is_named: bool = False) -> list[bool] | None:
    """Whether each file belongs to a split.

    The folders of splits count first, and then words in the files' own names. A name such as "val" also stands for
    `valid`, `validation` and `val2017`, unless there is one of just that name. Any other name, such as "extra", must be
    spelt as a folder beside the splits or as a word in the files' names.

    required: whether to raise a ValueError, and not give None, if no name tells of any split.
    is_named: whether all files lie in something that is named for the split, such as an archive. They then all belong
        to it, unless their names clearly divide them.
    """
    if not paths:
        return []
    homes = [path.rpartition(os.sep)[0] for path in paths]
    folders = {home: home.split(os.sep) for home in dict.fromkeys(homes)}
    shared = len(os.path.commonprefix(list(folders.values())))  # noqa: RUF071, as these are lists
    for level in range(shared, max(map(len, folders.values()))):
        beside = {steps[level] for steps in folders.values() if len(steps) > level}
        if splits := splits_among(beside) or sorted(beside if _are_all_splits(beside) else ()):
            chosen = _among_folders(beside, splits, split)
            is_chosen = {home: len(steps) > level and steps[level] in chosen for home, steps in folders.items()}
            return [is_chosen[home] for home in homes]
    common = next(iter(folders.values()))[:shared]
    is_named = is_named or any(is_called(name, split) for name in common[-_LEVELS_ABOVE:])
    names = [path.rpartition(os.sep)[2].lower() for path in paths]
    if found := _among_files(names, split, is_wary=is_named or all(map(is_named_like_picture, names))):
        return found
    if is_named:
        return [True] * len(paths)
    if required:
        raise ValueError(
            f"split={split!r} finds no folder or shard that is named for it under {os.sep.join(common) or os.sep}. "
            "Leave it out, and choose files with a glob or arrays with fields=, or divide the samples with "
            "Dataset.split"
        )
    return None


def members_of_split(archives: Sequence[str], members: Sequence[str], split: str) -> list[bool]:
    """Whether each member of some archives belongs to a split, for which the archives themselves may be named."""
    return of_split(members, split, required=True, is_named=bool(of_split(archives, split))) or []


def names_a_split(path: str) -> bool:
    """Whether a file or its folder is named for any split."""
    folder, _, name = path.rpartition(os.sep)
    return bool(_WORD.search(name.lower()) or split_of(folder.rpartition(os.sep)[2]))


def _are_all_splits(names: set[str]) -> bool:
    """Whether all folders are splits, even if they are named in different styles, as `train` and `val2017` are."""
    roles = [found.role for name in names if (found := split_of(name))]
    return len(roles) == len(names) and len(set(roles)) > 1


def is_called(name: str, split: str) -> bool:
    """Whether a folder's name stands for a split."""
    found = split_of(name)
    return name.lower() == split.lower() or (found is not None and found.role == ROLES.get(split.lower()))


def _among_folders(names: set[str], splits: list[str], split: str) -> set[str]:
    exact = {name for name in names if name == split} or {name for name in names if name.lower() == split.lower()}
    alike = {name for name in splits if is_called(name, split)} or {name for name in names if is_called(name, split)}
    if not (exact or alike):
        raise ValueError(f"there is no folder for the split {split!r}. {suggestion(split, splits)}")
    return exact or alike


def _among_files(names: Sequence[str], split: str, is_wary: bool) -> list[bool] | None:
    """Whether each file's name has the split's word, or None if the names tell of no splits.

    With `is_wary`, names count only if each has some split's word in it, since train_0001.jpg may show a train.
    """
    words = [set(_WORD.findall(name)) for name in names]
    if (common := set.intersection(*words)) and any(own - common for own in words):  # as in test_digits-train-01.tar
        words = [own - common or own for own in words]
    wanted = split.lower()
    if wanted in ROLES:
        found = [wanted in own for own in words]
        found = found if any(found) else [ROLES[wanted] in map(ROLES.get, own) for own in words]
        whole = re.compile(rf"(?<![a-z_]){wanted}(?![a-z]|_[a-z])")  # "train" is not "train_extra", if both are there
        exact = [is_found and bool(whole.search(name)) for is_found, name in zip(found, names, strict=True)]
        found = exact if any(exact) else found
    else:
        spelt = re.compile(rf"(?<![a-z]){re.escape(wanted)}(?![a-z]{'|[0-9]' if wanted[-1:].isdigit() else ''})")
        found = [bool(spelt.search(name.rpartition(".")[0] or name)) for name in names]
    known = sorted(set[str]().union(*words))
    if is_wary and not (all(words) and (len(known) > 1 or all(found))):
        return None
    if any(found):
        return found
    if len({ROLES[word] for word in known}) > 1 or (known and all(words)):
        raise ValueError(f"there are no files of the split {split!r}. {suggestion(split, known)}")
    return None
