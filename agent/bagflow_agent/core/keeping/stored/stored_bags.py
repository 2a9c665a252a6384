"""All the bags in this agent's ledger, each kept here, on standby or at rest."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from pyroaring import BitMap

from bagflow_agent.core.effects import MarkerNews, Notice
from bagflow_agent.core.keeping.keeper import Inheritance, Keeper
from bagflow_agent.core.keeping.stored.quiet_bags import QuietBags
from bagflow_agent.core.keeping.stored.roles import Roles
from bagflow_agent.core.keeping.stored.standby import Standby
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.quiet.resting import JOINING_S, is_quiet
from bagflow_agent.core.routing.routes import Route, Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_agent.core.versions import Keepership, Version, decode_version
from bagflow_common.errors import Refused
from bagflow_proto.limits import MAX_BAGS
from bagflow_proto.v1.bag_pb2 import BagSpec, Entry, Head
from bagflow_proto.v1.peer_pb2 import Activity, Beacon, MarkerSwap, Sync

# After a neighbour has fallen silent, the lines stand still until it too can have put down its first placeholders.
PLACING_S = JOINING_S + 0.5
MOST_BARRED = 32


class StoredBags:
    """Passes events to each bag's `Keeper` or `Standby`, and steps those that have something to do."""

    def __init__(
        self, context: Context, routes: Routes, stored: Mapping[str, Iterable[Head]], alone: bool, crashed: bool
    ) -> None:
        self.roles = roles = Roles(context, routes, alone)
        self.quiet = QuietBags(context, roles)
        self.replicas, self.keepers = roles.replicas, roles.keepers
        self._context = context
        self._routes = routes
        self._wake_at = context.now
        replicas = [Replica(context, bag, heads) for bag, heads in stored.items()]
        for replica in sorted(replicas, key=lambda it: it.state.created_unix_s):
            roles.add(replica)
        for replica in itertools.filterfalse(self.quiet.load, self.replicas.values()):
            if alone:
                roles.resume_alone(replica, crashed)
            else:
                roles.stand_by(replica)

    @property
    def wake_at(self) -> float:
        return min(self._wake_at, self.quiet.wake_at)

    def rouse(self, bag: str) -> None:
        self.quiet.rouse(bag)
        if (standby := self.roles.standbys.get(bag)) is not None and standby.is_spare:
            standby.rouse()
            self._context.wake(bag)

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
        replica = self.roles.add(Replica(self._context, spec.id))
        return self.roles.keep(replica, spec, Inheritance(BitMap()))

    def stalled(self, may_be_replaced: bool) -> None:
        for keeper in self.keepers.values():
            keeper.stalled(may_be_replaced)
        for standby in self.roles.standbys.values():
            standby.stalled()

    def heard(self, route: Route) -> None:
        beacon = route.beacon
        if beacon.bag not in self.replicas:
            return
        if beacon.forgotten:
            self.roles.erase(beacon.bag, forgotten=True)
            return
        if beacon.bag in self.roles.resting.bags:
            state = self.replicas[beacon.bag].state
            is_known = route.keepership == max(state.version) and beacon.knowledge <= state.knowledge
            if is_known and not beacon.HasField("progress"):
                return
            self.roles.stand_by(self.replicas[beacon.bag])
        if (keeper := self.keepers.get(beacon.bag)) is not None and self.roles.prevails(keeper, route):
            return
        standby = self.roles.standbys[beacon.bag]
        standby.heard_beacon(route)
        # A keeper stops giving leases when it cannot hear a copy, so a copy may take the marker without waiting.
        tenure = beacon.progress.tenure if standby.is_copy_of(route.keepership) else 0
        self.roles.marker(beacon.bag).inherit(tenure, beacon.progress.era)
        self._context.wake(beacon.bag)

    def receive_sync(self, bag: str, path_back: Sequence[int], sync: Sync) -> None:
        from_keeper = sync.role != Sync.ROLE_UNSPECIFIED
        if (keeper := self.keepers.get(bag)) is not None:
            # The writer may be a newer keeper, or have the log of one.
            newest = max(decode_version(sync.stored), default=keeper.keepership)
            if (newest := max(newest, Keepership(sync.term * from_keeper, path_back[-1]))) > keeper.keepership:
                if not self.roles.outbid_as_owner(keeper, newest.term):
                    self.roles.stand_by(keeper.replica)
            elif not from_keeper:
                keeper.copies.receive(path_back, sync)
                self._merge(bag, sync.entries)
        elif bag in self.roles.resting.bags:
            if from_keeper:
                self.roles.stand_by(self.replicas[bag])
            else:
                self.rouse(bag)
        if not from_keeper or bag in self.keepers or self._routes.is_forgotten(bag):
            return
        if bag not in self.replicas:
            if sync.role not in (Sync.ROLE_COPY, Sync.ROLE_CATCHING_UP):
                return
            self.roles.stand_by(self.roles.add(Replica(self._context, bag)))
        if self.roles.standbys[bag].receive(path_back, sync):
            self._merge(bag, sync.entries)

    def receive_activity(self, bag: str, activity: Activity) -> None:
        if (standby := self.roles.standbys.get(bag)) is not None:
            standby.heard_activity(activity)

    def marker_swapped(self, bag: str, news: MarkerNews) -> None:
        if (marker := self.roles.markers.get(bag)) is not None:
            marker.swapped(news)
            self._context.wake(bag)

    def proxy_replied(self, bag: str, path_back: Sequence[int], reply: MarkerSwap) -> None:
        if (marker := self.roles.markers.get(bag)) is not None:
            marker.proxy_replied(path_back, reply)
            self._context.wake(bag)

    def stored(self, bag: str, version: Version) -> None:
        if bag in self.replicas:
            if not self.replicas[bag].stored:
                self.roles.index(self.replicas[bag])
            self.replicas[bag].written(version)
            self._context.wake(bag)

    def entries_read(self, bag: str, peer: int, entries: Sequence[Entry]) -> None:
        if bag in self.replicas and bag not in self.roles.resting.bags:
            role = self.keepers[bag].copies if bag in self.keepers else self.roles.standbys[bag]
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
                self.roles.standbys[bag].fetched(ok)
            elif heads:
                keeper.merger.merged(heads)
        elif keeper is not None:
            keeper.fetched(ticket, ok)

    def forget(self, bag: str) -> Beacon:
        self.roles.erase(bag, forgotten=True)
        return Beacon(bag=bag, forgotten=True)

    def step(self) -> list[Beacon]:
        """Returns the beacons to flood."""
        context, admission = self._context, self.roles.admission
        beacons = list(map(self.forget, self.quiet.step())) if self.quiet.is_due else []
        self._wake_at = NEVER
        for bag in list(context.awake):
            self._step_bag(bag, beacons)
        if admission.lines and not context.leaving:
            for bag in () if self._is_line_held() else admission.step():
                if bag in self.roles.resting.bags:
                    self.roles.end_rest(bag)
                self._step_bag(bag, beacons)
            for beacon in beacons if admission.lines else ():
                if beacon.HasField("progress"):
                    beacon.progress.has_line_behind = True
            self._wake_at = min(self._wake_at, admission.wake_at)
        return beacons

    def check_invariants(self) -> None:
        roles = self.keepers | self.roles.standbys
        has_one_role = len(self.keepers) + len(self.roles.standbys) + len(self.roles.resting.bags) == len(self.replicas)
        has_one_role &= roles.keys() | self.roles.resting.bags.keys() == self.replicas.keys()
        ensure(has_one_role, "a stored bag is not either kept, on standby or at rest")
        for bag, resting in self.roles.resting.bags.items():
            ensure(is_quiet(resting.replica.state) and not resting.replica.is_writing, "a busy bag rests", bag)
        ensure(self.roles.markers.keys() <= roles.keys(), "a marker outlives its bag")
        for bag, role in roles.items():
            ensure(not self._routes.is_forgotten(bag), "the bag is stored although it was forgotten", bag)
            is_timed = bag in self._context.awake or self.quiet.agenda.timer_of(bag) <= role.wake_at
            ensure(is_timed, "the bag would sleep through a timer", bag)
            role.replica.check_invariants()
        for bag, keeper in self.keepers.items():
            route = self._routes.catalogue.get(bag)
            ensure(route is None or route.keepership <= keeper.keepership, "the keeper ignores a newer keeper", bag)
            ensure(self._context.overlay.pinned.issuperset(keeper.copies.chosen()), "a copy's link is not pinned", bag)
            keeper.check_invariants()

    def _step_bag(self, bag: str, beacons: list[Beacon]) -> None:
        if bag in self.roles.standbys:
            self._step_standby(self.roles.standbys[bag])
        if (keeper := self.keepers.get(bag)) is not None:
            if not keeper.window.is_admitted:
                self.roles.follow_turn(keeper)
            if (beacon := keeper.step()) is not None:
                beacons.append(beacon)
            self.roles.stepped(keeper)
        role = self.keepers.get(bag) or self.roles.standbys.get(bag)
        if role is None or (role.wake_at == NEVER and bag not in self.keepers):
            self._context.rest(bag)
        elif isinstance(role, Keeper) and not self._is_hurried(role):
            self._context.rest(bag)
            self.quiet.agenda.set_timer(bag, role.wake_at)
            if self._context.leaving and role.copies.with_role(Sync.ROLE_COPY):
                # A copy that has just caught up becomes the successor only in a further step.
                self.quiet.agenda.defer(bag)
        else:
            self._context.wake(bag)
            self.quiet.agenda.set_timer(bag, NEVER)
            self._wake_at = min(self._wake_at, role.wake_at)

    def _is_hurried(self, keeper: Keeper) -> bool:
        """Whether to step it with every step. The others are stepped for their events and timers."""
        bag, admission = keeper.replica.bag, self.roles.admission
        is_under_way = bag in admission.admitted and bag not in self._routes.unannounced
        return is_under_way and (not admission.lines or admission.has_started(bag))

    def _is_line_held(self) -> bool:
        """The other side of a partition has the same line, and the bags that it has taken only cost time here."""
        silent_at = self._context.reach.last_silence_at
        if silent_at == -NEVER:
            return False
        barred = sum(self.roles.marker(bag).is_barred for bag in self.roles.admission.admitted if bag in self.keepers)
        return self._context.now < silent_at + PLACING_S or barred >= MOST_BARRED

    def _step_standby(self, standby: Standby) -> None:
        standby.step()
        replica = standby.replica
        if not replica.state.version and (standby.takes_over or standby.is_spare):
            self.roles.erase(replica.bag, forgotten=False)
        elif standby.takes_over:
            self.roles.take_over(replica, Inheritance(standby.unreleased, silent_s=standby.silent_s))
            if standby.keepers_activity is not None:
                self.keepers[replica.bag].running.inherit(*standby.keepers_activity)
            self._context.outbox.ask(Notice(f"now keeping bag {replica.bag}"))
        # A past grantor must remember that it passed the role on. With only the early entries, it would grant again.
        elif standby.is_spare and not replica.state.spec.at_most_once:
            self.roles.erase(replica.bag, forgotten=False)

    def _merge(self, bag: str, entries: Sequence[Entry]) -> None:
        replica, keeper = self.replicas[bag], self.keepers.get(bag)
        heads = replica.offer(keeper.merger.mergeable(entries) if keeper else entries)
        if heads and keeper:
            keeper.merger.merged(heads)
        self._context.wake(bag)
