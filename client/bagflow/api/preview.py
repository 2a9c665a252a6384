"""What `Client.dry_run` shows. No bag is made, and no file is put back."""

import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence

from bagflow.api.finder import BagFinder
from bagflow.errors import NotFoundError
from bagflow.planning.plan import BagPlan
from bagflow.reuse.identities import Identities
from bagflow.reuse.successes import Successes
from bagflow.submit.piping.feed import stored_tasks
from bagflow.submit.task_reader import TaskReader
from bagflow.transport.remote import list_bags
from bagflow.transport.uploads import Upload
from bagflow_proto.v1.bag_pb2 import Result, Task


async def preview(finder: BagFinder, plan: BagPlan) -> AsyncGenerator[bytes, None]:
    """The lines of the tasks that would run. The earlier successes of a named bag are left out."""
    successes = await _earlier_successes(finder, plan) if plan.spec.name else None
    reused = total = 0
    with contextlib.closing(TaskReader(_items(plan, successes))) as reader:
        while True:
            batch = await reader.take()
            numbers = {result.task for result in batch.reused}
            reused, total = reused + len(numbers), total + len(batch.tasks)
            for task in batch.tasks:
                if task.number not in numbers:
                    yield plan.template.display(task.values, task.number, 1)
            if batch.error:
                raise batch.error
            if batch.is_last:
                break
    if successes:
        for line in successes.report(reused, total, is_dry_run=True):
            finder.tell(line)


async def _earlier_successes(finder: BagFinder, plan: BagPlan) -> Successes | None:

    name = plan.spec.name
    try:
        session = (await finder.find(name, is_exact=True))[-1].session
    except NotFoundError:
        return None
    return await Successes.read(session, plan, [bag for bag in await list_bags(session, name) if bag.spec.name == name])


def _items(plan: BagPlan, successes: Successes | None) -> Iterator[tuple[Task, Sequence[Upload], Result | None]]:
    if successes is None:  # then the tasks' inputs need not be read
        yield from ((Task(number=number, values=values), (), None) for number, values, _ in plan.checked_rows())
        return

    identities = Identities(plan)
    for task, _ in stored_tasks(plan):
        identities.assign(task)
        task.ClearField("stdin")
        yield task, (), successes.find(task)
