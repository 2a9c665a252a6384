"""What a holder knows of one bag from its keeper's beacons."""

from pyroaring import BitMap

from bagflow_agent.core.holding.leases import HeldLeases
from bagflow_agent.core.routing.routes import Route
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.peer_pb2 import Progress

CUT_OFF = (
    "is cut off from most of the mesh, which may be running the same tasks in the same directory; "
    "if the other agents are gone for good, `bagflow retry` goes on without them"
)


class BagView:
    """Says which of a bag's tasks the keeper still wants, and until when they may run."""

    def __init__(self, context: Context, route: Route) -> None:
        self.spec = route.beacon.progress.spec
        self.leases = HeldLeases(self.spec)
        self.heard_at = route.heard_at
        self.round = 0
        self.unreleased = 0
        self.awaits_grantor = False
        self.results_are_awaited = False
        self.obstacle = ""  # why the keeper gives no leases
        self.maybe_over = BitMap()  # `is_over` holds for no other task
        self.changed = BitMap()  # the tasks for which `is_unwanted` may have changed since `take_changed`
        self._context = context
        self._settled = BitMap()
        self._reopened: list[tuple[int, BitMap]] = []  # each retry's round and tasks
        self._issues: dict[int, BitMap] = {}

    @property
    def is_stale(self) -> bool:
        """After a lease without a keeper, the tasks here may have been reissued."""
        return self.heard_at + LEASE_S <= self._context.now

    @property
    def can_get_permits(self) -> bool:
        return not (self.awaits_grantor or self.is_stale)

    def follow(self, route: Route, is_assured: bool) -> None:
        progress = route.beacon.progress
        self.heard_at, self.spec, self.unreleased = route.heard_at, progress.spec, progress.unreleased
        self.awaits_grantor, self.results_are_awaited = progress.awaits_grantor, progress.results_are_awaited
        self.obstacle = CUT_OFF if progress.is_cut_off else progress.barred
        settled, reopened = unpack(progress.settled), [(it.round, unpack(it.tasks)) for it in progress.retries]
        if is_assured:
            self.leases.hear(route.beacon.keeper, progress.assurance, self._context.now)
        self.learn_issues(progress)
        self.leases.forget(settled)
        self.maybe_over = BitMap.union(settled, self.leases.issues.tasks, *(tasks for _, tasks in reopened))
        self.changed |= settled - self._settled if reopened == self._reopened else self.maybe_over
        self.round = max((number for number, _ in reopened), default=0)
        self._settled, self._reopened = settled, reopened

    def learn_issues(self, progress: Progress) -> None:
        known, self._issues = self._issues, {issue.issue: unpack(issue.tasks) for issue in progress.issues}
        for issue, tasks in self._issues.items():
            self.leases.issues.add(issue, tasks)
            self.changed |= tasks - known[issue] if issue in known else tasks

    def take_changed(self) -> BitMap:
        changed, self.changed = self.changed, BitMap()
        return changed

    def is_unwanted(self, task: Task) -> bool:
        latest_issue = self.leases.issues.of(task.number)
        return self.leases.is_superseded(task) or self.is_over(task.number, task.round, latest_issue)

    def is_over(self, task: int, task_round: int, issue: int) -> bool:
        """Whether the keeper has no more use for this issue of a task."""
        if issue < self.leases.issues.of(task):
            return True
        if task_round > self.round:
            return False
        return task in self._settled or any(number > task_round and task in tasks for number, tasks in self._reopened)
