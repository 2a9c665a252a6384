"""One bag: its status, its failures, the runs for its timeline, and pages of its tasks."""

import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache
from pyroaring import BitMap

from bagflow.inspecting.failures import Failures
from bagflow.inspecting.hindrances import skipped_groups
from bagflow.inspecting.records import FailureGroup
from bagflow.transport.remote import RemoteBag, is_running
from bagflow.transport.session import Session
from bagflow.web.watching.reading import PAUSE_S, Patience, Reading, pause_after
from bagflow.web.watching.task import TaskFacts, TaskWatch
from bagflow_common.background import Background
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.limits import MAX_FOUND_TASKS
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.browsing_pb2 import FoundTasks, RunSample, SampleRuns, SearchTasks
from bagflow_proto.v1.client_pb2 import BagStatus

TASKS_PER_PAGE = 25
STATES = {
    "running": bag_pb2.TASK_STATE_UNSPECIFIED,
    "waiting": bag_pb2.TASK_STATE_UNSPECIFIED,
    "succeeded": bag_pb2.TASK_STATE_SUCCEEDED,
    "failed": bag_pb2.TASK_STATE_FAILED,
    "lost": bag_pb2.TASK_STATE_LOST,
    "cancelled": bag_pb2.TASK_STATE_CANCELLED,
    "skipped": bag_pb2.TASK_STATE_SKIPPED,
}
_REMEMBERED_VIEWS = 16
_QUICK_S, _THOROUGH_S = 0.25, 2.0
_MAX_SAMPLED_RUNS = 32_768
_ENDED_HASTE = 25  # a bag that has ended cannot be slowed, though others on its keeper can


class Query(NamedTuple):
    """A page of a search. An empty text or state matches every task."""

    text: str
    state: str
    first: int


class Causes(NamedTuple):
    """The largest groups of failures."""

    groups: list[FailureGroup]
    others: int  # in smaller groups
    unread: int  # not yet grouped


