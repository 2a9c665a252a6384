"""How long results wait for company."""

import pytest

from agent.core.holder import Holder
from bagflow_agent.core.lifecycle.table import Event, State
from bagflow_agent.core.shared.tuning import DEFAULT_TUNING
from bagflow_proto.v1.bag_pb2 import Result
from bagflow_proto.v1.peer_pb2 import Report


@pytest.mark.parametrize(
    ("backlog_s", "task_s", "wait_s"),
    [(0, 0.001, 0), (0.1, 0.001, 0.05), (60, 0.001, DEFAULT_TUNING.brief_linger_s), (60, 1, DEFAULT_TUNING.linger_s)],
)
def test_only_tiny_results_that_are_far_from_the_last_wait_long(backlog_s, task_s, wait_s):
    holding = Holder().holding
    holding.uplink.add([Result(task=1)], holding.states.apply(State.ABSENT, Event.ARRIVE, [1]))
    assert holding.uplink.due_at(backlog_s, task_s) == wait_s


def test_the_long_wait_is_not_repeated_at_each_relay():
    uplink = Holder().holding.uplink
    uplink.relay(Report(results=[Result(task=1)]))
    assert uplink.due_at(60, 0.001) == DEFAULT_TUNING.linger_s
