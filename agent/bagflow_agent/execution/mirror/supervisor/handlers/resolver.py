"""Follows a path as the kernel is about to, so that each step of it is there in time."""

import os
import stat
from typing import NamedTuple

from bagflow_agent.execution.mirror.messages import DIRECTORY, LINK, MISSING, REGULAR
from bagflow_agent.execution.mirror.supervisor.tracking.touches import Touches
from bagflow_agent.execution.mirror.supervisor.view.folder import MirrorFolder, kind_of, status_of
from bagflow_agent.execution.mirror.supervisor.view.listings import Listings, WrongView
from bagflow_agent.execution.mirror.supervisor.view.ownership import Ownership
from bagflow_agent.execution.mirror.supervisor.view.tree import MirrorTree, Owner, PathNode
from bagflow_common.files.paths import MAX_LINKS, is_within, parent_of, shown

_MAX_REMEMBERED = 100_000


class Resolved(NamedTuple):
    """Where a path ends, and what is there."""

    path: bytes
    kind: int
    node: PathNode | None  # what the home has there, if the task has not touched it
    file: PathNode | None  # the home's file that this is, under whatever name
    graft: PathNode | None  # set if it lies in something of the agent's
    is_last: bool  # otherwise the path breaks off here
    bypasses_mirror: bool  # without a namespace, the kernel will look on the agent and not in the mirror
    is_settled: bool  # it is the agent's, and will be for any task

    @property
    def on_agent(self) -> bytes:
        assert self.graft is not None
        return self.graft.source + self.path[len(self.graft.path) :]


def _names(path: bytes) -> list[bytes]:
    """In reverse order."""
    return [name for name in reversed(path.split(b"/")) if name and name != b"."]


class Resolver:
    """Walks a path one name at a time, and has the tree show each step."""

    def __init__(
        self, folder: MirrorFolder, ownership: Ownership, listings: Listings, tree: MirrorTree, touches: Touches
    ) -> None:
        self._folder = folder
        self._ownership = ownership
        self._listings = listings
        self._tree = tree
        self._touches = touches
        self._agent_directories: set[bytes] = set()
        self._settled_directories: dict[bytes, PathNode] = {}  # a walk may begin at these; each with its graft

    def forget(self) -> None:
        self._agent_directories.clear()
        self._settled_directories.clear()

    def resolve(self, pid: int, text: bytes, follows_link: bool) -> Resolved:
        """`text` is absolute. It is as the task wrote it, or as /proc shows it to this process."""
        follows_link = follows_link or text.endswith((b"/", b"/."))
        text, bypasses_mirror = self._enter(text)
        tree, touched = self._tree, self._touches.by_path
        here, _, rest = text.rpartition(b"/")
        graft = self._settled_directories.get(here)
        node = None if graft else tree.nodes.get(here)
        if not graft and (node is None or here in touched or not tree.is_known_directory(node)):
            here, rest, node = b"", text, tree.root
        kind, ahead, links, is_settled = DIRECTORY, _names(rest), 0, node is None or node.is_fixed
        link: PathNode | None = None  # the last of the home's that it led through
        inode = 0
        while ahead and kind == DIRECTORY:
            name, above, target = ahead.pop(), here, b""
            if name == b"..":
                bypasses_mirror |= not self._folder.has_namespace and (not here or graft is not None)
                here = parent_of(here)
                graft = graft if graft is not None and len(here) >= len(graft.path) else None
                node = None if graft or here in touched else tree.nodes.get(here)
                continue
            here += b"/" + name
            if graft is None:
                parent = tree.nodes.get(above)
                is_pristine = parent is not None and parent.entry.kind == DIRECTORY and here not in touched
                node = tree.child(parent, name) if parent and is_pristine else None
                if node is not None and node.owner is not Owner.HOME:
                    graft, node = node, None
            if graft is not None:
                if above == b"/proc":
                    is_settled = False
                    here = b"/proc/%d" % pid if name in (b"self", b"thread-self") else here
                is_settled &= graft.owner is Owner.AGENT and graft not in tree.temporary_grafts
                kind, target = self._on_agent(graft.source + here[len(graft.path) :])
                if is_settled and kind == DIRECTORY and len(self._settled_directories) < _MAX_REMEMBERED:
                    self._settled_directories[here] = graft
            elif node is not None and node.entry.kind != MISSING:
                kind, inode, target = node.entry.kind, node.inode, node.entry.target
                is_settled &= node.is_fixed
            else:
                status = status_of(self._folder.root + here) if touched else None
                kind, inode, is_settled = kind_of(status), status.st_ino if status else 0, False
                target = os.readlink(self._folder.root + here) if kind == LINK else b""
            if kind == LINK and (ahead or follows_link) and links < MAX_LINKS:
                links += 1
                if node is not None:
                    link = node
                    self._follow(node)
                if target.startswith(b"/"):
                    if node is None:  # the home's links were made to lead into the mirror
                        target, bypasses_mirror = self._enter(target)
                    here, graft = b"", None
                else:
                    here, graft = above, graft if graft is not None and len(above) >= len(graft.path) else None
                ahead += _names(target)
                kind, node = DIRECTORY, None if graft or here in touched else tree.nodes.get(here)
        if link is not None and kind == MISSING and self._ownership.is_closed(here):
            raise WrongView(
                f"the link {shown(link.path)} leads to {shown(link.entry.target)}, "
                "which leaves the submitter's machine only if the command names it"
            )
        file = tree.files.get(inode) if graft is None and kind == REGULAR else None
        is_settled &= graft is not None and kind != LINK
        return Resolved(here, kind, node, file, graft, not ahead, bypasses_mirror, is_settled)

    def _follow(self, link: PathNode) -> None:
        if self._touches.reads:
            self._touches.reads.saw(link.path, link.entry)
        target = os.path.normpath(os.path.join(parent_of(link.path) or b"/", link.entry.target))
        for path in self._ownership.learn_cached(target):
            self._tree.reconsider(path)

    def _enter(self, text: bytes) -> tuple[bytes, bool]:
        if is_within(text, self._folder.root):
            return text[len(self._folder.root) :], False
        return text, not self._folder.has_namespace

    def _on_agent(self, path: bytes) -> tuple[int, bytes]:
        if path in self._agent_directories:
            return DIRECTORY, b""
        self._listings.require_software(path)
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                return LINK, os.readlink(path)
        except OSError:
            return MISSING, b""
        if stat.S_ISDIR(status.st_mode) and len(self._agent_directories) < _MAX_REMEMBERED:
            self._agent_directories.add(path)
        return kind_of(status), b""
