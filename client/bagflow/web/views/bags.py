"""The list of bags, and one bag."""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

from aiohttp import web

from bagflow.inspecting.failures import cause_of
from bagflow.inspecting.obstacles import missing_ancestors
from bagflow.inspecting.records import TASK_STATES, Status, status_of
from bagflow.inspecting.report.wording import values_line
from bagflow.transport.relatives import steps_around
from bagflow.web.charts.timeline import Timeline
from bagflow.web.views.visit import Visit
from bagflow.web.watching.bag import STATES, Query
from bagflow.web.watching.mesh import Snapshot
from bagflow_common.tasksets import unpack
from bagflow_common.templates.command import named_values
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.browsing_pb2 import FoundTasks
from bagflow_proto.v1.client_pb2 import BagStatus

_BAGS_PER_PAGE = 50
_STEPS_SHOWN = 40
# These say only that a healthy bag has more tasks than the mesh has slots.
_ORDINARY_OBSTACLES = ("moving", "busy", "sharing")


class TaskRow(NamedTuple):
    """A line in the table of tasks."""

    task: int
    state: str
    line: str  # its values
    agent: str
    seconds: float | None
    cause: str


async def bags(visit: Visit) -> web.Response:
    running, ended = (await visit.snapshot()).overview.ranked_bags()
    text, first = visit.search_text, visit.number("first")
    found = [
        it for it in (*running, *ended) if text.lower() in f"{it.bag}\n{it.name or ''}\n{it.command or ''}".lower()
    ]
    first = first if first < len(found) else 0
    return visit.render("bags.html", found=found, text=text, first=first, page_size=_BAGS_PER_PAGE)


async def bag(visit: Visit) -> web.Response:
    watch, state = await visit.bag(), visit.request.query.get("state", "")
    query = Query(visit.search_text, state if state in STATES else "", visit.number("first"))
    readings = watch.page(query), watch.status, watch.runs, watch.causes
    await asyncio.gather(visit.snapshot(), *(it.get(visit.patience) for it in readings))
    snapshot, raw = visit.watch.latest, watch.latest
    found, runs, causes = readings[0].value, watch.runs.value, watch.causes.value
    status = status_of(raw, raw.spec, snapshot.statuses)
    obstacles = [*(snapshot.overview.obstacles(raw.bag) if raw.bag in snapshot.bags else ()), *missing_ancestors(raw)]
    counts = {state: getattr(status, state, status.pending - status.running) for state in STATES}
    return visit.render(
        "bag.html",
        bag=status,
        raw=raw,
        is_calls=raw.spec.HasField("calls"),
        counts=counts,
        obstacles=[each for each in obstacles if each.kind not in _ORDINARY_OBSTACLES or not status.running],
        steps=_steps(snapshot, status) if raw.spec.after or raw.children else [],
        timeline=None if runs is None else Timeline(runs, raw, watch.status_unix_s, snapshot),
        causes=causes,
        query=query,
        found=found,
        rows=[] if found is None else list(_task_rows(found, raw)),
        is_stale=any(it.is_stale for it in readings),
        error=next((str(reading.error) for reading in readings if reading.error), ""),
    )


def _steps(snapshot: Snapshot, status: Status) -> list[list[Status]]:
    """The bag with the nearest steps before and after it, in columns by their depth."""
    steps = steps_around(status.bag, snapshot.bags)
    place = next((place for place, step in enumerate(steps) if step.bag == status.bag), 0)
    depths: dict[str, int] = {}
    columns: dict[int, list[Status]] = {}
    for step in steps[max(0, place - _STEPS_SHOWN // 2) :][:_STEPS_SHOWN]:
        depths[step.bag] = 1 + max((depths.get(parent.bag, 0) for parent in step.spec.after), default=0)
        columns.setdefault(depths[step.bag], []).append(snapshot.statuses[step.bag])
    return [columns[depth] for depth in sorted(columns)]


def _task_rows(found: FoundTasks, status: BagStatus) -> Iterator[TaskRow]:
    running = [(share.agent, unpack(share.running_tasks)) for share in status.shares]
    running_s = {each.task: each.seconds for share in status.shares for each in share.running_details}
    for task in found.tasks:
        result, values = task.result, values_line(named_values(status.spec.command, task.values))
        if result.state == bag_pb2.TASK_STATE_UNSPECIFIED:
            agent = next((agent for agent, tasks in running if result.task in tasks), "")
            yield TaskRow(result.task, "running" if agent else "waiting", values, agent, running_s.get(result.task), "")
        else:
            has_failed = result.state in (bag_pb2.TASK_STATE_FAILED, bag_pb2.TASK_STATE_LOST)
            cause = cause_of(result) if has_failed else result.error or "reused" * result.reused
            seconds = result.seconds if result.HasField("seconds") else None
            yield TaskRow(result.task, TASK_STATES[result.state], values, result.agent, seconds, cause)
