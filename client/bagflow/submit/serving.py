"""Answers agents' questions about the homes of bags, for as long as a session is open."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from bagflow.errors import Error, InputError, StorageError
from bagflow.software.notices import AgentNotices
from bagflow.software.supply import SoftwareSupply, as_file
from bagflow.transport.connection import Broken, Connection
from bagflow.transport.remote import RemoteBag, list_bags
from bagflow.transport.session import Session
from bagflow.transport.uploads import Upload
from bagflow_common.background import Background
from bagflow_common.files.directories import directory_fingerprint, directory_of, is_same_directory
from bagflow_common.files.disk import READ_TRIES, HomeDisk, refusal
from bagflow_common.files.inherited.ancestors import ancestors_of
from bagflow_common.files.inherited.homes import serves_files
from bagflow_common.files.inherited.journals import answer_appends
from bagflow_common.software.addresses import is_software_address
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory
from bagflow_proto.v1.client_pb2 import BagStatus, ClientAnswer, Nothing, Request
from bagflow_proto.v1.home_pb2 import HomeAnswer, HomeQuestion

_log = logging.getLogger("bagflow")

_PAUSE_S = 1.0
_STEPS_AT_ONCE = 32


def is_at_home(spec: BagSpec) -> bool:
    """Whether this machine has the directory from which a bag was submitted, or a new directory at the same path."""
    return _is_here(directory_of(spec))


def _is_here(directory: Directory) -> bool:
    if not directory.fingerprint:
        return False
    try:
        ours = directory_fingerprint(directory.path)
    except (OSError, ValueError):
        return False
    return is_same_directory(ours, directory.fingerprint) or ours.split()[1:] == directory.fingerprint.split()[1:]


def serve_home(
    session: Session,
    spec: BagSpec,
    *,
    roots: Iterable[bytes] = (),
    submitted: Callable[[], int] = lambda: 0,
    applied: Callable[[], bytes] = bytes,
    answer: Callable[[bytes], bytes] | None = None,
    tell: Callable[[str], None] = _log.warning,
) -> SoftwareSupply | None:
    """Serve a bag's files and packages until the session is closed, if this machine has them.

    The bag need not exist yet. `tell` gets what agents have to say to the user.
    The other keywords are for an Executor. Tasks may read `roots` as freely as the bag's directory,
    `submitted` counts the calls so far, `applied` packs the set of calls whose changes are on the disk,
    and `answer`, which a streamed bag has too, takes opaque questions and may raise LookupError.
    """
    is_mirrored = spec.HasField("command") and spec.command.directory.kind == Directory.KIND_SUBMITTERS
    has_files = (answer is not None and spec.HasField("calls")) or (serves_files(spec) and is_at_home(spec))
    has_software = _is_here(spec.software.prefix) or (spec.HasField("setup") and not spec.HasField("software"))
    # A client that offered a mirrored bag's home without its files would hide the snapshot that has them.
    if not (answer or has_files or (has_software and spec.HasField("command") and not is_mirrored)):
        return None
    if (server := _servers.get(session)) is None:
        server = _servers[session] = _HomeServer()
        session.accompany(server.serve(session)).add_done_callback(lambda _: _servers.pop(session))
    disk = HomeDisk(spec, roots) if has_files else None
    server.add(
        spec.id, _Home(spec, disk, submitted, applied, answer, SoftwareSupply(spec.software), AgentNotices(tell))
    )
    return server.homes[spec.id].software


async def serve_earlier_steps(bag: RemoteBag) -> list[tuple[RemoteBag, bool]]:
    """Serve the homes of the steps before a bag. Returns those that are left, with whether each home is here."""
    turns = asyncio.Semaphore(_STEPS_AT_ONCE)

    async def find(bag_id: str) -> list[BagStatus]:
        async with turns:
            return [status for status in await list_bags(bag.session, bag_id) if status.bag == bag_id]

    ancestors = ancestors_of(bag.spec.inheritance).list
    found = await asyncio.gather(*(find(each.bag) for each in ancestors if each.directory))
    steps = [RemoteBag(bag.session, status.spec) for statuses in found for status in statuses]
    for step in steps:
        serve_home(bag.session, step.spec)
    return [(step, is_at_home(step.spec)) for step in steps]


def hide_told_pauses(session: Session, status: BagStatus) -> None:
    if (server := _servers.get(session)) and (home := server.homes.get(status.bag)):
        home.notices.hide_told(status)


@dataclass(frozen=True, slots=True)
class _Home:
    """What this client needs in order to answer for one bag."""

    spec: BagSpec
    disk: HomeDisk | None
    submitted: Callable[[], int]
    applied: Callable[[], bytes]
    answer: Callable[[bytes], bytes] | None
    software: SoftwareSupply
    notices: AgentNotices


class _HomeServer:
    """Answers for all of a session's bags through one poll, since an agent limits the requests in flight."""

    def __init__(self) -> None:
        self.homes: dict[str, _Home] = {}
        self._connection: Connection | None = None
        self._requests = Background()

    def add(self, bag: str, home: _Home) -> None:
        if self.homes.setdefault(bag, home) is home and self._connection:
            self._connection.offer_home(bag)

    async def serve(self, session: Session) -> None:
        while True:
            try:
                connection = await session.connect()
            except Error:
                await asyncio.sleep(_PAUSE_S)
                continue
            try:
                with contextlib.suppress(Broken, Error):
                    await self._serve_on(connection)
            finally:
                self._connection = None
                await self._requests.cancel()
            if not connection.trouble:
                await asyncio.sleep(_PAUSE_S)
            elif connection.is_temporary:  # connecting from here could restart the temporary agents
                await session.replacement_of(connection)

    async def _serve_on(self, connection: Connection) -> None:
        self._connection = connection
        for bag in self.homes:
            connection.offer_home(bag)
        while True:
            asked = (await connection.send(Request(await_questions=Nothing()))).client_questions
            for key, question in asked.questions.items():
                self._requests.start(self._run(connection, key, question))

    async def _run(self, connection: Connection, key: int, question: HomeQuestion) -> None:
        home = self.homes[question.bag]
        as_of, applied = home.submitted(), home.applied() if question.directory else b""
        try:
            answer = await _answer(home, question, connection)
        except Broken:
            return
        except Exception as error:  # a task must not wait for ever
            _log.debug("cannot answer for bag %s", question.bag, exc_info=True)
            answer = refusal(str(error) if isinstance(error, Error) else f"the bag's client failed: {error!r}")
        answer.as_of, answer.applied = as_of, applied
        await _send(connection, Request(client_answer=ClientAnswer(key=key, answer=answer)))


