"""How long results wait for company."""

from types import SimpleNamespace

import pytest

from bagflow_agent.core.holding.uplink import BRIEF_LINGER_S, LINGER_S, Uplink
from bagflow_proto.v1.bag_pb2 import Result
from bagflow_proto.v1.peer_pb2 import Report


@pytest.mark.parametrize(
    ("backlog_s", "task_s", "wait_s"),
    [(0, 0.001, 0), (0.1, 0.001, 0.05), (60, 0.001, BRIEF_LINGER_S), (60, 1, LINGER_S)],
)
def test_only_tiny_results_that_are_far_from_the_last_wait_long(backlog_s, task_s, wait_s):
    uplink = Uplink(SimpleNamespace(now=0.0), "bag")
    uplink.add([Result(task=1)])
    assert uplink.due_at(backlog_s, task_s) == wait_s


def test_the_long_wait_is_not_repeated_at_each_relay():
    uplink = Uplink(SimpleNamespace(now=0.0), "bag")
    uplink.relay(Report(results=[Result(task=1)]))
    assert uplink.due_at(60, 0.001) == LINGER_S
