"""Floods beacons, which tell every agent which bags exist and the fastest way to their keepers.

Every agent hears every running bag, so one that has just joined can take work after one message. That costs traffic on
every link, which is why a keeper admits only a few more bags than can run.
"""

import hashlib
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cachetools import FIFOCache

from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S
from bagflow_agent.core.versions import Keepership
from bagflow_proto.v1.peer_pb2 import Beacon, Seek

# A large catalogue is compared with a new neighbour's in this many parts.
CATALOGUE_PARTS = 256


@dataclass(slots=True)
class Route:
    """The latest beacon of a bag, which holds the fastest known path to its keeper."""

    beacon: Beacon  # as this agent would pass it on
    heard_at: float
    next_hop_home_s: float = 0.0
    detour: list[int] | None = None  # through another neighbour that is nearer to the keeper than this agent

    @property
    def keepership(self) -> Keepership:
        return Keepership(self.beacon.term, self.beacon.keeper)


def _recency(beacon: Beacon) -> tuple[bool, int, int, int]:
    return beacon.forgotten, beacon.term, beacon.keeper, beacon.sequence


def _edition(beacon: Beacon) -> tuple[int, int, int]:
    """Two beacons of a running bag have the same spec if they agree in these values."""
    return beacon.term, beacon.keeper, len(beacon.progress.retries)


def _part_of(bag: str) -> int:
    return zlib.crc32(bag.encode()) % CATALOGUE_PARTS


