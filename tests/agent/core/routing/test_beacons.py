"""What beacons cost a link."""

from bagflow_agent.sim.network import Network
from bagflow_agent.sim.scenario import AgentPlan, FilePlan, Scenario, TaskPlan, example
from bagflow_agent.sim.simulation import simulate


def test_a_large_spec_crosses_each_link_once_and_reaches_an_agent_that_joins_later(monkeypatch):
    specs, send = [], Network.send

    def counting_send(network, end, frame, *rest):
        specs.extend(end for beacon in frame.beacons if beacon.progress.HasField("spec"))
        send(network, end, frame, *rest)

    monkeypatch.setattr(Network, "send", counting_send)
    agents = [AgentPlan(f"a{number}", "lab", 1, 1, joins_at_s=5 if number == 3 else None) for number in range(4)]
    inputs = [FilePlan(f"data/{number}", 10) for number in range(100)]
    outcome = simulate(Scenario(example().matrix, agents, [TaskPlan(str(n), 2) for n in range(40)], inputs=inputs))
    assert "a3" in {row.agent for row in outcome.trace}
    assert 0 < len(specs) == len(set(specs))
