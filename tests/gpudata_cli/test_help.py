"""What --help shows, and what the Tab key offers."""

import os
import shlex
import subprocess
import sys

import pytest
from click.shell_completion import ShellComplete
from PIL import Image

from gpudata_cli.main import main

COMMANDS = ["index", "bench", "inspect", "export", "doctor"]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_fits_80_columns(run, name):
    text = run(name, "--help").stdout
    assert max(map(len, text.splitlines())) <= 80
    assert "--json" in text
    assert "--debug" in text


def test_help_lists_a_commands_own_flags_first(run):
    text = run("bench", "--help").stdout
    parts = ("Options:", "  --seconds", "Ops:", "  --op", "Choosing the data:", "  --hdu", "General:", "  --json")
    places = [text.index(f"\n{part}") for part in parts]
    assert places == sorted(places)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_run(run, tmp_path, name):
    for number in range(4):
        (folder := tmp_path / "photos" / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (300 + number, 40), (number, 0, 0)).save(folder / f"p{number}.jpg")
    (tmp_path / "notes.csv").write_text("id,age\np0,3\np1,5\np2,1\np3,8\n")
    lines = run(name, "--help").stdout.splitlines()
    examples = [shlex.split(line) for line in lines if line.startswith(f"    gpudata {name}")]
    assert len(examples) in (1, 2)
    for example in examples:
        assert run(*example[1:], *(["--seconds", "0.01"] if name == "bench" else [])).stdout


def offers(line):
    *words, typed = line.split(" ")
    items = ShellComplete(main, {}, "gpudata", "_GPUDATA_COMPLETE").get_completions(words, typed)
    return [item.value if item.type == "plain" else f"any {item.type}" for item in items]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("in", ["index", "inspect"]),
        ("--v", ["--version"]),
        ("bench --st", ["--step-ms", "--step"]),
        ("index ", ["any file"]),
        ("index a --rows b", ["any file"]),
        ("inspect --config ", ["any file"]),
        ("export a --out ", ["any dir"]),
        ("export a --to t", ["tfrecord"]),
        ("bench --preset imagenet-", ["imagenet-eval", "imagenet-train"]),
        ("bench --op Resize(9) --op Res", ["Reshape", "Resize"]),
        ("bench --threads many --last-batch d", ["drop"]),
    ],
)
def test_what_is_offered(line, expected):
    assert offers(line) == expected


def test_completing_runs_no_code_and_prints_nothing(tmp_path, capsys):
    (tmp_path / "noisy.py").write_text("print('imported')\n")
    (tmp_path / "c.toml").write_text("""ops = ['Map("noisy.py:f")']""")
    assert offers(f"bench --config {tmp_path / 'c.toml'} --col") == ["--cold"]
    assert offers("--version be") == ["bench"]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("words", "offer", "slow"), [("be", "bench", "numpy"), ("bench --op Cen", "CenterCrop", "numba")]
)
def test_the_line_for_bash_works_and_imports_nothing_slow(run, tmp_path, words, offer, slow):
    (program := tmp_path / "gpudata").write_text(f'#!/bin/sh\nexec "{sys.executable}" -X importtime -m gpudata_cli')
    program.chmod(0o755)
    (set_up,) = (line.split(None, 1)[1] for line in run("--help").stdout.splitlines() if ".bashrc" in line)
    tab = f"COMP_WORDS=(gpudata {words}); COMP_CWORD={len(words.split())}; _gpudata_completion gpudata"
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = f"{set_up}; {tab}; echo ${{COMPREPLY[@]}}"
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == f"{offer}\n"
    assert " click\n" in done.stderr
    assert f" {slow}\n" not in done.stderr
