"""A conversion keeps everything, or stops, or says what it was asked to lose."""

import io
import tracemalloc

import numpy as np
import pytest
from astropy.io import fits
from PIL import Image, ImageCms

import gpudata as gd
from gpudata.exporting.origins import Origins
from tests.makers.batches import noise
from tests.makers.exports import assert_same, frames, picture
from tests.makers.tfrecord import example, sequence_example, write_shard

ARRAYS = [{"to": "npy"}, {"to": "npy", "stack": True, "shard_size": 3}, {"to": "tfrecord", "decoded": True}]
FITS = [{"to": "fits"}, {"to": "fits", "compress": "rice"}]


def column(source, name):
    return [sample[name] for sample in gd.open(source, [name])]


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    """Records of which one, that the index does not look at, has three more features."""
    common = {"blob": bytes(20_000), "n": 0}
    payloads = [example(common)] * 2000
    payloads[1003] = sequence_example(common | {"weight": 5, "note": b"odd"}, {"steps": [[1, 2], [3, 4]]})
    dataset = gd.open(write_shard(tmp_path_factory.mktemp("rare") / "shard", payloads))
    assert list(dataset.fields) == ["blob", "n"]
    return dataset[1000:1005]


@pytest.mark.parametrize("options", ARRAYS)
def test_rare_features_are_kept_from_export_to_export(tmp_path, rare, options):
    source = rare
    for out, choice in [(tmp_path / "a", options), (tmp_path / "b", ARRAYS[2]), (tmp_path / "c", ARRAYS[1])]:
        summary = gd.export(source, out, verify=True, **choice)
        assert (summary.lossy, summary.further) == ((), ("note", "steps", "weight"))
        assert_same(source := gd.open(out), rare)
        assert column(out, "weight") == [None, None, None, 5, None]
        assert column(out, "note")[3] == b"odd"
        assert column(out, "steps")[3].tolist() == [[1, 2], [3, 4]]


def test_rare_features_of_a_join_keep_the_name_of_their_part(tmp_path, rare):
    gd.export(gd.join({"a": rare[::-1], "b": rare}, on="position"), tmp_path, to="tfrecord")
    assert (column(tmp_path, "a/weight").index(5), column(tmp_path, "b/weight").index(5)) == (1, 3)


def test_what_a_choice_or_an_op_gives_up_is_listed(tmp_path, rare):
    for number, (dataset, ops, words, further) in enumerate(
        [
            (rare.select(["n"]), [], ["not chosen: blob", "weight, which is not among", "note", "steps"], ()),
            (rare, [gd.Map(lambda sample, rng: {"n": sample["n"]})], ["renamed: blob", "weight", "note"], ()),
            (rare, [gd.Map(lambda sample, rng: sample)], ["note, which cannot follow", "steps"], ("weight",)),
        ]
    ):
        summary = gd.export(dataset, tmp_path / str(number), ops, to="tfrecord")
        assert all(word in "; ".join(summary.lossy) for word in words), summary.lossy
        assert summary.further == further
    assert gd.export(rare.select({"a": "blob", "b": "n"})[:2], tmp_path / "renamed", to="npy").lossy == ()


def test_rare_features_of_windows_are_listed(tmp_path, rare):
    assert (
        "weight, which is not among the chosen fields"
        in gd.export(gd.windows(rare, 2).select(["n"]), tmp_path, to="npy").lossy
    )


def test_members_that_were_left_out_are_listed(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((5, 2)), mean=np.zeros(2), info=np.array({}))
    with pytest.warns(gd.DataWarning, match="members left out"):
        dataset = gd.open(tmp_path / "a.npz", rows=True)
    assert gd.export(dataset, tmp_path / "out", to="npy").lossy == ("info, mean, which the source was opened without",)


def test_samples_that_a_join_drops_are_listed(tmp_path):
    with pytest.warns(gd.DataWarning, match="dropped"):
        joined = gd.join({"a": frames(tmp_path / "a", 3), "b": frames(tmp_path / "b", 1)}, missing="drop")
    (loss,) = gd.export(joined, tmp_path / "out", to="fits").lossy
    assert loss == "2 of the samples of 'a', for which the join has no partner"


