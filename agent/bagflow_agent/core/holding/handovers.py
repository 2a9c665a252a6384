"""Moves unstarted tasks to a neighbour so that they arrive at most once."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from pyroaring import BitMap

from bagflow_agent.core.context import Context
from bagflow_agent.core.entries import batches, numbers_of
from bagflow_agent.core.routing.routes import Routes
from bagflow_agent.core.timing import LEASE_S, RESEND_S
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.peer_pb2 import Handover
from bagflow_proto.v1.scheduling_pb2 import Move

# A giver repeats only the hand-overs of its last lease, so these cover far more than can come twice.
REMEMBERED_GIVERS = 256
REMEMBERED_NUMBERS = 4096


@dataclass(slots=True)
class Given:
    handover: Handover
    tasks: BitMap
    size_bytes: int
    at: float


class Handovers:
    """A giver never takes tasks back. If they do not arrive, nobody claims them and the keeper reissues them."""

    def __init__(self, context: Context, routes: Routes) -> None:
        self.unacknowledged: dict[int, dict[int, Given]] = {}
        self._context = context
        self._routes = routes
        self._count = 0
        self._unlinked_at: dict[int, float] = {}
        self._taken: OrderedDict[int, OrderedDict[int, None]] = OrderedDict()
        self._to_acknowledge: dict[int, list[int]] = {}

    def give(self, peer: int, bag: str, tasks: Sequence[Task], move: Move) -> None:
        for batch, size_bytes in batches(tasks, self._context.tuning.batch_bytes):
            self._count += 1
            handover = Handover(number=self._count, bag=bag, tasks=batch, move=move)
            given = Given(handover, numbers_of(batch), size_bytes, self._context.now)
            self.unacknowledged.setdefault(peer, {})[self._count] = given
            self._send(peer, given)

    def is_new(self, peer: int, handover: Handover) -> bool:
        self._to_acknowledge.setdefault(peer, []).append(handover.number)
        taken = self._taken.setdefault(peer, OrderedDict())
        self._taken.move_to_end(peer)
        if handover.number in taken:
            return False
        taken[handover.number] = None
        if len(taken) > REMEMBERED_NUMBERS:
            taken.popitem(last=False)
        if len(self._taken) > REMEMBERED_GIVERS:
            self._taken.popitem(last=False)
        return True

    def acknowledged(self, peer: int, numbers: Sequence[int]) -> None:
        pending = self.unacknowledged.get(peer, {})
        for number in numbers:
            pending.pop(number, None)
        if not pending:
            self.unacknowledged.pop(peer, None)

    def acknowledge(self) -> None:
        """Nothing waits for an acknowledgement, so it rides on the next frame, a heartbeat at the latest."""
        outbox = self._context.outbox
        for peer in [peer for peer in self._to_acknowledge if outbox.has_control(peer)]:
            outbox.control(peer).handovers_taken.extend(self._to_acknowledge.pop(peer))

    def link_up(self, peer: int) -> None:
        self._unlinked_at.pop(peer, None)
        for number, given in list(self.unacknowledged.get(peer, {}).items()):
            if given.at + LEASE_S > self._context.now:
                self._send(peer, given)
            else:
                self.acknowledged(peer, [number])

    def link_down(self, peer: int) -> None:
        self._to_acknowledge.pop(peer, None)
        if peer in self.unacknowledged:
            self._unlinked_at[peer] = self._context.now

    def give_up_on_unlinked(self) -> None:
        for peer in [peer for peer, at in self._unlinked_at.items() if at + RESEND_S <= self._context.now]:
            del self._unlinked_at[peer]
            self.unacknowledged.pop(peer, None)

    def in_transit(self, bag: str) -> list[BitMap]:
        self.give_up_on_unlinked()
        everything = (given for pending in self.unacknowledged.values() for given in pending.values())
        return [given.tasks for given in everything if given.handover.bag == bag]

    def _send(self, peer: int, given: Given) -> None:
        frame = self._context.outbox.frame_for(peer, given.size_bytes)
        is_bulk = given.size_bytes > self._context.tuning.max_control_bytes
        if is_bulk and (route := self._routes.catalogue.get(given.handover.bag)):
            # On the other lane it could overtake the bag's first beacon.
            frame.beacons.append(route.beacon)
        frame.handovers.append(given.handover)
