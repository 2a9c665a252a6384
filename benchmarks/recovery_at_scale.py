"""What it costs, in the simulator, to lose a tenth of 64 agents half-way through a bag.

    python benchmarks/recovery_at_scale.py [--seeds 3]

The lost capacity alone stretches the second half of an undisturbed run. Whatever the run takes beyond
that is the cost of recovery. Exits 1 if that is ever more than one lease.
"""

import argparse
import math
import random
import sys

from bagflow_agent.core.shared.timing import LEASE_S
from bagflow_agent.sim.faults.machines.machine import FaultyMesh, MeshObserver
from bagflow_agent.sim.faults.plans import SimulatedBag
from bagflow_agent.sim.faults.users.client import SimulatedClient
from bagflow_agent.sim.scenario import AgentPlan, TaskPlan, example
from bagflow_agent.sim.simulation import BAG
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED
from bagflow_proto.v1.bag_pb2 import BagSpec, Command

AGENTS, SLOTS, LOST = 64, 4, 6
TASKS = 15_000
FORMING_S = 15.0


class RecoveryRun(MeshObserver):
    """One bag on the mesh, timed until its keeper shows that every task has succeeded."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        matrix = example().matrix
        tasks = [TaskPlan(str(number), rng.uniform(0.5, 1.5)) for number in range(TASKS)]
        bag = SimulatedBag(BagSpec(id=BAG, command=Command(words=[b"simulated"])), tasks, submit_at_s=FORMING_S)
        self.mesh = FaultyMesh(matrix, OVERLAY_KIND_DECENTRALIZED, [bag], seed, self)
        self.clock, self.ended_at = self.mesh.clock, None
        for number in range(AGENTS):
            self.mesh.start(AgentPlan(f"a{number}", rng.choice(matrix.sites), SLOTS, 1.0))
        SimulatedClient(self.mesh, bag)

    def stepped(self, machine):
        if (keeper := machine.node.keeper(BAG)) and len(keeper.safe_state.succeeded) == TASKS:
            self.ended_at = self.clock.now

    def lose_agents(self, with_keeper):
        (keeper,) = (machine for machine in self.mesh.living() if machine.node.keeper(BAG))
        others = self.rng.sample([other for other in self.mesh.living() if other is not keeper], LOST - with_keeper)
        for machine in others + [keeper] * with_keeper:
            machine.crash(resets_links=False)

    def makespan_s(self):
        self.clock.run(math.inf, lambda: self.ended_at is not None)
        return self.ended_at - FORMING_S


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    costs_s = []
    for seed in range(1, parser.parse_args().seeds + 1):
        calm_s = RecoveryRun(seed).makespan_s()
        explained_s = calm_s / 2 + calm_s / 2 * AGENTS / (AGENTS - LOST)
        for with_keeper in (False, True):
            run = RecoveryRun(seed)
            run.clock.call_at(FORMING_S + calm_s / 2, run.lose_agents, with_keeper)
            costs_s.append(run.makespan_s() - explained_s)
            who = "the keeper among them" if with_keeper else "the keeper spared"
            print(f"seed {seed}, {who}: {calm_s:.1f} s undisturbed, {costs_s[-1]:+.1f} s beyond the lost capacity")
    print(f"worst: {max(costs_s):+.1f} s (target: at most one lease, {LEASE_S:g} s)")
    return int(max(costs_s) > LEASE_S)


if __name__ == "__main__":
    sys.exit(main())
