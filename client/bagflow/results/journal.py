"""Remembers what has been applied to a directory, so that each result is applied once, by whichever client.

Agents read it too, through `bagflow_common.files.inherited.journals`.
Bags of one name share a journal, since a later one reuses the results of those before it.
"""

import contextlib
import fcntl
import itertools
import os
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import platformdirs

from bagflow.results.steps import MISSING, FileVersion, Problem, ResultSteps, pack, unpack
from bagflow_common.files.inherited.journals import Unsettled, hashed, query
from bagflow_proto.v1.bag_pb2 import BagSpec

_DAY_S = 86_400
# Far longer than a mesh keeps an unnamed bag that has been delivered.
_KEPT_AFTER_DELIVERY_DAYS = 90
_SCHEMA = """
BEGIN;
CREATE TABLE IF NOT EXISTS batch (root, is_home, is_staged, results);
CREATE TABLE IF NOT EXISTS applied (bag, task, run, succeeded, PRIMARY KEY (bag, task, run)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS applied_runs ON applied (run);
CREATE TABLE IF NOT EXISTS written (path PRIMARY KEY, bag, task, is_whole, kind, size_bytes, mtime_ns) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS appended (path, run, bag, PRIMARY KEY (path, run)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS problems (
    bag, task, path, reason, aside, is_conflict, PRIMARY KEY (bag, task, path)
) WITHOUT ROWID;
COMMIT;
"""


class LastWriter(NamedTuple):
    """The last task to change a path, and the version that it left."""

    bag: str
    task: int
    is_whole: bool  # false if the task only appended
    version: FileVersion


class UnfinishedBatch(NamedTuple):
    """A batch that a client has begun to apply, and has not finished."""

    root: bytes
    is_home: bool
    is_staged: bool  # all of their files are whole
    results: list[ResultSteps]


def _journals() -> Path:
    return platformdirs.user_state_path("bagflow") / "applied"


def made_folder() -> Path:
    """The folder of all journals. Raises OSError."""
    _journals().mkdir(parents=True, exist_ok=True)
    return _journals()


def folder_of(spec: BagSpec) -> Path:
    """The folder that holds a journal for each directory that the bag's files went to."""
    return _journals() / hashed((spec.name or spec.id).encode())


def path_of(spec: BagSpec, root: bytes) -> Path:
    return folder_of(spec) / f"{hashed(root)}.sqlite"


