"""Numbers the equal calls of one run, in memory that does not grow with the number of calls."""

import sqlite3

from bagflow.errors import StorageError
from bagflow.executor.resuming.store import insert_rows

_IN_MEMORY = 32_768
_FILTER_BITS = 1 << 25


class Occurrences:
    """Counts digests. Older counts go to a temporary database, and a bitmap spares most new digests a look there."""

    def __init__(self) -> None:
        self._recent: dict[bytes, int] = {}
        self._database: sqlite3.Connection | None = None
        self._filter = bytearray()

    def count(self, digest: bytes) -> int:
        """How often the digest has been counted, this time included. Raises StorageError."""
        try:
            count = self._recent.get(digest) or self._older_count(digest)
            self._recent[digest] = count + 1
            if len(self._recent) >= _IN_MEMORY:
                self._move_to_disk()
        except sqlite3.Error as error:
            raise StorageError(f"cannot write a temporary file ({error}); set TMPDIR to a place with room") from None
        return count + 1

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _older_count(self, digest: bytes) -> int:
        if self._database is None:
            return 0
        bit = hash(digest) % _FILTER_BITS
        if not self._filter[bit >> 3] >> (bit & 7) & 1:
            return 0
        row = self._database.execute("SELECT count FROM counts WHERE digest = ?", (digest,)).fetchone()
        return row[0] if row else 0

    def _move_to_disk(self) -> None:
        if self._database is None:
            self._database = sqlite3.connect("", check_same_thread=False)
            self._database.execute("PRAGMA journal_mode = OFF")
            self._database.execute("CREATE TABLE counts (digest PRIMARY KEY, count) WITHOUT ROWID")
            self._filter = bytearray(_FILTER_BITS // 8)
        for digest in self._recent:
            bit = hash(digest) % _FILTER_BITS
            self._filter[bit >> 3] |= 1 << (bit & 7)
        insert_rows(self._database, "REPLACE INTO counts", sorted(self._recent.items()))
        self._recent.clear()
