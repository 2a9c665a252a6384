"""Speaks client.proto to one agent, so that tests see exactly what the service answers."""

import asyncio
import contextlib
import hashlib
import secrets
import time

from bagflow.transport.connection import Connection
from bagflow_proto.limits import BATCH_BYTES
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, Command, Seal, Task, Version
from bagflow_proto.v1.client_pb2 import BAG_STATE_RUNNING, Append, GetBlob, PutBlob, Request
from support.harness import PATIENCE_S


def shell_bag(**fields):
    """Each of its tasks is a shell line."""
    return BagSpec(**{"id": secrets.token_hex(6), "command": Command(columns=["1"])} | fields)


def lines(*commands, first=1):
    return [Task(number=number, values=[command.encode()]) for number, command in enumerate(commands, first)]


async def eventually(condition, what=None):
    """Returns the first true value of `await condition()`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := await condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        await asyncio.sleep(0.1)
    return value


@contextlib.asynccontextmanager
async def connect(mesh, agent):
    connection = await Connection.open(agent.address, mesh.key, PATIENCE_S)
    try:
        yield Caller(connection)
    finally:
        await connection.close()


class Caller:
    def __init__(self, connection):
        self.connection = connection

    def ask(self, bag="", **fields):
        return self.connection.send(Request(bag=bag, **fields))

    async def submit(self, *commands, **fields):
        spec = shell_bag(**fields)
        await self.ask(create=spec, first_try=True)
        await self.ask(spec.id, append=Append(tasks=lines(*commands), total=len(commands), seal=Seal()))
        return spec.id

    async def finish(self, bag):
        """The last news, and all results on the way."""
        seen, results = Version(), []
        while True:
            news = (await self.ask(bag, watch={"seen": seen, "with_results": True})).news
            seen = news.seen
            results += news.results
            if news.status.state != BAG_STATE_RUNNING and not news.more:
                return news, results

    async def run(self, *commands, **fields):
        bag = await self.submit(*commands, **fields)
        news, _ = await self.finish(bag)
        assert news.status.succeeded == len(commands)
        return bag

    async def rows(self, bag, first=1, **fields):
        rows = []
        while first:
            page = (await self.ask(bag, read_rows={"first": first, "with_output": True} | fields)).rows
            rows += page.rows
            first = page.next
        return rows

    async def outputs(self, bag):
        return [await self.read(bag, row.result.stdout) for row in await self.rows(bag)]

    async def read(self, bag, data):
        offsets = range(0, data.blob.size_bytes, BATCH_BYTES)
        replies = [self.ask(bag, get_blob=GetBlob(blob=data.blob, offset=offset)) for offset in offsets]
        return data.inline + b"".join([(await reply).blob_chunk.data for reply in replies])

    async def put(self, data):
        blob = Blob(digest=hashlib.sha256(data).digest(), size_bytes=len(data))
        for offset in range(0, len(data), BATCH_BYTES):
            await self.ask(put_blob=PutBlob(blob=blob, offset=offset, data=data[offset : offset + BATCH_BYTES]))
        return blob

    async def bags(self, id_or_name=""):
        return list((await self.ask(list_bags={"id_or_name": id_or_name})).bags.bags)

    async def peers(self):
        return {peer.agent.name: peer for peer in (await self.ask(list_peers={})).peers.peers}

    async def copied(self, bag, copies=2):
        async def status():
            return [status for status in await self.bags(bag) if status.keeper and len(status.copies) >= copies]

        return (await eventually(status, f"{copies} copies"))[0]
