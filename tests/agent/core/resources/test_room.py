"""Shares of GPUs and named resources, on one agent."""

import pytest

from bagflow import InputError
from bagflow.planning.options import new_spec
from bagflow_agent.core.resources.backfill import Running, Waiting, next_start
from bagflow_agent.core.resources.room import demand_of
from bagflow_agent.core.resources.slots import Slots
from bagflow_common.needs import tasks_at_once, why_unfit
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import Needs

AGENT = AgentInfo(slots=1000, gpus=2, resources={"licence": 5})


def demand(**options):
    return demand_of(new_spec(options).needs, AGENT)


@pytest.mark.parametrize(
    ("gpus", "on_each"),
    [(1, 1), (1.0, 1), ("0.25", 4), (0.1, 10), (1 / 3, 3), ("1/3", 3), ("0.33", 3), (0.34, 2), (1 / 7, 7), (0.6, 1)],
)
def test_shares_add_up_on_one_device_after_the_other(gpus, on_each):
    slots, seats = Slots(AGENT), []
    while slots.vacant.holds(demand(gpus=gpus)):
        seats.append(slots.take(demand(gpus=gpus)))
    slots.check_invariants(seats)
    assert [seat.gpus for seat in seats] == [[0]] * on_each + [[1]] * on_each
    assert tasks_at_once(new_spec({"gpus": gpus}).needs, AGENT) == 2 * on_each


def test_a_share_never_straddles_two_devices_and_keeps_one_whole_if_it_can():
    slots = Slots(AGENT)
    first, second = slots.take(demand(gpus=0.7)), slots.take(demand(gpus=0.6))
    assert not slots.vacant.holds(demand(gpus=0.5)) and not slots.vacant.holds(demand(gpus=0.3).times(3))
    slots.free(first)
    assert slots.take(demand(gpus=0.4)).gpus == second.gpus
    assert slots.vacant.holds(demand(gpus=1))


def test_a_share_passes_a_whole_gpu_task_only_on_another_device():
    def passes(ages_s):
        slots = Slots(AGENT)
        running = [Running(slots.take(demand(gpus=share)).room, age_s, None) for share, age_s in ages_s.items()]
        return next_start([Waiting(demand(gpus=1), None), Waiting(demand(gpus=0.25), None)], slots.vacant, running, 0)

    assert (passes({0.7: 1, 0.6: 9}), passes({0.7: 9, 0.6: 1})) == (None, 1)


def test_a_stored_bag_still_takes_whole_gpus():
    assert Slots(AGENT).take(demand_of(Needs.FromString(b"\x18\x02"), AGENT)).gpus == [0, 1]


def test_resources_are_counted_across_bags():
    slots = Slots(AGENT)
    seat = slots.take(demand(resources={"licence": 3}))
    assert slots.vacant.count(demand(resource=["licence=2"])) == 1
    assert not slots.vacant.holds(demand(resources={"licence": 3}))
    slots.free(seat)
    assert slots.vacant.count(demand(resources="licence=1")) == 5
    assert why_unfit(new_spec({"resources": {"fpga": 1}}), AGENT) == "has 0 of the resource fpga, and a task needs 1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 1.5}, "a share lies on one GPU; ask for 2"),
        ({"gpus": 1e-9}, "the least share"),
        *(({"gpus": it}, "whole number, or a share") for it in (-1, "nan", "inf", "1/0", "half", "1e999999999", "")),
        ({"resources": ["licence"]}, "NAME=N"),
        ({"resources": 3}, "NAME=N"),
        ({"resources": {"*": 1}}, "no name for a resource"),
        *(({"resources": {"licence": it}}, "whole number") for it in (-1, 0.5, "many", 10**20)),
        ({"resources": ["a=1", "a=2"]}, "twice"),
        *(({"max_fails": it}, "--max-fails must be") for it in (0, -1, "0%", "101%", "%", 0.5, "x")),
    ],
)
def test_bad_needs_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        new_spec(options)
