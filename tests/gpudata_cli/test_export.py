import json
import subprocess
import sys
from pathlib import Path

import gpudata as gd

# The package registers TensorFlow's messages, so it gets a process of its own.
PEER = """
import json, sys
from tfrecord.reader import tfrecord_loader
plain = tfrecord_loader(sys.argv[1], sys.argv[2], {"label": "int"}, shard=(0, 1))
zipped = tfrecord_loader(sys.argv[3], None, {"label": "int"}, compression_type="gzip")
print(json.dumps([[int(record["label"][0]) for record in records] for records in (plain, zipped)]))
"""


def test_it_says_what_it_wrote_and_what_was_lost(run, shards):
    call = ["export", "data", "--to", "images", "--out", "out", "--max-side", 48, "--quality", 80]
    assert run(*call, "--dry-run").stdout.startswith("Would write 24 samples as images to out: about ")
    lines = run(*call, "--verify").stdout.splitlines()
    assert lines[0].startswith("Exported 24 samples as images to out: 24 files, ")
    assert lines[2].startswith("Lossy:    image/encoded: JPEG of quality 80; images are shrunk")
    assert lines[-3].startswith("Verified")
    assert "gd.open('out')" in lines[-2]
    assert "Resumed:  an earlier run had written 24 samples" in run(*call).stdout
    assert run("index", "out", "--verify", "--json").record["scanned_files"] == 0


def test_presets_conditions_and_joins_go_through(run, shards, pairs):
    flags = ["--where", "`image/class/label` < 5", "--preset", "imagenet-eval", "--epochs", 2, "--json"]
    record = run("export", "data", "--to", "npy", "--stack", "--out", "eval", *flags).record
    assert (record["samples"], record["fields"], record["layout"]) == (10, ["image", "label"], "stacks")
    notes = json.loads(Path("eval/gpudata-export.json").read_text())["recipe"]["notes"]
    assert notes == {"where": ["`image/class/label` < 5"], "preset": "imagenet-eval"}
    assert str(gd.open("eval").fields["image"]) == "image float32 224x224x3"
    run("export", "low=low", "high=high", "--to", "fits", "--out", "sun", "--op", "RandomCrop(4)", "--shuffle")
    assert {name: field.shape for name, field in gd.open("sun").fields.items()} == {"low": (4, 4), "high": (8, 8)}


def test_the_tfrecord_package_reads_the_shards(run, shards):
    call = ["export", "data", "--to", "tfrecord", "--field", "label=image/class/label", "--name", "train"]
    run(*call, "--out", "plain", "--idx", "idx")
    run(*call, "--out", "zipped", "--compress", "gzip")
    name = "train-00000-of-00001.tfrecord"
    peer = [sys.executable, "-c", PEER, f"plain/{name}", f"idx/{name}.idx", f"zipped/{name}.gz"]
    assert json.loads(subprocess.run(peer, capture_output=True, check=True).stdout) == [list(range(24))] * 2


def test_refusals_are_wrong_calls(run, shards):
    assert "lies in the input" in run("export", "data", "--to", "npy", "--out", "data/out", code=2).stderr
    assert "--to" in run("export", "data", "--out", "out", code=2).stderr
