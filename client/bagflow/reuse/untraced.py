"""Whether a success without a footprint still holds. Only files' times can tell, so in doubt a task runs again."""

import contextlib
import functools
import os
import re
import stat
from collections.abc import Iterator, Sequence

from bagflow.reuse.earlier_bags import EarlierBags
from bagflow.reuse.file_view import FileView, changed_unix_s
from bagflow_common.templates.words import PathWords
from bagflow_proto.v1.bag_pb2 import Result
from bagflow_proto.v1.probe_pb2 import Reading

_PLAIN_PATH = re.compile(rb"[^$*?\[~]+")
_LOG_NAME = re.compile(rb"nohup\.out|slurm-.*\.out|.*\.log")
_SCRIPT_SUFFIXES = (b".sh", b".bash", b".py", b".R", b".r", b".pl", b".rb", b".jl", b".m", b".awk", b".lua", b".js")
# A file's time comes from a coarse clock, which lags by up to a tick.
_CLOCK_SLACK_S = 0.02


class UntracedCheck:
    """Compares the times of files with the times at which a task ran."""

    def __init__(self, earlier: EarlierBags, view: FileView, words: PathWords) -> None:
        self._earlier = earlier
        self._view = view
        self._words = words

    def changed_path(self, result: Result, values: Sequence[bytes], *, is_private: bool) -> bytes | None:
        """A task in a private directory had only its declared inputs, and whatever is outside."""
        ended_unix_s = result.started_unix_s + result.seconds
        for path, status in named_files(self._view, self._words, result.task, values):
            # A change while the task ran is taken for its own, unless the file is a script.
            is_changed = changed_unix_s(status) > (result.started_unix_s if is_script(path, status) else ended_unix_s)
            if is_changed and (os.path.isabs(path) or not is_private):
                return path
        if is_private:
            return None
        for path, is_only_written, _ in self._words.of_task(result.task, values):
            if is_only_written and _PLAIN_PATH.fullmatch(path) and not self._view.status(path):
                return path
        last_unix_s, path = self._last_foreign_change
        return path if last_unix_s > result.started_unix_s else None

    @functools.cached_property
    def _last_foreign_change(self) -> tuple[float, bytes]:
        """When and where the directory last changed, other than by a bag of the name or by a log."""
        changes = []
        logged_unix_s: dict[bytes, float] = {}
        for path, status in _walk(self._view):
            if changed_unix_s(status) <= self._earlier.began_unix_s:
                continue
            if _is_log(self._view.directory, path):
                folder = os.path.dirname(path) or b"."
                logged_unix_s[folder] = max(changed_unix_s(status) + _CLOCK_SLACK_S, logged_unix_s.get(folder, 0.0))
            elif not self._is_output(path, status):
                changes.append((changed_unix_s(status), path))
        # Making a log changes its folder too.
        return max((each for each in changes if each[0] > logged_unix_s.get(each[1], 0.0)), default=(0.0, b""))

    def _is_output(self, path: bytes, status: Reading) -> bool:
        """What changed while a bag of the name ran is taken for its output, unless it is a script."""
        return self._earlier.is_output(path) or (
            not is_script(path, status)
            and any(
                bag.began_unix_s - _CLOCK_SLACK_S <= changed_unix_s(status) <= bag.ended_unix_s
                for bag in self._earlier.bags
            )
        )


def named_files(
    view: FileView, words: PathWords, number: int, values: Sequence[bytes]
) -> Iterator[tuple[bytes, Reading]]:
    """The regular files that a task's words name, other than those to which its output is redirected."""
    for path, is_only_written, _ in words.of_task(number, values):
        if not is_only_written and (status := view.status(path)) and stat.S_ISREG(status.mode):
            yield path, status


def is_script(path: bytes, status: Reading) -> bool:
    return stat.S_ISREG(status.mode) and (path.endswith(_SCRIPT_SUFFIXES) or bool(status.mode & stat.S_IXUSR))


def _is_log(directory: bytes, path: bytes) -> bool:
    """Whether the file is likely to hold what this command or an earlier one printed."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.readlink(b"/proc/self/fd/%d" % descriptor) == os.path.join(directory, path):
                return True
    return _LOG_NAME.fullmatch(os.path.basename(path)) is not None


def _walk(view: FileView) -> Iterator[tuple[bytes, Reading]]:
    """Skips hidden folders, in which other programs keep their state. Links are followed to files only."""
    waiting = [b"."]
    while waiting:
        path = waiting.pop()
        if (status := view.status(path)) is None:
            continue
        if stat.S_ISDIR(status.mode):
            name = os.path.basename(path)
            if path != b"." and (name.startswith(b".") or name == b"__pycache__" or view.target(path)):
                continue
            view.expect(children := [os.path.normpath(os.path.join(path, name)) for name in view.names(path)])
            waiting += children
        yield path, status
