"""Each permit makes a new issue of its tasks, which tells their present holder from earlier holders."""

from pyroaring import BitMap

from bagflow_proto.v1.bag_pb2 import BagSpec, Directory, Stamp


def directory_of(spec: BagSpec) -> Directory:
    return (spec.calls if spec.HasField("calls") else spec.command).directory


def needs_leases(spec: BagSpec) -> bool:
    """Two runs of a task in private directories cannot clash, so such a bag needs no leases."""
    return directory_of(spec).kind != Directory.KIND_PRIVATE


def issue_at(stamp: Stamp) -> int:
    """The issue that a permit in this entry makes. Later entries and later keepers make greater issues."""
    return stamp.term << 32 | stamp.number


class Issues:
    """The latest issue of each task that has had a permit."""

    def __init__(self) -> None:
        self.tasks = BitMap()
        self._latest: dict[int, int] = {}

    def add(self, issue: int, tasks: BitMap) -> None:
        self.tasks |= tasks
        for task in tasks:
            self._latest[task] = max(issue, self._latest.get(task, 0))

    def forget(self, tasks: BitMap) -> None:
        for task in self.tasks & tasks:
            del self._latest[task]
        self.tasks -= tasks

    def of(self, task: int) -> int:
        return self._latest.get(task, 0)

    def grouped(self, without: BitMap) -> dict[int, BitMap]:
        groups: dict[int, BitMap] = {}
        for task in self.tasks - without:
            groups.setdefault(self._latest[task], BitMap()).add(task)
        return groups
