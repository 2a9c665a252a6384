"""Remembers which agents have said that they cannot prepare a bag, so that the user hears of each cause once."""

from collections.abc import Callable

from bagflow_proto.v1.client_pb2 import BagStatus
from bagflow_proto.v1.home_pb2 import PauseNotice


class PauseNotices:
    """Those of one bag."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._told: set[tuple[str, str]] = set()

    def show(self, notice: PauseNotice) -> None:
        if (notice.agent, notice.reason) not in self._told:
            self._told.add((notice.agent, notice.reason))
            self._tell(f"warning: agent {notice.agent} is paused for this bag: {notice.reason}")

    def hide_told(self, status: BagStatus) -> None:
        """Keep the warnings that are drawn from a status from repeating them."""
        for share in status.shares:
            if (share.agent, share.unfit) in self._told:
                share.paused, share.unfit = False, ""
