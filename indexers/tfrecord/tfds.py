"""TensorFlow Datasets folders: which shards make a split."""

import json
import os
import re
from typing import Any

from indexers.errors import DataError, suggestion
from indexers.files import unreadable
from indexers.limits import HEADER_BYTES

INFO = "dataset_info.json"
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
ADVICE = "Prepare the dataset again, or move this file away to read the shards as plain TFRecord."


def files_of_split(paths: list[str], split: str | None) -> list[str]:
    """The shards of one split. With no split, all the paths, unless that would mix several splits."""
    patterns = {folder: _split_patterns(folder) for folder in {os.path.dirname(path) for path in paths}}
    if split is None and not any(patterns.values()):
        return paths
    by_split: dict[str, list[str]] = {}
    for path in paths:
        folder, name = os.path.split(path)
        for candidate, pattern in patterns[folder].items():
            if pattern.fullmatch(name):
                by_split.setdefault(candidate, []).append(path)
    if split is None:
        if len(by_split) > 1:
            raise ValueError(f"this TFDS dataset has several splits: pass split= (--split) one of {sorted(by_split)}")
        return paths
    if not by_split:
        raise ValueError(f"split={split!r} needs TFDS shards beside a {INFO}; choose other files with a glob instead")
    if split not in by_split:
        raise ValueError(f"there are no shards of split {split!r}. {suggestion(split, sorted(by_split))}")
    return by_split[split]


def _split_patterns(folder: str) -> dict[str, re.Pattern[str]]:
    info = read_json(os.path.join(folder, INFO))
    splits = info.get("splits")
    if not isinstance(splits, list):  # other libraries have a file of this name too
        return {}
    patterns = {}
    for split in splits:
        if isinstance(split, dict) and isinstance(name := split.get("name"), str):
            parts = re.split(r"(\{\w+\})", os.path.basename(str(split.get("filepathTemplate", _DEFAULT_TEMPLATE))))
            meanings = {"{SPLIT}": re.escape(name), "{DATASET}": "[^-]+", "{FILEFORMAT}": r"\w+"}
            pieces = (meanings.get(part, "[-of0-9]+") if k % 2 else re.escape(part) for k, part in enumerate(parts))
            patterns[name] = re.compile("".join(pieces))
    return patterns


def read_text(path: str) -> str | None:
    """A side file's text, or None if there is no such file."""
    try:
        HEADER_BYTES.check(os.stat(path).st_size, path=path)
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(path, error) from error


def read_json(path: str) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path) or "{}")
    except (ValueError, RecursionError) as error:
        raise DataError(f"is not valid JSON: {error}", path=path, advice=ADVICE) from None
    return content if isinstance(content, dict) else {}
