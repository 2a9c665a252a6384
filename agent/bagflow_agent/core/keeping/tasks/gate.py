"""Holds a bag's tasks back until the bags before it let them run."""

import dataclasses
from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.lifecycle.invariants import ensure_none
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.news import revivable
from bagflow_agent.core.log.relatives import KnownParent
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.shared.context import Context
from bagflow_common.tasksets import pack, span, unpack
from bagflow_proto.v1.bag_pb2 import Head, Retry
from bagflow_proto.v1.steps_pb2 import ParentNews

_LATEST = (2**32, 0, 0)


class Gate:
    """Records the news of a bag's parents, and blocks, unblocks, skips and revives its tasks to match the log.

    A task is unblocked only by safe news. So whichever copy takes over knows that a blocked task was never released.
    """

    def __init__(self, context: Context, replica: Replica, journal: Journal, window: Window) -> None:
        self._context = context
        self._state = replica.state
        self._journal = journal
        self._window = window
        self._total = self._state.total
        self._held = span(1, self._total) - self._state.conditions.ready()
        self._skipped_for: object = None
        self._unblocked_for = _outline(self._state)
        window.block(self._held.copy())

    def block_new(self) -> None:
        """Holds back the tasks that the log has gained, at least until they are safe."""
        if self._total < self._state.total:
            new, self._total = span(self._total + 1, self._state.total), self._state.total
            self._held |= new
            self._window.block(new)

    def record(self, all_news: Sequence[ParentNews]) -> None:
        """Write what is new in one entry with all that follows from it. At most one piece may concern each parent."""
        head, parents = Head(), dict(self._state.relatives.parents)
        for news in all_news:
            known = parents.get(news.parent, KnownParent())
            parents[news.parent] = updated = known.updated(news, _LATEST)
            if updated.is_missing != known.is_missing or _content(updated) != _content(known):
                head.parent_news.append(news)
                head.parent_news[-1].succeeded = pack(unpack(news.succeeded) - known.succeeded)
        if head.parent_news:
            self._write(head, dataclasses.replace(self._state.conditions, known=parents).doomed())

    def skip_and_revive(self) -> None:
        """Tasks may have been added or retried, or another keeper's entries merged."""
        if self._skipped_for != _outline(self._state):
            self._write(Head(), self._state.conditions.doomed())

    def unblock_safe(self) -> None:
        if self._unblocked_for != (outline := _outline(self._journal.safe_state)):
            self._unblocked_for = outline
            ready = self._held & self._journal.safe_state.conditions.ready()
            self._held -= ready
            self._window.unblock(ready)

    def check_invariants(self) -> None:
        state, bag = self._state, self._state.spec.id
        doomed, ready = state.conditions.doomed(), self._journal.safe_state.conditions.ready()
        ensure_none(state.unfinished - ready - self._window.blocked, "it may start before its parents allow it", bag)
        ensure_none(self._held & ready, "it is held back although its parents have succeeded", bag)
        ensure_none(doomed - state.finished, "it waits for a parent that will not succeed", bag)
        ensure_none(revivable(state, doomed), "it stays skipped although no parent is in its way", bag)

    def _write(self, head: Head, doomed: BitMap) -> None:
        state = self._state
        head.skipped = pack(doomed - state.finished)
        if revived := revivable(state, doomed):
            head.retry.CopyFrom(Retry(round=state.round + 1, tasks=pack(revived), is_revival=True))
        if head.ListFields():
            self._journal.write(head)
            if revived:
                # While one keeper skipped a task, another with better news may have released it.
                may_be_out = revived & state.conditions.ready() & span(1, state.horizon)
                if all(parent.is_elsewhere for parent in state.spec.after):  # only the one client brings news
                    may_be_out.clear()
                self._window.reopen(revived - may_be_out)
                self._window.claims.postpone(may_be_out, self._context.now)
            self._window.settle()
        self._skipped_for = _outline(state)


def _content(known: KnownParent) -> KnownParent:
    return dataclasses.replace(known, order=_LATEST, missed_order=_LATEST)


def _outline(state: BagState) -> tuple[int, ...]:
    """Changes with everything on which a task's fate at the gate depends, and not with its results."""
    ending = state.seal is not None, state.closed, state.stopped
    return state.relatives.revision, state.total, state.round, len(state.marks["skipped"]), *ending
