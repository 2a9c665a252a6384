"""Questions to agents that need not be neighbours: along a path, or to everyone in an echo wave.

Each hop asks the next and waits, so a broken link fails every question across it at once.
"""

import asyncio
import contextlib
import copy
import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence

from cachetools import FIFOCache

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.net.failures import Failed, failure_of, unavailable, unknown_request
from bagflow_common.background import Background
from bagflow_proto.limits import MAX_BAGS, MAX_MESSAGE_BYTES, MIB
from bagflow_proto.v1.relay_pb2 import Answer, Finding, Question, Relayed, Survey

Handler = Callable[[Question], Awaitable[Finding | None]]

# Longer than a silent link lives, so that a survey normally ends because all have answered or are gone.
SURVEY_BUDGET_S = 8.0
# Each hop keeps back this share of its budget for the way home.
_SURVEY_MARGIN = 0.05
_REMEMBERED_SURVEYS = 16_384
# Only a backstop: a request may wait for a large blob on a slow link, and dead links are noticed anyway.
_ANSWER_TIMEOUT_S = 3600.0
_MAX_QUESTIONS_PER_LINK = 1024
# Clients may watch every bag at once, and a watch takes little room while it waits.
_MAX_WATCHES_PER_LINK = 2 * MAX_BAGS
_MAX_HOPS = 128


