"""The content store: files named by their SHA-256.

A file has its final name only once it is whole, verified and on disk. Its modification time
says when it was last used, and its sticky bit that it may stay as a cache.
The large values of calls are the exception: they have random names, and are neither hashed nor flushed.
Methods that move bytes block, and may be called from any thread.
"""

import contextlib
import hashlib
import logging
import os
import shutil
import stat
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from bagflow_agent.storage import uncached
from bagflow_agent.storage.uncached import UNCACHED_FROM_BYTES
from bagflow_common.calls.values import is_value, new_name
from bagflow_proto.v1.bag_pb2 import Blob

log = logging.getLogger(__name__)

DIGEST_BYTES = hashlib.sha256().digest_size
_UNCACHED_READINGS = 3


class WrongContent(OSError):
    """Bytes do not match the digest under which they came."""


class StoredBlob(NamedTuple):
    """A blob in the store. These sort with the least recently used first."""

    used_unix_s: float
    digest: bytes
    size_bytes: int


class BlobStore:
    """The directory of blobs. It notes what comes and goes, for the collector and the node."""

    def __init__(self, root: Path, *, disposable: bool = False) -> None:
        """A disposable store need not outlive a crash of the machine, so it never waits for the disk."""
        self.root = root
        self._is_disposable = disposable
        self._partial_dir = root / "partial"
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._partial_dir.mkdir(mode=0o700, exist_ok=True)
        # The blobs that were made here, which are not worth caching. The collector drains this.
        self.produced: deque[bytes] = deque()
        # Each blob that came, with its size, or went, with None. The driver drains it.
        self.changes: deque[tuple[bytes, int | None]] = deque()
        self.values: dict[bytes, int] = {}  # the size of each; other threads change it
        self._read_bytes: Counter[bytes] = Counter()  # of each large blob
        self._lock = threading.Lock()  # keeps a use from slipping between a deletion's check and its act

    def path(self, digest: bytes) -> Path:
        return self.root / digest.hex()

    def has(self, digest: bytes) -> bool:
        # Here and in `use`, building a Path would cost more than the system call.
        return len(digest) == DIGEST_BYTES and os.access(f"{self.root}/{digest.hex()}", os.F_OK)

    def use(self, digest: bytes) -> bool:
        """Like `has`, and marks the blob as just used."""
        with self._lock:
            if found := self.has(digest):
                _mark_used(f"{self.root}/{digest.hex()}")
        return found

    def allow_caching(self, digest: bytes) -> None:
        """The mark is on the file, so it outlives the agent. Where it cannot be set, the blob is not cached."""
        with contextlib.suppress(OSError):
            os.chmod(f"{self.root}/{digest.hex()}", stat.S_ISVTX | stat.S_IRUSR)

    def uncacheable(self, digests: Iterable[bytes]) -> list[bytes]:
        """The blobs that are here, and were not marked by `allow_caching`."""
        found = []
        for digest in digests:
            with contextlib.suppress(FileNotFoundError):
                if not os.stat(f"{self.root}/{digest.hex()}").st_mode & stat.S_ISVTX:
                    found.append(digest)
        return found

    def adopt(self, file: Path) -> Blob:
        """Move a file into the store."""
        if file.is_symlink() or file.stat().st_nlink > 1 or file.stat().st_dev != self.root.stat().st_dev:
            # A copy is stored, since the file could still be changed under its other names.
            with self._scratch() as copy:
                shutil.copyfile(file, copy)
                blob = self.adopt(copy)
            file.unlink()
            return blob
        file.chmod(0o400)
        with file.open("rb") as source:
            blob = Blob(digest=hashlib.file_digest(source, "sha256").digest(), size_bytes=source.tell())
        self.install(file, blob.digest)
        self.produced.append(blob.digest)
        return blob

    def adopt_value(self, file: Path, bag: str) -> Blob:
        """Move a value's file into the store. This moves no bytes, unless the file is on another disk."""
        blob = Blob(digest=new_name(bag), size_bytes=file.stat().st_size)
        shutil.move(file, self.path(blob.digest))
        self.values[blob.digest] = blob.size_bytes
        self.changes.append((blob.digest, blob.size_bytes))
        return blob

    def put(self, data: bytes) -> Blob:
        blob = Blob(digest=hashlib.sha256(data).digest(), size_bytes=len(data))
        if not self.use(blob.digest):
            with self._scratch() as file:
                file.write_bytes(data)
                self.install(file, blob.digest)
        self.produced.append(blob.digest)
        return blob

    def install(self, verified: Path, digest: bytes) -> None:
        verified.chmod(0o400)
        size_bytes = verified.stat().st_size
        if not is_value(digest):
            self._sync(verified)
        with self._lock:
            _mark_used(verified)
            self.changes.append((digest, size_bytes))
            verified.replace(self.path(digest))
        if is_value(digest):
            self.values[digest] = size_bytes
        else:
            self._sync(self.root)

    def read(self, blob: Blob, offset: int, size_bytes: int) -> bytes:
        """Part of a blob, also of one that is still arriving."""
        digest = blob.digest
        for path in (self.path(digest), self.partial_path(digest), self.path(digest)):  # it may be renamed meanwhile
            with contextlib.suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
                if self._reads_uncached(blob, size_bytes):
                    return uncached.read(file.fileno(), offset, size_bytes)
                return os.pread(file.fileno(), size_bytes, offset)
        raise FileNotFoundError(f"no blob {digest.hex()}")

    def copy(self, blob: Blob, target: bytes | Path) -> None:
        """Give a task a file of its own: through a link, it could change the store."""
        if self._reads_uncached(blob, blob.size_bytes):
            uncached.copy(self.path(blob.digest), target)
        else:
            shutil.copyfile(self.path(blob.digest), target)

    def is_uncached(self, blob: Blob) -> bool:
        return blob.size_bytes >= UNCACHED_FROM_BYTES and not (self._is_disposable or is_value(blob.digest))

    def _reads_uncached(self, blob: Blob, size_bytes: int) -> bool:
        if not self.is_uncached(blob):
            return False
        self._read_bytes[blob.digest] += size_bytes
        return self._read_bytes[blob.digest] <= _UNCACHED_READINGS * blob.size_bytes

    def delete(self, digests: Iterable[bytes], unused_since_unix_s: float) -> None:
        for digest in digests:
            doomed = self._partial_dir / f"{digest.hex()}.deleted"  # freeing a large file is too slow for the lock
            with contextlib.suppress(FileNotFoundError):
                with self._lock:
                    # A time in the future is from before the clock was set back.
                    if not unused_since_unix_s <= self.path(digest).stat().st_mtime <= time.time():
                        self.path(digest).replace(doomed)
                        self.changes.append((digest, None))
                        self.values.pop(digest, None)
                        del self._read_bytes[digest]
                doomed.unlink()

    def delete_if_damaged(self, digest: bytes) -> None:
        if self.has(digest) and not is_value(digest):
            with contextlib.suppress(FileNotFoundError), self.path(digest).open("rb") as file:
                if hashlib.file_digest(file, "sha256").digest() != digest:
                    log.warning("%s is damaged, and was deleted", file.name)
                    self.path(digest).unlink()
                    self.changes.append((digest, None))

    def take_stock(self) -> list[bytes]:
        """Add the blobs that an earlier agent left to `changes`, oldest first. Returns their digests."""
        left = sorted(self.listing(), reverse=True)
        self.changes.extendleft((blob.digest, blob.size_bytes) for blob in left)
        self.values.update({blob.digest: blob.size_bytes for blob in left if is_value(blob.digest)})
        return [blob.digest for blob in left]

    def partial_path(self, digest: bytes) -> Path:
        return self._partial_dir / digest.hex()

    def listing(self) -> Iterator[StoredBlob]:
        for name, status in _files_in(self.root):
            with contextlib.suppress(ValueError):  # somebody else's file
                yield StoredBlob(status.st_mtime, bytes.fromhex(name), status.st_size)

    def drop_partials(self, before_unix_s: float, digests: Iterable[bytes] | None = None) -> None:
        """Delete the unfinished files that were last written before that time: all, or those of these blobs."""
        names = None if digests is None else {digest.hex() for digest in digests}
        for name, status in _files_in(self._partial_dir):
            if status.st_mtime < before_unix_s and (names is None or name in names):
                (self._partial_dir / name).unlink(missing_ok=True)

    def _sync(self, path: Path) -> None:
        if not self._is_disposable:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        descriptor, name = tempfile.mkstemp(dir=self._partial_dir)
        os.close(descriptor)
        try:
            yield Path(name)
        finally:
            Path(name).unlink(missing_ok=True)


