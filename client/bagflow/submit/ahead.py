"""Finds out what a mesh lacks, and sends requests with the files that go ahead of a bag's tasks."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterable, MutableSequence, Sequence
from typing import Any

from bagflow.errors import Error, InputError, StorageError
from bagflow.submit.implied import ImpliedInputs
from bagflow.submit.snapshot import SnapshotMaker
from bagflow.transport.remote import RemoteBag
from bagflow.transport.uploads import Upload
from bagflow_proto.v1.bag_pb2 import Blob, Directory, File
from bagflow_proto.v1.client_pb2 import BagStatus, PutBlob, Request, Sharers

# The rest is for results, and for the copies that tasks work on.
_SHARE_OF_ROOM = 0.4
# Each takes a survey. Further directories are taken to be like those.
_DIRECTORIES_ASKED_ABOUT = 16
_UPLOADS_AT_ONCE = 8


class Ahead:
    """Make one with `begin`."""

    implied: ImpliedInputs

    def __init__(self, bag: RemoteBag, sharers: Sharers, tell: Callable[[str], None]) -> None:
        self.room_bytes = int(sharers.room_bytes * _SHARE_OF_ROOM)
        self._bag = bag
        self._tell = tell
        self._loop = asyncio.get_running_loop()
        self._lacked = {bag.spec.command.directory.path: not sharers.are_all}
        self._has_warned = False

    @classmethod
    async def begin(cls, bag: RemoteBag, tell: Callable[[str], None]) -> "Ahead | None":
        """None for a bag that never runs in a mirror, and on temporary agents, which see what their client sees."""
        directory = bag.spec.command.directory
        if directory.kind != Directory.KIND_SUBMITTERS or (await bag.session.connect()).is_temporary:
            return None
        ahead = cls(bag, await _sharers(bag, directory), tell)
        ahead.implied = ImpliedInputs(bag.spec, ahead, ahead.warn_of_room)
        return ahead

    @property
    def lacks_anything(self) -> bool:
        return any(self._lacked.values())

    def lacks(self, directory: Directory) -> bool:
        """Whether some agent does. For any directory but the bag's, call it off the loop."""
        if directory.path not in self._lacked:
            if len(self._lacked) > _DIRECTORIES_ASKED_ABOUT:
                return any(list(self._lacked.values())[1:])
            sharers = asyncio.run_coroutine_threadsafe(_sharers(self._bag, directory), self._loop).result()
            self._lacked[directory.path] = not sharers.are_all
        return self._lacked[directory.path]

    def warn_of_room(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            advice = f"if this client ends first, run `bagflow wait {self._bag.id}` here"
            self._warn(f"{cause}, so tasks get some files from this machine as they run; {advice}")

    async def ask_with(
        self,
        question: dict[str, Any],
        needed: Sequence[Upload],
        implied: Sequence[Upload],
        carriers: Iterable[MutableSequence[File]],
    ) -> BagStatus:
        """If the mesh does not take the implied inputs in `carriers`, ask without them."""
        try:
            return (await self._bag.ask([*needed, *implied], **question)).status
        except (StorageError, InputError) as error:  # no room, or a file changed after it was hashed
            if not sum(map(self.implied.withdraw, carriers)):
                raise
            self._note_failure(error)
        return (await self._bag.ask(needed, **question)).status

    async def put_snapshot(self) -> list[Upload]:
        """Make a snapshot and send it to this client's agent. Returns its blobs, the index first, or none."""
        maker = SnapshotMaker(self.implied.disk, self.implied.needs, self.room_bytes, self._warn)
        try:
            uploads = await asyncio.to_thread(maker.make, with_directory=self.lacks(self._bag.spec.command.directory))
        finally:
            maker.abandoned.set()
        if not await self._put(uploads[0]):
            return []
        sent = uploads[:1]
        for first in range(1, len(uploads), _UPLOADS_AT_ONCE):
            some = uploads[first : first + _UPLOADS_AT_ONCE]
            if self.room_bytes:
                sent += itertools.compress(some, await asyncio.gather(*map(self._put, some)))
        return sent

    async def ask_with_snapshot(
        self, question: dict[str, Any], snapshot: MutableSequence[Blob], choices: Sequence[Sequence[Upload]]
    ) -> BagStatus:
        """Fill in the question's `snapshot` with the first of the choices that the mesh takes."""
        for tries_left, uploads in zip(reversed(range(len(choices))), choices, strict=True):
            del snapshot[:]
            snapshot.extend(upload.blob for upload in uploads)
            try:
                status = (await self._bag.ask(uploads, **question)).status
                break
            except (StorageError, InputError) as error:
                if not tries_left:
                    raise
                self._note_failure(error)
        return status

    async def _put(self, upload: Upload) -> bool:
        try:
            await self._bag.ask([upload], put_blob=PutBlob(blob=upload.blob))
        except (StorageError, InputError) as error:
            self._note_failure(error)
            return False
        return True

    def _note_failure(self, error: Error) -> None:
        if isinstance(error, StorageError):
            self.room_bytes = 0
            self.warn_of_room(str(error))

    def _warn(self, text: str) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._tell, f"warning: {text}")


async def _sharers(bag: RemoteBag, directory: Directory) -> Sharers:
    return (await bag.session.ask(Request(find_sharers=directory))).sharers
