"""Checks that the children in this ledger have missed nothing, without waking them or their parents."""

from cachetools import FIFOCache

from bagflow_agent.core.keeping.stored.stored_bags import StoredBags
from bagflow_agent.core.log.news import is_current, open_parents, receipt_of
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.pipelines.backoff import Backoff
from bagflow_agent.core.pipelines.post import Post
from bagflow_agent.core.routing.routes import Route, Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_agent.core.versions import Keepership
from bagflow_proto.v1.steps_pb2 import Receipt, RollCall, StepMail

# Links come and go in bursts, so a roll call waits a little, and two keep apart.
_DELAY_S, _GAP_S = 1.0, 5.0
_LONGEST_GAP_S = 8.0
_RECEIPTS_PER_CALL = 4096
_REMEMBERED_CALLS = 4096


class RollCalls:
    """Floods the receipts of all the waiting children at once. Each agent that stores a parent compares them.

    That happens after a restart, a change of links or a change of keepers, and otherwise rarely.
    """

    def __init__(self, context: Context, routes: Routes, stored_bags: StoredBags, post: Post) -> None:
        self._context = context
        self._routes = routes
        self._stored_bags = stored_bags
        self._post = post
        self._call_at = context.now + _DELAY_S if stored_bags.replicas else NEVER
        self._routine_at = context.now + context.tuning.roll_call_gap_s
        self._called_at = -NEVER
        self._keepers: dict[str, Keepership | None] = {}  # of the parents that children here wait for
        self._unanswered: dict[tuple[str, str], float] = {}  # by parent and child: since when
        self._repeat: Backoff | None = None
        self._doubted: dict[tuple[str, str], None] = {}
        self._to_flood: list[RollCall] = []
        self._seen: FIFOCache[int, None] = FIFOCache(_REMEMBERED_CALLS)

    @property
    def wake_at(self) -> float:
        if self._doubted or self._to_flood:
            return self._context.now
        return min(self._call_at, self._routine_at, self._repeat.due_at if self._repeat else NEVER)

    def call_soon(self) -> None:
        self._call_at = min(self._call_at, max(self._context.now + _DELAY_S, self._called_at + _GAP_S))

    def watch(self, state: BagState) -> None:
        """A new keeper of one of the bag's parents may lack its registration."""
        for parent in open_parents(state):
            route = self._routes.catalogue.get(parent.bag)
            self._keepers[parent.bag] = route.keepership if route and not _is_missing(state, parent.bag) else None

    def heard(self, route: Route) -> None:
        if self._keepers.get(bag := route.beacon.bag, route.keepership) != route.keepership:
            self._keepers[bag] = route.keepership
            self.call_soon()

    def stalled(self) -> None:
        self._unanswered = dict.fromkeys(self._unanswered, self._context.now)

    def receive(self, call: RollCall) -> None:
        if call.nonce in self._seen:
            return
        self._pass_on(RollCall(nonce=call.nonce, path=call.path, receipts=call.receipts))
        for receipt in call.receipts:
            if (parent := self._stored(receipt.parent)) is not None:
                mail = self._post.mail_along([self._context.me.id, *call.path[::-1]])
                (mail.current if is_current(receipt, parent) else mail.outdated).append(receipt)

    def receive_answers(self, mail: StepMail) -> None:
        for receipt in (*mail.current, *mail.outdated):
            self._unanswered.pop((receipt.parent, receipt.child), None)
        self._doubted |= dict.fromkeys((receipt.parent, receipt.child) for receipt in mail.outdated)
        if not self._unanswered:
            self._repeat = None

    def step(self) -> list[tuple[str, str]]:
        """Returns each parent and child for which the child should ask the parent itself."""
        now = self._context.now
        if min(self._call_at, self._routine_at) <= now:
            self._call_all(only_active=now < self._call_at)
        elif self._repeat and self._repeat.due_at <= now:
            self._call_again(self._repeat)
        for call in self._to_flood:
            for peer in self._context.outbox.links:
                if peer not in call.path:
                    self._context.outbox.frame_for(peer, call.ByteSize()).roll_calls.append(call)
        doubted, self._doubted, self._to_flood = list(self._doubted), {}, []
        return doubted

    def _stored(self, bag: str) -> BagState | None:
        """An agent that is still being sent the log knows nothing yet."""
        replica = self._stored_bags.replicas.get(bag)
        return replica.state if replica and replica.state.version else None

    def _call_all(self, only_active: bool) -> None:
        now, stored_bags = self._context.now, self._stored_bags
        self._call_at, self._routine_at, self._called_at = NEVER, now + self._context.tuning.roll_call_gap_s, now
        earlier, self._unanswered, self._keepers, receipts = self._unanswered, {}, {}, []
        for bag, replica in stored_bags.replicas.items():
            state = replica.state
            if not state.spec.after or state.stopped or not (state.active or state.marks["skipped"]):
                continue
            self.watch(state)
            for parent in open_parents(state):
                receipt = receipt_of(state, parent)
                if only_active and not state.active and receipt.edition:
                    continue
                stored = self._stored(parent.bag)
                if stored is not None and not is_current(receipt, stored):
                    self._doubted[parent.bag, bag] = None
                elif parent.bag not in stored_bags.keepers:
                    receipts.append(receipt)
                    if stored is None and state.active and not _is_missing(state, parent.bag):
                        self._unanswered[parent.bag, bag] = earlier.get((parent.bag, bag), now)
        self._flood(receipts)
        self._repeat = Backoff(now, _LONGEST_GAP_S) if self._unanswered else None
        if self._repeat:
            self._repeat.tried(now)

    def _call_again(self, repeat: Backoff) -> None:
        now, receipts = self._context.now, []
        for (parent_bag, bag), since in list(self._unanswered.items()):
            state = self._stored(bag)
            parent = state and next((each for each in open_parents(state) if each.bag == parent_bag), None)
            if state and parent and now < since + self._context.tuning.parent_patience_s:
                receipts.append(receipt_of(state, parent))
                continue
            del self._unanswered[parent_bag, bag]
            if parent:
                self._doubted[parent_bag, bag] = None
        self._flood(receipts)
        repeat.tried(now)
        self._repeat = repeat if receipts else None

    def _flood(self, receipts: list[Receipt]) -> None:
        for start in range(0, len(receipts), _RECEIPTS_PER_CALL):
            self._pass_on(
                RollCall(nonce=self._context.new_ticket(), receipts=receipts[start : start + _RECEIPTS_PER_CALL])
            )

    def _pass_on(self, call: RollCall) -> None:
        self._seen[call.nonce] = None
        call.path.append(self._context.me.id)
        self._to_flood.append(call)


def _is_missing(child: BagState, parent: str) -> bool:
    return child.relatives.missing.get(parent) == parent
