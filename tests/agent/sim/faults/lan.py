"""A few simulated agents on one network in the middle of a bag, for stories with one fault."""

import itertools
import random
from collections import Counter

from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.faults.host import Disk, Host, Quirks
from bagflow_agent.sim.faults.network import FaultyNetwork
from bagflow_agent.sim.faults.promises import Promises
from bagflow_agent.sim.faults.user import CALL_EVERY_S, User
from bagflow_agent.sim.ledger import MemoryLedger
from bagflow_agent.sim.machine import World
from bagflow_agent.sim.scenario import AgentPlan, TaskPlan
from bagflow_agent.sim.simulation import BAG
from bagflow_common.tables import RttMatrix
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED
from bagflow_proto.v1.bag_pb2 import BagSpec, Body, Command


class Lan:
    def __init__(self, durations_s, agents=3, slots=1, seed=0, quirks=None, **spec):
        self.rng, self.clock = random.Random(seed), Clock()
        self.network = FaultyNetwork(RttMatrix(["lab"], {"lab": {"lab": 0.5}}), self.clock, self.rng)
        tasks = [TaskPlan(str(number), seconds) for number, seconds in enumerate(durations_s)]
        self.world = World(self.clock, self.network, OVERLAY_KIND_DECENTRALIZED, tasks, lambda *_: None)
        self._hosts, self._quirks = [], quirks or Quirks()
        for number in range(agents):
            self.start(AgentPlan(f"a{number}", "lab", slots, 1.0), Disk(MemoryLedger(number + 1)))
        self.user = User(
            BagSpec(id=BAG, command=Command(words=[b"simulated"]), **spec), len(tasks), self.rng, self.hosts
        )
        self.run_for(3)
        while not self.user.is_sealed:
            self.user.call()
            self.run_for(CALL_EVERY_S)

    def start(self, plan, disk):
        seed = self.rng.getrandbits(64)
        self._hosts.append(Host(plan, self.world, self.network, disk, self._quirks, self, ["a0:7420"], seed))

    def hosts(self):
        return [host for host in self._hosts if host.is_alive]

    def used_disk(self, host, effect):
        pass

    def stepped(self, host):
        pass

    def run_for(self, seconds):
        self.clock.run(self.clock.now + seconds)

    def finish(self, within_s):
        """Checks that every task succeeds, with one writer at a time and the last one whole."""
        deadline = self.clock.now + within_s
        while self.succeeded() < len(self.world.tasks):
            assert self.clock.now < deadline
            self.run_for(1)
        promises = Promises(self.world.executions, at_most_once=False)
        promises.check_one_writer(exempt=self.user.cancelled, outsiders=self.world.outsiders)
        promises.check_last_writer(range(1, len(self.world.tasks) + 1))

    def victim(self, is_keeper):
        keeper = self.user.keeper_host()
        return next(host for host in self.hosts() if (host is keeper) == is_keeper)

    def cut_off(self, victim, seconds=None, along_with=()):
        """Returns the function that heals the network."""

        def heal():
            for path in paths:
                self.network.unblock(*path)

        names, side = [host.plan.name for host in self.hosts()], {host.plan.name for host in (victim, *along_with)}
        paths = [(a, b) for a, b in itertools.permutations(names, 2) if (a in side) != (b in side)]
        for path in paths:
            self.network.block(*path)
        if seconds is not None:
            self.clock.call_at(self.clock.now + seconds, heal)
        return heal

    def freeze(self, victim, seconds):
        victim.freeze()
        self.clock.call_at(self.clock.now + seconds, victim.thaw)

    def succeeded(self):
        keepers = [keeper for host in self.hosts() if not host.is_frozen and (keeper := host.node.keeper(BAG))]
        return max((len(keeper.safe_state.succeeded) for keeper in keepers), default=0)

    def starts(self):
        return Counter(run.task for run in self.world.executions)

    def start_times(self):
        return sorted(run.started_at for run in self.world.executions)

    def entries(self):
        ledger, seen, entries = self.user.keeper_host().disk.ledger, {}, []
        while more := ledger.read_entries(BAG, seen):
            entries += more
            seen |= {(entry.head.stamp.term, entry.head.stamp.keeper): entry.head.stamp.number for entry in more}
        return entries

    def results(self):
        return [result for entry in self.entries() for result in Body.FromString(entry.body).results]
