from types import SimpleNamespace

from gpudata.inspecting import diagnosis


def test_tensorflow_is_listed_under_its_other_names(monkeypatch):
    installed = [SimpleNamespace(name=name, version="2") for name in ("tensorflow_cpu", "tensorflow-io")]
    monkeypatch.setattr(diagnosis.metadata, "distributions", lambda: installed)
    assert diagnosis._versions() == {"tensorflow-cpu": "2"}
