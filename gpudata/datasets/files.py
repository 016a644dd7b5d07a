"""`gd.open`: a dataset over files, where they lie, and a description of them."""

import hashlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from gpudata import text
from gpudata.datasets.annotated import Annotated
from gpudata.datasets.base import Node, Omissions, Origin, Places, Rare, Reading, Samples
from gpudata.datasets.columns import Columns
from gpudata.datasets.dataset import Dataset, SelectedDataset
from gpudata.datasets.scalars import HEADER, spread
from gpudata.fields import Declarations, Field, Shape, evident_axes, named_features
from gpudata.hints import check_flags
from indexers.base.arena import Array
from indexers.base.errors import warn
from indexers.base.names import mixed_folders, mixed_shards
from indexers.base.tasks import Progress
from indexers.contract import Feature, Options, holds_pixels
from indexers.formats.registry import FORMATS
from indexers.index.annotations import open_annotations
from indexers.index.cache import index_home
from indexers.index.indexing import Indexed
from indexers.index.opening import open_table
from indexers.index.seek_points import SeekPoints

_HEADER_PROBES, _CARD = 8, 80
_MOST_WARNINGS = 5

PathLike = str | os.PathLike[str]
Source = PathLike | Sequence[PathLike]


def open(
    source: Source,
    fields: Declarations | None = None,
    *,
    hdu: int | str | Sequence[int | str] | None = None,
    split: str | None = None,
    rows: bool = False,
    classes: Sequence[str] | None = None,
    annotations: PathLike | None = None,
    on_error: str = "raise",
    index_dir: PathLike | None = None,
    seek_points: bool | None = None,
    disk_cache: int | str | None = None,
    executor: Executor | None = None,
) -> Dataset:
    """A dataset of shards, archives, pictures, arrays or tables, which are read where they lie.

    Files that have no index yet are indexed now, and nothing is written among them. Format and compression are told
    from their content. One folder or glob that holds several splits, such as train-* and validation-*, gets a warning.

    source: a file, a folder, a glob or a pattern such as "train-{0000..0146}.tar", local or a URL; or a list of them.
        Folders and globs are sorted, and a list keeps its order. A tar or zip archive is not unpacked.
    fields: a name or a list of names to keep, or a mapping from new names to stored names or to declarations:
        `gd.Image`, `gd.Mask`, `gd.Boxes`, `gd.KeyPoints` and `gd.Value`. FITS files also give "header/KEYWORD" and
        "header" on request.
    hdu: the FITS HDU, by number or name, or a list for a field each. By default it is the first with an image, or else
        the first table.
    split: a name such as "train", which chooses among folders or shards that are named for splits, also in archives.
    rows: whether each slice along an array's first axis is a sample.
    classes: the class folders, or the classes of the annotations, in the order of their labels.
    annotations: a COCO JSON file or a folder of YOLO labels. Samples then have "image", "boxes" and "classes". On
        request they have "masks" and "keypoints", and from COCO "iscrowd", "area", "category_id" and "image_id".
        Pictures are turned upright, unless COCO's size shows that they were annotated as they are stored.
    on_error: "raise", or "skip" to leave out what cannot be indexed, with a warning.
    index_dir: the folder or URL where indexes are kept; by default GPUDATA_INDEX_DIR, or the user's cache folder.
    seek_points: places inside JPEG and Rice data at which decoding can start, which make crops faster. By default
        loaders learn them as they go. True finds them all now, and False stores none. Stored ones are always used.
    disk_cache: how much of what is read from URLs to keep on disk, such as "20GB"; by default GPUDATA_DISK_CACHE.
    executor: a `concurrent.futures.Executor` that indexes files and finds seek points, in place of local threads.
    """
    return open_files(
        source,
        fields,
        hdu=hdu,
        split=split,
        rows=rows,
        classes=classes,
        annotations=annotations,
        on_error=on_error,
        index_dir=index_dir,
        seek_points=seek_points,
        disk_cache=disk_cache,
        executor=executor,
    )


