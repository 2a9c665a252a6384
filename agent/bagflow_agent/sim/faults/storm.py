"""The faults of one trial, and the story that they make."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from pyroaring import BitMap

from bagflow_agent.sim.faults.machines.machine import FaultyMachine, FaultyMesh
from bagflow_agent.sim.faults.users.client import SimulatedClient, ask_wrongly, cancel, forget, retry
from bagflow_agent.sim.faults.users.session import play
from bagflow_agent.sim.scenario import AgentPlan

LONGEST_FAULT_S = 15.0


class Storm:
    """Strikes a mesh with faults, each of which ends after a while. It also starts and replaces the agents."""

    def __init__(
        self,
        mesh: FaultyMesh,
        clients: Sequence[SimulatedClient],
        rng: random.Random,
        may_lose_disk: Callable[[FaultyMachine], bool],
    ) -> None:
        self.story: list[str] = []
        self.harmful_faults = 0  # those that may cost a task its run, or a client its answer
        self.calm_at = 0.0  # when the last fault so far ends
        self.suspended_until = 0.0  # all agents sleep until then, for longer than a client looks for one
        self.lenders: set[tuple[int, str]] = set()  # the agents and bags whose tasks have waited for their submitter
        self._mesh, self._clock, self._network = mesh, mesh.clock, mesh.network
        self._clients = clients
        self._rng = rng
        self._last_join_at = 0.0
        self._may_lose_disk = may_lose_disk
        weights = {
            self._crash: 8,
            self._crash_all: 1,
            self._lose_machine: 4,
            self._leave: 5,
            self._freeze: 4,
            self._suspend_all: 0.3,
            self._partition: 4,
            self._block_one_way: 2,
            self._reset_links: 3,
            self._slow_down: 3,
            self._fill_disk: 3,
            self._stall_disk: 3,
            self._fill_directory: 1,
            self._stall_directory: 1,
            self._lose_outputs: 2,
            self._kill_run: 1,
            self._fail_tasks: 3,
            self._hang_tasks: 15 if any(bag.spec.speculate for bag in mesh.bags.values()) else 2,
            self._lose_values: 15 * any(bag.calls for bag in mesh.bags.values()),
            self._await_home: 2,
            self._step_wall_clock: 0.3,
            self._ask_wrongly: 0.7,
            self._kill_client: 2,
            self._steer: 4,
            self._lie: 1,
        }
        self._faults, self._weights = list(weights), list(weights.values())

    def start_at(self, at: float, plan: AgentPlan) -> None:
        self._last_join_at = max(self._last_join_at, at)
        self._clock.call_at(at, self.start, plan)

    def start(self, plan: AgentPlan, earlier: FaultyMachine | None = None) -> None:
        if earlier is None or self._mesh.machines[plan.name] is earlier:
            machine = self._mesh.start(plan, earlier.disk if earlier else None)
            if plan.lifetime_s is not None:
                self._clock.call_at(self._clock.now + plan.lifetime_s, self._end_lifetime, machine)

    def strike(self) -> None:
        """Most faults hit a keeper, or an agent that runs tasks."""
        rng, living = self._rng, self._mesh.living()
        keepers = [machine for machine in living if any(map(machine.node.keeper, self._mesh.bags))]
        busy = [machine for machine in living if machine.runner.busy]
        if living and self.suspended_until <= self._clock.now:
            machine = rng.choice(rng.choice([keepers, keepers, busy, busy, living]) or living)
            lasts_s = 0.2 + LONGEST_FAULT_S * rng.random() ** 1.5
            rng.choices(self._faults, self._weights)[0](machine, lasts_s)

    def spoil_frames(self, lasts_s: float) -> None:
        """No promise survives a peer that lies, so the trial ends with this fault."""
        self._mesh.spoil_frames()
        self.note("frames are spoiled", lasts_s)

    def restart(self, machine: FaultyMachine, what: str, after_s: float) -> None:
        self.note(f"{machine.plan.name} {what}", after_s, partial(self.start, machine.plan, machine))

    def note(
        self, what: str, lasts_s: float = 0.0, end: Callable[[], None] = lambda: None, is_harmful: bool = True
    ) -> None:
        self.harmful_faults += is_harmful
        self.story.append(f"{self._clock.now:9.3f} s: {what}" + (f", for {lasts_s:.1f} s" if lasts_s else ""))
        self._clock.call_at(self._clock.now + lasts_s, end)
        self.calm_at = max(self.calm_at, self._clock.now + lasts_s)

    def _end_lifetime(self, machine: FaultyMachine) -> None:
        if machine.is_alive:
            machine.leave(0.0)
            successor = partial(self.start, replace(machine.plan, lifetime_s=None), machine)
            self.note(f"{machine.plan.name}'s lifetime ends", self._rng.uniform(1, 5), successor)

    def _crash(self, machine: FaultyMachine, lasts_s: float) -> None:
        resets_links = self._rng.random() < 0.7
        machine.crash(resets_links)
        self.restart(machine, "is killed" if resets_links else "loses power", lasts_s)

    def _crash_all(self, machine: FaultyMachine, lasts_s: float) -> None:
        for each in self._mesh.living():
            self._crash(each, lasts_s * self._rng.random())

    def _lose_machine(self, machine: FaultyMachine, lasts_s: float) -> None:
        if self._may_lose_disk(machine):
            machine.crash(resets_links=self._rng.random() < 0.5)
            machine.disk.is_lost = True
            self.restart(machine, "is lost with its disk", lasts_s)

    def _leave(self, machine: FaultyMachine, lasts_s: float) -> None:
        machine.leave(grace_s := self._rng.choice([0.0, 0.5, 30.0]))
        self.restart(machine, f"leaves with {grace_s:g} s of grace", lasts_s)
        if self._rng.random() < 0.2:
            self._clock.call_at(self._clock.now + lasts_s / 4, machine.leave, 0.0)

    def _freeze(self, machine: FaultyMachine, lasts_s: float) -> None:
        machine.freeze()
        self.note(f"{machine.plan.name} freezes", lasts_s, machine.thaw)

    def _suspend_all(self, machine: FaultyMachine, lasts_s: float) -> None:
        """No agent may start meanwhile, since every heartbeat of its day would have to be played."""
        may_restart = any(each.plan.lifetime_s for each in self._mesh.living())
        may_restart |= any(bag.deadly for bag in self._mesh.bags.values())
        if max(self.calm_at, self._last_join_at) <= self._clock.now and not may_restart:
            long_s = self._rng.choice([700.0, 4000.0, 90_000.0])
            self.suspended_until = self._clock.now + long_s
            for each in self._mesh.living():
                self._freeze(each, long_s + lasts_s * self._rng.random())

    def _partition(self, machine: FaultyMachine, lasts_s: float) -> None:
        names = list(self._mesh.machines)
        side = [name for name in names if name == machine.plan.name or self._rng.random() < 0.3]
        pairs = list(product(side, [name for name in names if name not in side]))
        lasts_s *= self._rng.choice([1, 2, 5])
        self._block(f"{', '.join(side)} are cut off", pairs + [(b, a) for a, b in pairs], lasts_s)

    def _block_one_way(self, machine: FaultyMachine, lasts_s: float) -> None:
        pair = (machine.plan.name, self._rng.choice(list(self._mesh.machines)))
        sender, receiver = self._rng.choice([pair, pair[::-1]])
        if sender != receiver:
            self._block(f"nothing gets from {sender} to {receiver}", [(sender, receiver)], lasts_s)

    def _block(self, what: str, paths: list[tuple[str, str]], lasts_s: float) -> None:
        def unblock() -> None:
            for path in paths:
                self._network.unblock(*path)

        for path in paths:
            self._network.block(*path)
        self.note(what, lasts_s, unblock)

    def _reset_links(self, machine: FaultyMachine, lasts_s: float) -> None:
        for end in [end for end in machine.links.values() if self._rng.random() < 0.7]:
            self._network.reset(end)
            self.note(f"the link from {machine.plan.name} to {end.other.machine.plan.name} breaks")

    def _slow_down(self, machine: FaultyMachine, lasts_s: float) -> None:
        lane, delays = (machine.plan.name, self._rng.random() < 0.5), self._network.extra_delay_s
        delays[lane] = self._rng.uniform(0.1, 4)
        what = f"{machine.plan.name}'s {'bulk' if lane[1] else 'control'} lanes are {delays[lane]:.1f} s slower"
        self.note(what, lasts_s, lambda: delays.update({lane: 0.0}))

    def _fill_disk(self, machine: FaultyMachine, lasts_s: float) -> None:
        machine.fill_disk()
        self.note(f"{machine.plan.name} has a full disk", lasts_s, machine.free_disk)

    def _stall_disk(self, machine: FaultyMachine, lasts_s: float) -> None:
        machine.stall_disk(lasts_s / 2)
        self.note(f"the disk of {machine.plan.name} stalls", lasts_s / 2)

    def _stall_directory(self, machine: FaultyMachine, lasts_s: float) -> None:
        machine.stall_directory(lasts_s)
        self.note(f"the shared directory stalls for {machine.plan.name}", lasts_s)
        self._reset_links(machine, lasts_s)

    def _fill_directory(self, machine: FaultyMachine, lasts_s: float) -> None:
        self._mesh.set_directory_full(True)
        self.note("the shared directory is full", lasts_s, partial(self._mesh.set_directory_full, False))
        self._crash(machine, lasts_s / 2)  # only a keeper that has lost touch with an agent needs the directory

    def _lose_outputs(self, machine: FaultyMachine, lasts_s: float) -> None:
        machine.set_losing_outputs(True)
        self.note(f"{machine.plan.name} loses new outputs", lasts_s / 4, partial(machine.set_losing_outputs, False))

    def _kill_run(self, machine: FaultyMachine, lasts_s: float) -> None:
        if runs := list(machine.runner.runs):
            machine.runner.stop(self._rng.choice(runs))
            self.note(f"a run on {machine.plan.name} vanishes")

    def _fail_tasks(self, machine: FaultyMachine, lasts_s: float) -> None:
        machine.runner.fail_tasks(lasts_s)
        self.note(f"{machine.plan.name} fails its tasks", lasts_s)

    def _hang_tasks(self, machine: FaultyMachine, lasts_s: float) -> None:
        machine.runner.hang_tasks(2 * lasts_s)
        self.note(f"the tasks of {machine.plan.name} hang", 2 * lasts_s)

    def _lose_values(self, machine: FaultyMachine, lasts_s: float) -> None:
        machine.drop_values(machine.disk.values)
        self.note(f"{machine.plan.name} loses its large values")

    def _await_home(self, machine: FaultyMachine, lasts_s: float) -> None:
        """Either all of a bag's tasks wait for their submitter's files, or one run waits for other calls."""
        if starts := [run.start for run in machine.runner.runs.values() if run.start.rank is None]:
            bag, run = starts[0].spec.id, starts[0].run
            self.lenders.add((machine.id, bag))
            if starts[0].spec.HasField("calls"):
                lend = partial(machine.runner.lend_cores, run)
            else:
                lend = partial(machine.tell, machine.node.awaits_home, bag)
            lend(True)
            what = f"tasks of {bag} on {machine.plan.name} lend their cores"
            self.note(what, lasts_s / 4, partial(lend, False), is_harmful=False)

    def _step_wall_clock(self, machine: FaultyMachine, lasts_s: float) -> None:
        machine.tell(machine.node.set_unix_offset, self._rng.uniform(-1e6, 1e9))
        self.note(f"the wall clock of {machine.plan.name} steps", is_harmful=False)

    def _ask_wrongly(self, machine: FaultyMachine, lasts_s: float) -> None:
        bag = self._rng.choice(list(self._mesh.bags.values()))
        for each in self._mesh.living():
            each.post(0.0, ask_wrongly, each, bag)
        self.note(f"a faulty client asks about {bag.spec.id}", is_harmful=False)

    def _kill_client(self, machine: FaultyMachine, lasts_s: float) -> None:
        bag, client = self._rng.choice(list(zip(self._mesh.bags, self._clients, strict=True)))
        client.die(closes_connection=self._rng.random() < 0.8)
        self.note(f"the client of {bag} dies")

    def _steer(self, machine: FaultyMachine, lasts_s: float) -> None:
        rng, mesh = self._rng, self._mesh
        bag, choice = rng.choice(list(mesh.bags.values())), rng.random()
        if choice < 0.15:
            play(self._clock, forget(mesh, bag))
            self.note(f"a user forgets {bag.spec.id}")
            return
        tasks = BitMap(rng.choices(range(1, len(bag.calls or bag.tasks) + 1), k=3) if choice < 0.8 else [])
        play(self._clock, cancel(mesh, bag, tasks))
        what = f"a user cancels {list(tasks) or 'all'} of {bag.spec.id}"
        if rng.random() < 0.7:
            self.note(f"{what}, and retries", lasts_s / 5, lambda: play(self._clock, retry(mesh, bag)))
        else:
            self.note(what)

    def _lie(self, machine: FaultyMachine, lasts_s: float) -> None:
        self.spoil_frames(4 + lasts_s / 2)
