"""Makes a footprint of the calls of one task outside a mirror. A private directory is left out, as the agent's own.

The recorder hears of a system call before the kernel performs it, and never learns the outcome. So the recorder notes
what is at a path when the task first touches it, and compares that with what is there in the end.
"""

import contextlib
import functools
import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass

from bagflow_agent.execution.footprints.messages import Fields
from bagflow_common.files.digests import MAX_DIGESTED_BYTES, file_digest, tail_digest
from bagflow_common.files.imports import ImportListings, is_installed, module_name
from bagflow_common.files.paths import is_system
from bagflow_common.software.addresses import CACHE_NAME

_VIRTUAL = (b"/proc/", b"/sys/", b"/dev/")
# The system directories in which users keep programs or data of their own.
_RECORDED_SYSTEM = (b"/dev/shm/", b"/usr/local/", b"/cvmfs/", b"/var/backups/", b"/var/mail/", b"/var/spool/")
_CACHE = re.compile(rb"/(?:__pycache__|\.cache|hsperfdata_[^/]*)(?:/|\Z)")
_SHELLS = (b"/bash", b"/sh")
_KINDS = {stat.S_IFREG: "KIND_REGULAR", stat.S_IFDIR: "KIND_DIRECTORY"}
_DIGESTS_REMEMBERED = 4096
# No file has this time. It marks a file that changed under the task, which may have seen either version.
_UNSTEADY_NS = -1


@dataclass(slots=True)
class _Use:
    """What one task did with one path."""

    before: os.stat_result | None
    digest: bytes = b""
    is_inspected: bool = False  # its size or time may have counted, and not just its existence
    is_read: bool = False
    names: list[bytes] | None = None  # of a directory that was listed
    is_appended: bool = False
    is_rewritten: bool = False
    is_replaced: bool = False  # the name itself, and not what a link of that name leads to
    origin: bytes = b""  # of a directory that came here with files that the task did not touch


