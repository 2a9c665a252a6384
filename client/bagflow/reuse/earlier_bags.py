"""What the earlier bags of a name did, kept on disk since they may be of any size."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from bagflow.planning.disk_map import DiskMap
from bagflow.planning.functions import edited_functions
from bagflow.reuse.file_view import changed_unix_s, content_digest, size_of
from bagflow.reuse.identities import working_directory
from bagflow.reuse.remote_view import FileViews
from bagflow.transport.remote import RemoteBag
from bagflow_common.software.description import PREFIX_VARIABLES
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Blob, Change, Data, Footprint, Result
from bagflow_proto.v1.client_pb2 import BagStatus, Row
from bagflow_proto.v1.probe_pb2 import Reading

_SEVERAL = b"several"


def footprints_of(result: Result) -> list[Footprint]:
    """The task's footprint, or that of each of its ranks. Empty if the task was not traced."""
    parts = [result] if result.HasField("footprint") else result.ranks
    return [part.footprint for part in parts] if all(part.HasField("footprint") for part in parts) else []


def changes_of(result: Result) -> Iterator[Change]:
    """What the task wrote, in a mirror or in a shared directory."""
    for part in (result, *result.ranks):
        yield from part.changes
        yield from part.footprint.written


@dataclass(slots=True)
class EarlierBag:
    """When an earlier bag of the name ran, and how it differs from the new bag."""

    index: int
    changed_setting: bytes  # a variable such as LANG that differs from the new bag's
    edited_functions: frozenset[bytes]
    began_unix_s: float
    ended_unix_s: float  # none of its tasks wrote anything later
    was_interrupted: bool  # so some tasks may have written files and left no result


class EarlierBags:
    """The successes and outputs of a name's earlier bags. A bag with another command is a step of its own."""

    def __init__(self, spec: BagSpec) -> None:
        self.bags: list[EarlierBag] = []
        self._spec = spec
        self._successes = DiskMap()
        self._commons = DiskMap()
        self._outputs = DiskMap()
        self._writers = DiskMap()
        self._versions = DiskMap()
        self._input_digests = DiskMap()

    @property
    def began_unix_s(self) -> float:
        return min((bag.began_unix_s for bag in self.bags), default=math.inf)

    async def read(self, remote: RemoteBag, status: BagStatus, views: FileViews) -> None:
        """Add a bag, which must be newer than those added before."""
        command, ours = remote.spec.command, self._spec.command
        if command.words != ours.words or working_directory(command) != working_directory(ours):
            return
        was_interrupted = status.succeeded + status.failed < status.total
        setting = _changed_setting(remote.spec, self._spec)
        edited = edited_functions(remote.spec.surroundings, self._spec.surroundings)
        bag = EarlierBag(len(self.bags), setting, edited, status.created_unix_s, status.created_unix_s, was_interrupted)
        self.bags.append(bag)
        for file in (*command.inputs, command.program):
            self._input_digests.put(file.path, content_digest(file))
        longest_s = 0.0
        async for page in remote.pages(with_output=True):
            for row in page:
                bag.ended_unix_s = max(bag.ended_unix_s, row.recorded_unix_s)
                longest_s = max(longest_s, row.result.seconds)
                self._note(bag, row)
            await self.prepare(remote, [row.result for row in page], views)
        if was_interrupted:
            bag.ended_unix_s += longest_s

    async def prepare(self, remote: RemoteBag, results: Iterable[Result], views: FileViews) -> None:
        """Fetch the shared reads and the remote readings that checking these results will need."""
        successes = (result for result in results if result.state == TASK_STATE_SUCCEEDED)
        footprints = [footprint for result in successes for footprint in footprints_of(result)]
        await views.fetch(footprints)
        for host, digest, size_bytes in {
            (each.host, each.common.digest, each.common.size_bytes) for each in footprints
        }:
            if digest and self._commons.get(digest) is None:
                blob = Blob(digest=digest, size_bytes=size_bytes)
                self._commons.put(digest, await remote.session.read(remote.id, Data(blob=blob)))
                await views.fetch([Footprint(host=host, read=self.common(digest).read)])

    def successes(self, identity: bytes) -> Iterator[tuple[EarlierBag, Result]]:
        """The newest first."""
        for bag in reversed(self.bags):
            if (packed := self._successes.get(b"%d %s" % (bag.index, identity))) is not None:
                yield bag, Result.FromString(packed)

    def common(self, digest: bytes) -> Footprint:
        return Footprint.FromString(self._commons.get(digest) or b"")

    def input_digest(self, path: bytes) -> bytes | None:
        """The digest of the last declared input at that path."""
        return self._input_digests.get(path)

    def is_output(self, path: bytes) -> bool:
        """Whether any task wrote or deleted the path."""
        return self._outputs.get(path) is not None

    def was_left_by(self, bag: EarlierBag, path: bytes, status: Reading | None) -> bool:
        """Whether several tasks of the bag wrote the path, as with a database, and one of them left it as it is now."""
        if self._writers.get(b"%d %s" % (bag.index, path)) != _SEVERAL:
            return False
        if bag.was_interrupted and status and bag.began_unix_s <= changed_unix_s(status) <= bag.ended_unix_s:
            return True
        version = (status.size_bytes, status.mtime_ns) if status else (0, 0)
        return self._versions.get(_version_key(bag, path, *version)) is not None

    def _note(self, bag: EarlierBag, row: Row) -> None:
        result, identity = row.result, row.task.identity
        if result.state == TASK_STATE_SUCCEEDED and identity:
            self._successes.put(b"%d %s" % (bag.index, identity), result.SerializeToString())
            for file in row.task.inputs:
                if not file.implied:
                    self._input_digests.put(file.path, content_digest(file))
        for change in changes_of(result):
            after = change.after
            self._outputs.put(after.path, b"")
            if not change.appended:
                key = b"%d %s" % (bag.index, after.path)
                self._writers.put(key, _SEVERAL if self._writers.get(key) else b"one")
                self._versions.put(_version_key(bag, after.path, size_of(after), after.mtime_ns), b"")


def _changed_setting(earlier: BagSpec, new: BagSpec) -> bytes:
    was_active = earlier.surroundings.active_prefix
    if earlier.surroundings.HasField("active_prefix") and was_active != new.surroundings.active_prefix:
        return PREFIX_VARIABLES.get((earlier if was_active else new).software.kind, b"PATH")
    if not earlier.HasField("surroundings"):
        return b""
    differing = set(earlier.surroundings.variables).symmetric_difference(new.surroundings.variables)
    names = {setting.partition(b"=")[0] for setting in differing}
    return min(names - {setting.partition(b"=")[0] for setting in new.env}, default=b"")


def _version_key(bag: EarlierBag, path: bytes, size_bytes: int, mtime_ns: int) -> bytes:
    return b"%s\0%d %d %d" % (path, bag.index, size_bytes, mtime_ns)
