"""The cases: who races whom, on which data, and what each row is called."""

from dataclasses import replace

from benchmarks import workloads as w
from benchmarks.rules import Batch, Case, Contestant, Race, Reading

_PICTURES = Batch((w.PICTURE_BATCH, w.SIDE, w.SIDE, 3), "float32")

_BARE = "no index or manifest"
_INEXACT = "no antialiasing, fast DCT"
_UNCHECKED = "no checksums or parsing"
_MAPPED = "memory maps, so a file that shrinks is a crash"


def _ours(entry: str, variant: str = "", **options: object) -> Contestant:
    return Contestant(f"gpudata, {variant}" if variant else "gpudata", entry, options)


def _by_epoch(entry: str, **options: object) -> tuple[Contestant, Contestant]:
    """The same loader while it learns seek points, and once it has."""
    return _ours(entry, "first epoch", **options, first=True), _ours(entry, "later epochs", **options)


def _epoch_races(work: str, entry: str, peers: list[Contestant], in_summary: bool, **options: object) -> list[Race]:
    """A race for each kind of epoch. The summary takes the first epoch, which is gpudata's slower one."""
    first, later = _by_epoch(entry, **options)
    return [Race(f"{work}, first epoch", first, peers, in_summary), Race(f"{work}, later epochs", later, peers)]


def _pytorch(name: str, function: str, shortcuts: str = _UNCHECKED, **options: object) -> Contestant:
    return Contestant(name, f"peers.pytorch:{function}", options, "pytorch", shortcuts, tuned_malloc=True)


def _jpeg_peers(train: bool) -> dict[str, Contestant]:
    options, by_hand = {"train": train}, f"{_INEXACT} and upsampling, {_UNCHECKED}"
    peers = [
        Contestant("tf.data", "peers.tfdata:pictures", options, "tensorflow", _INEXACT, tuned_malloc=True),
        Contestant("tensorpack", "peers.loaders:tensorpack", options, "loaders", by_hand, tuned_malloc=True),
        Contestant("Grain", "peers.loaders:grain", options, "loaders", by_hand, tuned_malloc=True),
        Contestant("SPDL", "peers.loaders:spdl", options, "spdl", by_hand, tuned_malloc=True),
        Contestant("DALI on the CPU", "peers.dali:pictures", options, "dali", f"{_INEXACT}, no checksums"),
        _pytorch("PyTorch with Pillow", "pictures", train=train),
        _ffcv("FFCV from JPEG", train, "jpg", "its own copy at quality 90, fast DCT"),
    ]
    return {peer.name: peer for peer in peers}


def _ffcv(name: str, train: bool, stored_as: str, shortcuts: str) -> Contestant:
    options = {"train": train, "stored_as": stored_as}
    return Contestant(name, "peers.ffcv:pictures", options, "ffcv", f"{shortcuts}, {_UNCHECKED}, reused batches")


def _from_decoded(work: str, train: bool, in_summary: bool) -> Race:
    """Both sides have decoded the pictures beforehand. tf.data, which reads the JPEGs, shows what that gains."""
    peers = [_ffcv("FFCV from raw", train, "raw", "memory maps"), _jpeg_peers(train)["tf.data"]]
    ours = _ours("ours:decoded_pictures", "decoded", train=train)
    return Race(f"{work}, from decoded pictures", ours, peers, in_summary)


def _train() -> Case:
    (first, later), peers = _by_epoch("ours:pictures", train=True), list(_jpeg_peers(train=True).values())
    one_thread = _ours("ours:pictures", "one thread", train=True, threads=1)
    races = [
        Race("ImageNet training, first epoch", first, peers, in_summary=True),
        Race("ImageNet training, later epochs", later, peers, in_summary=True),
        _from_decoded("ImageNet training", train=True, in_summary=True),
        Race("ImageNet training on two threads, later epochs", later, [one_thread]),
    ]
    return Case("train", ["imagenet"], races, batch=_PICTURES)


def _evaluate() -> Case:
    work, peers = "ImageNet evaluation", list(_jpeg_peers(train=False).values())
    races = _epoch_races(work, "ours:pictures", peers, in_summary=True, train=False)
    return Case("evaluate", ["imagenet"], [*races, _from_decoded(work, train=False, in_summary=False)], batch=_PICTURES)


def _train_large() -> Case:
    """A batch takes seconds, so each decoder runs once: Grain and SPDL would run the same code as tensorpack."""
    peers = [_jpeg_peers(train=True)[name] for name in ("tf.data", "tensorpack", "DALI on the CPU")]
    races = _epoch_races("Training on 12-megapixel photos", "ours:pictures", peers, in_summary=False, train=True)
    return Case("train-large", [f"{w.LARGE}/imagenet"], races, batch=_PICTURES, most_rounds=3, within=w.LARGE)


