import re

import numpy as np

from tests.makers.faults import FAULTS, SOUND, jpeg, write
from tests.makers.tfrecord import example, write_shard


def test_labels_are_given_with_their_classes(run, tmp_path):
    for name, count in [("cat", 3), ("dog", 1)]:
        write(tmp_path / "pets" / name, {f"{number}.jpg": jpeg(number) for number in range(count)})
    output = run("index", "pets", "--classes", "cat,bird,dog", "--verify").stdout
    for line in (r"2 labels, from 0 to 2", r"3 times as common", r"0 \(cat\) +3 times +75%", r"never used: 1 \(bird\)"):
        assert re.search(line, output)
    assert "Health: no damage in 4 samples" in output


def test_an_odd_shape_and_nan_are_named_but_are_no_damage(run, pairs):
    np.save("low/4.npy", np.full((8, 9), np.nan, np.float32))
    output = run("index", "low", "--verify").stdout
    assert re.search(r"8x9 +1 +20% +#4 .*4\.npy", output)
    assert "22% of all values are NaN" in output


def test_a_missing_value_is_damage_only_in_a_chosen_field_without_a_default(run):
    write_shard("shard", [example({"label": 1}), example({"label": 2, "weight": 0.5})])
    output = run("index", "shard", "--verify").stdout
    assert re.search(r"weight:\n +missing +1 +50% +#0 .*record 0", output)
    assert "LabelOffset(-1)" in output
    assert "'weight' is missing" in run("index", "shard", "--field", "weight", "--verify", code=1).stdout
    run("index", "shard", "--field", "weight=Value(default=1)", "--verify")


def test_damage_that_stops_a_join_does_not_hide_other_damage(run, tmp_path):
    FAULTS["cut npy"]().write(tmp_path / "a")
    write(tmp_path / "b", SOUND["jpeg"]() | {"09.jpg": jpeg(9)[:-9]})
    report = run("index", "a=a", "b=b", "--verify", "--json", code=1).record["health"]
    assert [one["found_on"] for one in report["damage"]] == ["indexing", "reading", "opening"]
    assert [one["path"][-6:] for one in report["damage"][:2]] == ["06.npy", "09.jpg"]
    assert "could not be joined" in run("index", "a=a", "b=b", "--verify", code=1).stdout


def test_damage_that_stops_a_filter_is_listed_once(run, tmp_path):
    FAULTS["bit in a payload"]().write(tmp_path / "data")
    report = run("index", "data", "--where", "label > 1", "--verify", "--json", code=1).record["health"]
    assert ([one["place"] for one in report["damage"]], report["as_asked"]) == (["record 2"], False)


def test_every_file_is_listed_even_if_none_can_be_indexed(run, tmp_path):
    write(tmp_path / "data", dict.fromkeys(SOUND["tfrecord"](), FAULTS["LFS pointer"]().content))
    assert run("index", "data", "--verify", code=1).output.count("Git LFS pointer") == 3
