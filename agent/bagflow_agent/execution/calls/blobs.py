"""The blobs of a bag's calls, decrypted once for all of an agent's workers."""

import asyncio
import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bagflow_agent.execution.workspace import remove_tree
from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.calls.encryption import Cipher
from bagflow_common.calls.frames import BytesOrFile
from bagflow_proto.limits import MAX_INLINE_BYTES, MIB
from bagflow_proto.v1.bag_pb2 import Blob

# The limit for blobs that no batch uses. The last batch's blobs do not count.
_MAX_SPARE_BYTES = 128 * MIB


@dataclass(slots=True)
class _Opened:
    """A blob that is decrypted or about to be, and how many batches use it."""

    size_bytes: int
    users: int = 0
    content: BytesOrFile | None = None  # a large blob is a file, which workers map and so share


class DecryptedBlobs:
    """Keeps the blobs that batches use, and the most recent of the others."""

    def __init__(self, blobs: BlobStore, work_dir: Path) -> None:
        self._blobs = blobs
        self._work_dir = work_dir
        self._folder: Path | None = None
        self._opened: dict[bytes, _Opened] = {}  # the least recently used comes first
        self._openings: dict[bytes, asyncio.Task[None]] = {}
        self._opened_bytes = 0

    @contextlib.contextmanager
    def held(self, blobs: Iterable[Blob]) -> Iterator[None]:
        wanted = {blob.digest: self._take(blob) for blob in blobs}
        self._opened |= wanted
        for opened in wanted.values():
            opened.users += 1
        try:
            yield
        finally:
            if self._opened_bytes > _MAX_SPARE_BYTES:
                self._trim()
            for opened in wanted.values():
                opened.users -= 1

    def unopened(self, blobs: Iterable[Blob]) -> list[Blob]:
        return [blob for blob in blobs if self._opened[blob.digest].content is None]

    async def open(self, blob: Blob, cipher: Cipher) -> None:
        """The blob must be `held`, and in the content store. Raises OSError."""
        if self._opened[blob.digest].content is None:
            if blob.digest not in self._openings:
                self._openings[blob.digest] = asyncio.create_task(self._decrypt(blob.digest, cipher))
            await asyncio.shield(self._openings[blob.digest])

    def contents(self, blobs: Iterable[Blob]) -> dict[str, BytesOrFile]:
        return {blob.digest.hex(): self._opened[blob.digest].content or b"" for blob in blobs}

    async def close(self) -> None:
        await asyncio.gather(*self._openings.values(), return_exceptions=True)
        self._opened.clear()
        if self._folder is not None:
            await asyncio.to_thread(remove_tree, self._folder)

    def _take(self, blob: Blob) -> _Opened:
        if blob.digest in self._opened:
            return self._opened.pop(blob.digest)
        self._opened_bytes += blob.size_bytes
        return _Opened(blob.size_bytes)

    async def _decrypt(self, digest: bytes, cipher: Cipher) -> None:
        opened, source = self._opened[digest], self._blobs.path(digest)
        try:
            if opened.size_bytes <= MAX_INLINE_BYTES:
                opened.content = cipher.decrypt(await asyncio.to_thread(source.read_bytes))
                return
            self._folder = self._folder or Path(tempfile.mkdtemp(prefix="arguments-", dir=self._work_dir))
            target = self._folder / digest.hex()
            try:
                await asyncio.to_thread(cipher.decrypt_file, source, target)
            except Exception:
                target.unlink(missing_ok=True)
                raise
            opened.content = str(target)
        finally:
            del self._openings[digest]

    def _trim(self) -> None:
        spare = {key: each for key, each in self._opened.items() if not each.users and key not in self._openings}
        excess_bytes = sum(opened.size_bytes for opened in spare.values()) - _MAX_SPARE_BYTES
        for digest, opened in spare.items():
            if excess_bytes <= 0:
                return
            excess_bytes -= opened.size_bytes
            self._opened_bytes -= opened.size_bytes
            del self._opened[digest]
            if isinstance(opened.content, str):
                Path(opened.content).unlink(missing_ok=True)
