"""An agent that has a bag in its ledger but does not keep it."""

from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.core.log.exchange import Exchange
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.routing.routes import Route, Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.copying import COPIES
from bagflow_agent.core.shared.timing import NEVER, TAKEOVER_S
from bagflow_agent.core.versions import Keepership, covers, decode_version
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import Entry
from bagflow_proto.v1.peer_pb2 import Activity, Sync

# A visitor writes to the keeper this often.
VISIT_S = 0.5
# A keeper goes on without a copy that declines, so a copy declines only after this many failed fetches in a row.
FETCH_TRIES = 3


class Standby:
    """Follows the bag's keeper, and takes over if no keeper answers.

    While the keeper has chosen this agent as a copy and their link is up, there is nothing to watch. Otherwise this
    agent is a visitor, which offers the keeper its entries until it is chosen or found spare.
    """

    def __init__(self, context: Context, replica: Replica, routes: Routes) -> None:
        self.replica = replica
        self.wake_at = context.now
        self.takes_over = False
        self.unreleased = BitMap()  # the tasks that nobody holds, by the word of a keeper that resigned
        self.is_spare = False  # the keeper has no use for this agent's entries
        self.keepers_activity: tuple[Activity, float] | None = None  # with the time that it came
        self._context = context
        self._routes = routes
        self._keepership = Keepership(0, 0)
        self._exchange: Exchange | None = None
        self._knows_keepers_ledger = False
        self._chosen = False
        self._chosen_on_link = False  # by the keeper's last word over their own link, which keeps its order
        self._declined = False
        self._failed_fetches = 0  # in a row
        # Agents without a rank take over after the copies, and not all at once.
        self._no_rank = COPIES + context.rng.random()
        self._rank = self._no_rank
        self._heard_at = self._visit_at = context.now

    @property
    def silent_s(self) -> float:
        """For how long the keeper has surely given no lease. A keeper that names its successor may just have."""
        return min(TAKEOVER_S, self._context.now - self._heard_at)

    def is_copy_of(self, keepership: Keepership) -> bool:
        return self._chosen and keepership == self._keepership

    def relies_on(self, peer: int) -> bool:
        """Whether the peer is the keeper, and this agent watches only its link."""
        return self._chosen_on_link and peer == self._keepership.keeper

    def heard_beacon(self, route: Route) -> None:
        # A grantor may not know of its role yet, so every spare agent visits again while the bag waits for one.
        self.is_spare &= not route.beacon.progress.awaits_grantor
        keepership, path = route.keepership, [self._context.me.id, *route.beacon.path]
        if keepership < self._keepership:
            return
        self._heard_at = self._context.now
        if keepership > self._keepership:
            self._follow(keepership, path)
            self._visit_at = self._context.now
        elif self._exchange is not None and not self._chosen_on_link:
            self._exchange.reroute(path)

    def rouse(self) -> None:
        """A spare agent that keeps its ledger watches no keeper, but may by now be the bag's last holder."""
        self.is_spare = False
        self._heard_at = self._visit_at = self._context.now

    def heard_activity(self, activity: Activity) -> None:
        self.keepers_activity = activity, self._context.now

    def receive(self, path_back: Sequence[int], sync: Sync) -> bool:
        """Returns whether the writer is the newest keeper known here."""
        keepership = Keepership(sync.term, path_back[-1])
        if keepership < self._keepership:
            return False
        exchange = self._exchange if keepership == self._keepership else None
        exchange = exchange or self._follow(keepership, path_back)
        is_direct = len(path_back) == 2
        # A letter that came the long way may be older than the keeper's choice, so a copy asks again over the link.
        may_be_outdated = self._chosen_on_link and not is_direct
        if not may_be_outdated:
            exchange.reroute(path_back)
        exchange.receive(sync)
        self._heard_at, self._knows_keepers_ledger = self._context.now, True
        # Entries that arrived here after the keeper last heard from this agent must not be erased.
        is_all_there = sync.role == Sync.ROLE_SPARE and covers(decode_version(sync.stored), self.replica.state.version)
        self.is_spare = is_all_there and not self._chosen and not may_be_outdated
        self._chosen = sync.role in (Sync.ROLE_COPY, Sync.ROLE_CATCHING_UP) and is_direct
        self._chosen_on_link = self._chosen or may_be_outdated
        self._declined = False
        if sync.role == Sync.ROLE_COPY:
            self._rank = sync.rank
        elif sync.role == Sync.ROLE_CATCHING_UP:
            self._rank = self._no_rank + 1
        elif sync.role == Sync.ROLE_SUCCESSOR:
            self.takes_over, self.unreleased = True, unpack(sync.unreleased)
        return True

    def link_down(self, peer: int) -> None:
        if self.relies_on(peer):
            self._chosen = self._chosen_on_link = False
            self._heard_at = self._visit_at = self._context.now

    def stalled(self) -> None:
        self._heard_at = self._context.now

    def entries_read(self, peer: int, entries: Sequence[Entry]) -> None:
        if self._exchange is not None and peer == self._keepership.keeper:
            self._exchange.entries_read(entries)

    def fetched(self, ok: bool) -> None:
        self._failed_fetches = 0 if ok else self._failed_fetches + 1

    def step(self) -> None:
        context, exchange = self._context, self._exchange
        self.wake_at = NEVER
        if self.is_spare:
            return
        visits = not self._chosen and self._visit_at <= context.now
        if exchange is not None:
            if self._knows_keepers_ledger:
                exchange.push()
                self.wake_at = exchange.wake_at
            declines = context.leaving or bool(context.storage_trouble) or self._failed_fetches >= FETCH_TRIES
            if visits or exchange.has_news(self._chosen) or (self._chosen and declines and not self._declined):
                exchange.send(Sync(term=self._keepership.term, wants_reply=visits, declines=declines))
                self._declined = declines
                if declines:
                    self._failed_fetches = 0
        if not self._chosen:
            self._watch_keeper(visits)

    def _follow(self, keepership: Keepership, path: Sequence[int]) -> Exchange:
        self._keepership = keepership
        self.replica.stop_awaiting()
        self._exchange = Exchange(self._context, self.replica, path)
        self._chosen = self._chosen_on_link = self._knows_keepers_ledger = False
        return self._exchange

    def _watch_keeper(self, visits: bool) -> None:
        context = self._context
        if visits:
            self._visit_at = context.now + VISIT_S
            if self._exchange is None or context.now - self._heard_at >= VISIT_S:
                self._routes.seek(self.replica.bag)
        # An agent that is leaving or cannot store lets all the others go first.
        is_last_resort = context.leaving or bool(context.storage_trouble)
        takeover_at = self._heard_at + TAKEOVER_S * (1 + self._rank + (COPIES + 2) * is_last_resort)
        self.takes_over |= takeover_at <= context.now and not self.replica.is_writing
        self.wake_at = min(self.wake_at, self._visit_at, takeover_at if takeover_at > context.now else NEVER)
