"""How a bag ended, in words: a paragraph for each cause of failure, and a tally."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import bagflow
from bagflow_common.text import excerpt, listing

_CAUSES_SHOWN = 5
_CAUSE_CHARACTERS = 600


def has_succeeded(status: bagflow.Status) -> bool:
    return status.state == "finished" and status.succeeded == status.total


def report_failures(ending: bagflow.Explanation | bagflow.RunSummary, say: Callable[[str], None]) -> None:
    for group in ending.failures[:_CAUSES_SHOWN]:
        say("\n".join(paragraph(group)))
    if others := ending.other_failures + sum(group.count for group in ending.failures[_CAUSES_SHOWN:]):
        say(f"{others:,} more had other causes")
    if ending.status.halted:
        # An unnamed run's bag may have gone with its temporary agents.
        is_kept = ending.status.name or not isinstance(ending, bagflow.RunSummary)
        advice = "; `bagflow retry`, or the same --name, continues" if is_kept else ""
        say(f"--halt or --max-fails was reached, so no more tasks were started{advice}")
    say(tally(ending.status))


def paragraph(group: bagflow.FailureGroup, *, with_agents: bool = False) -> Iterator[str]:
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
    if group.advice:
        yield f"  try: {group.advice}"


def tally(status: bagflow.Status) -> str:
    parts = [f"{status.succeeded:,} of {status.total:,} tasks succeeded"]
    endings = ("failed", "cancelled", "lost", "skipped")
    parts += [f"{count:,} {state}" for state in endings if (count := getattr(status, state))]
    if status.total == 1:
        parts = [
            next((f"1 task {state}" for state in ("succeeded", *endings) if getattr(status, state)), "1 task left")
        ]
    ending = {"incomplete": "; the bag is incomplete, as its client went before it had sent every task"}
    ending["cancelled"] = "" if status.cancelled else "; the bag was cancelled"
    return ", ".join(parts) + ending.get(status.state, "")
