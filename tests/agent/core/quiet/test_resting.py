"""Finished bags cost nothing, and still keep their copies and find a keeper."""

import pytest

from bagflow_agent.core.quiet.agenda import BAGS_AT_ONCE, PAUSE_S
from bagflow_proto.v1.bag_pb2 import Retry
from support.crowd import Crowd

BAGS = 20
ALL = ["a0", "a1", "a2"]


def finished(count=BAGS, **spec):
    crowd = Crowd()
    bags = crowd.submit(count, **spec)
    crowd.run_for(20)
    assert crowd.have_succeeded(bags)
    return crowd, bags


def test_an_idle_mesh_says_no_more_with_finished_bags_than_without():
    empty = Crowd()
    empty.run_for(20)
    frames, entries = finished()[0].cost_of(60)
    assert frames <= empty.cost_of(60)[0] + 6
    assert not entries


@pytest.mark.parametrize("names", [ALL, ["a0"], ["a1"]], ids=["all", "keeper", "copy"])
def test_a_restart_writes_nothing_and_makes_no_keeper(names):
    crowd, bags = finished(name="sweep")
    crowd.restart(*names)
    frames, entries = crowd.cost_of(30)
    assert frames < 300
    assert not entries
    assert not any(map(crowd.keepers, bags))
    assert all(crowd[name].node.bags_called("sweep") == bags for name in ALL)
    (status,) = (it for name in ALL if (it := crowd[name].node.status(bags[0])).keeper)
    assert sorted([status.keeper, *status.copies]) == ALL


@pytest.mark.parametrize("asked", ALL)
def test_a_resting_bag_gets_one_keeper_as_soon_as_it_is_looked_for(asked):
    crowd, (wanted, *others) = finished()
    crowd.restart(*ALL)
    crowd.run_for(10)
    crowd[asked].tell(crowd[asked].keeper_paths.finding, wanted)
    crowd.run_for(0.2)
    (keeper,) = crowd.keepers(wanted)
    assert len(keeper.status().copies) == 2
    crowd.run_for(20)
    assert crowd.keepers(wanted) == [keeper]
    assert not any(map(crowd.keepers, others))


@pytest.mark.parametrize(("lost", "has_restarted"), [("a0", False), ("a1", False), ("a0", True)])
def test_a_lost_copy_is_replaced_at_a_bounded_pace(lost, has_restarted):
    crowd, bags = finished(3 * BAGS_AT_ONCE)
    if has_restarted:
        crowd.restart(*ALL)
        crowd.run_for(10)
    spare = crowd.start("spare")
    assert not crowd.cost_of(10)[1]
    crowd[lost].crash(resets_links=True)
    for _ in range(50):
        before = len(spare.node.replicas)
        crowd.run_for(PAUSE_S)
        assert len(spare.node.replicas) - before <= 2 * BAGS_AT_ONCE
    assert all(len(crowd.holders(bag)) == 3 and len(crowd.keepers(bag)) == 1 for bag in bags)


def test_a_lone_agent_copies_its_bags_to_the_first_that_join():
    crowd = Crowd(agents=1)
    bags = crowd.submit(20)
    crowd.run_for(10)
    crowd.start("a1")
    crowd.run_for(3)
    assert all(crowd.holders(bag) == ["a0", "a1"] for bag in bags)


@pytest.mark.parametrize("has_restarted", [False, True])
def test_holders_that_leave_together_pass_their_bags_on(has_restarted):
    crowd, bags = finished()
    if has_restarted:
        crowd.restart(*ALL)
        crowd.run_for(10)
    crowd.start("heir")
    crowd.run_for(10)
    for name in ALL:
        crowd[name].leave(30)
    crowd.run_for(20)
    assert all(crowd.holders(bag) == ["heir"] for bag in bags)


def test_a_copy_that_missed_a_retry_catches_up_although_all_rest():
    crowd = Crowd()
    bags = crowd.submit(20)
    crowd.mesh.bags[bags[0]].failing[1] = 1
    crowd.run_for(10)
    crowd["a2"].crash(resets_links=True)
    crowd.run_for(10)
    crowd["a0"].tell(crowd["a0"].node.rouse, bags[0])
    crowd.run_for(1)
    (machine,) = (it for it in crowd.mesh.living() if it.node.keeper(bags[0]))
    machine.post(0.0, machine.node.keeper(bags[0]).retry, Retry())
    crowd.run_for(10)
    crowd.restart(*ALL)
    crowd.run_for(20)
    assert all(crowd[name].node.status(bags[0]).succeeded == 1 for name in ALL)
    assert not any(map(crowd.keepers, bags[1:]))


def test_an_agent_that_was_away_learns_which_bags_were_forgotten():
    crowd, bags = finished()
    crowd["a2"].crash(resets_links=True)
    for bag in bags[:10]:
        crowd["a0"].post(0.0, crowd["a0"].node.forget, bag)
    crowd.run_for(5)
    crowd.restart("a2")
    crowd.run_for(10)
    assert list(crowd["a2"].node.replicas) == bags[10:]
