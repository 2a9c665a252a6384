"""A bag's failures, grouped by cause, with examples and what to try."""

import asyncio
import itertools
import os
import re
import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from pyroaring import BitMap

from bagflow.errors import NotFoundError
from bagflow.inspecting.records import TASK_STATES, Example, FailureGroup
from bagflow.transport.remote import RemoteBag
from bagflow_common.errors import BadInput
from bagflow_common.templates.command import Template
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_LOST, TASK_STATE_SUCCEEDED, BagSpec, Data, Result
from bagflow_proto.v1.client_pb2 import GetBlob

_CAUSES_KEPT = 1000
_LAST_LINES_KEPT = 32  # for each cause
_GROUPS_DESCRIBED = 20
_EXAMPLES = 3
_TASKS_NAMED = 5
_TAIL_BYTES = 1024
_COMPARED_CHARACTERS = 200
# Errors that differ only in a quotation, a file's name or a number have one cause.
_PARTICULARS = re.compile(r"'[^']*'|\"[^\"]*\"|(?<!\S)(\S*[\d/]\S*|\S+\.\S+)")
_MISSING_MODULE = "install the module in your active environment or, with none, on the agent"
# The first pattern that is found in a cause applies. A shell reports a signal as 128 plus its number.
_ADVICE = {
    r"; try: ": "do as the error says, on the agent that it names",
    r"^its --setup line": "run that line by hand, in a login shell on the agent",
    r"^timed out": "allow more time with --timeout, which `bagflow retry` takes too",
    r"--at-most-once forbids": "see whether it did its work; `bagflow retry` starts it again",
    r"seems to kill its agent": "run it by hand and watch its memory, then reserve that with --memory",
    r"ran out of memory, and": "it needs more than an agent has free; ask for a larger one with --memory",
    r"SIGKILL|signal 9\b|status 137$|^MemoryError": "memory may have run out; reserve it with --memory",
    r"SIG(SEGV|BUS|ABRT|FPE)|status 13[4569]$": "the program crashed; run the example under a debugger",
    r"SIGILL|status 132$": "the program may be built for another processor; choose agents with --require",
    r"status 126$|Permission denied": "check the modes of the program and its files on that agent",
    r"^(ModuleNotFound|Import)Error": _MISSING_MODULE,
    r"did not write its output": "check that the task writes the path given to --output",
    r"it needs a shell": "quote the whole command as one word",
    r"status 127$|not found|: no such file$|interpreter is missing": "install it there, or send it with --input",
    r"truncated|No space left|cannot keep its": "print less, or free space in the agent's state directory",
}
# An exit status says little, so the last line of standard error is looked at first.
_ADVICE_ON_LAST_WORDS = {
    r"^(ModuleNotFound|Import)Error": _MISSING_MODULE,
    r"error while loading shared libraries": "install that library on the agent, or load it with --setup",
    r": command not found$": (
        "check the program's name; if it is right, install it there or load it with --setup. "
        "On a mesh, pass an exported function with --env NAME"
    ),
    r"^MemoryError|std::bad_alloc|Cannot allocate memory": "memory ran out; reserve it with --memory",
    r"No space left on device|Disk quota exceeded": "free space where the task writes",
    r"Connection (reset|refused|timed out)|Temporary failure in name": "if that comes and goes, use --attempts",
}


def cause_of(result: Result) -> str:
    if result.error:
        return result.error
    if result.HasField("signal"):
        name = signal.Signals(result.signal).name if result.signal in set(signal.Signals) else result.signal
        return f"killed by signal {name}"
    return f"exit status {result.exit_code}" if result.HasField("exit_code") else TASK_STATES[result.state]


def advice_for(cause: str, last_words: str | None = None) -> str:
    """Empty if nothing is known to fit."""
    words = last_words or "" if cause.startswith("exit status") else ""
    tables = (words, _ADVICE_ON_LAST_WORDS), (cause, _ADVICE)
    return next((advice for text, table in tables for pattern, advice in table.items() if re.search(pattern, text)), "")


def command_of(spec: BagSpec, task: int, values: Sequence[bytes]) -> str | None:
    if not spec.HasField("command"):
        return None
    try:
        return os.fsdecode(Template(spec.command).display(values, task, 1))
    except BadInput:
        return os.fsdecode(b" ".join(values))


