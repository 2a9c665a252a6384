"""Answers from what a bag's client sent ahead, for when no home is in reach."""

import asyncio
import contextlib
import functools
import hashlib
import os
import stat
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from bagflow_agent.daemon.net.failures import Failed
from bagflow_agent.daemon.net.locator import Locator
from bagflow_agent.daemon.net.relay import Relay
from bagflow_proto.v1.bag_pb2 import Blob, Data, File
from bagflow_proto.v1.home_pb2 import Appends, DirectoryListing, HomeAnswer, HomeQuestion, SnapshotIndex, SnapshotPack
from bagflow_proto.v1.inheritance_pb2 import Inheritance
from bagflow_proto.v1.relay_pb2 import Question

_PACKS_REMEMBERED = 16


class Renewals(NamedTuple):
    """What a retry has replaced of a bag's description."""

    inputs: dict[bytes, File]  # the declared ones by path, and the links that lead to them by path and a slash
    inheritance: Inheritance | None = None


class SnapshotReader:
    """Reads the snapshot of one round of a bag, which it loads on first use. `bring` fetches a blob."""

    def __init__(
        self, bag: str, relay: Relay, locator: Locator, bring: Callable[[Blob], Awaitable[Path]], round_number: int
    ) -> None:
        self._bag, self._relay, self._locator, self._bring, self._round = bag, relay, locator, bring, round_number
        self._renewals: Renewals | None = None
        self._appends: dict[bytes, Appends] = {}
        self._loading = asyncio.Lock()
        self._is_loaded = False
        self._listings: dict[bytes, bytes] = {}
        self._files: dict[bytes, File] = {}
        self._packs: dict[bytes, Blob] = {}  # by the path of each file in them
        self._unpack = functools.lru_cache(_PACKS_REMEMBERED)(_unpack)
        self._empty_files = functools.lru_cache(_PACKS_REMEMBERED)(self._find_empty_files)

    async def answer(self, question: HomeQuestion) -> HomeAnswer | None:
        """None if the snapshot lacks the path, is out of reach or is not made yet. Raises OSError for a full disk."""
        try:
            async with self._loading:
                if not self._is_loaded:
                    await self._load()
            if not self._is_loaded:
                return None
            if question.only_appends:
                return self._answer_appends(question.file)
            if pack := self._packs.get(question.file):
                return HomeAnswer(file=self._unpack(await self._bring(pack))[question.file])
        except (Failed, LookupError):
            return None
        if question.file:
            directory = os.path.dirname(question.file)
            file = self._files.get(question.file) or self._empty_files(directory).get(question.file)
            return HomeAnswer(file=file) if file else None
        if (encoded := self._listings.get(question.directory)) is None:
            return None
        listing = DirectoryListing.FromString(encoded)
        is_enough = listing.is_whole or question.name in (b".", *(entry.path for entry in listing.entries))
        return HomeAnswer(listing=Data(inline=encoded)) if is_enough else None

    async def renewals(self) -> Renewals | None:
        """None while that cannot be told."""
        async with self._loading:
            if self._renewals is None:
                with contextlib.suppress(Failed, LookupError):
                    await self._load()
        return self._renewals

    def _answer_appends(self, path: bytes) -> HomeAnswer | None:
        if path in self._appends:
            return HomeAnswer(appends=self._appends[path])
        directory, name = os.path.split(path)
        listing = DirectoryListing.FromString(self._listings.get(directory, b""))
        missing = File(kind=File.KIND_MISSING) if listing.is_whole else None
        version = next((entry for entry in listing.entries if entry.path == name), missing)
        is_settled = not any(each.is_unsettled for each in self._appends.values())
        return HomeAnswer(appends=Appends(version=version)) if version and is_settled else None

    def _find_empty_files(self, directory: bytes) -> dict[bytes, File]:
        files = {}
        for entry in DirectoryListing.FromString(self._listings.get(directory, b"")).entries:
            if entry.kind == File.KIND_REGULAR and not entry.size_bytes and entry.mode & stat.S_IRUSR:
                entry.inline, entry.digest = b"", hashlib.sha256().digest()
                files[os.path.join(directory, entry.path)] = entry
        return files

    async def _load(self) -> None:
        bag = self._bag
        finding = await self._locator.at_keeper(
            bag, lambda path: self._relay.ask(path, Question(find_snapshot=bag)), repeat=False
        )
        if finding.snapshot.round < self._round:
            raise LookupError("the retry is not safe yet")
        if not (blobs := finding.snapshot.snapshot):
            self._renewals = Renewals({})
        else:
            stored = await self._bring(blobs[0])
            index = SnapshotIndex.FromString(await asyncio.to_thread(stored.read_bytes))
            self._listings = {directory.path: directory.listing for directory in index.directories}
            self._files = {file.path: file for file in index.files}
            self._packs = {path: pack.blob for pack in index.packs for path in pack.paths}
            self._appends = {each.version.path: each for each in index.appends}
            inheritance = index.inheritance if index.HasField("inheritance") else None
            self._renewals = Renewals({_key(file): file for file in index.repaired}, inheritance)
            self._is_loaded = True


def _key(file: File) -> bytes:
    return file.path + b"/" * (file.kind == File.KIND_LINK)


def _unpack(pack: Path) -> dict[bytes, File]:
    return {file.path: file for file in SnapshotPack.FromString(pack.read_bytes()).files}
