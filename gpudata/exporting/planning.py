"""Planning an export by trying a few samples. The plan depends neither on the threads nor on the time."""

import dataclasses
import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from crc32c import crc32c

from gpudata.datasets.files import opened_sources
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.scalars import spread
from gpudata.exporting.encoding import Encoder
from gpudata.exporting.feed import Chunk, ExportFeed
from gpudata.exporting.origins import Origins
from gpudata.exporting.schema import Names, Schema, distinct_folders, losses, schema_of
from gpudata.loading.order import Order
from gpudata.ops.base import Trait, traits_of
from gpudata.recipes.spelling import spell
from gpudata.version import VERSION
from indexers.base.arena import Arena
from indexers.storage.folder import view_of
from indexers.storage.urls import scrub

_PROBES, _PROBE_BYTES = 48, 2**24
_CHUNK_BYTES = 2**22
# The most samples in a chunk: of records that are copied, of other shards, and with a file for each sample.
_MOST_COPIED, _MOST_MADE, _MOST_FILES = 2**14, 2**10, 2**5
_LEAST_MIXED = 4  # samples in a chunk, for ops that may mix them
_PARTS, _MOST_CHUNKS = 64, 16  # with a file for each sample: the parts to aim for, and the most chunks in one
_MOST_SOURCES = 100  # that the manifest names


@dataclass(frozen=True)
class Trial:
    """What a few samples have shown about an export.

    names: how samples are named, if the format keeps names.
    classes: the folder of each class, if labels become folders and have names.
    sample_bytes, held_bytes: the size of a sample as it is written, and in memory.
    checksums: those of the encoded samples, for the fingerprint.
    lossy: what those samples lose.
    """

    schema: Schema
    names: Names | None
    classes: list[str]
    sample_bytes: float
    held_bytes: float
    checksums: list[int]
    origins: Origins
    lossy: list[str]


@dataclass(frozen=True)
class ExportPlan:
    """How an export is cut into parts, and what it will hold. A part is a shard, or a run of single files.

    total: the number of positions, which run through one epoch after another.
    part_size: how many positions a part has.
    nbytes: an estimate of the export's size.
    recipe: the sources, ops, options and notes, for the manifest.
    fingerprint: 64 digits that are equal for exports that write the same bytes. The first half covers the version of
        gpudata, the options, the ops and their code, the dataset with the stamps of its files, and the samples that
        were tried. The second half leaves out the dataset and the code.
    bounds: where each part starts and the last ends, if parts were lengthened to make up for skipped samples.
    """

    trial: Trial
    order: Order
    total: int
    part_size: int
    nbytes: int
    lossy: list[str]
    recipe: dict[str, Any]
    fingerprint: str
    bounds: tuple[int, ...] = ()

    @property
    def parts(self) -> int:
        return len(self.bounds) - 1 if self.bounds else math.ceil(self.total / self.part_size)

    def span(self, number: int) -> range:
        """The positions of a part. The part that only describes the others has none."""
        if number >= self.parts:
            return range(0)
        if self.bounds:
            return range(self.bounds[number], self.bounds[number + 1])
        return range(number * self.part_size, min((number + 1) * self.part_size, self.total))


