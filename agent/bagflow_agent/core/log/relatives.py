"""What a bag's log says of its parents and children, and which of its tasks the parents let run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from pyroaring import BitMap

from bagflow_common.tasksets import span, unpack
from bagflow_proto.v1.bag_pb2 import Head
from bagflow_proto.v1.steps_pb2 import Child, Parent, ParentNews, ParentStatus

# After these, none of the parent's tasks will succeed unless somebody steps in.
_ENDED = (ParentNews.VERDICT_CANCELLED, ParentNews.VERDICT_INCOMPLETE, ParentNews.VERDICT_FORGOTTEN)
_TASKS_NAMED = 5
_Order = tuple[int, int, int]


@dataclass(frozen=True, slots=True)
class KnownParent:
    """The news of one parent so far. Successes and the size are for good; otherwise the latest entry prevails."""

    news: ParentNews = field(default_factory=ParentNews)  # without its sets
    order: _Order = (0, 0, 0)
    succeeded: BitMap = field(default_factory=BitMap)
    unsuccessful: BitMap = field(default_factory=BitMap)
    total: int | None = None
    has_succeeded: bool = False
    missed_order: _Order = (0, 0, 0)  # of the latest entry which says that no agent answers for it

    @property
    def is_missing(self) -> bool:
        """A partition looks the same as a loss, so this skips nothing."""
        return self.missed_order > self.order and not self.is_final

    @property
    def is_final(self) -> bool:
        return self.has_succeeded or self.news.verdict == ParentNews.VERDICT_FORGOTTEN

    def updated(self, news: ParentNews, order: _Order) -> "KnownParent":
        if news.verdict == ParentNews.VERDICT_MISSING:
            return replace(self, missed_order=max(order, self.missed_order))
        is_later = order > self.order
        total = max(news.total, self.total or 0) if news.HasField("total") else self.total
        summary = ParentNews(
            parent=news.parent, edition=news.edition, verdict=news.verdict, round=news.round, missing=news.missing
        )
        return KnownParent(
            summary if is_later else self.news,
            max(order, self.order),
            self.succeeded | unpack(news.succeeded),
            unpack(news.unsuccessful) if is_later else self.unsuccessful,
            total,
            self.has_succeeded or news.verdict == ParentNews.VERDICT_SUCCEEDED,
            self.missed_order,
        )

    def missing(self, bag: str) -> str:
        """The id of the missing bag, if that is this parent, whose id is `bag`, or one that it waits for."""
        return bag if self.is_missing else "" if self.is_final else self.news.missing


class Relatives:
    """The part of a bag's state that concerns other bags. Like the rest, it is the same for any order of entries."""

    __slots__ = ("_forgotten", "_orders", "children", "missing", "parents", "revision")

    def __init__(self) -> None:
        self.parents: dict[str, KnownParent] = {}  # those of which there is news
        self.children: dict[str, Child] = {}
        self.missing: dict[str, str] = {}  # by parent, where there is one: the missing bag that holds it up
        self.revision = 0  # counts the entries that were applied
        self._orders: dict[str, _Order] = {}
        self._forgotten: set[str] = set()

    def apply(self, head: Head) -> None:
        self.revision += 1
        order = head.stamp.term, head.stamp.keeper, head.stamp.number
        for news in head.parent_news:
            self.parents[news.parent] = known = self.parents.get(news.parent, KnownParent()).updated(news, order)
            if missing := known.missing(news.parent):
                self.missing[news.parent] = missing
            else:
                self.missing.pop(news.parent, None)
        for child in head.children:
            if child.is_forgotten or child.bag in self._forgotten:
                self._forgotten.add(child.bag)
                self.children.pop(child.bag, None)
            elif order > self._orders.get(child.bag, (0, 0, 0)):
                self._orders[child.bag] = order
                self.children[child.bag] = Child(bag=child.bag, each=child.each, edition=child.edition)


@dataclass(frozen=True, slots=True)
class Conditions:
    """Which of a child's tasks are ready, and which must be skipped. The others are blocked.

    A bag that waits task by task must have its parent's size. So it starts nothing before its own seal, and its last
    task also waits for the parent's seal.
    """

    parents: Iterable[Parent]
    known: Mapping[str, KnownParent]
    total: int
    is_sealed: bool
    is_closed: bool

    def ready(self) -> BitMap:
        ready = span(1, self.total)
        for parent in self.parents:
            if parent.each or not self._has_succeeded(parent):
                ready &= self.ready_by(parent)
                if not ready:
                    break
        return ready

    def doomed(self) -> BitMap:
        doomed = BitMap()
        for parent in self.parents:
            known = self.known.get(parent.bag)
            if parent.each or (known is not None and known.news.verdict > ParentNews.VERDICT_SUCCEEDED):
                doomed |= self.doomed_by(parent)
        return doomed

    def ready_by(self, parent: Parent) -> BitMap:
        if (known := self.known.get(parent.bag)) is None:
            return BitMap()
        if parent.each:
            return self._passed(known) if self.is_sealed and not self.differs_in_size(parent) else BitMap()
        return span(1, self.total) if known.has_succeeded else BitMap()

    def doomed_by(self, parent: Parent) -> BitMap:
        known, tasks = self.known.get(parent.bag), span(1, self.total)
        if parent.each and (self.differs_in_size(parent) or (self.is_closed and not self.is_sealed)):
            return tasks
        if known is None or known.has_succeeded or known.news.verdict == ParentNews.VERDICT_OPEN:
            return BitMap()
        if not parent.each:
            return tasks
        return (tasks if known.news.verdict in _ENDED else tasks & known.unsuccessful) - self._passed(known)

    def differs_in_size(self, parent: Parent) -> bool:
        if not parent.each or (known := self.known.get(parent.bag)) is None or known.total is None:
            return False
        return self.total != known.total if self.is_sealed else self.total > known.total

    def describe(self, unfinished: BitMap, skipped: BitMap) -> Iterable[ParentStatus]:
        for parent in self.parents:
            blocked, doomed = unfinished - self.ready_by(parent), self.doomed_by(parent)
            status = ParentStatus(parent=parent, blocked=len(blocked - doomed), skipped=len(skipped & doomed))
            status.first_skipped.extend((skipped & doomed)[:_TASKS_NAMED])
            if (known := self.known.get(parent.bag)) is not None:
                status.news.CopyFrom(known.news)
                status.missing = known.missing(parent.bag) if status.blocked else ""
                if known.total is not None:
                    status.news.total = known.total
            yield status

    def _has_succeeded(self, parent: Parent) -> bool:
        return (known := self.known.get(parent.bag)) is not None and known.has_succeeded

    def _passed(self, known: KnownParent) -> BitMap:
        awaits_seal = self.is_sealed and known.total is None
        return known.succeeded & span(1, self.total - awaits_seal)