def expire(spec: BagSpec) -> None:
    """Note that an unnamed bag has been delivered, and remove the journals of bags delivered long ago."""
    folder, lists, today = folder_of(spec), _journals() / "delivered", int(time.time() // _DAY_S)
    with contextlib.suppress(OSError):
        if spec.name or not folder.exists():
            return
        lists.mkdir(exist_ok=True)
        with open(lists / str(today), "a") as names:
            print(folder.name, file=names)
        for day in lists.iterdir():
            if day.name.isdigit() and int(day.name) < today - _KEPT_AFTER_DELIVERY_DAYS:
                for name in filter(str.isalnum, day.read_text().split()):
                    if not (_journals() / name / "retried").exists():
                        shutil.rmtree(_journals() / name, ignore_errors=True)
                day.unlink()


def keep(spec: BagSpec) -> None:
    """A retried bag never expires, so its journals must stay too, or its changes could be applied twice."""
    with contextlib.suppress(OSError):
        (folder_of(spec) / "retried").touch()


class OtherSteps(NamedTuple):
    """The journals of the steps before and after a bag, for the same directory."""

    earlier: Sequence[bytes] = ()
    later: Sequence[bytes] = ()

    def has_left(self, path: bytes, version: FileVersion) -> bool:
        """Whether this version is an earlier step's work, and not the user's."""
        return any(version.is_same(left) for left in _versions_left(reversed(self.earlier), path))

    def has_removed(self, path: bytes) -> bool:
        """Whether a later step deleted or renamed the file."""
        return any(left.kind == MISSING for left in _versions_left(self.later, path))


def _versions_left(journals: Iterable[bytes], path: bytes) -> Iterator[FileVersion]:
    for each in journals:
        with contextlib.suppress(Unsettled):
            rows = query(each, "SELECT kind, size_bytes, mtime_ns FROM written WHERE path = ?", path)
            yield from itertools.starmap(FileVersion, rows)


class ApplyJournal:
    """Records which results have been applied to one directory, and which task last wrote each path.

    Use it only while `try_lock` holds. With no path, it lasts as long as this process.
    """

    def __init__(self, path: Path | None) -> None:
        self._lock_file: int | None = None
        if path:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock_file = os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)
        self._database = sqlite3.connect(path or "", check_same_thread=False, isolation_level=None)
        self._is_ready = False

    def close(self) -> None:
        self._database.close()
        if self._lock_file is not None:
            os.close(self._lock_file)

    def try_lock(self) -> bool:
        try:
            if self._lock_file is not None:
                fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(self) -> None:
        if self._lock_file is not None:
            fcntl.flock(self._lock_file, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        if not self._is_ready:
            # WAL needs shared memory, which does not work in a home directory on a network disk.
            self._database.executescript(f"PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = NORMAL; {_SCHEMA}")
            self._is_ready = True
        with self._database:
            self._database.execute("BEGIN")
            yield

    def batch(self) -> UnfinishedBatch | None:
        row = self._database.execute("SELECT * FROM batch").fetchone()
        return UnfinishedBatch(row[0], row[1], row[2], unpack(row[3])) if row else None

    def set_batch(self, batch: UnfinishedBatch | None) -> None:
        self._database.execute("DELETE FROM batch")
        if batch:
            self._database.execute("INSERT INTO batch VALUES (?, ?, ?, ?)", (*batch[:3], pack(batch.results)))

    def runs(self, bag: str, task: int) -> dict[bytes, bool]:
        """The task's runs that have been applied, and whether each succeeded."""
        statement = "SELECT run, succeeded FROM applied WHERE bag = ? AND task = ?"
        return dict(self._database.execute(statement, (bag, task)))

    def knows(self, run: bytes) -> bool:
        return bool(self._database.execute("SELECT 1 FROM applied WHERE run = ?", (run,)).fetchone())

    def add_runs(self, results: Iterable[ResultSteps]) -> None:
        rows = ((result.bag, result.task, result.run, result.succeeded) for result in results)
        self._database.executemany("REPLACE INTO applied VALUES (?, ?, ?, ?)", rows)

    def writer(self, path: bytes) -> LastWriter | None:
        row = self._database.execute("SELECT * FROM written WHERE path = ?", (path,)).fetchone()
        return LastWriter(row[1], row[2], row[3], FileVersion(*row[4:])) if row else None

    def set_writer(self, path: bytes, result: ResultSteps, version: FileVersion, *, is_whole: bool = True) -> None:
        row = path, result.bag, result.task, is_whole, *version[:3]
        self._database.execute("REPLACE INTO written VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def has_appended(self, path: bytes, run: bytes) -> bool:
        return bool(self._database.execute("SELECT 1 FROM appended WHERE path = ? AND run = ?", (path, run)).fetchone())

    def add_append(self, path: bytes, result: ResultSteps) -> None:
        self._database.execute("REPLACE INTO appended VALUES (?, ?, ?)", (path, result.run, result.bag))

    def drop_appends(self, path: bytes, except_of_bag: str = "") -> None:
        self._database.execute("DELETE FROM appended WHERE path = ? AND bag != ?", (path, except_of_bag))

    def problems(self, bag: str, task: int) -> list[Problem]:
        statement = "SELECT path, reason, aside, is_conflict FROM problems WHERE bag = ? AND task = ?"
        return [Problem(*row) for row in self._database.execute(statement, (bag, task))]

    def add_problem(self, result: ResultSteps, problem: Problem) -> None:
        self._database.execute("REPLACE INTO problems VALUES (?, ?, ?, ?, ?, ?)", (result.bag, result.task, *problem))

    def drop_problems(self, result: ResultSteps) -> None:
        self._database.execute("DELETE FROM problems WHERE bag = ? AND task = ?", (result.bag, result.task))

    def drop_bag(self, bag: str) -> bool:
        """Returns whether another bag still needs the journal."""
        for table in ("applied", "problems"):
            self._database.execute(f"DELETE FROM {table} WHERE bag = ?", (bag,))
        return bool(self._database.execute("SELECT 1 FROM applied").fetchone())
