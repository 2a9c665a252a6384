"""One seed's trial: a small mesh, some bags, a storm of faults, and then calm in which the bags must finish."""

import random

from pyroaring import BitMap

from bagflow_agent.core.effects import Start
from bagflow_agent.core.lifecycle.invariants import InvariantError
from bagflow_agent.core.shared.timing import patience_s
from bagflow_agent.sim.faults.drawing import FORMING_S, Kind, draw_agents, draw_bags, draw_kind, draw_matrix
from bagflow_agent.sim.faults.machines.machine import FaultyMachine, FaultyMesh, MeshObserver
from bagflow_agent.sim.faults.needs import draw_needs
from bagflow_agent.sim.faults.pipelines import check_may_start, check_skips
from bagflow_agent.sim.faults.plans import SimulatedBag, Violation, expect
from bagflow_agent.sim.faults.promises import BagPromises, check_explanations, check_start
from bagflow_agent.sim.faults.storm import Storm
from bagflow_agent.sim.faults.users.client import SimulatedClient, cancel, retry
from bagflow_agent.sim.faults.users.executor import SimulatedExecutor
from bagflow_agent.sim.faults.users.session import play
from bagflow_agent.sim.machine import DiskEffect
from bagflow_common.errors import BadMessage
from bagflow_proto.limits import MIB
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_CENTRALIZED, OVERLAY_KIND_DECENTRALIZED, OVERLAY_KIND_RANDOM

# Several leases, and the longest wait before a redial or a repeated result.
HEALING_S = 300.0
# A dead coordinator's last order may be held up by a slow link, and running ranks wait for one that may be frozen.
FORSAKEN_S = patience_s(age_s=60.0, ended_s=0.0) + 5.0
AUDIT_EVERY_S = 5


