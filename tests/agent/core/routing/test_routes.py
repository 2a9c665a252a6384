"""Which way mail for a keeper goes when links close."""

from itertools import permutations
from types import SimpleNamespace

import pytest

from bagflow_agent.core.routing.routes import Routes
from bagflow_agent.core.shared.outbox import Outbox
from bagflow_agent.core.shared.tuning import DEFAULT_TUNING
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.peer_pb2 import Beacon

ME, KEEPER, BEST, NEARER, FURTHER = range(1, 6)


@pytest.mark.parametrize("arrivals", list(permutations([(BEST, 0.1), (NEARER, 0.15), (FURTHER, 0.25)])))
def test_a_closing_link_is_avoided_by_a_way_that_cannot_lead_back(arrivals):
    neighbours = dict.fromkeys([BEST, NEARER, FURTHER], AgentInfo())
    outbox = Outbox(ME, DEFAULT_TUNING)
    outbox.links.update(neighbours)
    overlay = SimpleNamespace(neighbours=neighbours)
    routes = Routes(
        SimpleNamespace(me=AgentInfo(id=ME), overlay=overlay, outbox=outbox, now=0.0, tuning=DEFAULT_TUNING), []
    )
    for peer, home_s in arrivals:
        routes.receive(peer, Beacon(bag="bag", term=1, keeper=KEEPER, path=[KEEPER], home_s=home_s), one_way_s=0.1)
    assert routes.path("bag") == [BEST, KEEPER]
    del neighbours[BEST]
    assert routes.path("bag") == [NEARER, KEEPER]
    del neighbours[NEARER]
    assert routes.path("bag") is None
