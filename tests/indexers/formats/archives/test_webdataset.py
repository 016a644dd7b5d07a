"""WebDataset shards: their samples and fields, the kinds of tar, and damage."""

import functools
import http.server
import json
import tarfile

import numpy as np
import pytest
import webdataset

import gpudata as gd
from gpudata.datasets.files import opened_sources, seek_points_of
from indexers.index.idx import write_idx
from indexers.index.seek_points import coverage
from tests.makers.archives import fits_of, npy, picture, same_samples, samples, saved, tar_of, unpacked
from tests.makers.batches import dataset_of, noise, one_batch
from tests.makers.decoding import by_pillow
from tests.makers.learning import PICTURES
from tests.makers.web import fresh_process, serving  # noqa: F401


def opened(tmp_path, members, fields=None, **options):
    return gd.open(
        saved(tmp_path / "shard-0.tar", members if isinstance(members, bytes) else tar_of(members)), fields, **options
    )


def column(dataset, name):
    return [sample[name] for sample in dataset]


def test_what_the_webdataset_package_wrote_is_read(tmp_path):
    written = [
        {
            "__key__": f"part/{n}",
            "png": noise((9, 8, 3), seed=n),
            "right.jpg": picture(n),
            "npy": noise((5, 6), np.float32, n),
            "cls": n - 2,
            "txt": f"caption {n} é",
            "json": {"n": n},
            "mp3": bytes([n]) * n,
        }
        for n in range(5)
    ]
    with webdataset.ShardWriter(f"{tmp_path}/train-%04d.tar", maxcount=2, verbose=0) as writer:
        for sample in written:
            writer.write(sample)
    dataset = gd.open(f"{tmp_path}/train-{{0000..0002}}.tar")
    for found, given in zip(dataset, written, strict=True):
        expected = given | {"right.jpg": by_pillow(given["right.jpg"]), "json": json.dumps(given["json"])}
        np.testing.assert_equal(found, {name: value for name, value in expected.items() if name != "__key__"})
    assert dataset.fields["png"].shape == (9, 8, 3)
    assert dataset.paths()[2] == f"{tmp_path}/train-0001.tar/part/2"
    with pytest.raises(gd.DataError, match=r"train-0003.tar"):
        gd.open(f"{tmp_path}/train-{{0000..0003}}.tar")
    assert len(gd.open(f"{tmp_path}/train-{{0000,0002}}.tar")) == 3


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("prefix", ["", "./", "BM/" + "é" * 60 + "/" + "k" * 60])
def test_every_kind_of_tar_is_read(tmp_path, format, prefix):
    litter = {"README.txt": b"hello", "__MACOSX/._0001.jpg": b"\0", "._0002.jpg": b"\0", "LICENSE": b"", "empty": None}
    dataset = opened(tmp_path, tar_of(litter | samples(range(3), prefix), format))
    assert list(dataset.fields) == ["jpg", "cls", "json"]
    assert column(dataset, "cls") == [0, 1, 2]
    assert dataset.paths()[1] == f"{tmp_path}/shard-0.tar/{prefix.removeprefix('./')}0001"


def test_many_members_and_long_names_outgrow_the_tables(tmp_path, monkeypatch):
    from indexers.formats.webdataset import tar

    for name, value in {"_AT_ONCE": 4, "_NAME_ROOM": 600, "_READ_BYTES": 1024}.items():
        monkeypatch.setattr(tar, name, value)
    dataset = opened(tmp_path, samples(range(3)) | samples([3], "x" * 3000) | samples(range(4, 9)))
    assert column(dataset, "cls") == list(range(9))


def test_members_of_a_key_need_not_be_neighbours_and_a_key_may_come_again(tmp_path):
    assert column(opened(tmp_path, sorted(samples(range(4)).items(), key=lambda pair: pair[0][5:])), "cls") == [
        0,
        1,
        2,
        3,
    ]
    again = tar_of(samples([1, 2])) + tar_of(samples([1]))
    assert column(opened(tmp_path, again), "cls") == [1, 2, 1]
    with pytest.raises(gd.DataError, match=r"0001.cls: this name comes twice"):
        opened(tmp_path, [*samples([1]).items(), ("0001.cls", b"2")])


