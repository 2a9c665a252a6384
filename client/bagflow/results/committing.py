"""Renames staged files into place, and then makes the deletions. A commit that is killed can be run again."""

import contextlib
import errno
import os
from collections import defaultdict
from collections.abc import Callable, Sequence

from bagflow.results.appending import Appender
from bagflow.results.journal import ApplyJournal
from bagflow.results.step_planner import ELSEWHERE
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
from bagflow.results.tree import SafeTree, parent_directory
from bagflow_common.files.paths import is_within

_CHANGED = "it changed here after the task began"
_IN_USE = "a program here has it open for writing"  # its later writes would be lost with the old file
_TAKEN = "its name was taken"
_FAILED = "a task that fails replaces nothing"


class BatchCommit:
    """Carries out one batch of staged results. Call `run` in a transaction of the journal."""

    def __init__(self, tree: SafeTree, journal: ApplyJournal, root: bytes, *, is_home: bool, is_resuming: bool) -> None:
        self.problems: defaultdict[int, list[Problem]] = defaultdict(list)  # by task
        self._tree = tree
        self._journal = journal
        self._root = root
        self._is_home = is_home
        self._is_resuming = is_resuming
        self._appender = Appender(tree, is_resuming)
        self._held_back: set[int] = set()  # tasks that delete nothing, since not all of their files are in place
        self._appended: list[bytes] = []

    def run(self, results: Sequence[ResultSteps]) -> None:
        for result in results:
            if result.succeeded and not result.is_repeat:
                self._clear_failure(result)
        steps = [(result, step) for result in results for step in result.steps]
        for result, step in steps:
            if not _replaces_directory(step):
                self._attempt(self._make, result, step)
        deleting = {result.task for result, step in steps if step.action == Action.DELETE}
        new_names = [
            parent_directory(step.path)
            for result, step in steps
            if result.task in deleting and step.action != Action.DELETE
        ]
        self._tree.flush([*self._appended, *new_names])
        for result in results:
            for step in reversed(result.steps) if result.task not in self._held_back else ():
                if step.action == Action.DELETE:
                    self._attempt(self._delete, result, step)
        for result, step in steps:
            if _replaces_directory(step):
                self._attempt(self._make, result, step)
        # Modes and times come last: a moved file shares them with its old name, and a directory may be read-only.
        for result in results:
            for step in reversed(result.steps):
                if step.action in (Action.MOVE, Action.TOUCH, Action.MAKE_DIRECTORY) and not step.refusal:
                    self._attempt(self._set_mode_and_time, result, step)
        self._journal.add_runs(results)

    def _attempt(self, act: Callable[[ResultSteps, Step], None], result: ResultSteps, step: Step) -> None:
        try:
            act(result, step)
        except OSError as error:
            is_blocked = isinstance(error, NotADirectoryError)
            self._refuse(result, step, "a file or link is in its way" if is_blocked else f"{error.strerror}")

    def _make(self, result: ResultSteps, step: Step) -> None:
        if step.action == Action.DELETE:
            if step.found.kind == DIRECTORY:
                self._make_writable(step.path, self._tree.peek(step.path))
        elif self._is_resuming and step.staged and step.action != Action.APPEND and self._is_made(result, step):
            pass
        elif step.refusal:
            self._refuse(result, step, step.refusal)
        elif step.action == Action.APPEND:
            self._append(result, step)
        elif step.action == Action.MAKE_DIRECTORY:
            self._make_directory(result, step)
        elif step.action == Action.MOVE and not step.staged:
            if not self._tree.look(step.path).is_same(step.after):
                source = os.fsdecode(os.path.basename(step.source))
                self._decline(result, step, f"the task took it from {source}, which has changed")
        elif step.action != Action.TOUCH:
            self._put(result, step)

    def _is_made(self, result: ResultSteps, step: Step) -> bool:
        """Whether the client that was killed got past this step. If so, record what came of it."""
        staged = self._tree.peek(step.staged)
        if staged.kind == REGULAR and step.action == Action.WRITE and staged.size_bytes != step.after.size_bytes:
            self._tree.unlink(step.staged)  # a power cut damaged the staged file, which `fetch` brings again
        elif staged.kind != MISSING:
            return False
        aside, current = self._aside(result, step), self._tree.peek(step.path)
        if current.is_same(step.after) or current.is_same(step.source_version if step.source else step.after):
            self._journal.set_writer(step.path, result, current)
        elif self._tree.peek(aside).kind != MISSING:
            self._note(result, step, step.refusal or self._objection(result, step, current) or _CHANGED, aside)
        elif current.kind == MISSING:
            self._held_back.add(result.task)
        return True

    def _put(self, result: ResultSteps, step: Step) -> None:
        tree, current = self._tree, self._tree.look(step.path)
        if objection := self._objection(result, step, current):
            if not tree.holds(step.path, current, step.after):
                self._decline(result, step, objection)
                return
            if step.staged:
                tree.unlink(step.staged)
            if not self._is_written_by_bag(result, step.path):
                self._journal.set_writer(step.path, result, current, is_whole=result.is_repeat)
            return
        if step.staged:
            if current.kind == DIRECTORY and not tree.remove_if_empty(step.path):
                self._refuse(result, step, "a directory is in its way")
                return
            self._rename(step.staged, step.path)
            if step.action == Action.MOVE:
                tree.unlink(step.staged)  # rename(2) does nothing if both names are links to one file
        elif not current.is_same(step.found):
            self._decline(result, step, _CHANGED)
            return
        elif step.after.mtime_ns and not current.is_same(step.after):  # the content was there already
            tree.set_mode(step.path, step.after.mode)
            tree.set_time(step.path, step.after.mtime_ns)
        self._journal.set_writer(step.path, result, tree.look(step.path))

    def _objection(self, result: ResultSteps, step: Step, current: FileVersion) -> str:
        """Why the step may not replace what is at its path, or ""."""
        if current.kind == MISSING:
            return ""
        if current.kind == REGULAR and self._tree.is_open_for_writing(step.path):
            return _IN_USE
        writer = self._journal.writer(step.path)
        if writer and writer.version.is_same(current):
            if writer.bag != result.bag:
                if writer.is_whole and result.succeeded and (result.reused or result.is_private):
                    return ""
            elif writer.task != result.task:
                # A script may well wait for one call before it makes another that overwrites the file.
                if result.succeeded and (step.was_read or result.is_call) and self._is_as_found(step, current):
                    return ""
                return f"task {writer.task} wrote it too"
            elif writer.is_whole:
                return ""
        if not result.succeeded:
            return _FAILED
        if result.is_output:
            return "a directory is in its way" if current.kind == DIRECTORY else ""
        if result.is_private or not self._is_home:
            return _TAKEN
        return "" if self._is_as_found(step, current) else _CHANGED

    def _is_as_found(self, step: Step, current: FileVersion) -> bool:
        return current.is_same(step.before) or self._tree.holds(step.path, current, step.before)

    def _is_written_by_bag(self, result: ResultSteps, path: bytes) -> bool:
        writer = self._journal.writer(path)
        return writer is not None and writer.bag == result.bag

    def _append(self, result: ResultSteps, step: Step) -> None:
        if not self._is_home and step.found.kind != MISSING and not self._journal.writer(step.path):
            self._refuse(result, step, _TAKEN)
            return
        self._journal.set_writer(step.path, result, self._appender.append(step, step.path), is_whole=False)
        self._journal.add_append(step.path, result)
        self._appended.append(step.path)
        if step.staged:
            self._tree.unlink(step.staged)

    def _make_directory(self, result: ResultSteps, step: Step) -> None:
        current = self._tree.look(step.path)
        if current.kind == DIRECTORY:
            self._make_writable(step.path, current)
            return
        if current.kind == LINK and step.before.kind != LINK and os.path.isdir(step.path):
            return
        if current.kind != MISSING:
            if objection := _TAKEN if result.is_private else self._objection(result, step, current):
                self._decline(result, step, objection)
                return
            self._tree.unlink(step.path)
        self._tree.directory(step.path, make=True)
        self._journal.set_writer(step.path, result, step.after)

    def _make_writable(self, path: bytes, current: FileVersion) -> None:
        if current.kind == DIRECTORY and current.mode & 0o700 != 0o700:
            with contextlib.suppress(PermissionError):
                self._tree.set_mode(path, current.mode | 0o700)

    def _delete(self, result: ResultSteps, step: Step) -> None:
        current = self._tree.peek(step.path)
        if step.refusal:
            self._refuse(result, step, step.refusal)
        elif current.kind == MISSING:
            self._journal.set_writer(step.path, result, NOTHING)
        elif not self._is_as_found(step, current):
            self._decline(result, step, _CHANGED)
        elif current.kind == REGULAR and self._tree.is_open_for_writing(step.path):
            self._decline(result, step, _IN_USE)
        elif current.kind != DIRECTORY:
            self._tree.unlink(step.path)
            self._journal.set_writer(step.path, result, NOTHING)
        elif step.path != self._root and self._tree.remove_if_empty(step.path):
            self._journal.set_writer(step.path, result, NOTHING)
        elif current.mode != step.found.mode and step.found.kind == DIRECTORY:
            self._tree.set_mode(step.path, step.found.mode)

    def _set_mode_and_time(self, result: ResultSteps, step: Step) -> None:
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
        has_time = after.mtime_ns or not result.is_private
        is_unedited = step.action != Action.TOUCH or current.is_same(step.before)
        if has_time and is_unedited and current.mtime_ns != after.mtime_ns:
            with contextlib.suppress(PermissionError):  # others may write in a directory, but not set its time
                self._tree.set_time(step.path, after.mtime_ns)
            if step.action == Action.MOVE:
                self._journal.set_writer(step.path, result, self._tree.look(step.path))

    def _decline(self, result: ResultSteps, step: Step, reason: str) -> None:
        """Refuse the step, but silently if the result was applied before, since a later edit is no conflict."""
        if not result.is_repeat or (step.action == Action.MOVE and step.staged):
            self._refuse(result, step, reason)
            return
        step.refusal = reason
        self._held_back.add(result.task)
        if step.staged:
            self._tree.unlink(step.staged)

    def _refuse(self, result: ResultSteps, step: Step, reason: str) -> None:
        """Leave the path as it is, and keep the task's version in a folder named for the task."""
        step.refusal = reason
        aside = self._aside(result, step) if step.staged or step.action == Action.APPEND else b""
        try:
            if step.action == Action.APPEND:
                self._appender.append(step, aside)
                if step.staged:
                    self._tree.unlink(step.staged)
            elif aside:
                aside = self._set_aside(result, step)
                self._tree.flush([aside, parent_directory(aside)] if step.action == Action.MOVE else [])
        except OSError as error:
            reason, aside = f"{reason}, and it cannot be set aside ({error.strerror})", step.staged
        else:
            if aside:
                self._journal.set_writer(aside, result, self._tree.look(aside))
        self._note(result, step, reason, aside)

    def _set_aside(self, result: ResultSteps, step: Step) -> bytes:
        aside = self._aside(result, step)
        try:
            self._rename(step.staged, aside)
        except OSError:  # its name may be too long for this file system, or clash with another of the task's
            aside = self._folder(result) + b"-" + os.urandom(4).hex().encode()
            self._rename(step.staged, aside)
        return aside

    def _note(self, result: ResultSteps, step: Step, reason: str, aside: bytes) -> None:
        step.refusal = reason
        self._held_back.add(result.task)
        is_expected = not result.succeeded or reason == ELSEWHERE or (result.is_private and not result.is_output)
        if step.action == Action.DELETE:
            reason = f"the task deleted it, but {reason}"
        problem = Problem(step.path, reason, aside, is_conflict=not is_expected or bool(aside and aside == step.staged))
        self.problems[result.task].append(problem)
        if aside:
            self._journal.add_problem(result, problem)

    def _aside(self, result: ResultSteps, step: Step) -> bytes:
        inner = step.path[len(self._root) :] if is_within(step.path, self._root) else step.path
        if step.refusal == RANKS_CLASH:
            inner += b"." + step.after.digest[:4].hex().encode()
        return os.path.join(self._folder(result), inner.lstrip(b"/") or b"_")

    def _folder(self, result: ResultSteps) -> bytes:
        return os.path.join(self._root, os.fsencode(f"bagflow-{result.bag.replace('/', '_')}-{result.task}"))

    def _rename(self, staged: bytes, path: bytes) -> None:
        try:
            self._tree.rename(staged, path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            nearer = os.path.join(parent_directory(path), os.path.basename(staged))
            self._tree.unlink(nearer)
            self._tree.directory(parent_directory(path), make=True)
            try:
                self._tree.copy(staged, nearer)
                self._tree.flush([nearer] if self._tree.look(nearer).kind == REGULAR else [])
                self._tree.rename(nearer, path)
            finally:
                self._tree.unlink(nearer)
            self._tree.unlink(staged)

    def _clear_failure(self, result: ResultSteps) -> None:
        """Remove what the task's failure set aside, if the success has the same file and the user has not edited it."""
        problems = self._journal.problems(result.bag, result.task)
        if not problems:
            return
        self._journal.drop_problems(result)
        written = {step.path for step in result.steps if step.action == Action.WRITE}
        for problem in problems:
            path, writer = problem.aside, self._journal.writer(problem.aside)
            if problem.path in written and writer and writer.version.is_same(self._tree.peek(path)):
                with contextlib.suppress(OSError):
                    self._tree.unlink(path)
                    while (path := parent_directory(path)) != self._root and self._tree.remove_if_empty(path):
                        pass


def _replaces_directory(step: Step) -> bool:
    """Such a step must wait until the directory's contents have been deleted."""
    return step.before.kind == DIRECTORY and step.action in (Action.WRITE, Action.MOVE, Action.APPEND)
