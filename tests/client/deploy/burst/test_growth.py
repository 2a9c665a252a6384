"""Which pool grows."""

import math

from bagflow.deploy.burst.growth import BagBacklog, Supply, next_to_grow
from bagflow.deploy.burst.pools import Pool
from bagflow.deploy.providers.base import AgentSpec
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Needs, Ranks
from bagflow_proto.v1.client_pb2 import BagStatus, Share


def supply(price=0, **state):
    return Supply(Pool("p", "ray", 4, price, 10, 60, AgentSpec(slots=4), [""]), **state)


def backlog(waiting, seats=1, task_s=1.0, **spec):
    return [BagBacklog(BagSpec(id="b", **spec), waiting, seats, task_s)]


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


def test_one_agent_finds_out_how_many_cores_a_host_has():
    hosts = Supply(Pool("p", "ssh", 4, 0, 10, 60, AgentSpec(), ["lab1"]))
    wide = backlog(99, 0, math.inf, needs=Needs(cores=8))
    assert next_to_grow([hosts], wide)
    hosts.sample = AgentInfo(slots=4)
    assert not next_to_grow([hosts], wide)


def barred_after(on_trial, *shares, **spec):
    pool = supply()
    for share in shares:
        pool.learn_from("a", on_trial, [BagStatus(bag="b", spec=BagSpec(**spec), shares=[share])])
    return pool.barred


def test_only_a_new_agents_refusal_rules_out_its_pool():
    refuses = Share(agent="a", unfit="has 9 s to live, and a task may take 60 s")
    assert barred_after({"b"}, refuses) == {"b"}
    assert not barred_after({"b"}, Share(agent="a", running=1), refuses)
    assert not barred_after(set(), refuses)
    assert not barred_after({"b"}, Share(agent="other", unfit="has no slots"))
    assert not barred_after({"b"}, Share(agent="a", unfit="too few agents"), ranks=Ranks(count=4))
