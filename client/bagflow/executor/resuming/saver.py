"""Writes the successes of a named Executor to its store, before their futures resolve."""

import hashlib
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection
from typing import NamedTuple

import cachetools

from bagflow.errors import StorageError
from bagflow.executor.resuming import pickles
from bagflow.executor.resuming.footprints import CallFilesCheck, sort_files
from bagflow.executor.resuming.identity.calls import Code
from bagflow.executor.resuming.lasting import NOT_RECORDED, LastingUses
from bagflow.executor.resuming.report import ResumeReport
from bagflow.executor.resuming.store import MAX_INLINE_VALUE_BYTES, CallStore
from bagflow_common.call_usage import Trailer, decode_trailer
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import Data, Footprint, Result

MAX_SAVED_OUTPUT_BYTES = 16 * MIB  # of each stream

_REUSES_AT_ONCE = 4096
_CODES_REMEMBERED = 1024
# A call that was running when its script was killed may write for about as long as calls take, and a little more.
_LAST_WRITE_SLACK_S = 1.0


class Ticket(NamedTuple):
    """What is known of a call at its `submit`, and is needed to save its result."""

    lasting: LastingUses
    label: str
    why_unsaved: str
    key: bytes = b""
    code: Code | None = None
    classes: Collection[type] = ()
    submitted_unix_s: float = 0.0
    identity: bytes = b""  # the key, but for the values of its parents


class Saver:
    """Gathers rows until `commit`. A call that cannot be saved is reported, and still gives its result."""

    def __init__(self, store: CallStore, files: CallFilesCheck, report: ResumeReport) -> None:
        self._store = store
        self._files = files
        self._report = report
        self._lock = threading.RLock()
        self._calls: list[tuple[object, ...]] = []
        self._lasting: list[tuple[object, ...]] = []
        self._native_reads: list[tuple[object, ...]] = []
        self._new_codes: list[Code] = []
        self._stored_codes = cachetools.LRUCache[bytes, None](_CODES_REMEMBERED)
        self._last_code: Code | None = None
        self._writers: list[tuple[bytes, Footprint, float]] = []
        self._reused: list[bytes] = []
        self._longest_s = 0.0

    @staticmethod
    async def read_output(result: Result, chunks: Callable[[Data], AsyncIterator[bytes]]) -> None:
        """Puts what the call printed inside its result, as far as that is saved."""
        for data in (result.stdout, result.stderr):
            if data.HasField("blob"):
                whole = bytearray()
                async for chunk in chunks(data):
                    whole += chunk
                    if len(whole) > MAX_SAVED_OUTPUT_BYTES:
                        whole[MAX_SAVED_OUTPUT_BYTES:] = b"\nbagflow: the rest of this call's output was not saved\n"
                        break
                data.CopyFrom(Data(inline=bytes(whole)))

    def add(self, ticket: Ticket, result: Result, pickled: bytes, value: object, is_delivered: bool) -> bytes:
        """For every success, since later calls of its worker may depend on what it read.

        `value` is `pickled` as it was loaded. Unless the call `is_delivered`, its future raises.
        Returns the digest of what was saved, if anything.
        """
        try:
            with self._lock:
                digest, why_unsaved = self._add(ticket, result, pickled, value, is_delivered)
        except Exception as error:
            digest, why_unsaved = b"", str(error) or repr(error)
        if why_unsaved:
            self._report.is_not_saved(ticket.label, why_unsaved)
        return digest

    def note_reuse(self, key: bytes) -> None:
        with self._lock:
            self._reused.append(key)
            if len(self._reused) >= _REUSES_AT_ONCE:
                self.commit()

    def commit(self) -> None:
        with self._lock:
            if not (self._calls or self._lasting or self._native_reads or self._reused):
                return
            try:
                with self._store.transaction():
                    self._write()
            except StorageError as error:
                self._report.is_not_saved("", str(error))
                self._stored_codes.clear()
                self._last_code = None
            for rows in (self._calls, self._lasting, self._native_reads, self._new_codes, self._writers, self._reused):
                rows.clear()

    def _add(
        self, ticket: Ticket, result: Result, pickled: bytes, value: object, is_delivered: bool
    ) -> tuple[bytes, str]:
        trailer, code = decode_trailer(pickled), ticket.code
        has_files = trailer.usage or trailer.mirror_footprint or result.changes
        footprint = self._take_files(ticket, result, trailer) if has_files else None
        if not is_delivered or code is None:
            return b"", ticket.why_unsaved
        if trailer.usage and not trailer.usage.is_own_complete:
            return b"", NOT_RECORDED
        stored = pickles.portable(memoryview(pickled)[: trailer.pickle_bytes], value, ticket.classes)
        is_large, details = len(stored) > MAX_INLINE_VALUE_BYTES, b""
        digest = self._store.write_value(ticket.key, stored) if is_large else hashlib.sha256(stored).digest()
        if footprint or is_large or result.HasField("stdout") or result.HasField("stderr"):
            kept = Result(started_unix_s=result.started_unix_s, footprint=footprint)
            kept.stdout.inline, kept.stderr.inline = result.stdout.inline, result.stderr.inline
            if is_large:
                kept.value.blob.digest, stored = digest, b""
            details = kept.SerializeToString()
        if code is not self._last_code:
            self._last_code = code
            if code.digest not in self._stored_codes:
                self._stored_codes[code.digest] = None
                self._new_codes.append(code)
        if footprint and footprint.written:
            self._writers.append((code.digest, footprint, ticket.submitted_unix_s))
            self._longest_s = max(self._longest_s, result.seconds)
        row = ticket.key, code.digest, self._store.run, trailer.worker, trailer.position, bytes(stored), details
        self._calls.append(row)
        return digest, ""

    def _take_files(self, ticket: Ticket, result: Result, trailer: Trailer) -> Footprint | None:
        """Notes the worker's lasting use, if this is one, and returns the call's own footprint."""
        usage = trailer.usage
        modules_as_data = ticket.lasting.modules_as_data(usage) if usage else ()
        own, lasting, native = sort_files(trailer, result.changes, modules_as_data)
        if native.read:
            details = Result(started_unix_s=result.started_unix_s, footprint=native).SerializeToString()
            self._native_reads.append((trailer.worker, ticket.key, len(native.read), details))
        if usage and usage.is_lasting:
            details = Result(started_unix_s=result.started_unix_s, footprint=lasting).SerializeToString()
            names = ticket.lasting.describe(trailer.worker, trailer.position, usage)
            self._lasting.append((trailer.worker, trailer.position, names, details))
        return own if own.read or own.written else None

    def _write(self) -> None:
        store, now_unix_s = self._store, time.time()
        store.insert("INSERT INTO new_calls", self._calls)
        store.insert("REPLACE INTO lasting", self._lasting)
        store.insert("INSERT INTO native_reads", self._native_reads)
        store.mark_reused(self._reused)
        for code in self._new_codes:
            store.add_code(code.digest, code.label, code.parts)
        if self._writers:
            self._files.note_outputs(self._writers, now_unix_s)
            store.note_activity(now_unix_s + self._longest_s + _LAST_WRITE_SLACK_S)
