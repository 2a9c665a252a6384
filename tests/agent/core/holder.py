"""One agent's workload, with a keeper that the test plays. Every step checks the invariants."""

import random
from types import SimpleNamespace

from pyroaring import BitMap

from bagflow_agent.core.effects import Ran, Send, Start
from bagflow_agent.core.lifecycle.stories import Stories
from bagflow_agent.core.locality.adverts import Adverts
from bagflow_agent.core.routing.routes import Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.outbox import Outbox
from bagflow_agent.core.shared.tuning import DEFAULT_TUNING
from bagflow_agent.core.workload.workload import Workload
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Command, Directory, Ranks, Result, Task
from bagflow_proto.v1.peer_pb2 import Assurance, Beacon, PermitReply, Progress

BAG, ME, PEER = "bag", 1, 2


def tasks(*numbers):
    return pack(BitMap(numbers))


class ScriptedKeeper:
    has_blocked_children = False

    def __init__(self):
        self.to_release, self.reports, self.requests = [], [], []

    @property
    def waiting_count(self):
        return len(self.to_release)

    def release(self, queued):
        released, self.to_release = self.to_release, []
        return released

    def can_release(self, queued):
        return bool(self.to_release)

    def receive_report(self, report):
        self.reports.append(report)

    def receive_permit_request(self, path_back, request):
        self.requests.append(request)


class Holder:
    def __init__(self, slots=1, ranks=0, is_shared=False, memory_bytes=0, **options):
        me = AgentInfo(id=ME, name="a", slots=slots, memory_bytes=memory_bytes, speed=1.0, features=["ranks"])
        kind = Directory.KIND_SUBMITTERS if is_shared else Directory.KIND_PRIVATE
        self.spec = BagSpec(id=BAG, command=Command(words=[b"x"], directory=Directory(kind=kind)), **options)
        if ranks:
            self.spec.ranks.CopyFrom(Ranks(count=ranks, pattern="none"))
        overlay = SimpleNamespace(known_count=0, neighbours={}, revision=0)
        self.context = Context(me, overlay, Outbox(ME, DEFAULT_TUNING), random.Random(1), 0.0, stories=Stories())
        self.context.outbox.links[PEER] = AgentInfo(id=PEER, name="b")
        self.keeper = ScriptedKeeper()
        self._routes = Routes(self.context, ())
        self.workload = Workload(self.context, self._routes, {BAG: self.keeper}, Adverts(overlay, self.context.outbox))
        self.effects = []
        self.beacon()
        self.holding = self.workload.holdings[BAG]

    def step(self, after_s=0.0):
        self.context.now += after_s
        workload = self.workload
        # A gang on one agent writes to itself, and each letter takes a step.
        for _ in range(8 if self.spec.HasField("ranks") else 1):
            workload.report()
            workload.step()
            workload.announce_starts()
            self.effects += self.context.outbox.drain()
            workload.check_invariants()

    def beacon(self, after_s=0.0, **progress):
        self.context.now += after_s
        progress = Progress(spec=self.spec, **{"assurance": Assurance(sent_s=self.context.now)} | progress)
        self._routes.announce(Beacon(bag=BAG, keeper=ME, term=1, progress=progress))
        self.workload.heard(self._routes.catalogue[BAG])
        self.step()

    def release(self, *numbers, **fields):
        self.keeper.to_release = [Task(number=number, **fields) for number in numbers]
        self.step()

    def permit(self, *numbers, issue=1):
        self.workload.permitted(PermitReply(ticket=self.keeper.requests[-1].ticket, tasks=tasks(*numbers), issue=issue))
        self.step()

    def end(self, start, state=TASK_STATE_SUCCEEDED, seconds=1.0, **news):
        """With no state, the run ends without a result."""
        results = [Result(task=task.number, state=state, seconds=seconds) for task in start.tasks if state]
        self.workload.ran(Ran(start.run, results, **news))
        self.step()

    def take(self, kind=Start):
        """The effects of one kind that have not been taken yet."""
        taken = [effect for effect in self.effects if isinstance(effect, kind)]
        self.effects = [effect for effect in self.effects if not isinstance(effect, kind)]
        return taken

    def frames(self):
        return [send.frame for send in self.take(Send)]

    def claims(self, **progress):
        """The tasks that the answer to one more beacon claims with a lease, and without."""
        self.step(0.2)
        self.keeper.reports, earlier = [], self.keeper.reports
        self.beacon(1.0, **progress)
        self.step(0.2)
        reports, self.keeper.reports = self.keeper.reports, earlier + self.keeper.reports
        return tuple([n for it in reports for n in unpack(getattr(it, kind))] for kind in ("claimed", "reissued"))

    def results(self):
        self.step(1.0)
        return [result for report in self.keeper.reports for result in report.results]

    def state(self, task):
        return " and ".join(sorted(self.holding.states.of(task))) or "absent"
