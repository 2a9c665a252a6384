"""The tasks and values of a graph that its keeper has in memory."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from pyroaring import BitMap

from bagflow_agent.core.effects import ReadTasks, ReadValues
from bagflow_agent.core.log.reads import LedgerReads
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_proto.v1.bag_pb2 import Data, Result, Task

# About what an item costs in memory besides its encoding.
_OVERHEAD_BYTES = 100
# The bodies may take this many windows of bytes, and so may the values.
_WINDOWS = 4


class GraphCache:
    """Holds encodings, since a message keeps alive the whole frame in which it came. What it lacks is in the ledger."""

    def __init__(self, context: Context, replica: Replica) -> None:
        self.with_body = BitMap()
        self._context = context
        self._bag = replica.bag
        self._most_bytes = _WINDOWS * context.tuning.window_bytes
        self._bodies: dict[int, bytes] = {}
        self._values: OrderedDict[int, bytes] = OrderedDict()  # oldest first
        self._bodies_bytes = self._values_bytes = 0
        self._needed_bodies = BitMap()  # these are kept even if there is no room
        self._task_reads, self._value_reads = LedgerReads(replica), LedgerReads(replica)

    @property
    def has_room_for_bodies(self) -> bool:
        return self._bodies_bytes < self._most_bytes

    def add_body(self, task: Task) -> None:
        number = task.number
        if number not in self._bodies and (self._bodies_bytes < self._most_bytes or number in self._needed_bodies):
            self._bodies[number] = encoded = task.SerializeToString()
            self._bodies_bytes += len(encoded) + _OVERHEAD_BYTES
            self.with_body.add(number)

    def body(self, number: int) -> Task | None:
        encoded = self._bodies.get(number)
        return None if encoded is None else Task.FromString(encoded)

    def drop_bodies(self, tasks: BitMap) -> None:
        for number in tasks & self.with_body:
            self._bodies_bytes -= len(self._bodies.pop(number)) + _OVERHEAD_BYTES
        self.with_body -= tasks

    def add_value(self, result: Result) -> None:
        if result.task not in self._values:
            self._values[result.task] = encoded = result.value.SerializeToString()
            self._values_bytes += len(encoded) + _OVERHEAD_BYTES

    def value(self, number: int) -> Data | None:
        encoded = self._values.get(number)
        return None if encoded is None else Data.FromString(encoded)

    def drop_values(self, tasks: Iterable[int]) -> None:
        for number in tasks:
            if (encoded := self._values.pop(number, None)) is not None:
                self._values_bytes -= len(encoded) + _OVERHEAD_BYTES

    def trim_values(self) -> None:
        while self._values_bytes > self._most_bytes:
            self._values_bytes -= len(self._values.popitem(last=False)[1]) + _OVERHEAD_BYTES

    def read_tasks(self, tasks: BitMap, needed: BitMap) -> None:
        """Does nothing during another such read, so whoever still lacks something after it asks again."""
        if numbers := self._task_reads.begin(tasks, self._context.tuning.window_tasks):
            self._needed_bodies = needed
            self._context.outbox.ask(ReadTasks(self._bag, numbers))

    def read_values(self, tasks: BitMap) -> None:
        if numbers := self._value_reads.begin(tasks, self._context.tuning.window_tasks):
            self._context.outbox.ask(ReadValues(self._bag, numbers))

    @property
    def is_reading(self) -> bool:
        return self._task_reads.is_busy or self._value_reads.is_busy

    def tasks_read(self, tasks: Sequence[Task]) -> None:
        self._task_reads.end(bool(tasks))

    def values_read(self, results: Sequence[Result]) -> None:
        self._value_reads.end(bool(results))
        for result in results:
            self.add_value(result)
