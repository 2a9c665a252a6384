"""Which pool grows, and which agents may stop together."""

import math

from bagflow.deploy.growth import Backlog, Supply, next_to_grow
from bagflow.deploy.launches import Launch
from bagflow.deploy.pools import Pool
from bagflow.deploy.provider import Order
from bagflow.deploy.taking_down import safe_to_stop
from bagflow_proto.v1.bag_pb2 import BagSpec, Needs
from bagflow_proto.v1.client_pb2 import BagStatus


def supply(price=0, **state):
    return Supply(Pool("p", "ray", 4, price, 10, 60, Order(slots=4), [""]), **state)


def backlog(waiting, seats=1, task_s=1.0, **spec):
    return [Backlog(BagSpec(id="b", **spec), waiting, seats, task_s)]


def test_the_backlog_must_outlast_the_start_up_and_paid_idleness():
    assert not next_to_grow([supply()], backlog(9))
    assert next_to_grow([supply()], backlog(11))
    assert not next_to_grow([supply(price=1)], backlog(69))
    assert next_to_grow([supply(price=1)], backlog(71))


def test_the_next_pool_waits_until_the_first_is_late():
    first, second = supply(launched=4, coming=4), supply()
    assert not next_to_grow([first, second], backlog(160))
    first.late = 4
    assert next_to_grow([first, second], backlog(160)) is second


def test_nothing_starts_that_could_not_help():
    assert not next_to_grow([supply()], backlog(99, needs=Needs(cores=5)))
    assert not next_to_grow([supply()], backlog(99, needs=Needs(labels={"site": "x"})))
    assert not next_to_grow([supply()], backlog(99, max_running=1))
    assert not next_to_grow([supply(barred={"b"}), supply(is_resting=True)], backlog(99))


def test_one_agent_finds_out_about_tasks_that_none_can_run():
    assert next_to_grow([supply()], backlog(99, 0, math.inf))
    assert not next_to_grow([supply(launched=1, coming=1)], backlog(99, 0, math.inf))


def test_a_bag_keeps_a_holder():
    a, b, c = (Launch("ssh", "", "m", "", id=name) for name in "abc")
    assert safe_to_stop([a, b, c], [BagStatus(keeper="h-a", copies=["h-b", "h-c"])]) == [b, c]
    assert safe_to_stop([a, b], [BagStatus(keeper="h-a", copies=["h-b", "other"])]) == [b, a]
