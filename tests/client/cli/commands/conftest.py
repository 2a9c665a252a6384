import pytest

import bagflow


@pytest.fixture
def client(shared, monkeypatch):
    monkeypatch.chdir(shared.cwd)
    monkeypatch.setenv("XDG_STATE_HOME", shared.env["XDG_STATE_HOME"])
    with bagflow.Client(shared.address, key_file=shared.key_file) as client:
        yield client
