"""The entrance through which a node drives all its bags' dealings with their parents and children."""

import heapq
from collections.abc import Sequence

from bagflow_agent.core.keeping.stored.stored_bags import StoredBags
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.log.news import open_parents
from bagflow_agent.core.pipelines.correspondence import Correspondence
from bagflow_agent.core.pipelines.post import Post
from bagflow_agent.core.pipelines.roll_calls import RollCalls
from bagflow_agent.core.routing.routes import Route, Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.v1.steps_pb2 import RollCall, StepMail

# Bags are often forgotten by the thousand, and each sweep looks at all that are left.
_SWEEP_GAP_S = 0.25


class Pipelines:
    """Passes mail to the keepers here, and steps those that have a parent or a child. Step it after the keepers."""

    def __init__(self, context: Context, routes: Routes, stored_bags: StoredBags) -> None:
        self._context = context
        self._routes = routes
        self._stored_bags = stored_bags
        self._post = Post(context, routes, stored_bags.keepers, self._rouse)
        self._roll_calls = RollCalls(context, routes, stored_bags, self._post)
        self._kept: dict[str, Correspondence] = {}
        self._inbox: list[tuple[Sequence[int], StepMail]] = []
        self._doubted: list[tuple[str, str]] = []
        self._timers: list[tuple[float, str]] = []  # a heap, in which some are outdated
        self._wake_ats: dict[str, float] = {}
        self._sweep_at, self._swept_at = context.now, -NEVER
        self._has_roused = False
        self.wake_at = context.now

    def receive(self, path_back: Sequence[int], mail: StepMail) -> None:
        for bag in (*(receipt.parent for receipt in mail.receipts), *(news.child for news in mail.news)):
            self._rouse(bag)
        self._inbox.append((path_back, mail))
        self.wake_at = self._context.now

    def receive_roll_call(self, call: RollCall) -> None:
        self._roll_calls.receive(call)
        self.wake_at = self._context.now

    def heard(self, route: Route) -> None:
        """A beacon has come, or a keeper here has sent one."""
        bag, now = route.beacon.bag, self._context.now
        if route.beacon.forgotten:
            self._sweep_at = max(now, self._swept_at + _SWEEP_GAP_S)
        elif self._kept:
            for sender in self._post.heard_beacon(bag):
                if (kept := self._correspondence(sender)) is not None:
                    kept.found(bag)
                    self.wake_at = now
        self._roll_calls.heard(route)
        self.wake_at = min(self.wake_at, self._sweep_at, self._roll_calls.wake_at)

    def links_changed(self) -> None:
        self._roll_calls.call_soon()
        self.wake_at = min(self.wake_at, self._roll_calls.wake_at)

    def stalled(self) -> None:
        self._roll_calls.stalled()
        for kept in self._kept.values():
            kept.listener.stalled()

    def step(self) -> None:
        context, now, self._has_roused = self._context, self._context.now, False
        if self._sweep_at <= now:
            self._sweep()
        inbox, self._inbox = self._inbox, []
        for path_back, mail in inbox:
            self._read(path_back, mail)
        self._follow_roll_calls()
        while self._timers and self._timers[0][0] <= now:
            wake_at, bag = heapq.heappop(self._timers)
            if self._wake_ats.get(bag) == wake_at:
                del self._wake_ats[bag]
                context.related[bag] = None
        has_written = False
        for bag in list(context.related):
            has_written |= self._step_bag(bag)
        context.related.clear()
        own_mail = self._post.flush()
        timer_at = self._timers[0][0] if self._timers else NEVER
        # What a keeper has written goes to its copies in its own next step.
        is_urgent = has_written or self._doubted or self._has_roused
        self.wake_at = now if is_urgent else min(timer_at, self._sweep_at, self._roll_calls.wake_at)
        if own_mail is not None:
            self.receive([context.me.id], own_mail)

    def check_invariants(self) -> None:
        for bag, keeper in self._stored_bags.keepers.items():
            if keeper.has_relatives and bag not in self._context.related:
                kept = self._kept.get(bag)
                ensure(kept is not None and kept.keeper is keeper, "nobody deals with its parents or children", bag)
                self._kept[bag].check_invariants()
                ensure(self._kept[bag].wake_at >= self._wake_ats.get(bag, NEVER), "its mail has no timer", bag)

    def _rouse(self, bag: str) -> None:
        if bag in self._stored_bags.replicas and bag not in self._stored_bags.keepers:
            self._has_roused = True
            self._stored_bags.rouse(bag)

    def _correspondence(self, bag: str) -> Correspondence | None:
        """None unless the bag is kept here. Otherwise it is stepped next."""
        if (keeper := self._stored_bags.keepers.get(bag)) is None:
            self._kept.pop(bag, None)
            return None
        if (kept := self._kept.get(bag)) is None or kept.keeper is not keeper:
            kept = self._kept[bag] = Correspondence(self._context, keeper, self._post)
            kept.drop_forgotten(self._routes.is_forgotten)
            if keeper.replica.state.relatives.parents:
                self._roll_calls.call_soon()
        self._context.related[bag] = None
        return kept

    def _read(self, path_back: Sequence[int], mail: StepMail) -> None:
        for receipt in mail.receipts:
            self._post.heard_from(receipt.child, path_back)
            if not self._routes.is_forgotten(receipt.child) and (kept := self._correspondence(receipt.parent)):
                kept.informer.receive(receipt)
        for news in mail.news:
            self._post.heard_from(news.news.parent, path_back)
            if not self._routes.is_forgotten(news.news.parent) and (kept := self._correspondence(news.child)):
                kept.listener.receive(path_back[-1], news)
        self._roll_calls.receive_answers(mail)

    def _follow_roll_calls(self) -> None:
        """A child that was roused in the last step has its keeper now, unless that is on another agent."""
        for parent, child in self._doubted:
            if (kept := self._correspondence(child)) is not None:
                kept.listener.ask(parent)
        self._doubted = self._roll_calls.step()
        for _, child in self._doubted:
            self._rouse(child)

    def _step_bag(self, bag: str) -> bool:
        """Returns whether it wrote an entry."""
        if (kept := self._correspondence(bag)) is None:
            return False
        state = kept.keeper.replica.state
        revision = state.relatives.revision
        if kept.step() and state.spec.after:
            self._roll_calls.call_soon()
        if (wake_at := kept.wake_at) < self._wake_ats.get(bag, NEVER):
            self._wake_ats[bag] = wake_at
            heapq.heappush(self._timers, (wake_at, bag))
        if has_written := revision != state.relatives.revision:
            self._roll_calls.watch(state)
        return has_written

    def _sweep(self) -> None:
        """Let the bags here know of their forgotten parents and children."""
        self._sweep_at, self._swept_at = NEVER, self._context.now
        is_forgotten, keepers = self._routes.is_forgotten, self._stored_bags.keepers
        self._kept = {bag: kept for bag, kept in self._kept.items() if keepers.get(bag) is kept.keeper}
        for bag, replica in list(self._stored_bags.replicas.items()):
            state = replica.state
            if state.spec.after or state.relatives.children:
                relatives = (*(parent.bag for parent in open_parents(state)), *state.relatives.children)
                if any(map(is_forgotten, relatives)):
                    self._rouse(bag)
                    if (kept := self._correspondence(bag)) is not None:
                        kept.drop_forgotten(is_forgotten)
