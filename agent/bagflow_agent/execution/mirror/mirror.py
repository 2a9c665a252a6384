"""The agent's end of one mirror, in which one task runs at a time."""

import asyncio
import itertools
import os
import socket
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bagflow_agent.execution.launcher import Boot, Launcher
from bagflow_agent.execution.mirror import messages
from bagflow_agent.execution.mirror.files import holds, to_change, to_entry, to_footprint
from bagflow_agent.execution.mirror.home import Home, MirroredSoftware, OwnChanges, TaskView
from bagflow_agent.execution.mirror.link import SupervisorLink
from bagflow_agent.execution.mirror.messages import MirrorConfig, Plain, TaskBrief, TaskReport
from bagflow_agent.execution.mirror.sharing import SharedDirectories
from bagflow_agent.execution.mirror.surroundings import git_settings
from bagflow_agent.execution.workspace import MAX_FILES, remove_tree
from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.files.directories import Unfit
from bagflow_common.files.paths import is_within, shown
from bagflow_common.software.variables import SOURCES_ROOT
from bagflow_proto.v1.bag_pb2 import BagSpec, Change, File, Footprint, Task

_SUPERVISOR = "bagflow_agent.execution.mirror.supervisor.main"
_CHANGES_WITHOUT_THREAD = 100
_NO_CHANGES = OwnChanges({}, (), (), False)


@dataclass(slots=True)
class TaskFiles:
    """What one task did with files, ready for its result."""

    changes: list[Change] = field(default_factory=list)
    footprint: Footprint | None = None
    is_isolated: bool = False  # `changes` are all that it did to the home
    # Why the task did not see what it would have at home. It is no success here, but may be on another agent.
    trouble: str = ""