def with_errors(folder, table=False):
    folder.mkdir()
    for number in range(4):
        science, errors = noise((6, 40), np.int16, number), noise((6, 40), np.float32, number)
        hdus = [fits.PrimaryHDU(), fits.ImageHDU(science, name="SCI"), fits.CompImageHDU(science // 2, name="DQ")]
        hdus.append(fits.ImageHDU(errors, fits.Header({"BUNIT": "ADU"}), name="ERR"))
        if table:
            hdus.append(fits.BinTableHDU.from_columns([fits.Column("x", "J", array=[number])], name="STARS"))
        fits.HDUList(hdus).writeto(folder / f"{number}.fits", checksum=True)
    return gd.open(folder)


@pytest.mark.parametrize("options", ARRAYS + FITS)
def test_further_fits_images_are_kept_from_export_to_export(tmp_path, options):
    source = dataset = with_errors(tmp_path / "in")
    for out, choice in [(tmp_path / "a", options), (tmp_path / "b", FITS[0]), (tmp_path / "c", ARRAYS[0])]:
        assert gd.export(source, out, verify=True, **choice).lossy == ()
        assert_same(source := gd.open(out), dataset)
        for name in ("hdu/ERR", "hdu/DQ"):
            np.testing.assert_array_equal(column(out, name), column(tmp_path / "in", name), strict=True)


@pytest.mark.parametrize("options", FITS)
def test_a_fits_file_keeps_its_other_hdus_as_they_are(tmp_path, options):
    assert gd.export(with_errors(tmp_path / "in", table=True), tmp_path / "out", **options).lossy == ()
    with fits.open(tmp_path / "out/2.fits", checksum=True) as hdus:
        hdus.verify("exception")
        assert [hdu.name for hdu in hdus][-4:] == ["SCI", "DQ", "ERR", "STARS"]
        assert (hdus["ERR"].header["BUNIT"], hdus["STARS"].data["x"].tolist()) == ("ADU", [2])


@pytest.mark.parametrize("to", ["npy", "fits"])
def test_a_further_image_may_be_rare_or_unlike_those_of_other_files(tmp_path, to):
    odd = {1: np.eye(2, dtype="f4"), 2: np.eye(2, dtype="f4"), 3: np.ones((3, 2, 2), "f4")}
    for number in range(4):
        further = [fits.ImageHDU(odd[number], name="ERR")] if number in odd else []
        further.append(fits.ImageHDU(np.eye(2, dtype="i2" if number else "u1"), name="DQ"))
        fits.HDUList([fits.PrimaryHDU(np.ones((2, 2))), *further]).writeto(tmp_path / f"{number}.fits")
    source = gd.open(f"{tmp_path}/*.fits")
    assert gd.export(source.cache(), tmp_path / "o/all", to=to).lossy == ()
    if to == "fits":
        np.testing.assert_array_equal(fits.getdata(tmp_path / "o/all/3.fits", "ERR"), odd[3])
        return
    kept = gd.open(tmp_path / "o/all", "hdu/ERR")
    assert (kept[0]["hdu/ERR"], kept[1]["hdu/ERR"].tolist()) == (None, odd[1].tolist())
    np.testing.assert_array_equal(kept[3]["hdu/ERR"], odd[3])
    summary = gd.export(gd.windows(source, 2), tmp_path / "o/windows", to=to)
    assert "hdu/ERR, in which the frames of a window differ" in summary.lossy
    assert gd.open(tmp_path / "o/windows", "hdu/ERR")[1]["hdu/ERR"].shape == (2, 2, 2)


def test_hdus_that_are_given_up_are_listed(tmp_path):
    whole = with_errors(tmp_path / "in", table=True)
    for number, (dataset, ops, to, words) in enumerate(
        [
            (gd.open(tmp_path / "in", hdu="SCI"), [], "fits", "not chosen: hdu/DQ, hdu/ERR, hdu/STARS"),
            (gd.open(tmp_path / "in", ["data", "hdu/ERR"]), [], "fits", "not chosen: hdu/DQ, hdu/STARS"),
            (whole, [gd.CenterCrop(4)], "fits", "hdu/DQ, hdu/ERR, hdu/STARS, which cannot follow the ops"),
            (whole, [], "npy", "hdu/STARS: only whole FITS files keep"),
        ]
    ):
        (loss,) = gd.export(dataset, tmp_path / str(number), ops, to=to).lossy
        assert words in loss


@pytest.mark.parametrize(
    ("ops", "unit"),
    [
        ([gd.Resize(6)], "DN"),
        ([gd.Map(lambda sample, _: sample)], "DN"),
        ([gd.Normalize(1, 2)], None),
        ([gd.Normalize(1, 2), gd.Map(lambda sample, _: sample)], None),
        ([gd.Normalize(1, 2), gd.MapBatch(lambda batch: batch)], None),
        ([gd.Views({"data": (2, [gd.Normalize(1, 2)])})], None),
        ([gd.Cast("float32"), gd.RandomInvert(1)], None),
        ([gd.RandomApply([gd.Map(lambda sample, _: sample)], 1)], "DN"),
        ([gd.RandomApply([gd.Normalize(1, 2), gd.Map(lambda sample, _: sample)], 1)], None),
        ([gd.RandomChoice([[gd.Normalize(1, 2), gd.MapBatch(lambda batch: batch)]])], None),
        ([gd.Views({"data": (2, [gd.Normalize(1, 2), gd.Map(lambda sample, _: sample)])})], None),
        ([gd.Views({"data": (2, [gd.Normalize(1, 2)])}), gd.Map(lambda sample, _: sample), gd.Resize(6)], None),
    ],
)
def test_a_unit_goes_with_the_values_that_were_in_it(tmp_path, ops, unit):
    gd.export(frames(tmp_path / "in", BUNIT="DN"), tmp_path / "out", ops, to="fits")
    assert fits.getheader(tmp_path / "out/sun-0.fits").get("BUNIT") == unit


def flip_a_bit(path, hdu):
    with fits.open(path) as hdus:
        start = hdus[hdu].fileinfo()["datLoc"]
    damaged = bytearray(path.read_bytes())
    damaged[start + 1] ^= 1
    path.write_bytes(damaged)


WAYS_TO_READ = {
    "whole": lambda folder: (gd.open(folder), []),
    "crop": lambda folder: (gd.open(folder), [gd.CenterCrop(2)]),
    "rows": lambda folder: (gd.open(folder, rows=True), []),
    "windows": lambda folder: (gd.windows(gd.open(folder), 3), [gd.CenterCrop(2)]),
    "join": lambda folder: (gd.join({"a": gd.open(folder), "b": gd.open(folder)}), [gd.CenterCrop(2)]),
}


@pytest.mark.parametrize("way", WAYS_TO_READ)
def test_an_image_that_fails_its_datasum_stops_an_export(tmp_path, monkeypatch, way):
    monkeypatch.setenv("GPUDATA_IGNORE_DATASUM", "1")
    frames(tmp_path / "in")
    flip_a_bit(tmp_path / "in/sun-1.fits", 0)
    dataset, ops = WAYS_TO_READ[way](tmp_path / "in")
    with pytest.raises(gd.DataError, match=r"sun-1\.fits.*DATASUM"):
        gd.export(dataset, tmp_path / "out", ops, to="fits")


@pytest.mark.parametrize("to", ["fits", "npy"])
def test_a_further_image_that_fails_its_datasum_is_damage(tmp_path, to):
    with_errors(tmp_path / "in")
    flip_a_bit(tmp_path / "in/1.fits", "ERR")
    with pytest.warns(gd.DataWarning, match="DATASUM"):
        summary = gd.export(tmp_path / "in", tmp_path / "out", to=to, on_error="skip")
    assert (summary.samples, summary.skipped) == (3, 1)
    assert "1.fits" in summary.left_out[0]


def translucent(folder):
    """One picture has alpha; one has an alpha channel that hides nothing; one has none."""
    folder.mkdir()
    pixels = noise((3, 8, 12, 4))
    pixels[1, ..., 3] = 255
    for number, one in enumerate([pixels[0], pixels[1], pixels[2, ..., :3]]):
        (folder / f"{number}.png").write_bytes(picture(one, "PNG"))
    return gd.open(folder), pixels[0, ..., 3]


@pytest.mark.parametrize("options", [*ARRAYS, FITS[0], {"to": "images", "quality": 90}])
def test_alpha_is_kept_apart_where_the_pixels_have_no_room_for_it(tmp_path, options):
    dataset, alpha = translucent(tmp_path / "in")
    summary = gd.export(dataset, tmp_path / "out", verify=True, **options)
    assert "image: alpha is not among its channels, and is kept apart as image/alpha" in summary.lossy
    first, *others = column(tmp_path / "out", "image/alpha")
    assert (first.tolist(), others) == (alpha.tolist(), [None, None])
    assert gd.export(dataset[1:], tmp_path / "opaque", **options).further == ()


def test_a_cache_of_decoded_pictures_hides_no_alpha(tmp_path):
    dataset, alpha = translucent(tmp_path / "in")
    gd.export(dataset.cache(decoded=True), tmp_path / "out", to="npy")
    assert column(tmp_path / "out", "image/alpha")[0].tolist() == alpha.tolist()


def test_alpha_shrinks_with_its_picture_and_is_listed_after_ops(tmp_path):
    dataset, alpha = translucent(tmp_path / "in")
    assert len(gd.export(dataset, tmp_path / "small", to="images", max_side=6, verify=True).lossy) == 1
    with Image.open(tmp_path / "small/0.png") as small:
        assert small.getchannel("A") == Image.fromarray(alpha).resize((6, 4), Image.Resampling.BILINEAR)
    for number, op in enumerate([gd.CenterCrop(4), gd.Map(lambda sample, rng: {"image": sample["image"] // 2})]):
        summary = gd.export(dataset, tmp_path / str(number), [op], to="images")
        assert summary.lossy == ("image: alpha, which cannot follow the ops",)


def portrait(folder):
    folder.mkdir()
    (exif := Image.Exif())[274] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    (folder / "a.jpg").write_bytes(picture(noise((20, 40, 3)), exif=exif, icc_profile=profile))
    return folder, profile


@pytest.mark.parametrize("to", ["images", "tfrecord"])
@pytest.mark.parametrize("quality", [None, 80])
@pytest.mark.parametrize("exif", [False, True])
def test_a_photo_stays_upright_and_keeps_its_colours(tmp_path, to, quality, exif):
    source, profile = portrait(tmp_path / "in")
    dataset = gd.open(source, {"image": gd.Image(exif=exif)})
    gd.export(dataset, tmp_path / "out", to=to, max_side=20, quality=quality, verify=True)
    assert gd.open(tmp_path / "out", {"image": gd.Image(exif=True)})[0]["image"].shape == (20, 10, 3)
    if to == "images":
        with Image.open(next((tmp_path / "out").glob("a.*"))) as written:
            assert written.info["icc_profile"] == profile


def test_decoded_pixels_have_their_orientation_and_profile_beside_them(tmp_path):
    source, profile = portrait(tmp_path / "in")
    (loss,) = gd.export(source, out := tmp_path / "out", to="npy").lossy
    assert "orientation is not applied" in loss
    assert (column(out, "image/orientation"), column(out, "image/profile")) == ([6], [profile])


def test_further_frames_are_copied_or_listed(tmp_path):
    first, second = (Image.fromarray(noise((4, 4, 3), seed=seed)) for seed in range(2))
    first.save(stream := io.BytesIO(), "GIF", save_all=True, append_images=[second])
    (tmp_path / "a.gif").write_bytes(stream.getvalue())
    assert gd.export(tmp_path / "a.gif", tmp_path / "copy", to="images").lossy == ()
    assert "image: further frames" in gd.export(tmp_path / "a.gif", tmp_path / "pixels", to="npy").lossy


MINUTES = [0, 12, 24, 36, 300, 312, 324, 336]


def series(folder, kind):
    """Eight frames, of which the fifth does not follow the fourth."""
    for number, minute in enumerate(MINUTES):
        frame, clock = np.full((2, 2), number, "f4"), f"{minute // 60:02}:{minute % 60:02}:00"
        (place := folder / str(number // 4) if kind == "folders" else folder).mkdir(parents=True, exist_ok=True)
        if kind == "headers":
            fits.writeto(place / f"{7 - number}.fits", frame, fits.Header({"DATE-OBS": f"2014-01-01T{clock}"}))
        elif kind == "names":
            np.save(place / f"20140101T{clock.replace(':', '')}", frame)
        elif kind == "folders":
            np.save(place / str(number), frame)
        elif number % 4 == 0:
            fits.writeto(place / f"{number}.fits", np.stack([frame + step for step in range(4)]))
    return gd.open(folder, ["data"], rows=kind == "cubes")


def windows(dataset):
    return [window["data"][:, 0, 0].tolist() for window in gd.windows(dataset, 3)]


@pytest.mark.parametrize("options", ARRAYS)
@pytest.mark.parametrize("kind", ["headers", "names", "folders", "cubes"])
def test_an_export_has_the_windows_of_its_source(tmp_path, kind, options):
    source = series(tmp_path / "in", kind)
    for out in (tmp_path / "a", tmp_path / "b"):
        gd.export(source, out, **options)
        source = gd.open(out)
        assert windows(source) == [[0, 1, 2], [1, 2, 3], [4, 5, 6], [5, 6, 7]]


def test_a_shuffled_export_has_the_windows_of_its_source_or_none(tmp_path, monkeypatch):
    source, options = series(tmp_path / "in", "cubes"), {"to": "npy", "stack": True, "shuffle": True}
    gd.export(source, tmp_path / "few", **options)
    assert windows(gd.open(tmp_path / "few")) == windows(source)
    monkeypatch.setattr("gpudata.exporting.origins._MOST_SHUFFLED", 7)
    gd.export(source, tmp_path / "many", **options)
    with pytest.raises(ValueError, match="no window of 3 fits"):
        windows(gd.open(tmp_path / "many"))


@pytest.mark.parametrize("is_joined", [False, True])
def test_windows_do_not_depend_on_how_many_places_are_found_at_once(tmp_path, monkeypatch, is_joined):
    monkeypatch.setattr("gpudata.exporting.origins._PLACES_AT_ONCE", 3)
    source = series(tmp_path / "in", "cubes")
    if is_joined:
        source = gd.join({"a": source, "b": source}, on="position")
    gd.export(source, tmp_path / "out", to="tfrecord", shard_size=5)
    name = "a" if is_joined else "data"
    found = [window[name][:, 0, 0].tolist() for window in gd.windows(gd.open(tmp_path / "out"), 3)]
    assert found == [[0, 1, 2], [1, 2, 3], [4, 5, 6], [5, 6, 7]]


def test_the_origins_of_records_take_no_memory_for_each_one():
    dataset = gd.arrays({"n": np.zeros(4_000_000, np.uint8)})
    tracemalloc.start()
    try:
        Origins.of(dataset, shuffle=False)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(dataset)
    finally:
        tracemalloc.stop()


def test_times_outlast_a_shuffle_and_a_gap_that_a_filter_made(tmp_path):
    source = series(tmp_path / "in", "names")[[0, 1, 2, 4, 5, 7]]
    gd.export(source, tmp_path / "out", to="tfrecord", shard_size=2, shuffle=True)
    assert windows(exported := gd.open(tmp_path / "out")) == [[0, 1, 2]]
    assert list(map(len, exported.split(by="time", at="2014-01-01T05:05"))) == [4, 2]


@pytest.mark.parametrize(("planes", "kept"), [(1, True), (2, False)])
def test_a_plane_has_none_of_its_cubes_statistics(tmp_path, planes, kept):
    fits.writeto(tmp_path / "a.fits", np.ones((planes, 4, 4), np.float32), fits.Header({"DATAMEAN": 1.0, "BUNIT": "K"}))
    gd.export(gd.open(tmp_path / "a.fits", rows=True), tmp_path / "out", to="fits")
    header = fits.getheader(gd.open(tmp_path / "out").paths()[0])
    assert ("DATAMEAN" in header, header["BUNIT"]) == (kept, "K")
