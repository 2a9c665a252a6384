"""The first batch of a bag's tasks."""

import asyncio
import threading

from bagflow.submit import task_reader
from bagflow.submit.task_reader import TaskReader
from bagflow_proto.v1.bag_pb2 import Task


def one_task(end):
    yield Task(number=1), [], None
    end.wait()


async def test_input_that_ends_soon_is_taken_whole(monkeypatch):
    monkeypatch.setattr(task_reader, "_END_PATIENCE_S", 90)
    end = threading.Event()
    asyncio.get_running_loop().call_later(0.02, end.set)
    batch = await TaskReader(one_task(end)).take_first()
    assert (len(batch.tasks), batch.is_last) == (1, True)


async def test_input_that_goes_on_is_not_waited_for():
    end = threading.Event()
    reader = TaskReader(one_task(end))
    first = await reader.take_first()
    end.set()
    assert (len(first.tasks), first.is_last) == (1, False)
    assert (await reader.take()).is_last
