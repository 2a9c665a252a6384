"""A few simulated agents on one network in the middle of a bag, for stories with one fault."""

import itertools
from collections import Counter

import pytest

from bagflow_agent.sim.faults.machines.machine import FaultyMesh, MeshObserver
from bagflow_agent.sim.faults.plans import SimulatedBag
from bagflow_agent.sim.faults.promises import BagPromises
from bagflow_agent.sim.faults.users.client import SimulatedClient
from bagflow_agent.sim.scenario import AgentPlan, TaskPlan
from bagflow_agent.sim.simulation import BAG
from bagflow_common.tables import RttMatrix
from bagflow_proto.limits import MIB
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED
from bagflow_proto.v1.bag_pb2 import BagSpec, Body, Command


class Lan:
    """It is made once the bag has been submitted and its first tasks have started."""

    def __init__(self, durations_s, agents=3, slots=1, seed=0, with_output=(), settle_s=1, **spec):
        tasks = [TaskPlan(str(number), seconds) for number, seconds in enumerate(durations_s)]
        spec = BagSpec(id=BAG, command=Command(words=[b"simulated"]), **spec)
        self.bag = SimulatedBag(spec, tasks, output_bytes=dict.fromkeys(with_output, MIB), submit_at_s=3)
        matrix = RttMatrix(["lab"], {"lab": {"lab": 0.5}})
        self.mesh = FaultyMesh(matrix, OVERLAY_KIND_DECENTRALIZED, [self.bag], seed, MeshObserver())
        self.clock, self.world, self.machines = self.mesh.clock, self.mesh.world, self.mesh.living
        for number in range(agents):
            self.mesh.start(AgentPlan(f"a{number}", "lab", slots, 1.0))
        client = SimulatedClient(self.mesh, self.bag)
        self.clock.run(60, lambda: self.bag.record.is_sealed)
        client.die(closes_connection=True)  # a wholly submitted bag needs no client
        self.run_for(settle_s)

    def run_for(self, seconds):
        self.clock.run(self.clock.now + seconds)

    def finish(self, within_s):
        """Checks that every task succeeds, with one writer at a time and the last one whole."""
        deadline = self.clock.now + within_s
        while self.succeeded() < len(self.bag.tasks):
            assert self.clock.now < deadline
            self.run_for(1)
        promises = BagPromises(self.mesh, self.bag)
        promises.check_one_writer()
        promises.check_last_writer(range(1, len(self.bag.tasks) + 1))

    def keeper(self):
        """The machine of the newest keeper that is awake."""
        keepers = [machine for machine in self.machines() if not machine.is_frozen and machine.node.keeper(BAG)]
        return max(keepers, key=lambda machine: machine.node.keeper(BAG).keepership, default=None)

    def victim(self, is_keeper):
        return next(machine for machine in self.machines() if (machine is self.keeper()) == is_keeper)

    def cut_off(self, victim, seconds=None, along_with=()):
        """Returns the function that heals the network."""

        def heal():
            for path in paths:
                self.mesh.network.unblock(*path)

        side = {machine.plan.name for machine in (victim, *along_with)}
        paths = [(a, b) for a, b in itertools.permutations(self.mesh.machines, 2) if (a in side) != (b in side)]
        for path in paths:
            self.mesh.network.block(*path)
        if seconds is not None:
            self.clock.call_at(self.clock.now + seconds, heal)
        return heal

    def freeze(self, victim, seconds):
        victim.freeze()
        self.clock.call_at(self.clock.now + seconds, victim.thaw)

    def succeeded(self):
        keepers = [machine.node.keeper(BAG) for machine in self.machines() if not machine.is_frozen]
        return max((len(keeper.safe_state.succeeded) for keeper in keepers if keeper), default=0)

    def starts(self):
        return Counter(run.task for run in self.world.executions)

    def start_times(self):
        return sorted(run.started_at for run in self.world.executions)

    def entries(self):
        return self.keeper().disk.ledger.entries(BAG)

    def results(self):
        return [result for entry in self.entries() for result in Body.FromString(entry.body).results]


who = pytest.mark.parametrize("is_keeper", [True, False], ids=["keeper", "copy"])
how = pytest.mark.parametrize("silence", [Lan.freeze, Lan.cut_off], ids=["frozen", "cut off"])
