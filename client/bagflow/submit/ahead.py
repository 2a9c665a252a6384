"""Finds out what a mesh lacks, and sends requests with the files and packages that go ahead of a bag's tasks."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import Any, Self

from bagflow.errors import Error, InputError, StorageError
from bagflow.software.choosing import beginning_of, choose
from bagflow.software.sources import bytecode_files, source_files
from bagflow.software.supply import SoftwareSupply, as_file
from bagflow.submit.implied import ImpliedInputs
from bagflow.submit.snapshot import SnapshotMaker
from bagflow.transport.remote import RemoteBag
from bagflow.transport.uploads import Upload
from bagflow_common.files.paths import is_within
from bagflow_common.software.addresses import MANIFEST, SOURCES, address_of
from bagflow_common.software.description import installation_directories
from bagflow_proto.v1.bag_pb2 import Blob, Directory, File
from bagflow_proto.v1.client_pb2 import BagStatus, PutBlob, Request, Sharers
from bagflow_proto.v1.home_pb2 import SnapshotIndex
from bagflow_proto.v1.software_pb2 import Package, PackageKeys

# The rest of the room is for results, and for the copies that tasks work on.
_SHARE_OF_ROOM = 0.4
# Each question about a directory takes a survey. Further directories are taken to be like the earlier ones.
_DIRECTORIES_ASKED_ABOUT = 16
_UPLOADS_AT_ONCE = 8
_SCRIPTS_SCANNED = 2000


class AheadUploader:
    """Sends ahead, within the room that the mesh has, what lets a bag go on without its client. See `begin`."""

    def __init__(
        self, bag: RemoteBag, sharers: Sharers, supply: SoftwareSupply | None, tell: Callable[[str], None]
    ) -> None:
        """`supply` is None unless some agent lacks the bag's software."""
        directory = bag.spec.command.directory
        self.room_bytes = int(sharers.room_bytes * _SHARE_OF_ROOM)
        self.is_mirrored = directory.kind == Directory.KIND_SUBMITTERS
        self._bag = bag
        self._supply = supply
        self._tell = tell
        self._loop = asyncio.get_running_loop()
        self._lacked = {directory.path: self.is_mirrored and not sharers.are_all}
        self._has_warned = False
        self.implied = ImpliedInputs(bag.spec, self, self.warn_of_room)

    @classmethod
    async def begin(cls, bag: RemoteBag, supply: SoftwareSupply | None, tell: Callable[[str], None]) -> Self | None:
        """None if nothing could go ahead, as on temporary agents, which see what their client sees."""
        spec = bag.spec
        directories = [spec.command.directory] * (spec.command.directory.kind == Directory.KIND_SUBMITTERS)
        software = [*installation_directories(spec.software), *spec.software.sources] * spec.HasField("software")
        if not (directories or software) or (await bag.session.connect()).is_temporary:
            return None
        asked = [*directories, *software[:_DIRECTORIES_ASKED_ABOUT]]
        answers = await asyncio.gather(*(_sharers(bag, directory) for directory in asked))
        lacks_software = not all(sharers.are_all for sharers in answers[len(directories) :])
        return cls(bag, answers[0], supply if lacks_software else None, tell)

    @property
    def lacks_anything(self) -> bool:
        return self._supply is not None or any(self._lacked.values())

    def lacks(self, directory: Directory) -> bool:
        """Whether some agent lacks it. For any directory but the bag's, call this off the loop."""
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
        if self.is_mirrored and self._supply is not None:
            await asyncio.to_thread(self._include_sources)
        has_files = self.is_mirrored and (self._supply is None or any(self._lacked.values()))
        earlier = None
        if self._bag.spec.after and self.is_mirrored:
            from bagflow.inheriting.outputs import EarlierOutputs

            earlier = await EarlierOutputs.read(self._bag)
        if earlier and has_files:  # tasks seldom name all that they read of an earlier step's
            await asyncio.to_thread(self.implied.include_outputs, earlier.paths, earlier.stored)
        snapshot = await self.with_software(await self._put_files() if has_files else [])
        return await earlier.complete(snapshot) if earlier else snapshot

    async def with_software(self, snapshot: Sequence[Upload]) -> list[Upload]:
        """Send the packages that some agent lacks, and add them to a snapshot, which may be empty."""
        if (supply := self._supply) is None:
            return list(snapshot)
        files, uploads = [], []
        try:
            for address in await self._software_addresses(supply):
                upload = await asyncio.to_thread(supply.upload, address)
                if upload.blob.size_bytes > self.room_bytes:
                    self.warn_of_room("the mesh has no room to keep the environment's packages")
                elif await self._put(upload):
                    self.room_bytes -= upload.blob.size_bytes
                    files.append(as_file(address, upload))
                    uploads.append(upload)
        except InputError as error:
            self.warn_of_room(str(error))
        index = SnapshotIndex.FromString(snapshot[0].content or b"" if snapshot else b"")
        index.files.extend(files)
        return [Upload.of_bytes(index.SerializeToString()), *snapshot[1:], *uploads]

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

    async def _put_files(self) -> list[Upload]:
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

    def _include_sources(self) -> None:
        """A mirror shows editable packages as it shows the user's other files."""
        needs = self.implied.needs
        for source in filter(self.lacks, self._bag.spec.software.sources):
            needs.list_way_to(source.path)
            paths = list(source_files(source.path))
            for path in (*paths, *bytecode_files(paths)):
                needs.list_way_to(os.path.dirname(path))
                needs.send(path)

    async def _software_addresses(self, supply: SoftwareSupply) -> list[bytes]:
        spec, manifest = self._bag.spec, await asyncio.to_thread(supply.manifest)
        packages = [manifest.metadata, *manifest.packages]
        question = Request(find_lacked=PackageKeys(keys=[package.key for package in packages], software=spec.software))
        lacked = set((await self._bag.session.ask(question)).lacked.keys)
        chosen = [package for package in packages if package.key in lacked]
        # Only a mirror lets a task start before all packages are there.
        if self._lacked[spec.command.directory.path] and not spec.HasField("setup"):
            likely = {package.key for package in await asyncio.to_thread(choose, manifest, lacked, self._texts())}
            likely.add(manifest.metadata.key)
            self._warn_of_left_out([package for package in chosen if package.key not in likely])
            chosen = [package for package in chosen if package.key in likely]
        needs_sources = spec.software.sources and (spec.HasField("setup") or not self.is_mirrored)
        return [MANIFEST, *[SOURCES] * bool(needs_sources), *(address_of(package.key) for package in chosen)]

    def _texts(self) -> Iterator[bytes]:
        """The command, and the scripts and modules that it may run."""
        command = self._bag.spec.command
        yield from command.words
        folders = [command.directory.path, *(source.path for source in self._bag.spec.software.sources)]
        modules = (path for folder in folders for path in source_files(folder) if path.endswith(b".py"))
        named = (path for path in self.implied.needs.named if not is_within(path, self._bag.spec.software.prefix.path))
        for paths in (modules, named):
            yield from map(beginning_of, itertools.islice(paths, _SCRIPTS_SCANNED))

    def _warn_of_left_out(self, packages: Sequence[Package]) -> None:
        if packages:
            largest = max(packages, key=lambda package: package.size_bytes).name
            others = f" and {len(packages) - 1:,} more" * (len(packages) > 1)
            self._warn(
                f"large packages that the bag does not seem to use were not sent ahead ({largest}{others}); "
                f"a task that needs one after this client has ended waits for `bagflow wait {self._bag.id}` here"
            )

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
    return (await bag.session.ask_or_recall(Request(find_sharers=directory))).sharers
