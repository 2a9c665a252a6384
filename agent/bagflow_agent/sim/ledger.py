"""One agent's ledger, in memory. It outlives the agent's node, as a disk would."""

from collections.abc import Sequence

from bagflow_agent.core.versions import Keepership, Version, keepership_of
from bagflow_proto.limits import BATCH_BYTES
from bagflow_proto.v1.bag_pb2 import Body, Entry, Head, Task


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

    def read_entries(self, bag: str, after: Version) -> list[Entry]:
        entries, size_bytes = [], 0
        for keepership, log in sorted(self._bags.get(bag, _StoredBag()).logs.items()):
            number = after.get(keepership, 0) + 1
            while number in log and size_bytes <= self._batch_bytes:
                entries.append(log[number])
                size_bytes += len(log[number].body)
                number += 1
        return entries
