"""Drives an Executor's `Lineage`: holds calls until their parents allow them to go, and judges their results."""

import functools
import itertools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from bagflow.executor.bags.sender import BagSender
from bagflow.executor.bags.surroundings import Surroundings
from bagflow.executor.calls import Call, CallFuture, Cancelled, Deferred
from bagflow.executor.graph.downloads import Downloads
from bagflow.executor.graph.foreign import ForeignFutures
from bagflow.executor.graph.nodes import CallNode, Repeat
from bagflow.executor.graph.outbox import GraphOutbox
from bagflow.executor.graph.values import LargeValues
from bagflow.executor.jobs import Jobs, Settlement
from bagflow.pickling.outcomes import Outcome
from bagflow.pickling.packer import Parents
from bagflow.transport.session import Session
from bagflow_common.lineage import DONE, SENT, UNSENT, Lineage
from bagflow_proto.v1.bag_pb2 import TASK_STATE_LOST, Data, Result

if TYPE_CHECKING:
    from bagflow.executor.resuming.resumer import Resumer

# Each future, with its node if it is not this Executor's own.
Linked = dict[Any, CallNode | None]


class CallGraph:
    """A call joins the graph when it has a parent or a child, or when its value stays on the mesh.

    Other threads only post to it. Everything else runs on the loop's thread.
    """

    def __init__(
        self,
        jobs: Jobs,
        session: Session,
        surroundings: Surroundings,
        changed: threading.Condition,
        resumer: "Resumer | None",
    ) -> None:
        self._jobs, self._changed, self._resumer = jobs, changed, resumer
        self._lineage = Lineage[CallNode]()
        packer = surroundings.packer
        self.values = LargeValues(self._lineage, jobs, Downloads(session, packer.cipher, surroundings.is_temporary))
        self._outbox = GraphOutbox(self._lineage, surroundings, jobs.wake, may_follow=resumer is None)
        self.has_ready, self.add_ready = self._outbox.has_ready, self._outbox.add_ready
        self.has_followers, self.add_with_followers = self._outbox.has_followers, self._outbox.add_with_followers
        self._foreign = ForeignFutures(packer, self._post, self._end_foreign, resumer.digest if resumer else None)
        self.constant = self._foreign.constant
        self._posted: deque[tuple[Any, ...]] = deque()  # each is a method and its arguments
        self._will_look = False
        self._positions = itertools.count(1)
        self._unfinished: dict[CallNode, None] = {}  # those that have a call
        self._settlements: list[Settlement] = []
        self._is_used = False

    # On any thread

    def link(self, parents: Parents) -> Linked:
        return {
            future: None if type(future) is CallFuture and future.origin.graph is self else self._foreign.node(future)
            for future in parents
        }

    def add(self, call: Call, sender: BagSender, parents: Linked) -> None:
        """The caller holds the backlogs' lock."""
        self._post(self._add, call, sender, parents, sender.backlog.added)

    def note_end(self, call: Call) -> None:
        self._post(self._end, call.node, call)

    def _post(self, *work: Any) -> None:
        self._posted.append(work)
        if not self._will_look:
            self._will_look = True
            self._jobs.wake()

    # On the loop's thread

    def advance(self) -> None:
        if not (self._is_used or self._posted):
            return
        self._is_used, self._will_look = True, False
        for _ in range(len(self._posted)):
            method, *arguments = self._posted.popleft()
            method(*arguments)
        while self._follow_lineage():
            pass
        self.values.advance()
        if self._settlements:
            settlements, self._settlements = self._settlements, []
            if self._resumer:
                self._resumer.saver.commit()
            self._jobs.settle(settlements)
        with self._changed:
            self._changed.notify_all()

    def admits(self, call: Call, result: Result) -> bool:
        node: CallNode = call.node
        if node.state is not SENT:  # it has failed or been recalled, and is about to be taken from its bag
            return False
        if result.state == TASK_STATE_LOST and node.parents:
            self._take_back(node, result)
        elif node.unfinished_parents:
            node.early_result = node.early_result or result
        elif self._lineage.agrees(node, result.parents_fingerprint):
            return True
        else:
            self._lineage.recall(node)
            self.ignore(result)
        return False

    def conclude(self, call: Call, result: Result, outcome: Outcome) -> None:
        node, (returned, raised), data = call.node or self._adopt(call), outcome, result.value
        self._outbox.note_end(node)
        if node.state is not SENT:
            call.number = 0
            self.ignore(result)
            return
        if raised is not None:
            self._lineage.fail(node, raised, has_run=True)
            self.ignore(result)
            return
        inline = data.inline
        value = Data(inline=inline) if inline else Data.FromString(data.SerializeToString())
        self._lineage.finish(node, value, result.seconds)
        if result.changes:  # the user has its files now
            self._lineage.ask(node)
        node.digest = call.digest
        if node.is_large:
            node.agent = result.agent
            self.values.note_large(node)
        self._deliver(node, call, returned, len(inline) or value.remote.blob.size_bytes or value.blob.size_bytes)

    def skipped(self, call: Call) -> None:
        """If a parent has failed, so will the call. Otherwise the bag's log has lost a success that counts here."""
        self._lineage.recall(call.node)

    def ignore(self, result: Result) -> None:
        if result.value.HasField("remote") and result.value.remote.blob.digest not in self._lineage.stored:
            self._is_used = True
            self.values.free(result.value)

    def withdraw(self, is_unwanted: Callable[[Call], bool]) -> None:
        """Cancel such calls, if they are not on the mesh."""
        self.advance()
        for node in list(self._unfinished):
            if node.state is UNSENT and node.call is not None and not node.is_root and is_unwanted(node.call):
                self._lineage.fail(node, Cancelled())

    async def give_up_recalled(self, call: Call) -> bool:
        node: CallNode = call.node
        if not (node.call is call and node.state is UNSENT and node.is_claimed):
            return False
        node.is_claimed = False
        return True

    def wind_down(self) -> bool:
        """Call it when the bags have nothing more to do. Returns whether the Executor may end."""
        if self._unfinished or self._posted:
            return False
        if nodes := self.values.unspooled():
            self._jobs.spawn(functools.partial(self.values.spool, nodes))
        return not nodes

    def stop(self) -> list[Call]:
        """Returns the calls that only the graph still has, claimed."""
        for method, *arguments in list(self._posted):
            if method == self._add:
                method(*arguments)
        self._posted.clear()
        self._jobs.settle(self._settlements)
        waiting = [node for node in self._unfinished if not node.is_in_bag]
        calls = [node.call for node in waiting if node.call is not None and (node.is_claimed or node.call.claim())]
        self._unfinished.clear()
        return calls

    def close(self) -> None:
        self.values.close()

    def _add(self, call: Call, sender: BagSender, parents: Linked, backlog_before: int) -> None:
        node = CallNode(sender, [node or future.node or self._adopt(future) for future, node in parents.items()])
        node.position, node.backlog_before = next(self._positions), backlog_before
        self._attach(node, call)
        if self._resumer:
            node.futures = list(parents)
        self._lineage.add(node)
        if call.outcome is not None:
            self._end(node, call)

    def _adopt(self, call: Call) -> CallNode:
        """For a call without parents, which its bag's backlog sends."""
        self._is_used = True
        node = call.node = CallNode(call.origin)
        outcome = call.outcome  # only now, as a thread that cancels the call sets this and then looks for a node
        if outcome is None:
            self._attach(node, call)
            if call.number:
                self._outbox.note_sent(node)
        elif isinstance(outcome, BaseException):
            self._lineage.fail(node, outcome)
        else:
            node.digest, node.reload = call.digest, outcome if callable(outcome) else None
            self._lineage.finish(node, None if node.reload else _as_data(outcome))
        return node

    def _attach(self, node: CallNode, call: Call) -> None:
        call.node, node.call = node, call
        node.payload, node.blobs, node.generation = call.payload, call.blobs, call.generation
        self._unfinished[node] = None

    def _detach(self, node: CallNode) -> None:
        if node.call is not None:
            node.call.payload, node.call.blobs = b"", ()
        node.call, node.is_claimed, node.early_result, node.futures = None, False, None, ()
        self._unfinished.pop(node, None)

    def _end(self, node: CallNode, call: Call) -> None:
        if node.call is call and node.state is not DONE:
            self._outbox.note_end(node)
            self._detach(node)
            self._lineage.fail(node, call.outcome)

    def _end_foreign(self, node: CallNode, error: BaseException | None) -> None:
        if error is None:
            self._lineage.finish(node, None)
        else:
            self._lineage.fail(node, error)

    def _take_back(self, node: CallNode, result: Result) -> None:
        """The call could not have all that its parents made."""
        if not result.lost_values:
            self._outbox.stop_followers()
            self._lineage.recall(node)
            return
        call, number = node.call, result.task

        async def send_again() -> None:
            await self.values.look_for_losses()
            if node.call is call and call is not None and call.number == number:
                self._lineage.recall(node)

        self._jobs.spawn(send_again)

    def _follow_lineage(self) -> bool:
        """Does what the lineage asks for. Returns whether that may have led to more."""
        lineage = self._lineage
        for node in _drain(lineage.recalled):
            self._outbox.take_from_bag(node)
        for node in _drain(lineage.changed):
            if not node.is_final and node.state is not DONE:
                node.forget_value()
                if node.call is None and node.state is UNSENT:
                    node.call = Repeat(node, self.note_end)
                    self._unfinished[node] = None
            node.announce()
        for node in _drain(lineage.failed):
            self._settle_failure(node)
        early: defaultdict[Any, list[Result]] = defaultdict(list)
        for node in _drain(lineage.unblocked):
            if result := node.early_result:
                node.early_result = None
                early[node.bag].append(result)
        ready = _drain(lineage.ready)
        self._outbox.queue([node for node in ready if not self._reuse(node)] if self._resumer else ready)
        for sender, results in early.items():
            sender.receiver.take(results)
        return bool(early or (ready and self._resumer))

    def _settle_failure(self, node: CallNode) -> None:
        self._outbox.take_from_bag(node)
        call, error = node.call, node.error
        if call is not None and error is not None and (node.is_claimed or call.claim()):
            settle = call.abandon if type(error) is Cancelled else functools.partial(call.settle, None, error, 0)
            self._settlements.append((call, settle))
        self._detach(node)
        node.payload, node.blobs = b"", ()
        node.announce()

    def _reuse(self, node: CallNode) -> bool:
        """A call is looked up only now, as its identity includes its parents' values, and it may read their files."""
        assert self._resumer is not None
        if (call := node.call) is None or not node.futures or not self._lineage.is_ready(node):
            return False
        digests = {future: parent.digest for future, parent in zip(node.futures, node.parents, strict=True)}
        node.futures = ()
        if (found := self._resumer.find_with_parents(call, digests)) is None or not call.claim():
            return False
        node.digest, node.reload = found.digest, found.reload
        self._lineage.finish(node, None)
        self._resumer.reuse(call, found)
        self._deliver(node, call, found.value, found.size_bytes)
        return True

    def _deliver(self, node: CallNode, call: Call, returned: object, size_bytes: int) -> None:
        if node.is_final and not (node.is_large or node.is_showing):
            node.payload, node.blobs = b"", ()
            if type(call) is Repeat:
                node.loaded = (returned,)
            self._detach(node)
            if call.has_callbacks or self._resumer:
                self._settlements.append((call, functools.partial(call.settle, returned, None, size_bytes)))
            else:
                call.settle(returned, None, size_bytes)
        else:
            if node.is_held and not node.is_large:
                node.loaded = (returned,)
            if type(call) is Repeat:
                self._detach(node)
            elif node.is_showing or not self._defer(node, call):
                self._show_then_settle(node, call, size_bytes)
        node.announce()

    def _defer(self, node: CallNode, call: Call) -> bool:
        if not call.defer(Deferred(functools.partial(self.values.result, node))):
            return False
        self._detach(node)
        node.future = weakref.ref(call, lambda _: self._post(self._release, node))
        return True

    def _show_then_settle(self, node: CallNode, call: Call, size_bytes: int) -> None:
        """For a callback or a `map`, which want the value as soon as they hear of it."""

        async def show() -> None:
            try:
                await self.values.show(node)
                returned, raised = self.values.load(node), None
            except BaseException as error:
                if not isinstance(error, Exception) and error is not node.error:
                    raise
                returned, raised = None, error
            if node.call is call:
                self._detach(node)
                node.future = weakref.ref(call, lambda _: self._post(self._release, node))
                self._settlements.append((call, functools.partial(call.settle, returned, raised, size_bytes)))

        if not node.is_showing:
            node.is_showing = True
            self._jobs.spawn(show)

    def _release(self, node: CallNode) -> None:
        node.future = None
        self.values.forget(node)
        self._lineage.release(node)
        if not (node.is_at_client and node.children):
            node.forget_value()


def _drain(nodes: list[CallNode]) -> Sequence[CallNode]:
    taken = nodes[:]
    nodes.clear()
    return taken


def _as_data(value: bytes | Data) -> Data:
    return Data(inline=value) if isinstance(value, bytes) else value
