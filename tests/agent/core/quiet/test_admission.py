"""Bags that wait for their turn cost nothing, and hold up no bag that could run."""

import pytest

from bagflow_proto.limits import GIB
from bagflow_proto.v1.bag_pb2 import Needs
from bagflow_proto.v1.client_pb2 import Cancel
from support.crowd import Crowd

HOUR_S = 3600


def behind_busy_slots(count, **spec):
    crowd = Crowd()
    crowd.submit(1, [HOUR_S] * 3)
    crowd.run_for(2)
    bags = crowd.submit(count, **spec)
    crowd.run_for(5)
    return crowd, bags


@pytest.mark.parametrize("spec", [{}, {"durations_s": [1, 1]}, {"needs": Needs(gpus=1)}], ids=["one", "two", "unmet"])
def test_a_longer_line_costs_no_more(spec):
    short, long = (behind_busy_slots(count, **spec)[0] for count in (20, 100))
    assert long.cost_of(6)[0] < 1.3 * short.cost_of(6)[0]
    assert all(len(machine.node.shares()) < 12 for machine in long.mesh.living())


def test_a_series_of_brief_bags_takes_a_few_frames_each():
    crowd, bags = Crowd(), []
    frames = crowd.mesh.network.messages
    for _ in range(100):
        bags += crowd.submit()
        crowd.run_for(0.02)
    crowd.run_for(0.2)
    assert crowd.have_succeeded(bags)
    assert crowd.mesh.network.messages - frames < 8 * len(bags)


@pytest.mark.parametrize("task_s", [0.1, 2])
def test_one_task_bags_fill_every_slot(task_s):
    crowd = Crowd(agents=3, slots=3)
    bags = crowd.submit(45, [task_s])
    crowd.run_for(1.2 * 5 * task_s + 0.5)
    assert crowd.have_succeeded(bags)
    assert set(crowd.starts().values()) == {1}


@pytest.mark.parametrize(
    "spec", [{"needs": Needs(gpus=1)}, {"needs": Needs(memory_bytes=2**60)}], ids=["gpu", "memory"]
)
def test_bags_that_fit_nowhere_hold_up_no_others(spec):
    crowd = Crowd()
    crowd.submit(50, **spec)
    crowd.run_for(1)
    bags = crowd.submit(5)
    crowd.run_for(1)
    assert crowd.have_succeeded(bags)


def test_bags_start_once_an_agent_meets_their_needs():
    crowd = Crowd()
    bags = crowd.submit(50, needs=Needs(gpus=1))
    crowd.run_for(5)
    crowd.start("gpu", gpus=1)
    crowd.run_for(10)
    assert crowd.have_succeeded(bags)


def test_an_agent_that_joins_runs_the_bags_that_fit_from_behind_slightly_larger_ones():
    crowd = Crowd(agents=1, memory_bytes=GIB)
    crowd.submit(20, needs=Needs(memory_bytes=15 * GIB))
    bags = crowd.submit(2, needs=Needs(memory_bytes=9 * GIB))
    crowd.run_for(1)
    crowd.start("large", memory_bytes=12 * GIB)
    crowd.run_for(5)
    assert crowd.have_succeeded(bags)


@pytest.mark.parametrize("spec", [{"priority": 1, "durations_s": [1, 1]}, {}], ids=["urgent", "one task"])
def test_some_bags_pass_a_line_of_large_ones(spec):
    crowd = Crowd()
    crowd.submit(40, [1] * 50)
    crowd.run_for(2)
    bags = crowd.submit(**spec)
    crowd.run_for(8)
    assert crowd.have_succeeded(bags)


@pytest.mark.parametrize(
    ("fault", "at_most_once"), [("death", False), ("freeze", False), ("restart", True), ("departure", True)]
)
def test_the_line_outlives_its_keeper_with_no_client(fault, at_most_once):
    crowd = Crowd()
    bags = crowd.submit(30, [0.5], at_most_once=at_most_once)
    crowd.run_for(0.7)
    if fault == "restart":
        crowd.restart("a0", "a1", "a2")
    elif fault == "death":
        crowd["a0"].crash(resets_links=True)
    elif fault == "departure":
        crowd["a0"].leave(30)
    else:
        crowd["a0"].freeze()
        crowd.clock.call_at(crowd.clock.now + 12, crowd["a0"].thaw)
    crowd.clock.run(crowd.clock.now + 90, lambda: len(crowd.starts()) == len(bags))
    crowd.run_for(15)
    assert crowd.have_succeeded(bags[20:] if at_most_once else bags)
    assert all(crowd.starts()[bag, 1] == 1 for bag in bags[20:])


def test_bags_that_wait_for_their_home_hold_up_no_others():
    crowd = Crowd(agents=1)
    for _ in range(40):
        (bag,) = crowd.submit(1, [HOUR_S] * 3)
        while (bag, 1) not in crowd.starts():
            assert crowd.clock.now < 25
            crowd.run_for(0.05)
        crowd["a0"].tell(crowd["a0"].node.awaits_home, bag, True)


def test_no_bag_in_line_runs_on_both_sides_of_a_partition():
    crowd = Crowd()
    crowd.submit(1, [9] * 3)
    crowd.run_for(1)
    bags = crowd.submit(24, [0.1])
    crowd.run_for(1)
    heal = crowd.split("a0")
    crowd.run_for(20)
    heal()
    crowd.clock.run(crowd.clock.now + 30, lambda: not any(crowd.mesh.world.markers.values()))
    assert crowd.have_succeeded(bags)
    assert {crowd.starts()[bag, 1] for bag in bags} == {1}
    assert not any(map(crowd.mesh.world.markers.get, bags))


def test_a_bag_that_is_cancelled_in_line_leaves_no_placeholder():
    crowd, bags = behind_busy_slots(14)
    crowd["a2"].crash(resets_links=False)
    crowd.run_for(10)
    assert crowd.mesh.world.markers[bags[-1]]
    (machine,) = (it for it in crowd.mesh.living() if it.node.keeper(bags[-1]))
    machine.post(0.0, machine.node.keeper(bags[-1]).cancel, Cancel())
    crowd.run_for(1)
    assert not crowd.mesh.world.markers[bags[-1]]
