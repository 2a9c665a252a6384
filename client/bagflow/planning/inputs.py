"""The files that `--input` and `--output` name."""

import functools
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence

from cachetools import LRUCache

from bagflow.errors import InputError
from bagflow.transport.uploads import Upload
from bagflow_common.templates.command import render_paths
from bagflow_common.templates.patterns import fixed_directory, has_wildcard, literal, matches, render_patterns
from bagflow_proto.limits import INLINE_BYTES_PER_TASK, INLINE_FILE_BYTES
from bagflow_proto.v1.bag_pb2 import Command, File

_HASHES_REMEMBERED = 16_384


def inner_path(option: str, path: bytes) -> bytes:
    """The path in its normal form. It must mean the same here and in a task's private directory."""
    if not path:
        raise InputError(f"{option} is an empty path")
    if os.path.isabs(path) or b".." in path.split(b"/"):
        raise InputError(
            f"{option} {os.fsdecode(path)}: a task has a private directory, so the path must be relative and "
            "without `..`; run from a directory above it, or make a symbolic link to it here"
        )
    return os.path.normpath(path)


def output_paths(command: Command, values: Sequence[bytes], number: int) -> list[bytes]:
    """What one task's `--output` options name."""
    return _checked_outputs(path for each in command.outputs for path in render_paths(each, command, values, number))


def _checked_outputs(outputs: Iterable[bytes]) -> list[bytes]:
    paths = [inner_path("--output", output) for output in outputs]
    if b"." in paths:
        raise InputError("--output cannot be the whole directory; whatever a task leaves there comes back anyway")
    return paths


def own_outputs(command: Command, values: Sequence[bytes], number: int) -> list[bytes]:
    """The outputs that no other task may name. Tasks may share a directory or a pattern."""
    patterns = render_patterns(command.outputs, command, values, number)
    paths = _checked_outputs(map(literal, patterns))
    return [
        path
        for pattern, path in zip(patterns, paths, strict=True)
        if not (pattern.endswith(b"/") or has_wildcard(pattern))
    ]


def mark_directory(output: bytes) -> bytes:
    """End an output that is a directory here with a slash, which is how agents know a directory."""
    return output + b"/" if not output.endswith(b"/") and os.path.isdir(output) else output


def walk(pattern: bytes, may_lack: bool = False) -> Iterator[tuple[bytes, os.stat_result]]:
    """The readable files and empty directories at or below the matches, through links. Raises InputError."""
    paths = matches(pattern)
    if may_lack:
        paths = list(filter(os.path.exists, paths))
    elif not paths:
        raise _unreadable(literal(pattern), "no file matches it")
    for path in paths:
        yield from _walk(path)


def _walk(path: bytes, ancestors: frozenset[tuple[int, int]] = frozenset()) -> Iterator[tuple[bytes, os.stat_result]]:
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
        yield from _walk(os.path.normpath(os.path.join(path, name)), ancestors | {(status.st_dev, status.st_ino)})


class InputFiles:
    """Describes files by their content, and reads each only once."""

    def __init__(self, may_lack: bool = False) -> None:
        self.may_lack = may_lack  # an earlier step may make what is not there yet
        self._hashed = functools.lru_cache(_HASHES_REMEMBERED)(_hash)
        self._inlined: LRUCache[bytes, None] = LRUCache(_HASHES_REMEMBERED)

    def collect(self, patterns: Iterable[bytes], *, of_one_task: bool = False) -> tuple[list[File], list[Upload]]:
        """One task's small files go inline, unless another task had them: an agent fetches a blob only once."""
        patterns = list(patterns)
        files, uploads, room_bytes = [], [], INLINE_BYTES_PER_TASK if of_one_task else -1
        for path, status in sorted(
            {path: status for top in patterns for path, status in walk(top, self.may_lack)}.items()
        ):
            files.append(file := File(path=path, mode=status.st_mode & 0o777, mtime_ns=status.st_mtime_ns))
            if not stat.S_ISREG(status.st_mode):
                continue
            is_small = status.st_size <= min(INLINE_FILE_BYTES, room_bytes)
            if is_small and self._is_first_use(path) and (content := _read(path, status.st_size)) is not None:
                file.kind, file.inline, file.size_bytes = File.KIND_REGULAR, content, len(content)
                file.digest = hashlib.sha256(content).digest()
                room_bytes -= len(content)
            else:
                uploads.append(self._hashed(path, status.st_ino, status.st_size, status.st_mtime_ns))
                file.blob.CopyFrom(uploads[-1].blob)
        if self.may_lack:
            files += _links([*map(_fixed_part, patterns), *(file.path for file in files)])
        return files, uploads

    def _is_first_use(self, path: bytes) -> bool:
        is_first = path not in self._inlined
        self._inlined[path] = None
        return is_first


def _fixed_part(pattern: bytes) -> bytes:
    return fixed_directory(pattern) if has_wildcard(pattern) else literal(pattern)


def _links(paths: Iterable[bytes]) -> list[File]:
    """Where those paths really are that lead through links, since an earlier step may write there."""
    real_paths = {path: os.path.realpath(path) for path in sorted(set(paths)) if path}
    return [
        File(path=path, kind=File.KIND_LINK, inline=real_path, implied=True)
        for path, real_path in real_paths.items()
        if real_path != os.path.abspath(path)
    ]


def _read(path: bytes, size_bytes: int) -> bytes | None:
    """The file's content, or None if the file has grown."""
    try:
        with open(path, "rb") as file:
            content = file.read(size_bytes + 1)
    except OSError as error:
        raise _unreadable(path, error.strerror) from None
    return content if len(content) <= size_bytes else None


def _hash(path: bytes, *version: int) -> Upload:
    try:
        return Upload.of_file(os.path.abspath(path))
    except OSError as error:
        raise _unreadable(path, error.strerror) from None


def _unreadable(path: bytes, cause: str | None) -> InputError:
    return InputError(f"cannot read the input {os.fsdecode(path)}: {cause}")
