"""Tells exactly which of the calls on the mesh have started, for `cancel` and `running`.

Agents normally start calls without telling the client. To find out, the client has every agent gate
the calls up to some number, and say which of those it has started. An agent then starts a gated call
only with the client's consent, so from there on the client knows, and decides, without asking again.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Container, Sequence

from pyroaring import BitMap

from bagflow.errors import Error
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.client_pb2 import StartedCalls


class StartGate:
    """The calls that are known to have started. Only the loop's thread changes it."""

    def __init__(self, ask_agents: Callable[[int], Awaitable[StartedCalls]], wanted: Container[int]) -> None:
        self.started = BitMap()
        self.known_upto = 0  # up to this number, a call that is not in `started` has not started
        self._gated_upto = 0
        self._ask_agents = ask_agents
        self._wanted = wanted
        self._asking = asyncio.Lock()
        self._has_runners = False

    def greet_agent(self) -> int:
        """Returns the number up to which calls are gated. Every agent hears it before it runs its first call."""
        self._has_runners = True
        return self._gated_upto

    def consent(self, numbers: Sequence[int]) -> list[int]:
        """Returns those of the gated calls that may start."""
        allowed = [number for number in numbers if number in self._wanted]
        self.started.update(allowed)
        return allowed

    async def find_out(self, number: int, gate_upto: int) -> bool:
        """Returns whether `started` now tells the truth up to `number`. It does not if some agent is silent."""
        async with self._asking:
            if self.known_upto < number:
                self._gated_upto = max(self._gated_upto, gate_upto)
                with contextlib.suppress(Error):
                    answer = await self._ask_agents(self._gated_upto) if self._has_runners else StartedCalls()
                    self.started |= unpack(answer.tasks)
                    if not answer.is_partial:
                        self.known_upto = self._gated_upto
            return number <= self.known_upto