@pytest.mark.parametrize("text", [b"7\n", b" 007 ", b"-9223372036854775808", b"9223372036854775807"])
def test_integers(tmp_path, text):
    assert column(opened(tmp_path, {"a.cls": text, "a.txt": text}), "cls") == [int(text)]


@pytest.mark.parametrize("text", [b"cat", b"", b"1.5", b"1 2", b"-", b"9223372036854775808"])
def test_a_class_that_is_no_integer_is_named(tmp_path, text):
    members = samples(range(3)) | {"0001.cls": text}
    with pytest.raises(gd.DataError, match=r"shard-0.tar/0001.cls: this is no integer"):
        opened(tmp_path, members)
    assert column(opened(tmp_path, members, ["cls/bytes"]), "cls/bytes") == [b"0", text, b"2"]
    with pytest.warns(gd.DataWarning, match=r"0001.cls"):
        assert column(opened(tmp_path, members, on_error="skip"), "cls") == [0, 2]


def test_keys_of_json(tmp_path):
    documents = [
        {"n": 1, "score": 1, "id": "007", "boxes": [[1, 2, 3, 4]], "exif": {"ok": True}, "tags": ["a"]},
        {"n": 2, "score": 0.5, "id": 8, "boxes": [], "exif": {"ok": False}, "tags": ["b"], "rare": 3},
    ]
    members = {f"{n}.json": json.dumps(one).encode() for n, one in enumerate(documents)}
    names = {name: f"json/{name}" for name in ("n", "score", "id", "boxes", "exif/ok", "tags")}
    dataset = opened(tmp_path, members, names | {"rare": gd.Value("json/rare", default=-1)})
    expected = {
        "n": 2,
        "score": 0.5,
        "id": "8",
        "boxes": np.empty((0, 4)),
        "exif/ok": False,
        "tags": '["b"]',
        "rare": 3,
    }
    np.testing.assert_equal(dataset[1], expected)
    assert (dataset[0]["id"], dataset[0]["rare"], dataset.fields["n"].dtype) == ("007", -1, np.int64)
    assert len(opened(tmp_path, members).where("`json/score` > 0.7")) == 1
    with pytest.raises(ValueError, match="json/absent"):
        opened(tmp_path, members, ["json/absent"])
    with pytest.raises(gd.DataError, match=r"2.json: it is no valid JSON"):
        opened(tmp_path, members | {"2.json": b"{"}, ["json/n"])


def test_a_missing_member_shifts_nothing(tmp_path):
    members = samples(range(4)) | {"0002.png": picture(2, "PNG"), "0001.npy": npy(np.arange(3))}
    del members["0002.jpg"], members["0001.cls"]
    dataset = opened(tmp_path, members)
    assert column(dataset, "cls") == [0, None, 2, 3]
    assert [value is None for value in column(dataset, "npy")] == [True, False, True, True]
    with pytest.raises(gd.DataError, match=r'shard-0.tar/0002: .* missing.*"jpg;png"'):
        one_batch(dataset.select(["jpg"]))
    batch = one_batch(opened(tmp_path, members, {"x": "jpg;png", "y": gd.Value("cls", default=-1)}), layout="NHWC")
    assert np.array_equal(batch["x"][2:], [by_pillow(members["0002.png"]), by_pillow(members["0003.jpg"])])
    assert batch["y"].tolist() == [0, -1, 2, 3]


def test_arrays_are_what_their_files_would_be(tmp_path):
    frames = [noise((64, 700), np.int16, seed) for seed in range(3)]
    members = {f"{n}.fits": fits_of(frame, rice=n > 0, EXPTIME=n) for n, frame in enumerate(frames)}
    both = members | {f"{n}.npy": npy(frame) for n, frame in enumerate(frames)}
    dataset = opened(tmp_path, both, {"data": "fits", "t": "header/EXPTIME"}, seek_points=True)
    folder = gd.open(unpacked(tmp_path / "plain", members), {"data": "data", "t": "header/EXPTIME"})
    same_samples(dataset, folder)
    assert [one.cut for one in coverage(seek_points_of(dataset)[0])] == [2]
    crops = one_batch(folder, [gd.RandomCrop(16)])["data"]
    assert np.array_equal(one_batch(dataset, [gd.RandomCrop(16)])["data"], crops)
    assert np.array_equal(one_batch(opened(tmp_path, both, {"data": "npy"}), [gd.RandomCrop(16)])["data"], crops)


