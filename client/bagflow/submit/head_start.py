"""Sends the next batch's files while the mesh copies the last batch's files to its other ledgers."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence

from bagflow.errors import Error
from bagflow.transport.connection import Broken
from bagflow.transport.session import Session
from bagflow.transport.uploads import Upload
from bagflow_proto.limits import MIB

# A head start adds a round trip, which takes longer than sending a smaller file does.
_WORTH_BYTES = 1 * MIB


@contextlib.contextmanager
def head_start(session: Session, current: Sequence[Upload], upcoming: Callable[[], Sequence[Upload]]) -> Iterator[None]:
    """Wraps the request that names the `current` files. An upload that has begun continues after the block."""
    large = _large(current)
    sending = asyncio.create_task(_send(session, large, upcoming)) if large else None
    try:
        yield
    finally:
        if sending:
            sending.cancel()


async def _send(session: Session, current: Sequence[Upload], upcoming: Callable[[], Sequence[Upload]]) -> None:
    with contextlib.suppress(Broken, Error):  # the request that names a file sends it again, and reports any error
        connection = await session.connect()
        for upload in current:  # the request is sending these already, so this only waits for them
            await connection.upload(upload)
        for upload in _large(upcoming()):
            await connection.upload(upload)


def _large(uploads: Sequence[Upload]) -> list[Upload]:
    return [upload for upload in uploads if upload.blob.size_bytes >= _WORTH_BYTES]
