"""The cases, and gpudata's targets in them."""

from dataclasses import replace

from benchmarks import workloads as w
from benchmarks.rules import Batch, Case, Contestant, Limit, Ratio

_PICTURES = Batch((w.PICTURE_BATCH, w.SIDE, w.SIDE, 3), "float32")
_BARE = "no index or manifest"
_INEXACT = "no antialiasing, fast DCT"


def _ours(entry: str, variant: str = "", **options: object) -> Contestant:
    return Contestant(f"gpudata, {variant}" if variant else "gpudata", entry, options)


def _by_epoch(entry: str, **options: object) -> tuple[Contestant, Contestant]:
    """The same loader while it learns seek points, and once it has."""
    return _ours(entry, "first epoch", **options, first=True), _ours(entry, "later epochs", **options)


def _picture_peers(train: bool) -> list[Contestant]:
    by_hand = f"{_INEXACT} and upsampling, no CRC or parsing"
    peers = [
        ("tf.data", "peers.tfdata:pictures", "tensorflow", _INEXACT),
        ("tensorpack", "peers.loaders:tensorpack", "loaders", by_hand),
        ("Grain", "peers.loaders:grain", "loaders", by_hand),
        ("DALI on the CPU", "peers.dali:pictures", "dali", f"{_INEXACT}, no CRC"),
        ("PyTorch with Pillow", "peers.pytorch:pictures", "pytorch", "no CRC or parsing"),
    ]
    return [
        Contestant(name, entry, {"train": train}, group, spared, tuned_malloc=group != "dali")
        for name, entry, group, spared in peers
    ]


def _against(ours: Contestant, peers: list[Contestant], *targets: float | None) -> list[Ratio]:
    return [Ratio(ours, peer, target) for peer, target in zip(peers, targets, strict=True)]


def _w1() -> Case:
    (first, later), peers = _by_epoch("ours:pictures", train=True), _picture_peers(train=True)
    rows = (
        *_against(first, peers, 1.7, 1.7, 1.7, 1.7, 1.7),
        *_against(later, peers, 2.2, 2.2, 2.2, 2.8, 4),
        *_against(_ours("ours:decoded_pictures", "decoded export"), peers, 3.5, None, None, None, None),
        Ratio(later, _ours("ours:pictures", "one thread", train=True, threads=1), 1.85),
    )
    return Case("w1", "W1 JPEG, training", ("imagenet",), rows, _PICTURES)


def _w1_large() -> Case:
    """A batch takes seconds, so only the faster peers run."""
    peers = [peer for peer in _picture_peers(train=True) if peer.environment != "pytorch"]
    rows = tuple(Ratio(ours, peer) for ours in _by_epoch("ours:pictures", train=True) for peer in peers)
    title = "W1 on 12-megapixel 4:2:0 photos"
    return Case("w1-large", title, (f"{w.LARGE}/imagenet",), rows, _PICTURES, most_rounds=3, within=w.LARGE)


def _w1_tar() -> Case:
    ours = _ours("ours:pictures_from_tar", "from tar")
    peer = Contestant("webdataset", "peers.pytorch:web_dataset", {}, "pytorch", "a full shuffle", tuned_malloc=True)
    rows = Ratio(ours, _ours("ours:pictures", "from TFRecord", train=True), 0.9), Ratio(ours, peer, 3)
    return Case("w1-tar", "W1 from tar, fully shuffled", ("imagenet", "webdataset"), rows, _PICTURES)


def _w1_parquet() -> Case:
    spared = "reads its own Arrow copy of the files"
    peer = Contestant("datasets", "peers.pytorch:hugging_face", {}, "pytorch", spared, tuned_malloc=True)
    rows = (
        Ratio(_ours("ours:pictures_from_parquet", "in blocks", in_blocks=True), peer, 3),
        Ratio(_ours("ours:pictures_from_parquet", "fully shuffled", in_blocks=False), peer),
    )
    return Case("w1-parquet", f"W1 from Parquet, groups of {w.ROWS_A_GROUP}", (w.PARQUET,), rows, _PICTURES)


