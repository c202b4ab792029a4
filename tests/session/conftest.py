import pytest

from gpuviz.session import writer


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_EVENTS", 300)
