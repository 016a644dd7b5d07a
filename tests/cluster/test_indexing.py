from tests.gpudata_cli.conftest import run  # noqa: F401
from tests.makers import faults
from tests.makers.executors import SHARDS, no_local_work, stored  # noqa: F401


def test_a_cluster_makes_the_index_of_a_local_run(nodes, run, tmp_path, no_local_work):  # noqa: F811
    faults.write(tmp_path / "data", SHARDS)
    run("index", "data", "--seek-points", "--index-dir", "here")
    no_local_work()
    record = run(
        "index", "data", "--seek-points", "--index-dir", "there", "--scheduler", nodes.address, "--json"
    ).record
    assert (record["scanned_files"], len(stored(tmp_path / "here"))) == (3, 2)
    assert stored(tmp_path / "there") == stored(tmp_path / "here")
