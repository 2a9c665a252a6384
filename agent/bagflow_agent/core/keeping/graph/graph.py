"""Unblocks the children of a task that has succeeded, and skips the descendants of one that has not."""

from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.core.keeping.graph.cache import GraphCache
from bagflow_agent.core.keeping.tasks.voiding import Voiding
from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.lifecycle.dependencies import Dependencies
from bagflow_agent.core.lifecycle.invariants import ensure, ensure_none
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.versions import Version
from bagflow_common.parents import ALWAYS_FITTING_PARENTS, MAX_PARENT_VALUE_BYTES, fingerprint
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_LOST, TASK_STATE_SUCCEEDED, Data, Head, Result, Task

TOO_LARGE = f"its parents' small values come to more than {MAX_PARENT_VALUE_BYTES // MIB} MiB"
SAW_ANOTHER_VALUE = "it ran on a parent's value that does not count, and --at-most-once forbids a second start"

_PENDING = Data(pending=True)


class TaskGraph:
    """The edges between a bag's unfinished tasks. A new keeper reads them from its ledger."""

    def __init__(self, context: Context, replica: Replica, journal: Journal, window: Window, voiding: Voiding) -> None:
        self._context = context
        self._bag, self._state = replica.bag, replica.state
        self._journal = journal
        self._window = window
        self._voiding = voiding
        self._cache = GraphCache(context, replica)
        self._dependencies = Dependencies()
        self._parents: dict[int, tuple[int, ...]] = {}  # of the unfinished tasks that have been read
        self._known = BitMap()  # the same tasks
        self._ready = BitMap()  # the window has yet to hear that their parents have succeeded
        self._succeeded = replica.state.succeeded.copy()  # as far as the edges show it
        self._unsuccessful = BitMap()  # the finished tasks that have no descendants left to skip
        self._expired = BitMap()
        self._version: Version = {}
        window.find_bodies_with(self._runnable)

    def append(self, tasks: Sequence[Task]) -> None:
        state, cache, succeeded = self._state, self._cache, self._succeeded
        for task in tasks:
            if (number := task.number) in state.finished or number > state.total:
                continue
            cache.add_body(task)
            if task.after and number not in self._parents:
                self._parents[number] = parents = tuple(task.after[:])
                self._known.add(number)
                if unmet := [parent for parent in parents if parent not in succeeded]:
                    self._dependencies.add(number, unmet)
                    if self._unsuccessful:
                        self._unsuccessful -= BitMap(unmet)
                else:
                    self._ready.add(number)
        self._version = {}

    def tasks_read(self, tasks: Sequence[Task]) -> None:
        self._cache.tasks_read(tasks)
        self.append(tasks)

    def values_read(self, results: Sequence[Result]) -> None:
        self._cache.values_read(results)

    def merged(self, heads: Sequence[Head]) -> None:
        """Another keeper's success may replace the one whose value is at hand."""
        for head in heads:
            self._cache.drop_values(unpack(head.succeeded))

    def step(self) -> None:
        if self._version != self._state.version:
            self._follow_log()
            self._version = dict(self._state.version)

    def review_expired(self) -> None:
        """What has run on a lost result may be refused in the end, and until then its holder would claim it."""
        if (expired := self._window.expired) != self._expired:
            self._voiding.void(self._descendants_out(expired - self._expired))
            self._expired = expired

    def sort_results(self, results: dict[int, Result]) -> tuple[list[Result], dict[int, Result]]:
        """Returns the results that must be written now, parents first, and those that cannot be judged yet."""
        state, cache, unmet = self._state, self._cache, self._dependencies.unmet
        final, early, refused, unread = list[Result](), dict[int, Result](), BitMap(), BitMap()
        for number in sorted(results):
            result = results[number]
            has_succeeded = result.state == TASK_STATE_SUCCEEDED
            if number in state.dependent and (has_succeeded or result.parents_fingerprint):
                if number in unmet or number not in self._parents or (values := self._values(number, unread)) is None:
                    early[number] = result
                    continue
                if fingerprint(values) != result.parents_fingerprint:
                    if state.spec.at_most_once:
                        final.append(Result(task=number, state=TASK_STATE_LOST, error=SAW_ANOTHER_VALUE))
                    elif result.issue >= state.issues.of(number):
                        refused.add(number)
                    continue
            final.append(result)
            if has_succeeded:
                cache.add_value(result)
                self._succeed(number)
        if refused:
            self._voiding.void(refused | self._descendants_out(refused))
        cache.read_values(unread)
        if final and not unread:
            cache.trim_values()
        return final, early

    def release_followers(self, tasks: Sequence[Task], most: int, most_bytes: int, upto: int) -> list[Task]:
        """There are none where starts need permits, are counted or may race, nor after a retry.

        A follower of a raced parent could start on the loser's value, and a returned one names no round.
        """
        state, followers, unread = self._state, list[Task](), BitMap()
        spec = state.spec
        if state.round or spec.at_most_once or spec.max_running or spec.speculate or not self._dependencies.unmet:
            return followers
        allowed, lacking = self._window.may_follow(upto), BitMap()

        def take(number: int) -> bool:
            nonlocal most_bytes
            if most_bytes <= 0 or number not in allowed or len(self._parents[number]) > ALWAYS_FITTING_PARENTS:
                return False
            if (task := self._cache.body(number)) is None:
                lacking.add(number)
            elif (values := self._values(number, unread)) is not None:
                task.parent_values.extend(values)
                followers.append(task)
                most_bytes -= task.ByteSize()
                return True
            return False

        if numbers := self._dependencies.followers([task.number for task in tasks], most, take):
            self._window.release_followers(followers, BitMap(numbers))
        self._read_bodies(lacking)
        return followers

    def check_invariants(self) -> None:
        state, bag, unmet = self._state, self._bag, self._dependencies.unmet
        if self._version != state.version:
            return
        ensure_none(self._succeeded ^ state.succeeded, "the graph and the log disagree on its success", bag)
        ensure_none(self._known & state.finished, "it has finished, and is still in the graph", bag)
        ensure_none(self._dependencies.parents() & state.finished, "it has finished, and a task waits for it", bag)
        ensure_none(BitMap(unmet.keys()) - self._window.blocked, "it waits for a parent, and is not blocked", bag)
        for number in (self._window.waiting & self._known)[: self._context.tuning.max_batch_tasks]:
            has_all = all(parent in state.succeeded for parent in self._parents[number])
            ensure(has_all, "it may be released before its parents have succeeded", bag, number)

    def _follow_log(self) -> None:
        state, dependencies = self._state, self._dependencies
        for number in state.succeeded - self._succeeded:
            self._succeed(number)
        self._forget(state.finished)
        if skipped := dependencies.descendants(state.finished - state.succeeded - self._unsuccessful):
            self._journal.write(Head(skipped=pack(skipped)))
            self._window.settle()
            self._forget(skipped)
        self._unsuccessful = state.finished - state.succeeded
        if self._ready:
            self._window.parents_succeeded(self._ready)
            self._ready = BitMap()
        if state.active:
            self._cache.read_tasks(state.dependent - state.finished - self._known, BitMap())

    def _succeed(self, number: int) -> None:
        self._succeeded.add(number)
        if ready := self._dependencies.succeed(number):
            self._ready.update(ready)

    def _forget(self, finished: BitMap) -> None:
        for number in self._known & finished:
            self._dependencies.remove(number, self._parents.pop(number))
        self._known -= finished
        self._cache.drop_bodies(finished)

    def _descendants_out(self, tasks: BitMap) -> BitMap:
        return self._dependencies.descendants(tasks, among=self._window.out)

    def _values(self, number: int, unread: BitMap) -> list[Data] | None:
        """None if some of the parents' values are only in the ledger. Those parents are added to `unread`."""
        values, value_of, succeeded, parents = [], self._cache.value, self._succeeded, self._parents[number]
        for parent in parents:
            if (value := value_of(parent) if parent in succeeded else _PENDING) is None:
                unread.add(parent)
            else:
                values.append(value)
        # There is no need to read the rest of what is already too large.
        return values if len(values) == len(parents) or not _fit(values) else None

    def _runnable(self, waiting: BitMap, most: int) -> list[Task]:
        """The first of the waiting tasks, with their parents' values, as far as those are in memory."""
        cache, tasks, unread, too_large = self._cache, list[Task](), BitMap(), list[Result]()
        wanted, room_bytes = waiting[:most], self._context.tuning.window_bytes
        if cache.is_reading:
            return tasks
        for number in wanted:
            if room_bytes <= 0 or (task := cache.body(number)) is None:
                continue
            if task.after:
                if number not in self._parents or (values := self._values(number, unread)) is None:
                    continue
                if not _fit(values):
                    too_large.append(Result(task=number, state=TASK_STATE_FAILED, error=TOO_LARGE))
                    continue
                task.parent_values.extend(values)
            room_bytes -= task.ByteSize()
            tasks.append(task)
        if too_large:
            self._journal.write(Head(), results=too_large)
            self._window.settle()
        if room_bytes > 0:
            cache.read_values(unread)
            self._read_bodies(wanted - cache.with_body)
        return tasks

    def _read_bodies(self, needed: BitMap) -> None:
        """While there is room, the tasks behind the needed ones come with them."""
        if needed:
            tasks = needed
            if self._cache.has_room_for_bodies:
                tasks = self._state.unfinished - self._cache.with_body
                tasks.remove_range(0, needed.min())
            self._cache.read_tasks(tasks, needed)


def _fit(values: Sequence[Data]) -> bool:
    is_few = len(values) <= ALWAYS_FITTING_PARENTS
    return is_few or sum(len(value.inline) for value in values) <= MAX_PARENT_VALUE_BYTES
