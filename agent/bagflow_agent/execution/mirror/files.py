"""Between a supervisor's tuples and the protocol's messages."""

import hashlib
import mmap
import os
from pathlib import Path

from bagflow_agent.execution.mirror import messages
from bagflow_agent.execution.mirror.messages import DIRECTORY, LINK, MISSING, Entry, Plain, Read, TaskReport
from bagflow_agent.storage.blobs import BlobStore
from bagflow_proto.v1.bag_pb2 import Change, File, Footprint


def to_entry(file: File) -> Plain:
    is_regular, is_link = file.kind == File.KIND_REGULAR, file.kind == File.KIND_LINK
    return int(file.kind), file.mode, file.size_bytes * is_regular, file.mtime_ns, file.inline * is_link


def to_change(change: messages.Change, directory: bytes, blobs: BlobStore) -> Change:
    """A large content is moved into the store, which blocks and raises OSError."""
    converted = Change(
        after=_to_file(change.after, _relative(change.path, directory)),
        before=_to_file(change.before, digest=change.before_digest),
        appended=change.is_appended,
        was_read=change.was_read,
    )
    after = converted.after
    if change.moved_from:
        converted.moved_from = _relative(change.moved_from, directory)
        converted.source.CopyFrom(_to_file(change.source))
    elif isinstance(change.content, str):
        after.blob.CopyFrom(blobs.adopt(Path(change.content)))
        after.digest = after.blob.digest
    elif change.content is not None:
        after.inline, after.digest = change.content, hashlib.sha256(change.content).digest()
    return converted


def to_footprint(report: TaskReport, directory: bytes) -> Footprint:
    footprint = Footprint()
    for path, fields in report.reads.items():
        read = Read(*fields)
        file = _to_file(read.entry, _relative(path, directory), read.digest)
        if file.kind == DIRECTORY:
            file.mtime_ns = 0  # any new file changes it
        if read.names is not None:
            file.inline, file.implied = b"\0".join(sorted(read.names)), read.is_for_imports
        footprint.read.append(file)
    for path, entry in report.shared_writes.items():
        footprint.written.add(after=_to_file(entry, _relative(path, directory)))
    return footprint


def holds(content: bytes | str | None, text: bytes) -> bool:
    """`content` is the bytes, or a file's path. It may block."""
    if not isinstance(content, str):
        return text in (content or b"")
    if not os.path.getsize(content) or not os.access(content, os.R_OK):
        return False
    with open(content, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return mapped.find(text) >= 0


def _to_file(fields: Plain, path: bytes = b"", digest: bytes = b"") -> File:
    entry = Entry(*fields)
    kind = File.Kind.Name(entry.kind)
    if entry.kind == MISSING:
        return File(path=path, kind=kind)
    file = File(path=path, kind=kind, mode=entry.mode, size_bytes=entry.size_bytes, mtime_ns=entry.mtime_ns)
    file.digest = digest
    if entry.kind == LINK:
        file.inline = entry.target
    return file


def _relative(path: bytes, directory: bytes) -> bytes:
    prefix = os.path.join(directory, b"")
    return b"." if path + b"/" == prefix else path.removeprefix(prefix) or b"/"
