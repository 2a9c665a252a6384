"""Gathers what `explain` says of a bag or of one task."""

import asyncio
import dataclasses

from bagflow.inspecting.failures import Failures, advice_for, cause_of, command_of, last_words
from bagflow.inspecting.hindrances import (
    PARENTS_EXPLAINED,
    awaited_step,
    chain,
    misfit_of,
    skipped_group,
    skipped_groups,
)
from bagflow.inspecting.obstacles import IF_MISSING, obstacles_of
from bagflow.inspecting.records import TASK_STATES, Explanation, Move, Obstacle, TaskExplanation, status_of
from bagflow.transport.relatives import Statuses
from bagflow.transport.remote import RemoteBag, is_running, list_bags, list_peers
from bagflow_common.steps import title_of
from bagflow_common.text import counted, duration
from bagflow_proto.v1.bag_pb2 import (
    TASK_STATE_FAILED,
    TASK_STATE_LOST,
    TASK_STATE_SKIPPED,
    TASK_STATE_SUCCEEDED,
    Result,
    Task,
)
from bagflow_proto.v1.client_pb2 import BagStatus, FindTask, Hindrance, Row, TaskSighting
from bagflow_proto.v1.steps_pb2 import Parent, ParentStatus

_LINKS = {"blocked": "waits for", "skipped": "comes after"}
_LINKS_FOLLOWED = 100


async def explain_bag(bag: RemoteBag) -> Explanation:
    status, failures = await bag.status(), Failures()
    obstacles = [*await _obstacles(bag, status), *await _awaited(bag, status)]
    if (status.failed or status.lost) and status.keeper:
        await failures.read(bag)
    groups, others = await failures.largest_groups(bag)
    groups += await skipped_groups(bag, status)
    return Explanation(status_of(status, bag.spec), obstacles, groups, others)


async def explain_task(bag: RemoteBag, task: int) -> TaskExplanation:
    """A blocked or skipped task is followed from parent to parent, and gets the advice of the first cause."""
    own = cause = await _explain_alone(bag, task)
    titles: list[str] = []
    unnamed = 0
    while cause.state in _LINKS and len(titles) < _LINKS_FOLLOWED:
        hindrance = (await bag.ask(find_hindrance=task)).hindrance
        parent = next((each for each in bag.spec.after if each.bag in hindrance.bags), None)
        if hindrance.root:
            titles += [f"task {number}" for number in dict.fromkeys((hindrance.parents[0], hindrance.root))]
            task, unnamed = hindrance.root, unnamed + max(0, hindrance.depth - 2)
        elif parent and (earlier := await _paired_bag(bag, parent, task)):
            titles.append(f"task {task} of {title_of(parent)}")
            bag = earlier
        elif parent:
            return await _hindered_by_bag(own, titles, bag, parent)
        else:
            break
        cause = await _explain_alone(bag, task)
    if not titles:
        return own
    link = _LINKS[own.state]
    story = f"it {link} {chain(titles, link, unnamed)}, which {_fate(cause)}"
    advice = cause.advice
    if own.state == "skipped" and bag.spec.HasField("command"):
        advice = f"`bagflow retry {bag.id}` runs that again, and then what was skipped because of it"
    return dataclasses.replace(own, cause=story, last_words=cause.last_words, advice=advice, obstacles=cause.obstacles)


async def _paired_bag(bag: RemoteBag, parent: Parent, task: int) -> RemoteBag | None:
    """The parent, if its task of that number is what holds this one up."""
    status = await bag.status()
    if not parent.each or parent.is_elsewhere or misfit_of(status, _link_to(status, parent)):
        return None
    found = next(iter(await list_bags(bag.session, parent.bag)), None)
    if found is None or task > found.total:
        return None
    earlier = RemoteBag(bag.session, found.spec)
    row = await earlier.row(task)
    return None if row and row.result.state == TASK_STATE_SUCCEEDED else earlier


async def _hindered_by_bag(own: TaskExplanation, titles: list[str], bag: RemoteBag, parent: Parent) -> TaskExplanation:
    status, statuses = await bag.status(), Statuses(bag.session)
    if own.state == "skipped":
        group = await skipped_group(bag, statuses, status, _link_to(status, parent), titles)
        words = group.examples[0].last_words if group.examples else None
        return dataclasses.replace(own, cause=group.cause, last_words=words, advice=group.advice)
    awaited, *obstacles = await _awaited_parent(bag, statuses, parent, "it waits", titles)
    return dataclasses.replace(own, cause=awaited.message, advice=awaited.advice, obstacles=obstacles)


def _link_to(status: BagStatus, parent: Parent) -> ParentStatus:
    return next(each for each in status.parents if each.parent.bag == parent.bag)


def _fate(task: TaskExplanation) -> str:
    match task.state:
        case "running":
            return f"has been running on {task.agent} for {duration(task.seconds or 0)}"
        case "queued":
            return f"is queued on {task.agent}"
        case "waiting":
            return "is in no agent's queue yet"
        case "succeeded":
            return "has just succeeded"
        case "failed":
            return f"failed{f' on {task.agent}' if task.agent else ''}: {task.cause}"
    return f"{'is' if task.state == 'blocked' else 'was'} {task.state}"


