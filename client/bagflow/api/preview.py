"""What `--dry-run` shows of a named bag."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from bagflow.connecting.finder import BagFinder
from bagflow.errors import NotFoundError
from bagflow.planning.plan import BagPlan
from bagflow.reuse.identities import Identities
from bagflow.reuse.successes import Successes
from bagflow.submit.feeder import TaskReader
from bagflow.transport.remote import list_bags
from bagflow.transport.uploads import Upload
from bagflow_proto.v1.bag_pb2 import Result, Task


async def preview(finder: BagFinder, plan: BagPlan, show: Callable[[int, Sequence[bytes]], None]) -> None:
    """Show the tasks that would run. No bag is made, and no file is put back."""
    name, successes = plan.spec.name, None
    try:
        session = (await finder.find(name))[-1].session
    except NotFoundError:
        pass
    else:
        bags = [bag for bag in await list_bags(session, name) if bag.spec.name == name]
        successes = await Successes.read(session, plan, bags)
    reused = total = 0
    with contextlib.closing(TaskReader(_items(plan, successes))) as feeder:
        while True:
            batch = await feeder.take()
            numbers = {result.task for result in batch.reused}
            reused, total = reused + len(numbers), total + len(batch.tasks)
            for task in batch.tasks:
                if task.number not in numbers:
                    show(task.number, task.values)
            if batch.error:
                raise batch.error
            if batch.is_last:
                break
    for line in successes.report(reused, total, is_dry_run=True) if successes else ():
        finder.tell(line)


def _items(plan: BagPlan, successes: Successes | None) -> Iterator[tuple[Task, Sequence[Upload], Result | None]]:
    identities = Identities(plan)
    for task, _ in plan.tasks():
        identities.assign(task)
        yield task, (), successes.find(task) if successes else None
