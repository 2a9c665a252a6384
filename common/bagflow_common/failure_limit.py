"""When `--max-fails` halts a bag. Keepers and clients must judge that alike."""

import math

from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.client_pb2 import BagStatus


def failure_limit(spec: BagSpec, total: int, is_whole: bool) -> int | None:
    """The number of failed tasks that halts the bag. A percentage needs the whole `total`."""
    if spec.max_fails_percent and is_whole:
        return max(1, math.ceil(round(spec.max_fails_percent * total / 100, 6)))
    return spec.max_fails or None


def is_halted(status: BagStatus, spec: BagSpec) -> bool:
    """Whether the limit was reached while some tasks were left."""
    limit = failure_limit(spec, status.total, status.HasField("seal"))
    has_run_all = status.HasField("seal") and status.succeeded + status.failed + status.lost == status.total
    return limit is not None and status.failed >= limit and not has_run_all
