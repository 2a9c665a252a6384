"""Agents that share a home directory."""

from pathlib import Path


def test_four_agents_that_start_at_once_each_get_their_own_state(mesh):
    agents = [mesh.spawn("agent", "--listen", "127.0.0.1:0", "--slots", 0) for _ in range(4)]
    assert all(agent.stdout.readline().startswith("listening on ") for agent in agents)
    assert len(list(Path(mesh.env["XDG_STATE_HOME"]).glob("bagflow/agents/*/ledger.sqlite"))) == 4
