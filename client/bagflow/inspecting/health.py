"""The agents that fail a bag's tasks or hold them up, and the tasks that are running."""

from collections.abc import Iterator

from pyroaring import BitMap

from bagflow.errors import NotFoundError
from bagflow.inspecting.records import Obstacle, RunningTask
from bagflow.transport.remote import RemoteBag, is_running
from bagflow_common.tasksets import unpack
from bagflow_common.templates.command import named_values
from bagflow_common.text import counted, duration, listing
from bagflow_proto.v1.client_pb2 import BagStatus, ListBags, Request
from bagflow_proto.v1.health_pb2 import OverdueTasks

_TASKS_NAMED = 5


def health_obstacles(status: BagStatus, overdue_from_s: float = 0.0) -> Iterator[Obstacle]:
    """A paused agent is named after the bag's end too, since it will fail the next bag alike."""
    for name, why in sorted(status.paused_agents.items()):
        yield Obstacle("failing", f"agent {name} was paused for this bag, as {why}", f"repair {name}, or stop it")
    if not is_running(status):
        return
    if withheld := sorted(status.health.withheld.items()):
        agents = listing([f"{name} ({counted(count, 'task')})" for name, count in withheld])
        message = f"failures on {agents} do not count until other agents' results show whose fault they are"
        yield Obstacle("withheld", message, "wait for the tasks that are running")
    overdue = sorted(status.health.overdue, key=lambda each: -each.oldest_s)
    if overdue and overdue[0].oldest_s >= overdue_from_s:
        advice = "look at those agents, or submit with --speculate or --timeout"
        if status.spec.speculate:
            advice = "wait: idle agents take them on"
        yield Obstacle("overdue", f"overdue: {listing([_described(each) for each in overdue], limit=3)}", advice)


def _described(overdue: OverdueTasks) -> str:
    tasks = unpack(overdue.tasks)
    numbers = listing([str(task) for task in tasks[:_TASKS_NAMED]], total=len(tasks))
    age = "up to " * (len(tasks) > 1) + duration(overdue.oldest_s) + "; it is silent" * overdue.is_silent
    return f"task{'s' * (len(tasks) > 1)} {numbers} on {overdue.agent} ({age})"


async def running_tasks(bag: RemoteBag) -> list[RunningTask]:
    """In task order. A task that is being raced comes once for each agent."""
    reply = await bag.session.ask(Request(list_bags=ListBags(id_or_name=bag.id, with_running=True)))
    if (status := next((each for each in reply.bags.bags if each.bag == bag.id), None)) is None:
        raise NotFoundError(f"bag {bag.id} has been forgotten")
    overdue = {each.agent: unpack(each.tasks) for each in status.health.overdue}
    rows = [
        RunningTask(
            task=it.task,
            values=named_values(bag.spec.command, it.values),
            agent=share.agent,
            seconds=it.seconds,
            overdue=it.task in overdue.get(share.agent, BitMap()),
        )
        for share in status.shares
        for it in share.running_details
    ]
    answered = {share.agent for share in status.shares}
    for silent in (each for each in status.health.overdue if each.agent not in answered):
        rows += [RunningTask(task, {}, silent.agent, silent.oldest_s, True) for task in unpack(silent.tasks)]
    return sorted(rows, key=lambda row: (row.task, -row.seconds))
