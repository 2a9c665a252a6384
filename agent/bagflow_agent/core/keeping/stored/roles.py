"""Which role this agent has for each bag in its ledger, and the changes from one role to another."""

from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.core.effects import Erase
from bagflow_agent.core.keeping.keeper import Inheritance, Keeper
from bagflow_agent.core.keeping.stored.standby import Standby
from bagflow_agent.core.keeping.term.marker import Marker
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.prediction.history import History
from bagflow_agent.core.quiet.admission import Admission
from bagflow_agent.core.quiet.pins import Pins
from bagflow_agent.core.quiet.resting import RestingBags
from bagflow_agent.core.routing.routes import Route, Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.client_pb2 import BagStatus


class Roles:
    """Each stored bag is kept here, on standby or at rest."""

    def __init__(self, context: Context, routes: Routes, alone: bool) -> None:
        self.replicas: dict[str, Replica] = {}  # in the order in which they were made or came here
        self.keepers: dict[str, Keeper] = {}
        self.standbys: dict[str, Standby] = {}
        self.resting = RestingBags(context)
        self.markers: dict[str, Marker] = {}
        self.names: dict[str, dict[str, None]] = {}  # the bags of each name
        self.admission = Admission(context)
        self.pins = Pins(context.overlay)
        self._context = context
        self._routes = routes
        self._history = History()
        self._changed: list[str] = []
        self._outbid_at: dict[str, list[float]] = {}
        self.is_alone = alone  # no other agent can hold the bags

    def add(self, replica: Replica) -> Replica:
        """The caller gives it a role next."""
        self.replicas[replica.bag] = replica
        self.index(replica)
        return replica

    def linked(self) -> None:
        self.is_alone = False

    def stepped(self, keeper: Keeper) -> None:
        self.follow_turn(keeper)
        self._changed.append(keeper.replica.bag)
        self.pins.set(keeper.replica.bag, keeper.copies.chosen())
        if keeper.has_resigned:
            self.stand_by(keeper.replica)

    def take_changed(self) -> list[str]:
        """The bags whose keepers here have been stepped or have ended since the last call."""
        changed, self._changed = self._changed, []
        return changed

    def answers_for(self, bag: str) -> bool:
        """Whether this agent keeps the bag, or would as soon as it is needed."""
        if (resting := self.resting.bags.get(bag)) is not None:
            return self.is_alone or resting.may_be_kept_at_once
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

    def index(self, replica: Replica) -> None:
        if name := replica.state.spec.name:
            self.names.setdefault(name, {})[replica.bag] = None

    def marker(self, bag: str) -> Marker:
        if bag not in self.markers:
            self.markers[bag] = Marker(self._context, self.replicas[bag])
        return self.markers[bag]

    def keep(self, replica: Replica, spec: BagSpec, inherited: Inheritance, after_term: int = 0) -> Keeper:
        bag, route = replica.bag, self._routes.catalogue.get(replica.bag)
        term = 1 + max(after_term, route.beacon.term if route else 0, *(log.term for log in replica.state.version))
        self.standbys.pop(bag, None)
        self._stop_resting(bag)
        replica.stop_awaiting()
        marker, predictor = self.marker(bag), self._history.of(spec)
        keeper = self.keepers[bag] = Keeper(self._context, replica, marker, predictor, term, spec, inherited)
        if replica.state.active and self.admission.has_room and not spec.after:
            keeper.admit()
        self.follow_turn(keeper)
        return keeper

    def take_over(self, replica: Replica, inherited: Inheritance, after_term: int = 0) -> None:
        self.keep(replica, replica.state.spec, inherited, after_term).authority.contest_marker()

    def resume_alone(self, replica: Replica, crashed: bool) -> None:
        """No other agent holds a task or a lease, so nothing is waited for."""
        state = replica.state
        # After a crash, any task that may have been out is a suspect. After a clean stop none is,
        # but under --at-most-once a task that had its permit must not pass for unstarted.
        started = state.marks["permitted"] if state.spec.at_most_once else BitMap()
        unreleased = BitMap() if crashed else state.unfinished - started
        keeper = self.keep(replica, state.spec, Inheritance(unreleased, silent_s=2 * LEASE_S))
        if state.active and keeper.authority.needs_leases:
            keeper.marker.adopt()

    def stand_by(self, replica: Replica) -> None:
        self._drop_role(replica.bag)
        self.standbys[replica.bag] = Standby(self._context, replica, self._routes)
        self._context.wake(replica.bag)

    def rest(self, replica: Replica, followers: Sequence[int] = ()) -> None:
        self._drop_role(replica.bag)
        self.markers.pop(replica.bag, None)
        replica.stop_awaiting()
        self.resting.add(replica, is_current=True, followers=followers)

    def end_rest(self, bag: str) -> None:
        resting = self.resting.bags[bag]
        if self.is_alone:
            self.resume_alone(resting.replica, crashed=False)
        elif resting.may_be_kept_at_once:
            self.take_over(resting.replica, Inheritance(BitMap()))
        else:
            self.stand_by(resting.replica)

    def erase(self, bag: str, forgotten: bool) -> None:
        if (keeper := self.keepers.get(bag)) is not None:
            keeper.marker.remove()
        self._drop_role(bag)
        if bag in self.replicas and (name := self.replicas[bag].state.spec.name) in self.names:
            self.names[name].pop(bag, None)
            if not self.names[name]:
                del self.names[name]
        for table in (self.replicas, self._outbid_at, self.markers):
            table.pop(bag, None)
        self._context.outbox.ask(Erase(bag, forgotten))

    def follow_turn(self, keeper: Keeper) -> None:
        """Keeps a kept bag's place in line in step with its log. One that may have tasks out needs no turn."""
        bag, state, admission = keeper.replica.bag, keeper.replica.state, self.admission
        if not keeper.window.is_admitted and (state.horizon or bag in admission.admitted):
            keeper.admit()
        if not state.active:
            admission.remove(bag)
        elif keeper.window.is_admitted:
            admission.admit(bag, state, keeper.has_seen_a_start)
        elif keeper.window.waiting:
            admission.enqueue(bag, state)

    def prevails(self, keeper: Keeper, rival: Route) -> bool:
        """Deal with another keeper's beacon. Returns whether this agent keeps the bag, perhaps in a new term."""
        bag, progress, now = keeper.replica.bag, rival.beacon.progress, self._context.now
        if rival.keepership <= keeper.keepership:
            return True
        if progress.tenure != keeper.marker.tenure and self.outbid_as_owner(keeper, rival.beacon.term):
            return True
        self.stand_by(keeper.replica)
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
        self.take_over(keeper.replica, Inheritance(BitMap(), keeper.has_client, rival=rival.beacon.keeper))
        return True

    def outbid_as_owner(self, keeper: Keeper, term: int) -> bool:
        """The marker's owner stays keeper, since no other agent knows what has been started."""
        if not keeper.marker.is_owned or self._context.leaving or self._context.storage_trouble:
            return False
        self.stand_by(keeper.replica)
        self.take_over(keeper.replica, Inheritance(keeper.window.unreleased, keeper.has_client), after_term=term)
        return True

    def _stop_resting(self, bag: str) -> None:
        if self.resting.remove(bag) and not self.resting.bags:
            self.pins.set("", [])

    def _drop_role(self, bag: str) -> None:
        if self.keepers.pop(bag, None) is not None:
            self._changed.append(bag)
        self.standbys.pop(bag, None)
        self._stop_resting(bag)
        self.admission.remove(bag)
        self.pins.set(bag, [])
