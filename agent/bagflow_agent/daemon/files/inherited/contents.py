"""Puts an inherited file together, from the ancestors' results and from what the home has."""

import asyncio
import contextlib
import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from bagflow_agent.daemon.files.client import HomeClient, growing_pauses_s
from bagflow_agent.daemon.files.inherited.rows import AncestorRows
from bagflow_agent.execution.mirror.home import Content, Withheld
from bagflow_agent.storage.blobs import DIGEST_BYTES, BlobStore
from bagflow_common.files.disk import READ_TRIES
from bagflow_common.files.inherited.entries import (
    MISSING,
    REGULAR,
    Composition,
    Entry,
    HomeFile,
    JournalsNeeded,
    Piece,
    Version,
)
from bagflow_common.files.inherited.overlay import stored_files
from bagflow_common.files.paths import shown
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import Blob

_JOINED_IN_MEMORY_BYTES = MIB


class HomeFiles(Protocol):
    """One task's home, without its ancestors' changes."""

    async def version(self, path: bytes, *, is_fresh: bool) -> Version:
        """With `is_fresh`, only the home itself may answer."""

    async def appends(self, path: bytes, *, is_fresh: bool) -> HomeFile: ...

    async def read(self, path: bytes, version: Version) -> Content:
        """That version if it is at hand, and otherwise the one that the home has now."""


class Composer:
    """Finds the versions and contents of one bag's inherited files. Raises Withheld and OSError."""

    def __init__(self, client: HomeClient, rows: AncestorRows, blobs: BlobStore) -> None:
        self._client = client
        self._rows = rows
        self._blobs = blobs

    async def version(self, home: HomeFiles, path: bytes, entry: Entry) -> Version:
        if entry.clash:  # the task fails when it opens the file, which it would not have to ask for if it were empty
            return Version(REGULAR, entry.version.mode or 0o644, entry.version.size_bytes or 1, entry.version.mtime_ns)
        return (
            (await self._compose(home, path, entry, entry.is_in_place)).version if entry.needs_home else entry.version
        )

    async def read(self, home: HomeFiles, path: bytes, entry: Entry) -> Content:
        if entry.clash:
            raise Withheld(entry.clash)
        if entry.is_in_place and len(entry.places) == 1 and not entry.appends:
            return await home.read(entry.places[0].path, entry.version if entry.is_exact else Version())
        for tries in range(READ_TRIES):
            version, start, pieces = await self._compose(home, path, entry, entry.is_in_place or tries > 0)
            parts: list[bytes | Path] = []
            if start and start.version.size_bytes:
                try:
                    content = await home.read(start.path, start.version)
                except Withheld as refusal:
                    if refusal.errno and tries + 1 < READ_TRIES:  # the client may just have renamed it
                        continue
                    raise
                # A file that others append to may never hold still.
                has_grown = bool(entry.appends) and content.file.size_bytes > start.version.size_bytes
                if not (Version.of(content.file).is_same(start.version) or (has_grown and tries > 0)):
                    continue
                if not (pieces or has_grown):
                    return _content(path, version, content.file.digest, content.data)
                parts.append(content.data)
            elif len(pieces) == 1:
                return _content(path, version, pieces[0].digest, await self._bring(path, pieces[0]))
            sizes = [start.version.size_bytes] if start and parts else []
            parts += [await self._bring(path, piece) for piece in pieces]
            return await self._join(path, version, parts, sizes + [piece.size_bytes for piece in pieces])
        raise Withheld(f"{shown(path)} keeps changing on the submitter's machine")

    async def _compose(self, home: HomeFiles, path: bytes, entry: Entry, is_fresh: bool) -> Composition:
        paths = dict.fromkeys(place.path for place in entry.places)
        found = {each: HomeFile(await home.version(each, is_fresh=is_fresh)) for each in paths}
        try:
            composition = entry.compose(found)
        except JournalsNeeded:
            composition = entry.compose({each: await home.appends(each, is_fresh=is_fresh) for each in paths})
        if composition is None and not is_fresh:
            return await self._compose(home, path, entry, True)
        if composition is None:
            origin = entry.places[0].path
            fate = "is gone" if found[origin].version.kind == MISSING else "has changed"
            raise Withheld(f"an earlier step took {shown(path)} from {shown(origin)}, which {fate} since")
        return composition

    async def _bring(self, path: bytes, piece: Piece) -> bytes | Path:
        if piece.inline is not None:
            return piece.inline
        pauses_s = growing_pauses_s()
        with contextlib.ExitStack() as stack:
            while piece.is_blob:
                with contextlib.suppress(LookupError):
                    return await self._client.bring(
                        Blob(digest=piece.digest, size_bytes=piece.size_bytes), bag=piece.bag
                    )
                stored = stored_files(await self._rows.anew(piece.bag, piece.task))
                if not any(file.blob.digest == piece.digest for file in stored):
                    break
                stack.enter_context(self._client.awaiting(path))
                await asyncio.sleep(next(pauses_s))
        for file in stored_files(await self._rows.one(piece.bag, piece.task)):
            if file.HasField("inline") and hashlib.sha256(file.inline).digest() == piece.digest:
                return file.inline
        raise Withheld(f"the result that holds {shown(path)} has been replaced by another run's")

    async def _join(self, path: bytes, version: Version, parts: list[bytes | Path], sizes: list[int]) -> Content:
        if version.size_bytes <= _JOINED_IN_MEMORY_BYTES and all(isinstance(part, bytes) for part in parts):
            data = b"".join(part[:size] for part, size in zip(parts, sizes, strict=True) if isinstance(part, bytes))
            return _content(path, version, hashlib.sha256(data).digest(), data)
        blob = await asyncio.to_thread(self._store, parts, sizes)
        return _content(path, version, blob.digest, await self._client.bring(blob))

    def _store(self, parts: Sequence[bytes | Path], sizes: Sequence[int]) -> Blob:
        joined = self._blobs.partial_path(os.urandom(DIGEST_BYTES))
        try:
            with joined.open("xb") as target:
                for part, size_bytes in zip(parts, sizes, strict=True):
                    end = target.tell() + size_bytes
                    if isinstance(part, bytes):
                        target.write(part)
                    else:
                        with part.open("rb") as source:
                            shutil.copyfileobj(source, target)
                    if target.tell() > end:
                        target.truncate(target.seek(end))
            return self._blobs.adopt(joined)
        finally:
            joined.unlink(missing_ok=True)


def _content(path: bytes, version: Version, digest: bytes, data: bytes | Path) -> Content:
    file = version.as_file(path)
    file.digest = digest
    return Content(file, data)
