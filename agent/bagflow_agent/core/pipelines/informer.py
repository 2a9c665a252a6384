"""The side of a parent's keeper."""

from collections.abc import Callable

from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.log.news import edition_of, news_of
from bagflow_agent.core.pipelines.backoff import Backoff
from bagflow_agent.core.pipelines.post import Post
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.v1.bag_pb2 import Head
from bagflow_proto.v1.steps_pb2 import Child, NewsForChild, Receipt

# A child that comes back after this long has its own agents' roll call to rely on.
_LONGEST_GAP_S = 300.0
# Receipts only spare a later keeper some mail, so they gather for this long before they are logged.
_GATHER_S = 1.0


class Informer:
    """Registers a bag's children in its log, and sends each the safe news until it has acknowledged the latest."""

    def __init__(self, context: Context, keeper: Keeper, post: Post) -> None:
        self._context = context
        self._keeper = keeper
        self._post = post
        self._relatives = keeper.replica.state.relatives
        self._acknowledged = {bag: child.edition for bag, child in self._relatives.children.items()}
        self._editions = {False: 0, True: 0}  # of the safe news, for either kind of child
        self._has_each = False
        self._registering: dict[str, None] = {}  # in the log, but not yet safe
        self._owed: dict[str, Backoff] = {}
        self._unsent: dict[str, None] = {}
        self._unlogged: dict[str, Child] = {}
        self._log_at = self._repeat_at = NEVER

    @property
    def wake_at(self) -> float:
        return min(self._log_at, self._repeat_at)

    def receive(self, receipt: Receipt) -> None:
        bag, now = receipt.child, self._context.now
        self._acknowledged[bag] = 0 if receipt.wants_news else receipt.edition
        if receipt.each:
            self._keeper.await_results()
        was_owed = self._owed.pop(bag, None) is not None
        if bag not in self._relatives.children:
            self._unlogged[bag], self._log_at = Child(bag=bag, each=receipt.each), now
            self._registering[bag] = None
        elif self._acknowledged[bag] == self._editions[receipt.each]:
            if receipt.edition != self._relatives.children[bag].edition:
                self._unlogged[bag] = Child(bag=bag, each=receipt.each, edition=receipt.edition)
                self._log_at = min(self._log_at, now + _GATHER_S)
        elif bag in self._keeper.safe_state.relatives.children:
            self._owe(bag)
            if was_owed and not receipt.wants_news:  # later news is on its way
                del self._unsent[bag]
                self._await_receipt(bag)

    def found(self, bag: str) -> None:
        if bag in self._owed:
            self._unsent[bag] = None

    def doubt(self) -> None:
        """Another keeper may have told the children something else."""
        self._acknowledged.clear()
        self._editions = {False: 0, True: 0}

    def drop_forgotten(self, is_forgotten: Callable[[str], bool]) -> None:
        for bag in filter(is_forgotten, self._relatives.children):
            self._unlogged[bag], self._log_at = Child(bag=bag, is_forgotten=True), self._context.now

    def step(self) -> None:
        now = self._context.now
        if self._log_at <= now:
            self._log()
        if self._keeper.safe_state.relatives.children:
            self._review()
        repeats = set()
        if self._repeat_at <= now:
            repeats = {bag for bag, backoff in self._owed.items() if backoff.due_at <= now}
            self._unsent |= dict.fromkeys(sorted(repeats))
        if self._unsent:
            self._send(repeats)
        if self._repeat_at <= now or not self._owed:
            self._repeat_at = min((backoff.due_at for backoff in self._owed.values()), default=NEVER)

    def check_invariants(self) -> None:
        safe_state, bag = self._keeper.safe_state, self._keeper.replica.bag
        editions = {each: edition_of(safe_state, each) for each in (False, True)}
        for child in safe_state.relatives.children.values():
            is_told = self._acknowledged.get(child.bag) == editions[child.each]
            is_gone = child.bag not in self._relatives.children
            ensure(is_told or is_gone or child.bag in self._owed, f"its child {child.bag} is left without news", bag)
        ensure(all(owed.due_at >= self._repeat_at for owed in self._owed.values()), "news would not be repeated", bag)

    def _log(self) -> None:
        if self._context.storage_trouble:
            self._log_at = self._context.now + _GATHER_S
            return
        self._keeper.journal.write(Head(children=self._unlogged.values()))
        for bag in [child.bag for child in self._unlogged.values() if child.is_forgotten]:
            for table in (self._acknowledged, self._owed, self._unsent):
                table.pop(bag, None)
        self._unlogged, self._log_at = {}, NEVER

    def _review(self) -> None:
        """A child gets news only once its registration is safe, since it stops asking then."""
        state = self._keeper.safe_state
        before, self._editions = self._editions, {each: edition_of(state, each) for each in (False, True)}
        children = state.relatives.children
        registered = [bag for bag in self._registering if bag in children or bag not in self._relatives.children]
        for bag in registered:
            if bag not in self._unlogged:
                del self._registering[bag]
        has_changed = before[False] != self._editions[False] or (self._has_each and before != self._editions)
        for bag in children if has_changed else filter(children.__contains__, registered):
            each = children[bag].each
            if each:
                self._has_each = True
                self._keeper.await_results()
            is_due = before[each] != self._editions[each] or bag not in self._owed
            if is_due and self._acknowledged.get(bag) != self._editions[each] and bag in self._relatives.children:
                self._owe(bag)

    def _owe(self, bag: str) -> None:
        self._owed.setdefault(bag, Backoff(self._context.now, _LONGEST_GAP_S))
        self._unsent[bag] = None

    def _await_receipt(self, bag: str) -> None:
        self._owed[bag].tried(self._context.now)
        self._repeat_at = min(self._repeat_at, self._owed[bag].due_at)

    def _send(self, repeats: set[str]) -> None:
        state, keepership = self._keeper.safe_state, self._keeper.keepership
        children = [state.relatives.children[bag] for bag in self._unsent if bag in self._owed]
        news = {each: news_of(state, each) for each in {child.each for child in children}}
        number = state.version.get(keepership, 0)
        for child in children:
            mail = NewsForChild(child=child.bag, news=news[child.each], term=keepership.term, number=number)
            self._post.send_news(mail, is_repeat=child.bag in repeats)
            if self._owed[child.bag].due_at <= self._context.now:
                self._await_receipt(child.bag)
        self._unsent.clear()
