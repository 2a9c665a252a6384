"""A simulated Executor. It drives the real `Lineage` as the real one does, and checks what its user is shown."""

from typing import TypeVar

from pyroaring import BitMap

from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.versions import Version, keepership_of
from bagflow_agent.sim.faults.graphs import content_of
from bagflow_agent.sim.faults.machines.machine import FaultyMachine, FaultyMesh
from bagflow_agent.sim.faults.plans import CallPlan, SimulatedBag, expect
from bagflow_agent.sim.faults.users.client import SimulatedClient
from bagflow_agent.sim.faults.users.session import Script
from bagflow_common.lineage import DONE, FAILED, SENT, Lineage, Node
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import TASK_STATE_LOST, TASK_STATE_SUCCEEDED, Body, Data, Result, Seal, Task
from bagflow_proto.v1.client_pb2 import Append, Cancel

_Item = TypeVar("_Item")

# These two are the real Executor's.
TICK_S = 5.0
MISSING_PATIENCE_S = 30.0
LOOK_EVERY_S = 0.05, 0.4


class _Call(Node):
    """A call in the lineage, with what its user does."""

    def __init__(self, number: int, plan: CallPlan, parents: list["_Call"], is_read: bool) -> None:
        super().__init__("bag", parents)
        self.number, self.plan = number, plan
        self.is_read = is_read  # its user will ask for the value
        self.task = 0  # the one that stands for it in the bag
        self.early_result: Result | None = None  # that came before its parents'


class _LargeValues:
    """Finds, copies and frees values on the agents that the client's agent can reach."""

    def __init__(self, mesh: FaultyMesh, bag: str, lineage: Lineage[_Call]) -> None:
        self.freed: set[bytes] = set()
        self._mesh, self._bag, self._lineage = mesh, bag, lineage
        self._copied: set[bytes] = set()
        self._copying: list[Data] | None = None
        self._missing_since: dict[bytes, float] = {}
        self._tick_at = mesh.clock.now + TICK_S

    def step(self, agent: FaultyMachine) -> None:
        """A round of copies lasts until the next step, so that results come meanwhile."""
        lineage = self._lineage
        self.free(agent, _drain(lineage.freed))
        if self._copying is not None:
            lineage.end_copying(self._missing(agent, self._copying, copies=True))
            self._copying = None
        elif lineage.wants_copies:
            self._copying = [call.value for call in lineage.begin_copying() if call.value is not None]
        for digest, call in lineage.stored.items():
            is_covered = call.is_at_client or digest in self._copied or not call.is_final
            expect(is_covered, f"the value of call {call.number} became final with no copy", self._bag)
        if self._tick_at <= self._mesh.clock.now:
            self._tick_at = self._mesh.clock.now + TICK_S
            lineage.tick()
            final = [it for it in lineage.stored.values() if it.is_final and (it.is_used or not it.is_at_client)]
            self._audit(agent, final, copies=True)

    def download(self, agent: FaultyMachine, call: _Call) -> None:
        if call.value is not None and agent.fetch_value(call.value.remote.blob):
            self._lineage.arrived(call)
        else:
            self.look_for_losses(agent)

    def look_for_losses(self, agent: FaultyMachine) -> None:
        self._audit(agent, list(self._lineage.stored.values()), copies=False)

    def free(self, agent: FaultyMachine, values: list[Data]) -> None:
        self.freed.update(digests := [content_of(value) for value in values])
        for machine in self._mesh.in_reach_of(agent) if digests else ():
            machine.drop_values(digests)

    def _audit(self, agent: FaultyMachine, calls: list[_Call], copies: bool) -> None:
        now = self._mesh.clock.now
        missing = self._missing(agent, [call.value for call in calls if call.value is not None], copies)
        self._lineage.lose(missing)
        for call in missing:
            if call.is_stored and call.value is not None:
                digest = content_of(call.value)
                if call.is_at_client or now >= self._missing_since.setdefault(digest, now) + MISSING_PATIENCE_S:
                    self._lineage.give_up(call, LookupError("every copy is gone"))

    def _missing(self, agent: FaultyMachine, values: list[Data], copies: bool) -> list[_Call]:
        machines, missing = self._mesh.in_reach_of(agent), []
        for value in values:
            digest = content_of(value)
            if holders := [machine for machine in machines if digest in machine.disk.values]:
                self._missing_since.pop(digest, None)
                if copies:
                    self._copied.add(digest)
                    for machine in [it for it in machines if it not in holders][: len(holders) < 2]:
                        machine.fetch_value(value.remote.blob)
            elif digest in self._lineage.stored:
                missing.append(self._lineage.stored[digest])
        return missing


