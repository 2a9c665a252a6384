"""The `Mesh` service: clients' sessions."""

import asyncio
import contextlib

import grpc

from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.daemon.api.dispatch import Dispatcher
from bagflow_agent.daemon.api.keeper_requests import OPEN_LEASE_S
from bagflow_agent.daemon.files.sessions import HomeSession, HomeSessions
from bagflow_agent.daemon.net.failures import Failed, failure_of
from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_common.background import Background
from bagflow_proto.limits import MAX_BAGS
from bagflow_proto.v1.client_pb2 import Failure, Nothing, Reply, Request
from bagflow_proto.v1.client_pb2_grpc import MeshServicer

MAX_SESSIONS = 1024
# A request keeps its place until its reply is written, so a client that does not read is not read from.
MAX_REQUESTS_PER_SESSION = 64
# Watches that wait for news have places of their own, so that they hold up no other request.
MAX_WATCHES_PER_SESSION = 2 * MAX_BAGS
# Time for a client that lost this session to open another.
_CLOSED_LEASE_S = 5.0
# Well within the closed lease, since the new session's touch may come just before the old session's last.
_TOUCH_EVERY_S = 2.0

_Stream = grpc.aio.ServicerContext[Request, Reply]


class MeshService(MeshServicer):
    """Accepts clients' sessions, and ends them when the agent stops."""

    def __init__(self, agent_name: str, dispatcher: Dispatcher, collector: BlobCollector, homes: HomeSessions) -> None:
        self._agent_name, self._dispatcher, self._collector, self._homes = agent_name, dispatcher, collector, homes
        self._sessions = Background()
        self._last_touches = Background()
        self._is_closed = False

    async def Session(self, request_iterator: object, context: _Stream) -> None:
        name = self._agent_name
        if len(self._sessions) >= MAX_SESSIONS:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"agent {name} has {MAX_SESSIONS} clients already")
        if not self._is_closed:
            home = self._homes.open()
            session = _ClientSession(name, self._dispatcher, self._collector, home, context)
            serving = self._sessions.start(session.serve())
            try:
                await asyncio.wait([serving])
            finally:
                serving.cancel()
                self._homes.close(home)
                for bag in () if self._is_closed else session.open_bags:
                    self._last_touches.start(self._shorten_lease(bag))
        if self._is_closed:
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"agent {name} is stopping")

    async def close(self) -> None:
        self._is_closed = True
        await self._sessions.cancel()
        await self._last_touches.cancel()

    async def _shorten_lease(self, bag: str) -> None:
        with contextlib.suppress(Failed):
            await self._dispatcher.touch(bag, _CLOSED_LEASE_S)


class _ClientSession:
    """One client's stream. It answers requests side by side, and keeps the client's unsealed bags open."""

    def __init__(
        self, agent_name: str, dispatcher: Dispatcher, collector: BlobCollector, home: HomeSession, stream: _Stream
    ) -> None:
        self.open_bags: set[str] = set()
        self._agent_name, self._dispatcher, self._collector = agent_name, dispatcher, collector
        self._home, self._stream = home, stream
        self._places = asyncio.Semaphore(MAX_REQUESTS_PER_SESSION)
        self._watches = 0
        self._writing = asyncio.Lock()
        self._requests = Background()
        self._touches = Background()
        self._uploads: set[bytes] = set()  # pinned until a bag names them

    async def serve(self) -> None:
        try:
            while True:
                await self._places.acquire()
                request = await self._stream.read()
                if not isinstance(request, Request):
                    break
                self._requests.start(self._reply_to(request))
            await self._requests.join()
        except (grpc.aio.BaseError, grpc.aio.InternalError):
            pass  # the client is gone
        finally:
            await self._requests.cancel()
            await self._touches.cancel()
            self._collector.unpin(self._uploads)

    async def _reply_to(self, request: Request) -> None:
        may_wait = request.HasField("watch") and request.watch.HasField("seen")
        if has_own_place := may_wait and self._watches < MAX_WATCHES_PER_SESSION:
            self._watches += 1
            self._places.release()
        try:
            self._note_request(request)
            reply = await self._answer(request)
            self._unpin_named_uploads(request)
        except Exception as error:
            reply = Reply(failure=failure_of(error, self._agent_name))
        reply.id = request.id
        try:
            async with self._writing:
                await self._stream.write(reply)
        except Exception:  # gRPC has no one type for a stream that has ended, and the reader will notice
            return
        finally:
            if has_own_place:
                self._watches -= 1
            else:
                self._places.release()

    async def _answer(self, request: Request) -> Reply:
        match request.WhichOneof("question"):
            case "await_questions":
                return Reply(client_questions=await self._home.poll())
            case "offer_home":
                pass
            case "client_answer":
                self._home.finish(request.client_answer)
            case _:
                return await self._dispatcher.answer(request)
        return Reply(done=Nothing())

    def _note_request(self, request: Request) -> None:
        kind = request.WhichOneof("question")
        for bag in request.homes:
            self._home.offer(bag)
        if kind == "put_blob" and (digest := request.put_blob.blob.digest) not in self._uploads:
            self._uploads.add(digest)
            self._collector.pin([digest])
        elif kind == "create" and request.first_append.HasField("seal") and not request.create.dies_with_client:
            return
        elif kind in ("create", "append") or (kind == "watch" and request.watch.keeps_open):
            bag = request.bag or request.create.id
            if bag not in self.open_bags:
                self.open_bags.add(bag)
                self._touches.start(self._keep_open(bag))

    def _unpin_named_uploads(self, request: Request) -> None:
        if self._uploads:
            append = request.first_append if request.HasField("create") else request.append
            answer = request.client_answer.answer
            others = (*append.seal.snapshot, *request.retry.snapshot, answer.file.blob, answer.listing.blob)
            for blob in (*blobs_of(append.tasks, append.reused, request.create), *others):
                if blob.digest in self._uploads:
                    self._uploads.remove(blob.digest)
                    self._collector.unpin([blob.digest])
                    if bag := request.bag or request.create.id:
                        self._collector.drop_with(bag, blob)

    async def _keep_open(self, bag: str) -> None:
        is_open = True
        while is_open:
            await asyncio.sleep(_TOUCH_EVERY_S)
            try:
                is_open = await self._dispatcher.touch(bag, OPEN_LEASE_S)
            except Failed as failure:
                is_open = failure.kind == Failure.KIND_UNAVAILABLE
        self.open_bags.discard(bag)