async def last_words(bag: RemoteBag, result: Result) -> str | None:
    """The last line of the task's standard error."""
    tail, blob = _stderr_of(result).inline, _stderr_of(result).blob
    if blob.size_bytes:
        try:
            reply = await bag.ask(get_blob=GetBlob(blob=blob, offset=max(0, blob.size_bytes - _TAIL_BYTES)))
        except NotFoundError:
            return None
        tail = reply.blob_chunk.data
    return _last_line(tail) or None


def _stderr_of(result: Result) -> Data:
    """The task's standard error. With ranks, it is that of the rank that failed first."""
    return next((rank for rank in result.ranks if rank.rank == result.rank), result).stderr


def _last_line(data: bytes) -> str:
    return os.fsdecode(data.rstrip()[-_TAIL_BYTES:].rpartition(b"\n")[2].strip())


def _gist(text: str) -> str:
    return _PARTICULARS.sub("", text[:_COMPARED_CHARACTERS])


@dataclass(slots=True)
class _Group:
    """The tasks that failed for one cause."""

    tasks: BitMap = field(default_factory=BitMap)
    agents: Counter[str] = field(default_factory=Counter)
    # One exit status may hide several errors. They do not split the group, as each task's wording may differ.
    by_last_line: dict[str, BitMap] = field(default_factory=dict)


class Failures:
    """Groups a bag's failed tasks by cause as their results come, and keeps only their numbers."""

    def __init__(self) -> None:
        self._groups: dict[tuple[int, int, int, str], _Group] = {}
        self._unsuccessful = BitMap()

    @property
    def tasks(self) -> BitMap:
        """Those whose failures have been added."""
        return self._unsuccessful

    def add(self, result: Result) -> None:
        """A task's success withdraws its earlier failure."""
        if result.state == TASK_STATE_SUCCEEDED:
            self._unsuccessful.discard(result.task)
        elif result.state in (TASK_STATE_FAILED, TASK_STATE_LOST) and result.task not in self._unsuccessful:
            self._unsuccessful.add(result.task)
            key = result.state, result.exit_code, result.signal, _gist(result.error)
            if key not in self._groups and len(self._groups) < _CAUSES_KEPT:
                self._groups[key] = _Group()
            if group := self._groups.get(key):
                group.tasks.add(result.task)
                group.agents[result.agent] += 1
                line = _gist(_last_line(_stderr_of(result).inline))
                if line in group.by_last_line or len(group.by_last_line) < _LAST_LINES_KEPT:
                    group.by_last_line.setdefault(line, BitMap()).add(result.task)

    async def read(self, bag: RemoteBag) -> None:
        """Add the failures that the bag has recorded."""
        async for page in bag.pages(with_output=True, only_failures=True):
            for row in page:
                self.add(row.result)

    async def largest_groups(self, bag: RemoteBag) -> tuple[list[FailureGroup], int]:
        """The largest groups, and how many failed tasks are in none of them."""
        groups = sorted(
            self._groups.values(), key=lambda group: -group.tasks.intersection_cardinality(self._unsuccessful)
        )
        described = await asyncio.gather(*(self._describe(bag, group) for group in groups[:_GROUPS_DESCRIBED]))
        largest = [group for group in described if group]
        return largest, len(self._unsuccessful) - sum(group.count for group in largest)

    async def _describe(self, bag: RemoteBag, group: _Group) -> FailureGroup | None:
        tasks = group.tasks & self._unsuccessful
        kinds = [alike for each in group.by_last_line.values() if (alike := each & tasks)]
        kinds.sort(key=lambda alike: (-len(alike), alike.min()))
        if len(kinds) > _EXAMPLES:
            kinds = [alike for alike in kinds[:_EXAMPLES] if len(alike) > 1] or kinds[:1]
        results, examples = [], []
        for alike in kinds:
            row = await bag.row(alike.min())
            if row is not None and row.result.state != TASK_STATE_SUCCEEDED:  # else it was retried meanwhile
                results.append(result := row.result)
                command = command_of(bag.spec, result.task, row.task.values)
                words = await last_words(bag, result)
                examples.append(Example(result.task, result.agent or None, command, words, len(alike)))
        if not results:
            return None
        cause = cause_of(results[0])
        return FailureGroup(
            state=TASK_STATES[results[0].state],
            cause=cause,
            count=len(tasks),
            first_tasks=list(itertools.islice(tasks, _TASKS_NAMED)),
            agents={agent: count for agent, count in group.agents.most_common() if agent},
            examples=examples,
            advice=advice_for(cause, examples[0].last_words),
        )
