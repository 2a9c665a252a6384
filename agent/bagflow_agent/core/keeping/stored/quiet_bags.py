"""Looks after the bags that are finished, blocked or in line, without stepping them."""

from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.keeping.stored.roles import Roles
from bagflow_agent.core.keeping.stored.standby import Standby
from bagflow_agent.core.log.issues import needs_leases
from bagflow_agent.core.log.news import is_blocked
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.quiet.agenda import Agenda
from bagflow_agent.core.quiet.resting import is_quiet
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S, NEVER
from bagflow_proto.v1.peer_pb2 import Frame


class QuietBags:
    """Lets quiet bags rest when their holders change, and wakes them when they are needed, or a few at a time."""

    def __init__(self, context: Context, roles: Roles) -> None:
        self.agenda = Agenda(context)
        self._context = context
        self._roles = roles
        self._replicas, self._keepers, self._resting = roles.replicas, roles.keepers, roles.resting
        self._wanted: dict[str, None] = {}  # resting bags that need a keeper now
        self._to_age: set[str] = set()
        self._age_at = context.now + context.tuning.ageing_step_s

    @property
    def wake_at(self) -> float:
        return min(self._age_at, self.agenda.wake_at, self._resting.wake_at)

    @property
    def is_due(self) -> bool:
        return bool(self._wanted) or self.wake_at <= self._context.now

    @property
    def is_passing_on(self) -> bool:
        """Whether some quiet bag may yet have to be copied to a neighbour."""
        return bool(self._context.overlay.neighbours) and (self._resting.is_unsure or bool(self.agenda.backlog))

    def load(self, replica: Replica) -> bool:
        """Returns whether the bag rests from the start."""
        if not self._can_wait(replica):
            return False
        self._resting.add(replica, is_current=self._roles.is_alone)
        if self._roles.is_alone:
            self._line_up(replica)
        return True

    def rouse(self, bag: str) -> None:
        """Somebody needs the bag's keeper. If the bag rests here, it gets one soon."""
        if bag in self._resting.bags:
            self._wanted[bag] = None
            self._context.wake(bag)

    def links_changed(self) -> None:
        if self._context.outbox.links:
            self._roles.linked()
        self._resting.review()
        could_improve: dict[tuple[int, ...], bool] = {}
        for bag, keeper in self._keepers.items():
            if not self._can_wait(keeper.replica):
                self._context.wake(bag)
                continue
            if (chosen := tuple(keeper.copies.chosen())) not in could_improve:
                could_improve[chosen] = keeper.copies.could_improve()
            if could_improve[chosen]:
                self.agenda.defer(bag)

    def fitness_changed(self) -> None:
        """This agent has begun to leave, or its storage trouble has begun or ended."""
        for bag, replica in self._replicas.items():
            keeper = self._keepers.get(bag)
            if not self._can_wait(replica):
                self._context.wake(bag)
            elif keeper is not None and self._context.leaving and self._may_rest(keeper):
                self._roles.rest(replica, keeper.copies.chosen())
            elif keeper is not None:
                self.agenda.defer(bag)
        if self._context.leaving:
            self._resting.review(after_s=0.0)

    def link_down(self, peer: int) -> None:
        for keeper in [keeper for keeper in self._keepers.values() if peer in keeper.copies.partners]:
            if self._has_many and self._may_rest(keeper):
                self._roles.rest(keeper.replica, keeper.copies.chosen())
            else:
                keeper.copies.link_down(peer)
                self._context.wake(keeper.replica.bag)
        for standby in [standby for standby in self._roles.standbys.values() if standby.relies_on(peer)]:
            self._lose_keeper(standby, peer, may_rest=self._has_many)
        self._resting.link_down(peer)

    def receive(self, peer: int, frame: Frame) -> None:
        """Raises ValueError if an inventory or a reply is malformed."""
        for bag in frame.resting:
            if (standby := self._roles.standbys.get(bag)) is not None and standby.relies_on(peer):
                self._lose_keeper(standby, peer, may_rest=True)
        for inventory in frame.inventories:
            self._resting.answer(peer, inventory, self._replicas.__contains__)
        for reply in frame.inventory_replies:
            self._resting.receive(peer, reply)

    def step(self) -> list[str]:
        """Wakes the quiet bags whose time has come. Returns those that have expired."""
        expired = []
        context, resting = self._context, self._resting
        resting.send_notices()
        if self._age_at <= context.now:
            self._defer_ageing()
        if resting.wake_at <= context.now:
            self._take_inventory()
        if self._roles.is_alone or not resting.is_unsure:
            wanted, self._wanted = self._wanted, {}
            for bag in filter(resting.bags.__contains__, wanted):
                self._roles.end_rest(bag)
        elif self._wanted:
            resting.hurry()
        for bag in self.agenda.take_due():
            if bag in resting.bags:
                self._roles.end_rest(bag)
            context.wake(bag)
            if bag in self._to_age and self._age(bag):
                expired.append(bag)
        return expired

    @property
    def _has_many(self) -> bool:
        return len(self._replicas) > self._context.tuning.few_bags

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
            self._roles.rest(replica)
        else:
            standby.link_down(peer)
            self._context.wake(replica.bag)

    def _take_inventory(self) -> None:
        for resting, found in self._resting.step():
            bag = resting.replica.bag
            if found.is_disputed or found.needs_copy:
                self.agenda.defer(bag)
            elif bag not in self._to_age:
                self.agenda.drop(bag)
            if found.is_first:
                self._line_up(resting.replica)
            else:
                self._roles.admission.remove(bag)
        self._roles.pins.set("", sorted(self._resting.holders))
        if self._context.now < self._context.reach.last_silence_at + 2 * LEASE_S:
            # Only a keeper puts down a placeholder, which must be there before the other side comes to the bag.
            waiting = filter(self._resting.bags.__contains__, self._roles.admission.in_order())
            self.agenda.put_first([bag for bag in waiting if needs_leases(self._replicas[bag].state.spec)])

    def _line_up(self, replica: Replica) -> None:
        if replica.state.active and not is_blocked(replica.state):
            self._roles.admission.enqueue(replica.bag, replica.state)

    def _defer_ageing(self) -> None:
        self._age_at = self._context.now + self._context.tuning.ageing_step_s
        for bag, replica in self._replicas.items():
            if replica.state.may_expire and self._roles.answers_for(bag):
                self._to_age.add(bag)
                self.agenda.defer(bag)

    def _age(self, bag: str) -> bool:
        """Returns whether the bag has expired."""
        self._to_age.remove(bag)
        if (keeper := self._keepers.get(bag)) is None or not keeper.replica.state.may_expire:
            return False
        if keeper.replica.state.delivered_age_s >= self._context.tuning.expiry_s:
            return True
        keeper.age(self._context.tuning.ageing_step_s)
        return False
