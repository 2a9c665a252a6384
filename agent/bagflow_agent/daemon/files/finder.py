"""Takes a question to whoever can answer for a bag's home just now."""

import asyncio
import contextlib
from collections.abc import Sequence

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.net.failures import Failed
from bagflow_agent.daemon.net.relay import Relay
from bagflow_common.files.disk import refusal
from bagflow_common.files.paths import shown
from bagflow_proto.v1.bag_pb2 import Blob
from bagflow_proto.v1.client_pb2 import Failure
from bagflow_proto.v1.home_pb2 import HomeAnswer, HomeQuestion
from bagflow_proto.v1.relay_pb2 import Question

_REMEMBERED_PATHS = 3


class HomeFinder:
    """Finds who answers for one bag's home. It remembers who answered, so that a survey is rare."""

    def __init__(self, node: Node, relay: Relay, bag: str) -> None:
        self._relay = relay
        self._surveying = asyncio.Lock()
        # A client is most often attached to the keeper.
        self._paths = list(dict.fromkeys([(), tuple(node.path_to_keeper(bag) or ())]))

    async def ask(self, question: HomeQuestion) -> tuple[HomeAnswer, Sequence[int]] | None:
        """The answer, and the way to the agent that has its blob. None if no home is in reach."""
        tried: set[tuple[int, ...]] = set()
        while (path := self._untried(tried)) is not None or (path := await self._survey(question, tried)) is not None:
            tried.add(path)
            if (answer := await self._ask_along(path, question)) is not None:
                self._remember(path)
                return answer, path
        return None

    async def unpin(self, path: Sequence[int], blob: Blob) -> None:
        with contextlib.suppress(Failed):
            await self._relay.ask(path, Question(fetched_from_home=blob))

    def _untried(self, tried: set[tuple[int, ...]]) -> tuple[int, ...] | None:
        return next((path for path in self._paths if path not in tried), None)

    def _remember(self, path: tuple[int, ...]) -> None:
        self._paths = list(dict.fromkeys([path, *self._paths]))[:_REMEMBERED_PATHS]

    async def _survey(self, question: HomeQuestion, tried: set[tuple[int, ...]]) -> tuple[int, ...] | None:
        async with self._surveying:
            if self._untried(tried) is None:  # otherwise the survey before this one has found somebody
                answer = await self._relay.survey(Question(find_home=question))
                for finding in sorted(answer.findings, key=lambda it: -it.rtt_s):
                    self._remember(tuple(finding.path))
            return self._untried(tried)

    async def _ask_along(self, path: Sequence[int], question: HomeQuestion) -> HomeAnswer | None:
        try:
            finding = await self._relay.ask(path, Question(ask_home=question))
        except Failed as error:
            if error.kind == Failure.KIND_UNAVAILABLE:
                return None
            return refusal(f"cannot get {shown(question.file or question.directory)} from its home: {error}")
        return finding.home_answer if finding.HasField("home_answer") else None
