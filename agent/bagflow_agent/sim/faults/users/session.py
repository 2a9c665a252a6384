"""A simulated client talks to one agent, which finds the bag's keeper by the rules that the daemon follows.

A script is a generator that yields the seconds for which it waits.
"""

import contextlib
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.routing.locating import AskKeeper, BagLocation, Creation, GiveUp, Lookup, SurveyMesh
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.core.shared.timing import CLIENT_LEASE_S
from bagflow_agent.core.versions import Version
from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.faults.machines.machine import FaultyMachine, FaultyMesh
from bagflow_agent.sim.faults.plans import SimulatedBag
from bagflow_common.errors import OutOfOrder, Refused
from bagflow_proto.v1.client_pb2 import BagStatus

_Value = TypeVar("_Value")
Script: TypeAlias = Generator[float, None, _Value]
# It runs on the agent that should keep the bag. The answer comes once the version that it returns is safe.
Change: TypeAlias = Callable[[FaultyMachine, Keeper, float], Version]

# These intervals are those of the real client and of its session in the daemon.
RECONNECT_S = 30.0
UNAVAILABLE_S = 90.0
FROZEN_AGENT_S = 8.0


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
