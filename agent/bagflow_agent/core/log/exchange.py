"""Brings another agent's ledger of a bag up to date with this one's, one batch at a time."""

from collections.abc import Sequence

from bagflow_agent.core.effects import ReadEntries
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import MAX_RESEND_S, NEVER, RESEND_S
from bagflow_agent.core.versions import Version, covers, decode_version, encode_version, keepership_of
from bagflow_proto.v1.bag_pb2 import Entry
from bagflow_proto.v1.peer_pb2 import Letter, Sync


class Exchange:
    """One end of the stream of `Sync` messages between a keeper and another agent that has the bag."""

    def __init__(self, context: Context, replica: Replica, path: Sequence[int]) -> None:
        self._path = path  # from this agent to the other
        self.theirs: Version = {}
        self.wake_at = NEVER
        self._context = context
        self._replica = replica
        self._reading = False
        self._batch: Sequence[Entry] = ()
        self._expected: Version = {}
        self._resend_s = RESEND_S
        self._owes_reply = False
        # Even an empty version is news at first: the other agent may remember entries that were since erased here.
        self._told: Version | None = None

    @property
    def is_reading(self) -> bool:
        return self._reading

    def reroute(self, path: Sequence[int]) -> None:
        self._path = path

    def receive(self, sync: Sync) -> None:
        self.theirs = decode_version(sync.stored)
        for entry in sync.entries:
            log = keepership_of(entry.head.stamp)
            self.theirs[log] = max(self.theirs.get(log, 0), entry.head.stamp.number)
        self._owes_reply |= sync.wants_reply or bool(sync.entries)
        if covers(self.theirs, self._expected):
            self.wake_at, self._resend_s = NEVER, RESEND_S

    def entries_read(self, entries: Sequence[Entry]) -> None:
        if self._reading:
            self._reading, self._batch = False, entries
            self._expected = {keepership_of(entry.head.stamp): entry.head.stamp.number for entry in entries}
            self.wake_at = self._context.now + self._resend_s
            self._resend_s = min(2 * self._resend_s, MAX_RESEND_S)

    def push(self) -> None:
        """Read the next batch that the other agent lacks, unless a batch is on its way."""
        if self.wake_at <= self._context.now:
            self.wake_at = NEVER
        if self._reading or self._batch or self.wake_at != NEVER:
            return
        if not covers(self.theirs, self._replica.state.version):
            self._reading = True
            self._context.outbox.ask(ReadEntries(self._replica.bag, self._path[-1], dict(self.theirs)))

    def has_news(self, reports_progress: bool) -> bool:
        """Whether to send now. A reply waits for the disk, since it says what is stored."""
        if self._batch or (self._owes_reply and not self._replica.is_writing):
            return True
        is_first_write = self._replica.is_writing and not self._replica.stored
        return reports_progress and self._told != self._replica.stored and not is_first_write

    def send(self, sync: Sync) -> None:
        """Complete the message with what is stored here and any batch that is ready, and post it."""
        sync.ledger = self._context.me.ledger
        sync.stored.CopyFrom(encode_version(self._replica.stored))
        sync.entries.extend(self._batch)
        self._batch, self._told = (), self._replica.stored
        self._owes_reply &= self._replica.is_writing
        self._context.outbox.post(Letter(bag=self._replica.bag, path=self._path, sync=sync))
