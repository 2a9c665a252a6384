"""Takes results through planning, staging and committing. Everything here blocks, and needs the journal's lock."""

import os
from collections.abc import Mapping, Sequence

from bagflow.results import staging
from bagflow.results.committing import BatchCommit
from bagflow.results.journal import ApplyJournal, OtherSteps, UnfinishedBatch
from bagflow.results.outcomes import Applied
from bagflow.results.step_planner import NamesNeeded, StepPlanner
from bagflow.results.steps import MISSING, Action, Problem, ResultSteps, Step
from bagflow.results.tree import SafeTree
from bagflow_common.files.paths import is_within


def recover(tree: SafeTree, journal: ApplyJournal) -> dict[tuple[str, int], list[Problem]]:
    """Finish the batch that a client left, or discard it if nothing of the user's has been touched yet.

    Returns the problems of what it finished, by bag and task.
    """
    with journal.transaction():
        if not (left := journal.batch()):
            return {}
        commit = BatchCommit(tree, journal, left.root, is_home=left.is_home, is_resuming=True)
        if left.is_staged:
            commit.run(left.results)
        else:
            staging.discard(tree, left.results)
        journal.set_batch(None)
    return {(result.bag, result.task): commit.problems[result.task] for result in left.results}


class ResultBatch:
    """Results that are applied together, at most one for each task."""

    def __init__(
        self,
        tree: SafeTree,
        journal: ApplyJournal,
        root: bytes,
        home: bytes,
        results: Sequence[ResultSteps],
        others: OtherSteps,
    ) -> None:
        """`home` is the bag's own directory, and `root` is the directory to change."""
        self.due: list[ResultSteps] = []
        self._tree = tree
        self._journal = journal
        self._root = root
        self._is_home = root == home
        self._results = results
        self._unplaced = list(results)
        self._planner = StepPlanner(tree, journal, root, home, others)
        self._recovered: dict[tuple[str, int], list[Problem]] = {}
        self._outcomes = {result.task: Applied(result.task) for result in results}

    def place(self, names: Mapping[int, Sequence[bytes]]) -> list[int]:
        """Resolve the steps' paths. Returns the tasks that need another call, with the paths that they name."""
        self._recovered |= recover(self._tree, self._journal)
        waiting, self._unplaced = self._unplaced, []
        with self._journal.transaction():
            for result in waiting:
                try:
                    self._planner.place(result, names.get(result.task))
                except NamesNeeded:
                    self._unplaced.append(result)
        return [result.task for result in self._unplaced]

    def plan(self, *, restore: bool) -> None:
        with self._journal.transaction():
            for result in self._results:
                self._outcomes[result.task].paths = [step.path for step in result.steps if _is_listed(result, step)]
                if self._planner.select(result, restore=restore):
                    self._planner.name_staged_files(result)
                    self.due.append(result)
            if self.due:
                self._record(is_staged=False)

    def fail(self, result: ResultSteps, step: Step, error: Exception) -> None:
        cause = error.strerror if isinstance(error, OSError) else error
        outcome = self._outcomes[result.task]
        outcome.failure = outcome.failure or f"{os.fsdecode(self._relative(step.path))}: {cause}"

    def commit(self) -> list[Applied]:
        """Make the changes. The caller has downloaded the blobs to their staged names."""
        problems: Mapping[int, list[Problem]] = {}
        if self.due:
            self._stage()
            commit = BatchCommit(self._tree, self._journal, self._root, is_home=self._is_home, is_resuming=False)
            with self._journal.transaction():
                commit.run(self.due)
                self._journal.set_batch(None)
            problems = commit.problems
        due = {result.task for result in self.due}
        with self._journal.transaction():
            return [
                self._outcome(result, result.task in due, problems.get(result.task, [])) for result in self._results
            ]

    def _stage(self) -> None:
        for result in self.due:
            for step in result.steps:
                if step.staged and not step.blob and not self._outcomes[result.task].failure:
                    try:
                        staging.stage(self._tree, step, may_link=self._is_home)
                    except OSError as error:
                        self.fail(result, step, error)
        staging.discard(self._tree, (result for result in self.due if self._outcomes[result.task].failure))
        self.due = [result for result in self.due if not self._outcomes[result.task].failure]
        staging.flush(self._tree, self.due)
        with self._journal.transaction():
            self._record(is_staged=True)

    def _record(self, *, is_staged: bool) -> None:
        self._journal.set_batch(UnfinishedBatch(self._root, self._is_home, is_staged, self.due))

    def _outcome(self, result: ResultSteps, was_due: bool, problems: list[Problem]) -> Applied:
        outcome = self._outcomes[result.task]
        if outcome.failure:
            outcome.paths = []
            return outcome
        if result.is_repeat or not was_due:
            # An earlier conflict lasts until the user has moved or removed what was set aside.
            earlier = self._journal.problems(result.bag, result.task)
            problems = [*self._recovered.get((result.bag, result.task), ()), *problems]
            problems = [problem for problem in problems if not problem.aside]
            problems += [problem for problem in earlier if self._tree.peek(problem.aside).kind != MISSING]
        if result.is_repeat and was_due:
            outcome.restored = [
                self._relative(step.path)
                for step in result.steps
                if step.action in (Action.WRITE, Action.MOVE) and step.found.kind == MISSING and not step.refusal
            ]
        places = {problem.path: problem.aside for problem in problems}
        outcome.paths = [self._relative(place) for path in outcome.paths if (place := places.get(path, path))]
        outcome.problems = [
            problem._replace(path=self._relative(problem.path), aside=self._relative(problem.aside))
            for problem in problems
        ]
        return outcome

    def _relative(self, path: bytes) -> bytes:
        return path[len(self._root) :].lstrip(b"/") or b"." if is_within(path, self._root) else path


def _is_listed(result: ResultSteps, step: Step) -> bool:
    if step.action == Action.MAKE_DIRECTORY:
        return result.is_private  # a private directory's result lists only the empty directories
    return step.action in (Action.WRITE, Action.APPEND) or (result.succeeded and step.action == Action.MOVE)
