"""Two agents that cannot hear each other share a directory, whose marker decides between them."""

import itertools

import pytest

from bagflow_agent.core.keeping.term.marker import BARRED, Marker
from bagflow_agent.sim.faults.plans import Violation
from bagflow_agent.sim.simulation import BAG
from support.lan import Lan, how, who


def test_a_healthy_mesh_makes_no_marker():
    lan = Lan([3.0] * 20, agents=5)
    lan.finish(within_s=30)
    assert not lan.world.markers


@who
@how
def test_a_short_silence_between_two_agents_loses_no_work(is_keeper, silence):
    lan = Lan([80.0] * 4, agents=2, slots=2)
    silence(lan, lan.victim(is_keeper), 30)
    lan.finish(within_s=130)
    assert set(lan.starts().values()) == {1}
    lan.run_for(1)
    assert lan.world.markers == {BAG: ""}


def test_the_side_without_the_marker_waits_even_after_the_other_has_finished():
    lan = Lan([20.0] * 4, agents=2)
    copy = lan.victim(is_keeper=False)
    lan.cut_off(copy)
    lan.finish(within_s=150)
    before = lan.starts()
    lan.run_for(300)
    assert copy.node.shares()[BAG].unfit == BARRED
    assert lan.starts() == before
    lan.finish(within_s=0)


def test_without_the_marker_the_two_sides_would_overlap(monkeypatch):
    monkeypatch.setattr(Marker, "contest", lambda marker: None)
    lan = Lan([100.0] * 2, agents=2, slots=2)
    lan.cut_off(lan.victim(is_keeper=False))
    lan.run_for(400)
    with pytest.raises(Violation, match="wrote at once"):
        lan.finish(within_s=0)


def test_keepers_that_do_not_share_the_directory_contend_through_agents_that_do():
    lan = Lan([70.0] * 12, agents=6)
    holders = [machine for machine in lan.machines() if BAG in machine.node.replicas]
    lan.world.outsiders = {machine.plan.name for machine in holders}
    sharer = next(machine for machine in lan.machines() if machine not in holders)
    lan.cut_off(sharer, along_with=[machine for machine in holders if not machine.node.keeper(BAG)])
    lan.run_for(30)
    markers = [keeper.marker for machine in lan.machines() if (keeper := machine.node.keeper(BAG))]
    assert sorted((marker.is_owned, marker.is_barred) for marker in markers) == [(False, True), (True, False)]
    lan.run_for(600)
    lan.finish(within_s=0)


def test_the_marker_passes_on_when_its_owner_dies_and_no_overtaken_run_goes_on():
    lan = Lan([70.0] * 2, agents=2)
    keeper, copy = lan.victim(is_keeper=True), lan.victim(is_keeper=False)
    lan.cut_off(copy)
    while lan.starts().total() < 3:
        lan.run_for(1)
    keeper.crash(resets_links=False)
    lan.run_for(15)
    assert lan.starts().total() == 4
    lan.finish(within_s=200)


def test_a_keeper_that_slept_through_the_end_of_the_bag_does_not_resume_its_run():
    lan = Lan([20.0] * 2, agents=2)
    keeper = lan.victim(is_keeper=True)
    lan.cut_off(keeper)
    keeper.freeze()
    lan.finish(within_s=150)
    lan.run_for(1)
    keeper.thaw()
    lan.run_for(150)
    lan.finish(within_s=0)


@who
def test_work_goes_on_within_fifteen_seconds_of_each_power_cut(is_keeper):
    lan = Lan([0.5] * 400, agents=3)
    for _ in range(2):
        lan.run_for(25)
        lan.victim(is_keeper).crash(resets_links=False)
    lan.finish(within_s=200)
    times = lan.start_times()
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < 15
