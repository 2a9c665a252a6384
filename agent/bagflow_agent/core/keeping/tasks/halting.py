"""The keeper's part in `--max-fails` and `--halt`. A bag is halted once its log reaches the limit, until a retry."""

from collections.abc import Iterable

from pyroaring import BitMap

from bagflow_agent.core.log.state import BagState
from bagflow_common.failure_limit import count_toward_limit, failure_limit
from bagflow_proto.v1.bag_pb2 import TASK_STATE_CANCELLED, Result


def fails_left(state: BagState, safe_state: BagState) -> int | None:
    """How many more failures, or what else `--halt` counts, halt the bag. None means no limit. Only safe ones count."""
    if not (state.spec.max_fails or state.spec.max_fails_percent):
        return None
    known = safe_state if safe_state.round == state.round else state
    if (limit := failure_limit(state.spec, known.total, known.seal is not None)) is None:
        return None
    failed = known.marks["failed"].difference_cardinality(known.succeeded)
    succeeded = max(0, len(known.succeeded) - known.succeeded_before_retry)
    return max(0, limit - count_toward_limit(state.spec.halt, failed=failed, succeeded=succeeded))


def awaits_total(state: BagState) -> bool:
    """As in GNU parallel, no task starts until a percentage of `--halt` can be worked out."""
    return (
        bool(state.spec.max_fails_percent)
        and state.spec.HasField("halt")
        and not (state.spec.max_fails or state.closed)
    )


def cancelled_in_queues(results: Iterable[Result]) -> BitMap:
    """The tasks that their holders gave up unstarted, so that a retry need not wait for their leases to end."""
    return BitMap([result.task for result in results if result.state == TASK_STATE_CANCELLED and not result.error])
