"""Puts the calls of a graph into their bags' batches, and takes out those that no longer count."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush

from bagflow.errors import InputError
from bagflow.executor.bags.bag import Batch
from bagflow.executor.bags.sender import BagSender
from bagflow.executor.bags.surroundings import Surroundings
from bagflow.executor.calls import Call
from bagflow.executor.graph.nodes import CallNode, with_sources
from bagflow.pickling.paths import paths_in
from bagflow_common.lineage import DONE, Lineage
from bagflow_proto.limits import BATCH_BYTES
from bagflow_proto.v1.bag_pb2 import Data

MAX_LARGE_PARENTS = 40_000  # their names must fit in one task
# Followers wait on the mesh outside the window, or a long chain would keep other calls from starting.
_MAX_FOLLOWERS = 8192
_MAX_BATCH_CALLS = 2048
_MAX_PATHS = 64

# A heap with the earliest submitted call first. The second number only tells apart two entries for one call.
_Waiting = list[tuple[int, int, CallNode]]


class GraphOutbox:
    """A call goes out when it is ready, or earlier as a follower of parents that are on the mesh."""

    def __init__(
        self, lineage: Lineage[CallNode], surroundings: Surroundings, wake: Callable[[], None], may_follow: bool
    ) -> None:
        self._lineage, self._surroundings, self._wake = lineage, surroundings, wake
        self._may_follow = may_follow
        self._ready: defaultdict[object, _Waiting] = defaultdict(list)  # by sender, here and below
        self._followers: defaultdict[object, _Waiting] = defaultdict(list)
        self._entries = itertools.count()

    def queue(self, ready: Iterable[CallNode]) -> None:
        for node in ready:
            heappush(self._ready[node.bag], (node.position, next(self._entries), node))

    def stop_followers(self) -> None:
        """From now on a call is sent only when its parents are done, and their files are at the client."""
        self._may_follow = False

    def has_ready(self, sender: BagSender) -> bool:
        return bool(self._ready.get(sender))

    def has_followers(self, sender: BagSender) -> bool:
        self._sort_followers()
        return bool(self._followers.get(sender))

    def add_ready(self, sender: BagSender, batch: Batch, most: int) -> None:
        if waiting := self._ready.get(sender):
            self._add(sender, batch, waiting, self._lineage.is_ready, most)

    def add_with_followers(self, sender: BagSender, batch: Batch, calls: Sequence[Call], may_follow: bool) -> None:
        """Agents start tasks in the order of their numbers, so that is kept to the order of submission.

        Otherwise all first steps would run before any second, and all of their values would be stored at once.
        """
        self._sort_followers()
        waiting, added, taken_before = self._followers[sender], 0, sender.backlog.taken - len(calls)
        may_follow = may_follow and self._may_follow
        for count, call in enumerate(calls, 1):
            if call.node is not None:
                self.note_sent(call.node)
                self._sort_followers()
                if may_follow and waiting and waiting[0][2].backlog_before <= taken_before + count:
                    sender.bag.add(batch, calls[added:count])
                    added = count
                    self._add_followers(sender, batch, taken_before + count)
        sender.bag.add(batch, calls[added:])
        if not may_follow:
            waiting.clear()  # they will come again when they are ready
        elif waiting:
            self._add_followers(sender, batch, math.inf)

    def note_sent(self, node: CallNode) -> None:
        """Of a call without parents, which its backlog has sent."""
        node.is_claimed = node.is_in_bag = True
        self._note_paths(node)
        self._lineage.sent(node)

    def note_end(self, node: CallNode) -> None:
        """Its bag has let go of the call."""
        if node.is_follower and node.bag is not None:
            node.bag.backlog.count_followers(-1)
        node.is_in_bag = node.is_follower = False

    def take_from_bag(self, node: CallNode) -> None:
        if node.is_in_bag and node.bag is not None and node.call is not None:
            # A call that its bag no longer has is being cancelled, by a thread that will also settle it.
            node.is_claimed = node.bag.cancellations.drop(node.call)
            node.call.number, node.early_result = 0, None
        self.note_end(node)

    def _sort_followers(self) -> None:
        followers = self._lineage.followers
        for node in followers if self._may_follow else ():
            heappush(self._followers[node.bag], (node.position, next(self._entries), node))
        followers.clear()

    def _add_followers(self, sender: BagSender, batch: Batch, backlog_before: float) -> None:
        most = _MAX_FOLLOWERS - sender.backlog.followers
        self._add(sender, batch, self._followers[sender], self._lineage.can_follow, most, backlog_before)

    def _add(
        self,
        sender: BagSender,
        batch: Batch,
        waiting: _Waiting,
        may_go: Callable[[CallNode], bool],
        most: int,
        backlog_before: float = math.inf,
    ) -> None:
        calls: list[Call] = []
        links = []
        most = min(most, _MAX_BATCH_CALLS - len(batch.calls))
        size_bytes, room_bytes = 0, BATCH_BYTES - batch.graph_bytes
        while waiting and len(calls) < most and size_bytes < room_bytes:
            if waiting[0][2].backlog_before > backlog_before:
                break
            node = heappop(waiting)[2]
            if (call := node.call) is None or node.is_in_bag or not may_go(node):
                continue
            if not (node.is_claimed or call.claim()):
                continue
            node.is_claimed = True
            after = [parent for parent in node.parents if parent.state is not DONE] if node.unfinished_parents else []
            if len(after) > 1:
                after.sort(key=_number)
            remote = self._prepare(node, call, after)
            if remote is None:
                continue
            size_bytes += len(call.payload) + 64 * len(remote)
            for blob in call.blobs:
                size_bytes += blob.size_bytes if blob.data else 0
            call.number = sender.bag.total + len(calls) + 1
            calls.append(call)
            links.append((list(map(_number, after)), remote, self._note_paths(node)))
            node.is_in_bag, node.is_follower = True, bool(after)
            self._lineage.sent(node, after)
            self._sort_followers()
        first = len(batch.calls)
        batch.count_bytes(size_bytes)
        sender.bag.add(batch, calls)
        sender.backlog.count_followers(sum(bool(after) for after, _, _ in links))
        for task, (numbers, remote, paths) in zip(batch.request.append.tasks[first:], links, strict=True):
            if numbers:
                task.after.extend(numbers)
            if remote:
                task.input_values.extend(remote)
            if paths and self._surroundings.outside:
                task.outside.extend(
                    each for each in self._surroundings.outside.of_paths(paths) if each not in task.outside
                )

    def _prepare(self, node: CallNode, call: Call, after: Sequence[CallNode]) -> Sequence[Data] | None:
        """Gives the call its payload, and returns its large inputs. None means that it has failed."""
        if not node.parents:
            call.payload, call.blobs = node.payload, node.blobs
            return ()
        try:
            (call.payload, call.blobs), remote = with_sources(node, after, self._surroundings.packer)
            if len(remote) > MAX_LARGE_PARENTS:
                raise InputError(
                    f"a call takes {len(remote):,} values over 64 KiB, and the limit is {MAX_LARGE_PARENTS:,};"
                    " combine them in two steps"
                )
        except Exception as error:
            self._lineage.fail(node, error)
            self._wake()
            return None
        return remote

    def _note_paths(self, node: CallNode) -> Sequence[bytes]:
        """A parent may return a path that it was given, which the child then needs as well."""
        if self._surroundings.outside:
            paths = [*paths_in(node.payload)]
            for blob in node.blobs:
                paths += blob.paths
            for parent in node.parents:
                paths += parent.paths
            node.paths = list(dict.fromkeys(paths))[:_MAX_PATHS] if paths else ()
        return node.paths


def _number(node: CallNode) -> int:
    assert node.call is not None
    return node.call.number
