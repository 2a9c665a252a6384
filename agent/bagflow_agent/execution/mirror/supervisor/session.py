"""One mirror's tasks, one after another."""

import errno
import os
from collections import deque
from collections.abc import Callable

from bagflow_agent.execution.mirror import messages
from bagflow_agent.execution.mirror.messages import Brief, Config, Listing, Plain, Question, Report
from bagflow_agent.execution.mirror.supervisor import endings
from bagflow_agent.execution.mirror.supervisor.astray import Astray
from bagflow_agent.execution.mirror.supervisor.catalogue import Catalogue, Pending, Refused, Trouble
from bagflow_agent.execution.mirror.supervisor.changes import Changes
from bagflow_agent.execution.mirror.supervisor.disk import Disk, entry_of, status_of
from bagflow_agent.execution.mirror.supervisor.journal import Journal
from bagflow_agent.execution.mirror.supervisor.paths import Paths
from bagflow_agent.execution.mirror.supervisor.territory import Territory
from bagflow_agent.execution.mirror.supervisor.traps import NoPath, Traps
from bagflow_agent.execution.mirror.supervisor.tree import Tree
from bagflow_agent.execution.trapping.seccomp import Listener, Trap


class Session:
    def __init__(self, config: Config, disk: Disk, spare: bytes, listener: Listener, send: Callable[..., None]) -> None:
        """`spare` is a directory on the mirror's disk that tasks do not see."""
        self._disk = disk
        self._spare = spare
        self._listener = listener
        self._send = send
        self._territory = Territory(config)
        self._catalogue = Catalogue(self._ask)
        self._tree = Tree(disk, self._territory, self._catalogue, config.is_live)
        self._journal = Journal(disk, spare, config.notes_reads)
        self._paths = Paths(disk, self._territory, self._tree, self._journal)
        astray = Astray(self._territory, self._catalogue, self._tree)
        self._traps = Traps(disk, self._tree, self._journal, self._paths, astray, self._end_task)
        # A named bag's listings are told apart by the calls around them, so none may pass unseen.
        self.harmless = ((), ()) if config.notes_reads else (self._traps.visible, self._traps.settled)
        self._briefs: deque[Brief] = deque()
        self._task = 0
        self._turn = 0  # how many tasks have ended
        self._waiting: list[Trap] = []
        self._reports: list[Plain] = []
        self._is_abandoned = False
        self._damage = ""  # why the disk may no longer agree with the tree

    def answer(self, trap: Trap) -> None:
        try:
            self._traps.prepare(trap)
        except NoPath:
            pass
        except Pending:
            if self._is_abandoned:
                self._note_trouble(Trouble("it was stopped while it waited for a file"))
                self._listener.finish(trap, errno.EIO)
            else:
                self._waiting.append(trap)
            return
        except Refused as refusal:
            self._listener.finish(trap, refusal.error_number)
            return
        except (Trouble, OSError) as error:
            if self._listener.is_waiting(trap):
                self._note_trouble(error)
                self._listener.finish(trap, errno.EIO)
            return
        self._traps.follow_tree()
        self._listener.resume(trap)

    def hear(self, message: Plain) -> None:
        kind, *fields = message
        if kind == messages.BEGIN:
            self._briefs = deque(Brief(*brief) for brief in fields[0])
            self._is_abandoned = False
            self._begin_task()
        elif kind == messages.STOP_WAITING:
            self._is_abandoned = True
        elif kind == messages.END:
            if self._briefs and self._briefs[0].number == fields[0]:
                self._end_task(0)
            self._send_reports()
        elif kind == messages.LISTING:
            self._catalogue.hear_listing(fields[0], Listing(*fields[1:]))
        elif kind == messages.CONTENT:
            self._catalogue.hear_content(*fields)
        else:
            self._catalogue.hear_refusal(*fields)
        self._try_again()

    def abandon(self) -> None:
        """The agent has gone. Shepherds still need answers, to end their tasks."""
        self._is_abandoned = True
        self._try_again()

    def _try_again(self) -> None:
        waiting, self._waiting = self._waiting, []
        for trap in waiting:
            if self._listener.is_waiting(trap):
                self.answer(trap)

    def _ask(self, question: Question) -> None:
        self._send((messages.ASK, self._task, question))

    def _note_trouble(self, error: Trouble | OSError) -> None:
        if isinstance(error, OSError):
            self._note_damage(error)
        if not self._journal.trouble:
            self._journal.trouble = self._damage or str(error)
            self._send((messages.TROUBLE, self._task))

    def _note_damage(self, error: OSError) -> None:
        where = os.fsdecode(error.filename or self._disk.root)
        self._damage = self._damage or f"cannot keep a mirror of its files: {where}: {error.strerror}"

    def _begin_task(self) -> None:
        if not self._briefs:
            return
        brief = self._briefs[0]
        self._task, self._traps.words = brief.number, brief.words
        self._catalogue.begin(brief)
        for path in self._territory.learn(brief):
            self._tree.reconsider(path)
        self._traps.follow_tree()

    def _end_task(self, worker: int) -> bool:
        """Whether the next may start."""
        if not self._briefs:
            return False
        brief, journal = self._briefs.popleft(), self._journal
        self._turn += 1
        changes = Changes(self._disk, self._territory, self._tree, journal, self._spare)
        try:
            changes.survey(brief.words)
            journal.trouble = journal.trouble or changes.loss()
        except OSError as error:
            self._note_damage(error)
        reads = journal.reads.report() if journal.reads else {}
        shared = {path: tuple(entry_of(path, status_of(path))) for path in journal.shared_writes if journal.reads}
        found = [tuple(changes.found[path]) for path in sorted(changes.found)]
        report = Report(found, reads, shared, journal.trouble or self._damage)
        try:
            if self._tree.is_live:
                endings.carry_on(self._disk, self._tree, journal, changes, self._turn, worker)
            else:
                endings.undo(self._disk, self._tree, journal, changes)
        except OSError as error:
            self._note_damage(error)
        self._reports.append((messages.ENDED, brief.number, bool(self._damage), *report))
        if self._tree.is_live or not self._briefs:  # otherwise the agent asks, once for the whole batch
            self._send_reports()
        self._begin_task()
        return not (report.trouble or self._damage)

    def _send_reports(self) -> None:
        if self._reports:
            self._send(*self._reports)
            self._reports.clear()
