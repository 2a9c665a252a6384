"""A mapping that spills to disk, for whatever a client must remember about each task of a bag of any size."""

import threading
import weakref
from typing import Any

from bagflow.errors import StorageError


class DiskMap:
    """Maps bytes or numbers to bytes, in SQLite's nameless temporary database. Any thread may use it."""

    def __init__(self) -> None:
        import sqlite3

        self._failure = sqlite3.OperationalError
        self._lock = threading.Lock()
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close).atexit = False
        self._query("PRAGMA journal_mode = OFF")
        self._query("CREATE TABLE items (key PRIMARY KEY, value)")

    def get(self, key: bytes | int) -> bytes | None:
        return self._query("SELECT value FROM items WHERE key = ?", key)

    def put(self, key: bytes | int, value: bytes) -> None:
        self._query("REPLACE INTO items VALUES (?, ?)", key, value)

    def setdefault(self, key: bytes | int, value: bytes) -> bytes:
        if (held := self.get(key)) is not None:
            return held
        self.put(key, value)
        return value

    def pop(self, key: bytes | int) -> bytes | None:
        value = self.get(key)
        self._query("DELETE FROM items WHERE key = ?", key)
        return value

    def _query(self, statement: str, *parameters: Any) -> bytes | None:
        try:
            with self._lock:
                row = self._database.execute(statement, parameters).fetchone()
        except self._failure as error:
            raise StorageError(f"cannot write a temporary file ({error}); set TMPDIR to a place with room") from None
        return row[0] if row else None