def _digest_of(beacon: Beacon) -> int:
    text = repr((beacon.bag, *_recency(beacon)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class Routes:
    """The catalogue of all the bags that this agent has heard of, and the beacons and seeks that it must pass on."""

    def __init__(self, context: Context, forgotten: Iterable[str]) -> None:
        self.catalogue: OrderedDict[str, Route] = OrderedDict()  # the route that changed longest ago is first
        self.unannounced: set[str] = set()  # new bags of this agent, whose beacons are not flooded for now
        self._context = context
        self._running: dict[str, None] = {}  # the bags whose beacons tell of progress
        self._parts: list[dict[str, int]] = [{} for _ in range(CATALOGUE_PARTS)]  # the others, with their digests
        self._digests = [0] * CATALOGUE_PARTS
        self._informed: dict[str, set[int]] = {}  # for each beacon to pass on, who has it already
        self._specs_told: dict[str, dict[int, tuple[int, int, int]]] = {}  # by bag and then by peer
        self._owed_parts: set[int] = set()  # the peers whose digests will tell which parts they lack
        self._answered: set[int] = set()  # the peers that have had this agent's digests
        self._seeks: list[tuple[Seek, int]] = []
        self._seen_seeks: FIFOCache[int, None] = FIFOCache(context.tuning.catalogue_size)
        for bag in forgotten:
            self._file(Beacon(bag=bag, forgotten=True))

    def is_forgotten(self, bag: str) -> bool:
        return bag in self.catalogue and self.catalogue[bag].beacon.forgotten

    def path(self, bag: str) -> list[int] | None:
        """From the next hop to the keeper, if the keeper was heard lately. It avoids links that are closing."""
        route = self.catalogue.get(bag)
        if route is None or route.beacon.forgotten or route.heard_at + LEASE_S <= self._context.now:
            return None
        for path in (route.beacon.path[:], route.detour):
            if path and path[0] in self._context.overlay.neighbours:
                return path
        return None

    def announce(self, beacon: Beacon) -> None:
        self._file(beacon)
        if beacon.bag not in self.unannounced:
            self._informed[beacon.bag] = set()

    def withhold(self, bag: str) -> None:
        """The bag is new, so no other agent waits for news of it."""
        if bag not in self.catalogue:
            self.unannounced.add(bag)

    def publish(self, bag: str) -> None:
        if bag in self.unannounced:
            self.unannounced.remove(bag)
            if bag in self.catalogue:
                self._informed[bag] = set()

    def receive(self, peer: int, beacon: Beacon, one_way_s: float) -> bool:
        """Returns whether the beacon is news."""
        known = self.catalogue.get(beacon.bag)
        if known and _recency(beacon)[:3] != _recency(known.beacon)[:3]:
            self.publish(beacon.bag)
        mine = _recency(known.beacon) if known else None
        theirs = _recency(beacon)
        if mine is not None and theirs < mine:
            if known and theirs[:3] < mine[:3]:
                # The known keeper may be long dead. The living keeper must still learn of that higher
                # term and outbid it, or this agent would ignore its beacons for ever.
                self._send(peer, known)
            return False
        if self._context.me.id in beacon.path:
            return False
        home_s = beacon.home_s + one_way_s
        if known and theirs == mine:
            self._informed.get(beacon.bag, set()).add(peer)
            # Within one flood a route only gets shorter, so next hops never form a loop.
            if home_s < known.beacon.home_s:
                known.detour = known.beacon.path[:] if known.next_hop_home_s < home_s else None
                known.beacon.path[:] = [peer, *beacon.path]
                known.beacon.home_s, known.next_hop_home_s = home_s, beacon.home_s
            elif known.detour is None and beacon.home_s < known.beacon.home_s:
                known.detour = [peer, *beacon.path]
            return False
        # The beacon is copied, since a part of a frame would keep the whole frame in memory.
        news = Beacon()
        news.CopyFrom(beacon)
        if news.HasField("progress") and not news.progress.HasField("spec"):
            if not (known and known.beacon.HasField("progress") and _edition(known.beacon) == _edition(news)):
                self._context.outbox.control(peer).specs_wanted.append(news.bag)
                return False
            news.progress.spec.CopyFrom(known.beacon.progress.spec)
        news.path.insert(0, peer)
        news.home_s = home_s
        self._file(news, beacon.home_s)
        self._informed[beacon.bag] = {peer}
        return True

    def resend_spec(self, peer: int, bag: str) -> None:
        if self._specs_told.get(bag, {}).pop(peer, None):
            self._send(peer, self.catalogue[bag])

    def link_down(self, peer: int) -> None:
        self._owed_parts.discard(peer)
        self._answered.discard(peer)
        for told in self._specs_told.values():
            told.pop(peer, None)

    def seek(self, bag: str) -> None:
        self.receive_seek(self._context.me.id, Seek(bag=bag, nonce=self._context.new_ticket()))

    def receive_seek(self, peer: int, seek: Seek) -> None:
        if seek.nonce not in self._seen_seeks:
            self._seen_seeks[seek.nonce] = None
            self._seeks.append((seek, peer))

    def link_up(self, peer: int) -> None:
        """The peer answers the digests with its own, unless it has sent those or all its beacons anyway."""
        for bag in self._running:
            if bag not in self.unannounced:
                self._send_if_fresh(peer, self.catalogue[bag])
        if len(self.catalogue) > self._context.tuning.few_bags:
            self._owed_parts.add(peer)
            self._answered.add(peer)
            self._context.outbox.bulk(peer, 0).catalogue_digests.extend(self._digests)
        else:
            self._send_quiet(peer, [bag for bag in self.catalogue if bag not in self._running])

    def receive_digests(self, peer: int, digests: Sequence[int]) -> None:
        """Raises ValueError if there are too few or too many."""
        differing = [part for part, ours, its in zip(self._parts, self._digests, digests, strict=True) if ours != its]
        if peer in self._owed_parts:
            self._owed_parts.remove(peer)
            self._send_quiet(peer, [bag for part in differing for bag in part])
        elif peer not in self._answered:
            self._answered.add(peer)
            self._context.outbox.bulk(peer, 0).catalogue_digests.extend(self._digests)

    def flood(self) -> None:
        outbox = self._context.outbox
        for bag, informed in self._informed.items():
            for peer in outbox.links:
                if peer not in informed:
                    self._send_if_fresh(peer, self.catalogue[bag])
        self._informed.clear()
        for seek, source in self._seeks:
            for peer in outbox.links:
                if peer != source:
                    outbox.control(peer).seeks.append(seek)
        self._seeks.clear()

    def check_invariants(self) -> None:
        ensure(not self._informed and not self._seeks, "a step has left beacons or seeks unsent")
        for bag, route in self.catalogue.items():
            beacon, me = route.beacon, self._context.me.id
            ensure(not beacon.HasField("progress") or beacon.progress.spec.id == bag, "a beacon lacks its spec", bag)
            for path in () if beacon.forgotten else (beacon.path, route.detour):
                ensure(not path or (path[-1] == beacon.keeper and me not in path), "a route misses its keeper", bag)

    def _send_quiet(self, peer: int, bags: Iterable[str]) -> None:
        for bag in bags:
            beacon = self.catalogue[bag].beacon
            self._context.outbox.bulk(peer, beacon.ByteSize()).beacons.append(beacon)

    def _send_if_fresh(self, peer: int, route: Route) -> None:
        """An old beacon of a running bag is held back, since the receiver would take its keeper to be alive."""
        if not route.beacon.HasField("progress") or self._context.now < route.heard_at + LEASE_S:
            self._send(peer, route)

    def _send(self, peer: int, route: Route) -> None:
        beacon = route.beacon
        beacons = self._context.outbox.control(peer).beacons
        beacons.append(beacon)
        if beacon.progress.spec.ByteSize() > self._context.tuning.repeated_spec_bytes:
            told = self._specs_told.setdefault(beacon.bag, {})
            if told.get(peer) == _edition(beacon):
                beacons[-1].progress.ClearField("spec")
            told[peer] = _edition(beacon)

    def _file(self, beacon: Beacon, next_hop_home_s: float = 0.0) -> None:
        self.catalogue[beacon.bag] = Route(beacon, self._context.now, next_hop_home_s)
        self.catalogue.move_to_end(beacon.bag)
        if (beacon.term, beacon.keeper) != (1, self._context.me.id):
            self.unannounced.discard(beacon.bag)
        if not beacon.HasField("progress"):
            self._specs_told.pop(beacon.bag, None)
            self._unlist(beacon.bag)
            part = _part_of(beacon.bag)
            digest = self._parts[part][beacon.bag] = _digest_of(beacon)
            self._digests[part] ^= digest
        elif beacon.bag not in self._running:
            self._unlist(beacon.bag)
            self._running[beacon.bag] = None
        if len(self.catalogue) > self._context.tuning.catalogue_size:
            oldest, _ = self.catalogue.popitem(last=False)
            self._informed.pop(oldest, None)
            self._specs_told.pop(oldest, None)
            self.unannounced.discard(oldest)
            self._unlist(oldest)

    def _unlist(self, bag: str) -> None:
        part = _part_of(bag)
        self._running.pop(bag, None)
        self._digests[part] ^= self._parts[part].pop(bag, 0)
