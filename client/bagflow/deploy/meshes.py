"""A standing mesh, as the deploying commands see it."""

import asyncio
import contextlib
import json
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from bagflow.deploy.provider import Providers
from bagflow.errors import UnreachableError
from bagflow.transport.session import Session
from bagflow_common.errors import BadInput
from bagflow_common.security import tls
from bagflow_common.security.keys import default_key_path, read_key

T = TypeVar("T")

_AT_ONCE = 64  # calls to providers, each of which may hold an ssh process
_MAX_FALLBACKS = 4
_PROBE_S = 3.0


def run(work: Callable[[Providers], Coroutine[Any, Any, T]]) -> T:
    async def main() -> T:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_AT_ONCE))
        with Providers() as providers:
            return await work(providers)

    return asyncio.run(main())


def key_path(key_file: str | None) -> Path:
    return (Path(key_file).expanduser() if key_file else default_key_path()).absolute()


def key_at(path: Path) -> bytes:
    try:
        return read_key(path)
    except BadInput as error:
        raise UnreachableError(str(error)) from None


@contextlib.asynccontextmanager
async def session_with(addresses: Sequence[str], key: bytes) -> AsyncIterator[Session]:
    """It connects on first use. The addresses may change meanwhile."""
    session = Session(lambda: asyncio.sleep(0, addresses), key)
    try:
        yield session
    finally:
        await session.close()


async def entrances(session: Session) -> list[str]:
    """Where a new agent might join: the address in use, the others of that agent, and those of a few more."""
    connection = await session.connect()
    await connection.greet()
    greeting = connection.greeting
    return list(dict.fromkeys([connection.address, *greeting.agent.addresses, *greeting.fallbacks[:_MAX_FALLBACKS]]))


async def troubles(addresses: Sequence[str], key: bytes) -> list[str]:
    """For each address, why no agent with this key answers there, or "" if one does."""
    return await asyncio.gather(*(tls.diagnose(address, key, _PROBE_S) for address in addresses))


def print_reachable() -> None:
    """Runs on an SSH host, for `machine.reachable`."""
    key, addresses, patience_s = json.load(sys.stdin)
    deadline = time.monotonic() + patience_s
    while True:
        found = asyncio.run(troubles(addresses, bytes.fromhex(key)))
        if not all(found) or time.monotonic() > deadline:
            print(json.dumps([address for address, trouble in zip(addresses, found, strict=True) if not trouble]))
            return
        time.sleep(0.2)
