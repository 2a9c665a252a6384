"""Tells the user how joining goes, and gives up when the mesh will never accept this agent."""

import asyncio
import logging
from collections.abc import Sequence

from bagflow_agent.daemon.net.dialling import DialError
from bagflow_overlay.actions import Dial
from bagflow_proto.v1.agent_pb2 import AgentInfo

log = logging.getLogger(__name__)


class Joining:
    """Follows the dials to the addresses of --join."""

    def __init__(self, seeds: Sequence[str]) -> None:
        self.refused = asyncio.Event()
        self._seeds = set(seeds)
        self._failures: dict[str, DialError] = {}
        self.has_joined = False

    def is_seed(self, dial: Dial) -> bool:
        return not dial.peer and not self._seeds.isdisjoint(dial.addresses)

    def linked(self, peer: AgentInfo, dial: Dial | None) -> None:
        if not self.has_joined:
            self.has_joined = True
            log.info("joined the mesh through %s" if dial or self._seeds else "%s has joined", peer.name)

    def failed(self, dial: Dial, error: DialError) -> None:
        """An agent that has once joined stays whoever refuses it, since it may have the last copy of a bag."""
        if not self.is_seed(dial):
            return
        for address in sorted(self._seeds.intersection(dial.addresses)):
            is_news = str(error) != str(self._failures.get(address))
            self._failures[address] = error
            if is_news and error.is_refusal:
                log.error("cannot join %s: %s", address, error)
            elif is_news and not self.has_joined:
                log.warning("cannot reach %s, and will keep trying: %s", address, error)
        has_tried_all = len(self._failures) == len(self._seeds)
        if not self.has_joined and has_tried_all and any(each.is_refusal for each in self._failures.values()):
            self.refused.set()
