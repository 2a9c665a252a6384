"""The keeper's part in `--max-fails`. A bag is halted while its log has that many failures, until a retry."""

from collections.abc import Iterable

from pyroaring import BitMap

from bagflow_agent.core.log.state import BagState
from bagflow_common.failure_limit import failure_limit
from bagflow_proto.v1.bag_pb2 import TASK_STATE_CANCELLED, Result


def fails_left(state: BagState, safe_state: BagState) -> int | None:
    """How many more failures halt the bag, or None if it has no limit. Only safe failures count."""
    if not (state.spec.max_fails or state.spec.max_fails_percent):
        return None
    known = safe_state if safe_state.round == state.round else state
    if (limit := failure_limit(state.spec, known.total, known.seal is not None)) is None:
        return None
    return max(0, limit - known.marks["failed"].difference_cardinality(known.succeeded))


def cancelled_in_queues(results: Iterable[Result]) -> BitMap:
    """The tasks that their holders gave up unstarted, so that a retry need not wait for their leases to end."""
    return BitMap([result.task for result in results if result.state == TASK_STATE_CANCELLED and not result.error])
