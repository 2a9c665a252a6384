"""Chooses whom to fetch a blob from.

An agent fetches from the nearest agent that has the blob. Before it brings a large blob from afar, it asks the agents
near it. It follows an agent that is already *leading* such a transfer, and of several agents that are still
*choosing*, the lowest id leads. Leaders follow nobody, so there is no cycle.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.storage.blobs import BlobStore
from bagflow_overlay.latency import SAME_SITE_S
from bagflow_proto.limits import KIB
from bagflow_proto.v1 import relay_pb2
from bagflow_proto.v1.bag_pb2 import Blob
from bagflow_proto.v1.relay_pb2 import Answer, BlobRole, FindBlob, Finding, Question

# Below this, agreeing on a leader costs more than it saves.
LARGE_BLOB_BYTES = 256 * KIB
_RIVAL_POLL_S = 0.03
_RIVAL_PATIENCE_S = 10.0
# A frozen neighbour must not hold up the wider search for long.
_ASK_LIKELY_S = 2.0


@dataclass(slots=True)
class _WantedBlob:
    """This agent's part in fetching one blob, as it tells the agents nearby."""

    role: BlobRole = relay_pb2.BLOB_ROLE_CHOOSING
    has_rival: bool = False  # an agent with a lower id has asked, and is choosing too


class Sources:
    """Chooses sources for this agent's fetches, and answers the searches of other agents."""

    def __init__(self, node: Node, blobs: BlobStore, relay: Relay) -> None:
        self._node, self._blobs, self._relay = node, blobs, relay
        self._wants: dict[bytes, _WantedBlob] = {}
        self._lately_found: deque[list[int]] = deque(maxlen=4)  # paths that it took a survey to find

    async def choose(self, bag: str, wanted: FindBlob, hint: Sequence[int]) -> list[int] | None:
        """The path to a source. `hint` leads to an agent that should have the blob. Call `finish` afterwards."""
        blob = wanted.blob
        want = self._wants[blob.digest] = _WantedBlob()
        source = await self._nearest_that_has(bag, wanted, hint)
        if source and blob.size_bytes >= LARGE_BLOB_BYTES:
            source = await self._nearest_source(blob, want, source)
        is_leading = source is not None and source.blob_role == relay_pb2.BLOB_ROLE_HAS
        want.role = relay_pb2.BLOB_ROLE_LEADING if is_leading else relay_pb2.BLOB_ROLE_UNSPECIFIED
        return list(source.path) if source else None

    def is_leading(self, digest: bytes) -> bool:
        return digest in self._wants and self._wants[digest].role == relay_pb2.BLOB_ROLE_LEADING

    def finish(self, digest: bytes) -> None:
        self._wants.pop(digest, None)

    async def _nearest_that_has(self, bag: str, wanted: FindBlob, hint: Sequence[int]) -> Finding | None:
        node = self._node
        likely = [*([peer] for peer in node.overlay.neighbours), node.path_to_keeper(bag), hint, *self._lately_found]
        paths = list(dict.fromkeys(tuple(path) for path in likely if path))
        question = Question(find_blob=wanted)
        if source := _nearest(await self._relay.ask_each(paths, question, _ASK_LIKELY_S)):
            return source
        if source := _nearest(await self._relay.survey(question)):
            self._lately_found.append(list(source.path))
        return source

    async def _nearest_source(self, blob: Blob, want: _WantedBlob, source: Finding) -> Finding:
        """Halve the distance to look within, until a source is at this site or nobody nearer will have the blob."""
        deadline = time.monotonic() + _RIVAL_PATIENCE_S
        within_s = source.rtt_s / 2
        while within_s > 0 and time.monotonic() < deadline:
            want.has_rival = False
            question = Question(find_blob=FindBlob(blob=blob, choosing=True))
            answer = await self._relay.survey(question, within_s)
            if found := _nearest(answer):
                source = min(found, source, key=lambda it: it.rtt_s)
                if min(within_s, found.rtt_s) <= SAME_SITE_S:
                    break
                # The nearer source may still be far: the limit is on each link, and a new link seems too long.
                within_s = min(within_s, found.rtt_s) / 2
            elif want.has_rival or any(finding.path[-1] < self._node.me.id for finding in answer.findings):
                await asyncio.sleep(_RIVAL_POLL_S)
            else:
                break
        return source

    async def answer(self, question: Question) -> Finding | None:
        digest = question.find_blob.blob.digest
        if not question.back:
            return None
        if self._node.me.id in question.find_blob.suspects:
            await asyncio.to_thread(self._blobs.delete_if_damaged, digest)
        if self._blobs.use(digest):
            return Finding(blob_role=relay_pb2.BLOB_ROLE_HAS, decisive=True)
        want = self._wants.get(digest)
        if not (want and want.role and question.find_blob.choosing):
            return None
        want.has_rival |= question.back[-1] < self._node.me.id
        return Finding(blob_role=want.role, decisive=want.role == relay_pb2.BLOB_ROLE_LEADING)


def _nearest(answer: Answer) -> Finding | None:
    return min((finding for finding in answer.findings if finding.decisive), key=lambda it: it.rtt_s, default=None)
