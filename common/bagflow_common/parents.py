"""The limits on a task's parents, and how a result says which of their values its task saw."""

from collections.abc import Iterable
from hashlib import blake2b

from bagflow_proto.limits import MAX_INLINE_BYTES, MIB
from bagflow_proto.v1.bag_pb2 import Data, Task

MAX_PARENTS = 250_000
# A task carries its parents' inline values in one message. With more than this, it fails and is never started.
MAX_PARENT_VALUE_BYTES = 16 * MIB
# So many parents stay within that limit, whatever their values.
ALWAYS_FITTING_PARENTS = MAX_PARENT_VALUE_BYTES // MAX_INLINE_BYTES // 2


def check_parents(task: Task) -> None:
    """Raises ValueError, naming the fault."""
    parents = task.after[:]
    if len(parents) > MAX_PARENTS:
        raise ValueError(f"task {task.number} has {len(parents):,} parents, and the limit is {MAX_PARENTS:,}")
    if parents and not (parents[0] > 0 and parents[-1] < task.number and parents == sorted(set(parents))):
        raise ValueError(f"the parents of task {task.number} must be earlier tasks of its bag, in ascending order")


def fingerprint(values: Iterable[Data]) -> int:
    """A hash of the parents' values, in order. It does not depend on where a large one is kept."""
    contents = [value.inline or value.remote.blob.digest or value.blob.digest for value in values]
    digest = blake2b(b"".join([len(content).to_bytes(4) + content for content in contents]), digest_size=8).digest()
    return int.from_bytes(digest)
