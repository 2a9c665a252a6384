"""The files that a bag takes with it."""

import functools
import os
import stat
from collections.abc import Iterable, Iterator

from bagflow.errors import InputError
from bagflow.uploads import Upload
from bagflow_proto.v1.bag_pb2 import File

_HASHES_REMEMBERED = 16_384


def leaves_directory(path: bytes) -> bool:
    return os.path.isabs(path) or b".." in path.split(b"/")


def inner_path(option: str, path: bytes) -> bytes:
    """The path in its normal form. It must mean the same here and in a task's private directory."""
    if not path:
        raise InputError(f"{option} is an empty path")
    if leaves_directory(path):
        raise InputError(
            f"{option} {os.fsdecode(path)}: a task has a private directory, so the path must be relative and "
            "without `..`; run from a directory above it, or make a symbolic link to it here"
        )
    return os.path.normpath(path)


def walk(path: bytes, ancestors: frozenset[tuple[int, int]] = frozenset()) -> Iterator[tuple[bytes, os.stat_result]]:
    """The readable files and empty directories at or below a path, through symbolic links. Raises InputError."""
    try:
        status = os.stat(path)
        names = sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else []
    except OSError as error:
        raise _unreadable(path, error.strerror) from None
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        raise _unreadable(path, "it is neither a file nor a directory")
    if (status.st_dev, status.st_ino) in ancestors:
        raise _unreadable(path, "it is a symbolic link to a directory that holds it")
    if not os.access(path, os.R_OK):
        raise _unreadable(path, "Permission denied")
    if not names and path != b".":
        yield path, status
    for name in names:
        yield from walk(os.path.normpath(os.path.join(path, name)), ancestors | {(status.st_dev, status.st_ino)})


class Inputs:
    """Describes files by their content, and reads each only once."""

    def __init__(self) -> None:
        self._hashed = functools.lru_cache(_HASHES_REMEMBERED)(_hash)

    def collect(self, paths: Iterable[bytes]) -> tuple[list[File], list[Upload]]:
        files, uploads = [], []
        for path, status in sorted({path: status for top in paths for path, status in walk(top)}.items()):
            files.append(File(path=path, mode=status.st_mode & 0o777))
            if stat.S_ISREG(status.st_mode):
                uploads.append(self._hashed(path, status.st_ino, status.st_size, status.st_mtime_ns))
                files[-1].blob.CopyFrom(uploads[-1].blob)
        return files, uploads


def _hash(path: bytes, *version: int) -> Upload:
    try:
        return Upload.of_file(os.path.abspath(path))
    except OSError as error:
        raise _unreadable(path, error.strerror) from None


def _unreadable(path: bytes, cause: str | None) -> InputError:
    return InputError(f"cannot read the input {os.fsdecode(path)}: {cause}")
