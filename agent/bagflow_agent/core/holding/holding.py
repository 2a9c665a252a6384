"""One agent's share of one running bag: its queue, and its view of the bag's progress."""

from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.core.balancing.balancer import Balancer
from bagflow_agent.core.balancing.measurements import HERE, Fetching
from bagflow_agent.core.context import Context
from bagflow_agent.core.effects import RUN_BUDGET_S, CheckDirectory, MarkerNews, Notice, Prefetch, Ran, SwapMarker
from bagflow_agent.core.entries import blobs_of, numbers_of
from bagflow_agent.core.holding.uplink import Uplink
from bagflow_agent.core.leases.holder import HeldLeases
from bagflow_agent.core.lifecycle.table import SUSPECT, SUSPECT_ALONE
from bagflow_agent.core.locality.affinity import Affinity, weighs_on_placement
from bagflow_agent.core.log.issues import directory_of
from bagflow_agent.core.prediction.foresight import WORTH_PREDICTING_S, Foresight
from bagflow_agent.core.prediction.predictor import Guess
from bagflow_agent.core.resources.backfill import ends_within
from bagflow_agent.core.routing.routes import Route
from bagflow_agent.core.timing import BEACON_S, LEASE_S, NEVER
from bagflow_common.needs import tasks_at_once, why_unfit
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import Result, Task
from bagflow_proto.v1.peer_pb2 import Activity

# An agent that could not run a bag tries again after this long: the program may have been installed.
PAUSE_S = 60.0
# Looking at a full disk costs no task's work, so it is done sooner.
FULL_DISK_PAUSE_S = 5.0
# A task remembers this many of the agents that passed it on.
MAX_ROUTE = 16
# The search for a task that fits before a deadline looks at so many, spread over the queue.
MAX_TRIED = 32
# A task starts only with this much of a lease left.
MIN_LEASE_S = 0.25
# One permit covers the reissued tasks that a slot will run in this time, since it costs a commit and a round trip.
PERMIT_AHEAD_S = 0.5


