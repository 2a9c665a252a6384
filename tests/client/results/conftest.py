import pytest

from client.results.by_hand import Bag


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def bag(tmp_path, state):
    (tmp_path / "home").mkdir()
    return Bag(tmp_path / "home")
