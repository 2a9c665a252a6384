"""Adds their followers to the tasks that start or move, so that a graph's steps need no trip to the keeper."""

from collections.abc import Sequence

from bagflow_agent.core.effects import RUN_BUDGET_S
from bagflow_agent.core.holding.queueing.queue import TaskQueue
from bagflow_agent.core.holding.reporting.keeper_link import KeeperLink
from bagflow_agent.core.holding.reporting.uplink import Uplink
from bagflow_agent.core.holding.view import BagView
from bagflow_agent.core.locality.affinity import weighs_on_placement
from bagflow_agent.core.locality.values import are_large, stored_values
from bagflow_agent.core.prediction.run_times import RunTimes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_proto.v1.bag_pb2 import Task

# A run costs about this much, so a queue with less work is not worth sharing between slots.
RUN_COST_S = 0.001
# A hand-over takes followers for this long from the keeper, and at least so many for each of its tasks.
FOLLOWED_S = 1.0
FOLLOWERS_PER_TASK = 8
# It is guessed that they take this long until one of the bag's tasks has ended.
UNKNOWN_TASK_S = 0.02


class Gatherer:
    """Finds followers among those that wait here, and among the blocked tasks of a keeper on this agent.

    A suspect gets none from the keeper, since another run of it may be the one that counts.
    """

    def __init__(
        self, context: Context, queue: TaskQueue, view: BagView, run_times: RunTimes, uplink: Uplink, link: KeeperLink
    ) -> None:
        self._context = context
        self._queue = queue
        self._view = view
        self._run_times = run_times
        self._uplink = uplink
        self._keepers = link.local
        self._bag = view.spec.id

    @property
    def may_have_followers(self) -> bool:
        keeper = self._keepers.get(self._bag)
        return bool(self._queue.followers.tasks) or (keeper is not None and keeper.has_blocked_children)

    def for_run(self, tasks: list[Task], are_runs_brief: bool) -> list[Task]:
        """Returns the whole batch. Only tiny tasks share one; the followers of others start when those end."""
        tuning, queue, task_s = self._context.tuning, self._queue, self._run_times.batched_s()
        if tasks[0].suspicion:
            return tasks
        if not task_s or task_s >= tuning.tiny_task_s:
            # A child that waits here gets its parent's slot. One that waited for a commit would find it taken.
            queue.add(self._from_keeper(tasks, FOLLOWERS_PER_TASK))
            return tasks
        most = int(min(tuning.max_batch_tasks, RUN_BUDGET_S / 2 / task_s))
        # With all of a narrow graph's ready tasks in one batch, the rest of the graph can follow them.
        is_narrow = len(queue.tasks) * task_s < RUN_COST_S and len(tasks) + len(queue.tasks) <= most / 2
        if is_narrow and are_runs_brief and self._may_all_join(queue.tasks):
            tasks = tasks + queue.take(0, len(queue.tasks))
        tasks = tasks + queue.followers.take_after(tasks, most - len(tasks), tuning.batch_bytes, self._may_join)
        followers = self._from_keeper(tasks, most - len(tasks))
        if self._view.leases.may_differ and not all(map(self._may_join, followers)):
            queue.add(followers)
            return tasks
        queue.add_followers(followers)
        return tasks + followers

    def for_move(self, tasks: Sequence[Task]) -> list[Task]:
        """Returns the followers that go along. Those that have a parent on either side go back to the keeper."""
        tuning, waiting = self._context.tuning, self._queue.followers
        followers = waiting.take_after(tasks, len(waiting.tasks), tuning.batch_bytes, lambda task: True)
        if waiting.tasks:
            self._uplink.give_back(waiting.drop_parted(task.number for task in (*tasks, *followers)))
        most = max(FOLLOWERS_PER_TASK * len(tasks), int(FOLLOWED_S / (self._run_times.mean_s() or UNKNOWN_TASK_S)))
        trusted = [task for task in (*tasks, *followers) if not task.suspicion]
        released = self._from_keeper(trusted, min(most, tuning.max_batch_tasks) - len(followers))
        self._queue.add_followers(released)
        return followers + released

    def _from_keeper(self, tasks: Sequence[Task], most: int) -> list[Task]:
        if most <= 0 or (keeper := self._keepers.get(self._bag)) is None:
            return []
        return keeper.release_followers(tasks, most, self._context.tuning.batch_bytes)

    def _may_all_join(self, tasks: list[Task]) -> bool:
        if self._queue.has_large_inputs and (
            weighs_on_placement(blobs_of(tasks)) or any(are_large(stored_values(task)) for task in tasks)
        ):
            return False
        return all(map(self._may_join, tasks)) and sum(map(Task.ByteSize, tasks)) < self._context.tuning.batch_bytes

    def _may_join(self, task: Task) -> bool:
        leases = self._view.leases
        return not task.suspicion and (not leases.may_differ or leases.until(task) > self._context.now + RUN_BUDGET_S)
