"""All the bags in this agent's ledger, each either kept here or on standby."""

from collections.abc import Iterable, Mapping, Sequence

from pyroaring import BitMap

from bagflow_agent.core.context import Context
from bagflow_agent.core.effects import Erase, MarkerNews, Notice
from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.keeping.standby import Standby
from bagflow_agent.core.leases.marker import Marker, directory_of
from bagflow_agent.core.log.issues import needs_leases
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.log.versions import Keepership, Version, covers, decode_version
from bagflow_agent.core.routing.routes import Route, Routes
from bagflow_agent.core.timing import LEASE_S, NEVER
from bagflow_common.errors import Refused
from bagflow_common.tasksets import unpack
from bagflow_proto.limits import MAX_BAGS
from bagflow_proto.v1.bag_pb2 import BagSpec, Entry, Head
from bagflow_proto.v1.peer_pb2 import Activity, Beacon, Errand, Sync


class StoredBags:
    def __init__(self, context: Context, routes: Routes, stored: Mapping[str, Iterable[Head]], alone: bool) -> None:
        self.replicas: dict[str, Replica] = {}
        self.keepers: dict[str, Keeper] = {}
        self.wake_at = context.now
        self._context = context
        self._routes = routes
        self._standbys: dict[str, Standby] = {}
        self._markers: dict[str, Marker] = {}
        self._pins: dict[str, list[int]] = {}
        self._age_at = context.now + self._context.tuning.ageing_step_s
        self._outbid_at: dict[str, float] = {}
        for bag, heads in stored.items():
            replica = self.replicas[bag] = Replica(context, bag, heads)
            if alone:
                # Nobody else holds its tasks, but one that had a permit must not pass for unstarted.
                self._take_over(replica, replica.state.unfinished - replica.state.marks["permitted"], is_alone=True)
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
        marker, term = self._marker(spec.id), self._next_term(replica)
        self.keepers[spec.id] = Keeper(self._context, replica, marker, term, spec, BitMap())
        return self.keepers[spec.id]

    def wake_all(self) -> None:
        self._context.awake.update(dict.fromkeys(self.replicas))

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
        if (keeper := self.keepers.get(beacon.bag)) is not None:
            if route.keepership <= keeper.keepership:
                return
            if beacon.progress.tenure != keeper.marker.tenure and self._outbid_as_owner(keeper, beacon.term):
                return
            self._step_down(keeper)
            # An agent that took over while cut off must not displace a keeper that knows more.
            # Its successes must not stop the other's second runs half-way, though.
            succeeded = keeper.replica.state.succeeded
            is_rerun = any(unpack(issue.tasks).intersect(succeeded) for issue in beacon.progress.issues)
            knows_more = beacon.knowledge < keeper.safe_state.knowledge and not is_rerun
            has_precedence = keeper.has_client or (knows_more and not beacon.progress.tenure)
            if has_precedence and self._outbid_at.get(beacon.bag, -NEVER) + LEASE_S <= self._context.now:
                self._outbid_at[beacon.bag] = self._context.now
                if beacon.progress.tenure:
                    keeper.marker.inherit(beacon.progress.tenure, beacon.progress.era)
                self._take_over(keeper.replica, BitMap(), keeper.has_client)
                return
        standby = self._standbys[beacon.bag]
        standby.heard_beacon(route.keepership, [self._context.me.id, *beacon.path])
        # A keeper stops giving leases when it does not hear a copy, so only a copy need not wait for the marker.
        tenure = beacon.progress.tenure if standby.is_copy_of(route.keepership) else 0
        self._marker(beacon.bag).inherit(tenure, beacon.progress.era)
        # A grantor may not know that it is one, so all who were released call again while the bag waits.
        standby.is_released &= not beacon.progress.awaits_grantor
        self._context.awake[beacon.bag] = None

    def receive_sync(self, bag: str, path_back: Sequence[int], sync: Sync) -> None:
        from_keeper = sync.role != Sync.ROLE_UNSPECIFIED
        if (keeper := self.keepers.get(bag)) is not None:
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
        standby = self._standbys[bag]
        if standby.receive(path_back, sync):
            # What arrived here after the keeper last heard from this agent must not be deleted.
            standby.is_released &= covers(decode_version(sync.stored), standby.replica.state.version)
            self._merge(bag, sync.entries)

    def receive_activity(self, bag: str, activity: Activity) -> None:
        if (standby := self._standbys.get(bag)) is not None:
            standby.keepers_activity = activity, self._context.now

    def marker_swapped(self, bag: str, news: MarkerNews) -> None:
        if (marker := self._markers.get(bag)) is not None:
            marker.swapped(news)
            self._context.awake[bag] = None

    def errand_done(self, bag: str, path_back: Sequence[int], errand: Errand) -> None:
        if (marker := self._markers.get(bag)) is not None:
            marker.errand_done(path_back, errand)
            self._context.awake[bag] = None

    def stored(self, bag: str, version: Version) -> None:
        # The answer may be to a write from before the bag was erased and copied here anew.
        if bag in self.replicas and covers(self.replicas[bag].state.version, version):
            self.replicas[bag].stored = version
            self._context.awake[bag] = None

    def entries_read(self, bag: str, peer: int, entries: Sequence[Entry]) -> None:
        if bag in self.replicas:
            role = self.keepers[bag].copies if bag in self.keepers else self._standbys[bag]
            role.entries_read(peer, entries)
            self._context.awake[bag] = None

    def fetched(self, bag: str, ticket: int, ok: bool) -> None:
        if (replica := self.replicas.get(bag)) is None:
            return
        self._context.awake[bag] = None
        keeper = self.keepers.get(bag)
        if replica.awaits(ticket):
            old_total = replica.state.total
            heads = replica.fetched(ok)
            if keeper is None:
                self._standbys[bag].fetched(ok)
            elif heads:
                keeper.merged(heads, old_total)
        elif keeper is not None:
            keeper.journal.fetched(ticket, ok)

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
                context.awake.pop(bag, None)
            else:
                self.wake_at = min(self.wake_at, role.wake_at)
        return beacons

    def _step_standby(self, standby: Standby) -> None:
        standby.step()
        replica = standby.replica
        if not replica.state.version and (standby.takes_over or standby.is_released):
            self._erase(replica.bag, forgotten=False)
        elif standby.takes_over:
            self._take_over(replica, standby.unreleased)
            if standby.keepers_activity is not None:
                self.keepers[replica.bag].inherit(*standby.keepers_activity)
            self._context.outbox.ask(Notice(f"now keeping bag {replica.bag}"))
        # A past grantor must remember that it passed the role on, or a partial copy could make it grant again.
        elif standby.is_released and not replica.state.spec.at_most_once:
            self._erase(replica.bag, forgotten=False)

    def _merge(self, bag: str, entries: Sequence[Entry]) -> None:
        replica = self.replicas[bag]
        old_total = replica.state.total
        heads = replica.offer(self.keepers[bag].ripe(entries) if bag in self.keepers else entries)
        if heads and bag in self.keepers:
            self.keepers[bag].merged(heads, old_total)
        self._context.awake[bag] = None

    def _next_term(self, replica: Replica) -> int:
        route = self._routes.catalogue.get(replica.bag)
        return 1 + max([route.beacon.term if route else 0, *(log.term for log in replica.state.version)])

    def _marker(self, bag: str) -> Marker:
        if bag not in self._markers:
            self._markers[bag] = Marker(self._context, bag)
        return self._markers[bag]

    def _outbid_as_owner(self, keeper: Keeper, term: int) -> bool:
        """The marker's owner stays keeper, since only it knows what has been started."""
        if not keeper.marker.is_owned or self._context.leaving or self._context.storage_trouble:
            return False
        self._step_down(keeper)
        self._take_over(keeper.replica, keeper.window.unreleased, keeper.has_client, after_term=term)
        return True

    def _take_over(
        self,
        replica: Replica,
        unreleased: BitMap,
        has_client: bool = False,
        after_term: int = 0,
        is_alone: bool = False,
    ) -> None:
        self._standbys.pop(replica.bag, None)
        replica.stop_awaiting()
        marker, term = self._marker(replica.bag), max(self._next_term(replica), after_term + 1)
        keeper = Keeper(self._context, replica, marker, term, replica.state.spec, unreleased, has_client)
        self.keepers[replica.bag] = keeper
        if not is_alone:
            keeper.contest()
        elif replica.state.active and needs_leases(replica.state.spec):
            marker.adopt(directory_of(replica.state.spec))

    def _stand_by(self, replica: Replica) -> None:
        self._standbys[replica.bag] = Standby(self._context, replica, self._routes)
        self._context.awake[replica.bag] = None

    def _step_down(self, keeper: Keeper) -> None:
        del self.keepers[keeper.replica.bag]
        self._pin(keeper.replica.bag, [])
        self._stand_by(keeper.replica)

    def _erase(self, bag: str, forgotten: bool) -> None:
        if (keeper := self.keepers.get(bag)) is not None:
            keeper.marker.remove(directory_of(keeper.replica.state.spec))
        for table in (self.replicas, self.keepers, self._standbys, self._outbid_at, self._markers):
            table.pop(bag, None)
        self._pin(bag, [])
        self._context.outbox.ask(Erase(bag, forgotten))

    def _pin(self, bag: str, peers: list[int]) -> None:
        if peers != self._pins.get(bag, []):
            self._pins[bag] = peers
            if not peers:
                del self._pins[bag]
            self._context.overlay.pinned = {peer for pinned in self._pins.values() for peer in pinned}

    def _expire(self) -> list[Beacon]:
        self._age_at = self._context.now + self._context.tuning.ageing_step_s
        tombstones = []
        for bag, keeper in list(self.keepers.items()):
            state = keeper.replica.state
            if state.delivered and not state.spec.name and not state.active:
                if state.delivered_age_s >= self._context.tuning.expiry_s:
                    tombstones.append(self.forget(bag))
                else:
                    keeper.age(self._context.tuning.ageing_step_s)
        return tombstones
