"""Simulated agents on one network with many small bags, for stories that count what those cost."""

import itertools
from collections import Counter

from bagflow_agent.core.effects import Store
from bagflow_agent.sim.faults.machines.machine import FaultyMesh, MeshObserver
from bagflow_agent.sim.faults.plans import SimulatedBag
from bagflow_agent.sim.scenario import AgentPlan, TaskPlan
from bagflow_common.tables import RttMatrix
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Seal, Task
from bagflow_proto.v1.client_pb2 import Append


class Crowd(MeshObserver):
    def __init__(self, agents=3, slots=1, **plan):
        self.entries_written = Counter()  # by agent
        matrix = RttMatrix(["lab"], {"lab": {"lab": 0.5}})
        self.mesh = FaultyMesh(matrix, OVERLAY_KIND_DECENTRALIZED, [], 0, self)
        self.mesh.world.steps_per_check = 50  # a check visits every bag
        self.clock = self.mesh.clock
        for number in range(agents):
            self.start(f"a{number}", slots, **plan)
        self.run_for(3)

    def used_disk(self, machine, effect):
        if isinstance(effect, Store):
            self.entries_written[machine.plan.name] += len(effect.entries)

    def __getitem__(self, name):
        return self.mesh.machines[name]

    def start(self, name, slots=1, **plan):
        return self.mesh.start(AgentPlan(name, "lab", slots, 1.0, **plan))

    def restart(self, *names):
        for name in names:
            self[name].crash(resets_links=True)
        for name in names:
            self.mesh.start(self[name].plan, self[name].disk)

    def split(self, *side):
        """Returns the function that heals the network."""
        paths = [(a, b) for a, b in itertools.permutations(self.mesh.machines, 2) if (a in side) != (b in side)]
        for path in paths:
            self.mesh.network.block(*path)
        return lambda: [self.mesh.network.unblock(*path) for path in paths]

    def run_for(self, seconds):
        self.clock.run(self.clock.now + seconds)

    def submit(self, count=1, durations_s=(0.002,), at="a0", unfit_agents=(), **spec):
        """Returns the bags' ids."""
        bags = [f"bag{len(self.mesh.bags) + number}" for number in range(count)]
        for bag in bags:
            tasks = self.mesh.world.tasks[bag] = [TaskPlan(str(at), seconds) for at, seconds in enumerate(durations_s)]
            described = BagSpec(id=bag, command=Command(words=[b"simulated"]), **spec)
            self.mesh.bags[bag] = SimulatedBag(described, tasks, unfit_agents=unfit_agents)
            self[at].post(0.0, self._create, self[at].node, described, len(tasks))
        return bags

    def _create(self, node, spec, total, now):
        tasks = [Task(number=number) for number in range(1, total + 1)]
        node.create(spec, now).append(Append(tasks=tasks, total=total, seal=Seal()), now)

    def cost_of(self, seconds):
        """The frames that are sent and the entries that are written in that time."""
        frames, entries = self.mesh.network.messages, self.entries_written.total()
        self.run_for(seconds)
        return self.mesh.network.messages - frames, self.entries_written.total() - entries

    def holders(self, bag):
        return [machine.plan.name for machine in self.mesh.living() if machine.disk.ledger.entries(bag)]

    def keepers(self, bag):
        return [keeper for machine in self.mesh.living() if (keeper := machine.node.keeper(bag))]

    def starts(self):
        return Counter((run.bag, run.task) for run in self.mesh.world.executions)

    def have_succeeded(self, bags):
        states = ([it.node.replicas[bag].state for it in self.mesh.living() if bag in it.node.replicas] for bag in bags)
        return all(any(len(state.succeeded) == state.total > 0 for state in each) for each in states)