def _trivial_augment() -> Case:
    dali = replace(
        _jpeg_peers(train=True)["DALI on the CPU"],
        options={"train": True, "policy": True},
        shortcuts=f"{_INEXACT}, no erasing or checksums",
    )
    peers = [_pytorch("PyTorch with torchvision", "augmented"), dali]
    races = _epoch_races("Training with TrivialAugmentWide", "ours:augmented", peers, in_summary=True)
    return Case("trivial-augment", ["imagenet"], races, batch=_PICTURES)


def _dino_views() -> Case:
    peers, (count, side, _) = [_pytorch("PyTorch with torchvision", "views")], w.VIEWS["big"]
    races = _epoch_races("DINO's ten views", "ours:views", peers, in_summary=True)
    return Case("dino-views", ["imagenet"], races, batch=Batch((w.VIEWS_BATCH, count, side, side, 3), "float32"))


def _train_tar() -> Case:
    work, ours = "Shuffled WebDataset, later epochs", _ours("ours:pictures", source=w.TAR_PICTURES, train=True)
    races = [
        Race(work, ours, [_pytorch("webdataset", "web_dataset", "no full shuffle")], in_summary=True),
        Race(work, ours, [_ours("ours:pictures", "from TFRecord", train=True)]),
    ]
    return Case("train-tar", ["imagenet", "webdataset"], races, batch=_PICTURES)


def _train_parquet() -> Case:
    peers = [_pytorch("Hugging Face datasets", "hugging_face", "its own Arrow copy of the files")]
    in_blocks = _ours("ours:pictures_from_parquet", "in blocks", in_blocks=True)
    fully = _ours("ours:pictures_from_parquet", "fully shuffled", in_blocks=False)
    races = [
        Race("Parquet shuffled in blocks, later epochs", in_blocks, peers, in_summary=True),
        Race("Parquet fully shuffled, later epochs", fully, peers, in_summary=True),
    ]
    return Case("train-parquet", [w.PARQUET], races, batch=_PICTURES)


def _joined_npy() -> Case:
    work, ours = "Three joined folders of npy files", _ours("ours:triples")
    peer = Contestant("tf.data", "peers.tfdata:triples", {}, "tensorflow", "reads no header", tuned_malloc=True)
    limit = Contestant("plain reads", "peers.arrays:plain_reads", shortcuts="the machine's limit: no flips or checks")
    races = [Race(work, ours, [peer], in_summary=True), Race(work, ours, [limit])]
    return Case("joined-npy", ["npy"], races, batch=Batch((w.PART_BATCH, w.PART_SIDE, w.PART_SIDE), "float32"))


def _astropy(name: str, cropped: bool, kept_open: bool) -> Contestant:
    label = "astropy, files kept open" if kept_open else "astropy, opening each file"
    options = {"name": name, "cropped": cropped, "kept_open": kept_open}
    if kept_open and name != "fits_rice":
        return Contestant(label, "peers.arrays:astropy_images", options, shortcuts=_MAPPED)
    return Contestant(label, "peers.arrays:astropy_images", options, tuned_malloc=True)


def _fits_case(case: str, name: str, cropped: bool, races: list[Race]) -> Case:
    images = w.FITS_SETS[name]
    return Case(case, [name], races, batch=Batch(images.batch_shape(cropped), images.dtype))


def _fits(case: str, work: str, name: str, cropped: bool, in_summary: bool = False) -> Case:
    # An open Rice file keeps its decoded pixels, so only a copy would be timed.
    ways = [False] if name == "fits_rice" else [True, False]
    peers = [_astropy(name, cropped, kept_open) for kept_open in ways]
    ours = _ours("ours:fits_images", name=name, cropped=cropped)
    return _fits_case(case, name, cropped, [Race(work, ours, peers, in_summary)])


def _rice_crops() -> Case:
    work, peers = "Crops of Rice FITS", [_astropy("fits_rice", cropped=True, kept_open=True)]
    found = _ours("ours:rice_crops", "after --seek-points", seek_points=True)
    races = _epoch_races(work, "ours:rice_crops", peers, in_summary=True)
    races.append(Race(f"{work}, after `index --seek-points`", found, peers))
    return _fits_case("fits-rice-crop", "fits_rice", True, races)


