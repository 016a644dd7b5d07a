from tests.makers.frameworks import CHECKS, run


def test_tensorflow_reads_exports():
    run(["-m", "pytest", "-q", "--tb=short", CHECKS / "exports.py"], ["tensorflow"])
