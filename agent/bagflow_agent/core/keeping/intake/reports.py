"""Takes in what a bag's holders report."""

from dataclasses import dataclass

from bagflow_agent.core.keeping.beacons import CLAIMS_GAP_S, Beacons
from bagflow_agent.core.keeping.forecaster import Forecaster
from bagflow_agent.core.keeping.health.watch import HealthWatch
from bagflow_agent.core.keeping.intake.requests import ClientRequests
from bagflow_agent.core.keeping.tasks.results import PendingResults
from bagflow_agent.core.keeping.tasks.running import RunningTasks
from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.keeping.term.copies import Copies
from bagflow_agent.core.shared.context import Context
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.peer_pb2 import Letter, Report


@dataclass(slots=True)
class ReportReader:
    """Passes a report's claims, activities and results to the keeper's parts that need them."""

    _context: Context
    _bag: str
    _window: Window
    _running: RunningTasks
    _copies: Copies
    _requests: ClientRequests
    _health: HealthWatch
    _forecaster: Forecaster
    _beacons: Beacons
    _results: PendingResults
    has_seen_a_start: bool = False

    def read(self, report: Report, is_resigning: bool) -> None:
        window, context = self._window, self._context
        context.wake(self._bag)
        if report.claimed:
            window.claim(claimed := unpack(report.claimed), may_run=True)
            if claimed.intersect(window.doubted):
                self._beacons.hurry(CLAIMS_GAP_S)
        if report.reissued:
            window.claim(unpack(report.reissued), may_run=False)
        for returned in report.returned:
            window.followers_returned(unpack(returned.tasks), returned.issue)
        for activity in report.activities:
            self._running.heard(activity, context.now)
            self.has_seen_a_start |= bool(activity.running)
            # A copy that takes over must know which tasks were running on this agent.
            for peer in self._copies.chosen() if activity.agent == context.me.id else ():
                context.outbox.post(Letter(bag=self._bag, path=[context.me.id, peer], activity=activity))
        self._running.gone(report.gone, context.now)
        self._running.learn(report.results)
        self._requests.note_results(report.results)
        self._health.rulings.learn(report)
        if self._forecaster.learn(report.results):
            self._beacons.hurry()
        # Holders send results again until they are settled, so dropping some only delays them.
        if not is_resigning and not context.storage_trouble:
            self._results.accept(report.results)
