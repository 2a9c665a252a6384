"""What it costs, in the simulator, to lose a tenth of 64 agents half-way through a bag.

    python benchmarks/recovery_at_scale.py [--seeds 3]

The lost capacity alone stretches the second half of an undisturbed run. Whatever the run takes beyond
that is the cost of recovery. Exits 1 if that is ever more than one lease.
"""

import argparse
import random
import sys

from bagflow_agent.core.timing import LEASE_S
from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.faults.host import Disk, Host, Quirks
from bagflow_agent.sim.faults.network import FaultyNetwork
from bagflow_agent.sim.faults.user import CALL_EVERY_S, User
from bagflow_agent.sim.ledger import MemoryLedger
from bagflow_agent.sim.machine import World
from bagflow_agent.sim.scenario import AgentPlan, TaskPlan, example
from bagflow_agent.sim.simulation import BAG
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED
from bagflow_proto.v1.bag_pb2 import BagSpec, Command

AGENTS, SLOTS, LOST = 64, 4, 6
TASKS = 15_000
FORMING_S = 15.0


class Run:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        matrix, self.clock = example().matrix, Clock()
        network = FaultyNetwork(matrix, self.clock, random.Random(seed))
        tasks = [TaskPlan(str(number), rng.uniform(0.5, 1.5)) for number in range(TASKS)]
        world = World(self.clock, network, OVERLAY_KIND_DECENTRALIZED, tasks, lambda *_: None)
        self.all = []
        for number in range(AGENTS):
            plan, disk = AgentPlan(f"a{number}", rng.choice(matrix.sites), SLOTS, 1.0), Disk(MemoryLedger(number + 1))
            self.all.append(Host(plan, world, network, disk, Quirks(), self, ["a0:7420"], rng.getrandbits(64)))
        self.user = User(BagSpec(id=BAG, command=Command(words=[b"simulated"])), TASKS, rng, self.hosts)
        self.ended_at = None

    def hosts(self):
        return [host for host in self.all if host.is_alive]

    def used_disk(self, host, effect):
        pass

    def stepped(self, host):
        if (keeper := host.node.keeper(BAG)) and len(keeper.safe_state.succeeded) == TASKS:
            self.ended_at = self.ended_at or self.clock.now

    def lose_agents(self, with_keeper):
        keeper = self.user.keeper_host()
        others = self.rng.sample([host for host in self.all if host is not keeper], LOST - with_keeper)
        for host in others + [keeper] * with_keeper:
            host.crash(resets_links=False)

    def makespan_s(self):
        self.clock.run(FORMING_S)
        while self.ended_at is None:
            self.user.call()
            self.clock.run(self.clock.now + CALL_EVERY_S)
        return self.ended_at - FORMING_S


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    costs_s = []
    for seed in range(1, parser.parse_args().seeds + 1):
        calm_s = Run(seed).makespan_s()
        explained_s = calm_s / 2 + calm_s / 2 * AGENTS / (AGENTS - LOST)
        for with_keeper in (False, True):
            run = Run(seed)
            run.clock.call_at(FORMING_S + calm_s / 2, run.lose_agents, with_keeper)
            costs_s.append(run.makespan_s() - explained_s)
            who = "the keeper among them" if with_keeper else "the keeper spared"
            print(f"seed {seed}, {who}: {calm_s:.1f} s undisturbed, {costs_s[-1]:+.1f} s beyond the lost capacity")
    print(f"worst: {max(costs_s):+.1f} s (target: at most one lease, {LEASE_S:g} s)")
    return int(max(costs_s) > LEASE_S)


if __name__ == "__main__":
    sys.exit(main())
