"""An agent's durable copy of its bags' logs. Every method blocks; use it from one thread at a time."""

import contextlib
import logging
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pyroaring import BitMap

from bagflow_agent.core.versions import Keepership, Version
from bagflow_agent.storage import database
from bagflow_agent.storage.database import Damaged
from bagflow_common.errors import BadInput
from bagflow_common.tasksets import span, unpack
from bagflow_proto.limits import BATCH_BYTES, KIB, MAX_BAGS
from bagflow_proto.v1.bag_pb2 import Body, Entry, Head

log = logging.getLogger(__name__)

TASKS, RESULTS = 0, 1
# An index row for each block of 256 tasks, rather than for each task, makes a batch cost what one task does.
_BLOCK_BITS = 8
_KEEPER_BIAS = 2**63
_MAX_ENTRIES_PER_READ = 4096
RESERVE_BYTES = 512 * KIB
_ALL, _ENTRIES_ERASED_WITHIN_RESERVE = -1, 32
_DIGESTS_PER_QUERY = 256
_MAX_KNOWN_BLOBS = 1024
_WITNESS = struct.Struct("<QQ")  # the ledger's id and its last entry's


class Ledger:
    """The entries of every bag that this agent holds, and the tombstones of forgotten bags.

    Methods raise `Damaged`, or OSError if the disk refuses for now. A failed write changes nothing.
    """

    def __init__(self, state_dir: Path, *, disposable: bool = False) -> None:
        """A disposable ledger outlives its process but not a crash of the machine, and never waits for the disk."""
        self.is_synced = not disposable
        self._known_blobs: set[tuple[object, ...]] = set()  # rows that need not be inserted again
        self.path = state_dir / "ledger.sqlite"
        self._reserve = state_dir / "ledger.reserve"
        try:
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                self._open()
            except Damaged as damage:
                self.set_aside(damage)
                self._open()
            self._check_witness()
            self._fill_reserve()
            half_erased = "SELECT bag FROM tombstones WHERE bag IN (SELECT bag FROM entries)"
            for (bag,) in self._db.execute(half_erased).fetchall():
                self.erase([(bag, True)])
        except OSError as error:
            raise BadInput(f"cannot open the ledger {self.path}: {error}") from error

    def _open(self) -> None:
        with database.translated_errors(), contextlib.ExitStack() as on_failure:
            self._db = on_failure.enter_context(contextlib.closing(database.connect(self.path, self.is_synced)))
            if (verdict := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise Damaged(verdict.splitlines()[-1])
            for head, head_crc, body, body_crc in self._db.execute(
                "SELECT head, head_crc, body, body_crc FROM entries"
            ):
                _verified(head, head_crc)
                _verified(body, body_crc)
            self.ledger_id: int = self._db.execute("SELECT id FROM ledger").fetchone()[0]
            self._last_entry: int = self._db.execute(
                "SELECT max(last_entry, coalesce((SELECT max(id) FROM entries), 0)) FROM ledger"
            ).fetchone()[0]
            on_failure.pop_all()

    def _check_witness(self) -> None:
        """SQLite silently drops a damaged write-ahead log, so a second file says how far the ledger had come."""
        self._witness = os.open(self.path.with_suffix(".witness"), os.O_RDWR | os.O_CREAT, 0o600)
        ledger_id, last_entry = _WITNESS.unpack(os.read(self._witness, _WITNESS.size).ljust(_WITNESS.size, b"\0"))
        if ledger_id == self.ledger_id and last_entry > self._last_entry:
            log.warning(
                "the ledger %s is damaged: its newest entries are gone. Bags will be recovered from their copies.",
                self.path,
            )
            # The ledger takes a new id, since it may have granted permits that it no longer knows of.
            with database.translated_errors():
                self._db.execute("UPDATE ledger SET id = ?", (self.ledger_id + 1,))
            self.ledger_id += 1
        self._update_witness()

    def _update_witness(self) -> None:
        with contextlib.suppress(OSError):  # a witness that lags raises no false alarm
            os.pwrite(self._witness, _WITNESS.pack(self.ledger_id, self._last_entry), 0)

    def close(self) -> None:
        self._db.close()
        os.close(self._witness)

    def set_aside(self, damage: Damaged) -> None:
        """Move the closed file out of the way, so that the next ledger here starts empty."""
        log.error(
            "the ledger %s is damaged (%s). It was set aside as %s; bags will be recovered from their copies.",
            self.path,
            damage,
            database.set_aside(self.path).name,
        )

    def load(self) -> tuple[dict[str, Iterator[Head]], list[str]]:
        """The heads of every bag in stamp order, to be read before any other use, and the forgotten bags."""
        bags = self._db.execute("SELECT DISTINCT bag FROM entries").fetchall()
        return {bag: self._heads(bag) for (bag,) in bags}, self.tombstones()

    def _heads(self, bag: str) -> Iterator[Head]:
        for (head,) in self._db.execute("SELECT head FROM entries WHERE bag = ? ORDER BY term, keeper, number", (bag,)):
            yield Head.FromString(head)

    def tombstones(self) -> list[str]:
        """Oldest first."""
        return [bag for (bag,) in self._db.execute("SELECT bag FROM tombstones ORDER BY rowid")]

    def write(self, additions: Iterable[tuple[str, Entry]]) -> None:
        """Add entries to their bags in one synced commit. Those already held are ignored."""
        entries: list[tuple[object, ...]] = []
        spans: list[tuple[object, ...]] = []
        blobs: list[tuple[object, ...]] = []
        for entry_id, (bag, entry) in enumerate(additions, self._last_entry + 1):
            head, packed_body = entry.head, entry.body
            packed_head, stamp = head.SerializeToString(), head.stamp
            place = (entry_id, bag, stamp.term, stamp.keeper - _KEEPER_BIAS, stamp.number)
            entries.append((*place, zlib.crc32(packed_head), zlib.crc32(packed_body), packed_head, packed_body))
            body = Body.FromString(packed_body)
            if tasks := body.tasks:
                spans += _spans(bag, TASKS, entry_id, span(tasks[0].number, tasks[-1].number))
            if body.results:
                spans += _spans(
                    bag, RESULTS, entry_id, unpack(head.succeeded) | unpack(head.failed) | unpack(head.lost)
                )
            blobs += [(bag, blob.digest, False) for blob in head.blobs]
        with self._transaction():
            changes = self._db.total_changes
            database.insert(self._db, "entries", entries)
            if self._db.total_changes - changes < len(entries):  # the ids of repeats are used up too
                self._db.execute("UPDATE ledger SET last_entry = ?", (self._last_entry + len(entries),))
            database.insert(self._db, "spans", spans)
            database.insert(self._db, "blobs", [row for row in blobs if row not in self._known_blobs])
        if len(self._known_blobs) > _MAX_KNOWN_BLOBS:
            self._known_blobs.clear()
        self._known_blobs.update(blobs)
        self._last_entry += len(entries)
        self._update_witness()

    def erase(self, erasures: Sequence[tuple[str, bool]]) -> list[bytes]:
        """Takes each bag and whether it is forgotten, and returns their blobs' digests. It works on a full disk too."""
        with database.translated_errors():
            query = "SELECT DISTINCT digest FROM blobs WHERE bag = ?"
            digests = {digest: None for bag, _ in erasures for (digest,) in self._db.execute(query, (bag,))}
        self._known_blobs.clear()
        try:
            self._erase(erasures, _ALL)
        except OSError:
            self._reserve.unlink(missing_ok=True)
            for erasure in erasures:
                self._erase([erasure], _ENTRIES_ERASED_WITHIN_RESERVE)
        self._fill_reserve()
        return list(digests)

    def _erase(self, erasures: Sequence[tuple[str, bool]], entries_per_commit: int) -> None:
        """Newest first, so that what a crash leaves is still a valid copy."""
        newest = "SELECT id FROM entries WHERE bag = ? ORDER BY term DESC, keeper DESC, number DESC LIMIT ?"
        is_done = False
        while not is_done:
            with self._transaction():
                self._db.execute("UPDATE ledger SET last_entry = ?", (self._last_entry,))
                if tombstones := [(bag,) for bag, is_forgotten in erasures if is_forgotten]:
                    database.insert(self._db, "tombstones", tombstones)
                    self._db.execute(
                        "DELETE FROM tombstones WHERE rowid <= (SELECT max(rowid) FROM tombstones) - ?", (MAX_BAGS,)
                    )
                for bag, _ in erasures:
                    erased = self._db.execute(f"DELETE FROM entries WHERE id IN ({newest})", (bag, entries_per_commit))
                    if is_done := erased.rowcount != entries_per_commit:
                        self._db.execute("DELETE FROM spans WHERE bag = ?", (bag,))
                        self._db.execute("DELETE FROM blobs WHERE bag = ?", (bag,))
            with contextlib.suppress(OSError), database.translated_errors():  # later writes reuse the room anyway
                database.shrink(self._db)

    def _fill_reserve(self) -> None:
        """Deleting needs room too, so some is kept for when the disk is full."""
        with contextlib.suppress(OSError), open(os.open(self._reserve, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)

    def unreferenced(self, digests: Sequence[bytes]) -> list[bytes]:
        found: list[bytes] = []
        with database.translated_errors():
            for start in range(0, len(digests), _DIGESTS_PER_QUERY):
                some = digests[start : start + _DIGESTS_PER_QUERY]
                asked = f"VALUES {','.join(['(?)'] * len(some))}"
                query = f"SELECT column1 FROM ({asked}) WHERE column1 NOT IN (SELECT digest FROM blobs)"
                found += (digest for (digest,) in self._db.execute(query, some))
        return found

    def entries(self, bag: str, after: Version, up_to: Version) -> list[Entry]:
        """About BATCH_BYTES of the entries between two versions, in stamp order."""
        found: list[Entry] = []
        size_bytes = 0
        with database.translated_errors():
            for keepership, last in sorted(up_to.items()):
                rows = self._db.execute(
                    "SELECT head, head_crc, body, body_crc FROM entries"
                    " WHERE bag = ? AND term = ? AND keeper = ? AND number > ? AND number <= ? ORDER BY number",
                    (bag, keepership.term, keepership.keeper - _KEEPER_BIAS, after.get(keepership, 0), last),
                )
                with contextlib.closing(rows):
                    for head, head_crc, body, body_crc in rows:
                        entry = Entry(body=_verified(body, body_crc))
                        entry.head.MergeFromString(_verified(head, head_crc))
                        found.append(entry)
                        size_bytes += len(head) + len(body)
                        if size_bytes >= BATCH_BYTES or len(found) == _MAX_ENTRIES_PER_READ:
                            return found
        return found

    def locate(self, bag: str, kind: int, tasks: BitMap) -> list[tuple[int, int, int]]:
        """(entry id, first task, last task) of the entries that may hold these tasks, or their results."""
        found: list[tuple[int, int, int]] = []
        with database.translated_errors():
            for block, first, last in _blocks(tasks):
                found += self._db.execute(
                    "SELECT entry, first, last FROM spans JOIN entries ON entry = id"
                    " WHERE spans.bag = ? AND kind = ? AND block = ? AND last >= ? AND first <= ?",
                    (bag, kind, block, first, last),
                )
        return found

    def entry_id(self, bag: str, keepership: Keepership, number: int) -> int | None:
        query = "SELECT max(id) FROM entries WHERE bag = ? AND term = ? AND keeper = ? AND number = ?"
        with database.translated_errors():
            stamp = (keepership.term, keepership.keeper - _KEEPER_BIAS, number)
            entry_id: int | None = self._db.execute(query, (bag, *stamp)).fetchone()[0]
        return entry_id

    def head(self, entry_id: int) -> Head:
        return Head.FromString(self._column(entry_id, "head"))

    def packed_body(self, entry_id: int) -> bytes:
        return self._column(entry_id, "body")

    def _column(self, entry_id: int, name: str) -> bytes:
        with database.translated_errors():
            row = self._db.execute(f"SELECT {name}, {name}_crc FROM entries WHERE id = ?", (entry_id,)).fetchone()
        return _verified(*row or (None, 0))

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with database.translated_errors(), self._db:
            self._db.execute("BEGIN")
            yield


def _verified(data: object, crc: object) -> bytes:
    if not isinstance(data, bytes) or zlib.crc32(data) != crc:
        raise Damaged("an entry does not match its checksum")
    return data


def _blocks(tasks: BitMap) -> Iterator[tuple[int, int, int]]:
    """Each block that has some of the tasks, with its first and last of them."""
    position = 0
    while position < len(tasks):
        first = tasks[position]
        block = first >> _BLOCK_BITS
        position = tasks.rank(first | (1 << _BLOCK_BITS) - 1)
        yield block, first, tasks[position - 1]


def _spans(bag: str, kind: int, entry_id: int, tasks: BitMap) -> Sequence[tuple[object, ...]]:
    return [(bag, kind, block, entry_id, first, last) for block, first, last in _blocks(tasks)]
