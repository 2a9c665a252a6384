"""How a bag ended, in words: a paragraph for each cause of failure, and the exit status."""

from collections.abc import Callable, Iterator

from bagflow.explaining.failures import Failures
from bagflow.records import FailureGroup, Status, status_of
from bagflow.text import excerpt, listing
from bagflow.transport.remote import RemoteBag
from bagflow_proto.v1.client_pb2 import BAG_STATE_FINISHED, BagStatus

_CAUSES_SHOWN = 5
_CAUSE_CHARACTERS = 600


async def report_ending(failures: Failures, bag: RemoteBag, status: BagStatus, say: Callable[[str], None]) -> int:
    """Says nothing if all went well. Returns the exit status."""
    if status.state == BAG_STATE_FINISHED and status.succeeded == status.total:
        return 0
    groups = await failures.largest_groups(bag, _CAUSES_SHOWN)
    for group in groups:
        say("\n".join(paragraph(group)))
    if others := len(failures) - sum(group.count for group in groups):
        say(f"{others:,} more had other causes")
    say(tally(status_of(status, "")))
    return 1


def paragraph(group: FailureGroup, *, with_agents: bool = False) -> Iterator[str]:
    numbers = listing([str(task) for task in group.first_tasks], total=group.count)
    who = f"task {numbers}" if group.count == 1 else f"{group.count:,} tasks ({numbers})"
    yield f"{who} {group.state}: {excerpt(group.cause, _CAUSE_CHARACTERS)}"
    for example in group.examples:
        where = f" on {excerpt(example.agent)}" if example.agent else ""
        alike = f", and {example.count - 1:,} like it" * (1 < example.count < group.count)
        yield f"  task {example.task}{where}{alike}" + (f": {excerpt(example.command)}" if example.command else "")
        if example.last_words:
            yield f"    its last words: {excerpt(example.last_words)}"
    if with_agents and group.count > 1 and group.agents:
        yield "  by agent: " + listing([f"{excerpt(agent)} ({count:,})" for agent, count in group.agents.items()])
    yield f"  try: {group.advice}"


def tally(status: Status) -> str:
    parts = [f"{status.succeeded:,} of {status.total:,} tasks succeeded"]
    parts += [f"{count:,} {state}" for state in ("failed", "cancelled", "lost") if (count := getattr(status, state))]
    ending = {"incomplete": "; the bag is incomplete, as its client went before it had sent every task"}
    ending["cancelled"] = "" if status.cancelled else "; the bag was cancelled"
    return ", ".join(parts) + ending.get(status.state, "")
