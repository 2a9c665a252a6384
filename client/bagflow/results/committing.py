"""Gives staged files their names, and then deletes. After a kill at any point, it can start over."""

import contextlib
import errno
import os
from collections import defaultdict
from collections.abc import Callable, Sequence

from bagflow.results.appending import Appender
from bagflow.results.journal import ApplyJournal
from bagflow.results.planning import ELSEWHERE
from bagflow.results.steps import (
    DIRECTORY,
    LINK,
    MISSING,
    NOTHING,
    RANKS_CLASH,
    REGULAR,
    Action,
    FileVersion,
    Problem,
    ResultSteps,
    Step,
)
from bagflow.results.tree import SafeFiles, parent_of
from bagflow_common.files.paths import is_within

_CHANGED = "it changed here after the task began"
_IN_USE = "a program here has it open for writing"  # and would go on writing to a file that has lost its name
_TAKEN = "its name was taken"
_FAILED = "a task that fails replaces nothing"


class Commit:
    """One batch of staged jobs. Call `run` in a transaction of the journal."""

    def __init__(
        self, tree: SafeFiles, journal: ApplyJournal, root: bytes, *, is_home: bool, is_resuming: bool
    ) -> None:
        self.problems: defaultdict[int, list[Problem]] = defaultdict(list)  # by task
        self._tree = tree
        self._journal = journal
        self._root = root
        self._is_home = is_home
        self._is_resuming = is_resuming
        self._appender = Appender(tree, is_resuming)
        self._held_back: set[int] = set()  # tasks that delete nothing, since not all of their files are in place
        self._appended: list[bytes] = []

    def run(self, jobs: Sequence[ResultSteps]) -> None:
        for job in jobs:
            if job.succeeded and not job.is_repeat:
                self._clear_failure(job)
        steps = [(job, step) for job in jobs for step in job.steps]
        for job, step in steps:
            if not _replaces_directory(step):
                self._attempt(self._make, job, step)
        deleting = {job.task for job, step in steps if step.action == Action.DELETE}
        new_names = [
            parent_of(step.path) for job, step in steps if job.task in deleting and step.action != Action.DELETE
        ]
        self._tree.flush([*self._appended, *new_names])
        for job in jobs:
            for step in reversed(job.steps) if job.task not in self._held_back else ():
                if step.action == Action.DELETE:
                    self._attempt(self._delete, job, step)
        for job, step in steps:
            if _replaces_directory(step):
                self._attempt(self._make, job, step)
        # Last, since a file that is renamed shares these with its old name, and a directory may be read-only.
        for job in jobs:
            for step in reversed(job.steps):
                if step.action in (Action.MOVE, Action.TOUCH, Action.MAKE_DIRECTORY) and not step.refusal:
                    self._attempt(self._set_mode_and_time, job, step)
        self._journal.add_runs(jobs)

    def _attempt(self, act: Callable[[ResultSteps, Step], None], job: ResultSteps, step: Step) -> None:
        try:
            act(job, step)
        except OSError as error:
            is_blocked = isinstance(error, NotADirectoryError)
            self._refuse(job, step, "a file or link is in its way" if is_blocked else f"{error.strerror}")

    def _make(self, job: ResultSteps, step: Step) -> None:
        if step.action == Action.DELETE:
            if step.found.kind == DIRECTORY:
                self._open_up(step.path, self._tree.peek(step.path))
        elif self._is_resuming and step.staged and step.action != Action.APPEND and self._is_made(job, step):
            pass
        elif step.refusal:
            self._refuse(job, step, step.refusal)
        elif step.action == Action.APPEND:
            self._append(job, step)
        elif step.action == Action.MAKE_DIRECTORY:
            self._make_directory(job, step)
        elif step.action == Action.MOVE and not step.staged:
            if not self._tree.look(step.path).is_same(step.after):
                source = os.fsdecode(os.path.basename(step.source))
                self._object(job, step, f"the task took it from {source}, which has changed")
        elif step.action != Action.TOUCH:
            self._put(job, step)

    def _is_made(self, job: ResultSteps, step: Step) -> bool:
        """Whether the client that was killed got past this step. If so, record what came of it."""
        staged = self._tree.peek(step.staged)
        if staged.kind == REGULAR and step.action == Action.WRITE and staged.size_bytes != step.after.size_bytes:
            self._tree.unlink(step.staged)  # a power cut emptied it; the file is now missing, so `fetch` brings it
        elif staged.kind != MISSING:
            return False
        aside, current = self._aside(job, step), self._tree.peek(step.path)
        if current.is_same(step.after) or current.is_same(step.source_version if step.source else step.after):
            self._journal.set_writer(step.path, job, current)
        elif self._tree.peek(aside).kind != MISSING:
            self._note(job, step, step.refusal or self._objection(job, step, current) or _CHANGED, aside)
        elif current.kind == MISSING:
            self._held_back.add(job.task)
        return True

    def _put(self, job: ResultSteps, step: Step) -> None:
        tree, current = self._tree, self._tree.look(step.path)
        if objection := self._objection(job, step, current):
            if not tree.holds(step.path, current, step.after):
                self._object(job, step, objection)
                return
            if step.staged:
                tree.unlink(step.staged)
            if not self._is_written_by_bag(job, step.path):
                self._journal.set_writer(step.path, job, current, is_whole=job.is_repeat)
            return
        if step.staged:
            if current.kind == DIRECTORY and not tree.remove_if_empty(step.path):
                self._refuse(job, step, "a directory is in its way")
                return
            self._rename(step.staged, step.path)
            if step.action == Action.MOVE:
                tree.unlink(step.staged)  # renaming does nothing if both names are of one file
        elif not current.is_same(step.found):
            self._object(job, step, _CHANGED)
            return
        elif step.after.mtime_ns and not current.is_same(step.after):  # the content was there already
            tree.set_mode(step.path, step.after.mode)
            tree.set_time(step.path, step.after.mtime_ns)
        self._journal.set_writer(step.path, job, tree.look(step.path))

    def _objection(self, job: ResultSteps, step: Step, current: FileVersion) -> str:
        """Why the step may not replace what is at its path, or ""."""
        if current.kind == MISSING:
            return ""
        if current.kind == REGULAR and self._tree.is_open_for_writing(step.path):
            return _IN_USE
        writer = self._journal.writer(step.path)
        if writer and writer.version.is_same(current):
            if writer.bag != job.bag:
                if writer.is_whole and job.succeeded and (job.reused or job.is_private):
                    return ""
            elif writer.task != job.task:
                # A script may well wait for one call before it makes another that overwrites the file.
                if job.succeeded and (step.was_read or job.is_call) and self._is_as_found(step, current):
                    return ""
                return f"task {writer.task} wrote it too"
            elif writer.is_whole:
                return ""
        if not job.succeeded:
            return _FAILED
        if job.is_output:
            return "a directory is in its way" if current.kind == DIRECTORY else ""
        if job.is_private or not self._is_home:
            return _TAKEN
        return "" if self._is_as_found(step, current) else _CHANGED

    def _is_as_found(self, step: Step, current: FileVersion) -> bool:
        return current.is_same(step.before) or self._tree.holds(step.path, current, step.before)

    def _is_written_by_bag(self, job: ResultSteps, path: bytes) -> bool:
        writer = self._journal.writer(path)
        return writer is not None and writer.bag == job.bag

    def _append(self, job: ResultSteps, step: Step) -> None:
        if not self._is_home and step.found.kind != MISSING and not self._journal.writer(step.path):
            self._refuse(job, step, _TAKEN)
            return
        self._journal.set_writer(step.path, job, self._appender.append(step, step.path), is_whole=False)
        self._journal.add_append(step.path, job)
        self._appended.append(step.path)
        if step.staged:
            self._tree.unlink(step.staged)

    def _make_directory(self, job: ResultSteps, step: Step) -> None:
        current = self._tree.look(step.path)
        if current.kind == DIRECTORY:
            self._open_up(step.path, current)
            return
        if current.kind == LINK and step.before.kind != LINK and os.path.isdir(step.path):
            return
        if current.kind != MISSING:
            if objection := _TAKEN if job.is_private else self._objection(job, step, current):
                self._object(job, step, objection)
                return
            self._tree.unlink(step.path)
        self._tree.directory(step.path, make=True)
        self._journal.set_writer(step.path, job, step.after)

    def _open_up(self, path: bytes, current: FileVersion) -> None:
        if current.kind == DIRECTORY and current.mode & 0o700 != 0o700:
            with contextlib.suppress(PermissionError):
                self._tree.set_mode(path, current.mode | 0o700)

    def _delete(self, job: ResultSteps, step: Step) -> None:
        current = self._tree.peek(step.path)
        if step.refusal:
            self._refuse(job, step, step.refusal)
        elif current.kind == MISSING:
            self._journal.set_writer(step.path, job, NOTHING)
        elif not self._is_as_found(step, current):
            self._object(job, step, _CHANGED)
        elif current.kind == REGULAR and self._tree.is_open_for_writing(step.path):
            self._object(job, step, _IN_USE)
        elif current.kind != DIRECTORY:
            self._tree.unlink(step.path)
            self._journal.set_writer(step.path, job, NOTHING)
        elif step.path != self._root and self._tree.remove_if_empty(step.path):
            self._journal.set_writer(step.path, job, NOTHING)
        elif current.mode != step.found.mode and step.found.kind == DIRECTORY:
            self._tree.set_mode(step.path, step.found.mode)

    def _set_mode_and_time(self, job: ResultSteps, step: Step) -> None:
        current, after = self._tree.peek(step.path), step.after
        if current.kind != after.kind or (step.action == Action.MOVE and not current.is_same(step.source_version)):
            return
        if step.action != Action.MAKE_DIRECTORY:
            mode = after.mode if after.mode != step.source_version.mode & 0o777 else current.mode
        elif step.found.kind != DIRECTORY:
            mode = after.mode | current.mode & 0o2000  # a new directory inherits setgid
        else:
            mode = after.mode if step.before.kind == DIRECTORY and step.before.mode != after.mode else step.found.mode
        if mode != current.mode:
            self._tree.set_mode(step.path, mode)
        has_time = after.mtime_ns or not job.is_private
        is_unedited = step.action != Action.TOUCH or current.is_same(step.before)
        if has_time and is_unedited and current.mtime_ns != after.mtime_ns:
            with contextlib.suppress(PermissionError):  # only the owner may, and others can still write in a directory
                self._tree.set_time(step.path, after.mtime_ns)
            if step.action == Action.MOVE:
                self._journal.set_writer(step.path, job, self._tree.look(step.path))

    def _object(self, job: ResultSteps, step: Step, reason: str) -> None:
        """If the user has had this result before, a later change to its file is no conflict."""
        if not job.is_repeat or (step.action == Action.MOVE and step.staged):
            self._refuse(job, step, reason)
            return
        step.refusal = reason
        self._held_back.add(job.task)
        if step.staged:
            self._tree.unlink(step.staged)

    def _refuse(self, job: ResultSteps, step: Step, reason: str) -> None:
        """Keep the task's version in a folder of its own."""
        step.refusal = reason
        aside = self._aside(job, step) if step.staged or step.action == Action.APPEND else b""
        try:
            if step.action == Action.APPEND:
                self._appender.append(step, aside)
                if step.staged:
                    self._tree.unlink(step.staged)
            elif aside:
                aside = self._set_aside(job, step)
                self._tree.flush([aside, parent_of(aside)] if step.action == Action.MOVE else [])
        except OSError as error:
            reason, aside = f"{reason}, and it cannot be set aside ({error.strerror})", step.staged
        else:
            if aside:
                self._journal.set_writer(aside, job, self._tree.look(aside))
        self._note(job, step, reason, aside)

    def _set_aside(self, job: ResultSteps, step: Step) -> bytes:
        aside = self._aside(job, step)
        try:
            self._rename(step.staged, aside)
        except OSError:  # its name may be too long for this file system, or clash with another of the task's
            aside = self._folder(job) + b"-" + os.urandom(4).hex().encode()
            self._rename(step.staged, aside)
        return aside

    def _note(self, job: ResultSteps, step: Step, reason: str, aside: bytes) -> None:
        step.refusal = reason
        self._held_back.add(job.task)
        is_expected = not job.succeeded or reason == ELSEWHERE or (job.is_private and not job.is_output)
        if step.action == Action.DELETE:
            reason = f"the task deleted it, but {reason}"
        problem = Problem(step.path, reason, aside, is_conflict=not is_expected or bool(aside and aside == step.staged))
        self.problems[job.task].append(problem)
        if aside:
            self._journal.add_problem(job, problem)

    def _aside(self, job: ResultSteps, step: Step) -> bytes:
        inner = step.path[len(self._root) :] if is_within(step.path, self._root) else step.path
        if step.refusal == RANKS_CLASH:
            inner += b"." + step.after.digest[:4].hex().encode()
        return os.path.join(self._folder(job), inner.lstrip(b"/") or b"_")

    def _folder(self, job: ResultSteps) -> bytes:
        return os.path.join(self._root, os.fsencode(f"bagflow-{job.bag.replace('/', '_')}-{job.task}"))

    def _rename(self, staged: bytes, path: bytes) -> None:
        try:
            self._tree.rename(staged, path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            nearer = os.path.join(parent_of(path), os.path.basename(staged))
            self._tree.unlink(nearer)
            self._tree.directory(parent_of(path), make=True)
            try:
                self._tree.copy(staged, nearer)
                self._tree.flush([nearer] if self._tree.look(nearer).kind == REGULAR else [])
                self._tree.rename(nearer, path)
            finally:
                self._tree.unlink(nearer)
            self._tree.unlink(staged)

    def _clear_failure(self, job: ResultSteps) -> None:
        """Remove what the task's failure set aside, if the success has the same file and the user has not edited it."""
        problems = self._journal.problems(job.bag, job.task)
        if not problems:
            return
        self._journal.drop_problems(job)
        written = {step.path for step in job.steps if step.action == Action.WRITE}
        for problem in problems:
            path, writer = problem.aside, self._journal.writer(problem.aside)
            if problem.path in written and writer and writer.version.is_same(self._tree.peek(path)):
                with contextlib.suppress(OSError):
                    self._tree.unlink(path)
                    while (path := parent_of(path)) != self._root and self._tree.remove_if_empty(path):
                        pass


def _replaces_directory(step: Step) -> bool:
    """Such a step must wait until the directory's contents have been deleted."""
    return step.before.kind == DIRECTORY and step.action in (Action.WRITE, Action.MOVE, Action.APPEND)