class SimulatedExecutor(SimulatedClient):
    """Submits its calls bit by bit, reads some of their values, and lets go of the others as soon as it can."""

    def __init__(self, mesh: FaultyMesh, bag: SimulatedBag) -> None:
        self._lineage = Lineage[_Call](max_remembered_calls=mesh.rng.choice([2, 8, 5000]))
        self._values = _LargeValues(mesh, bag.spec.id, self._lineage)
        self._calls: list[_Call] = []
        self._call_of: dict[int, _Call] = {}  # by task, for good
        self._unwanted = BitMap()  # the tasks that are yet to be cancelled
        self._seen: Version = {}
        self._counting: dict[int, bytes] = {}  # by call, the value on which some shown value rests
        self._read_share = mesh.rng.choice([0.0, 0.2, 1.0])
        self._follower_share = mesh.rng.choice([0.0, 0.8, 1.0, 1.0])
        self._last_child = {parent: number for number, plan in enumerate(bag.calls, 1) for parent in plan.parents}
        super().__init__(mesh, bag)

    def _use_bag(self) -> Script[None]:
        bag, lineage, session = self._bag, self._lineage, self._session
        yield from self._create()
        while len(self._calls) < len(bag.calls) or any(
            it.is_held or it.state not in (DONE, FAILED) for it in self._calls
        ):
            self._submit_some()
            yield from self._send()
            yield from self._receive()
            if (agent := session.agent) is not None and agent.is_alive and not agent.is_frozen:
                self._read_and_release(agent)
                self._values.step(agent)
            self._follow_lineage()
            lineage.check_invariants(self._calls)
            yield self._mesh.rng.uniform(*LOOK_EVERY_S)
        yield from self._send()
        yield from session.ask(lambda machine, keeper, now: keeper.append(Append(seal=Seal()), now))
        bag.record.is_sealed = True
        yield from self._follow()
        while lineage.stored and (agent := session.agent) is not None:
            self._values.step(agent)
            yield TICK_S / 2

    def _submit_some(self) -> None:
        for plan in self._bag.calls[len(self._calls) :][: self._bag.append_tasks]:
            number, parents = len(self._calls) + 1, [self._calls[parent - 1] for parent in plan.parents]
            is_read = self._mesh.rng.random() < (self._read_share if number in self._last_child else 0.8)
            self._calls.append(call := _Call(number, plan, parents, is_read))
            call.may_follow = self._mesh.rng.random() < self._follower_share
            self._lineage.add(call)

    def _send(self) -> Script[None]:
        bag, lineage, tasks = self._bag, self._lineage, []
        self._follow_lineage()
        while calls := _drain(lineage.ready) + _drain(lineage.followers):
            tasks += [self._task_for(call) for call in calls if lineage.is_ready(call) or lineage.can_follow(call)]
        if tasks:
            append = Append(tasks=tasks, total=len(bag.tasks)).SerializeToString()
            yield from self._session.ask(lambda machine, keeper, now: keeper.append(Append.FromString(append), now))
            bag.record.acknowledged = len(bag.tasks)
        if self._unwanted:
            request, self._unwanted = Cancel(tasks=pack(self._unwanted)), BitMap()
            yield from self._session.ask(lambda machine, keeper, now: keeper.cancel(request, now))

    def _task_for(self, call: _Call) -> Task:
        bag = self._bag
        bag.tasks.append(call.plan.task)
        call.task = number = len(bag.tasks)
        self._call_of[number] = call
        after = sorted((parent for parent in call.parents if parent.state is not DONE), key=lambda it: it.task)
        task = Task(number=number, values=call.plan.task.values, after=[parent.task for parent in after])
        for parent in call.parents:
            if parent.state is DONE and parent.value is not None:
                is_freed = parent.is_large and content_of(parent.value) in self._values.freed
                expect(not is_freed, "a task was given a value that had been freed", bag.spec.id, number)
                task.input_values.append(parent.value if parent.is_large else Data(inline=content_of(parent.value)))
        if after:
            bag.parents[number] = task.after[:]
        if call.plan.is_large:
            bag.large.add(number)
        bag.failing[number] = call.plan.failing
        self._lineage.sent(call, after)
        return task

    def _receive(self) -> Script[None]:
        news: list[tuple[Version, list[Result], BitMap, BitMap]] = []

        def watch(machine: FaultyMachine, keeper: Keeper, now: float) -> Version:
            state, results, seen = keeper.safe_state, list[Result](), dict(self._seen)
            for entry in machine.disk.ledger.entries(self._bag.spec.id):
                log, number = keepership_of(entry.head.stamp), entry.head.stamp.number
                if seen.get(log, 0) < number <= state.version.get(log, 0):
                    seen[log] = number
                    results += (it for it in Body.FromString(entry.body).results if it.state == state.state_of(it.task))
            news.append((seen, results, state.cancelled, state.skipped))
            return {}

        yield from self._session.ask(watch)
        if self._mesh.spoils_frames:  # no promise about values survives a peer that lies
            return
        self._seen, results, cancelled, skipped = news[-1]
        for result in results:
            self._take(result)
        for call in filter(None, map(self._sent, cancelled)):
            call.task = 0
            self._lineage.fail(call, LookupError("cancelled"))
        for call in filter(None, map(self._sent, skipped)):
            self._lineage.recall(call)

    def _sent(self, task: int) -> _Call | None:
        call = self._call_of.get(task)
        return call if call is not None and call.task == task and call.state is SENT else None

    def _take(self, result: Result) -> None:
        lineage, call = self._lineage, self._sent(result.task)
        if call is None:
            return
        if result.state == TASK_STATE_LOST and call.parents:
            if self._session.agent is not None:
                self._values.look_for_losses(self._session.agent)
            lineage.recall(call)
        elif call.unfinished_parents:
            call.early_result = call.early_result or result
        elif not lineage.agrees(call, result.parents_fingerprint):
            lineage.recall(call)
        elif result.state == TASK_STATE_SUCCEEDED:
            call.task = 0
            lineage.finish(call, result.value, result.seconds)
        else:
            call.task = 0
            lineage.fail(call, LookupError("it failed"), has_run=True)

    def _follow_lineage(self) -> None:
        lineage = self._lineage
        while lineage.recalled or lineage.failed or lineage.unblocked:
            for call in _drain(lineage.recalled) + _drain(lineage.failed):
                if call.task:
                    self._unwanted.add(call.task)
                    self._bag.record.cancelled.add(call.task)
                call.task, call.early_result = 0, None
            for call in _drain(lineage.unblocked):
                if (result := call.early_result) is not None:
                    call.early_result = None
                    self._take(result)
        lineage.changed.clear()

    def _read_and_release(self, agent: FaultyMachine) -> None:
        lineage = self._lineage
        for call in self._calls:
            if call.is_read and call.state is DONE and self._mesh.rng.random() < 0.3:
                if call.is_large and not call.is_at_client:
                    self._values.download(agent, call)
                elif not call.is_final:
                    lineage.ask(call)
                elif call.value is not None:
                    self._check_shown(content_of(call.value))
                    call.is_read = False
            is_passed_on = self._last_child.get(call.number, 0) <= len(self._calls)
            if call.is_held and is_passed_on and (call.state is FAILED or (call.state is DONE and not call.is_read)):
                lineage.release(call)

    def _check_shown(self, value: bytes) -> None:
        """All that the user is shown must rest on one run of each call, as it would on one machine."""
        record, bag, unseen = self._bag.record, self._bag.spec.id, [value]
        while unseen:
            task = record.made_by[value := unseen.pop()]
            call = self._call_of[task]
            if call.number not in self._counting:
                self._counting[call.number] = value
                parents = sorted(self._call_of[record.made_by[seen]].number for seen in record.seen[value])
                expect(parents == list(call.plan.parents), "a call saw other values than its parents'", bag, task)
                unseen += record.seen[value]
            expect(self._counting[call.number] == value, "the values shown rest on two runs of a call", bag, task)


def _drain(items: list[_Item]) -> list[_Item]:
    taken = items[:]
    items.clear()
    return taken
