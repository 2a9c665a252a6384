"""Results built by hand, and a bag that serves their blobs and values from memory."""

import hashlib
import itertools
import os
import stat
from types import SimpleNamespace

from bagflow.results.applier import Applier
from bagflow_proto.v1.bag_pb2 import (
    TASK_STATE_FAILED,
    TASK_STATE_SUCCEEDED,
    BagSpec,
    Blob,
    Change,
    Command,
    Directory,
    File,
    Result,
    Task,
)
from bagflow_proto.v1.client_pb2 import Row

_KINDS = {stat.S_IFREG: File.KIND_REGULAR, stat.S_IFDIR: File.KIND_DIRECTORY, stat.S_IFLNK: File.KIND_LINK}
_ticks = itertools.count(1_600_000_000_000_000_001, 1_000_003)
_blobs = {}


def tree(directory):
    """A file's text, a link's target after an arrow, and None for an empty directory."""
    return {
        str(path.relative_to(directory)): (
            f"-> {os.readlink(path)}" if path.is_symlink() else path.read_text() if path.is_file() else None
        )
        for path in directory.rglob("*")
        if path.is_symlink() or not path.is_dir() or not any(path.iterdir())
    }


def result(task, *changes, failed=False):
    state = TASK_STATE_FAILED if failed else TASK_STATE_SUCCEEDED
    ordered = sorted(changes, key=lambda change: change.after.path.split(b"/"))
    return Result(task=task, state=state, agent="a1", started_unix_s=next(_ticks) / 1e9, changes=ordered)


class Bag:
    """Its methods describe changes to the directory as it is when they are called."""

    def __init__(self, home, line="true", values=(), *, id="b", name=""):
        self.home, self.id, self.session, self.downloads = home, id, self, 0
        self._values = [os.fsencode(value) for value in values]
        columns = [str(number + 1) for number in range(len(values))]
        command = Command(words=[line.encode()], columns=columns, directory=Directory(path=os.fsencode(home)))
        self.spec = BagSpec(id=id, name=name, command=command)

    async def chunks(self, bag, data):
        self.downloads += 1
        content = _blobs[data.blob.digest]
        yield content[:3]
        yield content[3:]

    async def pages(self, first, last, with_output):
        yield [Row(task=Task(values=self._values), result=Result(task=task)) for task in range(first, last + 1)]

    async def apply(self, *results, restore=False, into=None):
        """As a client of its own would."""
        applier = Applier(self, os.fsencode(into or self.home))
        try:
            outcomes = await applier.apply(results, restore=restore)
        finally:
            applier.close()
        error, notes = applier.summary.error(), "\n".join(applier.summary.notes())
        return SimpleNamespace(error=str(error or ""), notes=notes, outcomes=outcomes)

    def put(self, **files):
        for name, text in files.items():
            path = self.home / name.replace("__", "/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            os.utime(path, ns=(0, next(_ticks)))

    def found(self, path):
        try:
            status = os.lstat(self.home / path)
        except (OSError, ValueError):
            return File(kind=File.KIND_MISSING)
        kind, mode = _KINDS[stat.S_IFMT(status.st_mode)], stat.S_IMODE(status.st_mode)
        return File(kind=kind, mode=mode, size_bytes=status.st_size, mtime_ns=status.st_mtime_ns)

    def change(self, path, kind, mode=0o644, mtime_ns=None, **content):
        after = File(path=os.fsencode(path), kind=kind, mode=mode, mtime_ns=mtime_ns or next(_ticks), **content)
        return Change(after=after, before=self.found(path))

    def write(self, path, text, *, large=False, was_read=False, appended=False, **attributes):
        content = text.encode()
        digest = hashlib.sha256(content).digest()
        _blobs[digest] = content
        where = {"blob": Blob(digest=digest, size_bytes=len(content))} if large else {"inline": content}
        change = self.change(path, File.KIND_REGULAR, size_bytes=len(content), digest=digest, **where, **attributes)
        change.was_read, change.appended = was_read, appended
        return change

    def append(self, path, text, **options):
        return self.write(path, text, appended=True, **options)

    def directory(self, path, mode=0o755, **attributes):
        return self.change(path, File.KIND_DIRECTORY, mode, **attributes)

    def link(self, path, target):
        return self.change(path, File.KIND_LINK, inline=os.fsencode(target))

    def delete(self, path):
        return self.change(path, File.KIND_MISSING)

    def move(self, source, path, **attributes):
        found = self.found(source)
        attributes = {"mode": found.mode, "mtime_ns": found.mtime_ns} | attributes
        change = self.change(path, File.KIND_REGULAR, size_bytes=found.size_bytes, **attributes)
        change.moved_from = os.fsencode(source)
        change.source.CopyFrom(found)
        return change
