"""Tells what a task made for the user from what its programs merely left lying about."""

import os
import stat

from bagflow_agent.execution.mirror.supervisor.tracking.touches import Touch
from bagflow_agent.execution.mirror.supervisor.view.ownership import Ownership
from bagflow_agent.execution.mirror.supervisor.view.tree import MirrorTree
from bagflow_common.files.paths import TEMPORARY, lineage, parent_of


def find_scratch(
    ownership: Ownership,
    tree: MirrorTree,
    touched: dict[bytes, Touch],
    statuses: dict[bytes, os.stat_result | None],
    words: bytes,
    has_deleted: bool,
) -> set[bytes]:
    """The paths that do not go home. If the task deleted a user's file, any new file may be all that is left of it."""
    scratch: set[bytes] = set()
    temporary: dict[bytes, bool] = {}  # new and unnamed in /tmp; true in a directory like those of `mktemp -d`
    wanted: list[bytes] = []
    for path, status in statuses.items():
        touch, (parent, _, name) = touched[path], path.rpartition(b"/")
        mode = status.st_mode if status else 0
        is_new = touch.node is None and not (status and status.st_ino in tree.files)
        is_recompiled = name.endswith(b".pyc") and status is not None and status.st_ino not in tree.files
        if (is_new or is_recompiled) and (
            name == b"__pycache__" or parent.endswith(b"/__pycache__") or stat.S_ISSOCK(mode)
        ):
            scratch.add(path)
            continue
        if ownership.is_inside(path):
            continue
        is_left = ownership.is_unnamed_setting(path, words) and (not tree.is_live or ownership.is_cached(path))
        is_left |= is_new and ownership.is_agents(path) and name not in words
        if parent in temporary or (is_new and parent in TEMPORARY and name not in words and not is_left):
            temporary[path] = temporary.get(parent, False) or mode == stat.S_IFDIR | stat.S_IRWXU
            # A call may return the name of a temporary file. One that was renamed is a library's cache.
            is_unique = (
                touch.is_exclusive and touch.has_arrived if tree.is_live else touch.is_exclusive or temporary[path]
            )
            is_left = is_unique or not stat.S_ISREG(mode)
        is_users_data = has_deleted and b"/.cache/" not in path if is_new else touch.has_arrived and touch.node is None
        if is_left and not (stat.S_ISREG(mode) and is_users_data):
            scratch.add(path)
        elif status is not None:
            wanted.append(parent_of(path))
    return scratch.difference(*map(lineage, set(wanted)))
