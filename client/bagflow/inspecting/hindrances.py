"""What a bag's blocked tasks wait for and why its tasks were skipped, down to the step that is the cause."""

from collections.abc import Sequence

from bagflow.inspecting.failures import Failures
from bagflow.inspecting.records import FailureGroup
from bagflow.transport.relatives import Statuses
from bagflow.transport.remote import RemoteBag, is_running
from bagflow_common.steps import fate_of, misfit, title_of
from bagflow_common.tasksets import unpack
from bagflow_common.text import counted
from bagflow_proto.v1.client_pb2 import BAG_STATE_FINISHED, BAG_STATE_RUNNING, BagStatus, Watch
from bagflow_proto.v1.steps_pb2 import Parent, ParentNews, ParentStatus

PARENTS_EXPLAINED = 5
_TASKS_NAMED = 5
_LINKS_NAMED = 4


def chain(titles: Sequence[str], link: str, unnamed: int = 0) -> str:
    """Such as "A, which waits for B". The middle of a long chain is only counted."""
    if unnamed or len(titles) > _LINKS_NAMED:
        return f"{titles[0]}, which through {len(titles) + unnamed - 2:,} more {link} {titles[-1]}"
    return f", which {link} ".join(titles)


async def awaited_step(statuses: Statuses, parent: Parent) -> tuple[list[str], BagStatus | None]:
    """The steps from this parent to one that waits for no other, and the status of that, if it can be found."""
    titles = [title_of(parent)]
    while (status := await statuses.of(parent.bag)) and not any(share.running for share in status.shares):
        if (earlier := next((each.parent for each in status.parents if each.blocked), None)) is None:
            break
        titles.append(title_of(parent := earlier))
    return titles, status


async def skipped_groups(bag: RemoteBag, status: BagStatus) -> list[FailureGroup]:
    """A group for each of the parents that keep most tasks from running. Its examples are from the first cause."""
    if not status.skipped:
        return []
    if not status.parents:
        first = list(unpack((await bag.ask(watch=Watch())).news.skipped)[:_TASKS_NAMED])
        cause, advice = "a task before them in this bag did not succeed", f"see `bagflow explain {bag.id} TASK`"
        return [FailureGroup("skipped", cause, status.skipped, first, {}, [], advice)]
    statuses = Statuses(bag.session)
    causes = sorted((each for each in status.parents if each.skipped), key=lambda each: -each.skipped)
    return [await skipped_group(bag, statuses, status, each) for each in causes[:PARENTS_EXPLAINED]]


async def skipped_group(
    bag: RemoteBag, statuses: Statuses, status: BagStatus, parent: ParentStatus, via: Sequence[str] = ()
) -> FailureGroup:
    """`via` names the steps by which the task in question comes after this bag."""

    def group(cause: str, advice: str, failures: FailureGroup | None = None) -> FailureGroup:
        examples = failures.examples[:1] if failures else []
        return FailureGroup("skipped", cause, parent.skipped, list(parent.first_skipped), {}, examples, advice)

    titles, link = list(via), parent
    while not (trouble := misfit_of(status, link)):
        titles.append(title_of(link.parent))
        intro, verdict = f"it comes after {chain(titles, 'comes after')}", link.news.verdict
        is_absent = link.parent.is_elsewhere or verdict == ParentNews.VERDICT_FORGOTTEN
        found = None if is_absent else await statuses.of(link.parent.bag)
        if found is None:
            return group(f"{intro}, which {fate_of(verdict)}", _advice(link))
        earlier = next((each for each in found.parents if each.skipped), None)
        if earlier and not (found.failed or found.lost or found.cancelled):
            status, link = found, earlier
        elif found.state in (BAG_STATE_RUNNING, BAG_STATE_FINISHED) and (failures := await _largest(bag, found)):
            who = f"task {failures.first_tasks[0]}" if failures.count == 1 else counted(failures.count, "task")
            verb = "failed" if failures.state == "failed" else "got lost"
            return group(f"{intro}, where {who} {verb}: {failures.cause}", _advice(link), failures)
        elif found.state in (BAG_STATE_RUNNING, BAG_STATE_FINISHED) and found.cancelled:
            return group(f"{intro}, where {counted(found.cancelled, 'task')} got cancelled", _advice(link))
        else:
            return group(f"{intro}, which {fate_of(verdict)}", _advice(link))
    where = f"it comes after {chain(titles, 'comes after')}, and there: " if titles else ""
    return group(where + trouble, "submit the steps again, with the same values")


def misfit_of(status: BagStatus, link: ParentStatus) -> str:
    total = link.news.total if link.news.HasField("total") else None
    return misfit(link.parent, total, status.total, is_incomplete=not (status.HasField("seal") or is_running(status)))


def _advice(link: ParentStatus) -> str:
    if link.parent.is_elsewhere:
        return f"see `bagflow explain {link.parent.bag}`; a retry of the first cause also runs what was skipped"
    if link.news.verdict in (ParentNews.VERDICT_FORGOTTEN, ParentNews.VERDICT_INCOMPLETE):
        return "submit the steps again"
    return f"`bagflow retry {link.parent.bag}` runs that again, and then what was skipped because of it"


async def _largest(bag: RemoteBag, status: BagStatus) -> FailureGroup | None:
    """The commonest cause of failure in another bag."""
    if not (status.failed or status.lost) or not status.keeper:
        return None
    other = RemoteBag(bag.session, (await RemoteBag(bag.session, status.spec).status()).spec)
    await (failures := Failures()).read(other)
    groups, _ = await failures.largest_groups(other)
    return groups[0] if groups else None
