"""One agent's ledger, in memory. It outlives the agent's node, as a disk would."""

from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.core.shared.entries import batches
from bagflow_agent.core.versions import Keepership, Version, keepership_of
from bagflow_common.tasksets import unpack
from bagflow_proto.limits import BATCH_BYTES
from bagflow_proto.v1.bag_pb2 import Body, Entry, Head, Result, Task


class _StoredBag:
    """What the ledger holds of one bag."""

    def __init__(self) -> None:
        self.logs: dict[Keepership, dict[int, Entry]] = {}
        self.tasks: dict[int, Task] = {}
        self.undecoded: list[Entry] = []  # only a keeper reads tasks


class MemoryLedger:
    """Answers a node's storage effects as the SQLite ledger does."""

    def __init__(self, ledger_id: int, batch_bytes: int = BATCH_BYTES) -> None:
        self.id = ledger_id
        self._batch_bytes = batch_bytes
        self.forgotten: list[str] = []
        self._bags: dict[str, _StoredBag] = {}

    def store(self, bag: str, entries: Sequence[Entry]) -> None:
        stored = self._bags.setdefault(bag, _StoredBag())
        for entry in entries:
            stamp = entry.head.stamp
            stored.logs.setdefault(keepership_of(stamp), {})[stamp.number] = entry
        stored.undecoded += entries

    def erase(self, bag: str, forgotten: bool) -> None:
        self._bags.pop(bag, None)
        if forgotten:
            self.forgotten.append(bag)

    def heads(self) -> dict[str, list[Head]]:
        """What a starting node is given."""
        return {
            bag: [log[number].head for _, log in sorted(stored.logs.items()) for number in sorted(log)]
            for bag, stored in self._bags.items()
        }

    def entries(self, bag: str) -> list[Entry]:
        return [entry for _, log in sorted(self._bags.get(bag, _StoredBag()).logs.items()) for entry in log.values()]

    def read_tasks(self, bag: str, numbers: Sequence[int]) -> list[Task]:
        stored = self._bags.get(bag, _StoredBag())
        for entry in stored.undecoded:
            stored.tasks.update((task.number, task) for task in Body.FromString(entry.body).tasks)
        stored.undecoded = []
        tasks, size_bytes = [], 0
        for number in numbers:
            if size_bytes > self._batch_bytes:
                break
            if number in stored.tasks:
                encoded = stored.tasks[number].SerializeToString()
                size_bytes += len(encoded)
                tasks.append(Task.FromString(encoded))
        return tasks

    def read_values(self, bag: str, numbers: Sequence[int]) -> list[Result]:
        """Of two successes, that of the later round counts, and then that of the earlier log."""
        wanted, found = BitMap(numbers), dict[int, Result]()
        for entry in sorted(self.entries(bag), key=lambda entry: -entry.head.round):
            if here := unpack(entry.head.succeeded) & wanted:
                found.update((it.task, it) for it in Body.FromString(entry.body).results if it.task in here)
                wanted -= here
        return list(next(batches([found[it] for it in sorted(found)], self._batch_bytes), ((), 0))[0])

    def read_entries(self, bag: str, after: Version) -> list[Entry]:
        entries, size_bytes = [], 0
        for keepership, log in sorted(self._bags.get(bag, _StoredBag()).logs.items()):
            number = after.get(keepership, 0) + 1
            while number in log and size_bytes <= self._batch_bytes:
                entries.append(log[number])
                size_bytes += len(log[number].body)
                number += 1
        return entries
