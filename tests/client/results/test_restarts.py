"""The user learns of each task that started more than once."""

from bagflow.inspecting.records import result_of
from bagflow.results.restarts import Restarts
from bagflow_proto.v1.bag_pb2 import Command, Result
from bagflow_proto.v1.client_pb2 import Row


def test_restarted_tasks_are_named_once_unless_they_were_reused():
    restarts = Restarts()
    restarts.add([Result(task=1), Result(task=2, starts=3, reused=True)])
    assert restarts.notes() == []
    restarts.add([Result(task=3, starts=2)] * 2)
    assert restarts.notes() == ["task 3 started more than once"]
    restarts.add(Result(task=task, starts=2) for task in range(4, 10))
    assert restarts.notes() == ["7 tasks (3, 4, 5, 6, 7, ...) started more than once"]


def test_a_result_counts_its_starts():
    results = [Result(), Result(started_unix_s=1), Result(started_unix_s=1, starts=2)]
    assert [result_of(Row(result=result), Command()).starts for result in results] == [None, 1, 2]
