"""Answers other agents' questions about a home: from a disk that this agent shares, or through a client."""

import asyncio
import functools
import os

from cachetools import LRUCache

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.files.pins import TimedPins
from bagflow_agent.daemon.files.sessions import HomeSessions
from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_agent.daemon.store.transfers import Transfers
from bagflow_common.background import SingleFlight
from bagflow_common.errors import Refused
from bagflow_common.files.directories import directory_fingerprint, is_shared
from bagflow_common.files.disk import READ_TRIES, DiskAnswer, HomeDisk, blob_of, refusal
from bagflow_common.files.inherited.homes import serves_files
from bagflow_common.files.paths import is_within, shown
from bagflow_common.software.addresses import is_software_address
from bagflow_proto.limits import BATCH_BYTES
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob
from bagflow_proto.v1.client_pb2 import PutBlob
from bagflow_proto.v1.home_pb2 import HomeAnswer, HomeQuestion
from bagflow_proto.v1.relay_pb2 import Finding, Question

_REMEMBERED_BAGS = 64
# A pin ends in case the asker dies before fetching its blob. A slow asker finds the blob cached, or asks again.
_PIN_S = 600.0


class HomeServer:
    """The answering end of `HomeClient`. It keeps an answer's blob until the asker has fetched it."""

    def __init__(self, node: Node, transfers: Transfers, collector: BlobCollector, sessions: HomeSessions) -> None:
        self._node, self._transfers, self._collector, self._sessions = node, transfers, collector, sessions
        self._answering = 0
        self._pins = TimedPins(collector, _PIN_S)
        self._storing = SingleFlight()
        self._disks: LRUCache[str, HomeDisk] = LRUCache(_REMEMBERED_BAGS)

    async def answer_find_home(self, question: Question) -> Finding | None:
        asked = question.find_home
        return Finding(decisive=True) if self._sessions.serving(asked.bag) or await self._disk_for(asked) else None

    async def answer_ask_home(self, question: Question) -> Finding | None:
        asked = question.ask_home
        session = self._sessions.serving(asked.bag)
        # Outside the bag's directory, only the client is sure to see what the user sees.
        disk = await self._disk_for(asked, only_inside=session is not None)
        self._answering += 1
        try:
            answer = await self._read(disk, asked) if disk else await session.ask(asked) if session else None
        finally:
            self._answering -= 1
        if answer is None or (answer.refusal.lacks_room and (self._pins or self._answering)):
            return None  # the asker tries again, by when other files may have made room
        if blob := blob_of(answer):
            self._pins.add(blob)
            if answer.HasField("file"):
                self._collector.cache([blob])
        return Finding(home_answer=answer)

    async def unpin(self, question: Question) -> None:
        self._pins.remove(question.fetched_from_home.digest)

    async def _disk_for(self, question: HomeQuestion, only_inside: bool = False) -> HomeDisk | None:
        """Calls see their home as it is when each is submitted, which only their client can tell."""
        spec, path = self._node.spec_of(question.bag), question.file or question.directory
        if spec is None or not path or not spec.HasField("command") or is_software_address(path):
            return None
        if only_inside and not is_within(path, spec.command.directory.path):
            return None
        if not await asyncio.to_thread(_sees_as_at_home, spec, question):
            return None
        if spec.id not in self._disks:
            self._disks[spec.id] = HomeDisk(spec)
        return self._disks[spec.id]

    async def _read(self, disk: HomeDisk, question: HomeQuestion) -> HomeAnswer:
        if question.only_appends and (spec := self._node.spec_of(question.bag)):
            from bagflow_common.files.inherited.journals import answer_appends

            return await asyncio.to_thread(answer_appends, disk, spec.inheritance, question)
        for _ in range(READ_TRIES):
            reading = await asyncio.to_thread(disk.answer, question)
            if (blob := reading.blob) is None:
                return reading.answer
            try:
                if await self._storing.join(blob.digest, functools.partial(self._store, blob, reading)):
                    return reading.answer
            except Refused:
                pass  # the file changed after it was hashed
            except OSError as error:
                cause = f"agent {self._node.me.name}: {error}"
                return refusal(f"cannot send {shown(question.file or question.directory)}: {cause}", lacks_room=True)
        return refusal(f"{shown(question.file)} keeps changing on the submitter's machine")

    async def _store(self, blob: Blob, reading: DiskAnswer) -> bool:
        with self._collector.pinned([blob]):
            offset = await self._transfers.put(PutBlob(blob=blob))
            while offset < blob.size_bytes:
                if not (data := await asyncio.to_thread(_part, reading, offset, blob.size_bytes)):
                    return False
                offset = await self._transfers.put(PutBlob(blob=blob, offset=offset, data=data))
        return True


def _part(reading: DiskAnswer, offset: int, end: int) -> bytes:
    size_bytes = min(BATCH_BYTES, end - offset)
    if reading.content is not None:
        return reading.content[offset : offset + size_bytes]
    try:
        with open(reading.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size_bytes, offset)
    except OSError:
        return b""


def _sees_as_at_home(spec: BagSpec, question: HomeQuestion) -> bool:
    """An agent may share the bag's directory and yet have a /tmp or /scratch of its own."""
    directory, path = spec.command.directory, question.file or question.directory
    if not (serves_files(spec) and is_shared(directory.path, directory.fingerprint)):
        return False
    if question.only_appends and not is_shared(spec.inheritance.journals, spec.inheritance.journals_fingerprint):
        return False
    if is_within(path, directory.path):
        return True
    if around := [outside for outside in question.task.outside if is_within(path, outside.path)]:
        return all(is_shared(outside.path, outside.fingerprint) for outside in around)
    try:
        is_submitters_machine = b" local " in directory.fingerprint and (
            directory_fingerprint(directory.path) == directory.fingerprint
        )
        return is_submitters_machine or os.lstat(path).st_dev == os.stat(directory.path).st_dev
    except (OSError, ValueError):
        return False