_servers: dict[Session, _HomeServer] = {}  # of the open sessions


async def _send(connection: Connection, request: Request) -> None:
    with contextlib.suppress(Broken, Error):
        await connection.send(request)


async def _answer(home: _Home, question: HomeQuestion, connection: Connection) -> HomeAnswer:
    if question.HasField("opaque"):
        return _ask_executor(home, question)
    if question.HasField("notice"):
        home.notices.show(question.notice)
        return HomeAnswer()
    try:
        if is_software_address(question.file):
            await connection.upload(upload := await asyncio.to_thread(home.software.upload, question.file))
            return HomeAnswer(file=as_file(question.file, upload))
        if home.disk and question.only_appends:
            return await asyncio.to_thread(answer_appends, home.disk, home.spec.inheritance, question)
        return await _read(home.disk, question, connection) if home.disk else refusal("its client lacks the directory")
    except StorageError as error:
        return refusal(str(error), lacks_room=True)


def _ask_executor(home: _Home, question: HomeQuestion) -> HomeAnswer:
    if home.answer is None:
        return refusal("the bag's client is not an Executor")
    try:
        return HomeAnswer(opaque=home.answer(question.opaque))
    except LookupError as error:
        return refusal(str(error))


async def _read(disk: HomeDisk, question: HomeQuestion, connection: Connection) -> HomeAnswer:
    tries_left = READ_TRIES
    while True:
        reading = await asyncio.to_thread(disk.answer, question)
        try:
            if reading.blob:
                await connection.upload(Upload(reading.blob, reading.content, reading.path))
            return reading.answer
        except InputError:  # the file changed after it was hashed
            if not (tries_left := tries_left - 1):
                raise
