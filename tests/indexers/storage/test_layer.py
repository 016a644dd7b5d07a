"""Only the storage layer asks whether a location is local or a URL."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[3]
QUESTIONS = {"is_url", "urls_among", "has_query", "WEB", "LocalFolder", "RemoteFolder", "RemoteFileSet"}


def questions_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name for name in names if ".storage.remote" in name or name.rpartition(".")[2] in QUESTIONS)
        elif isinstance(node, ast.Attribute) and node.attr in QUESTIONS:
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.endswith("://"):
            yield node.value


def test_each_way_of_asking_is_seen():
    for source in ("from indexers.storage import remote", "urls.is_url(path)", "'://' in path"):
        assert list(questions_in(source))


def test_nothing_outside_the_storage_layer_asks():
    paths = [path for package in ("indexers", "gpudata", "gpudata_cli") for path in (ROOT / package).rglob("*.py")]
    outside = [path for path in paths if not path.is_relative_to(ROOT / "indexers/storage")]
    assert len(outside) > 50
    asking = {path.name: found for path in outside if (found := list(questions_in(path.read_text())))}
    assert asking == {"kernel_cache.py": ["://"]}  # which lies below storage, and passes over a cache in a store
