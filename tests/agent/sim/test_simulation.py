import io
from collections import Counter
from itertools import accumulate

import pytest

from bagflow_agent.core.shared.tuning import Tuning
from bagflow_agent.sim.scenario import AgentPlan, Scenario, TaskPlan, example
from bagflow_agent.sim.simulation import MAX_FORMING_S, Simulation, Stalled, simulate
from bagflow_common.tables import RttMatrix
from bagflow_common.units import parse_policy
from bagflow_overlay.latency import SAME_SITE_S

MATRIX = RttMatrix(["here", "far"], {"here": {"here": 0.5, "far": 200}, "far": {"here": 200, "far": 0.5}})
POLICIES = pytest.mark.parametrize("policy", ["adaptive", "vector"])


def agent(name, slots=2, speed=1, site="here", **more):
    return AgentPlan(name, site, slots, speed, **more)


def scenario(agents, count, seconds):
    return Scenario(MATRIX, agents, [TaskPlan(str(number), seconds) for number in range(count)])


def run(agents, count, seconds, policy="adaptive", flows=()):
    return simulate(scenario(agents, count, seconds), policy=parse_policy(policy, flows))


def shares(outcome):
    return Counter(row.agent for row in outcome.trace)


@POLICIES
def test_the_trace_is_possible_and_each_task_starts_once(policy):
    plan = example()
    outcome = simulate(plan, policy=parse_policy(policy))
    assert outcome.starts == len(plan.tasks)
    agents = {agent.name: agent for agent in plan.agents}
    for task, row in zip(plan.tasks, outcome.trace, strict=True):
        where = agents[row.agent]
        one_way_s = 0 if where is plan.agents[0] else plan.matrix.rtt_ms["lab"][where.site] / 2000
        assert row.task == task.name
        assert row.started >= one_way_s
        assert row.finished - row.started == pytest.approx(task.seconds / where.speed)
        assert row.recorded >= row.finished + one_way_s
    for name, where in agents.items():
        rows = [row for row in outcome.trace if row.agent == name]
        changes = sorted([(row.started, 1) for row in rows] + [(row.finished, -1) for row in rows])
        assert max(accumulate(change for _, change in changes)) == where.slots


def test_another_seed_gives_another_trace():
    def trace(seed):
        simulate(scenario([agent("a"), agent("b")], 20, 0.1), seed).write_trace(text := io.StringIO())
        return text.getvalue()

    assert trace(1) == trace(1) != trace(2)


@pytest.mark.parametrize(("agents", "slots"), [(4, 1), (8, 4), (24, 2)])
def test_long_tasks_all_start_at_once(agents, slots):
    plans = [agent(f"a{number}", slots, speed=(1, 0.5, 2)[number % 3]) for number in range(agents)]
    for seed in range(1, 4):
        assert max(row.started for row in simulate(scenario(plans, agents * slots, 5), seed).trace) < 0.2


def test_a_mesh_finds_its_sites_and_settles_although_heartbeats_delay_each_other():
    plans = [agent(f"a{number}", site=MATRIX.sites[number % 2]) for number in range(24)]
    simulation = Simulation(scenario(plans, 1, 1), seed=1)
    simulation.form_mesh()
    assert simulation.clock.now < MAX_FORMING_S
    floors_s = [link.rtt.floor_s for each in simulation.machines for link in each.node.overlay.neighbours.values()]
    assert not [floor_s for floor_s in floors_s if SAME_SITE_S <= floor_s < 0.2]


def test_a_short_bag_stays_near_and_a_long_one_goes_far():
    plans = [agent("a"), agent("b"), agent("x", site="far"), agent("y", site="far")]
    assert set(shares(run(plans, 20, 0.02))) == {"a", "b"}
    assert set(shares(run(plans, 20, 2))) == {"a", "b", "x", "y"}


def test_a_latency_weight_keeps_the_vector_policy_near():
    plans = [agent("a"), agent("b"), agent("x", site="far"), agent("y", site="far")]
    blind, aware = (shares(run(plans, 20, 0.02, "vector", [flow])) for flow in ("queue=-1", "queue=-1,latency=-1.1"))
    assert blind["x"] + blind["y"] > 0 == aware["x"] + aware["y"]


def test_a_loaded_agent_runs_fewer_tasks_and_finishes_with_the_other():
    outcome = run([agent("a"), agent("b", load=1)], 120, 0.1)
    assert shares(outcome)["b"] == pytest.approx(40, abs=2)


@pytest.mark.parametrize("count", [4, 40])
def test_tasks_that_only_sleep_fill_a_loaded_and_seemingly_slow_agent(count):
    outcome = run([agent("a"), agent("b", speed=2, load=1, benchmark=0.5)], count, 1)
    assert shares(outcome) == {"a": count / 2, "b": count / 2}


@pytest.mark.parametrize(("slow", "fast"), ["bc", "cb"])
def test_measured_speed_overrules_the_benchmark(slow, fast):
    plans = [agent("a", slots=0), agent(slow, 1, speed=0.1, benchmark=2), agent(fast, 1, speed=1, benchmark=0.5)]
    outcome = run(plans, 115, 0.1)
    last_starts = {row.agent: row.started for row in sorted(outcome.trace, key=lambda row: row.started)}
    # The slow agent is idle at the end, and still is not given what the fast one would finish sooner.
    assert last_starts[slow] + 1 <= last_starts[fast] + 0.2
    assert outcome.utilization > 0.95


def test_an_agent_that_joins_in_mid_run_gets_work():
    outcome = run([agent("a"), agent("b"), agent("late", joins_at_s=3)], 100, 0.5)
    assert 3 < min(row.started for row in outcome.trace if row.agent == "late") < 4


@POLICIES
def test_work_flows_at_full_rate_through_a_login_node(policy):
    workers = [agent(f"w{number}", listens=False) for number in range(6)]
    outcome = run([agent("laptop", 0, listens=False), agent("login", 0), *workers], 1200, 0.05, policy)
    assert outcome.utilization > 0.9


def test_tasks_find_the_one_agent_that_has_the_program():
    plans = [agent(f"a{number}", has_program=number == 11) for number in range(16)]
    assert shares(run(plans, 10, 0.1)) == {"a11": 10}


def test_a_program_that_nobody_has_fails_the_bag():
    outcome = run([agent(f"a{number}", has_program=False) for number in range(8)], 30, 0.1)
    assert outcome.trace == []
    assert outcome.makespan_s < 5


@pytest.mark.parametrize("seconds", [0.00005, 0.001])
def test_tiny_tasks_cost_few_messages(seconds):
    outcome = run([agent(f"a{number}") for number in range(4)], 10_000, seconds)
    assert outcome.messages < 1000
    assert outcome.makespan_s < 10_000 * seconds / 2


def test_a_bag_that_cannot_run_is_reported():
    with pytest.raises(Stalled, match="3 tasks did not start"):
        run([agent("a", slots=0)], 3, 1)


def test_batches_of_tiny_tasks_cause_few_messages():
    outcome = run([agent("keeper", 0), agent("a", 1), agent("b", 1)], 20_000, 0.001)
    assert outcome.utilization > 0.9
    assert outcome.messages < 60 * outcome.makespan_s


def test_a_keeper_without_slots_hears_that_its_first_tiny_tasks_are_done():
    keeper = agent("keeper", 0, tuning=Tuning(window_tasks=2))
    assert run([keeper, agent("a", 1)], 20, 0.0005).makespan_s < 1
