"""Moves simulated files and values. Each pair of sites has one pipe each way, which transfers take in turn."""

import hashlib
from collections.abc import Iterable, Sequence

from bagflow_agent.core.locality.bandwidth import BEYOND
from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.network import Endpoint
from bagflow_agent.sim.scenario import FilePlan, Scenario
from bagflow_proto.limits import MAX_INLINE_BYTES
from bagflow_proto.v1.bag_pb2 import Blob, File, RemoteBlob, Result

# Finding a source takes a round trip, and asking it another.
FETCH_TRIPS = 2


def file_of(plan: FilePlan) -> File:
    name = plan.name.encode()
    return File(path=name, blob=Blob(digest=hashlib.sha256(name).digest(), size_bytes=plan.size_bytes))


class FileTransfers:
    """Knows which agent has which file or large value from when, and fetches each from the nearest."""

    def __init__(self, scenario: Scenario, clock: Clock) -> None:
        self.crossed_bytes = 0  # between sites
        self.arrives_until = 0.0
        self._scenario = scenario
        self._clock = clock
        self._parents = {parent for task in scenario.tasks for parent in task.after}
        self._held_from: dict[bytes, dict[Endpoint, float]] = {}
        self._free_at: dict[object, float] = {}

    def put(self, machine: Endpoint, plans: Iterable[FilePlan]) -> None:
        for plan in plans:
            self._stock(machine, file_of(plan).blob)

    def add_value(self, machine: Endpoint, result: Result) -> None:
        """A small value travels in the result. A large one stays here, unless no task takes it: then it goes home."""
        plan = self._scenario.tasks[result.task - 1]
        if plan.output_bytes <= MAX_INLINE_BYTES:
            result.value.inline = bytes(plan.output_bytes)
            return
        blob = Blob(digest=hashlib.sha256(b"\0%d" % result.task).digest(), size_bytes=plan.output_bytes)
        self._stock(machine, blob)
        if result.task in self._parents:
            result.value.remote.CopyFrom(RemoteBlob(blob=blob, holders=[machine.id]))
        else:
            result.value.blob.CopyFrom(blob)

    def fetch(self, machine: Endpoint, blobs: Sequence[Blob]) -> float:
        """Returns when the last of the blobs arrives."""
        return max((self._fetch_one(machine, blob) for blob in blobs), default=self._clock.now)

    def _stock(self, machine: Endpoint, blob: Blob) -> None:
        self._held_from.setdefault(blob.digest, {})[machine] = self._clock.now
        machine.tell(machine.node.stocked, [(blob.digest, blob.size_bytes)])

    def _fetch_one(self, machine: Endpoint, blob: Blob) -> float:
        holders, site = self._held_from[blob.digest], machine.plan.site
        if machine not in holders:
            rtt_ms = self._scenario.matrix.rtt_ms[site]
            source = min(holders, key=lambda holder: (rtt_ms[holder.plan.site], holders[holder]))
            is_far = source.plan.site != site
            pipe = (source.plan.site, site) if is_far else machine
            asked_at = max(self._clock.now, holders[source])
            began_at = max(asked_at + FETCH_TRIPS * rtt_ms[source.plan.site] / 1000, self._free_at.get(pipe, 0.0))
            took_s = blob.size_bytes / machine.plan.bytes_per_s(source.plan)
            holders[machine] = self._free_at[pipe] = began_at + took_s
            self.crossed_bytes += blob.size_bytes * is_far
            self.arrives_until = max(self.arrives_until, holders[machine])
            self._clock.call_at(holders[machine], _arrive, machine, source, blob, holders[machine] - asked_at)
        return holders[machine]


def _arrive(machine: Endpoint, source: Endpoint, blob: Blob, took_s: float) -> None:
    machine.tell(machine.node.transferred, source.id if source.id in machine.links else BEYOND, blob.size_bytes, took_s)
    machine.tell(machine.node.stocked, [(blob.digest, blob.size_bytes)])