def _stamps() -> Case:
    work = "Stamps around sources in Rice FITS"
    peers = [Contestant("astropy, files kept open", "peers.arrays:astropy_stamps", tuned_malloc=True)]
    races = [
        Race(f"{work}, later epochs", _ours("ours:stamps", learnt=True), peers),
        Race(f"{work}, without seek points", _ours("ours:stamps", "no seek points", learnt=False), peers),
    ]
    return Case("stamps", ["fits_rice"], races, batch=Batch((w.STAMP_BATCH, w.STAMP, w.STAMP), "int32"))


def _stitching() -> Case:
    whole = _ours("ours:unstitched", "reading them whole")
    race = Race("Rice FITS images cut into tiles and stitched again", _ours("ours:stitched"), [whole])
    batch = Batch(w.FITS_SETS["fits_rice"].batch_shape(cropped=False), "float32")
    return Case("stitching", ["fits_rice"], [race], batch=batch)


def _chunked(kind: str, work: str, library: str, in_summary: bool = False) -> Case:
    entry = "peers.arrays:chunked_crops"
    peers = [
        Contestant(f"{library}, two processes", entry, {"kind": kind, "processes": True}, tuned_malloc=True),
        Contestant(f"{library}, two threads", entry, {"kind": kind, "processes": False}, tuned_malloc=True),
    ]
    race = Race(work, _ours("ours:chunked_crops", kind=kind), peers, in_summary)
    return Case(f"{kind}-crop", ["chunked"], [race], batch=Batch(w.CHUNKED_BATCH, "float32"))


def _volumes() -> Case:
    peers = [
        Contestant("DALI on the CPU", "peers.dali:volumes", {}, "dali"),
        Contestant("NumPy", "peers.arrays:mapped_volumes", shortcuts=_MAPPED),
    ]
    race = Race("Crops of volumes and their masks", _ours("ours:volumes"), peers, in_summary=True)
    return Case("volumes", ["volumes"], [race], batch=Batch((w.VOLUME_BATCH, 1, *[w.VOLUME_CROP] * 3), "float32"))


def _small_records() -> Case:
    peer = Contestant("tf.data", "peers.tfdata:records", {}, "tensorflow")
    race = Race("Reading small TFRecord examples", _ours("ours:records"), [peer], in_summary=True)
    return Case("small-records", [w.SMALL_RECORDS], [race], batch=Batch((w.RECORD_BATCH,), "int64"))


def _index_records(size: str, what: str, source: str, in_summary: bool = False) -> Case:
    peer = Contestant("DALI's tfrecord2idx", "peers.dali:index", {"source": source}, "dali", "no checksums")
    race = Race(f"Indexing {what}", _ours("ours:index", source=source), [peer], in_summary)
    return Case(f"index-{size}", [source], [race], most_rounds=3)


def _index_tar() -> Case:
    work, source = f"Indexing a tar of {w.MEMBERS:,} members", w.TAR_OF_MEMBERS
    options = {"source": source, "tool": "wds2idx"}
    peers = [Contestant("DALI's wds2idx", "peers.dali:index", options, "dali", "reads no picture's size or class")]
    races = [
        Race(f"{work} with `gd.open`", _ours("ours:index_in_process", "gd.open", source=source), peers),
        Race(f"{work} with the command", _ours("ours:index", "the command", source=source), peers),
    ]
    return Case("index-tar", [source], races, most_rounds=3)


def _join_csv() -> Case:
    reading = Reading(f"Joining {w.JOINED:,} pictures to a CSV file", _ours("ours:joining"), "seconds", "s")
    little, much = (_ours("ours:joining", f"{count:,} names", names=count) for count in w.JOINED_NAMES)
    race = Race(f"Joining {w.JOINED_NAMES[1]:,} names to a CSV file", much, [little])
    return Case("join-csv", [w.LABELLED, w.TABLES], [race], [reading], most_rounds=2)


def _export_records(size: str, what: str, source: str, records_ahead: int) -> Case:
    options = {"source": source, "records_ahead": records_ahead}
    # On large records the two ways are close. On small ones the graph is slower.
    ways = {"TensorFlow": False} | ({"TensorFlow, in its graph": True} if source == w.LARGE_RECORDS else {})
    peers = [
        Contestant(name, "peers.tfdata:copy", options | {"in_graph": way}, "tensorflow", _BARE, tuned_malloc=True)
        for name, way in ways.items()
    ]
    race = Race(f"Exporting {what} to TFRecord", _ours("ours:export", source=source, to="tfrecord"), peers)
    return Case(f"export-{size}", [source], [race], most_rounds=3)


