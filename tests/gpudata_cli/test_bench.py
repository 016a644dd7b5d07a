import json
import shlex
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import gpudata as gd
from gpudata.benchmarking import defaults, remedies
from gpudata.runtime import tensors

QUICK = ("--seconds", "0.03", "--device", "cpu")
LADDER = ["synthetic", "synthetic_copy", "read", "decode", "pipeline"]


def test_with_no_source_it_makes_data_once_and_says_so(run, monkeypatch, tmp_path):
    monkeypatch.setattr(defaults, "_PICTURES_A_SHARD", 2)
    result = run("bench", *QUICK, "--index-dir", "cache", "--step-ms", "1")
    assert f"Made sample data in {tmp_path / 'cache'}" in result.stderr
    assert "made-up sample data" in result.stdout
    assert result.stdout.startswith(("Input ", "Too unsteady"))  # on a busy machine
    lines = result.stdout.splitlines()
    assert max(len(line) for line in lines if not line.startswith("Try:  gpudata ")) <= 80
    assert not defaults.sample_data("cache")[1]


def test_json_has_the_ladder_the_raw_times_and_the_set_up(run, shards):
    record = run("bench", "data", *QUICK, "--threads", "1", "--json").record
    assert [rung["name"] for rung in record["rungs"]] == LADDER
    for rung in record["rungs"]:
        samples, seconds = (sum(window[key] for window in rung["windows"]) for key in ("samples", "seconds"))
        assert rung["samples_per_s"] == pytest.approx(samples / seconds)
        assert rung["share"] == pytest.approx(rung["samples_per_s"] / record["rungs"][1]["samples_per_s"])
        assert rung["name"] == "synthetic" or rung["mb_per_s"] > 0
    assert record["verdict"]["bottleneck"] in ("read", "decode", "augment")
    assert record["loader"]["ops"] == list(map(repr, gd.preset("imagenet-train", gd.open(shards))[1]))
    assert "No ops were given, so this is --preset imagenet-train." in record["notes"]
    assert (record["schema"], record["loader"]["threads"], record["dataset"]["samples"]) == (1, 1, 24)
    assert {"python", "gpudata", "numpy"} <= record["versions"].keys()
    assert record["hardware"]["cores"] > 0


def test_flags_and_a_config_file_measure_the_same_pipeline(run, pairs, tmp_path):
    (tmp_path / "c.toml").write_text(
        'ops = ["RandomCrop(4)"]\nbatch_size = 2\nshuffle = false\n'
        '[source]\nlow = "low"\nhigh = "high"\n[bench]\nseconds = 0.03\nstep-ms = 1\n'
    )
    flags = shlex.split("low=low high=high --op RandomCrop(4) --batch-size 2 --no-shuffle --step-ms 1 --seconds 0.03")
    first, second = (run("bench", *arguments, "--json").record for arguments in (flags, ["--config", "c.toml"]))
    assert (first["loader"], first["dataset"]) == (second["loader"], second["dataset"])
    assert (first["loader"]["ops"], first["loader"]["shuffle"]) == (["RandomCrop(4)"], False)
    assert second["step"]["simulated"]


def test_details_add_the_stages_the_waits_and_the_memory(run, pairs):
    brief, full = (run("bench", "low", *QUICK, *flags).stdout for flags in ([], ["--details"]))
    assert all(
        word in full and word not in brief for word in ("capacity/s", "99th percentile", "Peak memory", "replay a")
    )


@pytest.mark.parametrize("data", ["data", "--config c.toml"])
def test_pasted_remedies_keep_the_pipeline(run, shards, tmp_path, monkeypatch, data):
    def ideas(report, loader):
        changes = ["gpudata export SOURCE --to npy --stack --out decoded", "--op 'Cast(\"float16\")'"]
        return [remedies.Idea(change, "", 2) for change in changes]

    (tmp_path / "c.toml").write_text('source = "data"\nops = ["RandomResizedCrop(8)"]')
    monkeypatch.setattr(remedies, "ideas", ideas)
    before = run("bench", *data.split(), *QUICK, "--json").record
    export, cast = (shlex.split(remedy["change"]) for remedy in before["remedies"])
    assert run("bench", *data.split(), *QUICK, *cast, "--json").record["loader"]["ops"][:-1] == before["loader"]["ops"]
    run(*export[1:])
    assert gd.open("decoded")[5]["image/encoded"].shape == (32, 45, 3)
    assert run("bench", "decoded", *QUICK, "--json").record["loader"]["ops"][0] == "RandomResizedCrop(224)"


def test_a_bad_sample_is_one_warning_and_a_share_however_many_epochs_pass(run, pairs):
    np.save("low/bad.npy", np.zeros((8, 8), np.int64))
    result = run("bench", "low", "--on-error", "skip", "--seconds", "0.2", "--device", "cpu", "--json")
    assert result.stderr.count("bad.npy") == 1
    assert result.record["usage"]["skipped_share"] == pytest.approx(0.2, abs=0.05)


def test_decoding_on_a_gpu_that_is_not_in_use_is_not_measured(run, pairs):
    (point,) = run("bench", "low", *QUICK, "--sweep", "decode=gpu", "--json").record["sweep"]
    assert (point["samples_per_s"], point["problem"]) == (None, "no GPU is in use")


def test_unequal_shapes_with_no_ops_come_as_lists(run, pairs):
    record = run("bench", "low", "high", *QUICK, "--json").record
    assert record["loader"]["ragged"] is True


