"""Simulated users: the client that submits and follows a bag, and the commands that steer one."""

import contextlib
from collections.abc import Callable
from functools import partial

from pyroaring import BitMap

from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.core.shared.timing import CLIENT_LEASE_S
from bagflow_agent.core.versions import Version
from bagflow_agent.sim.faults.machines.machine import FaultyMachine, FaultyMesh
from bagflow_agent.sim.faults.plans import SimulatedBag, Violation, expect
from bagflow_agent.sim.faults.users.session import Change, Script, SimulatedSession, play
from bagflow_agent.sim.files import file_of
from bagflow_common.errors import OutOfOrder, Refused
from bagflow_common.tasksets import pack, span
from bagflow_proto.limits import MAX_TASKS_PER_BAG
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Blob, Retry, Task
from bagflow_proto.v1.client_pb2 import BAG_STATE_RUNNING, Append, BagStatus, Cancel

# These intervals are those of the real client.
TOUCH_EVERY_S = 2.0
CLOSED_LEASE_S = 5.0
WATCH_EVERY_S = 0.5


class SimulatedClient:
    """Submits one bag bit by bit, follows it to its end, and may then retry or forget it."""

    def __init__(self, mesh: FaultyMesh, bag: SimulatedBag) -> None:
        self.error = ""  # why it gave up
        self.is_done = False
        self._mesh = mesh
        self._bag = bag
        self._session = SimulatedSession(mesh, bag)
        self._script = self._run()
        mesh.clock.call_at(mesh.clock.now + bag.submit_at_s, play, mesh.clock, self._script)

    def die(self, closes_connection: bool) -> None:
        if not self.is_done:
            self._script.close()
            self.is_done = self._bag.record.client_is_gone = True
            if closes_connection:
                play(self._mesh.clock, self._session.touch(CLOSED_LEASE_S))

    def _run(self) -> Script[None]:
        try:
            yield from self._use_bag()
        except Refused as refusal:
            self.error = str(refusal)
            self._bag.record.client_is_gone = True
            play(self._mesh.clock, self._session.touch(CLOSED_LEASE_S))
        self.is_done = True

    def _use_bag(self) -> Script[None]:
        bag, session = self._bag, self._session
        parents = [self._mesh.bags[parent.bag].record for parent in bag.spec.after]
        while awaited := [parent for parent in parents if not parent.is_created]:
            if any(parent.client_is_gone for parent in awaited):
                bag.record.client_is_gone = True
                return
            yield WATCH_EVERY_S / 10
        is_whole = bag.append_tasks >= len(bag.tasks) and not bag.spec.name
        yield from self._create(self._append(1, len(bag.tasks)) if is_whole else None)
        for first in range(1, len(bag.tasks) + 1, bag.append_tasks):
            last = min(len(bag.tasks), first + bag.append_tasks - 1)
            yield from session.ask(self._append(first, last))
            bag.record.acknowledged, bag.record.is_sealed = last, last == len(bag.tasks)
            yield bag.append_gap_s
        if not bag.is_followed:
            return
        status = yield from self._follow()
        if bag.retries_failures and status.succeeded < status.total:
            yield from retry(self._mesh, bag)
            yield from self._follow()
        bag.record.may_be_forgotten |= not bag.spec.name  # it may expire
        yield from session.ask(lambda machine, keeper, now: keeper.deliver(now))
        if bag.is_forgotten_at_end:
            yield from forget(self._mesh, bag)

    def _create(self, first_append: Change | None = None) -> Script[None]:
        yield from self._session.create(first_append)
        self._bag.record.is_created = True
        play(self._mesh.clock, self._keep_open())

    def _keep_open(self) -> Script[None]:
        while not self.is_done and (self._bag.spec.dies_with_client or not self._bag.record.is_sealed):
            play(self._mesh.clock, self._session.touch(CLIENT_LEASE_S))
            yield TOUCH_EVERY_S

    def _follow(self) -> Script[BagStatus]:
        while (status := (yield from self._session.ask(lambda *_: {}))).state == BAG_STATE_RUNNING:
            yield WATCH_EVERY_S
        return status

    def _append(self, first: int, last: int) -> Change:
        bag = self._bag

        def change(machine: FaultyMachine, keeper: Keeper, now: float) -> Version:
            append = Append(total=last)
            for number, plan in enumerate(bag.tasks[first - 1 : last], first):
                append.tasks.append(Task(number=number, values=plan.values, inputs=map(file_of, plan.inputs)))
                append.tasks[-1].after.extend(bag.parents.get(number, ()))
                if number in bag.reused:
                    append.reused.add(task=number, state=TASK_STATE_SUCCEEDED, reused=True)
            if last == len(bag.tasks):
                append.seal.snapshot.extend(_snapshot(bag))
            machine.put_blobs(blobs_of(append.tasks, snapshot=append.seal.snapshot))
            return keeper.append(append, now)

        return change


