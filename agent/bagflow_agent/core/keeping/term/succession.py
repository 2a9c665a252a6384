"""How a keeper passes its bag on to another agent."""

from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.keeping.term.copies import Copies, Partner
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.versions import covers
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import Head
from bagflow_proto.v1.peer_pb2 import Sync


class Succession:
    """Resigns if this agent is leaving or cannot store, or if the bag's grantor has returned."""

    def __init__(self, context: Context, replica: Replica, journal: Journal, copies: Copies, window: Window) -> None:
        self.is_resigning = False  # it writes as little as it can, so that the successor can catch up
        self.has_resigned = False
        self._context = context
        self._state = replica.state
        self._journal = journal
        self._copies = copies
        self._window = window

    def successor(self) -> Partner | None:
        """The agent that should keep the bag instead: its grantor, or a copy if this agent is leaving."""
        if self._state.awaits_grantor(self._context.me) and self._state.active:
            for partner in self._copies.partners.values():
                if partner.ledger == self._state.grantor.ledger and not partner.declines:
                    return partner
        if self._context.leaving:
            return next((copy for copy in self._copies.with_role(Sync.ROLE_COPY) if copy.exchange.theirs), None)
        return None

    def step(self, successor: Partner | None, owes_permits: bool) -> None:
        state, self.is_resigning = self._state, successor is not None
        if self._context.storage_trouble and (copies := self._copies.with_role(Sync.ROLE_COPY)):
            # Nothing more can be read or written here, so the copies take over as after a crash.
            if any(copy.exchange.theirs for copy in copies):
                for rank, copy in enumerate(copies):
                    self._copies.tell(copy, Sync(role=Sync.ROLE_VISITOR, rank=rank))
                self.has_resigned = True
        elif successor is not None and covers(successor.exchange.theirs, state.version) and not owes_permits:
            if state.spec.at_most_once and not state.awaits_grantor(self._context.me):
                self._journal.write(Head(grantor=state.next_grantor(successor.ledger, successor.name)))
            else:
                self._copies.tell(successor, Sync(role=Sync.ROLE_SUCCESSOR, unreleased=pack(self._window.unreleased)))
                self.has_resigned = True
