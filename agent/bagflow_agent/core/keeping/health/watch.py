"""The keeper's entrance to this folder."""

from bagflow_agent.core.keeping.forecaster import Forecaster
from bagflow_agent.core.keeping.health.overdue import Overdue
from bagflow_agent.core.keeping.health.rulings import Rulings
from bagflow_agent.core.keeping.tasks.running import RunningTasks
from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.shared.context import Context
from bagflow_proto.v1.client_pb2 import BagStatus
from bagflow_proto.v1.health_pb2 import Norms

# Most rulings come sooner than this, and clients need not hear of them.
TOLD_AFTER_S = 5.0


class HealthWatch:
    """Tells holders what is usual for a bag, and tells clients which agents depart from that."""

    def __init__(
        self,
        context: Context,
        state: BagState,
        journal: Journal,
        window: Window,
        running: RunningTasks,
        forecaster: Forecaster,
    ) -> None:
        self.rulings = Rulings(context, state, journal, window)
        self._overdue = Overdue(context, state, running)
        self._forecaster = forecaster

    def tell(self, norms: Norms) -> None:
        self.rulings.tell(norms)
        self._overdue.tell(norms, self._forecaster.longest_by_agent_s)

    def describe(self, status: BagStatus) -> None:
        """An overdue task is expected to run for as long again."""
        for overdue in self._overdue.tasks():
            status.health.overdue.append(overdue)
            status.eta_s = max(status.eta_s, overdue.oldest_s)
        if withheld := self.rulings.long_withheld(TOLD_AFTER_S):
            status.health.withheld.update(withheld)
