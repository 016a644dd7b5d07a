from tests.makers.learning import PICTURES as LEARNABLE
from tests.makers.learning import used_in_run
from tests.makers.seek_points import IMAGES, PICTURES
from tests.makers.tfrecord import example, write_shard


def test_without_learning_the_flag_is_suggested_until_it_has_been_used(run, tmp_path):
    write_shard(tmp_path / "a.tfrecord", [example({"image": data}) for data in PICTURES])
    assert "Tip" not in run("index", "a.tfrecord").stdout
    first = " ".join(run("index", "a.tfrecord", "--no-seek-points").stdout.split())
    assert " kB and about 1 s, seek points make random training crops decode about 1." in first
    assert "gpudata index a.tfrecord --seek-points" in first
    done = " ".join(run("index", "a.tfrecord", "--seek-points").stdout.split())
    assert "points for 5 pictures" in done
    assert "1 can have none" in done
    assert run("index", "a.tfrecord", "--json").record["seek_points"]["advice"] is None


def test_rice_images_get_them_too(run, tmp_path):
    (tmp_path / "a.fits").write_bytes(IMAGES["i4"]())
    assert run("index", "a.fits", "--no-seek-points", "--json").record["seek_points"]["advice"]["gain"] > 1.1
    assert "points for 1 Rice image, " in run("index", "a.fits", "--seek-points").stdout


def test_every_field_of_a_fits_export_gets_them(run, tmp_path):
    (tmp_path / "a.fits").write_bytes(IMAGES["i4"]())
    run("export", "x=a.fits", "y=a.fits", "--to", "fits", "--compress", "rice", "--out", "out")
    stored = run("index", "out", "--seek-points", "--json").record["seek_points"]["stored"]
    assert [one["cut"] for one in stored] == [1, 1]
    assert run("index", "out/y", "--json").record["seek_points"]["advice"] is None


def test_no_command_stores_learnt_points_and_index_counts_those_of_loaders(run, tmp_path):
    shard = write_shard(tmp_path / "a.tfrecord", [example({"image": data}) for data in LEARNABLE])
    crop = ("--op", "CenterCrop(24)")
    run("index", "a.tfrecord", "--verify")
    run("inspect", "a.tfrecord", *crop)
    run("export", "a.tfrecord", *crop, "--to", "npy", "--out", "out")
    assert run("bench", "a.tfrecord", *crop, "--seconds", "0.02", "--json").record["epochs"]
    assert run("index", "a.tfrecord", "--json").record["seek_points"]["learnt"] == []
    used_in_run(shard)
    assert "loaders have learnt points for 16 pictures" in run("index", "a.tfrecord").stdout


def test_other_data_gets_a_warning(run, pairs):
    assert "this source has none" in run("index", "low", "--seek-points").stderr
