"""The history of a simulated bag."""

from bagflow.records import links_of
from bagflow.report.history import History, Member, Run
from bagflow_agent.sim.scenario import Scenario
from bagflow_agent.sim.simulation import Outcome, Simulation
from bagflow_proto.v1.client_pb2 import Peer, PeerLink


def history_of(scenario: Scenario, simulation: Simulation, outcome: Outcome, subtitle: str) -> History:
    peers = [
        Peer(
            agent=node.me, links=[PeerLink(peer=link.id, rtt_s=link.rtt_s) for link in node.overlay.neighbours.values()]
        )
        for node in (machine.node for machine in simulation.machines)
    ]
    history = History(
        title="Simulated bag",
        subtitle=subtitle,
        members={agent.name: Member(agent.slots, agent.site) for agent in scenario.agents},
        links=links_of(peers),
        counts={"succeeded": len(outcome.trace), "failed": len(scenario.tasks) - len(outcome.trace), "lost": 0},
        columns=scenario.columns,
        ended_s=outcome.makespan_s,
    )
    rows = {row.task: row for row in outcome.trace}
    for result in simulation.results():
        plan = scenario.tasks[result.task - 1]
        if row := rows.pop(plan.name, None):
            history.add(
                Run(row.finished - row.started, row.task, row.agent, row.started, True, plan.values), result.route
            )
    return history
