"""Tells a client which parents keep a task from running."""

from collections.abc import Awaitable, Callable, Sequence

from pyroaring import BitMap

from bagflow_agent.core.log.state import BagState
from bagflow_common.steps import fate_of, misfit, title_of
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.client_pb2 import Hindrance, Row
from bagflow_proto.v1.steps_pb2 import Parent, ParentNews

# The ledger decodes thousands of tasks to find one, so a walk along a chain reads those before it too.
_TASKS_PER_READ = 2048
_ENDINGS = {
    bag_pb2.TASK_STATE_FAILED: "failed",
    bag_pb2.TASK_STATE_LOST: "was lost",
    bag_pb2.TASK_STATE_CANCELLED: "was cancelled",
    bag_pb2.TASK_STATE_SKIPPED: "was skipped",
}


def give_reasons(state: BagState, rows: Sequence[Row]) -> None:
    """A skipped task has no stored result, so its `error` is made from the log."""
    skipped = [row for row in rows if row.result.state == bag_pb2.TASK_STATE_SKIPPED]
    conditions = state.conditions
    doomed = [(parent, tasks) for parent in state.spec.after if skipped and (tasks := conditions.doomed_by(parent))]
    for row in skipped:
        number = row.task.number
        if parent := next((parent for parent, tasks in doomed if number in tasks), None):
            row.result.error = _reason(state, parent, number)
        elif culprit := next((each for each in row.task.after if state.state_of(each) in _ENDINGS), 0):
            row.result.error = f"task {culprit} {_ENDINGS[state.state_of(culprit)]}"


async def find_hindrance(
    state: BagState, number: int, read: Callable[[Sequence[int]], Awaitable[Sequence[Task]]]
) -> Hindrance:
    """`read` gives the tasks with these numbers, or the first of them."""
    conditions, skipped = state.conditions, state.skipped
    if not 1 <= number <= state.total or (number in state.finished and number not in skipped):
        return Hindrance()
    (task,) = await read([number])
    hindrance = Hindrance(values=task.values if state.spec.HasField("command") else None)
    # A skipped task is explained by what did not succeed, and a blocked one by what has not ended.
    if number in skipped:
        causes, derived = state.finished - state.succeeded, skipped
        hindrance.bags.extend(each.bag for each in state.spec.after if number in conditions.doomed_by(each))
    else:
        causes = derived = state.unfinished
        hindrance.bags.extend(each.bag for each in state.spec.after if number not in conditions.ready_by(each))
    hindrance.parents.extend(parents := causes & BitMap(task.after))
    loaded: dict[int, Task] = {}
    while parents:
        hindrance.root, hindrance.depth = parents.min(), hindrance.depth + 1
        if (root := hindrance.root) not in derived or root not in state.dependent:
            break
        if root not in loaded:
            loaded = {each.number: each for each in await read(range(max(1, root - _TASKS_PER_READ), root + 1))}
        parents = causes & BitMap((loaded.get(root) or (await read([root]))[0]).after)
    return hindrance


def _reason(state: BagState, parent: Parent, number: int) -> str:
    known = state.relatives.parents.get(parent.bag)
    trouble = misfit(
        parent, known.total if known else None, state.total, is_incomplete=state.closed and state.seal is None
    )
    if trouble or known is None:
        return trouble
    if parent.each and known.news.verdict == ParentNews.VERDICT_FAILED:
        return f"task {number} of {title_of(parent)} did not succeed"
    return f"{title_of(parent)} {fate_of(known.news.verdict)}"
