"""Whatever may still run stays on record. The providers here are mocks."""

import json
import os

import pytest

from bagflow.deploy import down
from bagflow.deploy.launches import LaunchRecord, read_launches
from bagflow.deploy.providers.base import AgentSpec, LaunchState, NotStarted, Provider, ProviderError
from bagflow.deploy.up import start
from bagflow.errors import StorageError


class Failing(Provider):
    def __init__(self, error=ProviderError):
        self.error = error

    def start(self, launch, order):
        raise self.error("the line broke")

    def state(self, launch):
        return LaunchState.RUNNING

    def stop(self, launch):
        raise ProviderError("asked to stop")


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@pytest.mark.parametrize(("error", "records"), [(NotStarted, 0), (ProviderError, 1)])
async def test_a_start_that_broke_off_is_forgotten_only_if_nothing_can_run(error, records):
    with pytest.raises(ProviderError, match="the line broke"):
        await start({"mock": Failing(error)}, LaunchRecord("mock", "", "m", ""), AgentSpec())
    assert len(read_launches()) == records


async def test_an_agent_that_runs_outside_its_mesh_is_stopped_only_by_force(mesh, monkeypatch):
    monkeypatch.setattr(down, "_JOIN_PATIENCE_S", 0.5)
    (launch := LaunchRecord("mock", "", "m", str(mesh.key_file), [mesh.start().address])).save()
    told = []
    await down.Takedown({"mock": Failing()}, [launch], told.append).carefully()
    assert told == [f"{launch}: it runs but is not in the mesh, so its bags cannot be checked"]
    assert launch.is_recorded

    await down.Takedown({"mock": Failing()}, [launch], told.append).by_force()
    assert "asked to stop" in told[1] and "forgotten" in told[2]
    assert not launch.is_recorded


def test_a_record_with_a_path_that_is_not_utf8_is_read_back():
    (launch := LaunchRecord("local", "", "m", os.fsdecode(b"/home/jos\xe9/mesh.key"))).save()
    assert read_launches() == [launch]


def test_version_1_is_read_and_a_newer_one_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (path := tmp_path / "bagflow/launches/0a1b2c3d.json").parent.mkdir(parents=True)
    stored = {"version": 1, "provider": "ssh", "place": "lab1", "mesh": "m", "key_file": "/k", "addresses": ["a:1"]}
    stored |= {"pool": "", "ledger": "", "python": "", "id": "0a1b2c3d", "started_unix_s": 1.0}
    path.write_text(json.dumps(stored))
    assert [launch.place for launch in read_launches()] == ["lab1"]
    path.write_text(json.dumps(stored | {"version": 2}))
    with pytest.raises(StorageError, match="newer"):
        read_launches()
    path.write_text(json.dumps(stored | {"addresses": 5}))
    with pytest.raises(StorageError, match="is damaged"):
        read_launches()
