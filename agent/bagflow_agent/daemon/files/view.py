"""One bag's home as this agent sees it: what was sent with the tasks, what is cached, and what must be asked."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

from cachetools import LRUCache

from bagflow_agent.daemon.files.client import HomeClient, SnapshotTest
from bagflow_agent.daemon.files.snapshots import Renewals
from bagflow_agent.execution.mirror.home import Content, Listing, Withheld
from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.background import SingleFlight
from bagflow_common.files.access import may_be_closed
from bagflow_common.files.directories import directory_of
from bagflow_common.files.paths import is_within
from bagflow_common.tasksets import unpack
from bagflow_common.templates.words import PathWords
from bagflow_proto.limits import KIB, MIB
from bagflow_proto.v1.bag_pb2 import BagSpec, File, Task
from bagflow_proto.v1.home_pb2 import AgentNotice, Appends, DirectoryListing, HomeAnswer, HomeQuestion

_CACHE_BYTES = 128 * MIB
_ANSWER_OVERHEAD_BYTES = KIB
_ENTRY_BYTES = 300
# A stale listing is renewed whole only if it has at most so many entries for each task that it will serve.
_ENTRIES_PER_TASK = 256


@dataclass(frozen=True, slots=True)
class _Listed:
    """A listing, with its entries by name."""

    listing: Listing
    by_name: dict[bytes, File]


@dataclass(frozen=True, slots=True)
class _Known:
    """A cached answer, which is fresh enough for the tasks up to number `as_of`."""

    value: _Listed | Content | Withheld
    as_of: int
    size_bytes: int


# The closed paths that a task names, and so may see although other tasks may not.
_ClosedPaths: TypeAlias = tuple[bytes, ...]


class HomeView:
    """The `Home` that this agent's mirrors of one bag use."""

    is_fresh = False

    def __init__(self, spec: BagSpec, client: HomeClient, blobs: BlobStore) -> None:
        self.client = client
        self._snapshot_test: SnapshotTest | None = None
        self._asks_by_name = False
        self._fresh: HomeView | None = None
        self._spec = spec
        self._blobs = blobs
        self._home = directory_of(spec)
        self.directory = self._home.path
        self._is_live = spec.HasField("calls")
        self._words = None if self._is_live else PathWords(spec)
        self._common = self._by_path(spec.command.inputs)
        self._round = 0
        self._cache: LRUCache[Hashable, _Known] = LRUCache(
            _CACHE_BYTES, lambda known: min(_CACHE_BYTES, known.size_bytes + _ANSWER_OVERHEAD_BYTES)
        )
        self._huge: set[bytes] = set()  # directories that are not listed whole
        self._flights = SingleFlight()

    def fresh(self, *, for_one_task: bool) -> "HomeView":
        """A view that starts to look now, and only at the home itself. Without `for_one_task`, tasks share it."""
        if self._fresh and not for_one_task:
            return self._fresh
        view = _FreshView(self._spec, self.client, self._blobs, for_one_task)
        if not for_one_task:
            self._fresh = view
        return view

    async def find(self, task: Task, directory: bytes, name: bytes | None) -> Listing:
        """Like `list`, but given a name it leaves out the others."""
        if name is None:
            return await self.list(task, directory, name)
        self._follow_round(task)
        own = _entries_of(directory, self._sent(task) if self._round == 0 else {}).get(name)
        if own and own.kind == File.KIND_REGULAR:
            return Listing([own], False, task.number, self._fingerprint(task, directory))
        listed = await self._listed(task, directory, name)
        entry = listed.by_name.get(name)
        entry = own if own and not _stands_for(entry, own) else entry
        return replace(listed.listing, entries=[entry] if entry else [], is_whole=False)

    async def list(self, task: Task, directory: bytes, name: bytes | None) -> Listing:
        self._follow_round(task)
        sent = self._sent(task) if self._round == 0 else {}
        own = _entries_of(directory, sent)
        if name in own and own[name].kind == File.KIND_REGULAR and ("list", directory, ()) not in self._cache:
            return Listing([own[name]], False, task.number, self._fingerprint(task, directory))
        listed = await self._listed(task, directory, name)
        differing = {
            base: entry
            for base, entry in own.items()
            if (listed.listing.is_whole or base == name) and not _stands_for(listed.by_name.get(base), entry)
        }
        if not differing:
            return listed.listing
        return replace(listed.listing, entries=[*(listed.by_name | differing).values()])

    async def read(self, task: Task, path: bytes) -> Content:
        self._follow_round(task)
        file = self._sent(task).get(path)
        if file is not None and (self._round == 0 or await self._is_current(task, path, file)):
            if file.HasField("inline"):
                return Content(file, file.inline)
            try:
                return Content(file, await self.client.bring(file.blob))
            except LookupError:
                pass  # the home may still have it
        closed = self._closed_paths(task, path)
        key = "read", path, closed if may_be_closed(path) else ()
        while True:
            content = await self._get(key, task, self._question(task, closed, HomeQuestion(file=path)))
            assert isinstance(content, Content)
            try:
                if content.file.HasField("blob"):  # it may have left the cache since
                    await self.client.bring(content.file.blob)
                return content
            except LookupError:
                self._cache.pop(key, None)

    async def read_version(self, task: Task, path: bytes, is_wanted: Callable[[File], bool]) -> Content:
        """The wanted version if it was sent ahead, and otherwise what the home has now."""
        if (sent := self._sent(task).get(path)) and is_wanted(sent):
            with contextlib.suppress(LookupError):
                return Content(sent, sent.inline if sent.HasField("inline") else await self.client.bring(sent.blob))
        question = self._question(task, self._closed_paths(task, path), HomeQuestion(file=path))
        answer = await self.client.ask(question, lambda answer: is_wanted(answer.file))
        content = (await self._decode(answer, 0)).value
        if isinstance(content, Withheld):
            raise content
        assert isinstance(content, Content)
        return content

    async def appends(self, task: Task, path: bytes) -> Appends:
        question = self._question(task, self._closed_paths(task, path), HomeQuestion(file=path, only_appends=True))
        answer = await self.client.ask(question, self._snapshot_test)
        if answer.HasField("refusal"):
            raise Withheld(answer.refusal.message, answer.refusal.errno)
        return answer.appends

    async def renewals(self, task: Task) -> Renewals:
        self._follow_round(task)
        return await self.client.renewals() if self._round else Renewals({})

    async def repaired(self, task: Task, files: Sequence[File]) -> Sequence[File]:
        """A task's declared inputs, with the new versions that a retry has sent."""
        repaired = (await self.renewals(task)).inputs
        return [repaired.get(file.path, file) for file in files]

    async def ask(self, question: bytes) -> bytes:
        """Ask for something that only the client's memory holds. The answer is neither cached nor written."""
        answer = await self.client.ask(HomeQuestion(opaque=question))
        if answer.HasField("refusal"):
            raise Withheld(answer.refusal.message, answer.refusal.errno)
        return answer.opaque

    async def software(self, task: Task, address: bytes) -> Content:
        self._follow_round(task)
        answer = await self.client.ask(HomeQuestion(file=address))
        if answer.HasField("refusal"):
            raise Withheld(answer.refusal.message)
        return Content(answer.file, self._blobs.path(answer.file.blob.digest))

    def preparing(self, what: str) -> AbstractContextManager[None]:
        return self.client.preparing(what)

    async def tell(self, notice: AgentNotice) -> None:
        await self.client.tell(notice)

    def _follow_round(self, task: Task) -> None:
        if task.round > self._round:
            self._round = task.round
            self._cache.clear()
            self._huge.clear()
            self._fresh = None
            self.client.begin_round(task.round)

    def _by_path(self, inputs: Iterable[File]) -> dict[bytes, File]:
        return {
            os.path.join(self.directory, file.path): file
            for file in inputs
            if file.implied and file.kind != File.KIND_LINK
        }

    def _sent(self, task: Task) -> dict[bytes, File]:
        return self._common | self._by_path(task.inputs) if task.inputs else self._common

    def _fingerprint(self, task: Task, directory: bytes) -> bytes:
        return next((known.fingerprint for known in (self._home, *task.outside) if known.path == directory), b"")

    async def _is_current(self, task: Task, path: bytes, file: File) -> bool:
        directory, name = os.path.split(path)
        return _is_same((await self._listed(task, directory, name)).by_name.get(name), file)

    def _closed_paths(self, task: Task, path: bytes) -> _ClosedPaths:
        if self._words is None or is_within(path, self.directory):
            return ()
        words = (mention.text for mention in self._words.with_environment(task.number, task.values))
        named = [os.path.normpath(os.path.join(self.directory, word)) for word in words]
        named += (*self._sent(task), *(outside.path for outside in task.outside))
        return tuple(
            other
            for other in dict.fromkeys(named)
            if may_be_closed(other)
            and (is_within(other, path) or is_within(path, other))
            and not is_within(other, self.directory)
        )

    def _question(self, task: Task, closed: _ClosedPaths, question: HomeQuestion) -> HomeQuestion:
        if task.outside:
            question.task.outside.extend(task.outside)
        if closed:
            question.task.MergeFrom(Task(number=task.number, values=task.values))
        return question

    async def _listed(self, task: Task, directory: bytes, name: bytes | None) -> _Listed:
        closed = self._closed_paths(task, directory)
        whole, single = ("list", directory, closed), ("name", directory, closed, name)
        question = HomeQuestion(directory=directory, name=name)
        known = self._cache.get(whole)
        if known and known.as_of >= task.number and (isinstance(known.value, _Listed) or name is None):
            key: Hashable = whole
        elif name is None:
            key = whole
        else:
            tasks = await self.submitted(task) - task.number + 1
            is_costly = known is not None and known.size_bytes > tasks * _ENTRIES_PER_TASK * _ENTRY_BYTES
            key, question.only_name = single, is_costly or name == b"." or directory in self._huge or self._asks_by_name
            if not question.only_name:
                # Whoever asks first for a name brings the whole listing, if the directory is not huge.
                first = self._question(task, closed, question)
                await self._flights.join((self._round, "first", whole), lambda: self._learn(single, task, first))
                if (known := self._cache.get(whole)) and known.as_of >= task.number:
                    key = whole if isinstance(known.value, _Listed) else single
                question = HomeQuestion(directory=directory, name=name, only_name=directory in self._huge)
        listed = await self._get(key, task, self._question(task, closed, question))
        assert isinstance(listed, _Listed)
        return listed

    async def _get(self, key: Hashable, task: Task, question: HomeQuestion) -> _Listed | Content:
        known = self._cache.get(key)
        while known is None or known.as_of < task.number:
            known = await self._flights.join((self._round, key), lambda: self._learn(key, task, question))
        if isinstance(known.value, Withheld):
            raise Withheld(str(known.value), known.value.errno)
        return known.value

    async def _learn(self, key: Hashable, task: Task, question: HomeQuestion) -> _Known:
        if (known := self._cache.get(key)) and known.as_of >= task.number:
            return known
        asked_in, submitted = self._round, await self.submitted(task)
        answer = await self.client.ask(question, self._snapshot_test)
        known = await self._decode(answer, max(answer.as_of, submitted))
        if isinstance(known.value, _Listed):
            assert isinstance(key, tuple)
            if known.value.listing.is_whole:
                key = "list", *key[1:3]
            elif not question.only_name:
                self._huge.add(question.directory)
        # A refusal without an error number may be a passing trouble.
        if asked_in == self._round and (answer.refusal.errno or not answer.HasField("refusal")):
            self._cache[key] = known
        return known

    async def submitted(self, task: Task) -> int:
        """An answer holds for the tasks submitted before it was read, since files may be made as values are.

        An Executor sends the number of those tasks with each answer.
        """
        return task.number if self._is_live else await self.client.submitted(task.number)

    async def _decode(self, answer: HomeAnswer, as_of: int) -> _Known:
        if answer.HasField("refusal"):
            return _Known(Withheld(answer.refusal.message, answer.refusal.errno), as_of, 0)
        if answer.HasField("file"):
            file = File.FromString(answer.file.SerializeToString())  # a message keeps alive the frame it came in
            data = self._blobs.path(file.blob.digest) if file.HasField("blob") else file.inline
            return _Known(Content(file, data), as_of, 2 * len(file.inline))
        encoded = answer.listing.inline
        if answer.listing.HasField("blob"):
            encoded = await asyncio.to_thread(self._blobs.path(answer.listing.blob.digest).read_bytes)
        decoded = DirectoryListing.FromString(encoded)
        by_name = {entry.path: entry for entry in decoded.entries}
        applied = cast(Container[int], unpack(answer.applied))
        listing = Listing([*by_name.values()], decoded.is_whole, as_of, decoded.fingerprint, applied)
        return _Known(_Listed(listing, by_name), as_of, _ENTRY_BYTES * len(by_name))


