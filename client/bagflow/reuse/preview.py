"""What `--dry-run` shows of a named bag."""

from collections.abc import Callable, Sequence

from bagflow.errors import NotFoundError
from bagflow.plan import Plan
from bagflow.remote import list_bags
from bagflow.reuse.identities import Identities
from bagflow.reuse.successes import Successes
from bagflow.router import Router


async def preview(router: Router, plan: Plan, show: Callable[[int, Sequence[bytes]], None]) -> None:
    """Show the tasks that would run. No bag is made, and no file is put back."""
    name, successes = plan.spec.name, None
    try:
        session = (await router.find(name))[-1].session
    except NotFoundError:
        pass
    else:
        bags = [bag for bag in await list_bags(session, name) if bag.spec.name == name]
        successes = await Successes.read(session, plan, bags)
    identities = Identities(plan)
    reused = total = 0
    for task, _ in plan.tasks():
        total += 1
        identities.assign(task)
        if successes and successes.find(task):
            reused += 1
        else:
            show(task.number, task.values)
    for line in successes.report(reused, total, is_dry_run=True) if successes else ():
        router.tell(line)