def test_synthetic_alone_feeds_the_users_step(run, tmp_path):
    (tmp_path / "checking.py").write_text(
        "seen = set()\nprint('chatter')\ndef step(batch):\n"
        "    seen.add((batch['image'].shape, batch['image'].dtype.name, int(batch['label'].max())))\n"
    )
    flags = shlex.split("--synthetic 6x8x3 --layout nchw --dtype float16 --classes 2 --batch-size 64")
    record = run("bench", *flags, *QUICK, "--step", "checking:step", "--json").record
    assert [rung["name"] for rung in record["rungs"]] == LADDER[:2]
    assert record["verdict"]["bottleneck"] in ("step", "copy")
    assert __import__("checking").seen == {((64, 3, 6, 8), "float16", 1)}


def test_a_step_that_fails_is_shown_with_its_batch_and_its_own_line(run, tmp_path):
    (tmp_path / "failing.py").write_text("import json\ndef step(batch):\n    json.dumps(batch)\n")
    (tmp_path / "c.toml").write_text('source = "absent"\nbatch_size = 2')
    message = run(
        "bench", "--config", "c.toml", "--synthetic", "6x8x3", *QUICK, "--step", "failing:step", code=1
    ).stderr
    assert "given {'image': numpy uint8 2x6x8x3, 'label': numpy int64 2}" in message
    assert "failing.py, line 3" in message


def test_the_step_gets_the_arrays_of_its_framework(run, tmp_path, monkeypatch):
    monkeypatch.setitem(tensors._CONVERSIONS, "jax", np.ma.array)
    (tmp_path / "typed.py").write_text("seen = set()\ndef step(batch):\n    seen.add(type(batch['image']))\n")
    run("bench", "--synthetic", "4x4", "--framework", "JAX", *QUICK, "--step", "typed:step")
    assert __import__("typed").seen == {np.ma.MaskedArray}


def test_a_missing_framework_says_what_to_do(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    message = run("bench", "--synthetic", "4x4", "--framework", "torch", *QUICK, code=2).stderr
    assert "Install it beside gpudata" in " ".join(message.split())


def test_any_loader_compared_with_itself_and_held_to_a_threshold(run, tmp_path):
    (tmp_path / "theirs.py").write_text("import numpy\ndef make():\n    return [(numpy.zeros((5, 2)), 1)] * 10\n")
    call = ("bench", "--loader", "theirs:make", "--seconds", "0.03")
    result = run(*call, "--fail-below", "1", "--json")
    assert result.record["loader"] == {"type": "list", "batch_size": 5}
    result.record["rungs"][-1]["samples_per_s"] *= 1e6
    (tmp_path / "old.json").write_text(json.dumps(result.record), "utf-16")
    result = run(*call, "--compare", "old.json", "--fail-below", "90%", code=1)
    assert "slower" in result.stdout
    assert "of the compared run is below 90%" in result.stderr
    assert "samples/s is below 1e15" in run(*call, "--fail-below", "1e15", code=1).stderr


def test_sweep_cold_plot_and_trace(run, pairs, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "mine.py").write_text("def f(sample, rng):\n    return sample\nf.__name__ = '$^<&$'\n")
    flags = shlex.split("--op Map(\\'mine:f\\') --cold --sweep threads=1,2 --sweep device=cuda:99")
    record = run("bench", "low", *QUICK, *flags, "--plot", "p.svg", "--trace", "t.json", "--json").record
    assert [point["options"] for point in record["sweep"]] == [{"threads": 1}, {"threads": 2}, {"device": "cuda:99"}]
    assert [point["samples_per_s"] is None for point in record["sweep"]] == [False, False, True]
    assert record["storage"]["warm"]["samples_per_s"] > 0
    texts = set(ElementTree.parse("p.svg").getroot().itertext())
    assert {"How fast each part runs", "Sweep of threads", "Map($^<&$)"} <= texts
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {"wait", "read", "Map($^<&$)"} <= {event["name"] for event in events}
    assert all(event["ts"] >= 0 and event["dur"] >= 0 for event in events if event["ph"] == "X")
    run("bench", "--synthetic", "4x4", *QUICK, "--plot", "p.PNG")
    with Image.open("p.PNG") as picture:
        assert picture.format == "PNG"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("low --op RandomCorp(4)", "Did you mean 'RandomCrop'?"),
        ("low --preset imagenet-trian", "Did you mean 'imagenet-train'?"),
        ("low --sweep thread=1,2", "Did you mean 'threads'?"),
        ("low --sweep threads", "threads=1,2,4"),
        ("low --sweep threads=one", "threads"),
        ("low --synthetic 4x4", "only one of"),
        ("low --dtype float16", 'Cast("float16")'),
        ("--synthetic 224", "such as 224x224x3"),
        ("--loader a:b --threads 2", "as it is"),
        ("--loader a:b --fail-below 90%", "a percentage needs"),
        ("low --step absent:step", "no module 'absent'"),
        ("low --step math:sqrt --step-ms 1", "either"),
        ("low --fail-below fast", "a threshold is"),
        ("low --trace nowhere/t.json", "cannot write"),
        ("low --compare low/0.npy", "is no report"),
    ],
)
def test_wrong_calls_exit_2(run, pairs, arguments, message):
    assert message in run("bench", *arguments.split(), "--seconds", "0.01", code=2).stderr
