"""Readies a mirror for its next task."""

import contextlib
import os

from bagflow_agent.execution.mirror.messages import DIRECTORY, REGULAR
from bagflow_agent.execution.mirror.supervisor.tracking.changes import ChangeFinder
from bagflow_agent.execution.mirror.supervisor.tracking.touches import Touch, Touches
from bagflow_agent.execution.mirror.supervisor.view.folder import MirrorFolder
from bagflow_agent.execution.mirror.supervisor.view.tree import MirrorTree, PathNode
from bagflow_common.files.paths import lineage, parent_of


def undo(folder: MirrorFolder, tree: MirrorTree, touches: Touches, changes: ChangeFinder) -> None:
    """After a command, the mirror is as it was before."""
    undone: set[bytes] = set()
    for path, status in changes.statuses.items():
        touch = touches.by_path[path]
        node = touch.node
        if undone and not undone.isdisjoint(lineage(parent_of(path))):
            continue
        is_there = node is not None and status is not None and status.st_ino == node.inode
        if node and is_there and (node.is_fixed or not (touch.is_replaced or node in touches.written)):
            folder.set_attributes(path, node.entry)
        else:
            tree.put_back(path, node)
            undone.add(path)
    for graft in list(tree.temporary_grafts):
        tree.remove(graft)
    touches.clear()
    tree.trim()


def carry_on(
    folder: MirrorFolder, tree: MirrorTree, touches: Touches, changes: ChangeFinder, turn: int, worker: int
) -> None:
    """After a call its changes stay, as they would for the worker's next call on one machine."""
    held = _open_files(worker) if touches.by_path else set()
    touched, stubs = touches.by_path, []
    kept: dict[bytes, Touch] = {}
    originals = {path: tree.files.get(status.st_ino) for path, status in changes.statuses.items() if status}
    for path, status in changes.statuses.items():
        touch, change = touched[path], changes.found.get(path)
        old, parent = tree.nodes.get(path), tree.nodes.get(parent_of(path))
        is_held = status is not None and (status.st_dev, status.st_ino) in held
        if path in changes.scratch or parent is None or parent.entry.kind != DIRECTORY:
            if status is not None:
                kept[path] = touch
            continue
        entry = folder.entry(path, status)
        if old is not None and old.entry.kind == entry.kind == DIRECTORY:
            old.entry, old.made_by = entry, turn if change else old.made_by
            continue
        node = old
        if change is not None or (status and old and status.st_ino != old.inode):
            if old is not None:
                tree.forget(old)
            node = PathNode(parent, path, entry)
            node.made_by = turn
            original = originals.get(path)
            node.is_stub = entry.kind == REGULAR and original is not None and original.is_stub
            tree.add(parent, node, status.st_ino if status else 0)
            if not is_held and (node.is_stub or (change and change.is_appended)):
                stubs.append(node)  # only the home can give its whole content
        if is_held and node is not None and entry.kind == REGULAR:
            kept[path] = again = Touch(node)
            again.is_appended = touch.is_appended
            again.is_rewritten = touch.is_rewritten or not touch.is_appended
    for node in stubs:
        tree.remove(node)
    touches.clear()
    touches.by_path.update(kept)
    touches.written.update(touch.node for touch in kept.values() if touch.node)
    if not kept:
        tree.trim()


def _open_files(pid: int) -> set[tuple[int, int]]:
    """Those open for writing, such as a log that a module set up."""
    files = set()
    with contextlib.suppress(OSError):
        for link in os.scandir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if link.stat(follow_symlinks=False).st_mode & 0o200:
                    status = link.stat()
                    files.add((status.st_dev, status.st_ino))
    return files
