"""When `--max-fails` or `--halt` halts a bag. Keepers, holders and clients must judge that alike."""

import math

from bagflow_proto.v1.bag_pb2 import BagSpec, Halt
from bagflow_proto.v1.client_pb2 import BagStatus


def failure_limit(spec: BagSpec, total: int, is_whole: bool) -> int | None:
    """The number of counted tasks that halts the bag. A percentage needs the whole `total`."""
    if spec.max_fails_percent and is_whole:
        share = total * (spec.max_fails_percent / 100)
        # GNU parallel does not round, so for it 7% of 100 is a little over 7.
        return max(1, math.ceil(share if spec.HasField("halt") else round(share, 6)))
    return spec.max_fails or None


def count_toward_limit(halt: Halt, *, failed: int, succeeded: int) -> int:
    return failed * (halt.counted != Halt.COUNTED_SUCCESSES) + succeeded * (halt.counted != Halt.COUNTED_FAILURES)


def is_halted(status: BagStatus, spec: BagSpec) -> bool:
    """Whether the limit was reached while some tasks were left."""
    limit = failure_limit(spec, status.total, status.HasField("seal"))
    has_run_all = status.HasField("seal") and status.succeeded + status.failed + status.lost == status.total
    if limit is None or has_run_all:
        return False
    # A retry counts successes anew, which the status does not show. A halt cancels what is left.
    succeeded = status.succeeded if status.cancelled or not status.round else 0
    return count_toward_limit(spec.halt, failed=status.failed, succeeded=succeeded) >= limit
