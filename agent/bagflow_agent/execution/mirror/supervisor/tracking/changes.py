"""What a task did to the mirror, found at a cost that follows what it touched."""

import contextlib
import os
import stat
from collections.abc import Iterator

from bagflow_agent.execution.mirror.messages import (
    DIRECTORY,
    LINK,
    MISSING,
    NOTHING,
    REGULAR,
    SPECIAL,
    Change,
    Entry,
)
from bagflow_agent.execution.mirror.supervisor.tracking.scratch import find_scratch
from bagflow_agent.execution.mirror.supervisor.tracking.touches import Touch, Touches
from bagflow_agent.execution.mirror.supervisor.view.folder import MirrorFolder, copy_bytes, status_of
from bagflow_agent.execution.mirror.supervisor.view.ownership import Ownership
from bagflow_agent.execution.mirror.supervisor.view.tree import MirrorTree
from bagflow_common.files.paths import lineage, shown
from bagflow_proto.limits import INLINE_FILE_BYTES, MIB

_INLINE_BYTES_PER_TASK = MIB


class ChangeFinder:
    """Compares the paths that an ended task touched with what was there before."""

    def __init__(
        self, folder: MirrorFolder, ownership: Ownership, tree: MirrorTree, touches: Touches, outbox: bytes
    ) -> None:
        self._folder = folder
        self._ownership = ownership
        self._tree = tree
        self._touches = touches
        self._outbox = outbox
        self._room_bytes = _INLINE_BYTES_PER_TASK
        self._deleted = b""  # one of the user's files, if it deleted any
        self.found: dict[bytes, Change] = {}
        self.statuses: dict[bytes, os.stat_result | None] = {}  # of all that was touched, parents first
        self.scratch: set[bytes] = set()  # what it made that stays on the agent

    def survey(self, words: bytes) -> None:
        with contextlib.ExitStack() as unlocked:
            self.statuses = dict(self._walk(unlocked))
            touched, files = self._touches.by_path, self._tree.files
            present = {status.st_ino for status in self.statuses.values() if status}
            for path, status in self.statuses.items():
                node = touched[path].node
                if status is None and node and files.get(node.inode) is node and node.inode not in present:
                    self._deleted = path
            self.scratch = find_scratch(self._ownership, self._tree, touched, self.statuses, words, bool(self._deleted))
            for path, status in self.statuses.items():
                if path not in self.scratch and (change := self._compare(path, touched[path], status)):
                    self.found[path] = change

    def loss(self) -> str:
        """Trouble, if the task may have moved one of the user's files to a place that does not come back."""
        for path in sorted(self._touches.agent_writes) if self._deleted else ():
            is_disposable = b"/.cache/" in path or b"/__pycache__/" in path or path.startswith((b"/proc/", b"/sys/"))
            if not is_disposable and (os.path.isfile(path) or os.path.isdir(path)):
                return f"it deletes {shown(self._deleted)}, while {shown(path)} would stay on this agent"
        return ""

    def _walk(self, unlocked: contextlib.ExitStack) -> Iterator[tuple[bytes, os.stat_result | None]]:
        touches, links, seen = self._touches, set[bytes](), set[bytes]()
        pending = sorted(touches.by_path, reverse=True)
        while pending:
            if (path := pending.pop()) in seen:
                continue
            seen.add(path)
            touch, location = touches.by_path[path], self._folder.root + path
            status = None if links and not links.isdisjoint(lineage(path)) else status_of(location)
            yield path, status
            if status and stat.S_ISLNK(status.st_mode):
                links.add(path)
            elif status and stat.S_ISDIR(status.st_mode):
                if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                    unlocked.enter_context(self._folder.unnoticed(path))
                for name in os.listdir(location) if touch.has_arrived else ():
                    child = path + b"/" + name
                    arrived = touches.touch(child, self._tree.nodes.get(child))
                    arrived.has_arrived = arrived.is_replaced = True
                    pending.append(child)

    def _compare(self, path: bytes, touch: Touch, status: os.stat_result | None) -> Change | None:
        node, after = touch.node, self._folder.entry(path, status)
        before = node.entry if node else NOTHING
        change = Change(path, tuple(before), node.digest if node else b"", tuple(after))
        change = change._replace(was_read=node in self._touches.opened)
        if after.kind == REGULAR:
            assert status is not None
            return self._compare_file(change, touch, before, after, status)
        if after.kind != before.kind:
            return change
        if after.kind == DIRECTORY:
            is_retimed = (touch.has_set_attributes or touch.has_arrived) and after.mtime_ns != before.mtime_ns
            return change if after.mode != before.mode or is_retimed else None
        return None if after.kind == MISSING or (after.kind in (LINK, SPECIAL) and after == before) else change

    def _compare_file(
        self, change: Change, touch: Touch, before: Entry, after: Entry, status: os.stat_result
    ) -> Change | None:
        path, original = change.path, self._tree.files.get(status.st_ino)
        is_in_place = original is touch.node and not (touch.is_replaced or touch.is_rewritten)
        if touch.is_appended and is_in_place and after.size_bytes >= before.size_bytes:
            if after == before:
                return None
            added = after._replace(size_bytes=after.size_bytes - before.size_bytes)
            content = self._content(path, status, before.size_bytes)
            return change._replace(after=tuple(added), content=content, is_appended=True)
        if original is not None and self._has_same_content(path, after, status):
            if original.path == path and after == before:
                return None
            return change._replace(moved_from=original.path, source=tuple(original.entry))
        return change._replace(content=self._content(path, status, 0))

    def _has_same_content(self, path: bytes, after: Entry, status: os.stat_result) -> bool:
        original = self._tree.files[status.st_ino]
        if original not in self._touches.written:
            return True
        if after.size_bytes != original.entry.size_bytes:
            return False
        if original.is_stub or not after.size_bytes:
            return True
        if original.made_by and after == original.entry:  # a worker holds it open, and has not written since
            return True
        return bool(original.digest) and self._folder.digest(path) == original.digest

    def _content(self, path: bytes, status: os.stat_result, offset: int) -> bytes | str:
        location, size_bytes = self._folder.root + path, status.st_size - offset
        is_small = size_bytes <= min(INLINE_FILE_BYTES, self._room_bytes)
        target = b"%b/%b" % (self._outbox, os.urandom(8).hex().encode())
        if not (is_small or offset or self._tree.is_live):
            os.link(location, target)  # its other name goes when the mirror is put back
            return os.fsdecode(target)
        with contextlib.ExitStack() as stack:
            if not status.st_mode & stat.S_IRUSR:
                stack.enter_context(self._folder.unnoticed(path))
            source = stack.enter_context(open(location, "rb", buffering=0))
            if is_small:
                self._room_bytes -= size_bytes
                return os.pread(source.fileno(), size_bytes, offset)
            with open(target, "xb", buffering=0) as copy:
                copy_bytes(source.fileno(), copy.fileno(), offset)
                copy.truncate(size_bytes)  # a worker's thread may be writing on
        return os.fsdecode(target)
