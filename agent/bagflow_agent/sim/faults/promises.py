"""The promises of docs/reliability.md, checked from outside: on disks, in tasks' starts, and in what keepers show."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence

from pyroaring import BitMap

from bagflow_agent.core.effects import Erase, Store
from bagflow_agent.core.entries import blobs_of
from bagflow_agent.core.keeping.copies import COPIES, DECLINED_S
from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.log.versions import Version, covers, keepership_of
from bagflow_agent.sim.faults.host import Disk, DiskEffect, Host
from bagflow_agent.sim.runner import Execution
from bagflow_agent.sim.simulation import BAG
from bagflow_proto.v1.bag_pb2 import Body


class Violation(Exception):
    """A promise was broken."""


def require(holds: object, promise: str) -> None:
    if not holds:
        raise Violation(promise)


class Promises:
    def __init__(self, executions: Sequence[Execution], at_most_once: bool) -> None:
        self.shown: Version = {}  # every entry that any keeper has let a client see
        self.shown_successes = BitMap()
        self.starts: Counter[int] = Counter()
        self._executions = executions
        self._checked_executions = 0
        self._at_most_once = at_most_once
        self._on_disk: dict[int, Version] = {}
        self._shown_by: dict[int, tuple[Keeper, Version]] = {}

    def holders(self, version: Version, disks: Sequence[Disk]) -> int:
        return sum(not disk.is_lost and covers(self._on_disk.get(disk.ledger.id, {}), version) for disk in disks)

    def used_disk(self, host: Host, effect: DiskEffect, disks: Sequence[Disk]) -> None:
        version = self._on_disk.setdefault(host.disk.ledger.id, {})
        if isinstance(effect, Store):
            for entry in effect.entries:
                log, number = keepership_of(entry.head.stamp), entry.head.stamp.number
                require(number <= version.get(log, 0) + 1, "a ledger has a gap")
                version[log] = max(number, version.get(log, 0))
                blobs = blobs_of(results=Body.FromString(entry.body).results)
                require(all(blob.digest in host.disk.blobs for blob in blobs), "a ledger lacks a result's output")
        elif isinstance(effect, Erase):
            del self._on_disk[host.disk.ledger.id]
            for log, number in version.items():
                shown = {log: min(number, self.shown.get(log, 0))}
                require(self.holders(shown, disks), "the last copy of an acknowledged entry was deleted")

    def stepped(self, host: Host, hosts: Sequence[Host], disks: Sequence[Disk], now: float) -> None:
        require(host.runner.run_count <= host.plan.slots, "an agent ran more tasks than it has slots")
        for execution in self._executions[self._checked_executions :]:
            self.starts[execution.task] += 1
            too_often = self.starts[execution.task] > 1
            require(not (self._at_most_once and too_often), f"at-most-once task {execution.task} started twice")
        self._checked_executions = len(self._executions)
        if (keeper := host.node.keeper(BAG)) is not None:
            self._check_shown(host, keeper, hosts, disks, now)

    def check_one_writer(self, exempt: BitMap, outsiders: Collection[str] = ()) -> None:
        """Once a task has started again, its earlier run does nothing more."""
        executions = sorted(
            (run for run in self._executions if run.task not in exempt and run.agent not in outsiders),
            key=lambda run: (run.task, run.started_at),
        )
        for task, runs in itertools.groupby(executions, key=lambda run: run.task):
            for earlier, later in itertools.combinations(list(runs), 2):
                ends = (earlier.finished_at, earlier.killed_at, earlier.worked_until)
                has_ended = min(end for end in ends if end is not None) <= later.started_at
                require(has_ended, f"two runs of task {task} wrote at once: {earlier} and {later}")

    def check_last_writer(self, succeeded: BitMap) -> None:
        last_runs = {run.task: run for run in sorted(self._executions, key=lambda run: run.started_at)}
        for task in succeeded:
            require(last_runs[task].finished_at is not None, f"task {task} succeeded, but its last run was cut short")

    def check_end(self, state: BagState, keeper: Host, hosts: Sequence[Host], disks: Sequence[Disk]) -> None:
        require(self.shown_successes <= state.succeeded, "a reported success was lost")
        ended = BitMap([execution.task for execution in self._executions if execution.finished_at is not None])
        require(state.succeeded <= ended, "a task succeeded without running to its end")
        neighbours = len(keeper.node.overlay.neighbours)
        require(self.holders(state.version, disks) > min(COPIES, neighbours), "the copies were not repaired")
        for host in hosts:
            if (replica := host.node.replicas.get(BAG)) is not None:
                require(covers(state.version, replica.state.version), "a ledger has entries that the keeper lacks")

    def _check_shown(
        self, host: Host, keeper: Keeper, hosts: Sequence[Host], disks: Sequence[Disk], now: float
    ) -> None:
        version = keeper.safe_state.version
        earlier_keeper, earlier = self._shown_by.get(host.id, (None, {}))
        if keeper is earlier_keeper and version == earlier:
            return
        self._shown_by[host.id] = (keeper, dict(version))
        # A new keeper shows what it inherits. Its own entries are the ones that it acknowledges.
        own = {keeper.keepership: version.get(keeper.keepership, 0)}
        if keeper is earlier_keeper or own[keeper.keepership]:
            willing = {other.id for other in hosts if other.declined_at + 2 * DECLINED_S < now and other.is_alive}
            needed = 2 if willing & host.node.overlay.neighbours.keys() else 1
            advanced = own[keeper.keepership] > earlier.get(keeper.keepership, 0)
            copies = sum(covers(self._on_disk.get(disk.ledger.id, {}), own) for disk in disks)
            require(not advanced or copies >= needed, "an entry was acknowledged before a copy had it")
        for log, number in version.items():
            self.shown[log] = max(number, self.shown.get(log, 0))
        self.shown_successes |= keeper.safe_state.succeeded
