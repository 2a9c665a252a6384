"""Writes each new file under a temporary name, without changing any of the user's files."""

import contextlib
import errno
import os
from collections.abc import Iterable

from bagflow.results.steps import DIRECTORY, LINK, MISSING, REGULAR, SPECIAL, Action, ResultSteps, Step
from bagflow.results.tree import SafeTree, parent_directory, write_all

_CANNOT_LINK = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP)


def create(tree: SafeTree, step: Step) -> int:
    return tree.open(step.staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, step.after.mode | 0o400)


def finish(descriptor: int, step: Step) -> None:
    """Set the mode and time. Results stored by older versions have no times, and keep the umask's mode."""
    if step.action == Action.WRITE and (step.after.mtime_ns or step.blob is None):
        # A file system without modes, such as FAT, refuses them.
        with contextlib.suppress(PermissionError):
            os.fchmod(descriptor, step.after.mode)
            os.utime(descriptor, ns=(step.after.mtime_ns, step.after.mtime_ns))


def stage(tree: SafeTree, step: Step, *, may_link: bool) -> None:
    """Make the staged file of a step that needs no download."""
    if step.action == Action.MOVE:
        _stage_move(tree, step, may_link)
    elif step.after.kind == LINK:
        tree.make_link(step.staged, step.inline)
        tree.set_time(step.staged, step.after.mtime_ns)
    elif step.after.kind == SPECIAL:
        directory, name = tree.at(step.staged)
        os.mkfifo(name, dir_fd=directory)
        tree.set_mode(step.staged, step.after.mode)
        tree.set_time(step.staged, step.after.mtime_ns)
    else:
        descriptor = create(tree, step)
        try:
            write_all(descriptor, step.inline)
            finish(descriptor, step)
        finally:
            os.close(descriptor)


def _stage_move(tree: SafeTree, step: Step, may_link: bool) -> None:
    """Every source gets a second name before any is replaced, so swaps and chains need no order."""
    current, wanted = tree.peek(step.source), step.source_version
    if not (current.is_same(wanted) or tree.holds(step.source, current, wanted)):
        step.staged = b""
        return
    step.source_version = current
    if may_link:
        try:
            tree.hard_link(step.source, step.staged)
            return
        except OSError as error:
            if error.errno not in _CANNOT_LINK:
                raise
    tree.copy(step.source, step.staged)


def flush(tree: SafeTree, results: Iterable[ResultSteps]) -> None:
    """Flush the new files of the results that replace or delete something. Other results can lose nothing."""
    steps = [step for result in results if any(map(_destroys, result.steps)) for step in result.steps]
    files = [step.staged or step.path for step in steps if step.after.kind == REGULAR and step.action != Action.TOUCH]
    tree.flush([*files, *map(parent_directory, files)])


def _destroys(step: Step) -> bool:
    is_new = step.action != Action.APPEND and bool(step.staged or step.after.kind == DIRECTORY)
    return step.action == Action.DELETE or (is_new and step.found.kind not in (MISSING, DIRECTORY))


def discard(tree: SafeTree, results: Iterable[ResultSteps]) -> None:
    for result in results:
        for step in result.steps:
            if step.staged:
                with contextlib.suppress(OSError):
                    tree.unlink(step.staged)
