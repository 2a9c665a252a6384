"""The paths that a task may have changed. Each is noted before the call, which may yet fail."""

import contextlib
import os
import resource

from bagflow_agent.execution.mirror.supervisor.tracking.reads import Reads
from bagflow_agent.execution.mirror.supervisor.view.folder import MirrorFolder
from bagflow_agent.execution.mirror.supervisor.view.tree import PathNode


class Touch:
    """How a task may have changed one path."""

    def __init__(self, node: PathNode | None) -> None:
        self.node = node  # what was there before
        self.is_replaced = False  # the name may have been removed, or given to something else
        self.has_arrived = False  # by a rename, which brings a directory's content unseen
        self.is_appended = False
        self.is_rewritten = False  # it was opened for writing anywhere
        self.has_set_attributes = False
        self.is_exclusive = False  # created as temporary files are, under this name or another


class Touches:
    """All that the current task has touched. For those paths the disk is right, and the tree may not be."""

    def __init__(self, folder: MirrorFolder, pin_directory: bytes, notes_reads: bool) -> None:
        self._folder = folder
        self._pin_directory = pin_directory
        self._notes_reads = notes_reads
        self._pinned: dict[int, int | None] = {}  # by inode: a descriptor, or None for a link
        self._max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self.clear()

    def clear(self) -> None:
        for inode, descriptor in self._pinned.items():
            if descriptor is None:
                os.unlink(b"%b/%d" % (self._pin_directory, inode))
            else:
                os.close(descriptor)
        self._pinned = {}
        self.by_path: dict[bytes, Touch] = {}
        self.written: set[PathNode] = set()
        self.opened: set[PathNode] = set()  # for reading
        self.shared_writes: set[bytes] = set()
        self.agent_writes: set[bytes] = set()  # the agent's paths to which it may have moved the user's data
        self.reads = Reads() if self._notes_reads else None
        self.trouble = ""

    def touch(self, path: bytes, node: PathNode | None) -> Touch:
        if path not in self.by_path:
            self.by_path[path] = Touch(node)
        return self.by_path[path]

    def pin(self, path: bytes, file: PathNode) -> None:
        """Hold on to a removed file's inode, or a new file could get it and be mistaken for the old."""
        if file.inode in self._pinned:
            return
        with contextlib.suppress(FileNotFoundError):  # another thread was quicker
            if len(self._pinned) < self._max_descriptors:  # a link would show, if the file stays after all
                self._pinned[file.inode] = os.open(self._folder.root + path, os.O_PATH)
            else:
                os.link(self._folder.root + path, b"%b/%d" % (self._pin_directory, file.inode))
                self._pinned[file.inode] = None
