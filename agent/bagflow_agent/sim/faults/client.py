"""Simulated clients. Each talks to one agent, which finds the bag's keeper by the rules that the daemon follows.

A script is a generator that yields the seconds for which it waits.
"""

import contextlib
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

from pyroaring import BitMap

from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.routing.locating import AskKeeper, BagLocation, Creation, GiveUp, Lookup, SurveyMesh
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.core.shared.timing import CLIENT_LEASE_S
from bagflow_agent.core.versions import Version
from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.faults.machine import FaultyMachine, FaultyMesh
from bagflow_agent.sim.faults.plans import SimulatedBag, Violation, expect
from bagflow_agent.sim.files import file_of
from bagflow_common.errors import OutOfOrder, Refused
from bagflow_common.tasksets import pack, span
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Blob, Retry, Task
from bagflow_proto.v1.client_pb2 import BAG_STATE_RUNNING, Append, BagStatus, Cancel

_Value = TypeVar("_Value")
Script: TypeAlias = Generator[float, None, _Value]
# It runs on the agent that should keep the bag. The answer comes once the version that it returns is safe.
Change: TypeAlias = Callable[[FaultyMachine, Keeper, float], Version]

# These intervals are those of the real client and of its session in the daemon.
RECONNECT_S = 30.0
UNAVAILABLE_S = 90.0
FROZEN_AGENT_S = 8.0
TOUCH_EVERY_S = 2.0
CLOSED_LEASE_S = 5.0
WATCH_EVERY_S = 0.5


class _Broken(Exception):
    """The request did not reach a keeper, or its answer did not come back."""


def play(clock: Clock, script: Script[object]) -> None:
    if (wait_s := next(script, None)) is not None:
        clock.call_at(clock.now + wait_s, play, clock, script)