class PartialBlob:
    """A blob that is being written in order. It carries on from what an earlier transfer left."""

    def __init__(self, store: BlobStore, blob: Blob) -> None:
        self._store = store
        self.blob = blob
        self._path = store.partial_path(blob.digest)
        with self._path.open("a+b") as file:
            if file.tell() > blob.size_bytes:
                file.truncate(0)
            file.seek(0)
            self._hash = hashlib.file_digest(file, "sha256")
            self.offset = file.tell()

    def write(self, data: bytes) -> None:
        """Add the next bytes. The last of them put the blob in the store."""
        try:
            with self._path.open("ab") as file:
                if file.tell() != self.offset:
                    raise WrongContent(f"the start of blob {self.blob.digest.hex()[:12]} has been tidied away")
                written = uncached.write(file.fileno(), self.offset, data) if self._store.is_uncached(self.blob) else 0
                file.write(data[written:])
            is_hashed = not is_value(self.blob.digest)
            if is_hashed:
                self._hash.update(data)
            self.offset += len(data)
            if self.offset >= self.blob.size_bytes:
                if (is_hashed and self._hash.digest() != self.blob.digest) or self.offset != self.blob.size_bytes:
                    raise WrongContent(f"the content of blob {self.blob.digest.hex()[:12]} does not match its hash")
                self._store.install(self._path, self.blob.digest)
        except OSError:
            # The partial file goes, since on a full disk its room is worth more than resuming.
            self._path.unlink(missing_ok=True)
            self._hash, self.offset = hashlib.sha256(), 0
            raise


def _mark_used(path: Path | str) -> None:
    now = time.time()  # not the file server's clock, nor the kernel's coarse one
    os.utime(path, (now, now))


def _files_in(directory: Path) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(directory) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file():
                    yield entry.name, entry.stat()
