"""Moves unstarted tasks to a neighbour so that they arrive at most once.

A hand-over carries the tasks' values and not just their numbers, so the taker needs nothing from the keeper to start.
It is never taken back.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cachetools import FIFOCache, LRUCache

from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.routing.routes import Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import batches
from bagflow_agent.core.shared.timing import LEASE_S, RESEND_S
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.peer_pb2 import Handover
from bagflow_proto.v1.scheduling_pb2 import Move

# A giver repeats only the hand-overs of its last lease, so a receiver remembers far more than can come twice.
REMEMBERED_GIVERS = 256
REMEMBERED_NUMBERS = 4096
# A task remembers this many of the agents that passed it on.
MAX_ROUTE = 16


class _Unacknowledged(NamedTuple):
    """A hand-over that is sent again if its link is replaced."""

    holding: Holding
    handover: Handover
    tasks: list[int]
    size_bytes: int
    at: float
    end_transit: Callable[[], object]


class Handovers:
    """A giver never takes tasks back. If they do not arrive, nobody claims them and the keeper reissues them."""

    def __init__(self, context: Context, routes: Routes) -> None:
        self._context = context
        self._routes = routes
        self._count = 0
        self._pending: dict[int, dict[int, _Unacknowledged]] = {}  # by peer, and then by number
        self._unlinked_at: dict[int, float] = {}
        self._taken = LRUCache[int, FIFOCache[int, None]](REMEMBERED_GIVERS)
        self._to_acknowledge: dict[int, list[int]] = {}

    @property
    def pending_count(self) -> int:
        return sum(map(len, self._pending.values()))

    def give(self, peer: int, holding: Holding, tasks: Sequence[Task], move: Move) -> None:
        for batch, _ in batches(tasks, self._context.tuning.batch_bytes):
            self._count += 1
            handover = Handover(number=self._count, bag=holding.bag, tasks=batch, move=move)
            numbers = [task.number for task in batch]
            if holding.gatherer.may_have_followers:
                handover.followers.extend(followers := holding.gatherer.for_move(batch))
                numbers += [task.number for task in followers]
            end_transit = holding.claimant.hand_over(numbers)
            given = _Unacknowledged(holding, handover, numbers, handover.ByteSize(), self._context.now, end_transit)
            self._pending.setdefault(peer, {})[self._count] = given
            self._send(peer, given)

    def receive(self, peer: int, holding: Holding | None, handover: Handover) -> None:
        self._to_acknowledge.setdefault(peer, []).append(handover.number)
        if (taken := self._taken.get(peer)) is None:
            taken = self._taken[peer] = FIFOCache(REMEMBERED_NUMBERS)
        if handover.number in taken:
            return
        taken[handover.number] = None
        if holding is not None:
            tasks, giver, move = list(handover.tasks), self._context.outbox.links[peer].name, handover.move
            now, neighbours = self._context.now, self._context.overlay.neighbours
            holding.balancer.received(peer, len(tasks), now)
            taker = None if handover.followers else holding.balancer.relays(move, len(tasks), neighbours, now)
            move.ClearField("onward")
            for task in tasks:
                task.last_move.CopyFrom(move)
                route = task.route
                if len(route) >= MAX_ROUTE:
                    del route[1]
                route.append(giver)
            if taker is None:
                holding.queue.add([*tasks, *handover.followers])
            else:
                holding.queue.pass_through(tasks)
                move.is_relayed = True
                self.give(taker, holding, tasks, move)

    def end_transits(self, peer: int, numbers: Sequence[int]) -> None:
        """The peer has acknowledged these hand-overs, or never will."""
        pending = self._pending.get(peer, {})
        for number in numbers:
            if (given := pending.pop(number, None)) is not None:
                given.end_transit()
        if not pending:
            self._pending.pop(peer, None)

    def acknowledge(self) -> None:
        """Nothing waits for an acknowledgement, so it rides on the next frame, a heartbeat at the latest."""
        outbox = self._context.outbox
        for peer in [peer for peer in self._to_acknowledge if outbox.has_control(peer)]:
            outbox.control(peer).handovers_taken.extend(self._to_acknowledge.pop(peer))

    def link_up(self, peer: int) -> None:
        self._unlinked_at.pop(peer, None)
        for number, given in list(self._pending.get(peer, {}).items()):
            if given.at + LEASE_S > self._context.now:
                self._send(peer, given)
            else:
                self.end_transits(peer, [number])

    def link_down(self, peer: int) -> None:
        self._to_acknowledge.pop(peer, None)
        if peer in self._pending:
            self._unlinked_at[peer] = self._context.now

    def give_up_on_unlinked(self) -> None:
        for peer in [peer for peer, at in self._unlinked_at.items() if at + RESEND_S <= self._context.now]:
            del self._unlinked_at[peer]
            self.end_transits(peer, list(self._pending.get(peer, ())))

    def in_transit(self, holding: Holding) -> Iterator[list[int]]:
        return (it.tasks for pending in self._pending.values() for it in pending.values() if it.holding is holding)

    def _send(self, peer: int, given: _Unacknowledged) -> None:
        frame = self._context.outbox.frame_for(peer, given.size_bytes)
        is_bulk = given.size_bytes > self._context.tuning.max_control_bytes
        if is_bulk and (route := self._routes.catalogue.get(given.handover.bag)):
            # On the bulk lane the hand-over could overtake the bag's first beacon.
            frame.beacons.append(route.beacon)
        frame.handovers.append(given.handover)
