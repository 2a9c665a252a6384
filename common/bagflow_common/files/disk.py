"""Reads a home's disk, for its client and for agents that share it alike. Everything here blocks."""

import errno
import hashlib
import itertools
import os
import re
import stat
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cachetools import LRUCache

from bagflow_common.files.access import Access, before_wildcard, links_and_target, way_to
from bagflow_common.files.directories import directory_fingerprint, directory_of
from bagflow_common.files.paths import shown
from bagflow_common.templates.words import PathWords
from bagflow_proto.limits import INLINE_FILE_BYTES, MIB
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, Data, File
from bagflow_proto.v1.home_pb2 import DirectoryListing, HomeAnswer, HomeQuestion, Refusal

WHOLE_LISTING_ENTRIES = 50_000
_INLINE_LISTING_BYTES = 2 * MIB
READ_TRIES = 5
_DIGESTS_REMEMBERED = 16_384
# The temporary name of a task's file while a client writes it.
_STAGED = re.compile(rb"\.bagflow-[0-9a-f]+\.part")
_KINDS = {stat.S_IFREG: File.KIND_REGULAR, stat.S_IFDIR: File.KIND_DIRECTORY, stat.S_IFLNK: File.KIND_LINK}


class DiskAnswer(NamedTuple):
    """An answer, and where to find the blob that it names, if any."""

    answer: HomeAnswer
    blob: Blob | None = None
    content: bytes | None = None
    path: bytes = b""


def refusal(message: str, number: int = 0, *, lacks_room: bool = False) -> HomeAnswer:
    return HomeAnswer(refusal=Refusal(message=message, errno=number, lacks_room=lacks_room))


def blob_of(answer: HomeAnswer) -> Blob | None:
    return next((blob for blob in (answer.file.blob, answer.listing.blob) if blob.digest), None)


def file_kind(status: os.stat_result) -> File.Kind:
    return _KINDS.get(stat.S_IFMT(status.st_mode), File.KIND_SPECIAL)


def describe(file: File, status: os.stat_result) -> File:
    file.kind = file_kind(status)
    file.mode, file.mtime_ns, file.size_bytes = stat.S_IMODE(status.st_mode), status.st_mtime_ns, status.st_size
    return file


class HomeDisk:
    """One bag's view of its home. `roots` are further directories that are as open as the bag's own."""

    def __init__(self, spec: BagSpec, roots: Iterable[bytes] = ()) -> None:
        self.directory = directory_of(spec).path
        self.user_home = directory_of(spec).user_home
        self._spec = spec
        self._roots = [self.directory, *(path for root in roots for path in links_and_target(os.path.abspath(root)))]
        self._digests: LRUCache[tuple[int, ...], _Digest] = LRUCache(_DIGESTS_REMEMBERED)
        self._lock = threading.Lock()

    def answer(self, question: HomeQuestion) -> DiskAnswer:
        path = question.file or question.directory
        access = self._access(question)
        try:
            if b"\0" in path or not os.path.isabs(path) or os.path.realpath(path) != path:
                return DiskAnswer(refusal(f"{shown(path)} is not a plain path on the submitter's machine"))
            if not (access.opens if question.file else access.shows)(path):
                return DiskAnswer(
                    refusal(f"{shown(path)} is a hidden or system path that the task's words do not name")
                )
            if question.file:
                file = self.read(path)
                return DiskAnswer(HomeAnswer(file=file), file.blob if file.HasField("blob") else None, path=path)
            return _as_answer(_list_for(question, access))
        except OSError as error:
            number = 0 if error.errno == errno.ESTALE else error.errno or 0
            return DiskAnswer(
                refusal(f"cannot read {shown(path)} on the submitter's machine: {error.strerror}", number)
            )

    def access(self, named: Iterable[bytes] = ()) -> Access:
        """What a task may see, if `named` are its words."""
        paths = {path for text in named for path in way_to(before_wildcard(os.path.join(self.directory, text)))}
        return Access(self.user_home, self._roots, paths)

    def read(self, path: bytes) -> File:
        """One version of a regular file, with its content or the name of its blob. Raises OSError."""
        for _ in range(READ_TRIES):
            # Opening a pipe or a device could block, or have effects.
            if not stat.S_ISREG(mode := os.lstat(path).st_mode):
                raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else 0, "it is not a regular file")
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as source:
                before = os.fstat(source.fileno())
                file = describe(File(path=path), before)
                if before.st_size < INLINE_FILE_BYTES:
                    file.inline = content = source.readall()
                    file.digest, file.size_bytes = hashlib.sha256(content).digest(), len(content)
                else:
                    with (known := self._digest_of(before)).lock:
                        known.value = known.value or hashlib.file_digest(source, "sha256").digest()
                    file.digest = file.blob.digest = known.value
                    file.blob.size_bytes = before.st_size
                if _version(os.fstat(source.fileno())) == _version(before):
                    return file
        raise OSError(errno.ESTALE, "it keeps changing")

    def _access(self, question: HomeQuestion) -> Access:
        task = question.task
        if not (task.number and self._spec.HasField("command")):
            return self.access()
        return self.access(mention.text for mention in PathWords(self._spec).with_environment(task.number, task.values))

    def _digest_of(self, status: os.stat_result) -> "_Digest":
        with self._lock:
            return self._digests.setdefault(_version(status), _Digest())