def test_seek_points_are_found_for_pictures(tmp_path):
    dataset = opened(tmp_path, {f"{n}.jpg": data for n, data in enumerate(PICTURES)}, seek_points=True)
    crops = one_batch(dataset, [gd.CenterCrop(24)])["jpg"]
    assert seek_points_of(dataset)[0].tally.cut == len(PICTURES)
    assert np.array_equal(crops, one_batch(dataset_of(list(map(by_pillow, PICTURES))), [gd.CenterCrop(24)])["image"])


def test_ranks_and_resuming_over_a_url(tmp_path):
    for shard in range(2):
        saved(tmp_path / f"data-{shard}.tar", tar_of(samples(range(4 * shard, 4 * shard + 4))))
    with serving(functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)) as host:
        remote = gd.open(f"http://{host}/data-{{0..1}}.tar", ["jpg", "cls"])
        same_samples(remote, gd.open(tmp_path, ["jpg", "cls"]))
        seen = []
        for rank in range(2):
            with gd.Loader(remote, batch_size=2, shuffle=True, shard=(rank, 2), threads=1) as loader:
                seen += next(iter(loader))["cls"].tolist()
                state = loader.state_dict()
            with gd.Loader(remote, batch_size=2, shuffle=True, shard=(rank, 2), threads=1) as loader:
                loader.load_state_dict(state)
                seen += [label for batch in loader for label in batch["cls"].tolist()]
    assert sorted(seen) == list(range(8))


def damaged_tars():
    whole = tar_of(samples(range(4)))
    at = whole.index(b"0002.jpg")
    return [
        (whole[: at + 600], "member '0002.jpg': the archive is cut short", [0, 1]),
        (whole[: whole.index(b"0002.cls")], "after member '0002.jpg': the archive is cut short", [0, 1]),
        (whole[: at + 3] + b"X" + whole[at + 4 :], f"header at byte {at:,} is damaged", [0, 1, 3]),
        (whole[:at] + bytes(512) + whole[at + 512 :], "after member '0001.json': .* zeros", [0, 1, 3]),
        (whole[:at] + bytes(10**5), "zeros", [0, 1]),
    ]


@pytest.mark.parametrize(("data", "message", "left"), damaged_tars(), ids=range(5))
def test_damage_is_named_or_skipped(tmp_path, data, message, left):
    with pytest.raises(gd.DataError, match=f"shard-0.tar.*{message}"):
        opened(tmp_path, data)
    with pytest.warns(gd.DataWarning, match="left out"):
        assert column(opened(tmp_path, data, on_error="skip"), "cls") == left


def test_a_header_may_not_claim_more_than_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDATA_MAX_HEADER_BYTES", "2000")
    with pytest.raises(gd.DataError, match=r"over the limit of 2,000.*GPUDATA_MAX_HEADER_BYTES"):
        opened(tmp_path, samples([0], "x" * 3000))


def test_an_empty_shard_and_the_tables_of_img2dataset_do_no_harm(tmp_path):
    unpacked(tmp_path, {"00000.tar": tar_of(samples([1])), "00001.tar": tar_of({}), "00000.parquet": b"PAR1"})
    assert column(gd.open(tmp_path), "cls") == [1]


def test_the_idx_file_is_that_of_wds2idx(tmp_path):
    dataset = opened(tmp_path, {"./a.JPG": picture(0), "./a.cls": b"1", "./.b": b"", "./d/b.x.bin": b"hey"})
    (path,) = write_idx(opened_sources(dataset)[0], tmp_path / "idx")
    with tarfile.open(tmp_path / "shard-0.tar") as archive:
        a, label, _, b = (f"{info.offset_data} {info.size} {info.name}" for info in archive)
    with open(path) as file:
        assert file.read() == f"v1.2 2\nJPG {a} cls {label}\nx.bin {b}\n"
