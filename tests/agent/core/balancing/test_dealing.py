"""Large bags are dealt out down a tree, on real nodes in virtual time."""

import pytest

from bagflow_agent.core.balancing.contact import Contact
from bagflow_agent.core.balancing.estimates import Estimates
from bagflow_agent.core.balancing.supply import HOLD_DOWN_S, SupplyLine
from bagflow_agent.sim.scenario import AgentPlan, Scenario, TaskPlan, example
from bagflow_agent.sim.simulation import Simulation, simulate
from bagflow_common.tables import RttMatrix
from bagflow_proto.v1.scheduling_pb2 import Load, Supply

SITES = RttMatrix(list("abc"), {a: {b: 0.5 if a == b else 60 for b in "abc"} for a in "abc"})


def tasks(count, seconds):
    return [TaskPlan(str(number), seconds) for number in range(count)]


@pytest.mark.parametrize("seed", [1, 2])
def test_nine_agents_hand_a_task_over_less_than_twice(seed):
    agents = [AgentPlan(f"{site}{number}", site, 2, 1) for site in "abc" for number in range(3)]
    outcome = simulate(Scenario(SITES, agents, tasks(120, 0.25)), seed)
    assert outcome.handovers < 2 * 120
    assert outcome.makespan_s < 2.05


def test_tasks_pass_through_a_neighbour_to_the_agents_behind_it():
    simulation = Simulation(example(), seed=1)
    simulation.form_mesh()
    outcome = simulation.run_bag()
    assert outcome.handovers < 2 * len(outcome.trace)
    assert outcome.utilization > 0.93
    assert sum(len(result.route) for result in simulation.results()) == outcome.handovers
    relayed = [result for result in simulation.results() if result.last_move.is_relayed]
    assert relayed
    assert all(len(result.route) >= 2 and result.last_move.queued_here for result in relayed)


def contact(distance_s):
    result = Contact(1, Estimates(0, 1))
    result.heard(Load(supply=Supply(distance_s=distance_s, has_reserve=True)), now=0)
    result.read(me=2, rtt_s=0.001)
    return result


def test_an_agent_that_loses_its_supplier_does_not_turn_to_its_own_branch():
    line, supplier, behind = SupplyLine(), contact(0), contact(0.2)
    line.follow([behind, supplier], now=0)
    assert (line.supplier, line.has_reserve) == (supplier, True)
    for now in (1, 1 + HOLD_DOWN_S / 2):
        line.follow([behind], now)
        assert (line.supplier, line.has_reserve) == (None, False)
    line.follow([behind], 1 + HOLD_DOWN_S)
    assert line.supplier is behind
