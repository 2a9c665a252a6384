"""The ledger's SQLite file: its schema, how it is opened, and what its errors mean."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from bagflow_common.errors import BadInput
from bagflow_common.files.mounts import is_on_network

SCHEMA_VERSION = 1

_SCHEMA = f"""
BEGIN;
-- One row. `last_entry` keeps entry ids rising when the newest entries are erased.
CREATE TABLE ledger (id INTEGER NOT NULL, last_entry INTEGER NOT NULL);
INSERT INTO ledger VALUES (max(1, random() & 0x7fffffffffffffff), 0);
-- `keeper` is the agent's id less 2^63, so that it sorts as the id does. SQLite has no checksums of its own.
CREATE TABLE entries (
    id INTEGER PRIMARY KEY, bag TEXT NOT NULL, term INTEGER NOT NULL, keeper INTEGER NOT NULL,
    number INTEGER NOT NULL, head_crc INTEGER NOT NULL, body_crc INTEGER NOT NULL,
    head BLOB NOT NULL, body BLOB NOT NULL, UNIQUE (bag, term, keeper, number)
);
-- Which entries hold tasks (kind 0) or results (kind 1) from each block of task numbers.
CREATE TABLE spans (
    bag TEXT, kind INTEGER, block INTEGER, entry INTEGER, first INTEGER NOT NULL, last INTEGER NOT NULL,
    PRIMARY KEY (bag, kind, block, entry)
) WITHOUT ROWID;
-- `is_output` is no longer read.
CREATE TABLE blobs (bag TEXT, digest BLOB, is_output INTEGER, PRIMARY KEY (bag, digest, is_output)) WITHOUT ROWID;
CREATE INDEX blobs_by_digest ON blobs (digest);
CREATE TABLE tombstones (bag TEXT NOT NULL UNIQUE);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""

_SIDE_FILES = ("-wal", "-shm", "-journal")
# Of the file's header (sqlite.org/fileformat2.html).
_MAGIC, _USER_VERSION_BYTES = b"SQLite format 3\0", slice(60, 64)
_ROWS_PER_INSERT = 32
_FIRST_SHRINK_PAGES, _MOST_SHRINK_PAGES = 32, 4096


class Damaged(Exception):
    """The ledger does not hold what was written to it."""


def connect(path: Path, synced: bool) -> sqlite3.Connection:
    """Open the file, creating it if need be. Call this within `translated_errors`."""
    if not path.exists():
        path.touch(mode=0o600)  # SQLite gives its side files the same mode
    _check_untouched(path)
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        version = db.execute("PRAGMA user_version").fetchone()[0]
        _refuse_newer(version, path)  # the header may not show a version that is still in the write-ahead log
        is_new = version == 0
        db.execute(f"PRAGMA synchronous = {'FULL' if synced else 'OFF'}")
        if is_new:
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        # The write-ahead log is not safe on a network file system (sqlite.org/wal.html).
        db.execute(f"PRAGMA journal_mode = {'TRUNCATE' if is_on_network(path) else 'WAL'}")
        # This wipes pages that stay, and `shrink` cuts off the rest. With ON, erasing needs as much room as the bag.
        db.execute("PRAGMA secure_delete = FAST")
        db.execute("PRAGMA journal_size_limit = 8388608")
        if is_new:
            db.executescript(_SCHEMA)
            shrink(db)
    except BaseException:
        db.close()
        raise
    return db


def _check_untouched(path: Path) -> None:
    """Refuses what SQLite must not open, since opening replays or deletes the side files.

    After a crash the file is whole only together with those, so SQLite alone can tell whether it is damaged.
    """
    with path.open("rb") as file:
        header = file.read(_USER_VERSION_BYTES.stop)
    if header.startswith(_MAGIC):
        _refuse_newer(int.from_bytes(header[_USER_VERSION_BYTES], signed=True), path)
    elif not header and (log := Path(f"{path}-wal")).exists() and log.stat().st_size:
        raise Damaged("it is empty, but its write-ahead log is not")


def _refuse_newer(version: int, path: Path) -> None:
    if version > SCHEMA_VERSION:
        raise BadInput(
            f"{path} was written by a newer release of bagflow (schema {version}; this release reads up to "
            f"{SCHEMA_VERSION}). Upgrade bagflow, or give this agent another --state-dir."
        )


def shrink(db: sqlite3.Connection) -> None:
    """Give free pages back to the file system. Moving pages needs room in the log, so the steps start small."""
    step_pages = _FIRST_SHRINK_PAGES
    while True:
        with contextlib.suppress(sqlite3.OperationalError):  # on a full disk, a smaller file may still fit
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if not db.execute("PRAGMA freelist_count").fetchone()[0]:
            return
        db.executescript(f"PRAGMA incremental_vacuum({step_pages})")  # `execute` would stop after one page
        step_pages = min(2 * step_pages, _MOST_SHRINK_PAGES)


def set_aside(path: Path) -> Path:
    aside = path.with_name(f"{path.name}.damaged-{time.time_ns() // 1_000_000}")
    for suffix in (*_SIDE_FILES, ""):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    return aside


def insert(db: sqlite3.Connection, table: str, rows: Sequence[tuple[object, ...]]) -> None:
    """Unlike `executemany`, this does not queue for the GIL again after every row."""
    for start in range(0, len(rows), _ROWS_PER_INSERT):
        some = rows[start : start + _ROWS_PER_INSERT]
        places = f"({','.join('?' * len(some[0]))})"
        db.execute(
            f"INSERT OR IGNORE INTO {table} VALUES {','.join([places] * len(some))}",
            [value for row in some for value in row],
        )


@contextlib.contextmanager
def translated_errors() -> Iterator[None]:
    """Raises `Damaged` for what will stay wrong, and OSError for what may pass."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        # The general code stands for a missing table or an unknown format here, since the SQL is fixed.
        lasting = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in lasting:
            raise Damaged(str(error)) from error
        raise OSError(str(error)) from error
