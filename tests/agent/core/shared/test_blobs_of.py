"""A blob is found wherever a task or a result names it, also among many that name none."""

import pytest

from bagflow_agent.core.shared.entries import blobs_of
from bagflow_proto.v1.bag_pb2 import Blob, Result, Task

BLOB, OTHER = Blob(digest=b"a" * 32, size_bytes=1), Blob(digest=b"b" * 32, size_bytes=2)


@pytest.mark.parametrize(
    "fields",
    [
        *({name: {"blob": BLOB}} for name in ("stdout", "stderr", "value")),
        {"files": [{"blob": BLOB}]},
        {"changes": [{"after": {"blob": BLOB}}]},
        {"footprint": {"common": BLOB}},
        {"ranks": [{}, {"stdout": {"blob": BLOB}}]},
    ],
)
def test_in_a_result(fields):
    plain = Result(stdout={"inline": b"1"}, stderr={"inline": b"2"}, value={"inline": b"3"})
    assert blobs_of(results=iter([plain, Result(**fields), plain])) == [BLOB]
    assert blobs_of(results=[plain, plain]) == []


def test_in_tasks():
    inputs = [[{"blob": BLOB}], [], [{"inline": b"1"}, {"blob": OTHER}], [{"blob": BLOB, "path": b"again"}]]
    assert blobs_of(Task(number=1, values=[b"1"], inputs=each) for each in inputs) == [BLOB, OTHER]
