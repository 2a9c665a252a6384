"""A delivered bag without a name is forgotten after seven days of its keepers' uptime."""

import random

import pytest

from bagflow_agent.core.effects import Erase, Store
from bagflow_agent.core.node import Node
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED, AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Retry, Seal, Task
from bagflow_proto.v1.client_pb2 import Append, Cancel

HOUR_S = 3600


def start(agent_id, heads):
    stored = {"b": list(heads)} if heads else {}
    kind = OVERLAY_KIND_DECENTRALIZED
    return Node(AgentInfo(id=agent_id), seeds=[], overlay=kind, rng=random.Random(1), now=0, stored=stored, alone=True)


def is_erased_within(node, heads, days):
    for hour in range(round(days * 24) + 1):
        for effect in node.step(hour * HOUR_S):
            if isinstance(effect, Store):
                heads += [entry.head for entry in effect.entries]
                node.stored(effect.bag, effect.version)
            elif isinstance(effect, Erase):
                return effect.forgotten
    return False


@pytest.mark.parametrize(("name", "delivered", "expires"), [("", True, True), ("", False, False), ("n", True, False)])
def test_only_a_delivered_bag_without_a_name_expires(name, delivered, expires):
    heads = []
    node = start(1, heads)
    keeper = node.create(BagSpec(id="b", name=name), 0)
    keeper.append(Append(seal=Seal()), 0)
    if delivered:
        keeper.deliver(0)
    assert not is_erased_within(node, heads, days=4)
    assert not is_erased_within(start(2, heads), heads, days=2.9)
    assert is_erased_within(start(3, heads), heads, days=0.3) == expires


def test_a_bag_that_was_retried_after_its_delivery_does_not_expire():
    heads = []
    node = start(1, heads)
    keeper = node.create(BagSpec(id="b"), 0)
    keeper.append(Append(tasks=[Task(number=1)], seal=Seal()), 0)
    keeper.cancel(Cancel(), 0)
    keeper.deliver(0)
    keeper.retry(Retry(), 0)
    keeper.cancel(Cancel(), 0)
    assert not is_erased_within(node, heads, days=8)
