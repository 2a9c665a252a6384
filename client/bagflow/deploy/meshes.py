"""A standing mesh, as the deploying commands see it."""

import asyncio
import contextlib
import json
import sys
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from bagflow.errors import UnreachableError
from bagflow.transport.session import Session
from bagflow_common.errors import BadInput
from bagflow_common.security import tls
from bagflow_common.security.keys import read_key

_MAX_FALLBACKS = 4
_PROBE_S = 3.0


def key_at(path: Path) -> bytes:
    try:
        return read_key(path)
    except BadInput as error:
        raise UnreachableError(str(error)) from None


@contextlib.asynccontextmanager
async def session_with(addresses: Sequence[str], key: bytes) -> AsyncIterator[Session]:
    """The session connects on first use, and sees later changes to the addresses."""
    session = Session(lambda: asyncio.sleep(0, addresses), key)
    try:
        yield session
    finally:
        await session.close()


async def join_addresses(session: Session) -> list[str]:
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
