"""Named bags without a mesh. Each name has a ledger of its own under the user's state directory.

Whoever holds a store's lock runs its temporary agents, and others go through those. If the holder goes, their
sessions look for the store again, and one of them takes it over.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from bagflow.connecting.local_mesh import LocalMesh, MeshShape
from bagflow.errors import InputError, StorageError, UnreachableError, as_input_error
from bagflow.transport.remote import RemoteBag, await_agents, is_running, list_bags
from bagflow.transport.session import Session
from bagflow_common.errors import BadInput
from bagflow_common.files.host_mark import HOLDER_FILE, holder_elsewhere
from bagflow_common.security.keys import read_key, write_new_key
from bagflow_proto.v1.client_pb2 import Bags, BagStatus

_QUIET_WAIT_S = 3.0
_CONNECT_TRIES = 20


def stores_root() -> Path:
    import platformdirs

    return platformdirs.user_state_path("bagflow") / "named"


def store_path(name: str) -> Path:
    return stores_root() / hashlib.sha256(name.encode()).hexdigest()[:32]


class NamedStore:
    """The bags of one name on this machine, and the temporary agents that serve them."""

    def __init__(self, path: Path, shape: MeshShape, tell: Callable[[str], None]) -> None:
        self._path = path
        self._ledger = path / "ledger"
        self._address_file = path / "door"  # where the holder's agent listens
        self._summary = path / "summary"  # the bags' statuses, while nobody holds the store and nothing is unfinished
        self._shape = shape
        self._tell = tell
        self._runs_tasks = False
        self._has_joined = False
        self._agents_lock = asyncio.Lock()
        self._lock_fd: int | None = None
        self._mesh: LocalMesh | None = None
        self._session: Session | None = None

    async def open(self, *, to_run: bool) -> Session:
        """Without `to_run`, the agent that starts has no slots."""
        if to_run and not self._runs_tasks:
            self._runs_tasks, self._has_joined = True, False
            await self.release()
        session = self._session = self._session or Session(self._locate, self._key())
        for tries_left in reversed(range(_CONNECT_TRIES)):
            try:
                await session.connect()
                break
            except UnreachableError:
                if self._mesh or not tries_left:
                    raise
                await asyncio.sleep(0.1)  # the holder was just leaving
        if to_run and self._mesh:
            await await_agents(session, self._mesh.count)
        self._has_joined = True
        return session

    async def bags(self) -> Sequence[BagStatus]:
        """Starts an agent only if the summary is missing."""
        with contextlib.suppress(FileNotFoundError, DecodeError):
            return Bags.FromString(self._summary.read_bytes()).bags
        if not self._ledger.exists():
            return []
        return await list_bags(await self.open(to_run=False))

    async def release(self, *, only_if_idle: bool = False) -> None:
        """Stop the agents. The session stays usable, and would start them again."""
        async with self._agents_lock:
            if self._mesh:
                bags = None
                try:
                    async with _own_session(self._mesh) as session:
                        bags = await list_bags(session)
                except UnreachableError:
                    pass
                if only_if_idle and any(map(is_running, bags or ())):
                    return
                if self._session:
                    await self._session.hang_up()
                await self._stop(bags)
            if self._lock_fd is not None:
                fcntl.flock(self._lock_fd, fcntl.LOCK_UN)
                os.close(self._lock_fd)
                self._lock_fd = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()
        await self.release()

    def _key(self) -> bytes:
        with as_input_error():
            try:
                return write_new_key(self._path / "key")
            except BadInput:
                if not (self._path / "key").exists():
                    raise
                return read_key(self._path / "key")

    async def _locate(self) -> list[str]:
        tell_at: float | None = time.monotonic() + _QUIET_WAIT_S
        async with self._agents_lock:
            while not self._mesh:
                if self._try_lock():
                    await self._take_over()
                    break
                with contextlib.suppress(FileNotFoundError):
                    holder = json.loads(self._address_file.read_bytes())
                    if holder["host"] != os.uname().nodename:
                        raise _in_use_on(holder["host"])
                    if holder["runs_tasks"] or not self._runs_tasks:
                        return [holder["address"]]
                    if tell_at and time.monotonic() > tell_at:
                        self._tell(f"waiting for process {holder['pid']}, which is reading the bags of this name")
                        tell_at = None
                await asyncio.sleep(0.05)
            assert self._mesh
            return await asyncio.to_thread(self._mesh.addresses)

    def _try_lock(self) -> bool:
        try:
            if self._lock_fd is None:
                self._lock_fd = os.open(self._path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise StorageError(f"cannot lock {self._path}: {error.strerror}") from None
        return True

    async def _take_over(self) -> None:
        if host := await asyncio.to_thread(holder_elsewhere, self._ledger / HOLDER_FILE):
            raise _in_use_on(host)
        self._address_file.unlink(missing_ok=True)
        is_resuming = self._runs_tasks and self._has_joined
        if self._ledger.exists() and not self._summary.exists() and not is_resuming:
            # The last holder was killed. What it left unfinished must not start again unasked.
            async with _own_session(self._start(runs_tasks=False, announce=False)) as session:
                for bag in filter(is_running, await list_bags(session)):
                    await RemoteBag(session, bag.spec).cancel()
            await self._stop(None)
        self._summary.unlink(missing_ok=True)
        self._start(runs_tasks=self._runs_tasks, announce=True)

    def _start(self, *, runs_tasks: bool, announce: bool) -> LocalMesh:
        def open_address_file(address: str) -> None:
            holder = {"address": address, "host": os.uname().nodename, "pid": os.getpid(), "runs_tasks": runs_tasks}
            if announce:
                _publish(self._address_file, json.dumps(holder).encode())

        assert self._lock_fd is not None
        self._mesh = LocalMesh(
            self._shape if runs_tasks else MeshShape(slots=0),
            state_dir=str(self._ledger),
            key=self._key(),
            announce=open_address_file,
            held_fds=[self._lock_fd],  # if this process is killed, the store is free only once the agents end
        )
        return self._mesh

    async def _stop(self, bags: Sequence[BagStatus] | None) -> None:
        mesh, self._mesh = self._mesh, None
        assert mesh
        self._address_file.unlink(missing_ok=True)
        mesh.close()
        if bags is None or any(map(is_running, bags)):
            return
        if not bags:
            shutil.rmtree(self._ledger, ignore_errors=True)
        _publish(self._summary, Bags(bags=bags).SerializeToString())


def _in_use_on(host: str) -> InputError:
    return InputError(f"bags of this name are in use on {host}; look at them there")


@contextlib.asynccontextmanager
async def _own_session(mesh: LocalMesh) -> AsyncIterator[Session]:
    session = Session(lambda: asyncio.to_thread(mesh.addresses), mesh.key)
    try:
        yield session
    finally:
        await session.close()


def _publish(path: Path, content: bytes) -> None:
    """Readers see all or nothing. Both files are only shortcuts, so a full disk is left for the ledger to report."""
    draft = path.with_suffix(".draft")
    with contextlib.suppress(OSError):
        draft.write_bytes(content)
        draft.replace(path)
