"""Whether this agent can run one bag's tasks, and why not."""

from collections.abc import Callable, Mapping

from bagflow_agent.core.effects import Notice, Ran
from bagflow_agent.core.resources.memory import MemoryUse
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import BEACON_S, NEVER
from bagflow_common.needs import why_unfit
from bagflow_proto.v1.bag_pb2 import BagSpec, Task

# An agent that could not run a bag tries again after this long: the program may have been installed.
PAUSE_S = 60.0
# Looking at a full disk costs no task's work, so it is done sooner.
FULL_DISK_PAUSE_S = 5.0
# A task that fills a disk which had room fails at this start.
STARTS_FOR_ROOM = 3


class Fitness:
    """An agent offers a bag no slots while it lacks what the tasks need, is paused, declines them or stands aside."""

    def __init__(self, context: Context, spec: BagSpec, changed: Callable[[], None]) -> None:
        self.paused = ""  # why a start failed for a reason of this agent's own
        self.blame = ""  # the same, if the tasks should fail when no agent is fit
        self.declined = ""  # why the tasks would end too late here
        self.declined_until = -NEVER
        self.only_some_are_unfit = False
        self.is_last_resort = False
        self._context = context
        self._spec = spec
        self._changed = changed
        self._lack = ""
        self.memory = MemoryUse(context.me, spec, changed)
        self._asides: set[str] = set()
        self._was_disk_full = False
        self._paused_until = NEVER

    @property
    def slots(self) -> int:
        """How many of the bag's tasks may run here at once."""
        is_out = self.paused or self.declined or self._asides or self._context.leaving or self._lack
        return 0 if is_out else self.memory.at_once

    @property
    def is_able(self) -> bool:
        """Whether the bag's tasks can run here, even if the agent takes no more for now."""
        return bool(self.slots or self.declined or self._asides)

    @property
    def why_unfit(self) -> str:
        return self.paused or self._lack or self.declined

    def follow(self, spec: BagSpec, is_retried: bool) -> None:
        self._spec, self._lack = spec, why_unfit(spec, self._context.me)
        self.memory.follow(spec)
        if is_retried or self._paused_until <= self._context.now:
            self._resume()

    def judge(self, news: Ran, tasks: Mapping[int, Task]) -> list[int]:
        """Pauses if the run shows this agent to be unfit. Returns the tasks that lacked room and get another start."""
        has_others, is_full = bool(self._context.overlay.neighbours), news.is_disk_full
        crowded_out = [
            number
            for number in (() if self._spec.at_most_once else news.lacked_room)
            if number in tasks and (is_full or (has_others and tasks[number].starts + 1 < STARTS_FOR_ROOM))
        ]
        # A task that is too large for a disk with room, and stays failed, is no reason to hold up the others.
        if news.unfit and (is_full or crowded_out or not news.lacked_room):
            self._pause(news)
        return crowded_out

    def pause(self, why: str) -> None:
        """The keeper has found that tasks fail here through no fault of their own. They wait for other agents."""
        self._pause(Ran(0, unfit=why, may_wait=True))
        self._changed()

    def stand_aside(self, reason: str, is_standing_aside: bool) -> None:
        """For as long as any reason holds, the queue moves on to other agents."""
        if is_standing_aside != (reason in self._asides):
            self._asides ^= {reason}
            self._changed()

    def try_as_last_resort(self) -> None:
        if self.paused:
            self.is_last_resort = True
            self._resume()

    def decline(self, why: str, for_s: float) -> None:
        """With no slots on offer, the queue moves on. A later offer may draw shorter tasks."""
        self.declined, self.declined_until = why, self._context.now + max(BEACON_S, for_s)
        self._changed()

    def offer_again(self) -> None:
        self.declined = ""
        self._changed()

    def _pause(self, news: Ran) -> None:
        if not self.paused and not (news.is_disk_full and self._was_disk_full):
            self._context.outbox.ask(Notice(f"pausing for bag {self._spec.id}: {news.unfit}"))
        self.only_some_are_unfit, self._was_disk_full = news.only_some, news.is_disk_full
        self.paused, self.blame = news.unfit, "" if news.may_wait else news.unfit
        self._paused_until = self._context.now + (FULL_DISK_PAUSE_S if news.is_disk_full else PAUSE_S)

    def _resume(self) -> None:
        self.paused, self.blame, self._paused_until = "", "", NEVER
        self._changed()
