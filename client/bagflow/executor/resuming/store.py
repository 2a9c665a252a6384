"""The database of one name's saved calls. Later releases must open this format, and a newer one is refused.

A name's folder is `~/.local/state/bagflow/calls/KEY`, where KEY is the first 32 hexadecimal digits of the name's
SHA-256. It holds `calls.sqlite`, whose `user_version` is the format's, and in `values/` each value over 256 KiB.

A row of each table holds:

- `runs`: one Executor, with its bag, when it was active, and whether it shut down.
- `codes`: one version of a function, with its digest, its name, and JSON with a digest of each part.
- `calls`: one success. `key` is the call's 16-byte digest and its count among equal calls in decimal, and `run` is
  the last run that used it. `value` is a pickle, or is empty if the pickle is in `values/` under the key in
  hexadecimal. `details` is empty, or a `Result` of `bag.proto` with the footprint, the output and that file's SHA-256.
- `new_calls`: the same, for the latest run. The next run moves these rows to `calls`.
- `lasting`: what a worker took in at some `position`, and may have kept for later calls. `names` is JSON with digests
  of modules, the variables read and, at position 1, digests of all variables. `details` is a `Result` with a footprint.
  A call depends on its worker's rows up to its own `position`.
- `native_reads`: the files that one call's compiled code read, and their `count`.
- `outputs`: a path that a function's calls wrote.
- `versions`: a size and time with which a run left such a path.

A stored pickle names no module of bagflow. A class of the script is a persistent id: its qualified name, and its place
among the call's classes of that name.
"""

import contextlib
import ctypes
import hashlib
import itertools
import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bagflow.errors import StorageError
from bagflow.reuse.saved_calls import NameLock
from bagflow_proto.limits import KIB

FORMAT_VERSION = 1
MAX_UNUSED_S = 30 * 24 * 3600
MAX_SIZE_BYTES = 10 * 2**30
# A larger value is a file, which the database's log need not copy.
MAX_INLINE_VALUE_BYTES = 256 * KIB