class FootprintRecorder:
    """Collects one task's accesses to the user's files. Paths are absolute, and may lead through links."""

    def __init__(self, directory: bytes, work_dir: bytes, python_path: Iterable[bytes]) -> None:
        self.has_written = False  # or may have
        # A result notes a replica's packages as a whole.
        software = os.path.realpath(os.path.join(os.path.dirname(work_dir), CACHE_NAME.encode()))
        self._agents_dirs = os.path.join(work_dir, b""), software + b"/"
        self._directory = directory
        self._inside = os.path.join(directory, b"")
        self._uses: dict[bytes, _Use] = {}
        self._links: dict[bytes, bytes] = {}
        self._real_folder = functools.cache(os.path.realpath)
        self._imports = ImportListings(os.path.normpath(os.path.join(directory, path)) for path in python_path)

    @property
    def path_count(self) -> int:
        return len(self._uses) + len(self._links)

    def probe(self, path: bytes) -> None:
        """The task asks whether the path exists."""
        self._use(path)

    def inspect(self, thread: int, path: bytes) -> None:
        self._imports.note(thread, path, is_stat=True)
        if use := self._use(path):
            use.is_inspected = True
            if path.endswith(b".py"):  # Python reads its compiled form in its place
                self._read(path, use)

    def inspect_link(self, path: bytes) -> bool:
        """For a call that does not follow a link. Returns whether the path is a link."""
        if path not in self._links and self._is_users(path):
            try:
                self._links[path] = os.readlink(path)
            except OSError:
                return False
        return path in self._links

    def read(self, thread: int, path: bytes) -> None:
        """The task opens the path. For a directory, that counts as a listing."""
        use = self._use(path)
        is_listing = bool(use and use.before and stat.S_ISDIR(use.before.st_mode))
        self._imports.note(thread, path, is_listing=is_listing)
        if use and is_listing and use.names is None:
            with contextlib.suppress(OSError):
                use.names = os.listdir(path)
        elif use:
            self._read(path, use)

    def execute(self, path: bytes) -> None:
        """A program counts even in a system directory, since another release of it may give other results."""
        if use := self._use(path):
            self._read(path, use)
        elif not path.endswith(_SHELLS) and not path.startswith(_VIRTUAL) and (status := _status(path)):
            self._uses[path] = _Use(status, is_inspected=True, is_read=True)

    def write(self, path: bytes, *, appends: bool = False) -> None:
        """The task may create or change the file."""
        self.has_written |= not path.startswith(_VIRTUAL) or path.startswith(b"/dev/shm/")
        if use := self._use(path):
            use.is_appended |= appends
            use.is_rewritten |= not appends

    def replace(self, path: bytes) -> None:
        """The task may make or remove the name itself."""
        self.write(path)
        if use := self._use(path):
            use.is_replaced = True

    def move(self, source: bytes, target: bytes) -> None:
        if os.path.isdir(source):
            for path in [path for path in self._uses if path.startswith(source + b"/")]:
                self.replace(path)
                self.replace(target + path[len(source) :])
        self.replace(source)
        self.replace(target)
        old, new = self._uses.get(source), self._uses.get(target)
        if old and new and (old.origin or (old.before and stat.S_ISDIR(old.before.st_mode))):
            new.origin = old.origin or source

    def footprint(self) -> Fields:
        """Valid once the task's last process has ended."""
        read: list[Fields] = []
        written: list[Fields] = []
        folders = {os.path.dirname(path) for path, use in self._uses.items() if use.before}
        for path, use in self._uses.items():
            if use.is_appended or use.is_rewritten:
                after = _status(path)
                if not after or _version(after) != _version(use.before) or (use.is_replaced and os.path.islink(path)):
                    if self._is_output(path, exists_or_existed=bool(after or use.before)):
                        written.append(self._as_written(path, use, after))
                    continue
            is_passed_through = path in folders or self._inside.startswith(os.path.join(path, b""))
            if use.names is not None or not is_passed_through:
                read.append(self._as_read(path, use))
        for path, target in self._links.items():
            if not (path in self._uses and self._uses[path].is_replaced):
                read.append({"path": self._shown(path), "kind": "KIND_LINK", "inline": target})
        return {"read": read, "written": written, "host": os.uname().nodename}

    def _use(self, path: bytes) -> _Use | None:
        if (use := self._uses.get(path)) is None and self._is_users(path):
            use = self._uses[path] = _Use(_status(path))
        return use

    def _is_users(self, path: bytes) -> bool:
        if path.startswith(self._agents_dirs):
            return False
        if path.startswith(self._inside) or path == self._directory:
            return b"/__pycache__" not in path
        return (path.startswith(_RECORDED_SYSTEM) or not is_system(path)) and not _CACHE.search(path)

    def _read(self, path: bytes, use: _Use) -> None:
        if not (use.is_read or use.is_rewritten):
            use.is_read = use.is_inspected = True
            if use.before and not is_installed(path):
                use.digest = _digest(path, use.before)

    def _as_read(self, path: bytes, use: _Use) -> Fields:
        file: Fields = {"path": self._shown(path), "kind": _kind(use.before)}
        if use.names is not None:
            is_for_imports = self._imports.is_only_for_imports(path)
            names = filter(module_name, use.names) if is_for_imports else use.names
            return file | {"implied": is_for_imports, "inline": b"\0".join(sorted(names))}
        if not (use.before and use.is_inspected and stat.S_ISREG(use.before.st_mode)):
            return file
        if _version(_status(path)) != _version(use.before):
            return file | {"mtime_ns": _UNSTEADY_NS}
        return file | _described(use.before, use.digest)

    def _is_output(self, path: bytes, *, exists_or_existed: bool) -> bool:
        if path.startswith(self._inside):
            # A temporary file may have shown in another task's listing.
            return exists_or_existed or os.path.isdir(os.path.dirname(path))
        # What is hidden elsewhere is some program's own state, such as its history.
        return exists_or_existed and b"/." not in path[len(os.path.commonpath([path, self._inside])) - 1 :]

    def _as_written(self, path: bytes, use: _Use, after: os.stat_result | None) -> Fields:
        file: Fields = {"path": self._shown(path), "kind": _kind(after)}
        is_appended = False
        if use.is_replaced and os.path.islink(path):
            file |= {"kind": "KIND_LINK", "inline": os.readlink(path)}
        elif after and stat.S_ISREG(after.st_mode):
            is_appended = not use.is_rewritten
            file |= _described(after, tail_digest(path, after.st_size) if is_appended else _digest(path, after))
        change: Fields = {"after": file, "appended": is_appended, "was_read": use.is_read and use.before is not None}
        folder, name = os.path.split(path)
        real_path = os.path.join(self._real_folder(folder), name)
        if not use.is_replaced and os.path.islink(real_path):
            real_path = os.path.realpath(real_path)
        if real_path != path:
            change["real_path"] = real_path
        if use.origin:
            change["moved_from"] = self._shown(use.origin)
        return change

    def _shown(self, path: bytes) -> bytes:
        return b"." if path == self._directory else path.removeprefix(self._inside)


def _status(path: bytes) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _version(status: os.stat_result | None) -> tuple[int, ...]:
    if status and not stat.S_ISREG(status.st_mode):
        return status.st_dev, status.st_ino
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode) if status else ()


def _kind(status: os.stat_result | None) -> str:
    return _KINDS.get(stat.S_IFMT(status.st_mode), "KIND_SPECIAL") if status else "KIND_MISSING"


def _described(status: os.stat_result, digest: bytes) -> Fields:
    mode = stat.S_IMODE(status.st_mode)
    return {"size_bytes": status.st_size, "mtime_ns": status.st_mtime_ns, "mode": mode, "digest": digest}


def _digest(path: bytes, status: os.stat_result) -> bytes:
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_DIGESTED_BYTES:
        return b""
    return _digest_of_version(path, status.st_ctime_ns, _version(status))


@functools.lru_cache(_DIGESTS_REMEMBERED)
def _digest_of_version(path: bytes, ctime_ns: int, version: tuple[int, ...]) -> bytes:
    digest = file_digest(path)
    return digest if _version(_status(path)) == version else b""
