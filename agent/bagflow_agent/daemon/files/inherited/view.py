"""One task's view of its home and of what its ancestors changed."""

import errno
import os
from collections.abc import Sequence

from bagflow_agent.daemon.files.inherited.contents import Composer
from bagflow_agent.daemon.files.inherited.inputs import DeclaredInputs, RenewedInputs
from bagflow_agent.daemon.files.view import HomeView
from bagflow_agent.execution.mirror.home import Content, Listing, OwnChanges, Withheld
from bagflow_common.files.inherited.entries import DIRECTORY, MISSING, NOTHING, HomeFile, Version
from bagflow_common.files.inherited.overlay import Overlay
from bagflow_common.files.paths import is_within, shown
from bagflow_proto.v1.bag_pb2 import BagSpec, File, Task
from bagflow_proto.v1.inheritance_pb2 import InheritedResults

PLAIN_DIRECTORY = Version(DIRECTORY, 0o755)
_ABSENT = (errno.ENOENT, errno.ENOTDIR)


class TaskHome:
    """The `HomeFiles` of one task. It does not ask for directories that only its ancestors may have made."""

    def __init__(self, task: Task, view: HomeView, overlay: Overlay) -> None:
        self._task = task
        self._view = view
        self._overlay = overlay

    async def list(self, directory: bytes, name: bytes | None, *, is_fresh: bool = False) -> Listing:
        view, path = self._view.fresh(for_one_task=True) if is_fresh else self._view, directory.rstrip(b"/")
        is_inherited = self._overlay.get(path) is not None or self._overlay.is_implied(path)
        is_inherited = is_inherited and not is_within(view.directory, directory)
        if not is_inherited or (await self.version(path, is_fresh=is_fresh)).kind == DIRECTORY:
            try:
                return await view.find(self._task, directory, name)
            except Withheld as refusal:
                if not (is_inherited and refusal.errno in _ABSENT):
                    raise
        return Listing([], name is None, await view.submitted(self._task), b"")

    async def version(self, path: bytes, *, is_fresh: bool) -> Version:
        try:
            entries = (await self.list(*os.path.split(path), is_fresh=is_fresh)).entries
        except Withheld as refusal:
            if refusal.errno not in _ABSENT:
                raise
            return NOTHING
        return Version.of(entries[0]) if entries else NOTHING

    async def appends(self, path: bytes, *, is_fresh: bool) -> HomeFile:
        appends = await (self._view.fresh(for_one_task=True) if is_fresh else self._view).appends(self._task, path)
        return HomeFile(Version.of(appends.version), frozenset(appends.runs))

    async def read(self, path: bytes, version: Version) -> Content:
        return await self._view.read_version(self._task, path, lambda file: Version.of(file).is_same(version))


class InheritedView:
    """The `TaskView` of a task that has ancestors.

    A listing holds only what all of the bag's tasks inherit, so that a mirror can keep it from task to task.
    """

    def __init__(
        self,
        spec: BagSpec,
        task: Task,
        view: HomeView,
        overlay: Overlay,
        composer: Composer,
        renewed: RenewedInputs | None,
    ) -> None:
        """`renewed` is set once a retry has looked at the home anew."""
        assert overlay.below is not None
        self._spec = spec
        self._task = task
        self._view = view
        self._overlay, self._common = overlay, overlay.below
        self._composer = composer
        self._renewed = renewed
        self._home = TaskHome(task, view, overlay)

    def is_pending(self, directory: bytes = b"") -> bool:
        return self._overlay.is_pending(directory)

    def covers(self, path: bytes) -> bool:
        return self._view.is_fresh or self._renewed is not None or self._overlay.covers(path)

    def parents_results(self) -> Sequence[InheritedResults]:
        return [each for parent in self._spec.after for each in self._overlay.results_of(parent.bag)]

    def own_changes(self) -> OwnChanges:
        own = self._overlay
        entries = {
            path: None if entry.needs_home or entry.clash else entry.version.as_file(path)
            for path, entry in own.entries.items()
        }
        return OwnChanges(entries, own.implied, own.pending, own.is_untraced)

    async def list(self, directory: bytes, name: bytes | None) -> Listing:
        path, common = directory.rstrip(b"/"), self._common
        if name is not None and path + b"/" + name in common.entries:
            listing = await self._home.list(directory, b".") if self._needs_fingerprint(path) else None
            listing = listing or Listing([], False, await self._view.submitted(self._task), b"")
        else:
            listing = await self._home.list(directory, name)
        entries = {file.path: file for file in listing.entries}
        names = common.names.get(path, {})
        for each in names if name is None else [name] * (name in names):
            version = await self._version(path + b"/" + each, common, entries.pop(each, None))
            if version.kind != MISSING:
                entries[each] = version.as_file(each)
        fingerprint = b"" if self._overlay.is_pending(path) else listing.fingerprint
        return Listing([*entries.values()], name is None, listing.as_of, fingerprint)

    async def entry(self, path: bytes) -> File:
        entry = self._overlay.get(path)
        return (await self._composer.version(self._home, path, entry) if entry else NOTHING).as_file(path)

    async def read(self, path: bytes) -> Content:
        if entry := self._overlay.get(path):
            return await self._composer.read(self._home, path, entry)
        return await self._view.read(self._task, path)

    async def inputs(self, submitted: Sequence[File]) -> Sequence[File]:
        finder = DeclaredInputs(self._spec, self._task, self._overlay, self._view, self._home, self._composer)
        return await finder.find(self._renewed.of(self._spec, self._task) if self._renewed else submitted)

    def _needs_fingerprint(self, directory: bytes) -> bool:
        """A mirror shows the agent's own directory outside the bag's, if that is the home's and lacks nothing."""
        return not (is_within(directory, self._view.directory) or self._overlay.is_pending(directory))

    async def _version(self, path: bytes, overlay: Overlay, at_home: File | None) -> Version:
        if entry := overlay.get(path):
            return await self._composer.version(self._home, path, entry)
        version = Version.of(at_home) if at_home else NOTHING
        if version.kind == DIRECTORY or path not in overlay.implied:
            return version
        if version.kind != MISSING:
            raise Withheld(
                f"an earlier step wrote into {shown(path)}, which is no directory on the submitter's machine"
            )
        return PLAIN_DIRECTORY