class BagWatch:
    """The readings of one bag. Each asks the keeper for a bounded amount of work, and goes on from the last."""

    def __init__(self, session: Session, background: Background, outline: BagStatus) -> None:
        self.pause_s = PAUSE_S  # between questions to every agent
        self.status = Reading(background, self._fetch_status)
        self.status.value = outline
        self.causes = Reading(background, self._fetch_causes)
        self.runs = Reading(background, self._fetch_runs)
        self.status_unix_s = time.time()
        self._background = background
        self._remote, self._has_whole_spec = RemoteBag(session, outline.spec), False
        self._failures, self._failures_round = Failures(), outline.round
        self._described: tuple[object, Causes] | None = None
        self._needs_thorough_sample = False
        self._pages = LRUCache[Query, Reading[FoundTasks]](_REMEMBERED_VIEWS)
        self._tasks = LRUCache[int, Reading[TaskFacts]](_REMEMBERED_VIEWS)

    @property
    def latest(self) -> BagStatus:
        assert self.status.value is not None
        return self.status.value

    async def remote(self) -> RemoteBag:
        """With the whole spec, of which a list of all bags has only an outline."""
        if not self._has_whole_spec:
            await self._fetch_status()
        return self._remote

    def page(self, query: Query) -> Reading[FoundTasks]:
        if query not in self._pages:
            self._pages[query] = Reading(self._background, functools.partial(self._fetch_page, query))
        return self._pages[query]

    def task(self, number: int) -> Reading[TaskFacts]:
        if number not in self._tasks:
            self._tasks[number] = Reading(self._background, TaskWatch(self.remote, number).fetch)
        return self._tasks[number]

    def expire(self) -> None:
        self.status.expire()
        self._expire_results()

    def _expire_results(self) -> None:
        readings: list[Reading[Any]] = [self.causes, self.runs, *self._pages.values(), *self._tasks.values()]
        for reading in readings:
            reading.expire()

    def _pause_after(self, cpu_s: float) -> float:
        return pause_after(cpu_s if is_running(self.latest) else cpu_s / _ENDED_HASTE)

    async def _fetch_status(self) -> tuple[BagStatus, float]:
        earlier, status = self.latest, await self._remote.status(with_running=True)
        self._remote.spec, self._has_whole_spec, self.status_unix_s = status.spec, True, time.time()
        if (earlier.state, earlier.round) != (status.state, status.round):
            self._expire_results()
        return status, self.pause_s

    async def _renewed_status(self) -> BagStatus:
        """The one that the view will show. By the one before it, short tasks would all have stopped running."""
        await self.status.get(Patience(time.monotonic() + _THOROUGH_S, takes_recent=False))
        return self.latest

    async def _fetch_page(self, query: Query) -> tuple[FoundTasks, float]:
        search = SearchTasks(text=query.text.encode(errors="replace"), first=query.first, limit=TASKS_PER_PAGE)
        # A task that ends between the status and this search is listed too, so that the list agrees with the count.
        if query.state and query.state != "running":
            search.states.append(STATES[query.state])
        if query.state in ("running", "waiting"):
            shares = (await self._renewed_status()).shares
            running = pack(BitMap.union(BitMap(), BitMap(), *(unpack(it.running_tasks) for it in shares)))
            setattr(search, "among" if query.state == "running" else "excluded", running)
        found = (await self._remote.ask(search_tasks=search)).found_tasks
        return found, 0.0 if found.is_cut_short else self._pause_after(found.cpu_s)

    async def _fetch_causes(self) -> tuple[Causes, float]:
        status = await self._renewed_status()
        if status.round != self._failures_round:
            self._failures, self._failures_round = Failures(), status.round
        cpu_s = await self._withdraw_overturned_failures()
        failures, deadline = self._failures, time.monotonic() + _QUICK_S
        failed_states: Sequence[bag_pb2.TaskState] = (bag_pb2.TASK_STATE_FAILED, bag_pb2.TASK_STATE_LOST)
        while len(failures.tasks) < status.failed + status.lost and time.monotonic() < deadline:
            known = pack(failures.tasks)
            search = SearchTasks(states=failed_states, excluded=known, limit=MAX_FOUND_TASKS, with_stderr=True)
            found = (await self._remote.ask(search_tasks=search)).found_tasks
            cpu_s += found.cpu_s
            for task in found.tasks:
                failures.add(task.result)
            if not found.next:
                break
        unread = max(0, status.failed + status.lost - len(failures.tasks))
        counts = status.round, len(failures.tasks), unread, status.skipped
        if self._described is None or self._described[0] != counts:
            remote = await self.remote() if failures.tasks or status.skipped else self._remote
            groups, others = await failures.largest_groups(remote)
            self._described = counts, Causes([*groups, *await skipped_groups(remote, status)], others, unread)
        return self._described[1], self._pause_after(cpu_s)

    async def _withdraw_overturned_failures(self) -> float:
        """A success may arrive after a task was counted as failed or lost. Returns the keeper's CPU time."""
        if not self._failures.tasks:
            return 0.0
        known = pack(self._failures.tasks)
        search = SearchTasks(states=[bag_pb2.TASK_STATE_SUCCEEDED], among=known, limit=MAX_FOUND_TASKS)
        found = (await self._remote.ask(search_tasks=search)).found_tasks
        for task in found.tasks:
            self._failures.add(task.result)
            self._described = None
        return found.cpu_s

    async def _fetch_runs(self) -> tuple[RunSample, float]:
        """A quick sample of the whole bag, a thorough one if that was cut short, and from then on only what is new."""
        earlier = self.runs.value
        if earlier is None or self._needs_thorough_sample or len(earlier.tasks) > _MAX_SAMPLED_RUNS:
            budget_s = _QUICK_S if earlier is None else _THOROUGH_S
            sample = (await self._remote.ask(sample_runs=SampleRuns(budget_s=budget_s))).run_sample
            self._needs_thorough_sample = earlier is None and sample.is_cut_short
            return sample, PAUSE_S if earlier is None else self._pause_after(sample.cpu_s / 4)
        news = (await self._remote.ask(sample_runs=SampleRuns(seen=earlier.seen, budget_s=_THOROUGH_S))).run_sample
        _extend(earlier, news)
        return earlier, self._pause_after(news.cpu_s)


def _extend(sample: RunSample, news: RunSample) -> None:
    positions = {name: position for position, name in enumerate(sample.agent_names)}
    moved = [positions.setdefault(name, len(positions)) for name in news.agent_names]
    news.agents[:] = [moved[agent] for agent in news.agents]
    sample.ClearField("seen")
    sample.MergeFrom(news)
    sample.agent_names[:] = positions
