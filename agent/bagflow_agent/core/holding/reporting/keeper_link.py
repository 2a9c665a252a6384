"""A holder's way to a bag's keeper, which may be this same agent."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from bagflow_agent.core.routing.routes import Routes
from bagflow_agent.core.shared.context import Context
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.peer_pb2 import Letter, PermitRequest, Report

_URGENT_FIELDS = ("claimed", "reissued", "activities", "gone", "returned")


class LocalKeeper(Protocol):
    """What a holder needs of a keeper on the same agent."""

    @property
    def waiting_count(self) -> int: ...
    @property
    def has_blocked_children(self) -> bool: ...
    def release_followers(self, tasks: Sequence[Task], most: int, most_bytes: int) -> list[Task]: ...
    @property
    def has_relatives(self) -> bool: ...
    def is_small(self, slots: int) -> bool: ...
    def release(self, queued: int) -> list[Task]: ...
    def can_release(self, queued: int) -> bool: ...
    def receive_report(self, report: Report) -> None: ...
    def receive_permit_request(self, path_back: Sequence[int], request: PermitRequest) -> None: ...


class KeeperLink:
    """Carries reports and requests for permits to the keeper of any bag."""

    def __init__(self, context: Context, routes: Routes, local: Mapping[str, LocalKeeper]) -> None:
        self.local = local
        self._context = context
        self._routes = routes

    def reaches(self, bag: str) -> bool:
        return bag in self.local or self._routes.path(bag) is not None

    def send_report(self, report: Report, size_bytes: int = 0) -> None:
        outbox = self._context.outbox
        if (keeper := self.local.get(report.bag)) is not None:
            keeper.receive_report(report)
        elif path := self._routes.path(report.bag):
            # Claims must not wait behind bulk data, or a slow link would cost a lease.
            if report.claimed or report.reissued or report.activities or report.gone or report.returned:
                fields = {name: getattr(report, name) for name in _URGENT_FIELDS}
                outbox.control(path[0]).reports.add(bag=report.bag, **fields)
                for name in fields:
                    report.ClearField(name)
            if report.results:
                outbox.frame_for(path[0], size_bytes).reports.append(report)

    def request_permit(self, bag: str, request: PermitRequest) -> None:
        me = self._context.me.id
        if (keeper := self.local.get(bag)) is not None:
            keeper.receive_permit_request([me], request)
        elif path := self._routes.path(bag):
            self._context.outbox.post(Letter(bag=bag, path=[me, *path], permit_request=request))
