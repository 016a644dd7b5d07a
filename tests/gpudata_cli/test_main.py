import os
import signal
import subprocess
import sys

import pytest

GPUDATA = [sys.executable, "-m", "gpudata_cli"]


def test_help_lists_the_commands_without_importing_numpy():
    done = subprocess.run([sys.executable, "-X", "importtime", *GPUDATA[1:], "--help"], capture_output=True, text=True)
    assert done.returncode == 0
    assert "  index " in done.stdout
    assert "  bench " in done.stdout
    assert "click" in done.stderr
    assert "numpy" not in done.stderr


def test_importing_the_library_leaves_out_what_is_slow():
    code = "import sys, gpudata; print({'numba', 'matplotlib', 'astropy', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_plain_indexing_imports_no_compiler_and_no_health_check(pairs, tmp_path):
    call = [sys.executable, "-X", "importtime", *GPUDATA[1:], "index", tmp_path / "low"]
    imported = {line.split()[-1] for line in subprocess.run(call, capture_output=True, text=True).stderr.splitlines()}
    assert "gpudata.datasets.files" in imported
    assert not imported & {"numba", "numpy.ma", "numpy.random", "PIL", "tqdm", "gpudata.inspecting"}


def test_version_and_a_mistyped_command(run):
    assert run("--version").stdout.startswith("gpudata 0.")
    assert "Did you mean 'bench'?" in run("bnch", code=2).stderr


def test_bad_data_exits_1_with_one_line_and_a_traceback_only_on_request(run):
    result = run("index", "nowhere", code=1)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ")
    assert result.stderr.count("\n") == 1
    assert "Traceback" in run("index", "nowhere", "--debug", code=1).stderr


def test_an_error_in_the_users_code_says_where(run, tmp_path):
    (tmp_path / "faulty.py").write_text("def make():\n    raise ValueError('oh')\n")
    message = run("bench", "--loader", "faulty:make", code=1).stderr
    assert message.startswith(f"error: ValueError: oh (in {tmp_path / 'faulty.py'}, line 2). Add --debug")


def test_an_error_is_json_too(run, tmp_path):
    record = run("index", "nowhere", "--json", code=1).record
    assert record["schema"] == 1
    assert (record["error"]["path"], record["error"]["cause"]) == (str(tmp_path / "nowhere"), "no such file or folder")


def test_a_warning_is_one_line_on_stderr(run, shards):
    (shards / "train-3").touch()
    result = run("index", "data", "--json")
    assert result.record["samples"] == 24
    assert result.stderr.startswith(f"warning: {shards / 'train-3'}: an empty shard")
    assert result.stderr.count("\n") == 1


def test_a_closed_pipe_ends_it_quietly(pairs, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*GPUDATA, "index", tmp_path / "low"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("stubborn", [False, True])
def test_ctrl_c_ends_it_even_where_the_interrupt_is_swallowed(tmp_path, stubborn):
    (tmp_path / "slow.py").write_text(
        "import contextlib, time\n"
        "while True:\n"
        f"    with contextlib.suppress({'KeyboardInterrupt' if stubborn else ''}):\n"
        "        print(flush=True)\n"
        "        time.sleep(60)\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    hears = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  a background job ignores it
    with subprocess.Popen(
        [*GPUDATA, "bench", "--loader", "slow:f"], cwd=tmp_path, preexec_fn=hears, **pipes
    ) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=30)
    assert (process.returncode, stderr.strip()) == (130, b"Interrupted.")


@pytest.mark.parametrize("before", [[], ["doctor"]])
def test_a_misplaced_url_is_shown_without_its_password(run, before):
    message = run(*before, "https://me:hunter2@127.0.0.1/data", code=2).stderr
    assert "127.0.0.1/data" in message
    assert "hunter2" not in message
