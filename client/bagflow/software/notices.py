"""Shows what agents say about a bag's software, each thing once."""

from collections.abc import Callable

from bagflow_proto.v1.client_pb2 import BagStatus
from bagflow_proto.v1.home_pb2 import AgentNotice


class AgentNotices:
    """The notices of one bag that the user has been shown."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._told: set[tuple[str, str]] = set()

    def show(self, notice: AgentNotice) -> None:
        if (notice.agent, notice.reason) not in self._told:
            self._told.add((notice.agent, notice.reason))
            effect = "is paused for this bag" if notice.is_paused else "differs from your environment"
            self._tell(f"warning: agent {notice.agent} {effect}: {notice.reason}")

    def hide_told(self, status: BagStatus) -> None:
        """Keep the warnings that are drawn from a status from repeating them."""
        for share in status.shares:
            if (share.agent, share.unfit) in self._told:
                share.paused, share.unfit = False, ""