class Relay:
    """Passes questions and answers between agents. `handler_for` finds who answers a topic at this agent."""

    def __init__(
        self, node: Node, send: Callable[[int, Relayed], Awaitable[None]], handler_for: Callable[[str], Handler | None]
    ) -> None:
        self._node, self._send, self._handler_for = node, send, handler_for
        self._ids = itertools.count(1)
        self._awaited: defaultdict[int, dict[int, asyncio.Future[Answer]]] = defaultdict(dict)
        self._serving: defaultdict[int, Background] = defaultdict(Background)
        self._watching: defaultdict[int, Background] = defaultdict(Background)
        self._watches_asked = Counter[int]()  # those among the awaited
        self._surveys: FIFOCache[int, None] = FIFOCache(_REMEMBERED_SURVEYS)

    async def ask(self, path: Sequence[int], question: Question) -> Finding:
        """Ask the agent at the end of the path, or this one if the path is empty. Raises `Failed`."""
        question.onward[:] = path
        answer = await self._pass_on(question)
        return answer.findings[0] if answer.findings else Finding(path=path)

    async def survey(self, question: Question, max_rtt_s: float = 0.0, budget_s: float = SURVEY_BUDGET_S) -> Answer:
        """Ask every agent, this one included, until all have answered or one is decisive."""
        question.survey.CopyFrom(Survey(nonce=random.getrandbits(64), budget_s=budget_s, max_rtt_s=max_rtt_s))
        return await self._spread(question)

    async def ask_each(self, paths: Sequence[Sequence[int]], question: Question, budget_s: float) -> Answer:
        """Ask along all of these paths at once, until all have answered or one is decisive."""
        asking = [asyncio.create_task(self._ask_or_partial(path, copy.deepcopy(question))) for path in paths]
        merged = Answer()
        try:
            async with asyncio.timeout(budget_s):
                for next_answer in asyncio.as_completed(asking):
                    answer = await next_answer
                    merged.MergeFrom(answer)
                    if any(finding.decisive for finding in answer.findings):
                        break
        except TimeoutError:
            merged.partial = True
        finally:
            for task in asking:
                task.cancel()
        return merged

    def receive(self, peer: int, message: Relayed) -> None:
        if message.HasField("answer"):
            awaited = self._awaited[peer].get(message.id)
            if awaited and not awaited.done():
                awaited.set_result(message.answer)
            return
        is_watch = _is_watch(message.question)
        serving = (self._watching if is_watch else self._serving)[peer]
        most = _MAX_WATCHES_PER_LINK if is_watch else _MAX_QUESTIONS_PER_LINK
        if len(serving) < 2 * most:  # a flood gets no answers
            serving.start(self._serve(peer, message, len(serving) >= most))

    def link_down(self, peer: int) -> None:
        for awaited in self._awaited.pop(peer, {}).values():
            if not awaited.done():
                awaited.set_result(Answer(failure=failure_of(unavailable("a link on the way went down"), "")))
        for task in (*self._serving.pop(peer, ()), *self._watching.pop(peer, ())):
            task.cancel()

    async def close(self) -> None:
        serving = [task for tasks in (*self._serving.values(), *self._watching.values()) for task in tasks]
        for peer in [*self._awaited, *self._serving, *self._watching]:
            self.link_down(peer)
        await asyncio.gather(*serving, return_exceptions=True)

    async def _serve(self, peer: int, message: Relayed, overloaded: bool) -> None:
        question = message.question
        question.back.insert(0, peer)
        try:
            if overloaded or len(question.back) > _MAX_HOPS:
                raise unavailable(f"agent {self._node.me.name} is passing on too many requests")
            answer = await (self._spread(question) if question.HasField("survey") else self._pass_on(question))
        except Exception as error:
            answer = Answer(failure=failure_of(error, self._node.me.name))
        reply = Relayed(id=message.id)
        reply.answer.CopyFrom(answer)  # a constructor would copy a blob's chunk several times
        with contextlib.suppress(ConnectionError):
            await self._send(peer, reply)

    async def _pass_on(self, question: Question) -> Answer:
        if question.onward:
            return await self._ask_neighbour(question.onward.pop(0), question)
        handler = self._handler_for(question.WhichOneof("topic") or "")
        if handler is None:
            raise unknown_request(self._node.me.name)
        answer = Answer()
        if (finding := await handler(question)) is not None:
            answer.findings.add().CopyFrom(finding)
        return answer

    async def _ask_neighbour(self, peer: int, question: Question) -> Answer:
        awaited, watches, is_watch = self._awaited[peer], self._watches_asked[peer], _is_watch(question)
        if watches >= _MAX_WATCHES_PER_LINK if is_watch else len(awaited) - watches >= _MAX_QUESTIONS_PER_LINK:
            raise unavailable(f"agent {self._node.me.name} is passing on too many requests")
        number = next(self._ids)
        self._watches_asked[peer] += is_watch
        awaited[number] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                await self._send(peer, Relayed(id=number, question=question))
                answer = await awaited[number]
        except (ConnectionError, TimeoutError) as error:
            raise unavailable("a link on the way is down") from error
        finally:
            del awaited[number]
            self._watches_asked[peer] -= is_watch
            if not self._watches_asked[peer]:
                del self._watches_asked[peer]
            if not awaited and self._awaited.get(peer) is awaited:
                del self._awaited[peer]
        if answer.HasField("failure"):
            raise Failed(answer.failure.kind, answer.failure.message)
        neighbour = self._node.overlay.neighbours.get(peer)
        for finding in answer.findings:
            finding.path.insert(0, peer)
            finding.rtt_s += neighbour.rtt.floor_s if neighbour else 0.0
        return answer

    async def _ask_or_partial(self, path: Sequence[int], question: Question) -> Answer:
        question.onward[:] = path
        try:
            return await self._pass_on(question)
        except Failed:
            return Answer(partial=True)

    async def _spread(self, question: Question) -> Answer:
        survey = question.survey
        if survey.nonce in self._surveys:
            return Answer()
        self._surveys[survey.nonce] = None
        answer = await self._pass_on(question)
        if any(finding.decisive for finding in answer.findings):
            return answer
        budget_s = min(SURVEY_BUDGET_S, survey.budget_s)
        survey.budget_s = budget_s * (1 - _SURVEY_MARGIN)
        paths = [
            [peer]
            for peer, neighbour in self._node.overlay.neighbours.items()
            if peer not in question.back and neighbour.rtt.floor_s <= (survey.max_rtt_s or math.inf)
        ]
        answer.MergeFrom(await self.ask_each(paths, question, budget_s))
        if answer.ByteSize() > MAX_MESSAGE_BYTES - MIB:  # sending it would break the link
            return Answer(partial=True)
        return answer


def _is_watch(question: Question) -> bool:
    return question.HasField("request") and question.request.HasField("watch")
