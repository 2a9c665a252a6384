"""The agent's line to a supervisor. It passes the supervisor's questions on to the home."""

import asyncio
import logging
import os
from collections.abc import Callable
from typing import Any

from bagflow_agent.execution.launching.messages import Decoder, encode
from bagflow_agent.execution.mirror import messages
from bagflow_agent.execution.mirror.files import to_entry
from bagflow_agent.execution.mirror.home import Home, MirroredSoftware, TaskView, Withheld
from bagflow_agent.execution.mirror.messages import Plain, Question
from bagflow_agent.execution.mirror.sharing import SharedDirectories
from bagflow_common.files.directories import Unfit
from bagflow_common.files.paths import shown
from bagflow_proto.v1.bag_pb2 import Task

_log = logging.getLogger(__name__)

_APPLIED_REMEMBERED = 1000


class SupervisorLink(asyncio.Protocol):
    """Receives a supervisor's reports, and answers its questions from the home."""

    def __init__(self, home: Home, software: MirroredSoftware, sharing: SharedDirectories) -> None:
        self.on_trouble: Callable[[], None] = lambda: None
        self.task = Task()  # the latest, for questions that come between tasks
        self.tasks: dict[int, Task] = {}
        self.views: dict[int, TaskView] = {}  # of those that have ancestors
        self.unapplied: dict[int, int] = {}  # the calls that changed something, by their turn in this mirror
        self.ended_count = 0
        self.is_closed = False
        self._home = home
        self._software = software
        self._sharing = sharing
        self._decoder = Decoder()
        self._messages: asyncio.Queue[Plain | None] = asyncio.Queue()
        self._answers: dict[asyncio.Task[None], int] = {}

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            if message[0] == messages.ASK:
                answer = asyncio.create_task(self._answer(self.tasks.get(message[1], self.task), message[2]))
                self._answers[answer] = message[1]
                answer.add_done_callback(self._answers.pop)
            elif message[0] == messages.TROUBLE:
                self.on_trouble()
            else:
                self._messages.put_nowait(message)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_closed = True
        self._messages.put_nowait(None)
        for answer in self._answers:
            answer.cancel()
        self.on_trouble()

    def send(self, *message: Any) -> None:
        if not self._transport.is_closing():
            self._transport.write(encode(message))

    async def receive(self) -> Plain | None:
        """None once the supervisor has ended."""
        if (message := await self._messages.get()) is None:
            self._messages.put_nowait(None)
        return message

    @property
    def has_message(self) -> bool:
        return not self._messages.empty()

    def drop_questions(self, task: int) -> None:
        for answer, number in self._answers.items():
            if number == task:
                answer.cancel()

    def close(self) -> None:
        self._transport.abort()

    async def _answer(self, task: Task, question: Question) -> None:
        kind, path, name = question
        view = self.views.get(task.number)
        try:
            if kind == messages.LISTING:
                self.send(kind, question, *await self._list(task, path or b"/", name))
            elif kind == messages.SOFTWARE:
                await self._software.bring(path)
                self.send(kind, question)
            elif kind == messages.ENTRY and view:
                self.send(kind, question, to_entry(await view.entry(path)))
            else:
                content = await (view.read(path) if view else self._home.read(task, path))
                data = content.data if isinstance(content.data, bytes) else os.fspath(content.data)
                self.send(kind, question, to_entry(content.file), content.file.digest, data)
        except Withheld as refusal:
            self.send(messages.REFUSAL, question, refusal.errno, str(refusal))
        except Unfit as unfit:
            self.send(messages.REFUSAL, question, 0, str(unfit))
        except OSError as error:
            self.send(messages.REFUSAL, question, 0, f"cannot bring {shown(path)} here: {error}")
        except Exception as error:  # the task must not wait for ever
            _log.exception("asking the home about %s", shown(path))
            self.send(messages.REFUSAL, question, 0, f"cannot bring {shown(path)} here: {error!r}")

    async def _list(self, task: Task, directory: bytes, name: bytes | None) -> messages.PlainListing:
        view = self.views.get(task.number)
        listing = await (view.list(directory, name) if view else self._home.list(task, directory, name))
        is_shared = await self._sharing.has(directory, listing.fingerprint)
        unapplied = [turn for turn, number in self.unapplied.items() if number not in listing.applied]
        if len(self.unapplied) - len(unapplied) > _APPLIED_REMEMBERED:
            self.unapplied = {turn: self.unapplied[turn] for turn in unapplied}
        return messages.PlainListing(
            {file.path: to_entry(file) for file in listing.entries},
            listing.is_whole,
            listing.as_of,
            is_shared,
            unapplied,
            self.ended_count,
        )
