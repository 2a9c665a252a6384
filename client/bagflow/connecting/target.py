"""Where a client's work goes: to a standing mesh, or to temporary agents. Cheap to import."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from bagflow.connecting.jobs import count_jobs
from bagflow.connecting.local_mesh import LocalMesh, MeshShape
from bagflow.errors import InputError, UnreachableError, as_input_error
from bagflow_common.errors import BadInput
from bagflow_common.security.keys import default_key_path, read_key
from bagflow_common.settings import MAX_LOCAL_AGENTS, OVERLAYS

if TYPE_CHECKING:
    from bagflow.transport.session import Session


class MeshTarget:
    """A standing mesh or temporary agents. It checks the options that choose them, and opens a session there."""

    def __init__(
        self,
        connect: str | None = None,
        *,
        local: int | None = None,
        slots: int | str | None = None,
        overlay: str | None = None,
        key_file: str | os.PathLike[str] | None = None,
    ) -> None:
        if connect and local is not None:
            raise InputError("--connect uses a standing mesh and --local starts a temporary one; give only one")
        if local is not None and not 1 <= local <= MAX_LOCAL_AGENTS:
            raise InputError(f"--local takes a number of agents from 1 to {MAX_LOCAL_AGENTS}, not {local}")
        slots = count_jobs(slots) if isinstance(slots, str) else slots
        if slots is not None and slots < 1:
            raise InputError(f"--slots must be at least 1, not {slots}")
        if overlay is not None and overlay not in OVERLAYS:
            raise InputError(f"--overlay is one of {', '.join(OVERLAYS)}, not {overlay!r}")
        origin = "--connect" if connect else "BAGFLOW_CONNECT"
        connect = connect or (os.environ.get("BAGFLOW_CONNECT") if local is None else None)
        if connect and slots is not None:
            raise InputError(
                f"--slots sizes temporary agents, but {origin} names a mesh whose agents have their own slots. "
                "Use --max-running N to limit how many tasks run at once, or --local 1 to run here"
            )
        if connect and overlay is not None:
            raise InputError(f"--overlay is for temporary agents; the mesh that {origin} names has chosen its own")
        self.address: str | None = None
        if connect:
            from bagflow_common.units import format_address, parse_address  # imported late, as it loads protobuf

            with as_input_error(f"{origin}: "):
                self.address = format_address(*parse_address(connect))
        self.shape = MeshShape(local or 1, slots, overlay)
        self._key_file = key_file
        self._mesh: LocalMesh | None = None
        self._session: Session | None = None

    def start(self) -> None:
        """Start the temporary agents, if any are needed. They load while the caller does its own imports."""
        if not self.address and not self._mesh:
            self._mesh = LocalMesh(self.shape)

    @property
    def has_started(self) -> bool:
        return self._mesh is not None

    async def open(self) -> "Session":
        """The target's only session, connected. Raises UnreachableError."""
        self.start()
        import asyncio

        from bagflow.transport.remote import await_agents
        from bagflow.transport.session import Session

        if self._session:
            return self._session
        if mesh := self._mesh:
            session = self._session = Session(lambda: asyncio.to_thread(mesh.addresses), mesh.key)
            await await_agents(session, mesh.count)
        else:
            addresses = [str(self.address)]
            session = self._session = Session(lambda: asyncio.sleep(0, addresses), self._read_key())
        await session.connect()
        return session

    async def close(self) -> None:
        import asyncio

        try:
            if self._session:
                await self._session.close()
        finally:
            try:
                await asyncio.to_thread(self.stop)
            except RuntimeError:  # no thread starts while the interpreter exits
                self.stop()

    def stop(self) -> None:
        """Stop the temporary agents. It blocks, and needs no event loop."""
        if self._mesh:
            self._mesh.close()

    def _read_key(self) -> bytes:
        try:
            return read_key(Path(self._key_file).expanduser() if self._key_file else default_key_path())
        except BadInput as error:
            raise UnreachableError(str(error)) from None
