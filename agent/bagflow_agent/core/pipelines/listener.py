"""The side of a child's keeper."""

from collections import deque
from collections.abc import Callable

from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.log.news import open_parents, receipt_of
from bagflow_agent.core.pipelines.backoff import Backoff
from bagflow_agent.core.pipelines.post import Post
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S, NEVER
from bagflow_agent.core.versions import Version
from bagflow_proto.v1.steps_pb2 import NewsForChild, ParentNews, Receipt

_LONGEST_GAP_S = 8.0


class Listener:
    """Asks a bag's parents for their first news, logs all news, and acknowledges it once it is safe."""

    def __init__(self, context: Context, keeper: Keeper, post: Post) -> None:
        self._context = context
        self._keeper = keeper
        self._post = post
        self._state = state = keeper.replica.state
        self._parents = {parent.bag: parent for parent in state.spec.after}
        self._asking: dict[str, Backoff] = {}
        self._found: dict[str, None] = {}
        self._latest: dict[str, tuple[tuple[int, int, int], float]] = {}  # the origin of the news, and when it came
        self._unlogged: dict[str, ParentNews] = {}
        self._receipts: deque[tuple[Version, list[Receipt]]] = deque()  # each with the entries that must be safe
        for parent in open_parents(state):
            if parent.bag not in state.relatives.parents:
                self.ask(parent.bag)

    @property
    def wake_at(self) -> float:
        return min((backoff.due_at for backoff in self._asking.values()), default=NEVER)

    def ask(self, bag: str) -> None:
        if bag in self._parents:
            self._asking.setdefault(bag, Backoff(self._context.now, _LONGEST_GAP_S))

    def found(self, bag: str) -> None:
        if bag in self._asking:
            self._found[bag] = None

    def receive(self, keeper_id: int, mail: NewsForChild) -> None:
        """Letters can overtake each other. But if a keeper of a higher term is gone for good, a lower one counts."""
        bag, origin, now = mail.news.parent, (mail.term, keeper_id, mail.number), self._context.now
        latest, heard_at = self._latest.get(bag, (origin, now))
        is_stale = origin < latest and (origin[:2] == latest[:2] or now < heard_at + LEASE_S)
        if bag in self._parents and not is_stale:
            self._latest[bag] = origin, now
            self._learn(mail.news)

    def drop_forgotten(self, is_forgotten: Callable[[str], bool]) -> None:
        for parent in open_parents(self._state):
            if is_forgotten(parent.bag):
                self._learn(ParentNews(parent=parent.bag, verdict=ParentNews.VERDICT_FORGOTTEN))

    def stalled(self) -> None:
        for backoff in self._asking.values():
            backoff.stalled(self._context.now)

    def step(self) -> None:
        if self._asking:
            self._ask_or_note_missing()
        if self._unlogged and not self._context.storage_trouble:
            self._log()
        while self._receipts and self._keeper.is_safe(self._receipts[0][0]):
            for receipt in self._receipts.popleft()[1]:
                self._post.send_receipt(receipt)

    def check_invariants(self) -> None:
        for parent in open_parents(self._state):
            is_covered = any(parent.bag in it for it in (self._state.relatives.parents, self._asking, self._unlogged))
            ensure(is_covered, f"it does not ask its parent {parent.bag} for news", self._keeper.replica.bag)

    def _learn(self, news: ParentNews) -> None:
        self._asking.pop(news.parent, None)
        self._unlogged[news.parent] = news

    def _ask_or_note_missing(self) -> None:
        context, now, state = self._context, self._context.now, self._state
        for bag, backoff in list(self._asking.items()):
            is_due = backoff.due_at <= now
            if is_due and backoff.since + context.tuning.parent_patience_s <= now:
                del self._asking[bag]
                is_awaited = state.unfinished - state.conditions.ready_by(self._parents[bag])
                if is_awaited or bag not in state.relatives.parents:
                    self._learn(ParentNews(parent=bag, verdict=ParentNews.VERDICT_MISSING))
            elif is_due or bag in self._found:
                receipt = receipt_of(self._keeper.safe_state, self._parents[bag])
                receipt.child, receipt.wants_news = state.spec.id, True
                self._post.send_receipt(receipt, is_repeat=is_due and backoff.tries > 0)
                if is_due:
                    backoff.tried(now)
        self._found.clear()

    def _log(self) -> None:
        all_news, self._unlogged = list(self._unlogged.values()), {}
        mark = self._keeper.record_news(all_news, self._context.now)
        receipts = [receipt_of(self._state, self._parents[news.parent]) for news in all_news if news.edition]
        self._receipts.append((mark, receipts))
