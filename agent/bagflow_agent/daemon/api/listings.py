"""Lists a mesh's bags and agents, by asking every agent."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.api.running_tasks import running_details
from bagflow_agent.daemon.net.lanes import OpenLinks
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_agent.daemon.store.transfers import Transfers
from bagflow_common.files.directories import shared_directory
from bagflow_proto.limits import LISTED_COMMAND_BYTES
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Directory
from bagflow_proto.v1.client_pb2 import Bags, BagStatus, ListBags, Nothing, Peer, PeerLink, Peers, Share, Sharers
from bagflow_proto.v1.relay_pb2 import Answer, Finding, Holdings, Question, Sharing
from bagflow_proto.v1.software_pb2 import PackageKeys

# Enough to hide the bags that some copy has not yet been told to forget.
_RECENT_TOMBSTONES = 32
# A frozen agent must not hold up a bag's start. If it lacks the directory, it can still ask for files.
_SHARERS_BUDGET_S = 1.5
_KEEPER_AND_COPIES = 3


@dataclass(slots=True)
class MeshListings:
    """Both ends of the surveys behind `status`, `peers`, and the check for a shared directory."""

    _node: Node
    _relay: Relay
    _links: OpenLinks
    _transfers: Transfers
    _collector: BlobCollector
    _forgotten: dict[str, None]  # oldest first
    _describe_waits: Callable[[str, Share], None]
    _lacking_packages: Callable[[PackageKeys], Awaitable[list[bytes]]]

    async def bags(self, wanted: ListBags) -> Bags:
        answer = await self._survey(Question(list_bags=wanted))
        everyone = [finding.holdings for finding in answer.findings]
        forgotten = {bag for holdings in everyone for bag in holdings.forgotten}
        statuses = sorted((status for holdings in everyone for status in holdings.bags), key=_authority)
        bags = {
            status.bag: status
            for status in statuses
            if status.bag not in forgotten and status.bag not in self._forgotten
        }
        for holdings in everyone:
            for bag, share in holdings.shares.items():
                if bag in bags:
                    bags[bag].shares.append(share)
        return Bags(bags=sorted(bags.values(), key=lambda status: (status.created_unix_s, status.bag)))

    async def peers(self) -> Peers:
        answer = await self._survey(Question(describe=Nothing()))
        return Peers(peers=sorted((finding.peer for finding in answer.findings), key=lambda peer: peer.agent.name))

    async def sharers(self, directory: Directory) -> Sharers:
        answer = await self._relay.survey(Question(find_sharers=directory), budget_s=_SHARERS_BUDGET_S)
        everyone = [finding.sharing for finding in answer.findings]
        workers = [sharing.shares for sharing in everyone if sharing.HasField("shares")]
        roomiest = sorted((sharing.room_bytes for sharing in everyone), reverse=True)[:_KEEPER_AND_COPIES]
        return Sharers(are_all=bool(workers) and all(workers), room_bytes=min([self._room_bytes(), *roomiest]))

    async def answer_find_sharers(self, question: Question) -> Finding:
        sharing = Sharing(room_bytes=self._room_bytes())
        if self._node.me.slots:
            directory = Directory(path=question.find_sharers.path, fingerprint=question.find_sharers.fingerprint)
            sharing.shares = await asyncio.to_thread(shared_directory, directory) is not None
        return Finding(sharing=sharing)

    async def lacked_packages(self, wanted: PackageKeys) -> PackageKeys:
        """An agent that does not answer may lack them all."""
        answer = await self._relay.survey(Question(find_lacked=wanted))
        lacked = {key for finding in answer.findings for key in finding.lacked.keys}
        return wanted if answer.partial else PackageKeys(keys=lacked)

    async def answer_find_lacked(self, question: Question) -> Finding:
        keys = await self._lacking_packages(question.find_lacked) if self._node.me.slots else []
        return Finding(lacked=PackageKeys(keys=keys))

    def _room_bytes(self) -> int:
        return max(0, self._collector.room_bytes())

    async def _survey(self, question: Question) -> Answer:
        """An agent that is lost in mid-survey takes with it the answers that it was gathering, so ask once more."""
        answer = await self._relay.survey(question)
        return await self._relay.survey(question) if answer.partial else answer

    async def answer_list_bags(self, question: Question) -> Finding:
        node, wanted = self._node, question.list_bags
        lately_forgotten = itertools.islice(reversed(self._forgotten), _RECENT_TOMBSTONES)
        holdings = Holdings(shares=node.shares(), forgotten=lately_forgotten)
        for bag, share in holdings.shares.items():
            self._describe_waits(bag, share)
            if wanted.with_running and bag == wanted.id_or_name:
                share.running_details.extend(running_details(node, bag, share))
        bags = node.bags_called(wanted.id_or_name) if wanted.id_or_name else node.replicas
        for spec in _chosen((node.replicas[bag].state.spec for bag in bags), wanted):
            keeper = node.keeper(spec.id)
            # Until its first entry is safe, nobody has been told that the bag exists.
            if keeper and not keeper.safe_state.version:
                continue
            holdings.bags.append(node.status(spec.id))
            holdings.bags[-1].spec.CopyFrom(spec)
            if not wanted.id_or_name:
                _reduce_to_outline(holdings.bags[-1])
        return Finding(holdings=holdings)

    async def answer_describe(self, question: Question) -> Finding:
        node = self._node
        shares = node.shares().values()
        return Finding(
            peer=Peer(
                agent=node.me,
                running=sum(share.running for share in shares),
                queued=sum(share.queued for share in shares),
                load=node.load,
                fetched_bytes=self._transfers.fetched_bytes,
                links=[self._describe_link(peer, link.rtt_s) for peer, link in node.overlay.neighbours.items()],
                storage_trouble=node.storage_trouble,
                is_leaving=node.leaving,
            )
        )

    def _describe_link(self, peer: int, rtt_s: float) -> PeerLink:
        described, now = PeerLink(peer=peer, rtt_s=rtt_s), time.monotonic()
        if link := self._links.get(peer):
            described.tasks_per_s, described.results_per_s = link.tasks_sent.per_s(now), link.results_sent.per_s(now)
        return described


def _chosen(specs: Iterable[BagSpec], wanted: ListBags) -> list[BagSpec]:
    if wanted.last_of:
        # Several, since the very newest may be one that is not yet safe, or that others have forgotten.
        own = (spec for spec in specs if spec.submitter == wanted.last_of)
        return heapq.nlargest(_RECENT_TOMBSTONES, own, key=lambda spec: spec.submitted_unix_s)
    id_or_name, start = wanted.id_or_name, wanted.id_start
    return [spec for spec in specs if spec.id and id_or_name in ("", spec.id, spec.name) and spec.id.startswith(start)]


def _reduce_to_outline(status: BagStatus) -> None:
    """Drops what may be large and only running the bag needs, so that thousands fit in one message."""
    spec = status.spec
    spec.ClearField("env")
    spec.ClearField("surroundings")
    spec.ClearField("software")
    spec.ClearField("setup")
    spec.ClearField("inheritance")
    if status.HasField("seal"):
        status.seal.ClearField("snapshot")
    if spec.HasField("calls"):
        spec.calls.ClearField("setup")
        return
    command = spec.command
    command.ClearField("inputs")
    command.ClearField("program")
    if command.ByteSize() > LISTED_COMMAND_BYTES:
        words, left_bytes = [], LISTED_COMMAND_BYTES + 2
        for word in command.words:
            if left_bytes > 0:
                words.append(word[:left_bytes])
            left_bytes -= len(word) + 1
        spec.command.CopyFrom(Command(words=words, directory=command.directory))


def _authority(status: BagStatus) -> tuple[int, bool, int]:
    knowledge = status.total + status.succeeded + status.failed + status.cancelled + status.lost + status.skipped
    return status.term, bool(status.keeper), knowledge
