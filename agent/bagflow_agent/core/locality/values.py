"""The values that a task takes from other tasks, and that do not travel inside it."""

from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import Blob, Task

# Less crosses a wide area about as quickly as the task itself, and so has no say in where the task runs.
LARGE_VALUES_BYTES = 1 * MIB


def stored_values(task: Task, unless_on: int | None = None) -> list[Blob]:
    """Leaves out those that the agent `unless_on` is known to have."""
    if not (task.after or task.input_values):
        return []
    blobs = []
    for value in (*task.parent_values, *task.input_values):
        if value.HasField("blob"):
            blobs.append(value.blob)
        elif value.HasField("remote") and (unless_on is None or unless_on not in value.remote.holders):
            blobs.append(value.remote.blob)
    return blobs


def are_large(values: list[Blob]) -> bool:
    return sum(blob.size_bytes for blob in values) >= LARGE_VALUES_BYTES
