"""A zip or tar of folders gives what the unpacked folder does."""

import gzip
import pickle
import tarfile
import zipfile
from functools import partial

import numpy as np
import pytest

import gpudata as gd
from gpudata.inspecting.health import health
from tests.makers.archives import fits_of, link, npy, picture, same_samples, saved, tar_of, unpacked, zip_of
from tests.makers.batches import noise, one_batch
from tests.makers.decoding import encode
from tests.makers.learning import PICTURES, used_in_run

PACKERS = {
    "stored.zip": partial(zip_of, method=zipfile.ZIP_STORED),
    "deflated.zip": partial(zip_of, zip64=True),
    "bzip2.zip": partial(zip_of, method=zipfile.ZIP_BZIP2),
    "pax.tar": tar_of,
    "dotted.tar": lambda members: tar_of({f"./{name}": data for name, data in members.items()}, tarfile.GNU_FORMAT),
    "packed.tar.gz": partial(tar_of, mode="w:gz"),
}
PETS = {
    "pets/dog/2.jpg": picture(0),
    "pets/dog/10.png": picture(1, "PNG", (30, 28)),
    f"pets/cät/{'long' * 30}.bmp": picture(2, "BMP"),
    "pets/cät/cat.0.jpg": picture(3),
    "pets/cät/.hidden.jpg": picture(4),
    "pets/bird": None,
    "pets/README.txt": b"pets",
    "__MACOSX/pets/dog/._2.jpg": b"\0\5\x16\7",
}
FRAMES = [noise((40, 50), np.int16, seed) for seed in range(3)]
FOLDERS = {
    "pictures": PETS,
    "npy": {f"{number}.npy": npy(frame) for number, frame in enumerate(FRAMES)},
    "fits": {
        "sun/aia.2011.02.15.fits": fits_of(FRAMES[0], EXPTIME=1.5),
        "sun/aia.2011.02.16.fits": fits_of(FRAMES[1], rice=True, EXPTIME=2.5),
        "sun/aia.2011.02.17.fits.gz": gzip.compress(fits_of(FRAMES[2], EXPTIME=3.5)),
    },
}


@pytest.mark.parametrize("kind", FOLDERS)
@pytest.mark.parametrize("name", PACKERS)
def test_an_archive_gives_what_its_folder_does(tmp_path, name, kind):
    folder, archive = unpacked(tmp_path / "plain", FOLDERS[kind]), saved(tmp_path / name, PACKERS[name](FOLDERS[kind]))
    fields = ["data", "header/EXPTIME"] if kind == "fits" else None
    expected, found = gd.open(folder, fields), gd.open(archive, fields)
    same_samples(found, expected)
    assert list(found.paths()) == [path.replace(str(folder), str(archive)) for path in expected.paths()]
    again, ops = pickle.loads(pickle.dumps(gd.open(archive, fields))), [gd.RandomCrop(16), gd.RandomHorizontalFlip()]
    np.testing.assert_equal(one_batch(again, ops, shuffle=True), one_batch(expected, ops, shuffle=True))


@pytest.mark.parametrize(
    ("name", "members", "options", "fields"),
    [
        ("a.tar", "1.jpg 1.txt 2.jpg 2.txt", {}, "jpg txt"),
        ("a.tar", "a/1.jpg a/1.txt b/2.jpg b/2.txt", {}, "jpg txt"),
        ("a.tar", "a/1.jpg a/1.txt b/2.jpg b/2.txt", {"fields": ["image", "label"]}, "image label"),
        ("a.tar", "a/1.jpg a/1.txt b/2.jpg b/2.txt", {"classes": ["a", "b"]}, "image label"),
        ("a.tar", "a/1.jpg a/1.xml b/2.jpg b/2.xml", {}, "image label"),
        ("a.tar", "cat.0.jpg cat.1.jpg dog.0.jpg dog.1.jpg", {}, "image"),
        ("a.tar", "1.jpg 2.jpg", {}, "image"),
        ("a.tar", "1.jpg 2.jpg", {"fields": ["jpg"]}, "jpg"),
        ("a-0.tar", "1.jpg 2.jpg", {}, "jpg"),
        ("a-0.zip", "1.jpg 1.txt 2.jpg 2.txt", {}, "image"),
    ],
)
def test_shards_are_told_from_folders(tmp_path, name, members, options, fields):
    contents = {member: picture(0) if member.endswith("jpg") else b"text" for member in members.split()}
    archive = saved(tmp_path / name, (zip_of if name.endswith("zip") else tar_of)(contents))
    assert list(gd.open(archive, **options).fields) == fields.split()


def test_classes_include_empty_folders(tmp_path):
    assert gd.open(saved(tmp_path / "a.zip", zip_of(PETS))).fields["label"].classes == ("bird", "cät", "dog")


@pytest.mark.parametrize("name", ["stored.zip", "deflated.zip", "pax.tar"])
def test_parts_of_large_members_are_read(tmp_path, name):
    cube, photo = noise((40, 200, 200), np.uint8), noise((700, 700, 3))
    archive = saved(tmp_path / name, PACKERS[name]({"a/cube.npy": npy(cube), "b/map.tif": encode(photo, "TIFF")}))
    rows = gd.open(archive / "a", rows=True)
    assert np.array_equal(one_batch(rows[::-1], [gd.CenterCrop(8)])["data"], cube[::-1, 96:104, 96:104])
    crop = one_batch(gd.open(archive / "**/*.tif"), [gd.CenterCrop(8)], layout="NHWC")["image"]
    assert np.array_equal(crop[0], photo[346:354, 346:354])
    with pytest.raises(gd.DataError, match=r"mixes formats.*glob in the archive"):
        gd.open(archive)


