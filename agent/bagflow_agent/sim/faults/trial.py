"""One seed's trial: a small mesh, a bag, a storm of faults, then calm in which the bag must finish."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

from bagflow_agent.core.keeping.keeper import KILLED_ITS_AGENTS
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.log.versions import Version, keepership_of
from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.faults.host import Disk, DiskEffect, Host, Quirks
from bagflow_agent.sim.faults.network import FaultyNetwork
from bagflow_agent.sim.faults.promises import Promises, Violation, require
from bagflow_agent.sim.faults.user import CALL_EVERY_S, User
from bagflow_agent.sim.ledger import MemoryLedger
from bagflow_agent.sim.machine import World
from bagflow_agent.sim.scenario import AgentPlan, TaskPlan
from bagflow_agent.sim.simulation import BAG
from bagflow_common.tables import RttMatrix
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_CENTRALIZED, OVERLAY_KIND_DECENTRALIZED
from bagflow_proto.v1.bag_pb2 import BagSpec, Body, Command

SUBMIT_AT_S = 1.5
STORM_S = 12.0
LONGEST_FAULT_S = 15.0
# Several leases, and the longest wait before a redial or a repeated result.
HEALING_S = 480.0


@dataclass(frozen=True, slots=True)
class Verdict:
    faults: list[str]
    starts: int
    tasks: int


class Trial:
    MOST_TASKS = 50
    BLAMES: tuple[str, ...] = (KILLED_ITS_AGENTS,)

    def __init__(self, seed: int) -> None:
        rng = self._rng = random.Random(seed)
        self.story: list[str] = []
        self._clock = Clock()
        far_ms = rng.choice([2.0, 40.0, 200.0])
        matrix = RttMatrix(["a", "b"], {"a": {"a": 0.5, "b": far_ms}, "b": {"a": far_ms, "b": 0.5}})
        self._network = FaultyNetwork(matrix, self._clock, random.Random(rng.getrandbits(64)))
        self._plans = [
            AgentPlan(f"agent{n}", rng.choice("ab"), rng.randint(n < 1, 3), 1.0, listens=n < 2 or rng.random() < 0.8)
            for n in range(rng.randint(2, 6))
        ]
        longest_s = rng.choice([0.004, 1.0, 4.0, 25.0])
        count = rng.randint(5, min(self.MOST_TASKS, 12) if longest_s > 1 else self.MOST_TASKS)
        self._tasks = [TaskPlan(str(n), rng.uniform(0.1, 1) * longest_s) for n in range(1, count + 1)]
        overlay = rng.choice([OVERLAY_KIND_DECENTRALIZED, OVERLAY_KIND_CENTRALIZED])
        self._world = World(self._clock, self._network, overlay, self._tasks, lambda *_: None)
        if seed % 3 == 0:
            sharing = random.Random(f"sharing {seed}")
            self._world.outsiders = {plan.name for plan in self._plans if sharing.random() < 0.5}
        self._spec = BagSpec(
            id=BAG,
            command=Command(words=[b"simulated"]),
            at_most_once=rng.random() < 0.3,
            max_running=rng.choice([0, 0, 0, 4]),
        )
        self._quirks = Quirks(self._some_tasks(0.3, 2), self._some_tasks(0.5, 4))
        if longest_s >= 1:
            self._quirks.deadly = self._some_tasks(0.05, 1)
        self._hosts: dict[str, Host] = {}
        self._disks: list[Disk] = []
        self._promises = Promises(self._world.executions, self._spec.at_most_once)
        self._user = User(self._spec, count, rng, self.hosts, self._disks)
        self._calm_at = 0.0

    def run(self) -> Verdict:
        """Raises Violation. `story` then says what had happened."""
        clock, rng = self._clock, self._rng
        for plan in self._plans:
            self._start(plan)
        clock.call_at(SUBMIT_AT_S, self._call)
        for _ in range(rng.choice([0, 1, 1, 2, 3, 5, 8])):
            # Faults crowd toward the submission, where short bags are still running.
            at = SUBMIT_AT_S + STORM_S * rng.random() ** 3
            clock.call_at(at, self._strike)
            self._calm_at = max(self._calm_at, at)
        while not self._has_settled():
            require(clock.now < self._calm_at + HEALING_S, f"no progress after healing: {self._unsettled()}")
            clock.run(clock.now + 1)
        self._check_outcome()
        return Verdict(self.story, len(self._world.executions), len(self._tasks))

    def hosts(self) -> Sequence[Host]:
        return [host for host in self._hosts.values() if host.is_alive]

    def used_disk(self, host: Host, effect: DiskEffect) -> None:
        if effect.bag == BAG:
            self._promises.used_disk(host, effect, self._disks)

    def stepped(self, host: Host) -> None:
        self._promises.stepped(host, self.hosts(), self._disks, self._clock.now)

    def killed_by_task(self, host: Host) -> None:
        if host.is_alive:
            host.crash(resets_links=True)
            self._note(f"{host.plan.name} is killed by its task", 1.0, lambda: self._start(host.plan, host.disk))

    def _some_tasks(self, chance: float, count: int) -> set[int]:
        return set(self._rng.sample(range(1, len(self._tasks) + 1), count)) if self._rng.random() < chance else set()

    def _start(self, plan: AgentPlan, disk: Disk | None = None) -> None:
        if (earlier := self._hosts.get(plan.name)) is not None and earlier.is_alive:
            earlier.crash(resets_links=True)
        if disk is None or disk.is_lost:
            disk = Disk(MemoryLedger(self._rng.randrange(1, 2**64)))
            self._disks.append(disk)
        seeds = [f"{other.name}:7420" for other in self._plans[:2] if other is not plan]
        seed = self._rng.getrandbits(64)
        self._hosts[plan.name] = self._new_host(plan, disk, seeds, seed)

    def _new_host(self, plan: AgentPlan, disk: Disk, seeds: Sequence[str], seed: int) -> Host:
        return Host(plan, self._world, self._network, disk, self._quirks, self, seeds, seed)

    def _call(self) -> None:
        self._user.call()
        if not self._user.is_sealed:
            self._clock.call_at(self._clock.now + CALL_EVERY_S, self._call)

    def _note(self, what: str, lasts_s: float = 0.0, end: Callable[[], None] = lambda: None) -> None:
        self.story.append(f"{self._clock.now:7.3f} s: {what}" + (f", for {lasts_s:.1f} s" if lasts_s else ""))
        self._clock.call_at(self._clock.now + lasts_s, end)
        self._calm_at = max(self._calm_at, self._clock.now + lasts_s)

    def _strike(self) -> None:
        rng = self._rng
        if hosts := [host for host in self.hosts() if not host.node.leaving]:
            keeper = self._user.keeper_host()
            host = keeper if keeper in hosts and rng.random() < 0.5 else rng.choice(hosts)
            faults = [self._crash, self._crash, self._freeze, self._partition, self._block_one_way, self._reset_link]
            faults += [self._slow_down, self._leave, self._fill_disk, self._lose_machine, self._steer]
            rng.choice(faults)(host, rng.uniform(0.2, LONGEST_FAULT_S))

    def _crash(self, host: Host, lasts_s: float) -> None:
        host.crash(resets_links=self._rng.random() < 0.7)
        self._note(f"{host.plan.name} crashes", lasts_s, lambda: self._start(host.plan, host.disk))

    def _lose_machine(self, host: Host, lasts_s: float) -> None:
        """The promise covers the loss of a disk whose acknowledged entries had time to reach another."""
        others = [disk for disk in self._disks if disk is not host.disk]
        shown = self._promises.shown.items()
        if not self._spec.at_most_once and all(self._promises.holders({log: n}, others) for log, n in shown):
            host.crash(resets_links=self._rng.random() < 0.5)
            host.disk.is_lost = True
            self._note(f"{host.plan.name} is lost with its disk", lasts_s, lambda: self._start(host.plan))

    def _leave(self, host: Host, lasts_s: float) -> None:
        host.declined_at = self._clock.now
        host.post(0.0, host.node.leave, self._rng.choice([0.0, 0.5, 30.0]))
        self._note(f"{host.plan.name} leaves", lasts_s, lambda: self._start(host.plan, host.disk))

    def _freeze(self, host: Host, lasts_s: float) -> None:
        host.freeze()
        self._note(f"{host.plan.name} freezes", lasts_s, host.thaw)

    def _fill_disk(self, host: Host, lasts_s: float) -> None:
        host.fill_disk()
        self._note(f"{host.plan.name} has a full disk", lasts_s, host.free_disk)

    def _partition(self, host: Host, lasts_s: float) -> None:
        side = [plan.name for plan in self._plans if plan is host.plan or self._rng.random() < 0.3]
        pairs = list(product(side, [plan.name for plan in self._plans if plan.name not in side]))
        self._block(f"{', '.join(side)} are cut off", pairs + [(b, a) for a, b in pairs], 3 * lasts_s)

    def _block_one_way(self, host: Host, lasts_s: float) -> None:
        pair = (host.plan.name, self._rng.choice([plan.name for plan in self._plans if plan is not host.plan]))
        sender, receiver = self._rng.choice([pair, pair[::-1]])
        self._block(f"nothing gets from {sender} to {receiver}", [(sender, receiver)], lasts_s)

    def _block(self, what: str, paths: list[tuple[str, str]], lasts_s: float) -> None:
        def unblock() -> None:
            for path in paths:
                self._network.unblock(*path)

        for path in paths:
            self._network.block(*path)
        self._note(what, lasts_s, unblock)

    def _reset_link(self, host: Host, lasts_s: float) -> None:
        for end in [end for end in host.links.values() if self._rng.random() < 0.7]:
            self._network.reset(end)
            self._note(f"the link from {host.plan.name} to {end.other.machine.plan.name} breaks")

    def _slow_down(self, host: Host, lasts_s: float) -> None:
        lane, delays = (host.plan.name, self._rng.random() < 0.5), self._network.extra_delay_s
        delays[lane] = self._rng.uniform(0.1, 4)
        what = f"{host.plan.name}'s {'bulk' if lane[1] else 'control'} lanes are {delays[lane]:.1f} s slower"
        self._note(what, lasts_s, lambda: delays.update({lane: 0.0}))

    def _steer(self, host: Host, lasts_s: float) -> None:
        self._user.cancel_some()
        # A retry asks for second starts, which the check for at-most-once could not tell from others.
        if self._spec.at_most_once:
            self._note("the user cancels some tasks")
        else:
            self._note("the user cancels some tasks, and retries", lasts_s / 5, self._user.retry)

    def _unsettled(self) -> str:
        keepers = [(host, keeper) for host in self.hosts() if (keeper := host.node.keeper(BAG))]
        if len(keepers) != 1:
            return f"{len(keepers)} keepers"
        host, keeper = keepers[0]
        if keeper.replica.state.active or keeper.safe_state.version != keeper.replica.state.version:
            return f"tasks {list(keeper.safe_state.unfinished)} are unfinished at {host.plan.name}"
        if busy := [host.plan.name for host in self.hosts() if host.node.busy or host.node.shares()]:
            return f"{busy} still hold tasks"
        try:
            self._promises.check_end(keeper.safe_state, host, self.hosts(), self._disks)
        except Violation as violation:
            return str(violation)
        return ""

    def _has_settled(self) -> bool:
        return self._clock.now > self._calm_at and not self._unsettled()

    def _check_outcome(self) -> None:
        host = self._user.keeper_host()
        assert host is not None
        state = host.node.replicas[BAG].state
        require(state.total >= self._user.acknowledged, "an acknowledged task was lost")
        require(state.total == len(self._tasks) or state.abandoned, "the bag ended without all its tasks")
        blamed = self._blamed(host)
        for task in range(1, state.total + 1):
            self._check_task(state, task, task in blamed)
        self._check_writers(state)
        if not self.story:
            require(
                len(self._world.executions) == len(self._tasks), "without faults, a task did not start exactly once"
            )

    def _check_writers(self, state: BagState) -> None:
        # A retry does not wait for a short task that was cancelled on an agent out of reach.
        self._promises.check_one_writer(exempt=self._user.cancelled, outsiders=self._world.outsiders)
        if len(self.story) == 1 and not self._world.outsiders:
            self._promises.check_last_writer(state.succeeded)

    def _blamed(self, host: Host) -> set[int]:
        blamed: set[int] = set()
        seen: Version = {}
        while entries := host.disk.ledger.read_entries(BAG, seen):
            for entry in entries:
                seen[keepership_of(entry.head.stamp)] = entry.head.stamp.number
                blamed |= {r.task for r in Body.FromString(entry.body).results if r.error in self.BLAMES}
        return blamed

    def _check_task(self, state: BagState, task: int, is_blamed: bool) -> None:
        starts, quirks = self._promises.starts[task], self._quirks
        if task in quirks.deadly:
            require(task not in state.succeeded, f"task {task} succeeded although it kills its agent")
            deaths = sum("killed by its task" in line for line in self.story)
            require(deaths <= 4 or deaths < len(self.story), f"task {task} killed {deaths} agents")
        elif task in state.cancelled:
            require(task in self._user.cancelled, f"task {task} was cancelled unasked")
        elif task in state.succeeded:
            require(task not in quirks.failing, f"task {task} succeeded although it fails")
        elif task in state.marks["failed"]:
            is_unlucky = is_blamed and len(self.story) >= 3
            require((task in quirks.failing and starts) or is_unlucky, f"task {task} failed for no reason")
        else:
            require(self._spec.at_most_once and self.story, f"task {task} was lost")
