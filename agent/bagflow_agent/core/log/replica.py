"""One ledger's part of a bag, whether this agent keeps the bag or holds a copy."""

from collections.abc import Iterable, Sequence

from bagflow_agent.core.effects import Fetch, Store
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.versions import Version, covers, keepership_of
from bagflow_proto.v1.bag_pb2 import Blob, Entry, Head
from bagflow_proto.v1.client_pb2 import BagStatus


class Replica:
    """Adds entries to the bag's state and to the ledger, and knows how many of them are on disk."""

    def __init__(self, context: Context, bag: str, stored: Iterable[Head] = ()) -> None:
        self.bag = bag
        self.state = BagState()
        for head in stored:
            self.state.apply(head)
        self.stored: Version = dict(self.state.version)
        self._context = context
        self._awaiting_blobs: tuple[int, Sequence[Entry]] | None = None

    @property
    def is_writing(self) -> bool:
        return self.stored != self.state.version

    def status(self) -> BagStatus:
        return self.state.status()

    def add(self, entries: Iterable[Entry]) -> list[Head]:
        """Apply and store those entries that continue a log, and return their heads."""
        new = []
        for entry in entries:
            if entry.head.stamp.number == self.state.version.get(keepership_of(entry.head.stamp), 0) + 1:
                self.state.apply(entry.head)
                new.append(entry)
        if new:
            self._context.outbox.ask(Store(self.bag, new, dict(self.state.version)))
        return [entry.head for entry in new]

    def written(self, version: Version) -> None:
        # A greater version belongs to a write from before the bag was erased and copied here anew.
        if covers(self.state.version, version):
            self.stored = version

    def offer(self, entries: Sequence[Entry]) -> list[Head]:
        """Add another ledger's entries. If they name blobs, fetch those first, and add the entries in `fetched`."""
        blobs = [blob for entry in entries for blob in entry.head.blobs]
        if not blobs:
            return self.add(entries)
        if self._awaiting_blobs is None:
            ticket = self._context.new_ticket()
            self._awaiting_blobs = (ticket, entries)
            self._context.outbox.ask(Fetch(self.bag, ticket, blobs))
        return []

    def stop_awaiting(self) -> None:
        """The keeper has changed. The last keeper's blobs may be out of reach, and must not hold up new entries."""
        self._awaiting_blobs = None

    def awaited_blobs(self) -> list[Blob]:
        return [blob for entry in self._awaiting_blobs[1] for blob in entry.head.blobs] if self._awaiting_blobs else []

    def awaits(self, ticket: int) -> bool:
        return self._awaiting_blobs is not None and self._awaiting_blobs[0] == ticket

    def fetched(self, ok: bool) -> list[Head]:
        waiting, self._awaiting_blobs = self._awaiting_blobs, None
        return self.add(waiting[1]) if waiting and ok else []

    def check_invariants(self) -> None:
        ensure(covers(self.state.version, self.stored), "the disk has entries that the state lacks", self.bag)
        self.state.check_invariants(self.bag)