def _snapshot(bag: SimulatedBag) -> list[Blob]:
    """A bag of commands that has a name stands for one whose directory is sent ahead."""
    return [Blob(digest=b"listing %d" % bag.record.retries, size_bytes=100)] if bag.spec.name else []


def cancel(mesh: FaultyMesh, bag: SimulatedBag, tasks: BitMap) -> Script[None]:
    """As `bagflow cancel` does. Without tasks, it cancels the whole bag."""
    bag.record.cancelled |= tasks or span(1, MAX_TASKS_PER_BAG)
    request = Cancel(tasks=pack(tasks))
    with contextlib.suppress(Refused):
        yield from SimulatedSession(mesh, bag).ask(lambda machine, keeper, now: keeper.cancel(request, now))


def retry(mesh: FaultyMesh, bag: SimulatedBag) -> Script[None]:
    """As `bagflow retry` does, perhaps with a longer time-out and less memory."""
    bag.record.retries += 1
    rng = mesh.rng
    request = Retry(snapshot=_snapshot(bag), timeout_s=bag.spec.timeout_s * rng.choice([0, 100]))
    request.memory_bytes = bag.spec.needs.memory_bytes // 2 * rng.randrange(2)

    def change(machine: FaultyMachine, keeper: Keeper, now: float) -> Version:
        machine.put_blobs(request.snapshot)
        return keeper.retry(request, now)

    with contextlib.suppress(Refused):
        yield from SimulatedSession(mesh, bag).ask(change, may_repeat=False)


def forget(mesh: FaultyMesh, bag: SimulatedBag) -> Script[None]:
    """As `bagflow forget` does."""
    bag.record.may_be_forgotten = True

    def change(machine: FaultyMachine, keeper: Keeper, now: float) -> Version:
        machine.node.forget(bag.spec.id, now)
        return {}

    with contextlib.suppress(Refused):
        yield from SimulatedSession(mesh, bag).ask(change)


def ask_wrongly(machine: FaultyMachine, bag: SimulatedBag, now: float) -> None:
    """Each of these requests must be refused, and harm nothing."""
    node, name = machine.node, bag.spec.id
    requests: list[Callable[[], object]] = [partial(node.create, BagSpec(id="wrong", timeout_s=-1), now)]
    if (keeper := node.keeper(name)) is not None:
        total = keeper.replica.state.total
        requests.append(partial(keeper.append, Append(tasks=[Task(number=total + 1), Task(number=total + 3)]), now))
        requests.append(partial(keeper.cancel, Cancel(tasks=b"junk"), now))
        expect(node.create(bag.spec, now) is keeper, "a bag was created twice", name)
    elif name in node.replicas or node.is_forgotten(name) or node.leaving:
        requests.append(partial(node.create, bag.spec, now))
    for request in requests:
        with contextlib.suppress(Refused, OutOfOrder):
            request()
            raise Violation("a wrong request was granted", name)
