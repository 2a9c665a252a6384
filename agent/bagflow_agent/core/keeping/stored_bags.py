"""All the bags in this agent's ledger, each kept here, on standby or at rest."""

from collections.abc import Iterable, Mapping, Sequence

from pyroaring import BitMap

from bagflow_agent.core.effects import Erase, MarkerNews, Notice
from bagflow_agent.core.keeping.keeper import Inheritance, Keeper
from bagflow_agent.core.keeping.marker import Marker
from bagflow_agent.core.keeping.standby import Standby
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.log.news import is_blocked
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.prediction.history import History
from bagflow_agent.core.quiet.admission import Admission
from bagflow_agent.core.quiet.agenda import Agenda
from bagflow_agent.core.quiet.pins import Pins
from bagflow_agent.core.quiet.resting import RestingBags, is_quiet
from bagflow_agent.core.routing.routes import Route, Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S, NEVER
from bagflow_agent.core.versions import Keepership, Version, decode_version
from bagflow_common.errors import Refused
from bagflow_common.tasksets import unpack
from bagflow_proto.limits import MAX_BAGS
from bagflow_proto.v1.bag_pb2 import BagSpec, Entry, Head
from bagflow_proto.v1.client_pb2 import BagStatus
from bagflow_proto.v1.peer_pb2 import Activity, Beacon, Frame, MarkerSwap, Sync


