"""Two agents that cannot hear each other share a directory, whose marker decides between them."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent.sim.faults.lan import Lan
from agent.sim.faults.test_silence import how, who
from bagflow_agent.core.effects import SwapMarker
from bagflow_agent.core.keeping.keeper import BARRED
from bagflow_agent.core.leases.marker import Marker
from bagflow_agent.execution.leases.marker import swap_marker
from bagflow_agent.sim.faults.promises import Violation
from bagflow_agent.sim.simulation import BAG
from bagflow_proto.v1.bag_pb2 import Directory
from e2e.faults.test_real_agents import GATED, open_gate, starts
from support.harness import wait_until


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
    holders = [host for host in lan.hosts() if BAG in host.node.replicas]
    lan.world.outsiders = {host.plan.name for host in holders}
    sharer = next(host for host in lan.hosts() if host not in holders)
    lan.cut_off(sharer, along_with=[host for host in holders if not host.node.keeper(BAG)])
    lan.run_for(30)
    markers = [keeper.marker for host in lan.hosts() if (keeper := host.node.keeper(BAG))]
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


def test_an_agent_that_restarts_alone_removes_a_marker_that_was_left_behind(mesh):
    agent = mesh.start()
    bag = mesh.submit("--range", "1-1", GATED.format(0))
    wait_until(lambda: starts(mesh), "the task to start")
    agent.kill()
    directory = Directory(kind=Directory.KIND_FIXED, path=os.fsencode(mesh.cwd))
    assert swap_marker(SwapMarker(bag, directory, "", "1.1")).token == "1.1"
    open_gate(mesh)
    agent.restart()
    mesh.run("wait", bag)
    wait_until(lambda: not list(mesh.cwd.glob(".bagflow*")), "the marker to be removed")


def swap(path, old, new):
    return swap_marker(SwapMarker("../a bag", Directory(kind=Directory.KIND_FIXED, path=os.fsencode(path)), old, new))


def test_of_many_swaps_on_disk_one_succeeds(tmp_path):
    old = ""
    with ThreadPoolExecutor(8) as pool:
        for turn in range(20):
            swaps = {new: pool.submit(swap, tmp_path, old, new) for new in (f"{n}.{turn}" for n in range(8))}
            (old,) = (new for new, news in swaps.items() if news.result().token == new)
    assert swap(tmp_path, "9.99", "").token == old
    assert swap(tmp_path, old, "").token == ""
    assert not os.listdir(tmp_path)


def test_a_directory_that_is_missing_or_read_only_gets_no_marker(tmp_path):
    assert swap(tmp_path / "missing", "", "1.1").is_unusable
    tmp_path.chmod(0o555)
    assert swap(tmp_path, "", "1.1").is_unusable == (not os.access(tmp_path, os.W_OK))
