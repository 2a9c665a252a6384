"""The keeper's side of permits, which put a task's start on disk before it happens."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Sequence

from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.lifecycle.invariants import ensure, ensure_none
from bagflow_agent.core.log.issues import issue_at
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.versions import Version, covers
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1.bag_pb2 import Head
from bagflow_proto.v1.peer_pb2 import Letter, PermitReply, PermitRequest


class Permits:
    """Grants permits, and holds each reply back until the copies have the entry that records it."""

    def __init__(self, context: Context, replica: Replica, journal: Journal, window: Window) -> None:
        self._context = context
        self._replica = replica
        self._journal = journal
        self._window = window
        self._replies: OrderedDict[int, PermitReply] = OrderedDict()  # by ticket
        self._unsent: deque[tuple[Version, Letter]] = deque()

    @property
    def all_answered(self) -> bool:
        return not self._unsent

    def request(self, path_back: Sequence[int], request: PermitRequest) -> None:
        """A repeated request gets the same answer, since the first answer may have been lost."""
        if request.ticket not in self._replies:
            self._forget_old_replies()
            self._replies[request.ticket] = self._grant(request)
        letter = Letter(bag=self._replica.bag, path=path_back, permit_reply=self._replies[request.ticket])
        self._unsent.append((dict(self._replica.state.version), letter))

    def answer(self, safe: Version) -> None:
        while self._unsent and covers(safe, self._unsent[0][0]):
            self._context.outbox.post(self._unsent.popleft()[1])

    def check_invariants(self) -> None:
        state, bag = self._replica.state, self._replica.bag
        for awaited, letter in self._unsent:
            ensure(covers(state.version, awaited), "a permit waits for an entry that was never written", bag)
            tasks = unpack(letter.permit_reply.tasks)
            ensure_none(tasks - state.issues.tasks - state.succeeded, "its permit is not in the log", bag)

    def _forget_old_replies(self) -> None:
        """A reply stays while its tasks are unfinished, since their holder may still lack it."""
        if len(self._replies) >= self._context.tuning.remembered_permits:
            for ticket, reply in list(itertools.islice(self._replies.items(), 2)):
                if unpack(reply.tasks) <= self._replica.state.finished:
                    del self._replies[ticket]
                else:
                    self._replies.move_to_end(ticket)

    def _grant(self, request: PermitRequest) -> PermitReply:
        state = self._replica.state
        tasks = unpack(request.tasks) & state.unfinished
        if state.spec.at_most_once:
            tasks -= state.marks["permitted"]
        if request.reissued:
            tasks -= self._window.claims.taken(self._context.now)
        head = Head(permitted=pack(tasks), permitted_alone=pack(tasks) if request.alone else b"")
        if tasks:
            self._journal.write(head)
            self._window.permit(tasks)
        return PermitReply(ticket=request.ticket, tasks=head.permitted, issue=issue_at(head.stamp))
