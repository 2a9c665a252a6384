"""Tasks go to their parents' values, on real nodes in virtual time."""

from bagflow_agent.sim.scenario import AgentPlan, Scenario, TaskPlan
from bagflow_agent.sim.simulation import Simulation
from bagflow_common.tables import RttMatrix

MB = 10**6
MATRIX = RttMatrix(list("abc"), {a: {b: 0.5 if a == b else 60 for b in "abc"} for a in "abc"})


def run(*steps):
    """Each step is its seconds, its output's size and its parents. Each site has one agent of one slot."""
    tasks = [TaskPlan(str(at), s, output_bytes=size, after=after) for at, (s, size, after) in enumerate(steps, 1)]
    simulation = Simulation(Scenario(MATRIX, [AgentPlan(site, site, 1, 1) for site in "abc"], tasks), seed=1)
    simulation.form_mesh()
    return simulation.run_bag(), simulation.world.files


def test_a_task_with_two_parents_runs_where_the_large_value_is():
    for large in range(3):
        parents = [(1, 50 * MB if at == large else 100, ()) for at in range(3)]
        outcome, files = run(*parents, (1, 100, (1, 2, 3)))
        assert len({row.agent for row in outcome.trace}) == 3
        assert outcome.trace[3].agent == outcome.trace[large].agent
        assert files.crossed_bytes == 0


def test_short_children_wait_for_their_values_agent():
    outcome, files = run((0.2, 100 * MB, ()), *[(0.2, 0, (1,))] * 6)
    assert files.crossed_bytes == 0
    assert outcome.makespan_s < 1.6


def test_long_children_fetch_the_value_rather_than_wait():
    outcome, files = run((2, 5 * MB, ()), *[(2, 0, (1,))] * 6)
    assert files.crossed_bytes == 10 * MB
    assert outcome.makespan_s < 8


def test_tasks_that_become_ready_reach_idle_slots_in_about_one_trip():
    outcome, _ = run((1, 0, ()), *[(1, 0, (1,))] * 3)
    assert max(row.started for row in outcome.trace) < outcome.trace[0].finished + 0.06


def test_a_last_value_comes_home_at_the_links_bandwidth():
    outcome, _ = run(*[(1, 25 * MB, ())] * 3)
    assert 3 < outcome.makespan_s < 3.5
