"""Whatever may still run stays on record. The providers here are mocks."""

import pytest

from bagflow.deploy import taking_down
from bagflow.deploy.bringing_up import start
from bagflow.deploy.launches import Launch, read_launches
from bagflow.deploy.provider import NotStarted, Order, Provider, ProviderError, State


class Failing(Provider):
    def __init__(self, error=ProviderError):
        self.error = error

    def start(self, launch, order):
        raise self.error("the line broke")

    def state(self, launch):
        return State.RUNNING

    def stop(self, launch):
        raise ProviderError("asked to stop")


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@pytest.mark.parametrize(("error", "records"), [(NotStarted, 0), (ProviderError, 1)])
async def test_a_start_that_broke_off_is_forgotten_only_if_nothing_can_run(error, records):
    with pytest.raises(ProviderError, match="the line broke"):
        await start({"mock": Failing(error)}, Launch("mock", "", "m", ""), Order())
    assert len(read_launches()) == records


async def test_an_agent_that_runs_outside_its_mesh_is_stopped_only_by_force(mesh, monkeypatch):
    monkeypatch.setattr(taking_down, "_JOIN_PATIENCE_S", 0.5)
    (launch := Launch("mock", "", "m", str(mesh.key_file), [mesh.start().address])).save()
    told = []
    await taking_down.Takedown({"mock": Failing()}, [launch], told.append).carefully()
    assert told == [f"{launch}: it runs but is not in the mesh, so its bags cannot be checked"]
    assert launch.is_recorded

    await taking_down.Takedown({"mock": Failing()}, [launch], told.append).by_force()
    assert "asked to stop" in told[1] and "forgotten" in told[2]
    assert not launch.is_recorded