def open_files(
    source: Source,
    fields: Declarations | None,
    *,
    hdu: int | str | Sequence[int | str] | None,
    split: str | None,
    rows: bool,
    classes: Sequence[str] | None,
    annotations: PathLike | None,
    on_error: str,
    index_dir: PathLike | None,
    seek_points: bool | None,
    disk_cache: int | str | None,
    executor: Executor | None,
    progress: Progress | None = None,
) -> Dataset:
    """The dataset of `gd.open`, with a report of progress. Recipes and the commands open files through it too."""
    if on_error not in ("raise", "skip"):
        raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}')
    check_flags(rows=rows, seek_points=seek_points)
    if isinstance(classes, str):
        raise TypeError(f"classes= takes a list of names, as in classes=[{classes!r}]")
    hdus = hdu.tolist() if isinstance(hdu, np.ndarray | np.integer) else hdu
    given = {
        "hdu": hdus if isinstance(hdus, int | str | None) else tuple(hdus),
        "split": split,
        "rows": rows or None,
        "classes": None if classes is None or annotations is not None else tuple(classes),
    }
    options = Options(
        {name: value for name, value in given.items() if value is not None},
        skip_bad=on_error == "skip",
        seek_points=seek_points,
        wanted=named_features(fields) if annotations is None else (),
    )
    indexed = open_table(
        source, options, index_dir=index_dir, disk_cache=disk_cache, executor=executor, progress=progress
    )
    files = Files(indexed)
    samples: Files | Annotated = files
    if annotations is not None:
        objects, version = open_annotations(annotations, index_home(index_dir))
        samples = Annotated(files, objects, version, classes, options.skip_bad)
        indexed = files.indexed = replace(indexed, damage=(*indexed.damage, *samples.damage))
    for error in indexed.damage[:_MOST_WARNINGS]:
        warn(f"left out what is damaged in {Origin(error.path, error.place)}: {error.cause}.")
    if others := indexed.damage[_MOST_WARNINGS:]:
        warn(f"left out {len(others):,} more that are damaged. `gpudata index --verify` lists them all.")
    return SelectedDataset(samples, fields)


