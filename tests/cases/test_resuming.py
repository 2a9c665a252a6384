"""How soon work resumes on a LAN after an agent dies, in virtual time."""

import random

import pytest

from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.faults.host import Disk, Host, Quirks
from bagflow_agent.sim.faults.network import FaultyNetwork
from bagflow_agent.sim.faults.user import CALL_EVERY_S, User
from bagflow_agent.sim.ledger import MemoryLedger
from bagflow_agent.sim.machine import World
from bagflow_agent.sim.scenario import AgentPlan, TaskPlan
from bagflow_agent.sim.simulation import BAG
from bagflow_agent.tables import RttMatrix
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED
from bagflow_proto.v1.bag_pb2 import BagSpec, Command

TASKS = 40


class Lan:
    """Four agents in the middle of a bag of one-second tasks."""

    def __init__(self, seed):
        rng, self.clock = random.Random(seed), Clock()
        network = FaultyNetwork(RttMatrix(["lab"], {"lab": {"lab": 0.5}}), self.clock, rng)
        tasks = [TaskPlan(str(number), 1.0) for number in range(TASKS)]
        self.world = World(self.clock, network, OVERLAY_KIND_DECENTRALIZED, tasks, lambda *_: None)
        self._hosts = []
        for number in range(4):
            plan, disk = AgentPlan(f"a{number}", "lab", 1, 1.0), Disk(MemoryLedger(number + 1))
            self._hosts.append(Host(plan, self.world, network, disk, Quirks(), self, ["a0:7420"], rng.getrandbits(64)))
        self.user = User(BagSpec(id=BAG, command=Command(words=[b"simulated"])), TASKS, rng, self.hosts)
        self.clock.run(3)
        while not self.user.is_sealed:
            self.user.call()
            self.clock.run(self.clock.now + CALL_EVERY_S)
        self.clock.run(self.clock.now + rng.uniform(1, 4))

    def hosts(self):
        return [host for host in self._hosts if host.is_alive]

    def used_disk(self, host, effect):
        pass

    def stepped(self, host):
        pass

    def succeeded(self):
        host = self.user.keeper_host()
        return len(host.node.keeper(BAG).safe_state.succeeded) if host else 0


@pytest.mark.parametrize("resets_links", [True, False], ids=["killed", "silent"])
@pytest.mark.parametrize("is_keeper", [True, False], ids=["keeper", "other"])
def test_results_flow_and_its_own_tasks_restart_within_15_s(is_keeper, resets_links):
    for seed in range(2):
        lan = Lan(seed)
        keeper, died_at, before = lan.user.keeper_host(), lan.clock.now, lan.succeeded()
        victim = next(host for host in lan.hosts() if (host is keeper) == is_keeper)
        victim.crash(resets_links)
        lan.clock.run(died_at + 15)
        assert lan.succeeded() > before + 3
        lan.clock.run(died_at + 40)
        assert lan.succeeded() == TASKS
        interrupted = {run.task for run in lan.world.executions if run.finished_at is None}
        restarted_at = max(run.started_at for run in lan.world.executions if run.task in interrupted)
        assert 0 < restarted_at - died_at < 15
