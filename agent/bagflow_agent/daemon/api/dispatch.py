"""Checks a client's request and takes it to where it belongs."""

from collections.abc import Sequence
from dataclasses import dataclass

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.api.eviction import bags_to_evict
from bagflow_agent.daemon.api.forgetting import forget_all
from bagflow_agent.daemon.api.keeper_requests import KeeperRequests
from bagflow_agent.daemon.api.listings import MeshListings
from bagflow_agent.daemon.api.probes import send_probes
from bagflow_agent.daemon.api.task_finder import TaskFinder
from bagflow_agent.daemon.net.failures import Failed, unknown_request
from bagflow_agent.daemon.net.locator import Forgotten, Locator
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_agent.daemon.store.transfers import Transfers
from bagflow_agent.daemon.store.values import MeshValues
from bagflow_agent.storage.blobs import DIGEST_BYTES
from bagflow_common.errors import Refused
from bagflow_proto import PROTOCOL_VERSION
from bagflow_proto.limits import MAX_MESSAGE_BYTES, MAX_SPEC_BYTES, MAX_TASK_BYTES
from bagflow_proto.v1.client_pb2 import Append, BlobChunk, Failure, Greeting, Nothing, Reply, Request
from bagflow_proto.v1.relay_pb2 import Question, Touch

# An append becomes an entry, which must still fit when it is wrapped in other messages.
_MAX_APPEND_BYTES = MAX_MESSAGE_BYTES // 2
_MAX_BAG_ID_CHARACTERS = 128


@dataclass(slots=True)
class Dispatcher:
    """Routes each request: to this agent's own parts, to every agent, or to the bag's keeper."""

    _node: Node
    _relay: Relay
    _locator: Locator
    _transfers: Transfers
    _collector: BlobCollector
    _keeper_requests: KeeperRequests
    _listings: MeshListings
    _task_finder: TaskFinder
    _values: MeshValues

    async def answer(self, request: Request) -> Reply:
        kind = request.WhichOneof("question")
        if kind in ("put_blob", "get_blob") and len(getattr(request, kind).blob.digest) != DIGEST_BYTES:
            raise Refused(f"a blob's digest must have {DIGEST_BYTES} bytes")
        match kind:
            case None:
                raise unknown_request(self._node.me.name)
            case "greeting":
                return Reply(greeting=self._greet(request.greeting))
            case "list_bags":
                return Reply(bags=await self._listings.bags(request.list_bags))
            case "forget_bags":
                return await forget_all(request, self.answer)
            case "list_peers":
                return Reply(peers=await self._listings.peers())
            case "find_sharers":
                return Reply(sharers=await self._listings.sharers(request.find_sharers))
            case "find_lacked":
                return Reply(lacked=await self._listings.lacked_packages(request.find_lacked))
            case "probe":
                return Reply(readings=await send_probes(self._relay, request.probe))
            case "gate_calls":
                return Reply(started_calls=await self._task_finder.gate_calls(request))
            case "find_task":
                return Reply(sighting=await self._task_finder.find(request))
            case "values":
                return Reply(values=await self._values.serve(request.values))
            case "put_blob":
                return Reply(blob_chunk=BlobChunk(offset=await self._transfers.put(request.put_blob)))
            case "get_blob" if self._transfers.blobs.has(request.get_blob.blob.digest) or not request.bag:
                return await self._keeper_requests.serve(request)
            case "create":
                return await self._create(request)
            case "append":
                _check_sizes(request.append)
        try:
            return await self._ask_keeper(request, repeat=kind != "retry")
        except Forgotten:
            if kind != "forget":
                raise
            return Reply(done=Nothing())

    async def touch(self, bag: str, lease_s: float) -> bool:
        """Returns whether the bag still depends on its submitter. Raises `Failed`."""
        question = Question(touch=Touch(bag=bag, lease_s=lease_s))
        return (await self._locator.at_keeper(bag, lambda path: self._relay.ask(path, question), True)).touch_again

    def _greet(self, greeting: Greeting) -> Greeting:
        node = self._node
        if greeting.protocol not in (0, PROTOCOL_VERSION):
            raise Refused(
                f"agent {node.me.name} (bagflow {node.me.version}) speaks protocol {PROTOCOL_VERSION} and this client"
                f" speaks {greeting.protocol}; install the same release on both"
            )
        return Greeting(protocol=PROTOCOL_VERSION, agent=node.me, fallbacks=node.overlay.known_addresses())

    async def _ask_keeper(self, request: Request, repeat: bool = True) -> Reply:
        return await self._locator.at_keeper(request.bag, lambda path: self._ask(path, request), repeat)

    async def _ask(self, path: Sequence[int], request: Request) -> Reply:
        if not path:
            return await self._keeper_requests.serve(request)
        return (await self._relay.ask(path, Question(request=request))).reply

    async def _create(self, request: Request) -> Reply:
        node, spec = self._node, request.create
        if not 0 < len(spec.id) <= _MAX_BAG_ID_CHARACTERS or request.bag not in ("", spec.id):
            raise Refused(f"a bag needs one id, of at most {_MAX_BAG_ID_CHARACTERS} characters")
        if spec.WhichOneof("work") is None:
            raise Refused("a bag needs a command or calls")
        if (size_bytes := spec.ByteSize()) > MAX_SPEC_BYTES:
            raise Refused(f"a bag's command and options take {size_bytes:,} bytes; the limit is {MAX_SPEC_BYTES:,}")
        _check_sizes(request.first_append)
        request.bag = spec.id
        if await self._locator.exists(spec, request.first_try):
            return await self._ask_keeper(request)
        if node.leaving or node.storage_trouble or self._collector.room_bytes() < 0 or bags_to_evict(node) is None:
            for peer, _ in sorted(node.overlay.neighbours.items(), key=lambda link: link[1].rtt_s):
                try:
                    return await self._ask([peer], request)
                except Failed as failure:
                    if failure.kind == Failure.KIND_UNAVAILABLE:  # the neighbour may have made the bag
                        raise
        return await self._keeper_requests.serve(request)


def _check_sizes(append: Append) -> None:
    size_bytes = append.ByteSize()
    if size_bytes > MAX_TASK_BYTES:
        for task in append.tasks:
            if task.ByteSize() > MAX_TASK_BYTES:
                raise Refused(f"task {task.number} takes {task.ByteSize():,} bytes; the limit is {MAX_TASK_BYTES:,}")
    if size_bytes > _MAX_APPEND_BYTES:
        raise Refused(f"one batch of tasks takes {size_bytes:,} bytes; the limit is {_MAX_APPEND_BYTES:,}")
