"""All the bags in this agent's ledger, each either kept here or on standby."""

from collections.abc import Iterable, Mapping, Sequence

from pyroaring import BitMap

from bagflow_agent.core.effects import Erase, MarkerNews, Notice
from bagflow_agent.core.keeping.keeper import Inheritance, Keeper
from bagflow_agent.core.keeping.marker import Marker
from bagflow_agent.core.keeping.standby import Standby
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.prediction.history import History
from bagflow_agent.core.routing.routes import Route, Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S, NEVER
from bagflow_agent.core.versions import Keepership, Version, decode_version
from bagflow_common.errors import Refused
from bagflow_common.tasksets import unpack
from bagflow_proto.limits import MAX_BAGS
from bagflow_proto.v1.bag_pb2 import BagSpec, Entry, Head
from bagflow_proto.v1.peer_pb2 import Activity, Beacon, MarkerSwap, Sync


class StoredBags:
    """Passes events to each bag's `Keeper` or `Standby`, and changes a bag from the one role to the other."""

    def __init__(
        self, context: Context, routes: Routes, stored: Mapping[str, Iterable[Head]], alone: bool, crashed: bool
    ) -> None:
        self.replicas: dict[str, Replica] = {}
        self.keepers: dict[str, Keeper] = {}
        self.wake_at = context.now
        self._context = context
        self._routes = routes
        self._standbys: dict[str, Standby] = {}
        self._markers: dict[str, Marker] = {}
        self._history = History()
        self._pins: dict[str, list[int]] = {}  # the copies of each kept bag, whose links the overlay must keep
        self._age_at = context.now + self._context.tuning.ageing_step_s
        self._outbid_at: dict[str, list[float]] = {}
        for bag, heads in stored.items():
            replica = self.replicas[bag] = Replica(context, bag, heads)
            if alone:
                self._resume_alone(replica, crashed)
            else:
                self._stand_by(replica)

    def create(self, spec: BagSpec) -> Keeper:
        if spec.id in self.keepers:
            return self.keepers[spec.id]
        if self._routes.is_forgotten(spec.id):
            raise Refused(f"bag {spec.id} was forgotten")
        if spec.id in self.replicas:
            raise Refused(f"bag {spec.id} is kept by another agent")
        if self._context.leaving:
            raise Refused(f"agent {self._context.me.name} is leaving")
        if len(self.replicas) >= MAX_BAGS:
            raise Refused(f"an agent holds at most {MAX_BAGS:,} bags; free some with `bagflow forget`")
        replica = self.replicas[spec.id] = Replica(self._context, spec.id)
        return self._keep(replica, spec, Inheritance(BitMap()))

    def wake_all(self) -> None:
        for bag in self.replicas:
            self._context.wake(bag)

    def stalled(self, may_be_replaced: bool) -> None:
        for keeper in self.keepers.values():
            keeper.stalled(may_be_replaced)
        for standby in self._standbys.values():
            standby.stalled()

    def link_down(self, peer: int) -> None:
        for keeper in self.keepers.values():
            keeper.copies.link_down(peer)
        for standby in self._standbys.values():
            standby.link_down(peer)
        self.wake_all()

    def heard(self, route: Route) -> None:
        beacon = route.beacon
        if beacon.bag not in self.replicas:
            return
        if beacon.forgotten:
            self._erase(beacon.bag, forgotten=True)
            return
        if (keeper := self.keepers.get(beacon.bag)) is not None and self._prevails(keeper, route):
            return
        standby = self._standbys[beacon.bag]
        standby.heard_beacon(route)
        # A keeper stops giving leases when it cannot hear a copy, so a copy may take the marker without waiting.
        tenure = beacon.progress.tenure if standby.is_copy_of(route.keepership) else 0
        self._marker(beacon.bag).inherit(tenure, beacon.progress.era)
        self._context.wake(beacon.bag)

    def receive_sync(self, bag: str, path_back: Sequence[int], sync: Sync) -> None:
        from_keeper = sync.role != Sync.ROLE_UNSPECIFIED
        if (keeper := self.keepers.get(bag)) is not None:
            # The writer may be a newer keeper, or have the log of one.
            newest = max(decode_version(sync.stored), default=keeper.keepership)
            if (newest := max(newest, Keepership(sync.term * from_keeper, path_back[-1]))) > keeper.keepership:
                if not self._outbid_as_owner(keeper, newest.term):
                    self._step_down(keeper)
            elif not from_keeper:
                keeper.copies.receive(path_back, sync)
                self._merge(bag, sync.entries)
        if not from_keeper or bag in self.keepers or self._routes.is_forgotten(bag):
            return
        if bag not in self.replicas:
            if sync.role not in (Sync.ROLE_COPY, Sync.ROLE_CATCHING_UP):
                return
            self.replicas[bag] = Replica(self._context, bag)
            self._stand_by(self.replicas[bag])
        if self._standbys[bag].receive(path_back, sync):
            self._merge(bag, sync.entries)

    def receive_activity(self, bag: str, activity: Activity) -> None:
        if (standby := self._standbys.get(bag)) is not None:
            standby.heard_activity(activity)

    def marker_swapped(self, bag: str, news: MarkerNews) -> None:
        if (marker := self._markers.get(bag)) is not None:
            marker.swapped(news)
            self._context.wake(bag)

    def proxy_replied(self, bag: str, path_back: Sequence[int], reply: MarkerSwap) -> None:
        if (marker := self._markers.get(bag)) is not None:
            marker.proxy_replied(path_back, reply)
            self._context.wake(bag)

    def stored(self, bag: str, version: Version) -> None:
        if bag in self.replicas:
            self.replicas[bag].written(version)
            self._context.wake(bag)

    def entries_read(self, bag: str, peer: int, entries: Sequence[Entry]) -> None:
        if bag in self.replicas:
            role = self.keepers[bag].copies if bag in self.keepers else self._standbys[bag]
            role.entries_read(peer, entries)
            self._context.wake(bag)

    def fetched(self, bag: str, ticket: int, ok: bool) -> None:
        if (replica := self.replicas.get(bag)) is None:
            return
        self._context.wake(bag)
        keeper = self.keepers.get(bag)
        if replica.awaits(ticket):
            heads = replica.fetched(ok)
            if keeper is None:
                self._standbys[bag].fetched(ok)
            elif heads:
                keeper.merged(heads)
        elif keeper is not None:
            keeper.fetched(ticket, ok)

    def forget(self, bag: str) -> Beacon:
        self._erase(bag, forgotten=True)
        return Beacon(bag=bag, forgotten=True)

    def step(self) -> list[Beacon]:
        """Returns the beacons to flood."""
        context = self._context
        beacons = self._expire() if self._age_at <= context.now else []
        self.wake_at = self._age_at
        for bag in list(context.awake):
            if bag in self._standbys:
                self._step_standby(self._standbys[bag])
            if (keeper := self.keepers.get(bag)) is not None:
                if (beacon := keeper.step()) is not None:
                    beacons.append(beacon)
                self._pin(bag, keeper.copies.chosen())
                if keeper.has_resigned:
                    self._step_down(keeper)
            role = self.keepers.get(bag) or self._standbys.get(bag)
            if role is None or role.wake_at == NEVER:
                context.rest(bag)
            else:
                self.wake_at = min(self.wake_at, role.wake_at)
        return beacons

    def check_invariants(self) -> None:
        roles = self.keepers | self._standbys
        has_one_role = len(roles) == len(self.keepers) + len(self._standbys) and roles.keys() == self.replicas.keys()
        ensure(has_one_role, "a stored bag is not either kept or on standby")
        ensure(self._markers.keys() <= roles.keys(), "a marker outlives its bag")
        for bag, role in roles.items():
            ensure(not self._routes.is_forgotten(bag), "the bag is stored although it was forgotten", bag)
            ensure(role.wake_at == NEVER or bag in self._context.awake, "the bag would sleep through a timer", bag)
            role.replica.check_invariants()
        for bag, keeper in self.keepers.items():
            route = self._routes.catalogue.get(bag)
            ensure(route is None or route.keepership <= keeper.keepership, "the keeper ignores a newer keeper", bag)
            ensure(self._context.overlay.pinned.issuperset(keeper.copies.chosen()), "a copy's link is not pinned", bag)
            keeper.check_invariants()

    def _step_standby(self, standby: Standby) -> None:
        standby.step()
        replica = standby.replica
        if not replica.state.version and (standby.takes_over or standby.is_spare):
            self._erase(replica.bag, forgotten=False)
        elif standby.takes_over:
            self._take_over(replica, Inheritance(standby.unreleased, silent_s=standby.silent_s))
            if standby.keepers_activity is not None:
                self.keepers[replica.bag].running.inherit(*standby.keepers_activity)
            self._context.outbox.ask(Notice(f"now keeping bag {replica.bag}"))
        # A past grantor must remember that it passed the role on. With only the early entries, it would grant again.
        elif standby.is_spare and not replica.state.spec.at_most_once:
            self._erase(replica.bag, forgotten=False)

    def _merge(self, bag: str, entries: Sequence[Entry]) -> None:
        replica, keeper = self.replicas[bag], self.keepers.get(bag)
        heads = replica.offer(keeper.mergeable(entries) if keeper else entries)
        if heads and keeper:
            keeper.merged(heads)
        self._context.wake(bag)

    def _marker(self, bag: str) -> Marker:
        if bag not in self._markers:
            self._markers[bag] = Marker(self._context, self.replicas[bag])
        return self._markers[bag]

    def _prevails(self, keeper: Keeper, rival: Route) -> bool:
        """Deal with another keeper's beacon. Returns whether this agent keeps the bag, perhaps in a new term."""
        bag, progress, now = keeper.replica.bag, rival.beacon.progress, self._context.now
        if rival.keepership <= keeper.keepership:
            return True
        if progress.tenure != keeper.marker.tenure and self._outbid_as_owner(keeper, rival.beacon.term):
            return True
        self._step_down(keeper)
        # An agent that took over while it was cut off must not displace a keeper that knows more. But if the
        # rival is running tasks again that succeeded here, those successes would stop its runs half-way.
        is_rerun = any(unpack(issue.tasks).intersect(keeper.replica.state.succeeded) for issue in progress.issues)
        knows_more = rival.beacon.knowledge < keeper.safe_state.knowledge and not is_rerun
        has_precedence = keeper.has_client or (knows_more and not progress.tenure)
        # Two keepers may each believe in their precedence, so each outbids once in a lease, or twice for a client.
        recent = [at for at in self._outbid_at.get(bag, ()) if now < at + LEASE_S]
        if not has_precedence or len(recent) > keeper.has_client:
            return False
        self._outbid_at[bag] = [*recent, now]
        if progress.tenure:
            keeper.marker.inherit(progress.tenure, progress.era)
        self._take_over(keeper.replica, Inheritance(BitMap(), keeper.has_client, rival=rival.beacon.keeper))
        return True

    def _outbid_as_owner(self, keeper: Keeper, term: int) -> bool:
        """The marker's owner stays keeper, since no other agent knows what has been started."""
        if not keeper.marker.is_owned or self._context.leaving or self._context.storage_trouble:
            return False
        self._step_down(keeper)
        self._take_over(keeper.replica, Inheritance(keeper.window.unreleased, keeper.has_client), after_term=term)
        return True

    def _keep(self, replica: Replica, spec: BagSpec, inherited: Inheritance, after_term: int = 0) -> Keeper:
        bag, route = replica.bag, self._routes.catalogue.get(replica.bag)
        term = 1 + max(after_term, route.beacon.term if route else 0, *(log.term for log in replica.state.version))
        self._standbys.pop(bag, None)
        replica.stop_awaiting()
        marker, predictor = self._marker(bag), self._history.of(spec)
        self.keepers[bag] = Keeper(self._context, replica, marker, predictor, term, spec, inherited)
        return self.keepers[bag]

    def _take_over(self, replica: Replica, inherited: Inheritance, after_term: int = 0) -> None:
        self._keep(replica, replica.state.spec, inherited, after_term).authority.contest_marker()

    def _resume_alone(self, replica: Replica, crashed: bool) -> None:
        """No other agent holds a task or a lease, so nothing is waited for."""
        state = replica.state
        # After a crash, any task that may have been out is a suspect. After a clean stop none is,
        # but under --at-most-once a task that had its permit must not pass for unstarted.
        started = state.marks["permitted"] if state.spec.at_most_once else BitMap()
        unreleased = BitMap() if crashed else state.unfinished - started
        keeper = self._keep(replica, state.spec, Inheritance(unreleased, silent_s=2 * LEASE_S))
        if state.active and keeper.authority.needs_leases:
            keeper.marker.adopt()

    def _stand_by(self, replica: Replica) -> None:
        self._standbys[replica.bag] = Standby(self._context, replica, self._routes)
        self._context.wake(replica.bag)

    def _step_down(self, keeper: Keeper) -> None:
        del self.keepers[keeper.replica.bag]
        self._pin(keeper.replica.bag, [])
        self._stand_by(keeper.replica)

    def _erase(self, bag: str, forgotten: bool) -> None:
        if (keeper := self.keepers.get(bag)) is not None:
            keeper.marker.remove()
        for table in (self.replicas, self.keepers, self._standbys, self._outbid_at, self._markers):
            table.pop(bag, None)
        self._pin(bag, [])
        self._context.outbox.ask(Erase(bag, forgotten))

    def _pin(self, bag: str, peers: list[int]) -> None:
        if peers != self._pins.get(bag, []):
            self._pins[bag] = peers
            if not peers:
                del self._pins[bag]
            self._context.overlay.pin({peer for pinned in self._pins.values() for peer in pinned})

    def _expire(self) -> list[Beacon]:
        self._age_at = self._context.now + self._context.tuning.ageing_step_s
        tombstones = []
        for bag, keeper in list(self.keepers.items()):
            state = keeper.replica.state
            if state.may_expire:
                if state.delivered_age_s >= self._context.tuning.expiry_s:
                    tombstones.append(self.forget(bag))
                else:
                    keeper.age(self._context.tuning.ageing_step_s)
        return tombstones
