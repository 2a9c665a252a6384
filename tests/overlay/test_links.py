"""Joining, noticing dead links, and healing."""

import pytest

from bagflow_overlay.actions import Close, Dial
from bagflow_overlay.links import MAX_DEGREE, MAX_LINKS
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_CENTRALIZED as CENTRALIZED
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED as DECENTRALIZED
from overlay.virtual_mesh import Mesh, plane

real_builders = pytest.mark.parametrize("kind", [DECENTRALIZED, CENTRALIZED], ids=["decentralized", "centralized"])


def pair(seed=0):
    mesh = Mesh(DECENTRALIZED, plane(2), seed)
    one, other = mesh.add(0), mesh.add(1)
    return mesh.run(5), one, other


def test_round_trips_are_measured_and_follow_a_change(seed=0):
    mesh, one, other = pair(seed)
    assert one.overlay.neighbours[other.id].rtt_s == pytest.approx(mesh.rtts_s[0][1], rel=0.06)
    mesh.rtts_s[0][1] = mesh.rtts_s[1][0] = 0.5
    mesh.run(10)
    assert one.overlay.estimate_rtt_s(other.id) == pytest.approx(0.5, rel=0.06)
    assert one.overlay.estimate_rtt_s(12345) is None
    assert one.overlay.known_addresses() == other.info.addresses


def test_a_seed_that_starts_late_is_joined_even_by_an_agent_that_has_company(seed=0):
    mesh = Mesh(DECENTRALIZED, plane(1), seed)
    early = mesh.add(join=["late:1"])
    mesh.add(join=early.info.addresses)
    mesh.run(100)
    assert mesh.counts[Dial] < 30
    mesh.add(join=[], address="late:1")
    assert mesh.run(9).connected()


def test_an_agent_told_to_join_itself_dials_once():
    mesh = Mesh(DECENTRALIZED, plane(1))
    mesh.add(join=["me:1"], address="me:1")
    assert mesh.run(30).counts[Dial] == 1


def test_a_silent_peer_is_dropped_after_about_five_seconds(seed=0):
    mesh, one, other = pair(seed)
    revision = one.overlay.revision
    mesh.kill(other, silently=True)
    mesh.run(3.5)
    assert other.id in one.overlay.neighbours
    mesh.run(2.5)
    assert not one.overlay.neighbours
    assert one.overlay.revision != revision


def test_both_ends_notice_a_one_way_link(seed=0):
    mesh, one, other = pair(seed)
    mesh.passes = lambda sender, reader: sender is one
    mesh.run(6.5)
    assert not one.overlay.neighbours
    assert not other.overlay.neighbours


def test_a_short_stall_of_a_peer_and_a_long_one_of_the_whole_machine_blame_nobody(seed=0):
    mesh, one, other = pair(seed)
    other.frozen_until = mesh.now + 3.5
    mesh.run(10)
    one.frozen_until = other.frozen_until = mesh.now + 60
    assert mesh.run(70).counts[Close] == 0


def test_any_frame_keeps_a_link_alive():
    mesh, one, other = pair()
    mesh.kill(other, silently=True)
    for _ in range(20):
        one.overlay.heard(other.id, mesh.run(1).now)
    assert other.id in one.overlay.neighbours


@real_builders
def test_a_frozen_agent_comes_back(kind, seed=0):
    mesh = Mesh(kind, plane(3), seed).populate(3).run(10)
    sleeper = mesh.agents[min(mesh.agents)]
    sleeper.frozen_until = mesh.now + 30
    assert not mesh.run(29).graph()[sleeper.id]
    assert mesh.run(4).connected()


@pytest.mark.parametrize(("kind", "outage_s"), [(DECENTRALIZED, 8), (CENTRALIZED, 40)], ids=["brief", "long"])
def test_parts_merge_after_a_partition(kind, outage_s, seed=0):
    mesh = Mesh(kind, plane(2), seed).populate(13).run(10)
    mesh.passes = lambda sender, reader: sender.site == reader.site
    assert not mesh.run(outage_s).connected()
    mesh.passes = lambda sender, reader: True
    assert mesh.run(10).connected()
    assert mesh.run(15).max_degree() <= MAX_DEGREE


def test_a_peer_restarted_without_seeds_is_found_at_its_old_address(seed=0):
    mesh = Mesh(DECENTRALIZED, plane(1), seed).populate(4).run(5)
    old = list(mesh.agents.values())[-1]
    mesh.kill(old)
    mesh.run(10).add(join=[], address=old.info.addresses[0])
    assert mesh.run(7).connected()
    mesh.run(10).counts.clear()
    assert mesh.run(100).counts[Dial] == 0


@real_builders
def test_a_link_pinned_at_one_end_is_kept_and_redialled_at_once(kind, seed=0):
    mesh = Mesh(kind, plane(4), seed)
    one, other = mesh.add(0), mesh.add(1)
    other.overlay.pinned = {one.id}
    mesh.run(2).populate(4)
    token = one.connections[other.id]
    assert mesh.run(20) and one.connections[other.id] is token
    mesh.cut(one, other)
    assert one.id not in mesh.run(0.001).graph()[other.id]
    assert one.id in mesh.run(4.5 * mesh.rtts_s[0][1]).graph()[other.id]


@real_builders
@pytest.mark.parametrize("listens", [False, True], ids=["dial-only", "firewalled"])
def test_fifty_workers_stay_behind_one_login_node(kind, listens, seed=0):
    mesh = Mesh(kind, plane(1), seed)
    login = mesh.add()
    mesh.may_dial = lambda dialler, listener: listener is login
    for _ in range(50):
        mesh.add(listens=listens)
    assert mesh.run(5 if listens else 1).connected()
    revision = login.overlay.revision
    mesh.run(25)
    assert login.overlay.revision == revision


def test_a_login_node_takes_no_more_than_its_limit():
    mesh = Mesh(DECENTRALIZED, plane(1))
    login = mesh.add()
    for _ in range(MAX_LINKS + 3):
        mesh.add(listens=False)
    assert len(mesh.run(2).graph()[login.id]) == MAX_LINKS


@real_builders
def test_agents_that_only_dial_spread_over_the_listeners(kind, seed=0):
    mesh = Mesh(kind, plane(2), seed).populate(4).run(2)
    for number in range(12):
        mesh.add(number % 2, listens=False)
    assert mesh.run(40).connected()
    assert mesh.max_degree() <= MAX_DEGREE
    assert all(mesh.connected(without=id_) for id_ in mesh.agents)


@real_builders
def test_two_clusters_that_share_only_a_gateway_stay_joined(kind, seed=0):
    mesh = Mesh(kind, plane(3), seed)
    gateway = mesh.add(2)
    mesh.may_dial = lambda dialler, listener: listener is gateway or dialler.site == listener.site
    for number in range(26):
        mesh.add(number % 2)
    mesh.run(15)
    for _ in range(70):
        assert mesh.run(0.5).connected()
    assert mesh.max_degree() <= MAX_DEGREE
