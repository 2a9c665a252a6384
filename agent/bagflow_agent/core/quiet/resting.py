"""Quiet bags that have no keeper, and how their holders make sure that enough copies remain.

A keeper for each of thousands of finished bags would cost a new term and a round of letters whenever an agent
restarts. So an agent asks its neighbours about all such bags in one inventory, and only a bag that is wanted, lacks a
copy or differs somewhere gets a keeper again. That keeper then goes by the usual rules, on which all safety rests.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bagflow_agent.core.log.news import needs_keeper
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.copying import COPIES, DECLINED_S, drawbacks
from bagflow_agent.core.shared.timing import NEVER, TAKEOVER_S
from bagflow_agent.core.versions import Version
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.peer_pb2 import Inventory, InventoryReply

# After a change of links, the other holders have this long to notice it too, or to come back.
SETTLE_S = TAKEOVER_S
# An agent without neighbours looks for some for as long as a standby without a rank waits for its keeper.
JOINING_S = TAKEOVER_S * (1 + COPIES)

LACKS, SAME, DIFFERS = range(3)


def is_quiet(state: BagState) -> bool:
    """Whether no agent can hold any of the bag's tasks, and no client or other step must be attended to."""
    if needs_keeper(state):
        return False
    return not state.active or (state.closed and not state.horizon and not state.spec.dies_with_client)


def digest_of(version: Version) -> int:
    text = repr(sorted((*log, number) for log, number in version.items()))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class Whereabouts(NamedTuple):
    """What an inventory has shown of a bag. Bags that lie on the same agents share one."""

    holders: Sequence[AgentInfo]  # the neighbours on which the same entries rest
    is_first: bool  # this agent is the one to keep the bag when it is needed
    is_disputed: bool  # some neighbour has other entries, or follows a keeper
    needs_copy: bool


@dataclass(slots=True)
class RestingBag:
    """A stored bag that has neither a keeper nor a standby on this agent."""

    replica: Replica
    digest: int
    is_current: bool  # this agent was the keeper or a copy until the bag came to rest
    whereabouts: Whereabouts | None = None

    @property
    def copies(self) -> list[str]:
        return [holder.name for holder in self.whereabouts.holders[:COPIES]] if self.whereabouts else []

    @property
    def may_be_kept_at_once(self) -> bool:
        """Whether there is no sign of another keeper for which to wait."""
        return self.whereabouts is not None and self.whereabouts.is_first and not self.whereabouts.is_disputed


@dataclass(slots=True)
class _Round:
    """An inventory that is under way."""

    ticket: int
    bags: list[RestingBag]
    awaited: set[int]
    replies: dict[int, InventoryReply] = field(default_factory=dict)