class _FreshView(HomeView):
    """For a task whose ancestors changed the home themselves, after the bag was submitted."""

    is_fresh = True

    def __init__(self, spec: BagSpec, client: HomeClient, blobs: BlobStore, is_for_one_task: bool) -> None:
        super().__init__(spec, client, blobs)
        self._snapshot_test = lambda answer: False
        self._asks_by_name = is_for_one_task

    def _follow_round(self, task: Task) -> None:
        pass  # the bag's own view does, and then makes a new one of these

    def _sent(self, task: Task) -> dict[bytes, File]:
        return {}


def _entries_of(directory: bytes, sent: dict[bytes, File]) -> dict[bytes, File]:
    """What these files prove to be in a directory. They may be newer than its listing."""
    prefix, entries = os.path.join(directory, b""), {}
    for path, file in sent.items():
        if path.startswith(prefix):
            name, slash, _ = path[len(prefix) :].partition(b"/")
            entries[name] = entry = File(path=name, kind=File.KIND_DIRECTORY, mode=0o755, mtime_ns=file.mtime_ns)
            if not slash:
                entry.kind, entry.mode, entry.size_bytes = file.kind, file.mode, file.size_bytes
    return entries


def _stands_for(listed: File | None, entry: File) -> bool:
    if entry.kind == File.KIND_DIRECTORY:
        return listed is not None and listed.kind == entry.kind
    return _is_same(listed, entry)


def _is_same(entry: File | None, file: File) -> bool:
    return entry is not None and all(
        getattr(entry, field) == getattr(file, field) for field in ("kind", "size_bytes", "mtime_ns", "mode")
    )