def _join() -> Case:
    much, little = (_ours("ours:joining", f"{names:,} names", names=names) for names in (10 * w.JOINED, w.JOINED))
    rows = Limit(_ours("ours:joining"), f"{w.JOINED:,} pictures", "seconds", "s", 5), Ratio(much, little, 0.07)
    return Case("join", "Joining to a CSV file", (w.LABELLED,), rows, most_rounds=2)


def _index_tar() -> Case:
    options = {"source": w.TAR_OF_MEMBERS, "tool": "wds2idx"}
    peer = Contestant("DALI's wds2idx", "peers.dali:index", options, "dali", "reads no picture's size and no class")
    rows = (
        Ratio(_ours("ours:index_in_process", "gd.open", source=w.TAR_OF_MEMBERS), peer),
        Ratio(_ours("ours:index", "the command", source=w.TAR_OF_MEMBERS), peer, 5),
    )
    return Case("index-tar", f"Index a tar of {w.MEMBERS:,} members", (w.TAR_OF_MEMBERS,), rows, most_rounds=3)


def _w2() -> Case:
    (first, later), peers = _by_epoch("ours:pictures", train=False), _picture_peers(train=False)
    rows = (*(Ratio(first, peer, 1.6) for peer in peers), *(Ratio(later, peer) for peer in peers))
    return Case("w2", "W2 JPEG, evaluation", ("imagenet",), rows, _PICTURES)


def _w3() -> Case:
    peers = [
        Contestant("tf.data", "peers.tfdata:triples", {}, "tensorflow", "reads no header", tuned_malloc=True),
        Contestant("plain reads", "peers.arrays:plain_reads", spared="a limit: no flips or checks", is_limit=True),
    ]
    batch = Batch((w.PART_BATCH, w.PART_SIDE, w.PART_SIDE), "float32")
    return Case("w3", "W3 joined npy, flips", ("npy",), tuple(_against(_ours("ours:triples"), peers, 2, 0.65)), batch)


def _fits(case: str, title: str, name: str, cropped: bool) -> Case:
    images, options = w.FITS_SETS[name], {"name": name, "cropped": cropped}
    ours = Contestant("gpudata", "ours:fits_images", options)
    kept, fresh = (
        Contestant(label, "peers.arrays:astropy_images", options | {"kept_open": kept_open}, tuned_malloc=True)
        for label, kept_open in [("astropy, kept open", True), ("astropy, opening each", False)]
    )
    if name != "fits_rice":
        mapped = replace(kept, spared="memory maps: a file that shrinks is a crash", tuned_malloc=False)
        rows = [Ratio(ours, mapped, None if name == "fits_f32" else 1), Ratio(ours, fresh, 5 if cropped else None)]
    elif cropped:
        first, later = _by_epoch("ours:rice_crops")
        found = _ours("ours:rice_crops", "after --seek-points", seek_points=True)
        rows = [Ratio(first, kept), Ratio(later, kept, 20), Ratio(found, kept, 25)]
    else:
        rows = [Ratio(ours, fresh, 6)]
    extent = "crop" if cropped else "whole"
    batch = Batch(images.batch_shape(cropped), images.dtype)
    return Case(f"{case}-{extent}", f"{title}, {extent}", (name,), tuple(rows), batch)


def _stamps() -> Case:
    peer = Contestant("astropy, kept open", "peers.arrays:astropy_stamps", tuned_malloc=True)
    rows = (
        Ratio(_ours("ours:stamps", learnt=True), peer, 10),
        Ratio(_ours("ours:stamps", "seek_points=False", learnt=False), peer),
    )
    batch = Batch((w.STAMP_BATCH, w.STAMP, w.STAMP), "int32")
    return Case("stamps", "Stamps from Rice mosaics", ("fits_rice",), rows, batch)


