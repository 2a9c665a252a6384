"""A keeper's dealings with other ledgers: choosing copies, and learning what is safe."""

from collections.abc import Sequence
from dataclasses import dataclass

from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.log.exchange import Exchange
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.copying import COPIES, DECLINED_S, drawbacks
from bagflow_agent.core.shared.timing import LEASE_S, NEVER
from bagflow_agent.core.versions import Version, covers
from bagflow_proto.v1.bag_pb2 import Entry
from bagflow_proto.v1.peer_pb2 import Sync


@dataclass(slots=True)
class Partner:
    """Another agent that has the bag: a copy, an agent that is catching up to become a copy, or a visitor."""

    exchange: Exchange
    role: Sync.Role
    heard_at: float
    name: str = ""
    ledger: int = 0
    declines: bool = False
    told: tuple[int, int] | None = None  # the role and rank that the partner was last told

    @property
    def is_chosen(self) -> bool:
        return self.role in (Sync.ROLE_COPY, Sync.ROLE_CATCHING_UP)


class Copies:
    """Keeps COPIES neighbours up to date. An entry is `safe` once it is on this agent's disk and on all of theirs."""

    def __init__(self, context: Context, replica: Replica, term: int) -> None:
        self.safe: Version = dict(replica.state.version)
        self.partners: dict[int, Partner] = {}
        self.wake_at = NEVER
        self._has_lost_partner = False
        self._context = context
        self._replica = replica
        self._term = term
        self._declined_until: dict[int, float] = {}
        self._chosen_at_revision = -1

    def with_role(self, role: Sync.Role) -> list[Partner]:
        return [partner for partner in self.partners.values() if partner.role == role]

    def chosen(self) -> list[int]:
        return [peer for peer, partner in self.partners.items() if partner.is_chosen]

    @property
    def are_complete(self) -> bool:
        """Whether every partner is a copy that has all the entries."""
        version, partners = self._replica.state.version, self.partners.values()
        return all(it.role == Sync.ROLE_COPY and covers(it.exchange.theirs, version) for it in partners)

    def could_improve(self) -> bool:
        """Whether some neighbour could fill an empty place, or be a clearly better copy."""
        chosen = self.chosen()
        others = [self._drawbacks(peer) for peer in self._context.overlay.neighbours if peer not in chosen]
        return bool(others) and (len(chosen) < COPIES or min(others) < max(map(self._drawbacks, chosen)))

    def receive(self, path_back: Sequence[int], sync: Sync) -> None:
        peer, now = path_back[-1], self._context.now
        partner = self.partners.get(peer) or self._meet(path_back)
        if not partner.is_chosen:
            partner.exchange.reroute(path_back)
        partner.exchange.receive(sync)
        partner.heard_at, partner.ledger, partner.declines = now, sync.ledger, sync.declines
        if sync.declines:
            self._declined_until[peer] = now + DECLINED_S
            self._demote(partner)
        elif partner.role == Sync.ROLE_COPY and not covers(partner.exchange.theirs, self.safe):
            partner.role = Sync.ROLE_CATCHING_UP

    def link_down(self, peer: int) -> None:
        self._has_lost_partner |= peer in self.partners
        if peer in self.partners and self.partners[peer].is_chosen:
            self._demote(self.partners.pop(peer))

    def take_loss(self) -> bool:
        """Whether a partner has fallen out of touch since the last call. It may then take the bag over."""
        has_lost, self._has_lost_partner = self._has_lost_partner, False
        return has_lost

    def entries_read(self, peer: int, entries: Sequence[Entry]) -> None:
        if peer in self.partners:
            self.partners[peer].exchange.entries_read(entries)

    def step(self, successor: Partner | None) -> None:
        """`successor` is to take the bag over, so it gets every entry even if it is no copy."""
        now = self._context.now
        for peer in [peer for peer, until in self._declined_until.items() if until <= now]:
            del self._declined_until[peer]
            self._chosen_at_revision = -1
        if self._chosen_at_revision != self._context.overlay.revision:
            self._choose()
        self._advance_safe()
        self.wake_at = min(self._declined_until.values(), default=NEVER)
        rank = 0
        for peer, partner in list(self.partners.items()):
            if partner.is_chosen or partner is successor:
                partner.exchange.push()
                self.wake_at = min(self.wake_at, partner.exchange.wake_at)
            elif self._is_spare(partner):
                partner.role = Sync.ROLE_SPARE
            # A new bag's first entry is on its way, and the copies learn their roles with it.
            is_untold = partner.told != (partner.role, rank) and not (self._is_new and partner.exchange.is_reading)
            if partner.exchange.has_news(reports_progress=False) or is_untold:
                self.tell(partner, Sync(role=partner.role, rank=rank))
            rank += partner.role == Sync.ROLE_COPY
            if not partner.is_chosen:
                self.wake_at = min(self.wake_at, partner.heard_at + LEASE_S)
                if partner.role == Sync.ROLE_SPARE or partner.heard_at + LEASE_S <= now:
                    self._has_lost_partner |= partner.role != Sync.ROLE_SPARE
                    del self.partners[peer]

    def tell(self, partner: Partner, sync: Sync) -> None:
        sync.term = self._term
        sync.wants_reply = partner.told is None and partner.is_chosen
        partner.told = (sync.role, sync.rank)
        partner.exchange.send(sync)

    def check_invariants(self) -> None:
        bag, chosen = self._replica.bag, self.chosen()
        ensure(len(chosen) <= COPIES + 1, "too many copies are chosen", bag)
        ensure(all(peer in self._context.outbox.links for peer in chosen), "a copy has no link to its keeper", bag)
        for copy in self.with_role(Sync.ROLE_COPY):
            ensure(covers(copy.exchange.theirs, self.safe), f"the copy on {copy.name} lacks safe entries", bag)

    @property
    def _is_new(self) -> bool:
        return not self.safe

    def _meet(self, path: Sequence[int]) -> Partner:
        partner = Partner(Exchange(self._context, self._replica, path), Sync.ROLE_VISITOR, self._context.now)
        self.partners[path[-1]] = partner
        return partner

    def _demote(self, partner: Partner) -> None:
        if partner.is_chosen:
            partner.role, partner.heard_at = Sync.ROLE_VISITOR, self._context.now
            self._chosen_at_revision = -1

    def _drawbacks(self, peer: int) -> tuple[bool, bool, bool]:
        return drawbacks(self._context.outbox.links[peer], self._context.me)

    def _choose(self) -> None:
        """Fill empty places, and add any clearly better agent. Once that has caught up, the worst copy is demoted."""
        overlay = self._context.overlay
        self._chosen_at_revision = overlay.revision
        chosen = self.chosen()
        candidates = [peer for peer in overlay.neighbours if peer not in chosen and peer not in self._declined_until]
        # An agent that has the bag saves a transfer, and an agent that copies other bags saves a pinned link.
        candidates.sort(
            key=lambda peer: (
                self._drawbacks(peer),
                peer not in self.partners,
                peer not in overlay.pinned,
                overlay.neighbours[peer].rtt_s,
            )
        )
        for peer in candidates:
            improves = len(chosen) == COPIES and self._drawbacks(peer) < max(map(self._drawbacks, chosen))
            if len(chosen) >= COPIES and not improves:
                break
            path = [self._context.me.id, peer]
            partner = self.partners.get(peer) or self._meet(path)
            partner.exchange.reroute(path)
            partner.role = Sync.ROLE_CATCHING_UP
            partner.name, partner.ledger = overlay.neighbours[peer].info.name, overlay.neighbours[peer].info.ledger
            chosen.append(peer)

    def _advance_safe(self) -> None:
        for partner in self.with_role(Sync.ROLE_CATCHING_UP):
            if covers(partner.exchange.theirs, self.safe):
                partner.role = Sync.ROLE_COPY
        copies = self.with_role(Sync.ROLE_COPY)
        if len(copies) > COPIES:
            self._demote(self.partners[max(self.chosen(), key=self._drawbacks)])
        if copies or not self.chosen():
            for log, number in self._replica.stored.items():
                everywhere = min([number, *(copy.exchange.theirs.get(log, 0) for copy in copies)])
                if everywhere > self.safe.get(log, 0):
                    self.safe[log] = everywhere

    def _is_spare(self, visitor: Partner) -> bool:
        """Whether all the visitor's entries are also here and on every copy, so that it may erase the bag."""
        copies = self.with_role(Sync.ROLE_COPY)
        return (
            bool(copies)
            and len(copies) == len(self.chosen())
            and covers(self.safe, visitor.exchange.theirs)
            and all(covers(copy.exchange.theirs, visitor.exchange.theirs) for copy in copies)
        )