def _export_rice() -> Case:
    options = {"source": "fits_rice"}
    peer = Contestant("astropy", "peers.arrays:astropy_to_npy", options, shortcuts=_BARE, tuned_malloc=True)
    race = Race("Exporting Rice FITS to npy", _ours("ours:export", **options, to="npy"), [peer])
    return Case("export-rice", ["fits_rice"], [race], most_rounds=3)


def _start() -> Case:
    ours, sentence = _ours("probes:first_batch", cold=False), "The first ImageNet batch arrives {} after Python starts."
    readings = [
        Reading("`gpudata --help`", _ours("probes:help_text", "help"), "seconds", "s"),
        Reading("From starting Python to the first ImageNet batch", ours, "seconds", "s", sentence),
    ]
    return Case("start", ["imagenet"], readings=readings)


def _start_cold() -> Case:
    work = "From starting Python to the first ImageNet batch, with nothing indexed or compiled yet"
    sentence = "The very first run, which indexes and compiles, takes {}."
    reading = Reading(work, _ours("probes:first_batch", cold=True), "seconds", "s", sentence)
    return Case("start-cold", ["imagenet"], readings=[reading], most_rounds=2)


def _memory() -> Case:
    ours, sentence = _ours("probes:memory"), "ImageNet training uses {} of memory at its peak."
    readings = [
        Reading("Peak memory in ImageNet training", ours, "peak_mb", "MB", sentence),
        Reading(f"Growth of memory over {w.LATER_EPOCHS} epochs of ImageNet training", ours, "growth_mb", "MB"),
    ]
    return Case("memory", ["imagenet"], readings=readings, most_rounds=2)


def _gil() -> Case:
    first, later = _by_epoch("gil:on_pictures", batch_size=256)
    settings = {
        f"batches of {w.PICTURE_BATCH}, later epochs": _ours("gil:on_pictures"),
        "batches of 256, first epoch": first,
        "batches of 256, later epochs": later,
    }
    readings = [
        Reading(f"Holding the GIL for each picture, in {setting}", ours, "microseconds", "µs")
        for setting, ours in settings.items()
    ]
    return Case("gil", ["imagenet"], readings=readings, most_rounds=3)


def _open() -> Case:
    ours = _ours("probes:opening", source=w.TEN_MILLION)
    readings = [
        Reading("Opening 10 million indexed records", ours, "seconds", "s"),
        Reading("Memory for each of 10 million open records", ours, "memory_bytes", "bytes"),
        Reading("Size of the index for each of 10 million records", ours, "disk_bytes", "bytes"),
    ]
    return Case("open", [w.TEN_MILLION], readings=readings)


def _scale() -> Case:
    much = _ours("ours:index_and_read", "10 million records", source=w.TEN_MILLION)
    little = _ours("ours:index_and_read", "1 million records", source=w.MILLION)
    race = Race("Indexing and reading 10 million records", much, [little])
    return Case("scale", [w.MILLION, w.TEN_MILLION], [race], most_rounds=3)


CASES = {
    case.name: case
    for case in [
        _train(),
        _evaluate(),
        _train_large(),
        _trivial_augment(),
        _dino_views(),
        _train_tar(),
        _train_parquet(),
        _joined_npy(),
        _rice_crops(),
        _fits("fits-rice-whole", "Whole Rice FITS images", "fits_rice", cropped=False),
        _fits("fits-float-crop", "Crops of plain float FITS", "fits_f32", cropped=True, in_summary=True),
        _fits("fits-float-whole", "Whole plain float FITS images", "fits_f32", cropped=False),
        _fits("fits-scaled-crop", "Crops of scaled int16 FITS", "fits_i16", cropped=True),
        _fits("fits-scaled-whole", "Whole scaled int16 FITS images", "fits_i16", cropped=False),
        _stamps(),
        _stitching(),
        _chunked("hdf5", "Crops of compressed HDF5", "h5py", in_summary=True),
        _chunked("zarr", "Crops of compressed Zarr", "zarr"),
        _volumes(),
        _small_records(),
        _index_records("small", "2 million small records", w.SMALL_RECORDS),
        _index_records("large", "1 GB of JPEG records", w.LARGE_RECORDS, in_summary=True),
        _index_tar(),
        _join_csv(),
        _export_records("small", "2 million small records", w.SMALL_RECORDS, w.RECORD_BATCH),
        _export_records("large", "1 GB of JPEG records", w.LARGE_RECORDS, 16),
        _export_rice(),
        _start(),
        _start_cold(),
        _memory(),
        _gil(),
        _open(),
        _scale(),
    ]
}
