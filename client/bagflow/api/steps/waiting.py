"""Follows the steps before a bag while a client waits for it."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from bagflow.api.progress import ProgressReporter
from bagflow.errors import Error, NotFoundError
from bagflow.inspecting.obstacles import IF_MISSING
from bagflow.inspecting.records import Progress
from bagflow.transport.relatives import lags, steps_before
from bagflow.transport.remote import RemoteBag, is_running, list_bags
from bagflow_common.background import cancel_all
from bagflow_proto.v1.client_pb2 import BAG_STATE_CANCELLED, BagStatus, News, Watch

OnProgress = Callable[[Progress], object]

# News of a retry passes from step to step within milliseconds, unless a keeper is being replaced.
LAG_PATIENCE_S = 20.0
LAG_PAUSE_S = 0.05


async def news_to_the_end(
    bag: RemoteBag, with_results: bool, tell: Callable[[str], None]
) -> AsyncGenerator[News, None]:
    """Like `RemoteBag.news`. But a bag can be skipped while earlier steps still make files, or are being retried."""
    watch = Watch(with_results=with_results)
    while True:
        news = (await bag.ask(watch=watch)).news
        yield news
        await _refuse_missing(bag, news.status)
        if not (is_running(news.status) or news.more or await _is_revived(bag, news.status, tell)):
            return
        watch.seen.CopyFrom(news.seen)


async def _refuse_missing(bag: RemoteBag, status: BagStatus) -> None:
    """The keeper's word may date from a partition that has healed since."""
    missing = next((parent.missing for parent in status.parents if parent.missing), None)
    if missing and not await list_bags(bag.session, missing):
        raise NotFoundError(f"bag {bag.id} waits for bag {missing}, which no agent in reach has; {IF_MISSING}")


async def _is_revived(bag: RemoteBag, ended: BagStatus, tell: Callable[[str], None]) -> bool:
    """Waits until the steps before the bag have ended."""
    if not (bag.spec.after and ended.skipped) or ended.state == BAG_STATE_CANCELLED:
        return False
    deadline, has_told = time.monotonic() + LAG_PATIENCE_S, False
    while True:
        earlier = await steps_before(bag)
        status = (await bag.ask(watch=Watch())).news.status
        if status.round != ended.round:
            return True
        rounds = {step.bag: step.round for step in earlier}
        unstopped = (step for step in (*earlier, status) if step.state != BAG_STATE_CANCELLED)
        if any(lags(step, rounds) for step in unstopped) and time.monotonic() < deadline:
            await asyncio.sleep(LAG_PAUSE_S)
        elif running := next(filter(is_running, earlier), None):
            if not has_told:
                tell(f"bag {bag.id} has ended with skipped tasks; waiting for the steps before it, which still run")
                has_told = True
            with contextlib.suppress(NotFoundError):
                async for _ in RemoteBag(bag.session, running.spec).news(with_results=False):
                    pass
            deadline = time.monotonic() + LAG_PATIENCE_S
        else:
            return False


@contextlib.asynccontextmanager
async def showing_earlier_steps(bag: RemoteBag, on_progress: OnProgress | None) -> AsyncIterator[OnProgress | None]:
    """Gives a callback that adds to the bag's own progress that of the first step before it which still runs."""
    if not (on_progress and bag.spec.after):
        yield on_progress
        return
    steps = _EarlierSteps(bag, on_progress)
    following = asyncio.create_task(steps.follow())
    try:
        yield steps.report
    finally:
        await cancel_all([following])
    if not following.cancelled():
        following.result()


class _EarlierSteps:
    """Combines the progress of a bag with that of one earlier step after another."""

    def __init__(self, bag: RemoteBag, on_progress: OnProgress) -> None:
        self._bag = bag
        self._on_progress = on_progress
        self._own: Progress | None = None
        self._earlier: Progress | None = None

    def report(self, own: Progress) -> None:
        self._own = own
        if self._earlier:
            step = self._earlier.status
            obstacles = [
                dataclasses.replace(obstacle, message=f"in {step.name or step.bag}, {obstacle.message}")
                for obstacle in self._earlier.obstacles
            ]
            own = dataclasses.replace(own, earlier=step, obstacles=[*obstacles, *own.obstacles])
        self._on_progress(own)

    async def follow(self) -> None:
        """The bag's own watch tells of any trouble with the mesh."""
        with contextlib.suppress(Error):
            for status in filter(is_running, await steps_before(self._bag)):
                step = RemoteBag(self._bag.session, status.spec)
                async with ProgressReporter(step, self._report_earlier) as reporter:
                    async for news in step.news(with_results=False):
                        reporter.update(news)
        self._earlier = None

    def _report_earlier(self, earlier: Progress) -> None:
        self._earlier = earlier if earlier.status.state == "running" else None
        if self._own:
            self.report(self._own)