class Files(Samples):
    """A table's features under their stored names. Its columns are the format's own: only a Selection reads it."""

    def __init__(self, indexed: Indexed) -> None:
        self.indexed, self.table = indexed, indexed.table
        self.fields = {name: _natural_field(feature) for name, feature in self.table.features.items()}
        self.fields |= {name: Field(**declared) for name, declared in indexed.declared.items()}
        self._looked_up: dict[str, Field | None] = dict(self.fields)
        _warn_of_mixed_splits(indexed)

    def __len__(self) -> int:
        return len(self.table)

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        if reading.checks_sums:
            self.table.files.map(self.table.check_sums, np.unique(self.table.locate(indices)[0]).tolist())
        columns, nbytes = self.table.read(indices, names, reading.arena)
        reading.nbytes += nbytes + self.indexed.seek_points.attach(columns, indices, reading.arena)
        return columns

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        numbers, _ = self.table.locate(np.array([index]))
        return Origin(self.table.files.paths[int(numbers[0])], self.table.place(index))

    def shape_of_all(self, name: str) -> Shape | None:
        feature = self.table.feature(name)
        return None if feature is None else feature.shape_of_all

    def field(self, name: str) -> Field | None:
        if name not in self._looked_up:  # to find that a keyword is absent, a table reads every file
            feature = self.table.feature(name)
            self._looked_up[name] = None if feature is None else _natural_field(feature)
        return self._looked_up[name]

    def unlisted(self) -> list[str]:
        """The header keywords of a few files, taken evenly from the first to the last."""
        if not self.indexed.format.has_headers or self.field("header") is None:
            return []
        texts = self.read(spread(len(self), _HEADER_PROBES), ["header"], Reading())["header"]
        cards = (text[at : at + _CARD] for text in texts for at in range(0, len(text), _CARD))
        return list(dict.fromkeys(HEADER + card[:8].rstrip() for card in cards if card[8:9] == "="))

    def places(self, indices: Array) -> Places:
        numbers, rows = self.table.locate(indices)
        paths = np.array(self.table.files.paths, object)[numbers]
        if whole_files := bool((np.diff(self.table.first_samples) <= 1).all()):
            numbers, rows = rows, numbers  # the files make one series
        numbers, rows, times = self.indexed.timeline(indices) if self.indexed.timeline else (numbers, rows, None)
        return Places(paths, numbers, rows, whole_files, self.indexed.damage, times=times)

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        """The headers of a field. An export may have one for each field, and a FITS file has one for its first."""
        format = self.indexed.format
        is_first_hdu = format.has_headers and not format.is_archive and name == next(iter(self.fields))
        feature = f"{name}/header" if self.indexed.declared else "header" if is_first_hdu else None
        if feature is None or feature in self.fields or self.field(feature) is None:
            return None
        return [text or "" for text in self.read(indices, [feature], reading)[feature]] if len(indices) else []

    def omissions(self) -> Omissions:
        table = self.table
        is_costly = self.indexed.format.checks_records and not self.indexed.format.is_archive  # it reads every record
        further = {} if is_costly else table.further_features()
        hdus = {name: readable for name, readable in further.items() if "hdu" in name.split("/")[:-1]}
        found = Omissions(unchosen=list(hdus)) if table.narrowed else Omissions(hdus=hdus)
        found.unread = [name for name in further if name not in hdus]
        if (known := table.listed_keys()) is not None:
            found.rare[""] = Rare(known, True)
        return found

    def identity(self) -> str:
        """A digest of the samples and of the files as they are now. A replacement changes it, whatever its mtime."""
        return _digest(chain(self.indexed.outline(), self.indexed.versions()))


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for words in texts:
        digest.update(words.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()


def reads_objects(dataset: Node) -> bool:
    """Whether any of a dataset's samples come from a store."""
    return any(files.table.files.remote for files in dataset.walk(Files))


def _warn_of_mixed_splits(indexed: Indexed) -> None:
    """Warn of several splits in one source, since a model must not train on those that it is judged by."""
    if len(indexed.origins) != 1:
        return
    source, files = indexed.origins[0], indexed.table.files
    paths = files.holders.paths if indexed.format.is_archive else files.paths
    if globs := mixed_shards(paths, all_are_shards=indexed.format.is_sharded):
        example = globs.get("train") or next(iter(globs.values()))
        warn(
            f"{source} has {' and '.join(globs)} shards, which make one dataset here. "
            f"Choose one with split= or a glob such as {example!r}, or list a glob for each to mix them."
        )
    elif not indexed.declared and (folders := mixed_folders(paths)):  # an export's folders mirror a chosen source
        example = next((folder for folder in folders if "train" in os.path.basename(folder).lower()), folders[0])
        warn(
            f"{source} has the splits {' and '.join(map(os.path.basename, folders))}, which make one dataset here. "
            f"Choose one with split=, open one such as {example!r}, or list the folders to mix them."
        )


def _natural_field(feature: Feature) -> Field:
    """The field that a stored feature is when nothing is declared."""
    dtype, shape = feature.dtype, feature.shape
    if feature.kind == "picture":
        return Field("image", dtype, shape, axes="HW" if len(shape or ()) == 2 else "HWC", encoded=True)
    if feature.kind == "image" and shape is not None and holds_pixels(dtype) and 0 not in shape:
        axes = "CHW" if feature.channels_first and len(shape) > 2 else evident_axes(shape)
        image = Field("image", dtype, shape, axes=axes)
        if all(image.channel_shape):  # channels that vary from file to file cannot share a column
            return image
    return Field("value", dtype, shape, classes=feature.classes)


def opened_sources(dataset: Node) -> list[Indexed]:
    """Each source that a dataset reads from, however it is wrapped, joined or concatenated."""
    return [files.indexed for files in dataset.walk(Files)]


def has_headers(dataset: Node) -> bool:
    """Whether any of a dataset's files have headers, in or beside them, that are not among their fields."""
    sources = (files for files in dataset.walk(Files) if files.indexed.format.has_headers or files.indexed.declared)
    return any("header" not in files.fields and files.field("header") for files in sources)


def seek_points_of(dataset: Node) -> list[SeekPoints]:
    """The seek points of every source that a dataset reads from."""
    return [points for source in opened_sources(dataset) for points in (source.seek_points, *source.more_seek_points)]


def describe(dataset: Dataset) -> dict[str, Any]:
    """What a dataset holds, as JSON."""
    sources = opened_sources(dataset)
    return {
        "samples": len(dataset),
        "files": sum(source.files for source in sources),
        "bytes": sum(source.nbytes for source in sources),
        "formats": list(dict.fromkeys(source.format.name for source in sources)),
        "fields": {name: _describe_field(field) for name, field in dataset.fields.items()},
    }


def summary(described: Mapping[str, Any]) -> str:
    """The result of `describe` as one line of text."""
    formats = " and ".join(FORMATS[name].noun for name in described["formats"])
    files = text.count(described["files"], f"{formats} file")
    samples = text.count(described["samples"], "sample")
    return f"{samples} in {files}, {text.size(described['bytes'])}" if described["files"] else samples


def likely_rows(described: Mapping[str, Any]) -> int | None:
    """How many samples `rows=True` would give, if there is only one now and it seems to have a label for each row."""
    if described["samples"] != 1 or not all("rows" in FORMATS[name].options for name in described["formats"]):
        return None
    shapes = [field["shape"] for field in described["fields"].values() if field["shape"] and all(field["shape"])]
    largest, *others = sorted(map(tuple, shapes), key=math.prod, reverse=True) or [(1,)]
    # Labels may be a column or one-hot. An array that has the first two axes of the largest is rather its mask.
    labels = [one for one in others if one[1:] in ((), (1,)) or (len(one) == 2 < len(largest) and one != largest[:2])]
    return largest[0] if largest[0] > 1 and any(one[0] == largest[0] for one in labels) else None


def _describe_field(field: Field) -> dict[str, Any]:
    return {
        "kind": field.kind,
        "dtype": field.dtype_name,
        "shape": field.shape,
        "encoded": field.encoded,
        "classes": field.classes,
    }