class Holding:
    def __init__(self, context: Context, route: Route) -> None:
        self.bag = route.beacon.bag
        self.spec = route.beacon.progress.spec
        self.has_ranks = self.spec.HasField("ranks")
        self.queue: list[Task] = []  # in task order or longest first; starts take from the front
        self.uplink = Uplink(context, self.bag)
        self.leases = HeldLeases(self.spec)
        self.balancer = Balancer(self.spec, context.me, context.rng)
        self.foresight = Foresight(self.spec, context.me)
        self.affinity = Affinity(context.adverts, self.spec)
        self.shares_directory: bool | None = None  # until the driver has looked
        self.has_inputs = False  # of single tasks
        self.has_large_inputs = weighs_on_placement(blobs_of(spec=self.spec))
        self.heard_at = route.heard_at
        self.unreleased = 0
        self.awaits_grantor = False
        self.unfit = ""
        self.declined = ""  # set while it declines the bag because its tasks would end too late here
        self.paused = ""
        self.blame = ""
        self.last_resort = False
        self.running = 0
        self.started_at = -NEVER
        self.known_since = context.now
        self.lead_core_s = 0.0  # how much more it has had of this agent than its least served equal
        self.decide_at = context.now
        self.given = BitMap()  # since the last claim
        self.over = BitMap()  # the tasks for which `is_over` may hold
        self.awaits_home = False  # its tasks here wait for files that nobody in reach has
        self.is_cut_off = False  # its keeper is
        self.barred = ""  # why the marker lets its keeper give no leases
        self.era = 0  # of the marker, when it last had a lease
        self.is_announcement_due = False
        self._context = context
        self._owes_activity = True  # a restarted agent shows by its first that its predecessor is dead
        self._prefetched = BitMap()
        self._keepership = route.keepership
        self._fits = 0
        self._can_run_errands = True  # for all that is known
        self._is_offering = False
        self._only_some_are_unfit = self._was_disk_full = False
        self._paused_until = NEVER
        self._declined_until = -NEVER
        self._claimed_at = -NEVER
        self._round = 0
        self._settled = self._withdrawn = BitMap()
        self._reopened: list[tuple[int, BitMap]] = []
        self.may_clash = True  # its runs may be in a directory that other agents see
        directory = self.spec.command.directory
        if directory.path and directory.kind == bag_pb2.Directory.KIND_SUBMITTERS:
            context.outbox.ask(CheckDirectory(self.bag, directory))
        else:
            self.shares_directory = False

    @property
    def slots(self) -> int:
        return 0 if self.paused or self.declined or self._context.leaving else self._fits

    @property
    def is_stale(self) -> bool:
        """After a lease without a keeper, its tasks may have been reissued."""
        return self.heard_at + LEASE_S <= self._context.now

    @property
    def report_at(self) -> float:
        if not self.uplink.has_news:
            return NEVER
        task_s = self.balancer.task_s or 0.0
        backlog_s = len(self.queue) * task_s / self.slots if self.queue and self.slots else 0.0
        return self.uplink.due_at(backlog_s, task_s)

    def follow(self, route: Route) -> None:
        progress, now = route.beacon.progress, self._context.now
        self.heard_at, self.spec, self.unreleased = route.heard_at, progress.spec, progress.unreleased
        self.awaits_grantor = progress.awaits_grantor
        self.unfit = why_unfit(self.spec, self._context.me)
        self._fits = 0 if self.unfit else tasks_at_once(self.spec.needs, self._context.me)
        self._reopened = [(retry.round, unpack(retry.tasks)) for retry in progress.retries]
        newest_round = max((number for number, _ in self._reopened), default=0)
        if newest_round > self._round or self._paused_until <= now:
            self.resume()
        self._round = newest_round
        self._settled, self._withdrawn = unpack(progress.settled), unpack(progress.withdrawn)
        self.is_cut_off, self.barred = progress.is_cut_off, progress.barred
        is_unguarded = progress.is_unguarded and self.may_clash and self._can_run_errands
        is_assured = progress.HasField("assurance") and not is_unguarded
        if is_unguarded and not self._is_offering:
            self._is_offering, path = True, [self._context.me.id, *route.beacon.path]
            self._context.outbox.ask(SwapMarker(self.bag, directory_of(self.spec), "", "", path))
        if progress.era and is_assured:
            self.era = progress.era
        self.leases.follow(route.beacon.keeper, progress, self._settled, is_assured, now)
        self.over = BitMap.union(self._settled, self.leases.issues.tasks, *(tasks for _, tasks in self._reopened))
        self.uplink.settle(self.over, self.is_over if self._round or self.leases.issues.tasks else None)
        if route.keepership != self._keepership:
            self._keepership, self._claimed_at = route.keepership, -NEVER
            self._owes_activity = True
            self.uplink.resend_all()
        self.uplink.resend_if_stuck()
        self.queue = self._still_wanted(self.queue)
        if self.foresight.follow(progress, now):
            self.foresight.sort(self.queue)
        if self.declined and (self._declined_until <= now or self._first_within(self._life_s) is not None):
            self._offer_again()

    def guess(self, task: Task) -> Guess | None:
        return self.foresight.guess(task, self.balancer.task_s)

    def is_unwanted(self, task: Task) -> bool:
        latest_issue = self.leases.issues.of(task.number)
        return self.leases.is_superseded(task) or self.is_over(task.number, task.round, latest_issue)

    def is_outdated(self, era: int) -> bool:
        """Whether the other side of a partition may have run a task since its run here began, in that era."""
        return era != self.era and self.may_clash

    def is_over(self, task: int, task_round: int, issue: int) -> bool:
        """Whether the keeper has no more use for this issue of a task."""
        if issue < self.leases.issues.of(task):
            return True
        if task_round > self._round:
            return False
        return task in self._settled or any(number > task_round and task in tasks for number, tasks in self._reopened)

    def is_withdrawn(self, task: int) -> bool:
        return task in self._withdrawn

    @property
    def is_claim_due(self) -> bool:
        return self._claimed_at + BEACON_S / 2 <= self._context.now

    def claim(self, elsewhere: Sequence[BitMap], started: Sequence[tuple[Task, float]]) -> None:
        """`started` has each running task, with when it began."""
        context = self._context
        held = BitMap.union(numbers_of(self.queue), self.given, *elsewhere)
        entitled = BitMap.union(
            held - self.leases.reissued, self.uplink.tasks(), numbers_of(task for task, _ in started)
        )
        self.uplink.claim(entitled, held & self.leases.reissued, gone=context.reach.closed(context.now))
        if started or (self._owes_activity and self.known_since + BEACON_S / 2 < context.now):
            self.announce(started)
        self._claimed_at, self.given = context.now, BitMap()

    def announce(self, started: Sequence[tuple[Task, float]]) -> None:
        me, now = self._context.me, self._context.now
        activity = Activity(agent=me.id, ledger=me.ledger, running=pack(numbers_of(task for task, _ in started)))
        activity.oldest_s = max((now - since for _, since in started), default=0.0)
        activity.typical_s = self.balancer.task_s or 0.0
        self.uplink.claim(BitMap(), BitMap(), [activity])
        self._owes_activity = bool(started)

    def note_start(self) -> None:
        """The keeper must know of a long task at once. A short one has little to lose before the next claim."""
        self.is_announcement_due |= (self.balancer.task_s or NEVER) > BEACON_S

    def add(self, tasks: list[Task]) -> None:
        tasks = self._still_wanted(tasks)
        if tasks:
            self.leases.note_arrival(tasks)
            if any(task.inputs for task in tasks):
                self.has_inputs = True
                self.has_large_inputs = self.has_large_inputs or weighs_on_placement(blobs_of(tasks))
            in_order = not self.queue or self.queue[-1].number < tasks[0].number
            self.queue += tasks
            if not in_order or self.foresight.is_longest_first:
                self.foresight.sort(self.queue)
            self.decide_at = self._context.now

    def directory_checked(self, is_shared: bool) -> None:
        self.shares_directory, self.decide_at = is_shared, self._context.now
        self.may_clash = is_shared
        self.affinity.set_sharing(HERE, is_shared)

    def errand_done(self, news: MarkerNews) -> None:
        self._is_offering = False
        self._can_run_errands &= not news.is_unusable

    def fetching(self) -> dict[int, Fetching]:
        return self.affinity.fetching(self.queue, self._context.overlay.neighbours, self._context.now)

    def prefetch(self) -> None:
        """Fetch for the task that each slot runs next. Those further back may yet move on."""
        if self.shares_directory is None:
            return
        upcoming = self.queue[: self.slots + MAX_TRIED]
        if self.has_large_inputs:
            upcoming.sort(key=self.affinity.is_far)
        tasks = [task for task in upcoming[: self.slots] if task.inputs and task.number not in self._prefetched]
        self._prefetched |= numbers_of(tasks)
        if blobs := [blob for task in tasks for blob in self.affinity.to_fetch(task.inputs, HERE)]:
            self._context.outbox.ask(Prefetch(self.bag, blobs))

    def take_for_move(self, count: int, peer: int | None = None) -> list[Task]:
        """The end of the queue, unless other tasks suit the peer better."""
        queue = self.queue
        if peer is not None and 0 < count < len(queue) and (taken := self._suited_to(peer, count)) is not None:
            tasks = [task for position, task in enumerate(queue) if position in taken]
            self.queue = [task for position, task in enumerate(queue) if position not in taken]
        else:
            kept = max(0, len(queue) - count)
            tasks = queue[kept:]
            del queue[kept:]
        self.given |= numbers_of(tasks)
        return tasks

    def next_start(self, suspect_is_running: bool) -> int | None:
        """The position in the queue of the task that may start now."""
        if not self.queue or self.running >= self.slots or self.awaits_grantor or self.uplink.is_full:
            return None
        position = self._first_within(self._life_s)
        if position is None:
            self._decline(self._why_too_long(self.queue[-1]), self._life_s / 8)
            return None
        if self.foresight.is_longest_first:
            position = max(position, self.foresight.first_in_time(self.queue, self._context.now))
            if self.foresight.would_straggle(self.queue[position], self._context.now):
                self._decline("is too slow for the tasks that are left", BEACON_S)
                return None
        if self.has_large_inputs and self._life_s == NEVER:
            # Tasks with distant inputs wait, since they may yet move to where those are.
            tried = enumerate(self.queue[position : position + MAX_TRIED], position)
            ready = (at for at, task in tried if self._may_start(task) and not self.affinity.is_far(task))
            position = next(ready, position)
        if suspect_is_running:
            position = next((at for at, task in enumerate(self.queue) if self._may_join_suspect(task)), -1)
        return position if position >= 0 and self._may_start(self.queue[position]) else None

    def next_start_within(self, deadline_s: float, position: int) -> int:
        """The first task that would end in time, if that may start in place of the one at `position`."""
        shorter = self._first_within(min(deadline_s, self._life_s))
        if shorter is None or self.queue[shorter].suspicion or not self._may_start(self.queue[shorter]):
            return position
        return shorter

    def take_for_run(self, position: int) -> list[Task]:
        first, task_s, count = self.queue[position], self.balancer.task_s, 1
        if (
            task_s
            and task_s < self._context.tuning.tiny_task_s
            and first.suspicion < SUSPECT_ALONE
            and not self.spec.at_most_once
        ):
            # Half the budget, and never so many that other slots go without.
            most = min(
                self._context.tuning.max_batch_tasks, RUN_BUDGET_S / 2 / task_s, len(self.queue) / (2 * self.slots)
            )
            size_bytes = first.ByteSize()
            for task in self.queue[position + 1 : position + int(most)]:
                size_bytes += task.ByteSize()
                if task.suspicion != first.suspicion or size_bytes > self._context.tuning.batch_bytes:
                    break
                if self.leases.may_differ and (task.permitted != first.permitted or not self._may_start(task)):
                    break
                count += 1
        tasks = self.queue[position : position + count]
        del self.queue[position : position + count]
        return tasks

    def take_for_permit(self) -> list[Task]:
        """Further reissued tasks that will start so soon that they may as well share a permit."""
        task_s = self.balancer.task_s
        if not task_s or self.spec.at_most_once:
            return []
        count = int(min(self._context.tuning.max_batch_tasks, PERMIT_AHEAD_S / task_s, len(self.queue) / self.slots))
        tasks, others = list[Task](), list[Task]()
        for task in self.queue[:count]:
            (tasks if task.suspicion == SUSPECT and not task.permitted else others).append(task)
        self.queue[:count] = others
        return tasks

    def finish(self, tasks: Sequence[Task], results: Sequence[Result]) -> None:
        """Report what the tasks came to, or queue those again that have attempts left."""
        name, attempts = self._context.me.name, self.spec.attempts
        final, again, seconds = [], [], 0.0
        sampled_from_s = 0.0 if (self.balancer.task_s or 0.0) >= WORTH_PREDICTING_S else WORTH_PREDICTING_S
        for task, result in zip(tasks, results, strict=True):
            seconds += result.seconds
            if result.state == bag_pb2.TASK_STATE_FAILED and task.failures + 1 < attempts:
                task.failures += 1
                again.append(task)
                continue
            result.agent, result.attempt, result.round = name, task.failures + 1, task.round
            if task.issue or task.starts:
                result.issue, result.starts = task.issue, task.starts and task.starts + 1
            if task.HasField("last_move"):
                result.route.extend(task.route)
                result.last_move.CopyFrom(task.last_move)
            if result.seconds > sampled_from_s and result.state == bag_pb2.TASK_STATE_SUCCEEDED:
                self.foresight.add_sample(result, task, self.running)
            final.append(result)
        self.balancer.finished(seconds, len(results))
        self.uplink.add(final)
        self.add(again)

    def end_unrun(self, tasks: Sequence[Task], state: bag_pb2.TaskState, error: str = "") -> None:
        self.uplink.add(
            [Result(task=task.number, state=state, error=error, round=task.round, issue=task.issue) for task in tasks]
        )

    def pause(self, news: Ran) -> None:
        if not self.paused and not (news.is_disk_full and self._was_disk_full):
            self._context.outbox.ask(Notice(f"pausing for bag {self.bag}: {news.unfit}"))
        self._only_some_are_unfit, self._was_disk_full = news.only_some, news.is_disk_full
        self.paused, self.blame = news.unfit, "" if news.may_wait else news.unfit
        self._paused_until = self._context.now + (FULL_DISK_PAUSE_S if news.is_disk_full else PAUSE_S)

    def resume(self) -> None:
        self.paused, self.blame, self._paused_until = "", "", NEVER
        self.decide_at = self._context.now

    def give_up(self, blame: str) -> None:
        """No agent in reach can run the bag."""
        if not (self.spec.HasField("calls") or self._only_some_are_unfit):
            self.end_unrun(self.take_for_move(len(self.queue)), bag_pb2.TASK_STATE_FAILED, blame)
        elif self.paused:
            # Tasks differ in the functions or files that they need, so only those that cannot run should fail.
            self.last_resort = True
            self.resume()

    @property
    def _life_s(self) -> float:
        return self._context.ends_at - self._context.now

    def _suited_to(self, peer: int, count: int) -> set[int] | None:
        """Positions of the tasks whose inputs the peer has, or of an even spread of long and short ones."""
        queue = self.queue
        if self.has_large_inputs:
            self.fetching()
            if (nearest := self.affinity.best_for(peer, queue, count, self.balancer.task_s or 0.0)) is not None:
                return nearest
        if not self.foresight.is_longest_first:
            return None
        # Those that this agent would not finish in time go first.
        late, their_speed = self._first_within(self._life_s) or 0, self._context.overlay.neighbours[peer].info.speed
        if their_speed > self._context.me.speed:
            late = max(late, self.foresight.first_in_time(queue, self._context.now))
        taken = set(range(min(late, count)))
        if late < count:
            taken.update(late + at for at in self.foresight.spread(len(queue) - late, count - late, their_speed))
        return taken

    def _first_within(self, deadline_s: float) -> int | None:
        count = len(self.queue)
        if deadline_s == NEVER or not count:
            return 0 if count else None
        positions = [*range(0, count, 1 + count // MAX_TRIED), count - 1] if self.foresight.tells_tasks_apart else [0]
        return next((at for at in positions if ends_within(self.guess(self.queue[at]), deadline_s)), None)

    def _may_start(self, task: Task) -> bool:
        return self.leases.until(task) > self._context.now + MIN_LEASE_S

    def _may_join_suspect(self, task: Task) -> bool:
        return task.suspicion < SUSPECT_ALONE and ends_within(self.guess(task), self._life_s)

    def _why_too_long(self, task: Task) -> str:
        guess = self.guess(task)
        assert guess is not None
        return f"has {max(0.0, self._life_s):.0f} s to live, and a task may take {guess.high_s:.0f} s"

    def _decline(self, why: str, for_s: float) -> None:
        """With no slots on offer, the queue moves on. A later offer may draw shorter tasks."""
        self.declined, self._declined_until = why, self._context.now + max(BEACON_S, for_s)
        self.decide_at = self._context.now

    def _offer_again(self) -> None:
        if self.foresight.tells_tasks_apart or ends_within(self.guess(Task()), self._life_s):
            self.declined = ""
            self.decide_at = self._context.now

    def _still_wanted(self, tasks: list[Task]) -> list[Task]:
        if not tasks or not (self.over or self._withdrawn):
            return tasks
        numbers = numbers_of(tasks)
        if numbers.intersect(self.over):
            tasks = [task for task in tasks if not self.is_unwanted(task)]
            self.decide_at = self._context.now
        if numbers.intersect(self._withdrawn):
            self.end_unrun([task for task in tasks if task.number in self._withdrawn], bag_pb2.TASK_STATE_CANCELLED)
            tasks = [task for task in tasks if task.number not in self._withdrawn]
        return tasks
