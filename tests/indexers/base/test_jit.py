"""Kernels are compiled once, and their cache is never stale, stuck or beyond repair."""

import ast
import importlib.util
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numba
import pytest
from numba.core import caching, event

import indexers
from indexers.base import jit

ROOT = Path(indexers.__file__).parent.parent

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a module with one kernel afresh, as a new process would, and returns the kernel."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(step=1):
        path = tmp_path / "toy.py"
        text = f"from indexers.base.jit import routine\n\n@routine\ndef add(x):\n    return x + {step}\n"
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        spec = importlib.util.spec_from_file_location("toy", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "toy", module)
        jit._digests.pop("toy", None)
        spec.loader.exec_module(module)
        return module.add

    return load


def compiles(kernel):
    assert kernel(1) == 2
    return bool(kernel.stats.cache_misses)


def in_child(work):
    """Runs `work` in a forked child, whose exit code is what it returns."""
    if pid := os.fork():
        return pid
    try:
        signal.alarm(100)
        os._exit(int(work()))
    finally:
        os._exit(99)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("content", [b"", b"\x80\x05K\x01.junk"])
def test_a_damaged_cache_costs_one_compilation(load, tmp_path, suffix, content):
    assert compiles(load())
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(content)
    assert compiles(load())
    assert not compiles(load())


def test_kernels_of_older_source_are_removed(load, tmp_path):
    for step in range(3):
        assert load(step)(1) == 1 + step
    assert sorted(path.suffix for path in tmp_path.rglob("toy.add*")) == [".lock", ".nbc", ".nbi"]


@pytest.mark.parametrize("spare", ["index", "temporary"])
def test_a_read_only_installation_caches_in_a_private_folder(load, tmp_path, monkeypatch, spare):
    def ensure(locator):
        if not locator.get_cache_path().startswith(str(tmp_path / spare)):
            raise OSError(30, "Read-only file system")
        os.makedirs(locator.get_cache_path(), exist_ok=True)

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", ensure)
    monkeypatch.setenv("GPUDATA_INDEX_DIR", str(tmp_path / "index"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    assert compiles(load())
    assert not compiles(load())
    (folder,) = (tmp_path / spare).iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)  # others could now plant code there
    assert compiles(load())


def test_plain_caching_takes_over_without_private_names(load, monkeypatch):
    monkeypatch.delattr(numba.core, "compiler_lock")
    assert "compile" not in vars(load())
    assert compiles(load())
    assert not compiles(load())


def test_eight_ranks_compile_once(load):
    kernel = load()
    ranks = [in_child(lambda: compiles(kernel)) for _ in range(8)]
    assert sorted(map(exit_code, ranks)) == [0] * 7 + [1]


@pytest.mark.parametrize("compiler", ["works", "waits for the fork"])
def test_a_child_forked_while_a_thread_compiles_can_use_the_kernel(load, compiler):
    kernel, started, forked = load(), threading.Event(), threading.Event()

    class Pause(event.Listener):
        def on_start(self, _):
            if not started.is_set():
                started.set()
                time.sleep(0.05) if compiler == "works" else forked.wait()

        def on_end(self, _):
            pass

    with event.install_listener("numba:compile", Pause()):
        thread = threading.Thread(target=kernel, args=(1,))
        thread.start()
        started.wait()
        result = exit_code(in_child(lambda: kernel(1)))
        forked.set()
        thread.join()
    assert result == 2


def test_kernel_files_import_our_modules_only_in_the_form_that_the_digest_follows():
    files = [path for package in ("indexers", "gpudata") for path in (ROOT / package).rglob("*.py")]
    kernels = [path for path in files if f"from {jit.__name__} import" in path.read_text()]
    assert len(kernels) > 10
    for path in kernels:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.Import):
                assert not any(name.name.startswith(("indexers", "gpudata")) for name in node.names), path
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, path
                assert not ROOT.joinpath(*node.module.split(".")).is_dir(), f"{path} imports from {node.module}"
