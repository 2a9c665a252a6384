"""What a keeper says of a task whose parents are in its own bag."""

import asyncio

from pyroaring import BitMap

from bagflow_agent.core.log.state import BagState
from bagflow_agent.daemon.api.hindrances import find_hindrance, give_reasons
from bagflow_common.tasksets import pack, span
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SKIPPED, Head, Result, Task
from bagflow_proto.v1.client_pb2 import Row

LENGTH = 10_000


def chain(**endings):
    state = BagState()
    sets = {kind: pack(BitMap(tasks)) for kind, tasks in endings.items()}
    state.apply(Head(total=LENGTH, dependent=pack(span(2, LENGTH)), **sets))
    return state


def find(state, number):
    reads = []

    async def read(numbers):
        reads.append(numbers)
        return [Task(number=each, after=[each - 1] * (each > 1)) for each in numbers]

    hindrance = asyncio.run(find_hindrance(state, number, read))
    assert len(reads) < 10
    return list(hindrance.parents), hindrance.root, hindrance.depth


def test_a_blocked_task_is_traced_to_the_one_that_can_run():
    state = chain(succeeded=[1, 2])
    assert find(state, LENGTH) == ([LENGTH - 1], 3, LENGTH - 3)
    assert find(state, 3) == find(state, 1) == find(state, LENGTH + 1) == ([], 0, 0)


def test_a_skipped_task_is_traced_to_the_one_that_failed():
    state = chain(succeeded=[1], failed=[2], skipped=range(3, LENGTH + 1))
    assert find(state, 5) == ([4], 2, 3)
    rows = [Row(task=Task(number=n, after=[n - 1]), result=Result(state=TASK_STATE_SKIPPED)) for n in (3, 4)]
    give_reasons(state, rows)
    assert [row.result.error for row in rows] == ["task 2 failed", "task 3 was skipped"]
