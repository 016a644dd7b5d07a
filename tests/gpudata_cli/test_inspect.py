import re
import shlex

import numpy as np
import pytest
from PIL import Image

from tests.makers.faults import FAULTS, jpeg
from tests.makers.tfrecord import example, write_shard


def test_fields_and_samples_from_first_to_last(run, shards):
    output = run("inspect", "data", "--op", "Resize((8, 8))").stdout
    assert re.findall(r"#(\d+) .*(train-\d, record \d)", output) == [
        ("0", "train-0, record 0"),
        ("11", "train-1, record 3"),
        ("23", "train-2, record 7"),
    ]
    assert re.search(r"image/encoded +uint8 32x63x3, .*\n +-> uint8 8x8x3", output)
    [shown] = run("inspect", "data", "--sample", -2, "--json").record["shown"]
    assert (shown["sample"], shown["values"]["image/class/label"]) == (22, "22")


def test_the_printed_normalize_can_be_pasted(run, pairs):
    sources = ["low=low", "high=high"]
    lines = [line for line in run("inspect", *sources, "--stats").stdout.splitlines() if line.startswith("  --op")]
    found = run("inspect", *sources, *shlex.split(" ".join(lines)), "--stats", "--json").record["stats"]["fields"]
    assert [found[name][key][0] for name in found for key in ("mean", "std")] == pytest.approx([0, 1, 0, 1], abs=1e-4)


def test_a_preview_is_written_but_never_over_the_data(run, tmp_path):
    (tmp_path / "pictures").mkdir()
    Image.new("RGB", (9, 9), (200, 10, 20)).save("pictures/a.png")
    run("inspect", "pictures", "--preset", "imagenet-eval", "--preview", "sheet.png")
    assert (np.asarray(Image.open("sheet.png")) == (200, 10, 20)).all(2).sum() == 2 * 256**2
    assert "dataset's files" in run("inspect", "pictures", "--preview", "pictures/a.png", code=2).stderr
    assert Image.open("pictures/a.png").size == (9, 9)


def test_a_missing_picture_is_shown_as_missing(run):
    write_shard("shard", [example({"image": jpeg(1), "n": 0}), example({"n": 1})])
    shown = run("inspect", "shard", "--op", "Resize(8)", "--preview", "s.png", "--json").record["shown"]
    assert [(one["values"]["image"][:7], bool(one["after_ops"])) for one in shown] == [
        ("uint8 1", True),
        ("missing", False),
    ]


def test_text_from_files_cannot_drive_the_terminal(run):
    write_shard("\x1b[2Jshard", [example({"\x1b]0;label\x07": n, "text": "\x1b[31m\r\x9b\u202e"}) for n in range(2)])
    for command in (["inspect", "--stats"], ["index", "--verify"]):
        output = run(*command, "\x1b[2Jshard").output
        assert r"\x1b]0;label\x07" in output
        assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sample", 24], "no sample 24"),
        (["--limit", 3], "for --stats"),
        (["--preview", "sheet.pdf"], ".png"),
        (["--preview", "sheet.png", "--field", "image/class/label"], "Declare one"),
        (["--preview", "sheet.png", "--count", 0], "no sample to draw"),
    ],
)
def test_a_wrong_call_names_the_cure(run, shards, arguments, message):
    assert message in run("inspect", "data", *arguments, code=2).stderr


def test_a_damaged_sample_stops_it_unless_it_is_skipped(run, tmp_path):
    FAULTS["cut JPEG"]().write(tmp_path / "data")
    arguments = ["inspect", "data", "--sample", 5, "--sample", 6]
    assert "06.jpg" in run(*arguments, code=1).stderr
    result = run(*arguments, "--on-error", "skip")
    assert ("05.jpg" in result.stdout, "06.jpg" in result.stdout, "06.jpg" in result.stderr) == (True, False, True)
