"""TensorFlow Datasets folders: which shards make a split, and how many records each should hold."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from indexers.base.errors import DataError, suggestion, warn
from indexers.storage.paths import read_texts, worth_a_look

INFO = "dataset_info.json"
ADVICE = "Prepare the dataset again, or move this file away to read the shards as plain TFRecord."

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VARIABLES = {"{SHARD_X_OF_Y}": r"(\d+)-of-\d+", "{SHARD_INDEX}": r"(\d+)", "{NUM_SHARDS}": r"\d+"}


def files_of_split(paths: list[str], split: str | None, is_foreign: Callable[[str], bool]) -> list[str]:
    """The shards of one split. With no split or no TFDS shards, all the paths, unless that would mix splits.

    is_foreign: whether a path is named like a file of another format.
    """
    examples = {_folder_of(path): path for path in paths}
    # In a store, each of a thousand class folders would cost a request.
    folders = [folder for folder, path in examples.items() if worth_a_look(path, is_foreign)]
    by_split: dict[str, list[str]] = {}
    lengths = None
    for number, description, _ in _shards(paths, folders):
        by_split.setdefault(description["name"], []).append(paths[number])
        if description["name"] == split:
            lengths = description.get("shardLengths")
    if split is None:
        if len(by_split) > 1:
            raise ValueError(f"this TFDS dataset has several splits: pass split= (--split) one of {sorted(by_split)}")
        return paths
    if not by_split:
        return paths
    if split not in by_split:
        raise ValueError(f"there are no shards of split {split!r}. {suggestion(split, sorted(by_split))}")
    chosen = by_split[split]
    # Names that state the count of shards are checked against it wherever they occur.
    if isinstance(lengths, list) and len(lengths) != len(chosen) and "-of-" not in os.path.basename(chosen[0]):
        cause = f"split {split!r} should have {len(lengths):,} shards, but the source has {len(chosen):,}"
        advice = "Check that the download finished, and that the source is one version's folder."
        warn(f"{os.path.dirname(chosen[0])}: {cause}. {advice}")
    return chosen


def stated_counts(paths: Sequence[str]) -> dict[int, int]:
    """The count of records that dataset_info.json gives, by the shard's place in `paths`."""
    counts = {}
    for number, description, match in _shards(paths, list(dict.fromkeys(map(_folder_of, paths)))):
        lengths = description.get("shardLengths")
        if match.groups() and isinstance(lengths, list) and int(match[1]) < len(lengths):
            stated = str(lengths[int(match[1])])
            if re.fullmatch(r"[0-9]{1,18}", stated):
                counts[number] = int(stated)
    return counts


def _folder_of(path: str) -> str:
    return path[: path.rfind(os.sep) + 1]


def _shards(paths: Sequence[str], folders: list[str]) -> Iterator[tuple[int, dict[str, Any], re.Match[str]]]:
    """The TFDS shards in `folders`, each with its place in `paths`, its split and the match of its name."""
    splits = {
        folder: [(split, _name_pattern(split)) for split in _splits_in(parse_json(text, folder + INFO))]
        for folder, text in zip(folders, read_texts([folder + INFO for folder in folders]), strict=True)
        if text
    }
    for number, path in enumerate(paths if splits else ()):
        cut = path.rfind(os.sep) + 1
        for split, pattern in splits.get(path[:cut], ()):
            if match := pattern.fullmatch(path, cut):
                yield number, split, match


def _splits_in(info: dict[str, Any]) -> list[dict[str, Any]]:
    splits = info.get("splits")
    if not isinstance(splits, list):  # other libraries have a file of this name too
        return []
    return [split for split in splits if isinstance(split, dict) and isinstance(split.get("name"), str)]


def _name_pattern(split: dict[str, Any]) -> re.Pattern[str]:
    template = os.path.basename(str(split.get("filepathTemplate", _DEFAULT_TEMPLATE)))
    meanings = _VARIABLES | {"{SPLIT}": re.escape(split["name"]), "{DATASET}": "[^-]+", "{FILEFORMAT}": r"\w+"}
    return re.compile("".join(meanings.get(part) or re.escape(part) for part in re.split(r"(\{\w+\})", template)))


def parse_json(text: str | None, path: str) -> dict[str, Any]:
    try:
        content = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise DataError(f"is not valid JSON: {error}", path=path, advice=ADVICE) from None
    return content if isinstance(content, dict) else {}