class Trial(MeshObserver):
    """Everything follows from the seed. `run` raises if a promise or an invariant breaks, and `report` says more."""

    def __init__(self, seed: int, faults: int | None = None, kind: Kind | None = None) -> None:
        rng = self._rng = random.Random(seed)
        self.steps = 0
        self.refusals: set[str] = set()  # of spoiled frames
        drawn_kind = draw_kind(rng)
        kind = kind or drawn_kind
        has_ranks = rng.random() < 0.25 and kind is not Kind.CROWD
        self._agents = draw_agents(rng, has_ranks)[: rng.choice([2, 3, 3, 4]) if kind is Kind.CROWD else None]
        bags = draw_bags(rng, kind, self._agents, has_ranks)
        self._agents = draw_needs(random.Random(f"{seed} needs"), self._agents, bags)
        overlay = rng.choice([OVERLAY_KIND_DECENTRALIZED] * 3 + [OVERLAY_KIND_CENTRALIZED, OVERLAY_KIND_RANDOM])
        mesh = self.mesh = FaultyMesh(draw_matrix(rng), overlay, bags, rng.getrandbits(64), self)
        mesh.world.is_solitary = len(self._agents) == 1
        if rng.random() < 0.3:
            mesh.world.outsiders = {plan.name for plan in self._agents if rng.random() < 0.5}
        mesh.holds_results = rng.random() < 0.05
        self._promises = {bag.spec.id: BagPromises(mesh, bag) for bag in bags}
        self._clients = [(SimulatedExecutor if bag.calls else SimulatedClient)(mesh, bag) for bag in bags]
        self.storm = Storm(mesh, self._clients, rng, self._may_lose_disk)
        self._strikes: list[int] = []  # the steps after which faults come, last first
        self._faults = rng.choice([0, 1, 1, 1, 2, 2, 3, 5]) if faults is None else faults

    def run(self) -> None:
        clock, storm = self.mesh.clock, self.storm
        for plan in self._agents:
            storm.start_at(0.0 if plan.joins_at_s is None else FORMING_S + plan.joins_at_s, plan)
        clock.run(FORMING_S)
        # Faults are timed by steps, so that they come where much happens, and hit the shortest bags too.
        step = self.steps
        for _ in range(self._faults):
            step += 1 + int(
                self._rng.choice([30, 300, 300, 100 * (2 + len(self.mesh.bags))]) * self._rng.random() ** 1.5
            )
            self._strikes.insert(0, step)
        seconds = 0
        while clock.now <= storm.calm_at or not (self.mesh.spoils_frames or self._has_settled()):
            is_suspended = all(machine.is_frozen for machine in self.mesh.machines.values())
            clock.run(max(clock.now + 1, storm.calm_at - 30 if is_suspended else 0))
            if (seconds := seconds + 1) % AUDIT_EVERY_S == 0:
                self._audit()
        if not self.mesh.spoils_frames:
            self._check_outcome()

    def report(self, error: Exception) -> str:
        """The faults, and what became of the task that the error is about."""
        lines = [*self.storm.story, f"{self.mesh.clock.now:9.3f} s: {type(error).__name__}: {error}"]
        if isinstance(error, Violation | InvariantError) and error.task:
            runs = [run for run in self.mesh.world.executions if (run.bag, run.task) == (error.bag, error.task)]
            lines += map(str, runs[-20:])
            if isinstance(error, Violation) or not error.story:
                lines += self.mesh.world.stories.tell(error.bag, error.task)[-100:]
        return "\n".join(lines)

    def stepped(self, machine: FaultyMachine) -> None:
        self.steps += 1
        if self._strikes and self._strikes[-1] <= self.steps:
            self._strikes.pop()
            self.mesh.clock.call_at(self.mesh.clock.now, self.storm.strike)
        # A peer that lies can break any promise, so from then on only crashes count.
        if self.mesh.spoils_frames:
            return
        for bag, promises in self._promises.items():
            if (keeper := machine.node.keeper(bag)) is not None:
                promises.stepped(machine, keeper)

    def used_disk(self, machine: FaultyMachine, effect: DiskEffect) -> None:
        if not self.mesh.spoils_frames:
            self._promises[effect.bag].used_disk(machine, effect)

    def started(self, machine: FaultyMachine, start: Start) -> None:
        if not self.mesh.spoils_frames:
            check_start(machine, start, self.storm.lenders)
            check_may_start(start, self.mesh.bags)

    def killed_by_task(self, machine: FaultyMachine) -> None:
        self.storm.restart(machine, "is killed by its task", 1.0)
        for promises in self._promises.values():
            promises.check_deaths(self.storm.harmful_faults)

    def refused(self, error: BadMessage) -> None:
        self.refusals.add(str(error))

    def _may_lose_disk(self, machine: FaultyMachine) -> bool:
        return all(promises.survives_without(machine.disk) for promises in self._promises.values())

    def _audit(self) -> None:
        """Do what the daemon and the users do from time to time."""
        mesh, is_calm = self.mesh, self.mesh.clock.now > self.storm.calm_at
        for machine in mesh.living():
            if not machine.is_frozen:
                machine.tell(machine.tidy_store)
                if not mesh.spoils_frames:
                    check_explanations(machine)
            if not mesh.spoils_frames and mesh.clock.now > self.storm.calm_at + FORSAKEN_S:
                is_current = {other.id for other in mesh.living()}.issuperset(machine.node.reserved_by())
                expect(is_current, "a dead coordinator left a reservation")
        for bag in mesh.bags.values() if is_calm else ():
            if bag.is_impossible or self._exceeds_uplinks(bag):
                play(mesh.clock, cancel(mesh, bag, BitMap()))
            elif self._has_lost_its_grantor(bag):
                play(mesh.clock, retry(mesh, bag))

    def _exceeds_uplinks(self, bag: SimulatedBag) -> bool:
        """Ranks that send too much to be split between sites wait for a larger site, and `explain` says so."""
        shares = (machine.node.shares().get(bag.spec.id) for machine in self.mesh.living())
        return bag.spec.ranks.traffic_bytes_per_s >= MIB and any(share and "uplinks" in share.unfit for share in shares)

    def _has_lost_its_grantor(self, bag: SimulatedBag) -> bool:
        lost = {disk.ledger.id for disk in self.mesh.disks if disk.is_lost}
        keepers = [keeper for machine in self.mesh.living() if (keeper := machine.node.keeper(bag.spec.id))]
        return any(
            keeper.status().awaited_grantor and keeper.replica.state.grantor.ledger in lost for keeper in keepers
        )

    def _has_settled(self) -> bool:
        try:
            # Agents wait a day for the keeper of a bag that was lost before it was acknowledged.
            keepers = {bag: promises.check_settled() for bag, promises in self._promises.items()}
            states = {bag: machine.node.replicas[bag].state for bag, machine in keepers.items() if machine}
            lost = keepers.keys() - states.keys()
            check_skips(states)
            for machine in self.mesh.living():
                awaited = {bag for bag in lost if not machine.node.is_forgotten(bag)}
                is_idle = not (machine.node.shares().keys() - awaited or machine.runner.busy)
                is_idle &= bool(awaited) or not machine.node.busy
                expect(is_idle, f"{machine.plan.name} still holds tasks")
            expect(all(client.is_done for client in self._clients), "a client still waits")
        except Violation as violation:
            is_in_time = self.mesh.clock.now < self.storm.calm_at + HEALING_S
            expect(is_in_time, f"no progress after healing: {violation.promise}", violation.bag, violation.task)
            return False
        return True

    def _check_outcome(self) -> None:
        faults = self.storm.harmful_faults
        for (bag, promises), client in zip(self._promises.items(), self._clients, strict=True):
            plan = self.mesh.bags[bag]
            record = plan.record
            is_excused = faults > record.is_created or record.cancelled or record.may_be_forgotten
            had_no_agent = self.storm.suspended_until > 0
            expect(is_excused or had_no_agent or not client.error, f"a client gave up: {client.error}", bag)
            # A rank that finds its program missing stops the others, which have started by then.
            is_disturbed = record.cancelled or (plan.unfit_agents and plan.spec.ranks.count)
            promises.check_outcome(faults or int(bool(is_disturbed)))