@pytest.mark.parametrize("name", ["deflated.zip", "pax.tar"])
def test_seek_points_are_learnt_for_members(tmp_path, name):
    archive = saved(tmp_path / name, PACKERS[name]({f"a/{n:02}.jpg": data for n, data in enumerate(PICTURES)}))
    assert used_in_run(archive) == 0
    assert used_in_run(archive) == len(PICTURES)


def test_archives_unpack_into_one_folder_unless_their_names_are_classes(tmp_path):
    for part in (1, 2):
        saved(tmp_path / f"parts/part{part}.zip", zip_of({f"{name}/{part}.jpg": picture(part) for name in "ab"}))
        saved(tmp_path / f"synsets/n0{part}.tar", tar_of({f"n0{part}_7.JPEG": picture(part)}))
    assert [sample["label"] for sample in gd.open(tmp_path / "parts")] == [0, 1, 0, 1]
    assert gd.open(tmp_path / "synsets").fields["label"].classes == ("n01", "n02")


def test_links_stand_for_their_targets_and_a_later_member_replaces_its_namesake(tmp_path):
    members = [("a/1.jpg", picture(0)), ("a/1.jpg", picture(1)), link("a/2.jpg", "1.jpg")]
    members += [link("b/3.jpg", "a/1.jpg", tarfile.LNKTYPE), link("b/4.jpg", "../a/2.jpg")]
    plain = dict.fromkeys(["a/1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg"], picture(1))
    same_samples(gd.open(saved(tmp_path / "a.tar", tar_of(members))), gd.open(unpacked(tmp_path / "plain", plain)))
    outside = saved(tmp_path / "outside.jpg", picture(2))
    with pytest.raises(gd.DataError, match=r"b.tar/b/5.jpg: this link .* leads to no file in the archive"):
        gd.open(saved(tmp_path / "b.tar", tar_of([*members, link("b/5.jpg", str(outside))])))


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_no_name_leads_an_export_out_of_its_folder(tmp_path, pack):
    members = {
        "../../up.npy": npy(FRAMES[0]),
        f"{tmp_path}/absolute.npy": npy(FRAMES[1]),
        "a/../../b.npy": npy(FRAMES[2]),
    }
    archive = saved(tmp_path / "deep/er" / ("a.tar" if pack is tar_of else "a.zip"), pack(members))
    gd.export(archive, out := tmp_path / "deep/er/out", to="npy")
    assert (
        len([path for path in tmp_path.rglob("*.npy") if out in path.parents])
        == len(list(tmp_path.rglob("*.npy")))
        == 3
    )


def test_a_zip_of_another_name_is_read_alone_and_passed_over_among_data(tmp_path):
    model = saved(tmp_path / "model.bin", zip_of(PETS))
    assert len(gd.open(model)) == 4
    saved(tmp_path / "a.npy", npy(FRAMES[0]))
    with pytest.warns(gd.DataWarning, match=f"{model.name}: passed over"):
        assert len(gd.open(tmp_path)) == 1


def test_an_archive_beside_its_unpacked_files_is_passed_over(tmp_path):
    saved(unpacked(tmp_path, PETS) / "pets.zip", zip_of(PETS))
    with pytest.warns(gd.DataWarning, match=r"pets.zip: passed over"):
        assert len(gd.open(tmp_path)) == 4


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("name", ["x.bmp", "x.npy"])
def test_a_changed_byte_in_a_zip_is_found(tmp_path, method, name):
    pixels = noise((200, 200, 3))
    data = bytearray(zip_of({name: npy(pixels) if name == "x.npy" else encode(pixels, "BMP")}, method))
    data[-1000] ^= 1
    dataset = gd.open(saved(tmp_path / "a.zip", data))
    for _ in range(2):
        with pytest.raises(gd.DataError, match=f"a.zip/{name}: it is damaged: its CRC"):
            one_batch(dataset)
    assert len(health(dataset)["damage"]) == 1


def test_a_damaged_member_is_named_or_skipped(tmp_path):
    archive = saved(tmp_path / "a.zip", zip_of(PETS | {"pets/dog/3.jpg": picture(5)[:30], "pets/dog/4.jpg": b""}))
    with pytest.raises(gd.DataError, match=r"a.zip/pets/dog/3.jpg: the JPEG is truncated"):
        gd.open(archive)
    with pytest.warns(gd.DataWarning, match="left out"):
        assert len(gd.open(archive, on_error="skip")) == 4
    assert len(gd.open(archive / "pets/cät")) == 2


def test_zips_that_cannot_be_read_say_why(tmp_path):
    whole = zip_of({"a/1.jpg": picture(0), "a/2.jpg": picture(1)})
    start = whole.index(b"PK\1\2")
    huge = whole[: start + 24] + b"\xf0\xff\xff\xff" + whole[start + 28 :]
    for data, message in [
        (whole[: start - 50], "member 'a/2.jpg': the zip archive is cut short"),
        (whole[: start + 8] + b"\1" + whole[start + 9 :], "1.jpg: it is encrypted"),
        (zip_of({"a.npz": whole, "b": bytes(99)}, zipfile.ZIP_STORED)[:-150], "cut short or damaged"),
        (huge, "1.jpg: .* cannot hold the 4,294,967,280"),
        (zip_of({"a/1.jpg": picture(0)}, zipfile.ZIP_LZMA), "compressed with lzma"),
        (zip_of({"a/inner.zip": whole}), "inner.zip: this is an archive inside another"),
        (zip_of({"zarr.json": b"{}", "c/0": b"1"}), "(?i)zarr store"),
        (zip_of({"notes.txt": b"."}), "no data files"),
    ]:
        with pytest.raises(gd.DataError, match=message):
            gd.open(saved(tmp_path / f"{len(message)}.zip", data))
