"""The part of the home that a mirror shows so far. A path appears when a task first looks it up."""

import enum
import os
import time
from collections.abc import Container, Iterator

from bagflow_agent.execution.mirror.messages import DIRECTORY, MISSING, NOTHING, REGULAR, SPECIAL, Entry
from bagflow_agent.execution.mirror.supervisor.catalogue import Catalogue, Refused
from bagflow_agent.execution.mirror.supervisor.folder import Folder, entry_of, status_of
from bagflow_agent.execution.mirror.supervisor.territory import Territory
from bagflow_common.files.paths import TEMPORARY, is_system, parent_of

KEPT_BYTES = 256 * 2**20  # of content that the last task did not use


class Owner(enum.Enum):
    HOME = enum.auto()
    AGENT = enum.auto()
    BOTH = enum.auto()  # one directory that both machines see
    BORROWED = enum.auto()  # the agent's, in a place where the home has nothing; fit for reading only


class Node:
    """What is at a path before a task changes it. Below one that is not the home's there are no nodes."""

    def __init__(self, parent: "Node | None", path: bytes, entry: Entry, owner: Owner = Owner.HOME) -> None:
        self.parent = parent
        self.path = path
        self.name = path.rpartition(b"/")[2]
        self.entry = entry
        self.owner = owner
        self.source = b""  # the agent's path, unless it is the home's
        self.inode = 0
        self.is_stub = False
        self.digest = b""
        self.children: dict[bytes, Node] = {}
        self.populated_from: object = None  # the listing of which all is there
        self.is_fixed = False  # a directory that is there whatever the home says
        self.as_of = -1  # the last task for which it is known to be right, with the way to it
        self.made_by = 0  # the turn of the call whose change this is, until the home has it

    def with_descendants(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.children.values()


class Tree:
    def __init__(self, folder: Folder, territory: Territory, catalogue: Catalogue, is_live: bool) -> None:
        self._folder = folder
        self._territory = territory
        self._catalogue = catalogue
        self.is_live = is_live
        self._plain_directory = Entry(DIRECTORY, 0o755, 0, time.time_ns())
        self.root = Node(None, b"", self._plain_directory)
        self.root.is_fixed = True
        self.nodes = {b"": self.root}
        self.files: dict[int, Node] = {}  # by inode, which stays with a file when it is renamed
        self.temporary_grafts: set[Node] = set()  # grafts that may be gone from the agent by the next task
        self._filled: dict[Node, None] = {}  # the longest unused first
        self._filled_bytes = 0
        self.generation = 0  # rises when a path that was the agent's may be so no longer
        self._used: set[Node] = set()

    def child(self, parent: Node, name: bytes) -> Node | None:
        node = parent.children.get(name)
        if node is not None:
            if self._is_known(node) or self._is_current(parent, node):
                return node
            self.remove(node)
        territory, path = self._territory, parent.path + b"/" + name
        if path in territory.directory_ways:
            return self._show_fixed(parent, path, self._plain_directory)
        if path in territory.named_ways:
            entry = self._home_entry(parent, name)
            return self._show_fixed(parent, path, entry if entry.kind == DIRECTORY else self._plain_directory)
        if path in territory.shared:
            return self._graft(parent, path, Owner.BOTH)
        if territory.is_agents(path):
            return self._graft(parent, path, Owner.AGENT)
        if path in territory.agent_ways:
            if os.path.islink(path):
                return self._graft(parent, path, Owner.AGENT)
            return self._show_fixed(parent, path, self._plain_directory)
        entry = self._home_entry(parent, name)
        if territory.is_inside(path):
            if entry.kind != MISSING:
                return self._show(parent, path, entry)
            return self._graft(parent, path, Owner.AGENT) if path in territory.software_ways else None
        if entry.kind in (MISSING, SPECIAL):
            return self._borrow(parent, path)
        if entry.kind == DIRECTORY and os.path.isdir(path) and not os.path.islink(path):
            try:
                if self._catalogue.is_shared(path):
                    return self._graft(parent, path, Owner.BOTH)
            except Refused:  # somebody else's at home
                return self._graft(parent, path, Owner.AGENT)
        return self._show(parent, path, entry)

    def is_known_directory(self, node: Node) -> bool:
        """Whether a path may be followed from here, with no new look at the way."""
        return node.owner is Owner.HOME and node.entry.kind == DIRECTORY and self._is_known(node)

    def reconsider(self, path: bytes) -> None:
        """Something at or below a path has been named, so what stands there for the agent makes way."""
        self._catalogue.forget(path)
        if node := self.nodes.get(path):
            node.populated_from = None
            if node.owner is not Owner.HOME and (
                path in self._territory.named_ways or not self._territory.is_agents(path)
            ):
                self.remove(node)
                self.generation += 1

    def _names(self, directory: Node) -> list[bytes]:
        """All that belongs in a directory."""
        is_at_home = self.is_at_home(directory)
        names = self.home_names(directory) if is_at_home else []
        source = self._territory.on_agent(directory.path) or b"/"
        if directory.is_fixed and not self._territory.is_inside(directory.path) and os.access(source, os.R_OK):
            own = os.listdir(source)
            names += [name for name in own if not is_at_home or is_system(directory.path + b"/" + name)]
        return names

    def populate(self, directory: Node, touched: Container[bytes]) -> None:
        listing = self._catalogue.version(directory.path) if self.is_at_home(directory) else directory
        if directory.populated_from is not listing:
            for name in dict.fromkeys([*self._names(directory), *directory.children]):
                if directory.path + b"/" + name not in touched:
                    self.child(directory, name)
            directory.populated_from = listing

    def home_names(self, directory: Node) -> list[bytes]:
        return self._catalogue.names(directory.path)

    def is_homes_to_tell(self, path: bytes) -> bool:
        """Whether the home was asked about a path that is missing."""
        parent = self.nodes.get(parent_of(path))
        return parent is not None and not self._territory.is_agents(path) and self.is_at_home(parent)

    def is_at_home(self, directory: Node) -> bool:
        territory = self._territory
        if (
            directory.parent is None
            or directory.path in territory.directory_ways
            or directory.path in territory.named_ways
        ):
            return True
        if directory.is_fixed or directory.made_by:
            return self._home_entry(directory.parent, directory.name).kind == DIRECTORY
        return True

    def fill(self, file: Node, path: bytes) -> None:
        """Give a file its content. `path` is where it is now."""
        if file.is_stub:
            entry, digest, data = self._catalogue.take_content(file.path)
            is_untouched = os.lstat(self._folder.root + path).st_mtime_ns == file.entry.mtime_ns
            self._folder.fill(path, file.entry.size_bytes, data)
            if is_untouched and entry != file.entry:
                self._folder.set_attributes(path, entry)
            file.entry, file.digest, file.is_stub = entry, digest, False
            self._filled_bytes += entry.size_bytes
        elif self._filled.pop(file, True):  # empty, or a call's own work
            return
        self._filled[file] = None
        self._used.add(file)

    def trim(self) -> None:
        """Between tasks, make stubs again of files that have not been used lately."""
        spare_bytes = self._filled_bytes - sum(file.entry.size_bytes for file in self._used)
        while spare_bytes > KEPT_BYTES:
            file = next(iter(self._filled))
            spare_bytes -= file.entry.size_bytes
            # A new stub, since a worker may have the old file open.
            self.put_back(file.path, file)
        self._used.clear()

    def put_back(self, path: bytes, node: Node | None) -> None:
        """Undo whatever a task did at a path."""
        parent = self.nodes.get(parent_of(path))
        with self._folder.beside(path, parent.entry.mtime_ns if parent else None):
            if node is not None:
                self.forget(node)
            self._folder.delete(path)
        if parent and node and parent.populated_from is not None and not node.made_by:
            again = self._show(parent, path, node.entry)
            again.is_fixed, again.as_of = node.is_fixed, node.as_of

    def remove(self, node: Node) -> None:
        if node.parent is not None:
            node.parent.populated_from = None
        with self._folder.beside(node.path):
            self.forget(node)
            self._folder.delete(node.path)

    def forget(self, top: Node) -> None:
        """The home's files stay on the disk."""
        for node in top.with_descendants():
            if self.nodes.get(node.path) is node:
                del self.nodes[node.path]
                if node.owner is not Owner.HOME:
                    self._folder.ungraft(node.path)
                    self.temporary_grafts.discard(node)
            if self.files.get(node.inode) is node:
                del self.files[node.inode]
            if not self._filled.pop(node, True):
                self._filled_bytes -= node.entry.size_bytes
                self._used.discard(node)
        if top.parent is not None and top.parent.children.get(top.name) is top:
            del top.parent.children[top.name]

    def add(self, parent: Node, node: Node, inode: int) -> Node:
        """Take note of something that is on the disk."""
        node.inode = inode
        parent.children[node.name] = self.nodes[node.path] = node
        if node.entry.kind == REGULAR and node.owner is Owner.HOME:
            self.files[inode] = node
        return node

    def _is_known(self, node: Node) -> bool:
        return (
            node.is_fixed or node.owner is not Owner.HOME or (node.as_of >= self._catalogue.task and not node.made_by)
        )

    def _date(self, parent: Node, node: Node) -> None:
        as_of = self._catalogue.as_of(parent.path, node.name)
        node.as_of = as_of if parent.is_fixed else min(as_of, parent.as_of)

    def _is_current(self, parent: Node, node: Node) -> bool:
        if node.made_by:
            if not (self.is_at_home(parent) and self._catalogue.has_applied(node.made_by, parent.path, node.name)):
                return True
            node.made_by = 0
        entry = self._home_entry(parent, node.name)
        self._date(parent, node)
        if entry.kind == node.entry.kind == DIRECTORY and entry != node.entry:
            node.entry = entry
            self._folder.set_attributes(node.path, entry)
        return entry == node.entry and entry.kind != MISSING

    def _home_entry(self, parent: Node, name: bytes) -> Entry:
        try:
            return self._catalogue.entry(parent.path, name) if self.is_at_home(parent) else NOTHING
        except Refused:
            if parent.is_fixed and not self._territory.is_inside(parent.path):
                return NOTHING  # such as the agent's /root, which the user may not enter at home
            raise

    def _show(self, parent: Node, path: bytes, entry: Entry) -> Node:
        node = Node(parent, path, entry)
        node.is_stub = entry.kind == REGULAR and entry.size_bytes > 0
        self._date(parent, node)
        with self._folder.beside(path):
            return self.add(parent, node, self._folder.create(path, entry))

    def _show_fixed(self, parent: Node, path: bytes, entry: Entry) -> Node:
        node = self._show(parent, path, entry)
        node.is_fixed = True
        return node

    def _borrow(self, parent: Node, path: bytes) -> Node | None:
        """The home has nothing here, but the agent may have software or data of its own."""
        source = self._territory.on_agent(path)
        entry = entry_of(source, status_of(source))
        if entry.kind == MISSING:
            return None
        is_near_root = path.count(b"/") <= 2
        if not self.is_at_home(parent) or b"/." in path or is_system(path) or entry.kind == SPECIAL:
            owner = Owner.AGENT
        elif entry.kind != REGULAR:
            owner = Owner.AGENT if is_near_root else Owner.BORROWED
        elif is_near_root or entry.mode & 0o111:
            owner = Owner.BORROWED
        else:
            return None  # more likely a stale copy of one of the user's files
        return self._graft(parent, path, owner)

    def _graft(self, parent: Node, path: bytes, owner: Owner) -> Node | None:
        source = path if owner is Owner.BOTH else self._territory.on_agent(path)
        entry = entry_of(source, status_of(source))
        if entry.kind == MISSING:
            return None
        node = Node(parent, path, entry, owner)
        node.source = source
        with self._folder.beside(path):
            self._folder.graft(path, source, entry)
        if parent.path in TEMPORARY and not self._territory.is_agents(path) and owner is not Owner.BOTH:
            self.temporary_grafts.add(node)
        return self.add(parent, node, 0)
