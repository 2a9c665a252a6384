"""What an agent and the supervisor of its traced tasks say to each other, framed as with a shepherd."""

from typing import Any, NamedTuple

# To the supervisor: (FOLLOW, the shepherd's pid, directory, PYTHONPATH) before a batch, and (TAKE,) as each job ends.
# From it: (why this machine cannot trace, or "",), and then a Trace for each TAKE.
# A supervisor that gets (FOLLOW_WORKER,) answers that worker alone, through a file of this name in its folder.
FOLLOW, TAKE, FOLLOW_WORKER = range(3)
EXCHANGE_FILE = b".bagflow-footprint"

# The fields of a protobuf message, since the supervisor runs without protobuf.
Fields = dict[str, Any]


class Trace(NamedTuple):
    """What the supervisor saw of one job."""

    footprint: Fields | None  # None if some of what the task did was out of sight
    privileged: bytes = b""  # the program for which the task was killed
    had_effects: bool = False  # whether the task had written or connected to anything by then
