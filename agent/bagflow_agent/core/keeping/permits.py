"""The keeper's side of permits: a start that is on disk before it happens."""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence

from bagflow_agent.core.keeping.window import Window
from bagflow_agent.core.log.issues import issue_at
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.log.versions import Version, covers
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1.bag_pb2 import Head
from bagflow_proto.v1.peer_pb2 import Letter, PermitReply, PermitRequest


class Permits:
    def __init__(self, replica: Replica, journal: Journal, window: Window, remembered: int) -> None:
        self._remembered = remembered
        self._replica = replica
        self._journal = journal
        self._window = window
        self._granted: OrderedDict[int, PermitReply] = OrderedDict()
        self._unsent: deque[tuple[Version, Letter]] = deque()

    def request(self, path_back: Sequence[int], request: PermitRequest) -> None:
        state = self._replica.state
        if request.ticket not in self._granted:
            tasks = unpack(request.tasks) & state.unfinished
            if state.spec.at_most_once:
                tasks -= state.marks["permitted"]
            if request.reissued:
                tasks -= self._window.taken()
            packed = pack(tasks)
            head = Head(permitted=packed, permitted_alone=packed if request.alone else b"")
            if packed:
                self._journal.write(head)
                self._window.claim(tasks)
            self._granted[request.ticket] = PermitReply(ticket=request.ticket, tasks=packed, issue=issue_at(head.stamp))
            if len(self._granted) > self._remembered:
                self._granted.popitem(last=False)
        reply = self._granted[request.ticket]
        self._unsent.append((dict(state.version), Letter(bag=self._replica.bag, path=path_back, permit_reply=reply)))

    def answer(self, safe: Version, post: Callable[[Letter], None]) -> None:
        while self._unsent and covers(safe, self._unsent[0][0]):
            post(self._unsent.popleft()[1])

    @property
    def all_answered(self) -> bool:
        return not self._unsent
