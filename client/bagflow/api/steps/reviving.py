"""Retries a bag so that the steps after it continue too."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence

from bagflow.api.finder import BagFinder
from bagflow.api.steps.parents import current_status, has_setback, news_of
from bagflow.api.steps.waiting import LAG_PATIENCE_S, LAG_PAUSE_S
from bagflow.errors import NotFoundError
from bagflow.inspecting.hindrances import skipped_groups
from bagflow.results import journal
from bagflow.submit.retrying import retry_bag
from bagflow.transport.relatives import lags, steps_after
from bagflow.transport.remote import RemoteBag, is_running, list_bags
from bagflow_common.text import counted, excerpt, listing
from bagflow_proto.v1.bag_pb2 import Retry
from bagflow_proto.v1.client_pb2 import BAG_STATE_CANCELLED, BagStatus


async def retry_step(finder: BagFinder, bag: RemoteBag, retry: Retry) -> BagStatus:
    """Returns once the later steps have revived their tasks. These too see the files as they are now."""
    before = await current_status(bag)
    await _bring_news(finder, bag)
    later = _revivable(bag, await list_bags(bag.session)) if before.children else []
    for status in later:
        with contextlib.suppress(NotFoundError):
            step = RemoteBag(bag.session, (await RemoteBag(bag.session, status.spec).status()).spec)
            journal.keep(step.spec)
            await retry_bag(step, Retry(only_snapshot=True), finder.tell)
    retried = await retry_bag(bag, retry, finder.tell)
    if revived := await _await_revivals(bag, retried, later):
        names = listing([excerpt(status.spec.name or status.bag) for status, _ in revived])
        finder.tell(f"revived {counted(sum(count for _, count in revived), 'skipped task')} of {names}")
    for group in await skipped_groups(bag, retried):
        finder.tell(f"warning: {counted(group.count, 'task')} still skipped: {group.cause}; {group.advice}")
    return retried


async def continue_elsewhere(
    finder: BagFinder, bag: RemoteBag, await_end: Callable[[RemoteBag], Awaitable[object]]
) -> None:
    """With no mesh the steps have no agents in common, so they are revived and run one after another."""
    for status in _revivable(bag, await finder.bags()):
        step = (await finder.find(status.bag))[-1]
        if revived := status.skipped - (await _bring_news(finder, step) or status).skipped:
            name = excerpt(status.spec.name or status.bag)
            finder.tell(f"revived {counted(revived, 'skipped task')} of {name}")
            await await_end(step)
            if has_setback(await current_status(step)):
                finder.tell(f"warning: {name} did not succeed in full; see `bagflow explain {step.id}`")


def _revivable(bag: RemoteBag, everything: Sequence[BagStatus]) -> list[BagStatus]:
    return [step for step in steps_after(bag.id, everything) if step.skipped and step.state != BAG_STATE_CANCELLED]


async def _bring_news(finder: BagFinder, bag: RemoteBag) -> BagStatus | None:
    """Tell the bag how its parents on other agents have ended. Returns its status, if there was anything to tell."""
    all_news, status = [], None
    for parent in bag.spec.after:
        if parent.is_elsewhere:
            with contextlib.suppress(NotFoundError):
                found = (await finder.find(parent.bag))[-1]
                if not is_running(ending := await current_status(found)):
                    all_news.append(await news_of(found, ending, parent.each))
    if all_news:
        await finder.session_to_run(bag.spec.name)
    for news in all_news:
        status = (await bag.ask(parent_news=news)).status
    return status


async def _await_revivals(bag: RemoteBag, retried: BagStatus, later: list[BagStatus]) -> list[tuple[BagStatus, int]]:
    """Each step with the number of tasks that it has revived."""
    rounds, revived, deadline = {bag.id: retried.round}, [], time.monotonic() + LAG_PATIENCE_S
    for before in later:
        step = RemoteBag(bag.session, before.spec)
        with contextlib.suppress(NotFoundError):
            while lags(status := await current_status(step), rounds) and time.monotonic() < deadline:
                await asyncio.sleep(LAG_PAUSE_S)
            rounds[step.id] = status.round
            if status.skipped < before.skipped:
                revived.append((before, before.skipped - status.skipped))
    return revived
