"""A trial whose bag has ranks. Rival bags, kept by other agents, want the same slots for as long as it lasts."""

from collections.abc import Sequence

from bagflow_agent.core.gangs import leader
from bagflow_agent.core.keeping.keeper import CLIENT_LEASE_S, KILLED_ITS_AGENTS
from bagflow_agent.core.leases.patience import patience_s
from bagflow_agent.core.log.state import BagState
from bagflow_agent.sim.faults.host import Disk, Host
from bagflow_agent.sim.faults.promises import require
from bagflow_agent.sim.faults.ranks import Meetings, RankHost
from bagflow_agent.sim.faults.trial import SUBMIT_AT_S, Trial
from bagflow_agent.sim.faults.user import CALL_EVERY_S
from bagflow_agent.sim.scenario import AgentPlan
from bagflow_agent.sim.simulation import BAG
from bagflow_common.errors import OutOfOrder, Refused
from bagflow_common.needs import RANK_PATTERNS, RANKS_FEATURE
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Ranks, Task
from bagflow_proto.v1.client_pb2 import Append

# A few round trips between the farthest sites.
TOGETHER_S = 1.0
# A dead coordinator's last order may be held up by a slow link, and running ranks wait for one that may be frozen.
FORSAKEN_S = patience_s(age_s=60.0, ended_s=0.0) + 5.0


class RankTrial(Trial):
    MOST_TASKS = 8
    BLAMES = (KILLED_ITS_AGENTS, leader.KILLED_ITS_AGENTS)

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        rng = self._rng
        self._slots = sum(plan.slots for plan in self._plans)
        self._give_ranks(self._spec, rng.choice([self._slots, rng.randint(1, self._slots)]))
        self._meetings = Meetings(self._clock, rng, self._tasks, self._quirks, self._world.executions)
        self._rivals = [BagSpec(id=f"rival{n}", command=Command(words=[b"rival"])) for n in range(rng.randint(0, 2))]
        for rival in self._rivals:
            if rng.random() < 0.7:
                self._give_ranks(rival, rng.randint(1, self._slots))
        self._rivals_are_over = False
        self._clock.call_at(SUBMIT_AT_S - rng.random(), self._feed_rivals)

    def stepped(self, host: Host) -> None:
        super().stepped(host)
        assert isinstance(host, RankHost)
        require(len(host.ranks) <= host.plan.slots, "an agent ran more ranks than it has slots")
        if self._clock.now > self._calm_at + FORSAKEN_S:
            living = {other.id for other in self.hosts()}
            require(living.issuperset(host.node.reserved_by()), "a dead coordinator left a reservation")

    def _give_ranks(self, spec: BagSpec, count: int) -> None:
        spec.ranks.CopyFrom(Ranks(count=count, pattern=self._rng.choice(RANK_PATTERNS)))
        spec.features.append(RANKS_FEATURE)

    def _new_host(self, plan: AgentPlan, disk: Disk, seeds: Sequence[str], seed: int) -> Host:
        host = RankHost(plan, self._world, self._network, disk, self._quirks, self, seeds, seed)
        host.attend(self._meetings)
        return host

    def _feed_rivals(self) -> None:
        hosts = self.hosts()
        for rival in self._rivals if hosts else ():
            keepers = [host for host in hosts if host.node.keeper(rival.id)]
            if self._rivals_are_over:
                for host in hosts:
                    if rival.id in host.node.shares() or rival.id in host.node.replicas:
                        host.post(0.0, host.node.forget, rival.id)
            elif keepers or not any(rival.id in host.node.replicas for host in hosts):
                host = self._rng.choice(keepers or hosts)
                host.post(0.0, self._top_up, host, rival)
        self._clock.call_at(self._clock.now + CALL_EVERY_S, self._feed_rivals)

    def _top_up(self, host: Host, rival: BagSpec, now: float) -> None:
        try:
            keeper = host.node.create(rival, now)
            keeper.touch(CLIENT_LEASE_S, now)
            state = keeper.replica.state
            total = max(state.total, len(state.finished) + 2 * self._slots)
            keeper.append(Append(tasks=[Task(number=n) for n in range(state.total + 1, total + 1)], total=total), now)
        except (OutOfOrder, Refused):
            return

    def _unsettled(self) -> str:
        keepers = [keeper for host in self.hosts() if (keeper := host.node.keeper(BAG))]
        self._rivals_are_over |= len(keepers) == 1 and not keepers[0].replica.state.active
        return super()._unsettled()

    def _check_writers(self, state: BagState) -> None:
        """Simulated ranks are never paused, so there is nothing to check."""

    def _check_outcome(self) -> None:
        super()._check_outcome()
        for meeting in self._meetings.all.values():
            require(not meeting.alive, "a rank outlived its task")
            if not self.story and meeting.start.spec.id == BAG:
                is_whole = len(meeting.arrived) == meeting.size and meeting.last_at - meeting.first_at < TOGETHER_S
                require(is_whole, "without faults, a task's ranks did not start together")
