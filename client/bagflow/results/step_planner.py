"""Decides which steps of a result are still to be done, where each may go, and where to stage it."""

import os
from collections.abc import Callable, Iterable

from bagflow.results.journal import ApplyJournal, OtherSteps
from bagflow.results.scope import Scope
from bagflow.results.steps import DIRECTORY, LINK, MISSING, REGULAR, Action, ResultSteps, Step
from bagflow.results.tree import SafeTree, parent_directory
from bagflow_common.files.paths import is_within

_NOT_NAMED = "it is outside the bag's directory, and the command does not name it"
ELSEWHERE = "it is outside this directory"
_NO_CONTENT = "its content never left the bag's directory, and is no longer there"


class NamesNeeded(Exception):
    """A step leads out of the directory, so the task's values must be fetched."""


class StepPlanner:
    """Compares a result's steps with the directory and the journal."""

    def __init__(self, tree: SafeTree, journal: ApplyJournal, root: bytes, home: bytes, others: OtherSteps) -> None:
        self._others = others
        self._tree = tree
        self._journal = journal
        self._root = root
        self._home = home
        self._staging_places: dict[bytes, bytes] = {}

    def place(self, result: ResultSteps, names: Iterable[bytes] | None) -> None:
        """Give each step its resolved path, or a refusal. After NamesNeeded, call it again with `names`."""
        made: list[Scope] = []

        def scope() -> Scope:
            if names is None:
                raise NamesNeeded
            if not made:
                made.append(Scope(self._root, names, self._is_made_by_task))
            return made[0]

        new_directories: list[bytes] = []  # each takes the place of a file or link
        for step in result.steps:
            if not any(is_within(step.path, directory) for directory in new_directories):
                self._place(result, step, scope)
                if step.action == Action.MAKE_DIRECTORY and step.before.kind not in (MISSING, DIRECTORY):
                    new_directories += [step.path] * (not step.refusal)
            if step.source and (self._root != self._home or not is_within(step.source, self._root)):
                self._find_source(step, scope)

    def select(self, result: ResultSteps, *, restore: bool) -> bool:
        """Drop the steps that are done or not allowed. Returns whether the result is new, or restores a file."""
        runs = self._journal.runs(result.bag, result.task)
        success = next((run for run, succeeded in runs.items() if succeeded), None)
        is_applied = bool(success) or result.run in runs
        if is_applied and (not restore or (success and not result.succeeded)):
            return False
        result.run = success or result.run
        result.is_repeat = is_applied or (result.reused and self._journal.knows(result.run))
        if is_applied:
            problems = {problem.path: problem for problem in self._journal.problems(result.bag, result.task)}
            result.steps = [
                step
                for step in result.steps
                if not ((problem := problems.get(step.path)) and self._tree.peek(problem.aside).kind != MISSING)
                and self._is_lost(result, step, problem.reason if problem else "")
            ]
        result.steps = [step for step in result.steps if self._is_due(result, step, is_applied)]
        if self._others.earlier and not is_applied and (result.is_private or self._root != self._home):
            self._adopt_inherited(result)
        return bool(result.steps) or not is_applied

    def _adopt_inherited(self, result: ResultSteps) -> None:
        """Here a result changes none of the user's files. What an earlier step left counts as the task's own."""
        for step in result.steps:
            is_due = step.found.kind == REGULAR and (result.succeeded or step.action == Action.APPEND)
            writer = self._journal.writer(step.path) if is_due else None
            is_ours = writer is not None and writer.version.is_same(step.found)
            if is_due and not is_ours and self._others.has_left(step.path, step.found):
                self._journal.set_writer(step.path, result, step.found, is_whole=step.action != Action.APPEND)

    def name_staged_files(self, result: ResultSteps) -> None:
        for step in result.steps:
            if step.action == Action.WRITE and not step.refusal and self._is_there(result, step):
                step.blob = None
            elif step.action == Action.WRITE or step.blob or (step.action == Action.MOVE and step.source):
                place = self._root if step.refusal else self._staging_place(parent_directory(step.path))
                step.staged = os.path.join(place, b".bagflow-%s.part" % os.urandom(8).hex().encode())

    def _is_there(self, result: ResultSteps, step: Step) -> bool:
        """Whether the content is at the path already. A small file is not compared, as writing it is quicker."""
        if result.is_repeat and step.found.is_same(step.after):
            return True
        return step.blob is not None and self._tree.holds(step.path, step.found, step.after)

    def _place(self, result: ResultSteps, step: Step, scope: Callable[[], Scope]) -> None:
        if not is_within(step.path, self._root):
            if self._root != self._home and not result.is_private:
                step.refusal = ELSEWHERE
            elif not self._is_allowed(step, step.path, scope()):
                step.refusal = _NOT_NAMED
        if step.refusal:
            return
        try:
            step.found = self._tree.look(step.path)
        except NotADirectoryError:
            path = os.path.join(scope().resolve(parent_directory(step.path)), os.path.basename(step.path))
            if self._is_allowed(step, path, scope()):
                step.path, step.found = path, self._tree.peek(path)
            else:
                step.refusal = "a link leads from there out of the directory, and the command does not name it"
        except OSError as error:
            step.refusal = f"it cannot be reached ({error.strerror})"

    def _is_allowed(self, step: Step, path: bytes, scope: Scope) -> bool:
        is_new_directory = step.action == Action.MAKE_DIRECTORY and step.before.kind == MISSING
        return scope.allows(path) or (is_new_directory and scope.leads_to_a_name(path) and not os.path.lexists(path))

    def _find_source(self, step: Step, scope: Callable[[], Scope]) -> None:
        if self._root == self._home:
            if not scope().allows(step.source):
                step.refusal, step.source = f"it comes from {os.fsdecode(step.source)}, which is not named", b""
            return
        # Outside the bag's directory, a renamed or touched file is copied from the bag's directory.
        step.action = Action.MOVE
        if self._others.has_left(step.source, step.source_version):
            return
        for path, version in ((step.path, step.after), (step.source, step.source_version)):
            original = self._home + path[len(self._root) :]
            if is_within(path, self._root) and self._tree.peek(original).is_same(version):
                step.source, step.source_version = original, version
                return
        step.refusal, step.source = ELSEWHERE if step.refusal else _NO_CONTENT, b""

    def _is_lost(self, result: ResultSteps, step: Step, earlier_refusal: str) -> bool:
        """Whether a step must be repeated because its file has gone."""
        if step.found.kind == MISSING and self._others.has_removed(step.path):
            return False
        writer = self._journal.writer(step.path)
        later = writer if writer and writer.bag == result.bag and writer.task != result.task else None
        if step.action == Action.APPEND:
            return not earlier_refusal and not (later and later.is_whole)
        found, after = step.found, step.after
        # A power cut can leave a new file with its name and time, and no content.
        is_hollow = found.kind == REGULAR and found.size_bytes == 0 < after.size_bytes
        if step.action in (Action.DELETE, Action.TOUCH) or (
            found.kind != MISSING and not (is_hollow and found.mtime_ns == after.mtime_ns)
        ):
            return False
        step.before = found
        if earlier_refusal:
            step.refusal = earlier_refusal
            return True
        return not (later and later.is_whole)

    def _is_due(self, result: ResultSteps, step: Step, is_restoring: bool) -> bool:
        if step.action == Action.APPEND:
            is_gone = step.found.kind == MISSING or (not is_restoring and result.reused and not step.found.size_bytes)
            if is_gone and not step.refusal:
                self._journal.drop_appends(step.path, except_of_bag="" if is_restoring else result.bag)
            return not (result.is_repeat and self._journal.has_appended(step.path, result.run))
        if step.action == Action.DELETE:
            return result.succeeded and self._root == self._home
        if step.action == Action.MAKE_DIRECTORY:
            is_free = result.succeeded and self._root == self._home and not result.is_private
            return not step.refusal and (is_free or step.found.kind != DIRECTORY)
        return result.succeeded or step.action == Action.WRITE

    def _staging_place(self, directory: bytes) -> bytes:
        """The nearest directory that exists and can be written, which is nearly always on the same file system."""
        if directory not in self._staging_places:
            place = directory
            while place != b"/" and not self._can_write(place):
                place = parent_directory(place)
            self._staging_places[directory] = self._root if place == b"/" else place
        return self._staging_places[directory]

    def _can_write(self, directory: bytes) -> bool:
        try:
            return os.access(b".", os.W_OK | os.X_OK, dir_fd=self._tree.directory(directory))
        except OSError:
            return False

    def _is_made_by_task(self, link: bytes) -> bool:
        writer = self._journal.writer(link)
        return bool(writer and writer.version.kind == LINK and writer.version.is_same(self._tree.peek(link)))