def _stitching() -> Case:
    row = Ratio(_ours("ours:stitched", "tiled and stitched"), _ours("ours:unstitched", "read whole"), 0.34)
    batch = Batch(w.FITS_SETS["fits_rice"].batch_shape(cropped=False), "float32")
    return Case("stitching", "Tiling and stitching Rice FITS", ("fits_rice",), (row,), batch)


def _chunked(kind: str, title: str, library: str) -> Case:
    peers = [
        Contestant(
            f"{library}, two {workers}",
            "peers.arrays:chunked_crops",
            {"kind": kind, "processes": workers == "processes"},
            tuned_malloc=True,
        )
        for workers in ("processes", "threads")
    ]
    rows = tuple(_against(_ours("ours:chunked_crops", kind=kind), peers, 2, 2))
    return Case(f"{kind}-crop", f"Crops of {title}", ("chunked",), rows, Batch(w.CHUNKED_BATCH, "float32"))


def _w6_read() -> Case:
    row = Ratio(_ours("ours:records"), Contestant("tf.data", "peers.tfdata:records", {}, "tensorflow"), 2)
    return Case("w6-read", "W6 read small records", (w.SMALL_RECORDS,), (row,), Batch((w.RECORD_BATCH,), "int64"))


def _w6_index(size: str, source: str, target: float | None) -> Case:
    peer = Contestant("DALI's tfrecord2idx", "peers.dali:index", {"source": source}, "dali", "no CRC")
    row = Ratio(_ours("ours:index", source=source), peer, target)
    return Case(f"w6-index-{size}", f"W6 index {size} records", (source,), (row,), most_rounds=3)


def _w7() -> Case:
    peers = [
        Contestant(
            "PyTorch with torchvision", "peers.pytorch:augmented", {}, "pytorch", "no CRC or parsing", tuned_malloc=True
        ),
        Contestant(
            "DALI on the CPU",
            "peers.dali:pictures",
            {"train": True, "policy": True},
            "dali",
            f"{_INEXACT}, no erasing or CRC",
        ),
    ]
    rows = tuple(row for ours in _by_epoch("ours:augmented") for row in _against(ours, peers, 3.5, 3.5))
    return Case("w7", "W7 JPEG with TrivialAugmentWide", ("imagenet",), rows, _PICTURES)


def _w8() -> Case:
    peer = Contestant(
        "PyTorch with torchvision", "peers.pytorch:views", {}, "pytorch", "no CRC or parsing", tuned_malloc=True
    )
    count, side, _ = w.VIEWS["big"]
    rows = tuple(Ratio(ours, peer, 6) for ours in _by_epoch("ours:views"))
    return Case(
        "w8", "W8 DINO's ten views", ("imagenet",), rows, Batch((w.VIEWS_BATCH, count, side, side, 3), "float32")
    )


def _w9() -> Case:
    peers = [
        Contestant("DALI on the CPU", "peers.dali:volumes", {}, "dali"),
        Contestant("NumPy", "peers.arrays:mapped_volumes", spared="memory maps: a file that shrinks is a crash"),
    ]
    batch = Batch((w.VOLUME_BATCH, 1, *[w.VOLUME_CROP] * 3), "float32")
    return Case("w9", "W9 crops of volumes", ("volumes",), tuple(_against(_ours("ours:volumes"), peers, 2, 1)), batch)


def _export_records(size: str, source: str, records_ahead: int, target: float) -> Case:
    ours, options = (
        _ours("ours:export", source=source, to="tfrecord"),
        {"source": source, "records_ahead": records_ahead},
    )
    # On large records the two ways are close. On small ones the graph is slower.
    ways = {"TensorFlow": False} | ({"TensorFlow, in its graph": True} if source == w.LARGE_RECORDS else {})
    peers = [
        Contestant(name, "peers.tfdata:copy", options | {"in_graph": way}, "tensorflow", _BARE, tuned_malloc=True)
        for name, way in ways.items()
    ]
    rows = tuple(Ratio(ours, peer, target) for peer in peers)
    return Case(f"export-{size}", f"Export {size} records", (source,), rows, most_rounds=3)


