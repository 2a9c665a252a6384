"""Carries messages between any two agents, and keeps the Lamport time.

A flooded query shows everybody the way to the asker, and each letter shows the way back to its writer.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cachetools import FIFOCache

from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S
from bagflow_proto.v1.gang_pb2 import GangMessage, RoomQuery
from bagflow_proto.v1.peer_pb2 import Letter

# Queries and orders are repeated this often.
REPEAT_S = 1.0
# An agent remembers this many ids of queries and of gangs, far more than can pass while a message is late.
REMEMBERED_IDS = 4096


class Way(NamedTuple):
    """A path to another agent."""

    path: Sequence[int]  # from this agent to the other
    learned_at: float


class Messenger:
    """Sends the messages of this agent's planners, leaders and member, along the latest path to each reader."""

    def __init__(self, context: Context) -> None:
        self.own_letters: list[Letter] = []
        self._context = context
        self._clock = 0
        self._ways: dict[int, Way] = {}
        self._seen_queries = FIFOCache[tuple[int, int], None](REMEMBERED_IDS)
        self._swept_at = context.now

    def tick(self) -> int:
        self._clock += 1
        return self._clock

    def path_to(self, agent: int) -> list[int]:
        me = self._context.me.id
        if agent == me:
            return [me]
        return list(self._ways[agent].path) if agent in self._ways else [me, agent]

    def learn(self, path: Sequence[int]) -> None:
        """`path` leads from this agent to another, and may have loops."""
        straight: list[int] = []
        for agent in path:
            straight = straight[: straight.index(agent) + 1] if agent in straight else [*straight, agent]
        now = self._context.now
        self._ways[straight[-1]] = Way(straight, now)
        if self._swept_at + LEASE_S < now:
            self._ways = {agent: way for agent, way in self._ways.items() if way.learned_at >= self._swept_at - LEASE_S}
            self._swept_at = now

    def send(self, agent: int, bag: str, message: GangMessage) -> None:
        message.clock = self.tick()
        path, outbox = self.path_to(agent), self._context.outbox
        if len(path) == 1:
            self.own_letters.append(Letter(bag=bag, path=path, gang_message=message))
        else:
            hop = next((at for at in range(len(path) - 1, 0, -1) if path[at] in outbox.links), 1)
            outbox.post(Letter(bag=bag, path=[path[0], *path[hop:]], gang_message=message))

    def take_own_letters(self) -> list[Letter]:
        letters, self.own_letters = self.own_letters, []
        return letters

    def opened(self, letter: Letter) -> None:
        self._clock = max(self._clock, letter.gang_message.clock)
        self.learn(list(letter.path)[::-1])

    def query(self, bag: str, shortfall: str = "") -> RoomQuery:
        query = RoomQuery(bag=bag, path=[self._context.me.id], clock=self.tick(), shortfall=shortfall)
        self._flood(query)
        return query

    def pass_on(self, query: RoomQuery) -> RoomQuery | None:
        """Returns the query as this agent passes it on, unless it has done so before."""
        me, key = self._context.me.id, (query.path[-1], query.clock)
        if key in self._seen_queries or me in query.path:
            return None
        self._seen_queries[key] = None
        self._clock = max(self._clock, query.clock)
        away_s = query.away_s + (self._context.overlay.estimate_rtt_s(query.path[0]) or 0.0) / 2
        news = RoomQuery(
            bag=query.bag, path=[me, *query.path], clock=query.clock, away_s=away_s, shortfall=query.shortfall
        )
        self.learn(news.path)
        self._flood(news)
        return news

    def _flood(self, query: RoomQuery) -> None:
        outbox = self._context.outbox
        for peer in outbox.links:
            if peer not in query.path:
                outbox.control(peer).room_queries.append(query)