class Mirror:
    """Starts a supervisor, tells it when each task begins and ends, and collects the task's changes."""

    def __init__(
        self,
        spec: BagSpec,
        config: MirrorConfig,
        home: Home,
        software: MirroredSoftware,
        sharing: SharedDirectories,
        blobs: BlobStore,
    ) -> None:
        self.launcher: Launcher  # whatever it starts is trapped
        self.directory = config.directory  # where to start it
        self.variables = git_settings(spec)  # for its environment
        self.link = SupervisorLink(home, software, sharing)
        self.round = 0  # a retry may bring new versions of files, which an older mirror would not show
        self.is_damaged = False
        self.is_shared = config.is_shared
        self._spec = spec
        self._config = config
        self._sharing = sharing
        self._software = software
        self._blobs = blobs
        self._folder = b""
        self.root = b""  # without a namespace, what the paths that a task sees begin with

    async def open(self, work_dir: Path) -> None:
        """Raises Unfit and OSError. Close it even then."""
        self._folder = os.fsencode(os.path.realpath(tempfile.mkdtemp(prefix="mirror-", dir=work_dir)))
        ours, theirs = socket.socketpair()
        boot = Boot(_SUPERVISOR, [str(theirs.fileno()), self._folder], [theirs.fileno()], restarts=False)
        self.launcher = Launcher(work_dir, boot)
        with theirs:
            await asyncio.get_running_loop().create_unix_connection(lambda: self.link, sock=ours)
            self.launcher.open()
        self.link.send(messages.CONFIGURE, *self._config)
        kind, answer = await self.link.receive() or (messages.FAILED, "its supervisor ended")
        if kind == messages.FAILED:
            remedy = "declare files with --input and --output, or use --workdir private"
            if self._config.is_live:
                remedy = 'pass workdir="private" if the calls need no files'
            lack = "lacks some of the files of" if self._spec.after else "does not share"
            raise Unfit(
                f"it {lack} {shown(self.directory)}, and cannot see which files a task opens ({answer}); "
                f"for such an agent, {remedy}"
            )
        if not answer:
            self.root = self._folder + b"/root"
            self.directory = self.directory if self._config.is_shared else self.root + self.directory
        if self._spec.software.sources:
            self.variables[SOURCES_ROOT] = self.root
        if self._config.user_home and not any(setting.startswith(b"HOME=") for setting in self._spec.env):
            self.variables[b"HOME"] = self.root + self._config.user_home

    def begin(self, tasks: Sequence[Task], words: Sequence[bytes] = (), views: Mapping[int, TaskView] = {}) -> None:
        """Call it before the tasks start. They replace any that have not ended."""
        self.link.tasks, self.link.task = {task.number: task for task in tasks}, tasks[-1]
        self.link.views = dict(views)
        briefs = map(self._brief, tasks, itertools.chain(words, itertools.repeat(b"")))
        self.link.send(messages.BEGIN, [tuple(brief) for brief in briefs])

    def stop_waiting(self) -> None:
        """Until the next `begin`, a call that needs the home fails, and its task is in trouble."""
        self.link.send(messages.STOP_WAITING)

    async def end(self, task: Task) -> TaskFiles:
        """Call it for each task that started, in order, once its processes are gone or its worker has answered."""
        if not self.link.has_message:
            self.link.send(messages.END, task.number)
        message = await self.link.receive()
        if message is None or message[1] != task.number:
            self.is_damaged = True
            return TaskFiles(trouble="the process that kept its mirror of the submitter's files has ended")
        self.is_damaged |= message[2]
        report = TaskReport(*message[3:])
        changes = [messages.Change(*change) for change in report.changes]
        self.link.ended_count += 1
        if not self._config.is_live:
            self.link.drop_questions(task.number)
        elif changes:
            self.link.unapplied[self.link.ended_count] = task.number
        if len(changes) > _CHANGES_WITHOUT_THREAD or any(isinstance(change.content, str) for change in changes):
            return await asyncio.to_thread(self._ending, report, changes)
        return self._ending(report, changes)

    async def check_output(self, content: bytes | str) -> str:
        """Trouble, if a task's output names the mirror. `content` is the bytes, or a file's path."""
        if not (self.root and content):
            return ""
        is_named = await asyncio.to_thread(holds, content, self.root)
        return self._full_path_trouble("its output") if is_named else ""

    async def close(self) -> None:
        if self._folder:
            await self.launcher.close()
            self.link.close()
            await asyncio.to_thread(remove_tree, self._folder)

    def _brief(self, task: Task, words: bytes) -> TaskBrief:
        files: list[tuple[bytes, Plain | None, bytes, bytes | None]] = []
        view = self.link.views.get(task.number)
        for file in (*self._spec.command.inputs, *task.inputs):
            if file.implied:
                path = os.path.join(self._config.directory, file.path)
                is_current = self.round == 0 and file.kind == File.KIND_REGULAR and not (view and view.covers(path))
                content = file.inline if is_current and file.HasField("inline") else None
                files.append((path, to_entry(file) if is_current else None, file.digest, content))
        words = b"\0".join([words, *task.values, *self._spec.env])
        lacked, had = self._sharing.split(task)
        for directories, sources in ((lacked, self._software.lacked_sources), (had, self._software.shared_sources)):
            directories += (path for path in sources if not is_within(path, self._config.directory))
        if view:
            lacked += filter(view.is_pending, had)
            had = [path for path in had if not view.is_pending(path)]
        own = view.own_changes() if view else _NO_CHANGES
        inherited = {path: to_entry(file) if file else None for path, file in own.entries.items()}
        return TaskBrief(
            task.number, words, lacked, had, files, inherited, [*own.directories], [*own.pending], own.is_untraced
        )

    def _ending(self, report: TaskReport, changes: list[messages.Change]) -> TaskFiles:
        try:
            if trouble := report.trouble or self._objection(changes):
                return TaskFiles(trouble=trouble)
            directory = self._config.directory
            footprint = to_footprint(report, directory) if self._config.notes_reads else None
            converted = [to_change(change, directory, self._blobs) for change in changes]
            return TaskFiles(converted, footprint, report.is_isolated)
        except OSError as error:
            return TaskFiles(trouble=f"cannot keep its files in {self._blobs.root}: {error.strerror}")
        finally:
            for change in changes:
                if isinstance(change.content, str):
                    Path(change.content).unlink(missing_ok=True)

    def _objection(self, changes: list[messages.Change]) -> str:
        if len(changes) > MAX_FILES:
            return f"it changed more than {MAX_FILES:,} files; pack them into an archive"
        for change in changes if self.root else ():
            if holds(change.content, self.root):
                return self._full_path_trouble(shown(change.path))
        return ""

    def _full_path_trouble(self, what: str) -> str:
        return (
            f"{what} holds the full path of its directory, which is not {shown(self._config.directory)} "
            "on an agent without user namespaces"
        )
