"""Finds the bags that a new one is to come after."""

from collections.abc import Awaitable, Callable

from pyroaring import BitMap

from bagflow.api.finder import BagFinder
from bagflow.errors import InputError, NotFoundError
from bagflow.planning.options import Options
from bagflow.planning.parents import FoundParent, ids_or_names
from bagflow.transport.relatives import steps_before
from bagflow.transport.remote import RemoteBag, finished_count, is_running
from bagflow_common.steps import title_of
from bagflow_common.tasksets import pack, span
from bagflow_proto.v1 import client_pb2
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED
from bagflow_proto.v1.client_pb2 import BagStatus, Watch
from bagflow_proto.v1.steps_pb2 import Parent, ParentNews

_VERDICTS = {
    client_pb2.BAG_STATE_CANCELLED: ParentNews.VERDICT_CANCELLED,
    client_pb2.BAG_STATE_INCOMPLETE: ParentNews.VERDICT_INCOMPLETE,
}


async def find_parents(
    finder: BagFinder, options: Options, await_end: Callable[[RemoteBag], Awaitable[object]] | None
) -> list[FoundParent]:
    """With no mesh, a parent of another name has other agents, and `await_end` waits for it. Raises NotFoundError."""
    after = ids_or_names("--after", options.get("after"))
    after_each = ids_or_names("--after-each", options.get("after_each"))
    whole = {bag.id: bag for bag in [await _find(finder, "--after", text) for text in after]}
    paired = {bag.id: bag for bag in [await _find(finder, "--after-each", text) for text in after_each]}
    found = []
    for bag in (whole | paired).values():
        parent = Parent(bag=bag.id, each=bag.id not in whole, name=bag.spec.name)
        parent.is_elsewhere = not finder.is_on_mesh and bag.spec.name != (options.get("name") or "")
        if bag.spec.HasField("calls"):
            raise InputError(f"{title_of(parent)} holds an Executor's calls; only a bag of commands can be a step")
        status = await current_status(bag)
        if parent.is_elsewhere and await_end:
            if is_running(status):
                finder.tell(f"waiting for {title_of(parent)}")
            await await_end(bag)
            status = await current_status(bag)
        if has_setback(status):
            finder.tell(f"warning: {title_of(parent)} did not succeed in full; see `bagflow explain {bag.id}`")
        news = await news_of(bag, status, parent.each) if parent.is_elsewhere else None
        found.append(FoundParent(parent, status.total if bag.id in paired else None, status.HasField("seal"), news))
    return found


async def all_before(finder: BagFinder, bag: RemoteBag) -> list[RemoteBag]:
    """The steps before the bag that still exist, each after its own parents. With no mesh they have other agents."""
    if finder.is_on_mesh or not bag.spec.after:
        return [RemoteBag(bag.session, status.spec) for status in await steps_before(bag)]
    found = await steps_before(bag, everything=await finder.bags())
    return [RemoteBag(await finder.session_of(status), status.spec) for status in found]


async def current_status(bag: RemoteBag) -> BagStatus:
    """Unlike `RemoteBag.status`, it asks only the keeper, and waits for one if there is none."""
    return (await bag.ask(watch=Watch())).news.status


def has_setback(status: BagStatus) -> bool:
    return finished_count(status) > status.succeeded or status.state in _VERDICTS


async def news_of(bag: RemoteBag, status: BagStatus, each: bool) -> ParentNews:
    """What the keeper of a bag that has ended would tell a child."""
    has_succeeded = status.HasField("seal") and status.succeeded == status.total
    verdict = ParentNews.VERDICT_SUCCEEDED if has_succeeded else _VERDICTS.get(status.state, ParentNews.VERDICT_FAILED)
    news = ParentNews(parent=bag.id, verdict=verdict, round=status.round)
    if each:
        unsuccessful = BitMap()
        if not has_succeeded:
            async for page in bag.pages(with_output=False):
                unsuccessful.update(row.result.task for row in page if row.result.state != TASK_STATE_SUCCEEDED)
        news.succeeded, news.unsuccessful = pack(span(1, status.total) - unsuccessful), pack(unsuccessful)
        if status.HasField("seal"):
            news.total = status.total
    return news


async def _find(finder: BagFinder, option: str, text: str) -> RemoteBag:
    try:
        return (await finder.find(text))[-1]
    except NotFoundError as error:
        raise NotFoundError(f"{option}: {error}") from None