async def _awaited(bag: RemoteBag, status: BagStatus) -> list[Obstacle]:
    """What the blocked tasks wait for, and what holds that up in turn."""
    if not status.blocked or not is_running(status):
        return []
    if not status.parents:
        message = f"{_waiting(status.blocked)} for earlier tasks of this bag"
        return [Obstacle("parent", message, f"`bagflow explain {bag.id} TASK` says for which")]
    statuses, found = Statuses(bag.session), []
    awaited = sorted((each for each in status.parents if each.blocked), key=lambda each: -each.blocked)
    for each in awaited[:PARENTS_EXPLAINED]:
        found += await _awaited_parent(bag, statuses, each.parent, _waiting(each.blocked), [])
    return list(dict.fromkeys(found))


def _waiting(count: int) -> str:
    return f"{counted(count, 'task')} {'waits' if count == 1 else 'wait'}"


async def _awaited_parent(
    bag: RemoteBag, statuses: Statuses, parent: Parent, who: str, titles: list[str]
) -> list[Obstacle]:
    further, root = await awaited_step(statuses, parent)
    message = f"{who} for {chain([*titles, *further], 'waits for')}"
    if root is None:
        return [Obstacle("parent", f"{message}, which no agent in reach has", IF_MISSING)]
    running = sum(share.running for share in root.shares)
    message += f": {root.succeeded:,} of its {counted(root.total, 'task')} succeeded, {running:,} running"
    theirs = [
        dataclasses.replace(obstacle, message=f"in {root.spec.name or root.bag}, {obstacle.message}")
        for obstacle in await _obstacles(bag, root)
    ]
    return [Obstacle("parent", message, f"wait, or see `bagflow explain {root.bag}`"), *theirs]


async def _explain_alone(bag: RemoteBag, task: int) -> TaskExplanation:
    if (row := await bag.row(task)) is None:
        sighting = (await bag.ask(find_task=FindTask(task=task))).sighting
        # The task may have ended between the two questions.
        if sighting.agent or (row := await bag.row(task)) is None:
            return await _unfinished(bag, task, sighting)
    return await _finished(bag, row)


async def _obstacles(bag: RemoteBag, status: BagStatus) -> list[Obstacle]:
    if not is_running(status):
        return obstacles_of(status, ())
    return obstacles_of(status, *await asyncio.gather(list_peers(bag.session), list_bags(bag.session)))


async def _finished(bag: RemoteBag, row: Row) -> TaskExplanation:
    result = row.result
    cause = cause_of(result) if result.state in (TASK_STATE_FAILED, TASK_STATE_LOST) else None
    words = await last_words(bag, result) if cause else None
    return TaskExplanation(
        task=result.task,
        state=TASK_STATES[result.state],
        command=command_of(bag.spec, result.task, row.task.values),
        agent=result.agent or None,
        attempt=result.attempt or None,
        seconds=result.seconds if result.HasField("seconds") else None,
        reused=result.reused,
        queued_ahead=None,
        route=[*result.route, result.agent] if result.agent else [],
        last_move=_last_move(result, result.agent),
        cause=cause or (result.error if result.state == TASK_STATE_SKIPPED else None),
        last_words=words,
        advice=(cause and advice_for(cause, words)) or None,
        obstacles=[],
    )


async def _unfinished(bag: RemoteBag, task: int, sighting: TaskSighting) -> TaskExplanation:
    agent, is_under_way = sighting.agent, sighting.HasField("running_s")
    hindrance = Hindrance() if is_under_way else (await bag.ask(find_hindrance=task)).hindrance
    is_blocked = bool(hindrance.bags or hindrance.root)
    return TaskExplanation(
        task=task,
        state="running" if is_under_way else "blocked" if is_blocked else "queued" if agent else "waiting",
        command=command_of(bag.spec, task, sighting.task.values or hindrance.values) if agent or is_blocked else None,
        agent=agent or None,
        attempt=sighting.task.failures + 1 if agent else None,
        seconds=sighting.running_s if is_under_way else None,
        reused=False,
        queued_ahead=sighting.queued_ahead if agent and not is_under_way else None,
        route=[*sighting.task.route, agent] if agent else [],
        last_move=_last_move(sighting.task, agent),
        cause=None,
        last_words=None,
        advice=None,
        obstacles=[] if is_under_way or is_blocked else await _obstacles(bag, await bag.status()),
    )


def _last_move(moved: Result | Task, taker: str) -> Move | None:
    if not moved.route:
        return None
    move = moved.last_move
    return Move(
        # An agent that only passed the task through measured nothing.
        giver=moved.route[-2 if move.is_relayed else -1],
        taker=taker,
        phase=move.phase or None,
        giver_queued=move.queued_here,
        taker_queued=move.queued_there,
        giver_finish_s=_estimate(move.finish_here_s),
        taker_finish_s=_estimate(move.finish_there_s),
        rtt_ms=1000 * move.rtt_s,
    )


def _estimate(seconds: float) -> float | None:
    """An agent that cannot run the bag has no finishing time."""
    return seconds if 0 < seconds < float("inf") else None
