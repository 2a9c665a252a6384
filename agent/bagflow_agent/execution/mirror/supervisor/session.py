"""One mirror's tasks, one after another."""

import errno
import os
from collections import deque
from collections.abc import Callable

from bagflow_agent.execution.mirror import messages
from bagflow_agent.execution.mirror.messages import Brief, Config, Listing, Plain, Question, Report
from bagflow_agent.execution.mirror.supervisor import endings
from bagflow_agent.execution.mirror.supervisor.bypasses import Bypasses
from bagflow_agent.execution.mirror.supervisor.catalogue import Catalogue, Pending, Refused, Trouble
from bagflow_agent.execution.mirror.supervisor.changes import Changes
from bagflow_agent.execution.mirror.supervisor.folder import Folder, entry_of, status_of
from bagflow_agent.execution.mirror.supervisor.paths import Paths
from bagflow_agent.execution.mirror.supervisor.territory import Territory
from bagflow_agent.execution.mirror.supervisor.touches import Touches
from bagflow_agent.execution.mirror.supervisor.traps import NoPath, Traps
from bagflow_agent.execution.mirror.supervisor.tree import Tree
from bagflow_agent.execution.trapping.seccomp import Listener, Trap


class Session:
    def __init__(
        self, config: Config, folder: Folder, spare: bytes, listener: Listener, send: Callable[..., None]
    ) -> None:
        """`spare` is a directory on the mirror's disk that tasks do not see."""
        self._folder = folder
        self._spare = spare
        self._listener = listener
        self._send = send
        self._territory = Territory(config)
        self._catalogue = Catalogue(self._ask)
        self._tree = Tree(folder, self._territory, self._catalogue, config.is_live)
        self._touches = Touches(folder, spare, config.notes_reads)
        self._paths = Paths(folder, self._territory, self._tree, self._touches)
        bypasses = Bypasses(self._territory, self._catalogue, self._tree)
        self._traps = Traps(folder, self._tree, self._touches, self._paths, bypasses, self._end_task)
        # A named bag's listings are told apart by the calls around them, so none may pass unseen.
        self.harmless = ((), ()) if config.notes_reads else (self._traps.visible, self._traps.settled)
        self._briefs: deque[Brief] = deque()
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
        self._send((messages.ASK, self._catalogue.task, question))

    def _note_trouble(self, error: Trouble | OSError) -> None:
        if isinstance(error, OSError):
            self._note_damage(error)
        if not self._touches.trouble:
            self._touches.trouble = self._damage or str(error)
            self._send((messages.TROUBLE, self._catalogue.task))

    def _note_damage(self, error: OSError) -> None:
        where = os.fsdecode(error.filename or self._folder.root)
        self._damage = self._damage or f"cannot keep a mirror of its files: {where}: {error.strerror}"

    def _begin_task(self) -> None:
        if not self._briefs:
            return
        brief = self._briefs[0]
        self._traps.words = brief.words
        self._catalogue.begin(brief)
        for path in self._territory.learn(brief):
            self._tree.reconsider(path)
        self._traps.follow_tree()

    def _end_task(self, worker: int) -> bool:
        """Whether the next may start."""
        if not self._briefs:
            return False
        brief, touches = self._briefs.popleft(), self._touches
        self._turn += 1
        changes = Changes(self._folder, self._territory, self._tree, touches, self._spare)
        try:
            changes.survey(brief.words)
            touches.trouble = touches.trouble or changes.loss()
        except OSError as error:
            self._note_damage(error)
        reads = touches.reads.report() if touches.reads else {}
        shared = {path: tuple(entry_of(path, status_of(path))) for path in touches.shared_writes if touches.reads}
        found = [tuple(changes.found[path]) for path in sorted(changes.found)]
        report = Report(found, reads, shared, touches.trouble or self._damage)
        try:
            if self._tree.is_live:
                endings.carry_on(self._folder, self._tree, touches, changes, self._turn, worker)
            else:
                endings.undo(self._folder, self._tree, touches, changes)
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