class SimulatedSession:
    """One client's requests about one bag. Each raises Refused where the real client would report an error."""

    def __init__(self, mesh: FaultyMesh, bag: SimulatedBag) -> None:
        self.agent: FaultyMachine | None = None
        self._mesh = mesh
        self._spec = bag.spec

    def create(self, first_append: Change | None = None) -> Script[BagStatus]:
        is_first_try, change = True, first_append or self._touch

        def attempt(agent: FaultyMachine) -> Script[BagStatus]:
            nonlocal is_first_try
            plan, is_first_try = agent.keeper_paths.plan_creation(self._spec, is_first_try), False
            if plan is Creation.SURVEY:
                plan = agent.keeper_paths.plan_creation(self._spec, False, self._survey(agent))
            if plan is Creation.REFUSE:
                raise Refused("the mesh did not confirm this at-most-once bag")
            if plan is Creation.ASK_KEEPER:
                return (yield from self._at_keeper(agent, change, may_repeat=True))
            paths: list[list[int]] = [[], *([peer] for peer in agent.node.overlay.neighbours)]
            willing = (path for path in paths if (route := self._route(agent, path)) and _takes_bags(route[-1]))
            return (yield from self._along(agent, next(willing, []), change, creates=True))

        return self._insist(attempt, may_repeat=True)

    def ask(self, change: Change, may_repeat: bool = True) -> Script[BagStatus]:
        return self._insist(lambda agent: self._at_keeper(agent, change, may_repeat), may_repeat)

    def touch(self, lease_s: float) -> Script[None]:
        """The agent does this for a client that is connected to it, and once more when the connection closes."""
        if self.agent is not None and not self.agent.is_frozen:
            with contextlib.suppress(_Broken, Refused):
                yield from self._at_keeper(self.agent, partial(self._touch, lease_s=lease_s), may_repeat=True)

    def _touch(self, machine: FaultyMachine, keeper: Keeper, now: float, lease_s: float = CLIENT_LEASE_S) -> Version:
        keeper.touch(lease_s, now)
        return keeper.mark()

    def _insist(self, attempt: Callable[[FaultyMachine], Script[BagStatus]], may_repeat: bool) -> Script[BagStatus]:
        clock = self._mesh.clock
        began_at = clock.now
        while True:
            agent = yield from self._connect()
            try:
                return (yield from attempt(agent))
            except _Broken:
                if agent.is_frozen:
                    self.agent = None
                if not may_repeat or clock.now > began_at + UNAVAILABLE_S:
                    raise Refused("no keeper answers") from None
            yield min(0.05 + (clock.now - began_at) / 4, 1.0)

    def _connect(self) -> Script[FaultyMachine]:
        deadline = self._mesh.clock.now + RECONNECT_S
        while self.agent is None or not self.agent.is_alive:
            if awake := [machine for machine in self._mesh.living() if not machine.is_frozen]:
                self.agent = self._mesh.rng.choice(awake)
            elif self._mesh.clock.now > deadline:
                raise Refused("no agent answers")
            else:
                yield 0.5
        return self.agent

    def _at_keeper(self, agent: FaultyMachine, change: Change, may_repeat: bool) -> Script[BagStatus]:
        clock = self._mesh.clock
        yield from self._wait([agent], lambda: True)
        lookup = Lookup(agent.keeper_paths, self._spec.id, may_repeat)
        move = lookup.begin()
        while True:
            match move:
                case AskKeeper(path):
                    try:
                        return (yield from self._along(agent, path, change))
                    except _Broken:
                        if agent.is_frozen or not agent.is_alive:
                            raise
                        move = lookup.unavailable(clock.now)
                case SurveyMesh(after_s):
                    yield after_s
                    yield from self._wait([agent], lambda: True)
                    move = lookup.surveyed(self._survey(agent), clock.now)
                case GiveUp.UNAVAILABLE:
                    raise _Broken
                case _:
                    raise Refused(f"the bag is {move.name.lower()}")

    def _survey(self, agent: FaultyMachine) -> BagLocation:
        """The question spreads along the links that carry frames just now."""
        paths: dict[FaultyMachine, list[int]] = {agent: []}
        reached, findings, is_partial = [agent], [], False
        for machine in reached:
            if (finding := machine.keeper_paths.finding(self._spec.id)) is not None:
                finding.path.extend(paths[machine])
                findings.append(finding)
                if finding.decisive:
                    break
            for peer in machine.node.overlay.neighbours:
                route = self._route(machine, [peer])
                if not (route and self._mesh.network.connects(*route)):
                    is_partial = True
                elif route[1] not in paths:
                    paths[route[1]] = [*paths[machine], peer]
                    reached.append(route[1])
        return agent.keeper_paths.conclude(self._spec.id, findings, is_partial)

    def _route(self, agent: FaultyMachine, path: Sequence[int]) -> list[FaultyMachine]:
        """The agent and the machines on the path, or none if a link is missing."""
        route = [agent]
        for peer in path:
            end = route[-1].links.get(peer)
            if end is None or not end.open:
                return []
            assert isinstance(end.other.machine, FaultyMachine)
            route.append(end.other.machine)
        return route

    def _along(
        self, agent: FaultyMachine, path: Sequence[int], change: Change, creates: bool = False
    ) -> Script[BagStatus]:
        bag, route = self._spec.id, self._route(agent, path)
        answers: list[tuple[Keeper, Version] | Exception] = []

        def serve(now: float) -> None:
            try:
                if creates:
                    route[-1].put_blobs(blobs_of(spec=self._spec))
                keeper = node.create(self._spec, now) if creates else node.keeper(bag)
                answers.append(_Broken() if keeper is None else (keeper, change(route[-1], keeper, now)))
            except OutOfOrder:
                answers.append(_Broken())
            except Refused as refusal:
                answers.append(refusal)

        yield from self._wait(route, lambda: True)
        node = route[-1].node
        route[-1].post(0.0, serve)
        yield from self._wait(route, lambda: bool(answers))
        if isinstance(answers[0], Exception):
            raise answers[0]
        keeper, mark = answers[0]
        yield from self._wait(route, lambda: keeper.is_safe(mark) or node.keeper(bag) is not keeper)
        if not keeper.is_safe(mark):
            raise _Broken
        return keeper.status()

    def _wait(self, route: Sequence[FaultyMachine], is_ready: Callable[[], bool]) -> Script[None]:
        """Wait until the far end is ready and the route carries frames. A link that closes fails the request."""
        clock, network, pause_s = self._mesh.clock, self._mesh.network, 0.002
        path, heard_at = [machine.id for machine in route[1:]], clock.now
        while route and route[0].is_alive and self._route(route[0], path) and clock.now < heard_at + FROZEN_AGENT_S:
            if not route[0].is_frozen:
                heard_at = clock.now
                if is_ready() and all(map(network.connects, route, route[1:])):
                    return
            yield pause_s
            pause_s = min(2 * pause_s, 0.25)
        raise _Broken


def _takes_bags(machine: FaultyMachine) -> bool:
    return not (machine.node.leaving or machine.is_disk_full)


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
        bag, session = self._bag, self._session
        try:
            is_whole = bag.append_tasks >= len(bag.tasks) and not bag.spec.name
            yield from session.create(self._append(1, len(bag.tasks)) if is_whole else None)
            bag.record.is_created = True
            play(self._mesh.clock, self._keep_open())
            for first in range(1, len(bag.tasks) + 1, bag.append_tasks):
                last = min(len(bag.tasks), first + bag.append_tasks - 1)
                yield from session.ask(self._append(first, last))
                bag.record.acknowledged, bag.record.is_sealed = last, last == len(bag.tasks)
                yield bag.append_gap_s
            status = yield from self._follow()
            if bag.retries_failures and status.succeeded < status.total:
                yield from retry(self._mesh, bag)
                yield from self._follow()
            bag.record.may_be_forgotten |= not bag.spec.name  # it may expire
            yield from session.ask(lambda machine, keeper, now: keeper.deliver(now))
            if bag.is_forgotten_at_end:
                yield from forget(self._mesh, bag)
        except Refused as refusal:
            self.error = str(refusal)
            self._bag.record.client_is_gone = True
            play(self._mesh.clock, session.touch(CLOSED_LEASE_S))
        self.is_done = True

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
    bag.record.cancelled |= tasks or span(1, len(bag.tasks))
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
