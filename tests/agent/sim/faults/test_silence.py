"""What becomes of long tasks when their agent is frozen, cut off or dead, in virtual time."""

import itertools
import math

import pytest

from bagflow_agent.core.holding.leases import HeldLeases
from bagflow_agent.core.holding.view import CUT_OFF
from bagflow_agent.core.shared.timing import LONG_PATIENCE_S
from bagflow_agent.sim.faults.plans import Violation
from bagflow_agent.sim.simulation import BAG
from bagflow_common.needs import RANK_PATTERNS, RANKS_FEATURE
from bagflow_proto.v1.bag_pb2 import Ranks
from support.lan import Lan, how, who

TEN_MINUTES_S = 600.0


@who
@how
@pytest.mark.parametrize(("age_s", "silent_s"), [(0, 30), (100, 50)])
def test_a_short_silence_loses_no_work(is_keeper, silence, age_s, silent_s):
    lan = Lan([age_s + 80.0] * 5, slots=2)
    lan.run_for(age_s)
    silence(lan, lan.victim(is_keeper), silent_s)
    lan.finish(within_s=80 + 1.25 * silent_s)
    assert set(lan.starts().values()) == {1}
    assert not any(result.starts for result in lan.results())


@who
@how
def test_after_a_long_silence_only_the_second_run_goes_on_and_is_counted(is_keeper, silence):
    lan = Lan([70.0] * 5, slots=2)
    victim = lan.victim(is_keeper)
    its_tasks = {run.task for run in lan.world.executions if run.agent == victim.plan.name}
    silence(lan, victim, LONG_PATIENCE_S + 40)
    lan.finish(within_s=300)
    twice = {task for task, count in lan.starts().items() if count == 2}
    assert twice and twice <= its_tasks
    assert {result.task for result in lan.results() if result.starts == 2} == twice


def test_without_leases_the_two_runs_would_overlap(monkeypatch):
    monkeypatch.setattr(HeldLeases, "until", lambda leases, task: math.inf)
    lan = Lan([70.0] * 5, slots=2)
    lan.freeze(lan.victim(is_keeper=True), LONG_PATIENCE_S + 40)
    with pytest.raises(Violation, match="wrote at once"):
        lan.finish(within_s=300)


@who
@how
def test_queued_tasks_move_on_while_the_running_one_is_waited_for(is_keeper, silence):
    lan = Lan([6.0] * 12)
    lan.run_for(7)
    silence(lan, lan.victim(is_keeper), 35)
    lan.run_for(34)
    assert lan.succeeded() >= 11
    lan.finish(within_s=30)
    assert lan.starts().total() <= 13  # one that is cut off may start another task before it notices


@who
@pytest.mark.parametrize("is_restarted", [False, True], ids=["closed connection", "restarted after a power cut"])
def test_a_death_that_shows_is_not_waited_out(is_keeper, is_restarted):
    lan = Lan([TEN_MINUTES_S] * 3, slots=2)
    lan.run_for(10)
    busy = {run.agent for run in lan.world.executions}
    keeper = lan.victim(is_keeper=True)
    victim = next(
        machine for machine in lan.machines() if (machine is keeper) == is_keeper and machine.plan.name in busy
    )
    victim.crash(resets_links=not is_restarted)
    if is_restarted:
        lan.mesh.start(victim.plan, victim.disk)
    lan.run_for(15)
    assert 2 in lan.starts().values()


def test_a_success_that_only_a_frozen_keeper_has_does_not_cut_the_second_run_short():
    lan = Lan([60.0, 100.0, 100.0])
    keeper = lan.victim(is_keeper=True)
    own = next(run for run in lan.world.executions if run.agent == keeper.plan.name)
    lan.clock.run(own.started_at + lan.bag.tasks[own.task - 1].seconds - 0.5)
    heal = lan.cut_off(keeper)
    lan.run_for(1)
    assert own.task in keeper.node.replicas[BAG].state.succeeded
    keeper.freeze()
    while lan.starts()[own.task] < 2:
        lan.run_for(1)
    keeper.thaw()
    heal()
    lan.finish(within_s=300)


@who
def test_the_last_agent_goes_on_when_the_others_lose_power_together(is_keeper):
    lan = Lan([1.0] * 30)
    survivor = lan.victim(is_keeper)
    for machine in lan.machines():
        if machine is not survivor:
            machine.crash(resets_links=False)
    lan.finish(within_s=80)
    times = lan.start_times()
    # Two faults at once: the survivor drops its links, takes over, and then waits out a lease.
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < 18


def test_a_neighbour_that_vanishes_twice_does_not_cut_its_keeper_off():
    lan = Lan([1.0] * 60, agents=2, at_most_once=True)
    keeper, other = lan.victim(is_keeper=True), lan.victim(is_keeper=False)
    for away_s in (6, 3):
        other.crash(resets_links=False)
        lan.run_for(away_s)
        other = lan.mesh.start(other.plan, other.disk)
        lan.run_for(0.5)
    lan.run_for(120)
    assert not keeper.node.replicas[BAG].state.active
    assert lan.succeeded() >= 56  # each crash may lose the task that ran and the next


def test_an_agent_that_is_cut_off_with_an_at_most_once_bag_says_so():
    lan = Lan([1.0] * 30, at_most_once=True)
    keeper = lan.victim(is_keeper=True)
    for machine in lan.machines():
        if machine is not keeper:
            machine.crash(resets_links=False)
    lan.run_for(100)
    assert keeper.node.shares()[BAG].unfit == CUT_OFF
    assert lan.succeeded() < 30


@who
@how
def test_ranks_sit_out_a_short_silence_of_any_of_their_agents(is_keeper, silence):
    lan = Lan([80.0], features=[RANKS_FEATURE], ranks=Ranks(count=3, pattern=RANK_PATTERNS[0]))
    assert len(lan.world.executions) == 3
    silence(lan, lan.victim(is_keeper), 30)
    lan.run_for(130)
    assert (lan.succeeded(), len(lan.world.executions)) == (1, 3)


def test_a_suspect_whose_result_is_lost_with_a_third_agent_is_not_blamed():
    def holder():
        run = lan.world.executions[-1]
        return next(machine for machine in lan.machines() if machine.plan.name == run.agent)

    lan = Lan([3.0], agents=5, with_output=[1])
    for starts in (2, 3):
        holder().crash(resets_links=True)
        while lan.starts()[1] < starts:
            lan.run_for(0.05)
    while lan.world.executions[-1].finished_at is None:
        lan.run_for(0.05)
    lan.run_for(0.05)  # the keeper has yet to fetch the output
    holder().crash(resets_links=True)
    lan.finish(within_s=30)
    assert lan.starts()[1] == 4
