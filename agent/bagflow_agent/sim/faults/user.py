"""A client that submits a bag bit by bit, repeats what goes unanswered, and may cancel and retry."""

import random
from collections.abc import Callable, Sequence

from pyroaring import BitMap

from bagflow_agent.core.keeping.keeper import CLIENT_LEASE_S, Keeper
from bagflow_agent.core.log.versions import Version
from bagflow_agent.sim.faults.host import Disk, Host
from bagflow_agent.sim.simulation import BAG
from bagflow_common.errors import OutOfOrder, Refused
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import BagSpec, Retry, Seal, Task
from bagflow_proto.v1.client_pb2 import Append, Cancel

CALL_EVERY_S = 0.5


class User:
    def __init__(
        self,
        spec: BagSpec,
        total: int,
        rng: random.Random,
        hosts: Callable[[], Sequence[Host]],
        disks: Sequence[Disk] = (),
    ) -> None:
        self.acknowledged = 0
        self.is_sealed = False
        self.cancelled = BitMap()
        self._spec = spec
        self._total = total
        self._rng = rng
        self._hosts = hosts
        self._disks = disks
        self._chunk = rng.choice([total, total, total // 3 + 1])
        self._pending: tuple[Keeper, Version, int] | None = None

    def keeper_host(self) -> Host | None:
        """Of several, a client's survey takes the newest."""
        keepers = [(keeper.keepership, host) for host in self._awake() if (keeper := host.node.keeper(BAG))]
        return max(keepers, key=lambda pair: pair[0])[1] if keepers else None

    def call(self) -> None:
        if self._pending is not None and self._pending[0].is_safe(self._pending[1]):
            self.acknowledged = max(self.acknowledged, self._pending[2])
            self.is_sealed = self.acknowledged == self._total
        if self.is_sealed:
            return
        host = self.keeper_host()
        if host is None and not self.acknowledged and not any(BAG in host.node.replicas for host in self._awake()):
            host = self._rng.choice(self._awake()) if self._awake() else None
        if host is not None:
            host.post(0.0, self._submit, host)

    def cancel_some(self) -> None:
        tasks = BitMap(self._rng.sample(range(1, self._total + 1), k=min(3, self._total)))
        self.cancelled |= tasks
        cancel = Cancel(tasks=pack(tasks), unstarted_only=self._rng.random() < 0.3)
        self._ask(lambda keeper, now: keeper.cancel(cancel, now))

    def retry(self) -> None:
        self._ask(lambda keeper, now: keeper.retry(Retry(), now))

    def _ask(self, request: Callable[[Keeper, float], object]) -> None:
        def serve(host: Host, now: float) -> None:
            if (keeper := host.node.keeper(BAG)) is not None:
                request(keeper, now)

        if (host := self.keeper_host()) is not None:
            host.post(0.0, serve, host)

    def _awake(self) -> list[Host]:
        return [host for host in self._hosts() if not host.is_frozen]

    def _would_be_a_twin(self, host: Host) -> bool:
        """The daemon refuses to create an at-most-once bag again, so a user can only submit another."""
        if not self._spec.at_most_once or BAG in host.node.replicas:
            return False
        is_stored = any(disk.ledger.read_entries(BAG, {}) for disk in self._disks if not disk.is_lost)
        return is_stored or any(BAG in other.node.replicas for other in self._hosts())

    def _submit(self, host: Host, now: float) -> None:
        if self._would_be_a_twin(host):
            return
        try:
            keeper = host.node.create(self._spec, now)
            keeper.touch(CLIENT_LEASE_S, now)
            # A keeper that was cut off may lack tasks that another has acknowledged.
            first = min(self.acknowledged, keeper.replica.state.total) + 1
            last = min(self._total, self.acknowledged + self._chunk)
            tasks = [Task(number=number) for number in range(first, last + 1)]
            mark = keeper.append(Append(tasks=tasks, total=last, seal=Seal() if last == self._total else None), now)
        except (OutOfOrder, Refused):
            return
        if self._pending is None or self._pending[0] is not keeper or self._pending[2] != last:
            self._pending = (keeper, mark, last)
