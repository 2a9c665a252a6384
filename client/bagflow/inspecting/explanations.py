"""Gathers what `explain` says of a bag or of one task."""

import asyncio

from bagflow.inspecting.failures import Failures, advice_for, cause_of, command_of, last_words
from bagflow.inspecting.obstacles import obstacles_of
from bagflow.inspecting.records import TASK_STATES, Explanation, Move, Obstacle, TaskExplanation, status_of
from bagflow.transport.remote import RemoteBag, is_running, list_bags, list_peers
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_LOST, Result, Task
from bagflow_proto.v1.client_pb2 import BagStatus, FindTask, Row, TaskSighting


async def explain_bag(bag: RemoteBag) -> Explanation:
    status, failures = await bag.status(), Failures()
    obstacles = await _obstacles(bag, status)
    if (status.failed or status.lost) and status.keeper:
        await failures.read(bag)
    groups, others = await failures.largest_groups(bag)
    return Explanation(status_of(status, bag.spec), obstacles, groups, others)


async def explain_task(bag: RemoteBag, task: int) -> TaskExplanation:
    if (row := await bag.row(task)) is None:
        sighting = (await bag.ask(find_task=FindTask(task=task))).sighting
        # The task may have ended between the two questions.
        if sighting.agent or (row := await bag.row(task)) is None:
            return await _unfinished(bag, task, sighting)
    return await _finished(bag, row)


async def _obstacles(bag: RemoteBag, status: BagStatus) -> list[Obstacle]:
    if not is_running(status):
        return []
    return obstacles_of(status, *await asyncio.gather(list_peers(bag.session), list_bags(bag.session)))


async def _finished(bag: RemoteBag, row: Row) -> TaskExplanation:
    result = row.result
    cause = cause_of(result) if result.state in (TASK_STATE_FAILED, TASK_STATE_LOST) else None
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
        cause=cause,
        last_words=await last_words(bag, result) if cause else None,
        advice=cause and advice_for(cause),
        obstacles=[],
    )


async def _unfinished(bag: RemoteBag, task: int, sighting: TaskSighting) -> TaskExplanation:
    agent, is_under_way = sighting.agent, sighting.HasField("running_s")
    return TaskExplanation(
        task=task,
        state="running" if is_under_way else "queued" if agent else "waiting",
        command=command_of(bag.spec, task, sighting.task.values) if agent else None,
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
        obstacles=[] if is_under_way else await _obstacles(bag, await bag.status()),
    )


def _last_move(moved: Result | Task, taker: str) -> Move | None:
    if not moved.route:
        return None
    move = moved.last_move
    return Move(
        giver=moved.route[-1],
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
