"""Tells the node and the log when storage fails, and when it works again."""

import asyncio
import logging

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.steps import Steps

log = logging.getLogger(__name__)

# How long a blob that did not fit counts as trouble: enough for a keeper to notice and turn to another agent.
_BLOB_TROUBLE_S = 5.0


class StorageHealth:
    """Merges the ledger's trouble and the content store's into the one message that the node has."""

    def __init__(self, node: Node, steps: Steps) -> None:
        self._node, self._steps = node, steps
        self._ledger_trouble = self._blob_trouble = ""

    def report_ledger(self, trouble: str) -> None:
        """An empty message says that the ledger works."""
        self._update(trouble, self._blob_trouble)

    def report_blob(self, trouble: str) -> None:
        if not self._blob_trouble:
            asyncio.get_running_loop().call_later(_BLOB_TROUBLE_S, lambda: self._update(self._ledger_trouble, ""))
        self._update(self._ledger_trouble, trouble)

    def _update(self, ledger_trouble: str, blob_trouble: str) -> None:
        self._ledger_trouble, self._blob_trouble = ledger_trouble, blob_trouble
        if (trouble := ledger_trouble or blob_trouble) != self._node.storage_trouble:
            log.warning("%s", trouble or "storage works again")
            self._node.set_storage_trouble(trouble)
            self._steps.request()
