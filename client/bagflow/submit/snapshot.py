"""Makes a snapshot: the listings and small files with which a bag goes on once its client has left."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from bagflow.transport.uploads import Upload
from bagflow_common.files.access import may_be_closed
from bagflow_common.files.disk import HomeDisk, describe, list_names, names_in
from bagflow_common.files.ignoring import IgnoreRules
from bagflow_common.files.paths import is_within
from bagflow_common.software.description import kind_of
from bagflow_proto.limits import BATCH_BYTES, KIB, MIB
from bagflow_proto.v1.bag_pb2 import File, Software
from bagflow_proto.v1.home_pb2 import DirectoryListing, SnapshotIndex, SnapshotPack

SMALL_FILES_BYTES = 64 * MIB
MAX_ENTRIES = 100_000
_LEAST_FILE_BYTES = 2 * KIB  # what a tiny file counts as, since opening it takes time too
_CROWD_ENTRIES = 1000
# Listings of hidden and ignored directories, and of those outside, are seldom needed.
_MAX_MINOR_ENTRIES = 20_000
_MAX_PACKED_BYTES = 256 * MIB  # all packs are in memory at once
# A directory such as /mnt may hold a dead mount, on which a listing hangs.
_TOP_LISTING_TIMEOUT_S = 5.0


@dataclass(slots=True)
class SnapshotNeeds:
    """What a bag's words say about its snapshot. Paths are absolute."""

    directories: dict[bytes, None] = field(default_factory=dict)  # to list first
    files: dict[bytes, None] = field(default_factory=dict)  # to send, even if hidden or large
    named: set[bytes] = field(default_factory=set)  # files that tasks carry already, and hidden paths
    stored: dict[bytes, File] = field(default_factory=dict)  # versions that the mesh keeps for an earlier step

    def list_way_to(self, directory: bytes) -> None:
        while directory not in self.directories and len(self.directories) < MAX_ENTRIES:
            self.directories[directory] = None
            directory = os.path.dirname(directory)

    def send(self, path: bytes) -> None:
        if len(self.files) < MAX_ENTRIES:
            self.files[path] = None

    def note(self, path: bytes) -> None:
        if len(self.named) < MAX_ENTRIES:
            self.named.add(path)


