"""One mirror's tasks, one after another."""

import errno
import os
from collections import deque
from collections.abc import Callable

from bagflow_agent.execution.mirror import messages
from bagflow_agent.execution.mirror.messages import MirrorConfig, Plain, PlainListing, Question, TaskBrief, TaskReport
from bagflow_agent.execution.mirror.supervisor.handlers.bypasses import Bypasses
from bagflow_agent.execution.mirror.supervisor.handlers.resolver import Resolver
from bagflow_agent.execution.mirror.supervisor.handlers.traps import NoPath, TrapHandler
from bagflow_agent.execution.mirror.supervisor.tracking import reset
from bagflow_agent.execution.mirror.supervisor.tracking.changes import ChangeFinder
from bagflow_agent.execution.mirror.supervisor.tracking.touches import Touches
from bagflow_agent.execution.mirror.supervisor.view.folder import MirrorFolder, entry_of, status_of
from bagflow_agent.execution.mirror.supervisor.view.listings import CallAnswered, Listings, Pending, WrongView
from bagflow_agent.execution.mirror.supervisor.view.ownership import Ownership
from bagflow_agent.execution.mirror.supervisor.view.tree import MirrorTree
from bagflow_agent.execution.trapping.seccomp import Listener, Trap


class MirrorSession:
    """Answers the trapped calls of the current task, and reports its changes when it ends."""

    def __init__(
        self, config: MirrorConfig, folder: MirrorFolder, spare: bytes, listener: Listener, send: Callable[..., None]
    ) -> None:
        """`spare` is a directory on the mirror's disk that tasks do not see."""
        self._folder = folder
        self._spare = spare
        self._listener = listener
        self._send = send
        self._ownership = Ownership(config)
        self._listings = Listings(self._ask, config.absent_paths)
        self._tree = MirrorTree(folder, self._ownership, self._listings, config.is_live)
        self._touches = Touches(folder, spare, config.notes_reads)
        self._paths = Resolver(folder, self._ownership, self._listings, self._tree, self._touches)
        bypasses = Bypasses(self._ownership, self._listings, self._tree)
        self._traps = TrapHandler(folder, self._tree, self._touches, self._paths, bypasses, self._end_task)
        # A named bag's listings are told apart by the calls around them, so none may pass unseen.
        self.harmless = ((), ()) if config.notes_reads else (self._traps.visible, self._traps.settled)
        self._briefs: deque[TaskBrief] = deque()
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
                self._note_trouble(WrongView("it was stopped while it waited for a file"))
                self._listener.finish(trap, errno.EIO)
            else:
                self._waiting.append(trap)
            return
        except CallAnswered as refusal:
            self._listener.finish(trap, refusal.error_number)
            return
        except (WrongView, OSError) as error:
            if self._listener.is_waiting(trap):
                self._note_trouble(error)
                self._listener.finish(trap, errno.EIO)
            return
        self._traps.follow_tree()
        self._listener.resume(trap)

    def hear(self, message: Plain) -> None:
        kind, *fields = message
        if kind == messages.BEGIN:
            self._briefs = deque(TaskBrief(*brief) for brief in fields[0])
            self._is_abandoned = False
            self._begin_task()
        elif kind == messages.STOP_WAITING:
            self._is_abandoned = True
        elif kind == messages.END:
            if self._briefs and self._briefs[0].number == fields[0]:
                self._end_task(0)
            self._send_reports()
        elif kind == messages.LISTING:
            self._listings.hear_listing(fields[0], PlainListing(*fields[1:]))
        elif kind == messages.CONTENT:
            self._listings.hear_content(*fields)
        elif kind == messages.ENTRY:
            self._listings.hear_entry(*fields)
        elif kind == messages.SOFTWARE:
            self._listings.hear_software(*fields)
        else:
            self._listings.hear_refusal(*fields)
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
        self._send((messages.ASK, self._listings.task, question))

    def _note_trouble(self, error: WrongView | OSError) -> None:
        if isinstance(error, OSError):
            self._note_damage(error)
        if not self._touches.trouble:
            self._touches.trouble = self._damage or str(error)
            self._send((messages.TROUBLE, self._listings.task))

    def _note_damage(self, error: OSError) -> None:
        where = os.fsdecode(error.filename or self._folder.root)
        self._damage = self._damage or f"cannot keep a mirror of its files: {where}: {error.strerror}"

    def _begin_task(self) -> None:
        if not self._briefs:
            return
        brief = self._briefs[0]
        self._traps.words = brief.words
        inherited = self._listings.begin(brief)
        self._ownership.unshare(brief.unshared)
        if inherited or brief.is_untraced:
            try:
                self._tree.renew(inherited, is_all_stale=brief.is_untraced)
            except OSError as error:
                self._note_damage(error)
        for path in self._ownership.learn(brief):
            self._tree.reconsider(path)
        self._traps.follow_tree()

    def _end_task(self, worker: int) -> bool:
        """Whether the next may start."""
        if not self._briefs:
            return False
        brief, touches = self._briefs.popleft(), self._touches
        self._turn += 1
        changes = ChangeFinder(self._folder, self._ownership, self._tree, touches, self._spare)
        try:
            changes.survey(brief.words)
            touches.trouble = touches.trouble or changes.loss()
        except OSError as error:
            self._note_damage(error)
        reads = touches.reads.report() if touches.reads else {}
        shared = {path: tuple(entry_of(path, status_of(path))) for path in touches.shared_writes if touches.reads}
        found = [tuple(changes.found[path]) for path in sorted(changes.found)]
        report = TaskReport(found, reads, shared, not touches.shared_writes, touches.trouble or self._damage)
        try:
            if self._tree.is_live:
                reset.carry_on(self._folder, self._tree, touches, changes, self._turn, worker)
            else:
                reset.undo(self._folder, self._tree, touches, changes)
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
