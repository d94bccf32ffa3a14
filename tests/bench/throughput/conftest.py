import pytest

from terrazzo.bench import timing


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(timing, "LONGEST_SETTLE", 0.0)


@pytest.fixture
def gguf(tmp_path):
    (file := tmp_path / "a model.gguf").write_bytes(b"GGUF" + b" " * (1 << 19))
    return file
