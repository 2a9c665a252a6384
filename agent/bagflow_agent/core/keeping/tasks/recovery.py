"""What a keeper does about the tasks that nobody claims any more."""

from pyroaring import BitMap

from bagflow_agent.core.effects import Notice
from bagflow_agent.core.keeping.tasks.running import RunningTasks
from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_LOST, Head, Result

KILLED_ITS_AGENTS = "stopped after three agents died while they held it; it seems to kill its agent"
AGENT_WAS_LOST = "its agent was lost, and --at-most-once forbids a second start"


class Recovery:
    """Reissues unclaimed tasks, and ends those that must not start again."""

    def __init__(
        self, context: Context, replica: Replica, journal: Journal, window: Window, running: RunningTasks
    ) -> None:
        self.wake_at = NEVER
        self._context = context
        self._replica = replica
        self._journal = journal
        self._window = window
        self._running = running

    def suspend(self) -> None:
        self.wake_at = NEVER

    def step(self, has_witness: bool) -> None:
        """`has_witness` says that another agent with a ledger of the bag is in touch."""
        context, state, window = self._context, self._replica.state, self._window
        self._running.gone(context.reach.closed(context.now), context.now)
        unclaimed, interrupted = window.unclaimed(), BitMap()
        if unclaimed:
            unclaimed, interrupted = self._running.give_up(unclaimed, context.now)
        self.wake_at = window.claims.shrinks_at if window.doubted else NEVER
        # A copy that took over alone may itself be cut off. If it declared the grantor's
        # tasks lost, they would be killed as soon as the network healed.
        if not unclaimed or (state.awaits_grantor(context.me) and not has_witness):
            return
        if state.spec.at_most_once:
            given_up, ending, error = unclaimed & state.marks["permitted"], TASK_STATE_LOST, AGENT_WAS_LOST
        else:
            # A suspect is blamed only if it was running when its agent died. Otherwise just its result was lost.
            given_up, ending, error = interrupted & state.marks["permitted_alone"], TASK_STATE_FAILED, KILLED_ITS_AGENTS
        if given_up:
            self._journal.write(Head(), results=[Result(task=task, state=ending, error=error) for task in given_up])
            window.settle()
        window.reissue(unclaimed - given_up)
        context.outbox.ask(Notice(f"bag {self._replica.bag}: nobody holds {len(unclaimed)} of its tasks any more"))