class _Digest:
    """One file's digest. Many agents ask for a large file at once, and the lock lets one thread hash it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value = b""


def names_in(directory: bytes, limit: int | None) -> list[bytes] | None:
    """A directory's names, or None if there are more than `limit`. Raises OSError."""
    with os.scandir(directory) as entries:
        names = [entry.name for entry in itertools.islice(entries, None if limit is None else limit + 1)]
    return names if limit is None or len(names) <= limit else None


def list_names(directory: bytes, names: Sequence[bytes], access: Access, *, is_whole: bool) -> DirectoryListing:
    """Describe those of the entries that `access` shows. Raises OSError."""
    listing = DirectoryListing(is_whole=is_whole, fingerprint=directory_fingerprint(directory))
    prefix, is_open = os.path.join(directory, b""), access.opens_all_in(directory)
    for name in names:
        path = prefix + name
        if not (is_open or access.shows(path)) or _STAGED.fullmatch(name):
            continue
        try:
            status = os.lstat(path)
            target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
        except FileNotFoundError:
            continue
        except OSError as error:
            # One dead mount must not make its neighbours unreadable.
            if not is_whole or error.errno == errno.EACCES:
                raise
            listing.entries.add(path=name, kind=File.KIND_SPECIAL)
        else:
            describe(listing.entries.add(path=name, inline=target), status)
    return listing


def _list_for(question: HomeQuestion, access: Access) -> DirectoryListing:
    directory, name = question.directory, question.name
    if name == b".":  # only the fingerprint is wanted
        return list_names(directory, [], access, is_whole=False)
    if name == b".." or b"/" in name or b"\0" in name:
        raise OSError(errno.EINVAL, f"{shown(name)} is not the name of an entry")
    names = None
    if not question.only_name:
        try:
            names = names_in(directory, WHOLE_LISTING_ENTRIES if name else None)
        except PermissionError:  # a directory that cannot be listed may still be searched
            if not name:
                raise
    return list_names(directory, [name] if names is None else names, access, is_whole=names is not None)


def _as_answer(listing: DirectoryListing) -> DiskAnswer:
    content = listing.SerializeToString()
    if len(content) <= _INLINE_LISTING_BYTES:
        return DiskAnswer(HomeAnswer(listing=Data(inline=content)))
    blob = Blob(digest=hashlib.sha256(content).digest(), size_bytes=len(content))
    return DiskAnswer(HomeAnswer(listing=Data(blob=blob)), blob, content)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
