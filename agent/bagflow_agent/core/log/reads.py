"""Paces a keeper's reads of tasks or values from its own ledger."""

from pyroaring import BitMap

from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.versions import Version


class LedgerReads:
    """Allows one read at a time. What the ledger lacks is asked for again only once it has grown."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._asked, self._lacking = BitMap(), BitMap()
        self._version: Version = {}  # at the last read

    @property
    def is_busy(self) -> bool:
        return bool(self._asked)

    def begin(self, tasks: BitMap, most: int) -> list[int]:
        """Returns the numbers to read now, if any."""
        if self._asked or not tasks:
            return []
        if self._version != self._replica.stored:
            self._version, self._lacking = dict(self._replica.stored), BitMap()
        self._asked = (tasks - self._lacking)[:most]
        return list(self._asked)

    def end(self, has_found: bool) -> None:
        if not has_found:
            self._lacking |= self._asked
        self._asked = BitMap()