class RestingBags:
    """Takes inventories of the resting bags, and says which of them need a keeper."""

    def __init__(self, context: Context) -> None:
        self.bags: dict[str, RestingBag] = {}
        self.holders: set[int] = set()  # the neighbours that have any of them
        self._context = context
        self._joined_by = context.now + JOINING_S
        self._round: _Round | None = None
        self._due_at = NEVER
        self._is_outdated = False  # the links have changed since the last inventory began
        self._was_disputed = False
        self._notices: dict[int, list[str]] = {}

    @property
    def wake_at(self) -> float:
        if self._notices:
            return self._context.now
        if self._round is not None:
            return NEVER if self._round.awaited else self._context.now
        return self._due_at if self._context.overlay.neighbours else max(self._due_at, self._joined_by)

    @property
    def is_unsure(self) -> bool:
        return bool(self.bags) and (self._is_outdated or self._round is not None)

    def add(self, replica: Replica, is_current: bool, followers: Sequence[int] = ()) -> None:
        """`followers` are copies that still take this agent for the keeper."""
        self.bags[replica.bag] = RestingBag(replica, digest_of(replica.state.version), is_current)
        for peer in followers:
            self._notices.setdefault(peer, []).append(replica.bag)
        self.review()

    def remove(self, bag: str) -> bool:
        return self.bags.pop(bag, None) is not None

    def hurry(self) -> None:
        """Somebody waits for the next inventory."""
        if self._is_outdated and not self._was_disputed:
            self.review(after_s=0.0)

    def review(self, after_s: float = SETTLE_S) -> None:
        if self.bags:
            self._is_outdated, self._due_at = True, min(self._due_at, self._context.now + after_s)

    def link_down(self, peer: int) -> None:
        self._notices.pop(peer, None)
        self._joined_by = self._context.now + JOINING_S
        if self._round is not None:
            self._round.awaited.discard(peer)
            self._round.replies.pop(peer, None)
        self.review()

    def answer(self, peer: int, inventory: Inventory, is_stored: Callable[[str], bool]) -> None:
        context, findings = self._context, bytearray()
        for bag, digest in zip(inventory.bags, inventory.digests, strict=True):
            if (resting := self.bags.get(bag)) is not None:
                findings.append(SAME if resting.digest == digest else DIFFERS)
            else:
                findings.append(DIFFERS if is_stored(bag) else LACKS)
        reply = InventoryReply(ticket=inventory.ticket, findings=bytes(findings), is_leaving=context.leaving)
        reply.declines = context.leaving or bool(context.storage_trouble)
        context.outbox.bulk(peer, len(findings)).inventory_replies.append(reply)

    def receive(self, peer: int, reply: InventoryReply) -> None:
        if (asked := self._round) is not None and asked.ticket == reply.ticket and peer in asked.awaited:
            if len(reply.findings) != len(asked.bags):
                raise ValueError("the reply to an inventory has the wrong length")
            asked.awaited.remove(peer)
            asked.replies[peer] = reply

    def send_notices(self) -> None:
        for peer, bags in self._notices.items():
            self._context.outbox.bulk(peer, sum(map(len, bags))).resting.extend(bags)
        self._notices.clear()

    def step(self) -> list[tuple[RestingBag, Whereabouts]]:
        """Returns what an inventory has shown, if one has just ended."""
        if self._round is None:
            self._ask()
        if self._round is None or self._round.awaited:
            return []
        ended, self._round = self._round, None
        judged = list(self._judge(ended))
        # Holders notice a lost link at different times, so a first dispute may end by itself.
        self._was_disputed = not self._was_disputed and any(found.is_disputed for _, found in judged)
        if self._was_disputed and not self._context.leaving:
            self.review()
            return [(resting, found) for resting, found in judged if not found.is_disputed]
        if any(reply.declines for reply in ended.replies.values()):
            self._due_at = min(self._due_at, self._context.now + DECLINED_S)
        return judged

    def _ask(self) -> None:
        context, bags = self._context, list(self.bags.values())
        self._due_at, self._is_outdated = NEVER, False
        self._round = _Round(context.new_ticket(), bags, set(context.overlay.neighbours) if bags else set())
        inventory = Inventory(ticket=self._round.ticket, bags=self.bags, digests=[it.digest for it in bags])
        for peer in context.overlay.neighbours if bags else ():
            context.outbox.bulk(peer, inventory.ByteSize()).inventories.append(inventory)

    def _judge(self, ended: _Round) -> Iterator[tuple[RestingBag, Whereabouts]]:
        links = self._context.outbox.links
        replies = [(links[peer], reply) for peer, reply in ended.replies.items()]
        columns = [reply.findings for _, reply in replies]
        known: dict[tuple[tuple[int, ...], int, bool], Whereabouts] = {}
        for at, resting in enumerate(ended.bags):
            if self.bags.get(resting.replica.bag) is resting:
                state = resting.replica.state
                case = (
                    tuple([column[at] for column in columns]),
                    state.grantor.ledger if state.active else 0,
                    resting.is_current,
                )
                if case not in known:
                    known[case] = self._whereabouts(replies, *case)
                resting.whereabouts = known[case]
                yield resting, known[case]
        self.holders = {holder.id for whereabouts in known.values() for holder in whereabouts.holders}

    def _whereabouts(
        self,
        replies: Sequence[tuple[AgentInfo, InventoryReply]],
        findings: Sequence[int],
        grantor: int,
        is_current: bool,
    ) -> Whereabouts:
        me, found = self._context.me, list(zip(replies, findings, strict=True))
        holders = [agent for (agent, _), finding in found if finding == SAME]
        staying = sorted(drawbacks(agent, me) for (agent, reply), it in found if it == SAME and not reply.is_leaving)
        willing = [drawbacks(agent, me) for (agent, reply), finding in found if finding == LACKS and not reply.declines]
        if self._context.leaving:
            # Those that stay see to the copies, but only a keeper can pass on the role of grantor.
            is_grantor = bool(grantor) and grantor == me.ledger
            needs_copy = bool(willing or staying) if is_grantor else bool(willing) and not staying
        else:
            needs_copy = bool(willing) and (len(staying) < COPIES or min(willing) < staying[COPIES - 1])
        first = min([me, *holders], key=lambda agent: (agent.ledger != grantor, agent.short_lived, agent.id))
        # A copy from before a restart, of which no neighbour knows, may have a keeper further off.
        is_stray = bool(replies) and not holders and not is_current
        return Whereabouts(holders, first is me, DIFFERS in findings or is_stray, needs_copy)