def try_out(feed: ExportFeed) -> Trial:
    """Read and encode a few samples. This is the only step of planning that reads any."""
    dataset, settings = feed.dataset, feed.settings
    probes = _probes(feed)
    schema = schema_of(feed, probes)
    label = next((one for one in schema.values() if one.encoding == "folder"), None)
    folders = distinct_folders((label and label.declared["classes"]) or ())
    names = None
    if settings.writer.keeps_names:
        names = Names.for_export(dataset, feed.length, settings.epochs, has_class_folders=label is not None)
    encoder = Encoder(feed, schema, names, folders)
    schema = settings.writer.completed(schema, partial(_example, encoder, probes))
    encoder = dataclasses.replace(encoder, schema=schema)
    buffers = [view_of(one) for chunk in probes for piece in encoder.encode(chunk) for one in piece.buffers]

    sample_bytes = sum(map(len, buffers)) / len(probes)
    if feed.records is not None:
        sample_bytes = feed.records.mean_bytes(spread(len(dataset), _MOST_COPIED))
    held_bytes = max(sample_bytes, sum(map(_held_bytes, probes)) / len(probes), 1)
    if settings.compress == "gzip" or settings.layout == "grids":
        tried = b"".join(buffer[: 2**20 // len(buffers)] for buffer in buffers)
        sample_bytes *= len(zlib.compress(tried)) / max(len(tried), 1)
    checksums, lossy = list(map(crc32c, buffers)), [loss for chunk in probes for loss in chunk.kept.lossy]
    return Trial(
        schema, names, folders, sample_bytes, held_bytes, checksums, Origins.of(dataset, settings.shuffle), lossy
    )


def _example(encoder: Encoder, probes: list[Chunk], name: str) -> Any:
    """A field's value as it is stored, in the first probe that has it."""
    return next((value for chunk in probes if (value := encoder.values(chunk, name)[0]) is not None), None)


def plan(feed: ExportFeed, trial: Trial, notes: Mapping[str, Any]) -> ExportPlan:
    dataset, settings, schema = feed.dataset, feed.settings, trial.schema
    most = _MOST_COPIED if feed.records else _MOST_FILES if settings.layout == "files" else _MOST_MADE
    least = _LEAST_MIXED if Trait.ENDS_PASS in traits_of(feed.ops) else 1
    batch_size = settings.batch_size or max(min(int(_CHUNK_BYTES / trial.held_bytes), most), least)
    total = feed.length * settings.epochs
    if settings.layout != "files":
        part_size = settings.shard_samples(total, trial.sample_bytes)
    else:
        part_size = batch_size * min(math.ceil(total / batch_size / _PARTS), _MOST_CHUNKS)
    order = Order(len(dataset), batch_size, bool(settings.shuffle), settings.seed, patches=feed.length // len(dataset))

    options = dataclasses.asdict(settings) | {"device": feed.device}
    recipe = {"gpudata": VERSION, "ops": list(map(spell, feed.ops)), "options": options}
    stored = {name: one.to_json() for name, one in schema.items()}
    facts = json.dumps([recipe, stored, repr(order), part_size, trial.checksums], default=_as_json)
    origins = [origin for source in opened_sources(dataset) for origin in source.origins]
    recipe = json.loads(json.dumps({"sources": origins[:_MOST_SOURCES], **recipe, "notes": notes}, default=_as_json))
    nbytes = round(total * trial.sample_bytes)
    lossy = list(dict.fromkeys([*losses(feed, schema), *trial.lossy]))
    digits = fingerprint(facts, dataset, *feed.ops)[:32] + fingerprint(facts)[:32]
    return ExportPlan(trial, order, total, part_size, nbytes, lossy, _without_secrets(recipe), digits)


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else repr(value)


def _without_secrets(value: Any) -> Any:
    """The same JSON data, without the password or signature of any URL in it."""
    if isinstance(value, dict):
        return {scrub(key): _without_secrets(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return scrub(value) if isinstance(value, str) else value


def _probes(feed: ExportFeed) -> list[Chunk]:
    """Up to 48 chunks of one sample each, from all over the dataset."""
    order, chunks, nbytes = Order(len(feed.dataset), 1, shuffle=True), list[Chunk](), 0
    for step in range(min(order.steps, _PROBES)):
        chunks += feed.read(order.picks(0, step), Arena())
        if (nbytes := nbytes + _held_bytes(chunks[-1])) >= _PROBE_BYTES:
            break
    if sound := [chunk for chunk in chunks if chunk.error is None]:
        return sound
    assert chunks[0].error is not None
    raise chunks[0].error


def _held_bytes(chunk: Chunk) -> int:
    values = [chunk.frames, *(column[0] for column in chunk.samples.columns.values())]
    return sum(len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 0) for value in values)
