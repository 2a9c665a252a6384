"""The packages that an agent has unpacked, and the folders of the replicas that link to them.

A package has its final name only once it is whole. Nothing waits for the disk: after a reboot, a checksum tells
whether a package survived. Every method blocks, and may be called from any thread.
"""

import contextlib
import errno
import functools
import os
import shutil
import tempfile
import threading
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from bagflow_agent.execution.workspace import remove_tree
from bagflow_common.software.archive import CHUNK_BYTES, LENGTH_BYTES
from bagflow_proto.limits import GIB
from bagflow_proto.v1.bag_pb2 import File
from bagflow_proto.v1.software_pb2 import ArchiveIndex, StoredPackage

MAX_BYTES = 20 * GIB
MAX_SHARE_OF_DISK = 0.1
MAX_REPLICAS = 16  # each holds links, bytecode and the few files that name its prefix
LINKED = b"linked"  # in a replica's folder, with a file named for each stored package that it links to


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class SoftwareCache:
    """Stores each package once, and evicts what no bag has used for longest."""

    def __init__(self, root: Path, limit_bytes: int | None = None) -> None:
        self.root = os.fsencode(os.path.realpath(root))
        self._limit_bytes = limit_bytes
        self._packages = self.root + b"/packages"
        self._replicas = self.root + b"/replicas"
        self._scratch = self.root + b"/scratch"
        self._lock = threading.RLock()
        self._is_open = False
        self._users: Counter[bytes] = Counter()  # of each package's key and each replica's
        self._sizes: dict[bytes, int] = {}

    def retain(self, keys: Iterable[bytes]) -> None:
        """Nothing under these keys is evicted until `stop_retaining` names them. It does not block for long."""
        with self._lock:
            self._users.update(keys)

    def stop_retaining(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            self._users -= Counter(keys)

    def files_of(self, key: bytes) -> bytes:
        return self._folder_of(key) + b"/files"

    def replica_folder(self, key: bytes) -> bytes:
        self._open()
        return self._replicas + b"/" + key.hex().encode()

    def has(self, key: bytes) -> bool:
        """Asking counts as a use, since a client that is told yes does not send the package."""
        try:
            os.utime(self._folder_of(key))
        except OSError:
            return False
        return True

    def use(self, key: bytes) -> ArchiveIndex | None:
        """A package's files. None if it is not here, or was damaged by a crash or edited by a task."""
        folder = self._folder_of(key)
        if not os.path.isdir(folder):
            return None
        with contextlib.suppress(OSError, DecodeError):
            stored = _read_record(folder)
            if _is_intact(folder, stored):
                os.utime(folder)
                return stored.index
        self.discard(folder)
        return None

    def add(self, key: bytes, chunks: Iterable[bytes], size_bytes: int) -> ArchiveIndex:
        """Unpack an archive of about that size. Raises OSError."""
        self.trim(size_bytes)
        with self.scratch() as folder:
            stored = _unpack(_Reader(chunks), folder + b"/files")
            _write_record(folder, stored)
            try:
                os.rename(folder, self._folder_of(key))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
                return _read_record(self._folder_of(key)).index  # another bag was quicker
        return stored.index

    @contextlib.contextmanager
    def scratch(self) -> Iterator[bytes]:
        """An empty folder on the cache's disk."""
        self._open()
        folder = tempfile.mkdtemp(dir=self._scratch)
        try:
            yield folder
        finally:
            remove_tree(folder)

    def discard(self, folder: bytes) -> None:
        """The folder leaves its place in one step, so a crash leaves no part of it there."""
        with self.scratch() as trash, contextlib.suppress(FileNotFoundError):
            os.rename(folder, trash + b"/folder")

    def trim(self, incoming_bytes: int = 0) -> None:
        """Evict until so many more bytes fit within the limit and on the disk, or all that is left is in use."""
        self._open()
        with self.scratch() as trash, self._lock:
            disk = shutil.disk_usage(self.root)
            limit_bytes = self._limit_bytes or min(MAX_BYTES, int(disk.total * MAX_SHARE_OF_DISK))
            packages = _oldest_first(self._packages)
            excess_bytes = incoming_bytes + max(sum(map(self._size_of, packages)) - limit_bytes, -disk.free)
            evicted = []
            for key in packages:
                if excess_bytes > 0 and not self._users[key]:
                    excess_bytes -= self._sizes.pop(key)
                    evicted.append(key.hex().encode())
            # A replica's links would keep an evicted package's bytes on the disk.
            for newer, key in enumerate(reversed(_oldest_first(self._replicas))):
                folder = self.replica_folder(key)
                is_linked = any(os.path.exists(os.path.join(folder, LINKED, name)) for name in evicted)
                if (is_linked or newer >= MAX_REPLICAS) and not self._users[key]:
                    os.rename(folder, trash + b"/replica-" + key.hex().encode())
            for name in evicted:
                os.rename(os.path.join(self._packages, name), os.path.join(trash, name))

    def _open(self) -> None:
        with self._lock:
            if not self._is_open:
                remove_tree(self._scratch)
                for folder in (self._packages, self._replicas, self._scratch):
                    os.makedirs(folder, mode=0o700, exist_ok=True)
                self._is_open = True

    def _folder_of(self, key: bytes) -> bytes:
        return self._packages + b"/" + key.hex().encode()

    def _size_of(self, key: bytes) -> int:
        if key not in self._sizes:
            self._sizes[key] = 0
            with contextlib.suppress(OSError, DecodeError):
                self._sizes[key] = sum(file.size_bytes for file in _read_record(self._folder_of(key)).index.files)
        return self._sizes[key]


def chunks_of(path: bytes | Path) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        yield from iter(functools.partial(file.read, CHUNK_BYTES), b"")


class _Reader:
    """Cuts a stream of chunks at other places."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._rest = memoryview(b"")

    def take(self, size_bytes: int) -> Iterator[memoryview]:
        while size_bytes:
            self._rest = self._rest or memoryview(next(self._chunks, b""))
            if not self._rest:
                raise OSError(errno.EIO, "a package's archive ends early")
            part, self._rest = self._rest[:size_bytes], self._rest[size_bytes:]
            size_bytes -= len(part)
            yield part


def _unpack(reader: _Reader, top: bytes) -> StoredPackage:
    index = ArchiveIndex.FromString(b"".join(reader.take(int.from_bytes(b"".join(reader.take(LENGTH_BYTES))))))
    if any(file.path.startswith(b"/") or b".." in file.path.split(b"/") for file in index.files):
        raise OSError(errno.EINVAL, "a package has a file outside its environment")
    for directory in {b"", *(os.path.dirname(file.path) for file in index.files)}:
        os.makedirs(os.path.join(top, directory), exist_ok=True)
    checksum = 0
    for file in index.files:
        if file.kind == File.KIND_REGULAR:  # links are made only in replicas
            with open(os.open(top + b"/" + file.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, file.mode), "wb") as sink:
                for part in reader.take(file.size_bytes):
                    sink.write(part)
                    checksum = zlib.crc32(part, checksum)
    return StoredPackage(index=index, checksum=checksum, boot=boot_id())


def _is_intact(folder: bytes, stored: StoredPackage) -> bool:
    written_ns = os.stat(folder + b"/record").st_mtime_ns
    is_after_reboot, checksum = stored.boot != boot_id(), 0
    for file in stored.index.files:
        if file.kind == File.KIND_REGULAR:
            status = os.lstat(path := folder + b"/files/" + file.path)
            if status.st_size != file.size_bytes or status.st_mtime_ns > written_ns:
                return False
            for chunk in chunks_of(path) if is_after_reboot else ():
                checksum = zlib.crc32(chunk, checksum)
    if is_after_reboot:
        if checksum != stored.checksum or not stored.boot:
            return False
        stored.boot = boot_id()
        _write_record(folder, stored)
    return True


def _read_record(folder: bytes) -> StoredPackage:
    with open(folder + b"/record", "rb") as file:
        return StoredPackage.FromString(file.read())


def _write_record(folder: bytes, stored: StoredPackage) -> None:
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(stored.SerializeToString())
    os.replace(file.name, folder + b"/record")


def _oldest_first(directory: bytes) -> list[bytes]:
    with os.scandir(directory) as entries:
        dated = sorted((entry.stat().st_mtime_ns, entry.name) for entry in entries if len(entry.name) % 2 == 0)
    return [bytes.fromhex(name.decode()) for _, name in dated if not name.strip(b"0123456789abcdef")]
