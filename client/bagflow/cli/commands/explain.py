"""`bagflow explain`."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Sequence

import click

import bagflow
from bagflow.cli.common import examples, on_bag
from bagflow.cli.display.failures import paragraph, tally
from bagflow.cli.display.tables import print_json
from bagflow_common.text import counted, duration, excerpt, harmless

_PHASES = {
    "flood": "no run time was known yet",
    "steady": "run times were known, and much was queued",
    "endgame": "few tasks were left",
}


@click.command(epilog=examples("bagflow explain sweep", "bagflow explain sweep 17"))
@on_bag
@click.argument("task", type=int, required=False)
async def explain(bag: bagflow.AsyncBag, as_json: bool, task: int | None) -> None:
    """Say why a bag's tasks wait and why they failed, or where one task ran and how it came there."""
    explanation: bagflow.Explanation | bagflow.TaskExplanation
    if task is None:
        lines = _bag_lines(explanation := await bag.explain())
    else:
        lines = _task_lines(explanation := await bag.explain(task))
    if as_json:
        print_json([dataclasses.asdict(explanation)])
    else:
        text = "".join(f"{harmless(line)}\n" for line in lines)
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))


def _bag_lines(explanation: bagflow.Explanation) -> Iterator[str]:
    status = explanation.status
    yield f"bag {status.bag}{f' ({status.name})' if status.name else ''} is {status.state}: {tally(status)}"
    if status.pending:
        eta = "" if status.eta_s is None else f"; about {duration(status.eta_s)} to go"
        waiting, blocked = max(0, status.pending - status.running - status.blocked), f", {status.blocked:,} blocked"
        yield f"{status.running:,} running, {waiting:,} waiting{blocked * bool(status.blocked)}{eta}"
    yield from _obstacle_lines(explanation.obstacles)
    for group in explanation.failures:
        yield from ("", *paragraph(group, with_agents=True))
    if explanation.other_failures:
        yield from ("", f"{explanation.other_failures:,} more had other causes")


def _obstacle_lines(obstacles: Sequence[bagflow.Obstacle]) -> Iterator[str]:
    for obstacle in obstacles:
        yield from ("", obstacle.message, f"  try: {obstacle.advice}")


def _task_lines(task: bagflow.TaskExplanation) -> Iterator[str]:
    yield f"task {task.task} {_situation(task)}"
    details = {
        "command": task.command and excerpt(task.command, 2000),
        "cause": task.cause,
        "its last words": task.last_words,
        "try": task.advice,
        "route": " -> ".join(task.route) + ", where it was first queued" * (len(task.route) == 1),
    }
    yield from (f"  {label}: {text}" for label, text in details.items() if text)
    if task.last_move:
        yield from _move_lines(task.last_move)
    yield from _obstacle_lines(task.obstacles)


def _situation(task: bagflow.TaskExplanation) -> str:
    where = f" on {task.agent}" if task.agent else ""
    attempt = f", in attempt {task.attempt}" * ((task.attempt or 1) > 1)
    time = "" if task.seconds is None else duration(task.seconds)
    match task.state:
        case "waiting":
            return "is in no agent's queue: the keeper has not released it yet, or it is on its way"
        case "blocked":
            return "is blocked"
        case "queued":
            return f"is queued{where}, behind {counted(task.queued_ahead or 0, 'task')} of this bag{attempt}"
        case "running":
            return f"has been running{where} for {time}{attempt}"
    verb = f"was {task.state}" if task.state in ("cancelled", "lost", "skipped") else task.state
    return f"{verb}{where}{time and f' after {time}'}{attempt}{', in an earlier bag of this name' * task.reused}"


def _move_lines(move: bagflow.Move) -> Iterator[str]:
    yield f"  last move: from {move.giver} to {move.taker}, with a round trip of {move.rtt_ms:.1f} ms"
    if move.phase in _PHASES:
        yield f"    phase: {move.phase} ({_PHASES[move.phase]})"
    for agent, queued, finish_s, condition in (
        (move.giver, move.giver_queued, move.giver_finish_s, "if it kept them"),
        (move.taker, move.taker_queued, move.taker_finish_s, "with those it was given"),
    ):
        # Before any run time is known, the figures only rank the agents.
        is_time = finish_s is not None and move.phase != "flood"
        outlook = f", and would be done in {duration(finish_s or 0)} {condition}" * is_time
        yield f"    {agent} had {counted(queued, 'task')} queued{outlook}"
