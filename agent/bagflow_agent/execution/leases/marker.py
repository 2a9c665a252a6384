"""A bag's marker on disk: a hidden folder with one empty file, whose name is the token.

Every change is one rename, which a file server decides. That takes no locks, and a stale cache can only make it fail.
"""

import contextlib
import errno
import hashlib
import os

from bagflow_agent.core.effects import MARKER_TOKEN, MarkerNews, SwapMarker
from bagflow_common.files.directories import Unfit, shared_directory

PREFIX = ".bagflow-keeper-"
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_SOMEBODY_WAS_FIRST = (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ESTALE)


def swap_marker(swap: SwapMarker) -> MarkerNews:
    """It may block."""
    try:
        directory = shared_directory(swap.directory)
    except Unfit:
        directory = None
    if directory is None:
        return MarkerNews(trouble="the directory is out of reach", is_unusable=True)
    marker = os.path.join(os.fsdecode(directory), PREFIX + hashlib.sha256(swap.bag.encode()).hexdigest()[:16])
    try:
        return MarkerNews(swap.new if swap.old != swap.new and _swap(marker, swap.old, swap.new) else _read(marker))
    except OSError as error:
        return MarkerNews(trouble=error.strerror or str(error), is_unusable=error.errno in _READ_ONLY)


def _swap(marker: str, old: str, new: str) -> bool:
    try:
        if not old:
            _create(marker, new)
        elif new:
            os.rename(os.path.join(marker, old), os.path.join(marker, new))
        else:
            os.unlink(os.path.join(marker, old))
            os.rmdir(marker)
    except OSError as error:
        if error.errno not in _SOMEBODY_WAS_FIRST:
            raise
        return False
    return True


def _create(marker: str, token: str) -> None:
    """A folder cannot be renamed over one that has a file in it."""
    draft = f"{marker}-{token}"
    os.mkdir(draft)
    try:
        os.close(os.open(os.path.join(draft, token), os.O_CREAT | os.O_WRONLY, 0o666))
        os.rename(draft, marker)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(draft, token))
        with contextlib.suppress(OSError):
            os.rmdir(draft)
        raise


def _read(marker: str) -> str:
    try:
        names = os.listdir(marker)
    except FileNotFoundError:
        return ""
    token = min(filter(MARKER_TOKEN.fullmatch, names), default="")
    if names and not token:
        raise OSError(f"something else is in {os.path.basename(marker)}; remove that folder")
    return token
