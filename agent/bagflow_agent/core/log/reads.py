"""Paces a keeper's reads of tasks or values from its own ledger."""

from pyroaring import BitMap

from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.versions import Version


class LedgerReads:
    """Allows one read at a time. A read that has found nothing is repeated only once the log has grown."""

    def __init__(self, state: BagState) -> None:
        self.is_busy = False
        self._state = state
        self._fruitless: tuple[Version, BitMap] | None = None

    def begin(self, tasks: BitMap, most: int) -> list[int]:
        """Returns the numbers to read now, if any."""
        if self.is_busy or not tasks or self._fruitless == (self._state.version, first := tasks[:most]):
            return []
        self.is_busy, self._fruitless = True, (dict(self._state.version), first)
        return list(first)

    def end(self, has_found: bool) -> None:
        self.is_busy = False
        if has_found:
            self._fruitless = None
