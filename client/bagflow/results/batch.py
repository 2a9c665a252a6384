"""Takes some jobs through planning, staging and committing. All of it blocks, and needs the journal's lock."""

import os
from collections.abc import Mapping, Sequence

from bagflow.results import staging
from bagflow.results.committing import Commit
from bagflow.results.journal import ApplyJournal, UnfinishedBatch
from bagflow.results.outcomes import Applied
from bagflow.results.planning import NamesNeeded, StepPlanner
from bagflow.results.steps import MISSING, Action, Problem, ResultSteps, Step
from bagflow.results.tree import SafeFiles
from bagflow_common.files.paths import is_within


def recover(tree: SafeFiles, journal: ApplyJournal) -> dict[tuple[str, int], list[Problem]]:
    """Finish the batch that a client left, or discard it if nothing of the user's has been touched yet.

    Returns the problems of what it finished, by bag and task.
    """
    with journal.transaction():
        if not (left := journal.batch()):
            return {}
        commit = Commit(tree, journal, left.root, is_home=left.is_home, is_resuming=True)
        if left.is_staged:
            commit.run(left.jobs)
        else:
            staging.discard(tree, left.jobs)
        journal.set_batch(None)
    return {(job.bag, job.task): commit.problems[job.task] for job in left.jobs}


class ResultBatch:
    """Results that are applied together, at most one for each task."""

    def __init__(
        self, tree: SafeFiles, journal: ApplyJournal, root: bytes, home: bytes, jobs: Sequence[ResultSteps]
    ) -> None:
        """`home` is the bag's own directory, and `root` the one to change."""
        self.due: list[ResultSteps] = []
        self._tree = tree
        self._journal = journal
        self._root = root
        self._is_home = root == home
        self._jobs = jobs
        self._unplaced = list(jobs)
        self._planner = StepPlanner(tree, journal, root, home)
        self._recovered: dict[tuple[str, int], list[Problem]] = {}
        self._outcomes = {job.task: Applied(job.task) for job in jobs}

    def place(self, names: Mapping[int, Sequence[bytes]]) -> list[int]:
        """Returns the tasks for which it must be called again, with the paths that they name."""
        self._recovered |= recover(self._tree, self._journal)
        waiting, self._unplaced = self._unplaced, []
        with self._journal.transaction():
            for job in waiting:
                try:
                    self._planner.place(job, names.get(job.task))
                except NamesNeeded:
                    self._unplaced.append(job)
        return [job.task for job in self._unplaced]

    def plan(self, *, restore: bool) -> None:
        with self._journal.transaction():
            for job in self._jobs:
                self._outcomes[job.task].paths = [step.path for step in job.steps if _is_listed(job, step)]
                if self._planner.select(job, restore=restore):
                    self._planner.name_staged_files(job)
                    self.due.append(job)
            if self.due:
                self._record(is_staged=False)

    def fail(self, job: ResultSteps, step: Step, error: Exception) -> None:
        cause = error.strerror if isinstance(error, OSError) else error
        outcome = self._outcomes[job.task]
        outcome.failure = outcome.failure or f"{os.fsdecode(self._shown(step.path))}: {cause}"

    def commit(self) -> list[Applied]:
        """Call it once the blobs are staged."""
        problems: Mapping[int, list[Problem]] = {}
        if self.due:
            self._stage()
            commit = Commit(self._tree, self._journal, self._root, is_home=self._is_home, is_resuming=False)
            with self._journal.transaction():
                commit.run(self.due)
                self._journal.set_batch(None)
            problems = commit.problems
        due = {job.task for job in self.due}
        with self._journal.transaction():
            return [self._outcome(job, job.task in due, problems.get(job.task, [])) for job in self._jobs]

    def _stage(self) -> None:
        for job in self.due:
            for step in job.steps:
                if step.staged and not step.blob and not self._outcomes[job.task].failure:
                    try:
                        staging.stage(self._tree, step, may_link=self._is_home)
                    except OSError as error:
                        self.fail(job, step, error)
        staging.discard(self._tree, (job for job in self.due if self._outcomes[job.task].failure))
        self.due = [job for job in self.due if not self._outcomes[job.task].failure]
        staging.flush(self._tree, self.due)
        with self._journal.transaction():
            self._record(is_staged=True)

    def _record(self, *, is_staged: bool) -> None:
        self._journal.set_batch(UnfinishedBatch(self._root, self._is_home, is_staged, self.due))

    def _outcome(self, job: ResultSteps, was_due: bool, problems: list[Problem]) -> Applied:
        outcome = self._outcomes[job.task]
        if outcome.failure:
            outcome.paths = []
            return outcome
        if job.is_repeat or not was_due:
            # An earlier conflict lasts until the user has moved or removed what was set aside.
            earlier = self._journal.problems(job.bag, job.task)
            problems = [*self._recovered.get((job.bag, job.task), ()), *problems]
            problems = [problem for problem in problems if not problem.aside]
            problems += [problem for problem in earlier if self._tree.peek(problem.aside).kind != MISSING]
        if job.is_repeat and was_due:
            outcome.restored = [
                self._shown(step.path)
                for step in job.steps
                if step.action in (Action.WRITE, Action.MOVE) and step.found.kind == MISSING and not step.refusal
            ]
        places = {problem.path: problem.aside for problem in problems}
        outcome.paths = [self._shown(place) for path in outcome.paths if (place := places.get(path, path))]
        outcome.problems = [
            problem._replace(path=self._shown(problem.path), aside=self._shown(problem.aside)) for problem in problems
        ]
        return outcome

    def _shown(self, path: bytes) -> bytes:
        return path[len(self._root) :].lstrip(b"/") or b"." if is_within(path, self._root) else path


def _is_listed(job: ResultSteps, step: Step) -> bool:
    if step.action == Action.MAKE_DIRECTORY:
        return job.is_private  # which lists only empty ones
    return step.action in (Action.WRITE, Action.APPEND) or (job.succeeded and step.action == Action.MOVE)
