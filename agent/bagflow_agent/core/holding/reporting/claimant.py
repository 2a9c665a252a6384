"""A holder's claims, which follow from its tasks' states."""

from collections.abc import Callable, Iterable

from pyroaring import BitMap

from bagflow_agent.core.holding.leases import HeldLeases
from bagflow_agent.core.holding.reporting.uplink import Uplink
from bagflow_agent.core.holding.reporting.withheld import Withheld
from bagflow_agent.core.lifecycle.table import BEGUN, HELD, UNDER_WAY, Event, State
from bagflow_agent.core.lifecycle.task_states import TaskStates
from bagflow_agent.core.prediction.run_times import RunTimes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import BEACON_S, NEVER
from bagflow_common.tasksets import pack
from bagflow_proto.v1.peer_pb2 import Activity


class Claimant:
    """Tells one bag's keeper which tasks this agent holds, and announces which of them run."""

    def __init__(
        self,
        context: Context,
        states: TaskStates,
        leases: HeldLeases,
        run_times: RunTimes,
        uplink: Uplink,
        withheld: Withheld,
    ) -> None:
        self.is_announcement_due = False
        self._context = context
        self._states = states
        self._leases = leases
        self._run_times = run_times
        self._uplink = uplink
        self._withheld = withheld
        self._overdue, self._is_slow = BitMap(), False
        self._launched = BitMap()
        self._since = context.now
        self._claimed_at = -NEVER
        self._claims_made = 0
        self._owes_activity = True  # a restarted agent's first activity shows that its predecessor is dead

    @property
    def is_claim_due(self) -> bool:
        return self._claimed_at + BEACON_S / 2 <= self._context.now

    def keeper_changed(self) -> None:
        self._claimed_at, self._owes_activity = -NEVER, True

    def announce_soon(self) -> None:
        self.is_announcement_due = True

    def note_launch(self, tasks: Iterable[int]) -> None:
        """The keeper of a bag with a delay waits to hear of this."""
        self._launched.update(tasks)
        self.announce_soon()

    def note_health(self, overdue: BitMap, is_slow: bool) -> None:
        self._overdue, self._is_slow = overdue, is_slow

    def claim(self, oldest_s: float) -> None:
        """`oldest_s` is the age of the oldest task under way."""
        states, now, reissued = self._states, self._context.now, self._leases.reissued
        held = states.tasks_in(*HELD)
        self._uplink.claim(
            held - reissued | states.tasks_in(*BEGUN), held & reissued, gone=self._context.reach.closed(now)
        )
        if states.tasks_in(*UNDER_WAY) or (self._owes_activity and self._since + BEACON_S / 2 < now):
            self._tell_activity(oldest_s)
        states.drop_all(State.DELIVERED)
        self._claimed_at = now
        self._claims_made += 1

    def announce(self, oldest_s: float) -> None:
        self.is_announcement_due = False
        self._tell_activity(oldest_s)

    def hand_over(self, tasks: list[int]) -> Callable[[], object]:
        """Returns what to call when the transit ends. The tasks are claimed until then, and at least once."""
        states, claims_made = self._states, self._claims_made
        state = states.apply(State.QUEUED, Event.HAND_OVER, tasks)
        return lambda: states.apply(state, Event.DELIVER if claims_made == self._claims_made else Event.DROP, tasks)

    def _tell_activity(self, oldest_s: float) -> None:
        me, running = self._context.me, self._states.tasks_in(*UNDER_WAY)
        activity = Activity(agent=me.id, ledger=me.ledger, running=pack(running), oldest_s=oldest_s)
        activity.typical_s = self._run_times.mean_s() or 0.0
        activity.name, activity.own_failures, activity.is_slow = me.name, self._withheld.own_failures, self._is_slow
        if self._overdue:
            activity.overdue = pack(self._overdue & running)
        if self._launched:
            self._launched &= self._states.tasks_in(*BEGUN)
            activity.launched = pack(self._launched)
        self._uplink.claim(BitMap(), BitMap(), [activity])
        self._owes_activity = bool(running)
