"""Answers other agents' questions about a home: from a disk that this agent shares, or through a client."""

import asyncio
import functools
import os
from collections import OrderedDict
from typing import TYPE_CHECKING

from bagflow_agent.daemon.files.clients import Clients
from bagflow_agent.daemon.files.flights import Flights
from bagflow_agent.daemon.files.loans import Loans
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.store.storekeeper import Storekeeper
from bagflow_common.errors import Refused
from bagflow_common.files.directories import directory_fingerprint, shared_directory, shown
from bagflow_common.files.disk import READ_TRIES, HomeDisk, Reading, blob_of, refusal
from bagflow_common.files.paths import is_within
from bagflow_proto.limits import BATCH_BYTES
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, Directory
from bagflow_proto.v1.client_pb2 import PutBlob
from bagflow_proto.v1.home_pb2 import HomeAnswer, HomeQuestion
from bagflow_proto.v1.relay_pb2 import Finding, Question

if TYPE_CHECKING:
    from bagflow_agent.daemon.driver import Driver

_REMEMBERED_BAGS = 64
# For an asker that dies before it has fetched its blob. One that is merely slow finds it cached, or asks again.
_LOAN_S = 600.0


class Host:
    def __init__(self, driver: "Driver", storekeeper: Storekeeper, relay: Relay, clients: Clients) -> None:
        self._driver = driver
        self._storekeeper = storekeeper
        self._clients = clients
        self._answering = 0
        self._loans = Loans(storekeeper.collector, _LOAN_S)
        self._storing = Flights()
        self._disks: OrderedDict[str, HomeDisk] = OrderedDict()
        relay.handlers["find_home"] = self._volunteer
        relay.handlers["ask_home"] = self._answer
        relay.handlers["fetched_from_home"] = self._take_back

    async def _volunteer(self, question: Question) -> Finding | None:
        asked = question.find_home
        return Finding(decisive=True) if self._clients.line_for(asked.bag) or await self._disk_for(asked) else None

    async def _answer(self, question: Question) -> Finding | None:
        asked = question.ask_home
        line = self._clients.line_for(asked.bag)
        # Outside the bag's directory, only the client is sure to see what the user sees.
        disk = await self._disk_for(asked, only_inside=line is not None)
        self._answering += 1
        try:
            answer = await self._read(disk, asked) if disk else await line.ask(asked) if line else None
        finally:
            self._answering -= 1
        if answer is None or (answer.refusal.lacks_room and (self._loans or self._answering)):
            return None  # the asker tries again, by when other files may have made room
        if blob := blob_of(answer):
            self._loans.lend(blob)
            if answer.HasField("file"):
                self._storekeeper.collector.cache([blob])
        return Finding(home_answer=answer)

    async def _take_back(self, question: Question) -> None:
        self._loans.take_back(question.fetched_from_home.digest)

    async def _disk_for(self, question: HomeQuestion, only_inside: bool = False) -> HomeDisk | None:
        """Calls see their home as it is when each is submitted, which only their client can tell."""
        holding = self._driver.node.workload.holdings.get(question.bag)
        path = question.file or question.directory
        if holding is None or not path or not (spec := holding.spec).HasField("command"):
            return None
        if only_inside and not is_within(path, spec.command.directory.path):
            return None
        if not await asyncio.to_thread(_sees_as_at_home, spec, question):
            return None
        if spec.id not in self._disks:
            self._disks[spec.id] = HomeDisk(spec)
            if len(self._disks) > _REMEMBERED_BAGS:
                self._disks.popitem(last=False)
        return self._disks[spec.id]

    async def _read(self, disk: HomeDisk, question: HomeQuestion) -> HomeAnswer:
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
                cause = f"agent {self._driver.node.me.name}: {error}"
                return refusal(f"cannot send {shown(question.file or question.directory)}: {cause}", lacks_room=True)
        return refusal(f"{shown(question.file)} keeps changing on the submitter's machine")

    async def _store(self, blob: Blob, reading: Reading) -> bool:
        transfers = self._storekeeper.transfers
        with self._storekeeper.collector.pinned([blob]):
            offset = await transfers.put(PutBlob(blob=blob))
            while offset < blob.size_bytes:
                if not (data := await asyncio.to_thread(_part, reading, offset, blob.size_bytes)):
                    return False
                offset = await transfers.put(PutBlob(blob=blob, offset=offset, data=data))
        return True


def _part(reading: Reading, offset: int, end: int) -> bytes:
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
    if directory.kind != Directory.KIND_SUBMITTERS or shared_directory(directory) is None:
        return False
    if is_within(path, directory.path):
        return True
    if around := [outside for outside in question.task.outside if is_within(path, outside.path)]:
        return all(shared_directory(outside) is not None for outside in around)
    try:
        is_submitters_machine = b" local " in directory.fingerprint and (
            directory_fingerprint(directory.path) == directory.fingerprint
        )
        return is_submitters_machine or os.lstat(path).st_dev == os.stat(directory.path).st_dev
    except (OSError, ValueError):
        return False
