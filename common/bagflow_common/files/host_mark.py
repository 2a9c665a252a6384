"""Shows other hosts that a lock is held.

On GPFS, and on some mounts of Lustre and NFS, `flock` binds only the host that took it. So the process that has the
lock also keeps rewriting a file, its mark. A process that gets the lock on another host first watches that file.
"""

import contextlib
import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

log = logging.getLogger(__name__)

HOLDER_FILE = "holder"  # the mark in a state directory
RENEW_EVERY_S = 3.0
SILENCE_S = 15.0  # a process whose mark is unchanged for so long counts as dead
_WATCH_EVERY_S = 0.25


def holder_elsewhere(path: Path) -> str:
    """The other host that keeps this mark, or "". Call it with the lock held. It blocks for up to SILENCE_S."""
    mark = _read(path)
    if not mark or mark[0] == _boot_id():
        return ""
    import psutil

    host = mark[1]
    with contextlib.suppress(FileNotFoundError):
        if host == socket.gethostname() and path.stat().st_mtime < psutil.boot_time():
            return ""  # this host left it, before it was restarted
    log.info("checking whether %s still uses %s", host, path.parent)
    deadline = time.monotonic() + SILENCE_S
    while time.monotonic() < deadline:
        time.sleep(_WATCH_EVERY_S)
        if (later := _read(path)) != mark:
            return later[1] if later else ""
    return ""


@contextlib.contextmanager
def marking(path: Path, taken_over: Callable[[str], None]) -> Iterator[None]:
    """Keep rewriting the mark. If another host takes it while this process is frozen, `taken_over` gets its name."""
    boot_id, is_done = _boot_id(), threading.Event()

    def write(count: int) -> None:
        # Writing in place needs no room on a full disk. NFS shows the change to others when the file is closed.
        with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(os.fsencode(f"{boot_id}\n{socket.gethostname()}\n{os.getpid()}.{count}\n"))
            file.truncate()

    def other_host() -> str:
        return mark[1] if (mark := _read(path)) and mark[0] != boot_id else ""

    def renew() -> None:
        for count in itertools.count(1):
            if is_done.wait(RENEW_EVERY_S):
                return
            if host := other_host():
                taken_over(host)
                return
            write(count)

    write(0)
    (thread := threading.Thread(target=renew, name="bagflow-mark", daemon=True)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
        if not other_host():
            with contextlib.suppress(OSError):
                path.unlink()


def _read(path: Path) -> list[str]:
    """The mark's boot id, host name and count, or nothing."""
    try:
        lines = path.read_text(errors="replace").splitlines()
    except OSError:
        return []
    return lines if len(lines) >= 3 else []


def _boot_id() -> str:
    """Processes with the same boot id share a kernel, and so see each other's locks."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()
