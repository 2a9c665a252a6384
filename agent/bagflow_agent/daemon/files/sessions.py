"""Passes questions to this agent's clients, which poll for them."""

import asyncio
import contextlib
import itertools
import time

from bagflow_proto.v1.client_pb2 import ClientAnswer, ClientQuestions
from bagflow_proto.v1.home_pb2 import HomeAnswer, HomeQuestion

_LONG_POLL_S = 5.0
# A client polls again at once, so a client that is silent for this long must be suspended.
_SILENCE_S = 5.0


class HomeSession:
    """The questions that wait for one client, and the bags for which it answers."""

    def __init__(self) -> None:
        self._bags: set[str] = set()
        self._ids = itertools.count(1)
        self._unsent: dict[int, HomeQuestion] = {}
        self._awaited: dict[int, asyncio.Future[HomeAnswer | None]] = {}
        self._has_questions = asyncio.Event()
        self._polls = 0
        self._polled_at = time.monotonic()

    def offer(self, bag: str) -> None:
        self._bags.add(bag)

    def answers_for(self, bag: str) -> bool:
        """False while the client is suspended."""
        return bag in self._bags and (bool(self._polls) or time.monotonic() < self._polled_at + _SILENCE_S)

    async def ask(self, question: HomeQuestion) -> HomeAnswer | None:
        """None if the client has gone or stopped."""
        key = next(self._ids)
        answer = self._awaited[key] = asyncio.get_running_loop().create_future()
        self._unsent[key] = question
        self._has_questions.set()
        try:
            while self.answers_for(question.bag) and not answer.done():
                await asyncio.wait([answer], timeout=_SILENCE_S)
            return answer.result() if answer.done() else None
        finally:
            del self._awaited[key]
            self._unsent.pop(key, None)

    async def poll(self) -> ClientQuestions:
        self._polls += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONG_POLL_S):
                    await self._has_questions.wait()
        finally:
            self._polls -= 1
            self._polled_at = time.monotonic()
        self._has_questions.clear()
        questions, self._unsent = self._unsent, {}
        return ClientQuestions(questions=questions)

    def finish(self, done: ClientAnswer) -> None:
        if (answer := self._awaited.get(done.key)) and not answer.done():
            answer.set_result(done.answer)

    def close(self) -> None:
        for answer in self._awaited.values():
            if not answer.done():
                answer.set_result(None)


class HomeSessions:
    """This agent's clients, of which the newest is asked first."""

    def __init__(self) -> None:
        self._sessions: list[HomeSession] = []

    def open(self) -> HomeSession:
        self._sessions.append(HomeSession())
        return self._sessions[-1]

    def close(self, session: HomeSession) -> None:
        self._sessions.remove(session)
        session.close()

    def serving(self, bag: str) -> HomeSession | None:
        return next((session for session in reversed(self._sessions) if session.answers_for(bag)), None)
