"""The steps and the longest path in a report."""

from bagflow.inspecting.report.graph import MAX_STEPS_SHOWN
from bagflow.inspecting.report.history import BagHistory
from bagflow.inspecting.report.page import render
from bagflow.inspecting.report.steps_from_mesh import GraphReader
from bagflow.transport.remote import RemoteBag
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SKIPPED, TASK_STATE_SUCCEEDED, BagSpec, Result, Task
from bagflow_proto.v1.client_pb2 import Row
from bagflow_proto.v1.steps_pb2 import Parent


def row(number, seconds, after=()):
    ran = Result(state=TASK_STATE_SUCCEEDED, started_unix_s=number, seconds=seconds or 0, agent="a")
    return Row(task=Task(number=number, after=after), result=ran if seconds else Result(state=TASK_STATE_SKIPPED))


def read(*bags):
    reader = GraphReader(0)
    for name, parents, rows in bags:
        reader.begin(RemoteBag(None, BagSpec(id=name, after=parents)), is_step=len(bags) > 1)
        reader.add(rows)
    return reader.graph


def path_of(graph):
    return [(graph.steps[link.step].name, link.task) for link in graph.longest_path()]


def test_a_pipelines_longest_path_keeps_to_one_task_where_steps_are_paired():
    graph = read(
        ("<b>index", [], [row(1, 1), row(2, 2)]),
        ("align", [Parent(bag="<b>index")], [row(1, 5), row(2, 4), row(3, 1)]),
        ("sort", [Parent(bag="align", each=True)], [row(1, 1), row(2, 3), row(3, None)]),
        ("merge", [Parent(bag="sort")], [row(1, 1)]),
    )
    assert path_of(graph) == [("<b>index", 2), ("align", 2), ("sort", 2), ("merge", 1)]
    assert [(step.succeeded, step.skipped) for step in graph.steps] == [(2, 0), (3, 0), (2, 1), (1, 0)]
    page = render(BagHistory("merge", "", {}, [], {"succeeded": 1}, [], graph=graph))
    assert "It has 4 tasks, which ran for 10 s" in page and "<b>" not in page


def test_a_graph_of_calls_has_a_step_for_each_depth():
    graph = read(("calls", [], [row(1, 1), row(2, 3), row(3, 1, [1]), row(5, 1, [2, 3]), row(6, 1, [4])]))
    assert [step.tasks for step in graph.steps] == [3, 1, 1]
    assert path_of(graph) == [("1", 2), ("3", 5)]


def test_a_deep_graph_is_shown_in_few_rows():
    graph = read(("calls", [], [row(1, 1), *(row(number, 1, [number - 1]) for number in range(2, 3001))]))
    rows = graph.rows()
    assert (len(rows), rows[0].name, sum(step.tasks for step in rows)) == (MAX_STEPS_SHOWN, "1 to 100", 3000)
    assert len(graph.longest_path()) == 3000