def _export_rice() -> Case:
    options = {"source": "fits_rice"}
    peer = Contestant("astropy", "peers.arrays:astropy_to_npy", options, spared=_BARE, tuned_malloc=True)
    row = Ratio(_ours("ours:export", **options, to="npy"), peer, 2)
    return Case("export-rice", "Export Rice FITS to npy", ("fits_rice",), (row,), most_rounds=3)


def _start() -> Case:
    rows = (
        Limit(_ours("probes:help_text", "help"), "`gpudata --help`", "seconds", "s", 0.3),
        Limit(_ours("probes:first_batch", "cached", cold=False), "first W1 batch, kernels cached", "seconds", "s", 1),
    )
    return Case("start", "Start-up", ("imagenet",), rows)


def _start_cold() -> Case:
    row = Limit(_ours("probes:first_batch", cold=True), "first W1 batch ever", "seconds", "s", 10)
    return Case("start-cold", "Start-up", ("imagenet",), (row,), most_rounds=2)


def _memory() -> Case:
    ours = _ours("probes:memory")
    rows = (
        Limit(ours, "peak", "peak_mb", "MB", 450),
        Limit(ours, f"growth over {w.LATER_EPOCHS} epochs", "growth_mb", "MB", 5),
    )
    return Case("memory", "Memory on W1", ("imagenet",), rows, most_rounds=2)


def _gil() -> Case:
    first, later = _by_epoch("gil:on_pictures", batch_size=256)
    rows = (
        Limit(_ours("gil:on_pictures"), "a sample, later epochs", "microseconds", "µs", 20),
        Limit(first, "a sample, batches of 256, first epoch", "microseconds", "µs", 20),
        Limit(later, "a sample, batches of 256, later epochs", "microseconds", "µs", 8),
    )
    return Case("gil", "Holding the GIL on W1", ("imagenet",), rows, most_rounds=3)


def _open() -> Case:
    ours = _ours("probes:opening", source=w.TEN_MILLION)
    rows = (
        Limit(ours, "time", "seconds", "s", 1),
        Limit(ours, "memory a record", "memory_bytes", "bytes", 32),
        Limit(ours, "index a record", "disk_bytes", "bytes", 32),
    )
    return Case("open", "Open 10 million records", (w.TEN_MILLION,), rows)


def _scale() -> Case:
    much = _ours("ours:index_and_read", "10 million records", source=w.TEN_MILLION)
    little = _ours("ours:index_and_read", "1 million records", source=w.MILLION)
    return Case("scale", "Index and read", (w.MILLION, w.TEN_MILLION), (Ratio(much, little, 0.1),), most_rounds=3)


_FITS = [
    ("w4-f32", "W4 float FITS", "fits_f32"),
    ("w4-i16", "W4 scaled FITS", "fits_i16"),
    ("w5", "W5 Rice FITS", "fits_rice"),
]
CASES = {
    case.name: case
    for case in [
        _w1(),
        _w1_large(),
        _w1_tar(),
        _index_tar(),
        _w1_parquet(),
        _join(),
        _w2(),
        _w3(),
        *(_fits(*names, cropped) for names in _FITS for cropped in (True, False)),
        _stamps(),
        _stitching(),
        _chunked("hdf5", "HDF5", "h5py"),
        _chunked("zarr", "Zarr", "zarr"),
        _w6_read(),
        _w6_index("small", w.SMALL_RECORDS, 5),
        _w6_index("large", w.LARGE_RECORDS, 0.7),
        _w7(),
        _w8(),
        _w9(),
        _export_records("small", w.SMALL_RECORDS, w.RECORD_BATCH, 2),
        _export_records("large", w.LARGE_RECORDS, 16, 1),
        _export_rice(),
        _start(),
        _start_cold(),
        _memory(),
        _gil(),
        _open(),
        _scale(),
    ]
}
