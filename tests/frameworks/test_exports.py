from tests.makers.frameworks import CHECKS, run


def test_tensorflow_reads_exports():
    run(["-m", "pytest", "-q", "--tb=short", CHECKS / "exports.py"], ["tensorflow"])


def test_datasets_and_gpudata_read_each_others_parquet():
    run(["-m", "pytest", "-q", "--tb=short", CHECKS / "with_datasets.py"], ["datasets"])
