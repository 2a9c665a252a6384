"""Keeps neighbours told of this agent's stock, and keeps what they tell of theirs.

An agent without large files, among neighbours without any, sends nothing.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from pyroaring import BitMap

from bagflow_agent.core.locality import stock
from bagflow_agent.core.locality.bandwidth import BEYOND, Bandwidth, guess, near_neighbours
from bagflow_agent.core.locality.stock import Stock, key_of
from bagflow_agent.core.shared.outbox import Outbox
from bagflow_overlay.overlay import Overlay
from bagflow_proto.v1.stock_pb2 import KeyChanges, StockNews

# The newest files are advertised. With its neighbours' they make a first message of at most 1 MB.
MAX_OWN_KEYS = 50_000
MAX_NEAR_KEYS = 200_000
NEWS_EVERY_S = 0.2
RATE_TOLERANCE = 0.25


class Adverts:
    """This agent's stock and its neighbours', which placement reads to price a task's inputs."""

    def __init__(self, overlay: Overlay, outbox: Outbox) -> None:
        self.mine = Stock()
        self.revision = 0
        self.wake_at = math.inf
        self._overlay = overlay
        self._outbox = outbox
        self._bandwidth = Bandwidth()
        self._by_age: dict[int, None] = {}
        self._heard: dict[int, Stock] = {}
        self._told: dict[int, Stock] = {}
        self._told_at = -math.inf

    def of(self, peer: int) -> Stock:
        if (heard := self._heard.get(peer)) is not None:
            return heard
        link_bytes_per_s = guess(self._overlay.neighbours[peer].rtt_s)
        return Stock(far_bytes_per_s=link_bytes_per_s, link_bytes_per_s=link_bytes_per_s)

    def stocked(self, changes: Iterable[tuple[bytes, int | None]]) -> None:
        """Each file's digest, and its size or None if it has gone."""
        for digest, size_bytes in changes:
            if size_bytes is None:
                self._remove(key_of(digest))
            elif size_bytes >= stock.WORTH_PLACING_BYTES:
                self._by_age[key_of(digest)] = None
                self.mine.own.add(key_of(digest))
                if len(self._by_age) > MAX_OWN_KEYS:
                    self._remove(next(iter(self._by_age)))
                self._changed()

    def transferred(self, peer: int, size_bytes: int, seconds: float) -> None:
        if peer == BEYOND or peer in self._outbox.links:
            self._bandwidth.transferred(peer, size_bytes, seconds)
            self.links_changed()

    def receive(self, peer: int, news: StockNews) -> None:
        rates = news.near_bytes_per_s, news.far_bytes_per_s, news.link_bytes_per_s
        if not all(1e-3 <= rate < math.inf for rate in rates):
            raise ValueError("a bandwidth is not a positive number")
        theirs = self._heard.setdefault(peer, Stock())
        theirs.near_bytes_per_s, theirs.far_bytes_per_s, theirs.link_bytes_per_s = rates
        theirs.is_measured = news.is_measured
        _apply(news.own, theirs.own, MAX_OWN_KEYS)
        _apply(news.near, theirs.near, MAX_NEAR_KEYS)
        self._changed()

    def link_down(self, peer: int) -> None:
        self._heard.pop(peer, None)
        self._told.pop(peer, None)
        self._bandwidth.forget(peer)

    def links_changed(self) -> None:
        if self._heard or self._told or self.mine.own:
            self._changed()

    def step(self, now: float) -> None:
        self.wake_at, self._told_at = math.inf, now
        self.revision += 1
        neighbours, mine = self._overlay.neighbours, self.mine
        rates = self._bandwidth.rates(neighbours)
        near = near_neighbours(neighbours, rates)
        mine.near = BitMap.union(BitMap(), BitMap(), *(self.of(peer).own for peer in near))[:MAX_NEAR_KEYS]
        if near:
            mine.near_bytes_per_s = min(rates[peer] for peer in near)
            mine.far_bytes_per_s = min(*rates.values(), self._bandwidth.measured(BEYOND) or math.inf)
            mine.is_measured = any(self._bandwidth.measured(peer) for peer in rates if peer not in near)
        own = mine.own.copy()
        for peer, rate in rates.items():
            self._tell(peer, replace(mine, own=own, link_bytes_per_s=rate))

    def _tell(self, peer: int, new: Stock) -> None:
        old = self._told.get(peer) or Stock(link_bytes_per_s=math.inf)
        is_same = (old.own, old.near, old.is_measured) == (new.own, new.near, new.is_measured)
        if is_same and all(map(_are_alike, _rates(old), _rates(new))):
            return
        news = StockNews(own=_changes(old.own, new.own), near=_changes(old.near, new.near), is_measured=new.is_measured)
        news.near_bytes_per_s, news.far_bytes_per_s, news.link_bytes_per_s = _rates(new)
        self._outbox.frame_for(peer, news.ByteSize()).stock.append(news)
        self._told[peer] = new

    def _remove(self, key: int) -> None:
        if key in self._by_age:
            del self._by_age[key]
            self.mine.own.discard(key)
            self._changed()

    def _changed(self) -> None:
        self.wake_at = self._told_at + NEWS_EVERY_S


def _rates(stock: Stock) -> tuple[float, float, float]:
    return stock.near_bytes_per_s, stock.far_bytes_per_s, stock.link_bytes_per_s


def _are_alike(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=RATE_TOLERANCE)


def _changes(old: BitMap, new: BitMap) -> KeyChanges:
    return KeyChanges(added=new - old, removed=old - new)


def _apply(changes: KeyChanges, keys: BitMap, most: int) -> None:
    keys -= BitMap(list(changes.removed))
    keys.update(changes.added[: max(0, most - len(keys))])
