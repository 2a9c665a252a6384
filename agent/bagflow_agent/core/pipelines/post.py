"""Takes mail to the keepers of other bags, in one letter for each agent."""

from collections.abc import Callable, Container, Sequence

from cachetools import LRUCache

from bagflow_agent.core.routing.routes import Routes
from bagflow_agent.core.shared.context import Context
from bagflow_proto.limits import MAX_BAGS
from bagflow_proto.v1.peer_pb2 import Letter
from bagflow_proto.v1.steps_pb2 import NewsForChild, Receipt, StepMail

_SEEK_GAP_S = 0.9


class Post:
    """Finds the way to a bag's keeper by its last letter or its beacons, and else seeks it. Mail may get lost."""

    def __init__(self, context: Context, routes: Routes, kept: Container[str], rouse: Callable[[str], None]) -> None:
        self._context = context
        self._routes = routes
        self._kept = kept
        self._rouse = rouse
        self._paths: LRUCache[str, tuple[int, ...]] = LRUCache(MAX_BAGS)  # each starts with this agent
        self._sought: LRUCache[str, tuple[float, dict[str, None]]] = LRUCache(MAX_BAGS)  # when, and for which bags
        self._outgoing: dict[tuple[int, ...], StepMail] = {}
        self._news_bytes = 0

    def send_receipt(self, receipt: Receipt, is_repeat: bool = False) -> None:
        if path := self._find(receipt.parent, receipt.child, is_repeat):
            self.mail_along(path).receipts.append(receipt)

    def send_news(self, news: NewsForChild, is_repeat: bool) -> None:
        if path := self._find(news.child, news.news.parent, is_repeat):
            self.mail_along(path).news.append(news)
            self._news_bytes += news.ByteSize()
            if self._news_bytes > self._context.tuning.batch_bytes:
                self._post()

    def mail_along(self, path: Sequence[int]) -> StepMail:
        return self._outgoing.setdefault(tuple(path), StepMail())

    def heard_from(self, bag: str, path_back: Sequence[int]) -> None:
        self._paths[bag] = tuple(path_back)

    def heard_beacon(self, bag: str) -> Sequence[str]:
        """Returns the bags whose mail may now get through."""
        self._paths.pop(bag, None)
        return list(self._sought.pop(bag)[1]) if bag in self._sought else ()

    def flush(self) -> StepMail | None:
        """Returns the mail for this agent itself."""
        self._post()
        return self._outgoing.pop((self._context.me.id,), None)

    def _post(self) -> None:
        self._news_bytes = 0
        for path in [path for path in self._outgoing if len(path) > 1]:
            self._context.outbox.post(Letter(path=path, step_mail=self._outgoing.pop(path)))

    def _find(self, bag: str, sender: str, is_repeat: bool) -> Sequence[int] | None:
        context = self._context
        if bag in self._kept:
            return (context.me.id,)
        path = self._paths.pop(bag, None) if is_repeat else self._paths.get(bag)
        if path is None or len(path) == 1 or path[1] not in context.outbox.links:
            path = (context.me.id, *hops) if (hops := self._routes.path(bag)) else None
        if path is None or is_repeat:
            self._seek(bag, sender)
        return path

    def _seek(self, bag: str, sender: str) -> None:
        now = self._context.now
        sought_at, senders = self._sought.get(bag, (None, {}))
        if sought_at is None or sought_at + _SEEK_GAP_S <= now:
            sought_at = now
            self._rouse(bag)
            self._routes.seek(bag)
        senders[sender] = None
        self._sought[bag] = sought_at, senders
