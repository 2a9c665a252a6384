"""Tells whether a task was shown the results that count. After a partition, another run's success may replace one."""

import hashlib

from bagflow_proto.v1.bag_pb2 import Result


def changes_fingerprint(result: Result) -> int:
    """Two runs that made the same changes have the same, whatever their times. Those of tasks combine by XOR."""
    files = [*result.files, *(change.after for change in result.changes)]
    parts = sorted(
        b"%s\0%d\0%s" % (file.path, file.kind, file.blob.digest or hashlib.sha256(file.inline).digest())
        for file in files
    )
    return int.from_bytes(hashlib.sha256(b"%d\0%s" % (result.task, b"".join(parts))).digest()[:8])