# SQLite takes at least 999 parameters in a statement.
_MAX_PARAMETERS = 999
_CALL_COLUMNS = "key BLOB NOT NULL, code BLOB, run INTEGER, worker INTEGER, position INTEGER, value BLOB, details BLOB"
_SCHEMA = f"""
    PRAGMA auto_vacuum = FULL;
    BEGIN;
    CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, bag TEXT, began_unix_s REAL, active_until_unix_s REAL,
        has_ended INTEGER);
    CREATE TABLE codes (digest BLOB PRIMARY KEY, label TEXT, run INTEGER, parts TEXT);
    CREATE INDEX codes_by_label ON codes (label, run);
    CREATE TABLE calls ({_CALL_COLUMNS}, PRIMARY KEY (key));
    CREATE TABLE new_calls ({_CALL_COLUMNS});
    CREATE TABLE lasting (worker INTEGER, position INTEGER, names TEXT, details BLOB, PRIMARY KEY (worker, position));
    CREATE TABLE native_reads (worker INTEGER, key BLOB, count INTEGER, details BLOB);
    CREATE INDEX native_reads_by_call ON native_reads (worker, key);
    CREATE TABLE outputs (code BLOB, path BLOB, saved_unix_s REAL, since_unix_s REAL, is_shared INTEGER,
        PRIMARY KEY (code, path));
    CREATE TABLE versions (code BLOB, path BLOB, run INTEGER, size_bytes INTEGER, mtime_ns INTEGER,
        PRIMARY KEY (code, path, run, size_bytes, mtime_ns)) WITHOUT ROWID;
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""


class SavedCall(NamedTuple):
    """A row of `calls`."""

    key: bytes
    code: bytes
    run: int  # the last that made or reused it
    worker: int
    position: int  # how many of the worker's lasting uses it may depend on
    value: bytes  # empty if it is in a file
    details: bytes  # a Result with the footprint, the output and the digest of that file, or empty


def insert_rows(database: sqlite3.Connection, start: str, rows: Sequence[Sequence[object]], end: str = "") -> None:
    """Inserts many rows with each statement. `executemany` would wait for the GIL after every row."""
    width = len(rows[0]) if rows else 1
    marks, at_once = f"({','.join('?' * width)})", _MAX_PARAMETERS // width
    done = 0
    while done < len(rows):
        # Statements of a few sizes stay in the connection's cache.
        count = min(at_once, 1 << (len(rows) - done).bit_length() - 1)
        values = list(itertools.chain.from_iterable(rows[done : done + count]))
        database.execute(f"{start} VALUES {','.join([marks] * count)} {end}", values)
        done += count


class CallStore:
    """One run's use of the database. Any thread may call it. Its methods raise StorageError.

    A run appends to `new_calls`, which has no index and so costs one write for many calls. The next run moves those
    rows to `calls`, where it looks them up.
    """

    def __init__(self, name: str, bag: str) -> None:
        self._name = name
        self._name_lock = NameLock(name)
        self._path = self._name_lock.folder / "calls.sqlite"
        self._values = self._name_lock.folder / "values"
        self._lock = threading.RLock()
        with contextlib.ExitStack() as on_error, self._reporting():
            on_error.callback(self._name_lock.close)
            self._values.mkdir(0o700, exist_ok=True)
            if not self._path.exists():
                self._path.touch(0o600)
            self._database = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
            on_error.callback(self._database.close)
            self._prepare()
            self.earlier_bags = [bag for (bag,) in self.query("SELECT bag FROM runs")]
            self.has_earlier_calls = bool(self.query("SELECT 1 FROM calls LIMIT 1"))
            now = time.time()
            self.query("INSERT INTO runs VALUES (NULL, ?, ?, ?, 0)", bag, now, now)
            self.run: int = self.query("SELECT max(id) FROM runs")[0][0]
            on_error.pop_all()
        _stores.add(self)

    def query(self, statement: str, *parameters: object) -> list[Any]:
        with self._lock:
            try:
                return self._database.execute(statement, parameters).fetchall()
            except sqlite3.Error as error:
                raise self._failure(error) from None

    def insert(self, start: str, rows: Sequence[Sequence[object]], end: str = "") -> None:
        """Within `transaction`."""
        insert_rows(self._database, start, rows, end)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock, self._reporting():
            self._database.execute("BEGIN")
            try:
                yield
                self._database.execute("COMMIT")
            finally:
                self._database.rollback()

    def find(self, key: bytes) -> SavedCall | None:
        rows = self.query("SELECT * FROM calls WHERE key = ?", key)
        return SavedCall(*rows[0]) if rows else None

    def mark_reused(self, keys: Sequence[bytes]) -> None:
        """Within `transaction`."""
        for start in range(0, len(keys), _MAX_PARAMETERS - 1):
            some = keys[start : start + _MAX_PARAMETERS - 1]
            self.query(f"UPDATE calls SET run = ? WHERE key IN ({','.join('?' * len(some))})", self.run, *some)

    def note_activity(self, until_unix_s: float) -> None:
        self.query("UPDATE runs SET active_until_unix_s = ? WHERE id = ?", until_unix_s, self.run)

    def has_code(self, digest: bytes) -> bool:
        return bool(self.query("SELECT 1 FROM codes WHERE digest = ? AND run < ?", digest, self.run))

    def earlier_parts(self, label: str) -> list[dict[str, bytes]]:
        """Of the latest versions of a function that earlier runs saved calls of."""
        rows = self.query(
            "SELECT parts FROM codes WHERE label = ? AND run < ? ORDER BY run DESC LIMIT 32", label, self.run
        )
        return [{part: bytes.fromhex(digest) for part, digest in json.loads(parts).items()} for (parts,) in rows]

    def add_code(self, digest: bytes, label: str, parts: dict[str, bytes]) -> None:
        text = json.dumps({part: each[:8].hex() for part, each in parts.items()})
        self.query("INSERT OR IGNORE INTO codes VALUES (?, ?, ?, ?)", digest, label, self.run, text)

    def write_value(self, key: bytes, value: bytes | memoryview) -> bytes:
        """Returns the digest by which `read_value` tells a whole file from one that a crash cut short."""
        with self._reporting(), open(self._values / key.hex(), "wb", opener=_open_private) as file:
            try:
                file.write(value)
                file.flush()
            except OSError:
                os.unlink(file.name)
                raise
        return hashlib.sha256(value).digest()

    def read_value(self, key: bytes, digest: bytes) -> bytes | None:
        try:
            value = (self._values / key.hex()).read_bytes()
        except OSError:
            return None
        return value if hashlib.sha256(value).digest() == digest else None

    def close(self) -> None:
        with self._lock, contextlib.closing(self._name_lock), contextlib.closing(self._database), self.transaction():
            self.query("UPDATE runs SET has_ended = 1, active_until_unix_s = ? WHERE id = ?", time.time(), self.run)
            self._drop_unused()

    def _prepare(self) -> None:
        # In this mode the log needs no shared memory, so the state directory may be on a network file system.
        self.query("PRAGMA locking_mode = EXCLUSIVE")
        [(version,)] = self.query("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise StorageError(
                f"the calls of the name {self._name!r} were saved by a newer bagflow; upgrade, or use another name"
            )
        if not version:
            self._database.executescript(_SCHEMA)
        # A commit then outlives the process without waiting for the disk, and a power cut loses only the last ones.
        self.query("PRAGMA journal_mode = WAL")
        self.query("PRAGMA synchronous = NORMAL")
        with self.transaction():
            self.query("REPLACE INTO calls SELECT * FROM new_calls ORDER BY key, rowid")
            self.query("DELETE FROM new_calls")

    def _drop_unused(self) -> None:
        """Drops the calls of the oldest runs, and never those that this run made or reused."""
        [(last,)] = self.query(
            "SELECT coalesce(max(id), 0) FROM runs WHERE active_until_unix_s < ?", time.time() - MAX_UNUSED_S
        )
        files = {entry.name: entry.stat().st_size for entry in os.scandir(self._values)}
        [(database_bytes,)] = self.query("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        if (excess_bytes := database_bytes + sum(files.values()) - MAX_SIZE_BYTES) > 0:
            self._database.create_function("file_bytes", 1, lambda key: files.get(key.hex(), 0))
            sizes = "SELECT run, sum(64 + length(value) + length(details) + file_bytes(key)) FROM calls GROUP BY run"
            for run, size_bytes in self.query(f"{sizes} ORDER BY run"):
                if excess_bytes > 0:
                    last, excess_bytes = max(last, run), excess_bytes - size_bytes
        if not (last := min(last, self.run - 1)):
            return
        for table, column in (("calls", "run"), ("versions", "run"), ("runs", "id")):
            self.query(f"DELETE FROM {table} WHERE {column} <= ?", last)
        kept = "SELECT {0} FROM calls UNION SELECT {0} FROM new_calls".format
        self.query(f"DELETE FROM codes WHERE digest NOT IN ({kept('code')})")
        self.query("DELETE FROM outputs WHERE code NOT IN (SELECT digest FROM codes)")
        for table in ("lasting", "native_reads"):
            self.query(f"DELETE FROM {table} WHERE worker NOT IN ({kept('worker')})")
        in_files = "SELECT key FROM calls WHERE value = x'' UNION SELECT key FROM new_calls WHERE value = x''"
        for name in files.keys() - {key.hex() for (key,) in self.query(in_files)}:
            (self._values / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> StorageError:
        is_damaged = type(error) is sqlite3.DatabaseError
        remedy = "; start afresh with `bagflow forget` and that name" if is_damaged else ""
        reason = getattr(error, "strerror", error)
        return StorageError(f"cannot use the saved calls of {self._name!r} in {self._path.parent}: {reason}{remedy}")


_stores = weakref.WeakSet[CallStore]()


def _abandon_stores() -> None:
    """A forked child must never close its parent's database, since that would write back and delete the log."""
    for store in _stores:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(store._database))


os.register_at_fork(after_in_child=_abandon_stores)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