class SnapshotMaker:
    """Lists and packs the files. It leaves out whatever it cannot read, for which a task then asks a live home."""

    def __init__(self, disk: HomeDisk, needs: SnapshotNeeds, room_bytes: int, warn: Callable[[str], None]) -> None:
        self.abandoned = threading.Event()
        self._disk = disk
        self._needs = needs
        self._room_bytes = room_bytes
        self._warn = warn
        named = (*needs.named, *needs.files)
        self._access = disk.access(it for it in named if may_be_closed(it) and not is_within(it, disk.directory))
        self._listings: dict[bytes, DirectoryListing] = {}
        self._entries_left = MAX_ENTRIES
        self._index = SnapshotIndex()
        self._uploads: list[Upload] = []
        self._pack, self._pack_bytes, self._packed_bytes = SnapshotPack(), 0, 0

    def make(self, *, with_directory: bool) -> list[Upload]:
        """The snapshot's blobs, index first. It blocks. Without `with_directory`, only the needs go in."""
        home = self._disk.directory
        self._needs.list_way_to(home)
        self._needs.list_way_to(self._disk.user_home or home)
        inside = [directory for directory in self._needs.directories if is_within(directory, home)]
        for directory in (home, *inside) if with_directory else ():
            self._list(directory, self._entries_left)
        small_files = self._walk() if with_directory else []
        self._list_surroundings()
        stored = self._add_stored()
        for path in self._needs.files:
            if path not in stored:
                self._add(path)
        left_bytes = SMALL_FILES_BYTES
        for _, size_bytes, path in sorted(small_files):
            # A listing describes an empty file.
            if 0 < size_bytes <= left_bytes and path not in self._needs.files and path not in stored:
                left_bytes -= max(self._add(path), _LEAST_FILE_BYTES)
        self._close_pack()
        for path, listing in self._listings.items():
            self._index.directories.add(path=path, listing=listing.SerializeToString())
        return [Upload.of_bytes(self._index.SerializeToString()), *self._uploads]

    def _walk(self) -> list[tuple[int, int, bytes]]:
        """Lists the tree, nearest first, and returns the rank, size and path of each file that may be sent.

        Files that tasks carry already rank last, after files in crowded directories, which are seldom code.
        """
        home = self._disk.directory
        files, caches, minor = [], [], deque[bytes]()
        ahead = deque([(home, IgnoreRules.above(home, self._warn))])
        while ahead:
            directory, rules = ahead.popleft()
            if entries := self._list(directory, self._entries_left):
                rules = rules.within(directory)
            for entry in entries:
                path, is_directory = os.path.join(directory, entry.path), entry.kind == File.KIND_DIRECTORY
                if is_directory and entry.path == b"__pycache__":
                    caches.append(path)
                elif entry.path.startswith(b".") or rules.exclude(path, is_directory=is_directory):
                    minor += [path] * is_directory
                elif is_directory and kind_of(path) != Software.KIND_SYSTEM:
                    minor.append(path)  # an environment may hold passwords, and its packages travel by themselves
                elif is_directory:
                    ahead.append((path, rules))
                elif entry.kind == File.KIND_REGULAR:
                    rank = 2 * (path in self._needs.named) + (len(entries) > _CROWD_ENTRIES)
                    files.append((rank, entry.size_bytes, path))
        # Python opens a module's compiled form first, so that is sent whenever its source may be.
        sources = {path for _, _, path in files}
        for cache in caches:
            for entry in self._list(cache, self._entries_left):
                if os.path.join(os.path.dirname(cache), entry.path.partition(b".")[0] + b".py") in sources:
                    files.append((0, entry.size_bytes, os.path.join(cache, entry.path)))
        self._entries_left = min(self._entries_left, _MAX_MINOR_ENTRIES)
        while minor:
            entries = self._list(directory := minor.popleft(), self._entries_left)
            minor += (os.path.join(directory, it.path) for it in entries if it.kind == File.KIND_DIRECTORY)
        return files

    def _list_surroundings(self) -> None:
        """List the directories outside the bag's, including the top ones, in which programs look unasked."""
        self._entries_left = MAX_ENTRIES
        home, ways = self._disk.directory, dict[bytes, list[bytes]]()
        for directory in self._needs.directories:
            parent, name = os.path.split(directory)
            ways.setdefault(parent, []).extend([name] * bool(name))
            if not is_within(directory, home) and self._access.shows(directory):
                self._list(directory, _MAX_MINOR_ENTRIES if is_within(home, directory) else self._entries_left)
        self._list_settings()
        tops = [b"/" + entry.path for entry in self._list(b"/", 0) if entry.kind == File.KIND_DIRECTORY]
        self._list_with_timeout([top for top in tops if top not in self._listings])
        for directory, names in ways.items():
            if directory not in self._listings and names and not self.abandoned.is_set():
                with contextlib.suppress(OSError):
                    self._listings[directory] = list_names(directory, names, self._access, is_whole=False)

    def _list_settings(self) -> None:
        """Many programs probe the user's hidden directories for settings that are not there."""
        self._entries_left = min(self._entries_left, _MAX_MINOR_ENTRIES)
        home = self._disk.user_home
        for parent, start in ((home, b"."), (home + b"/.config", b"")):
            for entry in self._listings[parent].entries if parent in self._listings else ():
                if entry.kind == File.KIND_DIRECTORY and entry.path.startswith(start):
                    self._list(os.path.join(parent, entry.path), _CROWD_ENTRIES)

    def _list_with_timeout(self, directories: Iterable[bytes]) -> None:
        found: dict[bytes, DirectoryListing] = {}

        def list_one(directory: bytes) -> None:
            with contextlib.suppress(OSError):
                if (names := names_in(directory, _MAX_MINOR_ENTRIES)) is not None:
                    found[directory] = list_names(directory, names, self._access, is_whole=True)

        threads = [threading.Thread(target=list_one, args=[directory], daemon=True) for directory in directories]
        deadline = time.monotonic() + _TOP_LISTING_TIMEOUT_S
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(deadline - time.monotonic())
        self._listings |= found.copy()

    def _list(self, directory: bytes, limit: int) -> list[File]:
        """List a directory for the snapshot, unless it has more than `limit` entries."""
        if directory not in self._listings and self._entries_left > 0 and not self.abandoned.is_set():
            with contextlib.suppress(OSError):
                if (names := names_in(directory, limit)) is None:
                    self._entries_left -= limit // 8  # counting costs time too
                else:
                    self._listings[directory] = list_names(directory, names, self._access, is_whole=True)
                    self._entries_left -= len(names) + 1
        return list(self._listings[directory].entries) if directory in self._listings else []

    def _add_stored(self) -> set[bytes]:
        """Name the files that need not be sent, and return their paths."""
        paths = set()
        for path, file in self._needs.stored.items():
            with contextlib.suppress(OSError):
                here = describe(File(path=path, blob=file.blob, digest=file.digest), os.lstat(path))
                if (here.kind, here.size_bytes, here.mtime_ns) == (file.kind, file.size_bytes, file.mtime_ns):
                    self._index.files.append(here)
                    paths.add(path)
        return paths

    def _add(self, path: bytes) -> int:
        """Add a file to the snapshot, and return its size, or 0 if it is left out."""
        try:
            if self.abandoned.is_set() or os.lstat(path).st_size > self._room_bytes:
                return 0
            file = self._disk.read(path)
        except OSError:
            return 0
        if file.HasField("blob"):
            self._index.files.append(file)
            self._uploads.append(Upload(file.blob, path=path))
        elif self._packed_bytes < _MAX_PACKED_BYTES:
            self._pack.files.append(file)
            self._pack_bytes += file.size_bytes + len(path)
            if self._pack_bytes >= BATCH_BYTES:
                self._close_pack()
        self._room_bytes -= file.size_bytes
        return file.size_bytes

    def _close_pack(self) -> None:
        if self._pack.files:
            self._uploads.append(Upload.of_bytes(self._pack.SerializeToString()))
            self._index.packs.add(blob=self._uploads[-1].blob, paths=[file.path for file in self._pack.files])
            self._packed_bytes += self._pack_bytes
            self._pack, self._pack_bytes = SnapshotPack(), 0