class StoredBags:
    """Passes events to each bag's `Keeper` or `Standby`, and changes a bag from one role to another."""

    def __init__(
        self, context: Context, routes: Routes, stored: Mapping[str, Iterable[Head]], alone: bool, crashed: bool
    ) -> None:
        self.replicas: dict[str, Replica] = {}
        self.keepers: dict[str, Keeper] = {}
        self.names: dict[str, dict[str, None]] = {}  # the bags of each name
        self.admission = Admission(context)
        self.resting = RestingBags(context)
        self.wake_at = context.now
        self._context = context
        self._routes = routes
        self._standbys: dict[str, Standby] = {}
        self._markers: dict[str, Marker] = {}
        self._history = History()
        self._pins = Pins(context.overlay)
        self._agenda = Agenda(context)
        self._wanted: dict[str, None] = {}  # resting bags that need a keeper now
        self._changed: list[str] = []
        self._to_age: set[str] = set()
        self._is_alone = alone  # until the first link
        self._age_at = context.now + self._context.tuning.ageing_step_s
        self._outbid_at: dict[str, list[float]] = {}
        replicas = [Replica(context, bag, heads) for bag, heads in stored.items()]
        self.replicas.update((it.bag, it) for it in sorted(replicas, key=lambda it: it.state.created_unix_s))
        for replica in self.replicas.values():
            self._index(replica)
            if self._has_many and is_quiet(replica.state):
                self.resting.add(replica, is_current=alone)
                if alone:
                    self._line_up(replica)
            elif alone:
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

    @property
    def is_passing_on(self) -> bool:
        """Whether some quiet bag may yet have to be copied to a neighbour."""
        return bool(self._context.overlay.neighbours) and (self.resting.is_unsure or bool(self._agenda.backlog))

    def answers_for(self, bag: str) -> bool:
        """Whether this agent keeps the bag, or would as soon as it is needed."""
        if (resting := self.resting.bags.get(bag)) is not None:
            return self._is_alone or resting.may_be_kept_at_once
        return bag in self.keepers

    def status(self, bag: str) -> BagStatus:
        if (keeper := self.keepers.get(bag)) is not None:
            status = keeper.status()
        else:
            status = self.replicas[bag].status()
            if self.answers_for(bag):
                status.keeper = self._context.me.name
                status.copies.extend(self.resting.bags[bag].copies)
        return status

    def rouse(self, bag: str) -> None:
        """Somebody needs the bag's keeper. If the bag rests here, it gets one soon."""
        if bag in self.resting.bags:
            self._wanted[bag] = None
            self._context.wake(bag)

    def links_changed(self) -> None:
        self._is_alone &= not self._context.outbox.links
        self.resting.review()
        could_improve: dict[tuple[int, ...], bool] = {}
        for bag, keeper in self.keepers.items():
            if not self._can_wait(keeper.replica):
                self._context.wake(bag)
                continue
            if (chosen := tuple(keeper.copies.chosen())) not in could_improve:
                could_improve[chosen] = keeper.copies.could_improve()
            if could_improve[chosen]:
                self._agenda.defer(bag)
        self._reschedule()

    def fitness_changed(self) -> None:
        """This agent has begun to leave, or its storage trouble has begun or ended."""
        for bag, replica in self.replicas.items():
            keeper = self.keepers.get(bag)
            if not self._can_wait(replica):
                self._context.wake(bag)
            elif keeper is not None and self._context.leaving and self._may_rest(keeper):
                self._rest(replica, keeper.copies.chosen())
            elif keeper is not None:
                self._agenda.defer(bag)
        if self._context.leaving:
            self.resting.review(after_s=0.0)
            self.wake_at = self._context.now
        self._reschedule()

    def stalled(self, may_be_replaced: bool) -> None:
        for keeper in self.keepers.values():
            keeper.stalled(may_be_replaced)
        for standby in self._standbys.values():
            standby.stalled()

    def link_down(self, peer: int) -> None:
        for keeper in [keeper for keeper in self.keepers.values() if peer in keeper.copies.partners]:
            if self._has_many and self._may_rest(keeper):
                self._rest(keeper.replica, keeper.copies.chosen())
            else:
                keeper.copies.link_down(peer)
                self._context.wake(keeper.replica.bag)
        for standby in [standby for standby in self._standbys.values() if standby.relies_on(peer)]:
            self._lose_keeper(standby, peer, may_rest=self._has_many)
        self.resting.link_down(peer)
        self._reschedule()

    def receive_about_resting(self, peer: int, frame: Frame) -> None:
        """Raises ValueError if an inventory or a reply is malformed."""
        for bag in frame.resting:
            if (standby := self._standbys.get(bag)) is not None and standby.relies_on(peer):
                self._lose_keeper(standby, peer, may_rest=True)
        for inventory in frame.inventories:
            self.resting.answer(peer, inventory, self.replicas.__contains__)
        for reply in frame.inventory_replies:
            self.resting.receive(peer, reply)
        self._reschedule()

    def heard(self, route: Route) -> None:
        beacon = route.beacon
        if beacon.bag not in self.replicas:
            return
        if beacon.forgotten:
            self._erase(beacon.bag, forgotten=True)
            return
        if beacon.bag in self.resting.bags:
            state = self.replicas[beacon.bag].state
            is_known = route.keepership == max(state.version) and beacon.knowledge <= state.knowledge
            if is_known and not beacon.HasField("progress"):
                return
            self._stand_by(self.replicas[beacon.bag])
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
        elif bag in self.resting.bags:
            if from_keeper:
                self._stand_by(self.replicas[bag])
            else:
                self.rouse(bag)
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
            if not self.replicas[bag].stored:
                self._index(self.replicas[bag])
            self.replicas[bag].written(version)
            self._context.wake(bag)

    def entries_read(self, bag: str, peer: int, entries: Sequence[Entry]) -> None:
        if bag in self.replicas and bag not in self.resting.bags:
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
        context, admission = self._context, self.admission
        beacons: list[Beacon] = []
        if self._quiet_due_at <= context.now or self._wanted:
            self._step_quiet(beacons)
        self.wake_at = NEVER
        for bag in list(context.awake):
            self._step_bag(bag, beacons)
        if admission.lines and not context.leaving:
            for bag in admission.step():
                if bag in self.resting.bags:
                    self._end_rest(bag)
                self._step_bag(bag, beacons)
            for beacon in beacons if admission.lines else ():
                if beacon.HasField("progress"):
                    beacon.progress.has_line_behind = True
            self.wake_at = min(self.wake_at, admission.wake_at)
        self._reschedule()
        return beacons

    def take_changed(self) -> list[str]:
        """The bags whose keepers here have been stepped or have ended since the last call."""
        changed, self._changed = self._changed, []
        return changed

    def check_invariants(self) -> None:
        roles = self.keepers | self._standbys
        has_one_role = len(self.keepers) + len(self._standbys) + len(self.resting.bags) == len(self.replicas)
        has_one_role &= roles.keys() | self.resting.bags.keys() == self.replicas.keys()
        ensure(has_one_role, "a stored bag is not either kept, on standby or at rest")
        ensure(self.wake_at <= max(self._quiet_due_at, self._context.now), "the quiet bags would be overlooked")
        for bag, resting in self.resting.bags.items():
            ensure(is_quiet(resting.replica.state) and not resting.replica.is_writing, "a busy bag rests", bag)
        ensure(self._markers.keys() <= roles.keys(), "a marker outlives its bag")
        for bag, role in roles.items():
            ensure(not self._routes.is_forgotten(bag), "the bag is stored although it was forgotten", bag)
            is_timed = bag in self._context.awake or self._agenda.timer_of(bag) <= role.wake_at
            ensure(is_timed, "the bag would sleep through a timer", bag)
            role.replica.check_invariants()
        for bag, keeper in self.keepers.items():
            route = self._routes.catalogue.get(bag)
            ensure(route is None or route.keepership <= keeper.keepership, "the keeper ignores a newer keeper", bag)
            ensure(self._context.overlay.pinned.issuperset(keeper.copies.chosen()), "a copy's link is not pinned", bag)
            keeper.check_invariants()

    @property
    def _has_many(self) -> bool:
        return len(self.replicas) > self._context.tuning.few_bags

    @property
    def _quiet_due_at(self) -> float:
        return min(self._age_at, self._agenda.wake_at, self.resting.wake_at)

    def _reschedule(self) -> None:
        self.wake_at = min(self.wake_at, self._quiet_due_at)

    def _step_bag(self, bag: str, beacons: list[Beacon]) -> None:
        if bag in self._standbys:
            self._step_standby(self._standbys[bag])
        if (keeper := self.keepers.get(bag)) is not None:
            self._follow_turn(keeper)
            if (beacon := keeper.step()) is not None:
                beacons.append(beacon)
            self._follow_turn(keeper)
            self._changed.append(bag)
            self._pins.set(bag, keeper.copies.chosen())
            if keeper.has_resigned:
                self._step_down(keeper)
        role = self.keepers.get(bag) or self._standbys.get(bag)
        if role is None or (role.wake_at == NEVER and bag not in self.keepers):
            self._context.rest(bag)
        elif bag in self.keepers and (bag not in self.admission.admitted or bag in self._routes.unannounced):
            self._context.rest(bag)
            self._agenda.set_timer(bag, role.wake_at)
            if self._context.leaving and self.keepers[bag].copies.with_role(Sync.ROLE_COPY):
                self._agenda.defer(bag)  # a copy that has just caught up becomes the successor only in a further step
        else:
            self._context.wake(bag)
            self.wake_at = min(self.wake_at, role.wake_at)

    def _follow_turn(self, keeper: Keeper) -> None:
        """Keeps a kept bag's place in line in step with its log. One that may have tasks out needs no turn."""
        bag, state, admission = keeper.replica.bag, keeper.replica.state, self.admission
        if not keeper.window.is_admitted and (state.horizon or bag in admission.admitted):
            keeper.admit()
        if not state.active:
            admission.remove(bag)
        elif keeper.window.is_admitted:
            admission.admit(bag, state)
            if keeper.has_seen_a_start:
                admission.started(bag)
        elif keeper.window.waiting:
            admission.enqueue(bag, state)

    def _step_quiet(self, beacons: list[Beacon]) -> None:
        context, resting = self._context, self.resting
        resting.send_notices()
        if self._age_at <= context.now:
            self._defer_ageing()
        if resting.wake_at <= context.now:
            self._take_inventory()
        if self._is_alone or not resting.is_unsure:
            for bag in list(self._wanted):
                self._end_rest(bag)
        elif self._wanted:
            resting.hurry()
        for bag in self._agenda.take_due():
            if bag in resting.bags:
                self._end_rest(bag)
            context.wake(bag)
            if bag in self._to_age and (tombstone := self._age(bag)) is not None:
                beacons.append(tombstone)

    def _take_inventory(self) -> None:
        for resting, found in self.resting.step():
            bag = resting.replica.bag
            if found.is_disputed or found.needs_copy:
                self._agenda.defer(bag)
            elif bag not in self._to_age:
                self._agenda.drop(bag)
            if found.is_first:
                self._line_up(resting.replica)
            else:
                self.admission.remove(bag)
        self._pins.set("", sorted(self.resting.holders))

    def _line_up(self, replica: Replica) -> None:
        if replica.state.active and not is_blocked(replica.state):
            self.admission.enqueue(replica.bag, replica.state)

    def _can_wait(self, replica: Replica) -> bool:
        return self._has_many and is_quiet(replica.state)

    def _may_rest(self, keeper: Keeper) -> bool:
        """Whether the keeper has nothing under way, and has told the mesh so."""
        replica = keeper.replica
        is_idle = replica.bag not in self._context.awake and keeper.wake_at == NEVER and not keeper.unwritten_results()
        return (
            is_idle
            and is_quiet(replica.state)
            and keeper.is_safe(replica.state.version)
            and keeper.copies.are_complete
            and not replica.is_writing
        )

    def _lose_keeper(self, standby: Standby, peer: int, may_rest: bool) -> None:
        replica = standby.replica
        if may_rest and replica.state.version and is_quiet(replica.state) and not replica.is_writing:
            self._rest(replica)
        else:
            standby.link_down(peer)
            self._context.wake(replica.bag)

    def _rest(self, replica: Replica, followers: Sequence[int] = ()) -> None:
        self._drop_role(replica.bag)
        self._markers.pop(replica.bag, None)
        replica.stop_awaiting()
        self.resting.add(replica, is_current=True, followers=followers)

    def _end_rest(self, bag: str) -> None:
        resting = self.resting.bags[bag]
        if self._is_alone:
            self._resume_alone(resting.replica, crashed=False)
        elif resting.may_be_kept_at_once:
            self._take_over(resting.replica, Inheritance(BitMap()))
        else:
            self._stand_by(resting.replica)

    def _index(self, replica: Replica) -> None:
        if name := replica.state.spec.name:
            self.names.setdefault(name, {})[replica.bag] = None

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
        self._stop_resting(bag)
        replica.stop_awaiting()
        marker, predictor = self._marker(bag), self._history.of(spec)
        keeper = self.keepers[bag] = Keeper(self._context, replica, marker, predictor, term, spec, inherited)
        if replica.state.active and self.admission.has_room and not spec.after:
            keeper.admit()
        self._follow_turn(keeper)
        return keeper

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
        self._drop_role(replica.bag)
        self._standbys[replica.bag] = Standby(self._context, replica, self._routes)
        self._context.wake(replica.bag)

    def _step_down(self, keeper: Keeper) -> None:
        self._stand_by(keeper.replica)

    def _stop_resting(self, bag: str) -> None:
        self._wanted.pop(bag, None)
        if self.resting.remove(bag) and not self.resting.bags:
            self._pins.set("", [])

    def _drop_role(self, bag: str) -> None:
        if self.keepers.pop(bag, None) is not None:
            self._changed.append(bag)
        self._standbys.pop(bag, None)
        self._stop_resting(bag)
        self.admission.remove(bag)
        self._agenda.drop(bag)
        self._to_age.discard(bag)
        self._pins.set(bag, [])

    def _erase(self, bag: str, forgotten: bool) -> None:
        if (keeper := self.keepers.get(bag)) is not None:
            keeper.marker.remove()
        self._drop_role(bag)
        if bag in self.replicas and (name := self.replicas[bag].state.spec.name) in self.names:
            self.names[name].pop(bag, None)
            if not self.names[name]:
                del self.names[name]
        for table in (self.replicas, self._outbid_at, self._markers):
            table.pop(bag, None)
        self._context.outbox.ask(Erase(bag, forgotten))

    def _defer_ageing(self) -> None:
        self._age_at = self._context.now + self._context.tuning.ageing_step_s
        for bag, replica in self.replicas.items():
            if replica.state.may_expire and self.answers_for(bag):
                self._to_age.add(bag)
                self._agenda.defer(bag)

    def _age(self, bag: str) -> Beacon | None:
        """Returns the tombstone, if the bag has expired."""
        self._to_age.remove(bag)
        if (keeper := self.keepers.get(bag)) is None or not keeper.replica.state.may_expire:
            return None
        if keeper.replica.state.delivered_age_s >= self._context.tuning.expiry_s:
            return self.forget(bag)
        keeper.age(self._context.tuning.ageing_step_s)
        return None
