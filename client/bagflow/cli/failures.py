"""How a bag ended: its failures grouped by cause, and the exit status."""

import itertools
import os
import re
import signal
from collections.abc import Callable

from pyroaring import BitMap

from bagflow.cli.text import harmless, listing
from bagflow.records import TASK_STATES, status_of
from bagflow.remote import RemoteBag
from bagflow_agent.errors import BadInput
from bagflow_agent.execution.template import Template
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_LOST, TASK_STATE_SUCCEEDED, Result
from bagflow_proto.v1.client_pb2 import BAG_STATE_FINISHED, BagStatus

_CAUSES_SHOWN = 5
_CAUSES_KEPT = 1000
_LINE_CHARACTERS = 160
# Errors that differ only in a quotation, a file's name or a number have one cause.
_PARTICULARS = re.compile(r"'[^']*'|\"[^\"]*\"|\S*[\d/]\S*|\S+\.\S+")


def cause_of(result: Result) -> str:
    if result.error:
        return result.error
    if result.HasField("signal"):
        name = signal.Signals(result.signal).name if result.signal in set(signal.Signals) else result.signal
        return f"killed by signal {name}"
    return f"exit status {result.exit_code}" if result.HasField("exit_code") else TASK_STATES[result.state]


class Failures:
    def __init__(self) -> None:
        self._groups: dict[tuple[int, str], BitMap] = {}
        self._unsuccessful = BitMap()

    def add(self, result: Result) -> None:
        """A task's success withdraws its earlier failure."""
        if result.state == TASK_STATE_SUCCEEDED:
            self._unsuccessful.discard(result.task)
        elif result.state in (TASK_STATE_FAILED, TASK_STATE_LOST) and result.task not in self._unsuccessful:
            self._unsuccessful.add(result.task)
            key = result.state, _PARTICULARS.sub("", result.error) if result.error else cause_of(result)
            if key in self._groups or len(self._groups) < _CAUSES_KEPT:
                self._groups.setdefault(key, BitMap()).add(result.task)

    async def report(self, bag: RemoteBag, status: BagStatus, say: Callable[[str], None]) -> int:
        """Says nothing if all went well. Returns the exit status."""
        if status.state == BAG_STATE_FINISHED and status.succeeded == status.total:
            return 0
        groups = sorted((tasks & self._unsuccessful for tasks in self._groups.values()), key=len, reverse=True)
        shown = [tasks for tasks in groups[:_CAUSES_SHOWN] if tasks]
        for tasks in shown:
            if paragraph := await _paragraph(bag, tasks):
                say(paragraph)
        if others := len(self._unsuccessful) - sum(map(len, shown)):
            say(f"{others:,} more had other causes")
        say(_tally(status))
        return 1


async def _paragraph(bag: RemoteBag, tasks: BitMap) -> str:
    row = await bag.row(tasks.min())
    if row is None:
        return ""
    result = row.result
    numbers = listing([str(task) for task in itertools.islice(tasks, 5)], total=len(tasks))
    who = f"task {numbers}" if len(tasks) == 1 else f"{len(tasks):,} tasks ({numbers})"
    lines = [f"{who} {'failed' if result.state == TASK_STATE_FAILED else 'lost'}: {cause_of(result)}"]
    if bag.spec.HasField("command"):
        try:
            command = Template(bag.spec.command).display(row.task.values, result.task, 1)
        except BadInput:
            command = b" ".join(row.task.values)
        lines.append(f"  task {result.task}{f' on {result.agent}' if result.agent else ''}: {_line(command)}")
    if complaint := result.stderr.inline.strip().rpartition(b"\n")[2]:
        lines.append(f"  its last words: {_line(complaint)}")
    return "\n".join(lines)


def _line(data: bytes) -> str:
    return harmless(os.fsdecode(data[:_LINE_CHARACTERS])) + "..." * (len(data) > _LINE_CHARACTERS)


def _tally(status: BagStatus) -> str:
    counts = status_of(status, "")
    parts = [f"{counts.succeeded:,} of {counts.total:,} tasks succeeded"]
    parts += [f"{count:,} {state}" for state in ("failed", "cancelled", "lost") if (count := getattr(counts, state))]
    ending = {"incomplete": "; the bag is incomplete, as its client went before it had sent every task"}
    ending["cancelled"] = "" if counts.cancelled else "; the bag was cancelled"
    return ", ".join(parts) + ending.get(counts.state, "")
