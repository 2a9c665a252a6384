"""The keeper's part in `--delay`.

Tasks that were merely released at intervals could wait for slots and then start together. So the next one is
released only once the last one's process has started, and the delay has passed since the keeper heard of that.
"""

from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.peer_pb2 import Report


class Pacer:
    """Says when a bag with a delay may release its next task."""

    def __init__(self, context: Context, window: Window, delay_s: float) -> None:
        self._context = context
        self._window = window
        self._delay_s = delay_s
        self._unstarted = 0  # the task that was released last, until it has started
        # An earlier keeper may just have started one.
        self._next_at = context.now + delay_s * window.is_admitted

    @property
    def is_due(self) -> bool:
        return not self._unstarted and self._next_at <= self._context.now

    @property
    def wake_at(self) -> float:
        return self._next_at if self._next_at > self._context.now else NEVER

    def released(self, task: int) -> None:
        self._unstarted = task

    def read(self, report: Report) -> None:
        if self._unstarted and any(self._unstarted in unpack(activity.launched) for activity in report.activities):
            self._begin_delay()

    def step(self) -> None:
        """The task may have ended, or been lost with its agent, before its start was heard of."""
        if self._unstarted and self._unstarted not in self._window.out:
            self._begin_delay()

    def _begin_delay(self) -> None:
        self._unstarted, self._next_at = 0, self._context.now + self._delay_s
