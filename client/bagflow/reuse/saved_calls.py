"""The folder in which a named Executor saves its calls, and the lock that gives one Executor the use of it."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import threading
from pathlib import Path

from bagflow.errors import InputError, StorageError

# POSIX locks are not inherited by the script's forks, but neither do they exclude the process that holds them.
_locked_here: set[Path] = set()
_locking = threading.Lock()


def calls_folder(name: str) -> Path:
    import platformdirs

    key = hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:32]
    return platformdirs.user_state_path("bagflow") / "calls" / key


def forget_calls(name: str) -> bool:
    """Delete the calls saved under a name. Returns whether there were any. Raises InputError while they are in use."""
    if not calls_folder(name).is_dir():
        return False
    with contextlib.closing(NameLock(name)) as lock:
        try:
            shutil.rmtree(lock.folder)
        except OSError as error:
            raise StorageError(f"cannot delete {error.filename}: {error.strerror}") from None
    return True


class NameLock:
    """Creates a name's folder, and keeps other Executors out of it until `close` or the end of the process."""

    def __init__(self, name: str) -> None:
        self.folder = calls_folder(name)
        self._name = name
        with _locking:
            if self.folder in _locked_here:
                raise self._in_use("another Executor of this process; shut that down first")
            try:
                self._descriptor = self._acquire()
            except OSError as error:
                raise StorageError(
                    f"cannot save calls in {self.folder}: {error.strerror}; set XDG_STATE_HOME to another place"
                ) from None
            _locked_here.add(self.folder)

    def close(self) -> None:
        with _locking:
            os.close(self._descriptor)
            _locked_here.remove(self.folder)

    def _acquire(self) -> int:
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        # The lock lies beside the folder and is never deleted, so that all who want it open the same file.
        descriptor = os.open(self.folder.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)
        with contextlib.ExitStack() as on_error:
            on_error.callback(os.close, descriptor)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
                holder = os.read(descriptor, 256).decode(errors="replace") or "another process"
                raise self._in_use(f"an Executor in {holder}; wait for that to end") from None
            with contextlib.suppress(OSError):  # `forget` must work on a full disk
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {os.uname().nodename}".encode())
            self.folder.mkdir(0o700, exist_ok=True)
            on_error.pop_all()
        return descriptor

    def _in_use(self, by_whom: str) -> InputError:
        return InputError(f"the name {self._name!r} is in use by {by_whom}")
