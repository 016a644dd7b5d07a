import pytest

from indexers.base import limits


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [("256MB", 256 * 10**6), (" 1.5 gib", 3 * 2**29), ("7B", 7), ("0", 0), (12, 12), (4e9, 4 * 10**9), ("2e3", 2000)],
)
def test_sizes(size, nbytes, monkeypatch):
    monkeypatch.setenv("GPUDATA_MAX_RECORD_BYTES", str(size))
    assert limits.size_in_bytes("x", size) == limits.disk_cache_bytes(size) == limits.RECORD_BYTES.value == nbytes


@pytest.mark.parametrize("size", ["3M", "-1", "1e999", "nan", "GB", "", True])
def test_what_is_no_size_is_refused_by_the_options_name(size):
    with pytest.raises(ValueError, match="budget is a size such as 256MB"):
        limits.size_in_bytes("budget", size)


@pytest.mark.parametrize(("text", "seconds"), [("0.5", 1), ("3", 3), ("2e2", 200)])
def test_a_short_timeout_does_not_become_none(text, seconds, monkeypatch):
    monkeypatch.setenv("GPUDATA_STORE_TIMEOUT", text)
    assert limits.STORE_TIMEOUT.value == seconds
