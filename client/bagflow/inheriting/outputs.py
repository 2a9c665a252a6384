"""What a bag and its snapshot must say about the steps before it."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pyroaring import BitMap

from bagflow.inheriting.ancestry import Ancestry, version_here
from bagflow.transport.remote import RemoteBag
from bagflow.transport.uploads import Upload
from bagflow_common.files.inherited.ancestors import ancestors_of
from bagflow_common.files.inherited.entries import REGULAR, Version
from bagflow_common.files.inherited.journals import Unsettled, all_appends, journal_of, query
from bagflow_common.files.inherited.named import NamedOutputs
from bagflow_common.files.inherited.overlay import absolute
from bagflow_common.tasksets import unpack
from bagflow_common.templates.words import PathWords
from bagflow_proto.v1.bag_pb2 import Change, File, Result
from bagflow_proto.v1.home_pb2 import Appends, SnapshotIndex
from bagflow_proto.v1.inheritance_pb2 import Inheritance

_MAX_OUTPUTS = 100_000
_SETTLING_PAUSES_S = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0)


@dataclass(slots=True)
class EarlierOutputs:
    """The files that earlier steps have left at home, where the bag's tasks will look for them."""

    inheritance: Inheritance
    submitted: Inheritance  # what the bag's spec says had come home
    paths: dict[bytes, bool] = field(default_factory=dict)  # each with whether it may go if it is hidden or ignored
    stored: dict[bytes, File] = field(default_factory=dict)  # the large ones that the mesh still has

    @classmethod
    async def read(cls, bag: RemoteBag) -> "EarlierOutputs":
        ancestry = await Ancestry.find(bag.session, bag.spec)
        outputs = cls(ancestry.inheritance, bag.spec.inheritance)
        for parent in ancestry.parents:  # its tasks may rename a file that it was sent with
            for file in parent.command.inputs:
                outputs._note_stored(absolute(parent.command.directory.path, file.path), file)
        words_of = {parent.id: PathWords(parent) for parent in ancestry.parents if parent.HasField("command")}
        async for index, rows in ancestry.successes(only_at_home=True):
            ancestor = ancestry.ancestors[index]
            directory, words = ancestor.directory, words_of.get(ancestor.bag)
            for row, is_at_home in rows:
                named = NamedOutputs(words, directory, row.task) if words and row.result.footprint.written else ()
                for change in changes_at_home(row.result) if is_at_home and len(outputs.paths) < _MAX_OUTPUTS else ():
                    path = absolute(directory, change.real_path or change.after.path)
                    if (version := Version.of(change.after)).kind == REGULAR:
                        may_go = change.after.HasField("inline") or absolute(directory, change.after.path) in named
                        outputs.paths[path] = may_go and version.is_same(version_here(path))
                    if not change.appended:
                        outputs._note_stored(path, change.after)
        return outputs

    async def complete(self, snapshot: Sequence[Upload]) -> list[Upload]:
        """Add to a snapshot, which may be empty, what its files have of the ancestors' changes."""
        index = SnapshotIndex.FromString(snapshot[0].content or b"" if snapshot else b"")
        index.inheritance.CopyFrom(self.inheritance)
        index.appends.extend(await asyncio.to_thread(self._appends) if index.directories else ())
        return [Upload.of_bytes(index.SerializeToString()), *snapshot[1:]]

    def _note_stored(self, path: bytes, file: File) -> None:
        if file.HasField("blob"):
            self.stored[path] = stored = Version.of(file).as_file(path)
            stored.blob.CopyFrom(file.blob)
            stored.digest = file.blob.digest

    def _appends(self) -> list[Appends]:
        for pause_s in _SETTLING_PAUSES_S:
            with contextlib.suppress(Unsettled):
                return all_appends(self.inheritance) + [Appends(is_unsettled=True)] * self._has_more_come_home()
            time.sleep(pause_s)
        return [Appends(is_unsettled=True)]

    def _has_more_come_home(self) -> bool:
        """Then sizes and times may not tell which version the snapshot has, as after a swap. Raises Unsettled."""
        statement = "SELECT task FROM applied WHERE bag = ? AND succeeded"
        for ancestor in ancestors_of(self.submitted).list:
            if not ancestor.is_all_at_home:
                rows = query(journal_of(self.inheritance, ancestor), statement, ancestor.bag, between_batches=True)
                if BitMap(task for (task,) in rows) - unpack(ancestor.at_home):
                    return True
        return False


def changes_at_home(result: Result) -> Iterator[Change]:
    """All that the task wrote, wherever it ran."""
    yield from result.changes
    yield from (Change(after=file) for file in result.files)
    yield from (change for part in (result, *result.ranks) for change in part.footprint.written)
