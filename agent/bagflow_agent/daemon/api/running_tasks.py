"""Describes the tasks that run on this agent, for `results --running`."""

import time
from collections.abc import Iterator

from bagflow_agent.core.node import Node
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.client_pb2 import Share
from bagflow_proto.v1.health_pb2 import RunningTask

# The answers of all agents share one message, and a value may have megabytes.
_MAX_VALUE_BYTES = 4096


def running_details(node: Node, bag: str, share: Share) -> Iterator[RunningTask]:
    """Of a batch of tiny tasks, which run one after another, only the first."""
    spec, runs = node.spec_of(bag), set[int]()
    for number in unpack(share.running_tasks):
        position = node.find_task(bag, number)
        if spec is not None and position is not None and position.since is not None and position.run not in runs:
            runs |= {position.run} - {0}
            values = [value[:_MAX_VALUE_BYTES] for value in position.task.values] if spec.HasField("command") else []
            yield RunningTask(task=number, values=values, seconds=time.monotonic() - position.since)
